"""The command `stability`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import zakai
from zakai.cli.app import command
from zakai.cli.options import RESULT, ModelPath, OptionalData, parse_settings

PRIOR = 'Compare the filters from two priors, or from one and the model\'s: "Normal(0, 5)", or "x = LAW; v = LAW".'


@command("How fast the filter forgets its prior.", ("method", "tol", "degree", "substeps", *RESULT))
def stability(
    model: ModelPath,
    data: OptionalData = None,
    every: Annotated[float | None, Option("--every", metavar="DT", help="Without DATA: the time between rows.")] = None,
    priors: Annotated[list[str] | None, Option("--prior", metavar="LAW", help=PRIOR)] = None,
    wrong: Annotated[Path | None, Option("--wrong", metavar="MODEL", help="Compare with this model's filter.")] = None,
    changes: Annotated[
        list[str] | None, Option("--wrong-set", metavar="NAME=VALUE", help="Or with this value changed. Repeatable.")
    ] = None,
    **options: Any,
) -> Any:
    """The proven rate at which the filter forgets its prior, or why there is none, and the rate measured on DATA."""
    other = None
    if wrong or changes:
        other = (zakai.load_model(wrong) if wrong else model).with_parameters(**parse_settings(changes))
    return zakai.stability(model, data, every=every, priors=priors or None, wrong=other, **options)
