"""The command `report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import zakai
from zakai.cli.app import command
from zakai.cli.options import FILTERING, DataPath, ModelPath
from zakai.solvers import CHEAPEST

SKIP = "Leave out smooth, fit, diagnose, check or stability. Repeatable."
COMPARE = "Check: ekf, ukf, laplace, projection or enkf."


@command(
    "One web page to share, with all of the above.", [name for name in FILTERING if name != "plot"], (".html", ".htm")
)
def report(
    model: ModelPath,
    data: DataPath,
    out: Annotated[Path, Option("--out", metavar="FILE", help="Write the page: .html.")],
    fitted: Annotated[bool, Option("--fitted", help="Compute the page at the fitted values.")] = False,
    skip: Annotated[list[str] | None, Option("--skip", metavar="PART", help=SKIP)] = None,
    compare: Annotated[str, Option("--compare", metavar="NAME", help=COMPARE)] = CHEAPEST,
    title: Annotated[str | None, Option("--title", metavar="TEXT", help="The page's heading.")] = None,
    rows: Annotated[str | None, Option("--rows", metavar="FIRST:LAST", help="Draw the states on these rows.")] = None,
    series: Annotated[list[str] | None, Option("--series", metavar="NAME", help="Draw this one. Repeatable.")] = None,
    **options: Any,
) -> Any:
    """Write one self-contained page: the model's equations, the filtered and smoothed laws, the fit, the residual
    checks, the error report and the forgetting rate, each with what it means.
    """
    parts = [name.strip() for names in skip or () for name in names.split(",")]
    drawn: dict[str, Any] = {"rows": None if rows is None else _span(rows), "series": series or None}
    result = zakai.report(model, data, fitted=fitted, skip=parts, compare=compare, title=title, **drawn, **options)
    result.save(out)
    return result


def _span(text: str) -> tuple[int, int]:
    try:
        first, last = map(int, text.split(":"))
    except ValueError:
        raise zakai.InputError(f"--rows {text}: write FIRST:LAST, counted from 1, such as --rows 1:500.") from None
    return first, last
