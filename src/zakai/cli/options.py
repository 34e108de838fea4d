"""The arguments and options that commands share."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from zakai.errors import InputError

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="The model, a TOML file.", readable=False)]
DataPath = Annotated[Path, Argument(metavar="DATA", help="The table: CSV, TSV, .xlsx or .parquet.", readable=False)]
Method = Annotated[str, Option("--method", metavar="NAME", help="auto, kalman or grid.")]
Tol = Annotated[
    float | None,
    Option(
        "--tol", metavar="X", help="Bound the error of the log-likelihood, and of each mean and sd in sds, or fail."
    ),
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Give a parameter another value. Repeatable.")
]
Out = Annotated[
    Path | None,
    Option("--out", metavar="FILE", help="Write every row's result: .csv, .parquet or .nc."),
]
Plot = Annotated[
    Path | None,
    Option("--plot", metavar="FILE", help="Draw the result: .png, .svg, .pdf or .jpg."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the summary.")]
Seed = Annotated[int, Option("--seed", metavar="N", help="The same seed gives the same draws.")]


def count(flag: str, text: str) -> Any:
    """An option whose value is a whole number."""
    return Option(flag, metavar="N", help=text)


def parse_settings(settings: list[str] | None) -> dict[str, float]:
    """The values of `--set`, by name."""
    values: dict[str, float] = {}
    for setting in settings or ():
        name, _, text = (part.strip() for part in setting.partition("="))
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not name or not math.isfinite(value):
            raise InputError(f"--set {setting}: write NAME=VALUE with a finite number, such as --set sigma=0.5.")
        if name in values:
            raise InputError(f"--set gives {name} twice.")
        values[name] = value
    return values
