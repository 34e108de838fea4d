"""The arguments and options that commands share."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from zakai.errors import InputError


def count(flag: str, text: str) -> Any:
    """An option whose value is a whole number."""
    return Option(flag, metavar="N", help=text)


def step(text: str) -> Any:
    """The option --every."""
    return Option("--every", metavar="DT", help=f'{text} A number, or words such as "month" or "2 weeks".')


def _option(kind: Any, flag: str, metavar: str, text: str) -> Any:
    return Annotated[kind | None, Option(flag, metavar=metavar, help=text)]


def path(text: str) -> Path:
    return Path(text)


_TABLE = "The table: CSV, TSV, .xlsx, .parquet or .nc."

ModelPath = Annotated[Any, Argument(metavar="MODEL", help="The model, a TOML file.", parser=path)]
DataPath = Annotated[Path, Argument(metavar="DATA", help=_TABLE, readable=False)]
OptionalData = Annotated[Path | None, Argument(metavar="[DATA]", help=_TABLE, readable=False)]
Out = Annotated[Path | None, Option("--out", metavar="FILE", help="Write every row's result: .csv, .parquet or .nc.")]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw the result: .png, .svg, .pdf or .jpg.")]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Share out the series among a Dask cluster's workers.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the summary.")]

SHARED = {
    "method": _option(str, "--method", "NAME", "auto, kalman, grid, projection, ekf, ukf, laplace, particle or enkf."),
    "tol": _option(
        float, "--tol", "X", "Bound the error of the log-likelihood, and of each mean and sd in sds, or fail."
    ),
    "particles": _option(int, "--particles", "N", "particle, enkf: so many particles or members."),
    "proposal": _option(str, "--proposal", "NAME", "particle: auto (the default), twisted, guided or bootstrap."),
    "degree": _option(int, "--degree", "K", "projection: 2 (Gaussian), 4, 6 or 8."),
    "update": _option(str, "--update", "NAME", "enkf: sqrt or stochastic."),
    "inflation": _option(float, "--inflation", "X", "enkf: multiply the spread by this after each update."),
    "localisation": _option(float, "--localisation", "X", "enkf: a reading's reach, in states; inf for no limit."),
    "scheme": _option(str, "--scheme", "NAME", "Random steps: weak2 (the default) or euler."),
    "substeps": _option(int, "--substeps", "N", "Fixed steps in each gap, with no step control."),
    "seed": _option(int, "--seed", "N", "The same seed gives the same draws."),
    "settings": _option(list[str], "--set", "NAME=VALUE", "Give a parameter another value. Repeatable."),
    "out": Out,
    "plot": Plot,
    "as_json": Json,
}
"""Options that several commands take, by their names in Python."""

FILTERING = tuple(SHARED)
"""Those of a command that runs a filter."""

RESULT = ("settings", "out", "plot", "as_json")
"""Those of any command that takes a model and gives a result."""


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
