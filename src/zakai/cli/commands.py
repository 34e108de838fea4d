"""The commands. Each checks its output paths, calls the function of the same name, and delivers the result."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import zakai
from zakai.cli.options import DataPath, Json, Method, ModelPath, Out, Plot, Seed, Settings, Tol, count, parse_settings
from zakai.cli.progress import showing_progress
from zakai.io.outputs import FIT_SUFFIXES, PLOT_SUFFIXES, TABLE_SUFFIXES, check_output

if TYPE_CHECKING:
    from zakai import Model

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help appears in half the time
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"zakai {version('zakai')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """The optimal filter for a hidden SDE, to a stated tolerance.

    Exit status: 0 done, 2 bad input, 3 no trustworthy answer.
    """


@app.command(short_help="The law of the state given the rows so far.")
def filter(
    model: ModelPath,
    data: DataPath,
    method: Method = "auto",
    tol: Tol = None,
    settings: Settings = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """The law of the state given the rows so far, and the log-likelihood."""
    _check_outputs([model, data], out, plot)
    loaded = _load(model, settings)
    with showing_progress():
        result = zakai.filter(loaded, data, method=method, tol=tol)
        _write(result, out, plot)
    _print(result, as_json)


@app.command(short_help="The law of the state given all rows.")
def smooth(
    model: ModelPath,
    data: DataPath,
    at: Annotated[list[str] | None, Option("--at", metavar="T", help="Add a time between rows. Repeatable.")] = None,
    every: Annotated[float | None, Option("--every", metavar="DT", help="Add times at this step.")] = None,
    paths: Annotated[int | None, count("--paths", "Have --out and --plot hold so many sampled paths instead.")] = None,
    seed: Seed = 0,
    method: Method = "auto",
    tol: Tol = None,
    settings: Settings = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """The law of the state given all rows, at the rows and between them, or whole paths drawn from it."""
    _check_outputs([model, data], out, plot)
    if paths is not None and not (out or plot):
        raise zakai.InputError("--paths needs --out or --plot, to say where the paths go.")
    loaded = _load(model, settings)
    with showing_progress():
        result = zakai.smooth(loaded, data, method=method, tol=tol, at=at, every=every)
        _write(result if paths is None else result.paths(paths, seed=seed), out, plot)
    _print(result, as_json)


@app.command(short_help="Predict the state and the observations.")
def forecast(
    model: ModelPath,
    data: DataPath,
    until: Annotated[str, Option("--until", metavar="T", help="The last time or, among dates, a duration.")],
    every: Annotated[float | None, Option("--every", metavar="DT", help="By default the data's usual gap.")] = None,
    events: Annotated[
        list[str] | None, Option("--probability", metavar="EVENT", help='Such as "x > 3". Repeatable.')
    ] = None,
    method: Method = "auto",
    tol: Tol = None,
    settings: Settings = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Predict the state and the observations. Rows of DATA after the last observation give future inputs."""
    _check_outputs([model, data], out, plot)
    loaded = _load(model, settings)
    with showing_progress():
        result = zakai.forecast(
            loaded, data, until=until, every=every, probabilities=events or (), method=method, tol=tol
        )
        _write(result, out, plot)
    _print(result, as_json)


@app.command(short_help="Check the model against the data.")
def diagnose(
    model: ModelPath,
    data: DataPath,
    seed: Seed = 0,
    method: Method = "auto",
    tol: Tol = None,
    settings: Settings = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Compare each row with its prediction: log predictive densities, PIT values and the most surprising rows."""
    _check_outputs([model, data], out, plot)
    loaded = _load(model, settings)
    with showing_progress():
        result = zakai.diagnose(loaded, data, method=method, tol=tol, seed=seed)
        _write(result, out, plot)
    _print(result, as_json)


@app.command(short_help="Estimate the parameters.")
def fit(
    model: ModelPath,
    data: DataPath,
    method: Method = "auto",
    tol: Annotated[
        float | None, Option("--tol", metavar="X", help="Bound the log-likelihood's error at every accepted point.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Start from another value. Repeatable.")
    ] = None,
    starts: Annotated[int, count("--starts", "Search from so many starts, the later ones random.")] = 1,
    profile: Annotated[bool, Option("--profile", help="Add profile-likelihood intervals.")] = False,
    level: Annotated[float, Option("--level", metavar="X", help="The level of the intervals.")] = 0.95,
    bayes: Annotated[bool, Option("--bayes", help="Sample the posterior by NUTS instead.")] = False,
    draws: Annotated[int, count("--draws", "With --bayes: draws kept in each chain.")] = 500,
    warmup: Annotated[int, count("--warmup", "With --bayes: draws that tune each chain.")] = 200,
    chains: Annotated[int, count("--chains", "With --bayes: independent chains.")] = 4,
    seed: Seed = 0,
    out: Annotated[
        Path | None,
        Option("--out", metavar="FILE", help="Write the fitted model (.toml) or a table (.csv, .parquet, .nc)."),
    ] = None,
    plot: Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw the filter at the fitted values.")] = None,
    as_json: Json = False,
) -> None:
    """Estimate the parameters by maximum likelihood, with standard errors, or sample their posterior."""
    _check_outputs([model, data], out, plot, FIT_SUFFIXES)
    loaded = _load(model, settings)
    with showing_progress():
        result = zakai.fit(
            loaded,
            data,
            method=method,
            tol=tol,
            starts=starts,
            profile=profile,
            level=level,
            seed=seed,
            bayes=bayes,
            draws=draws,
            warmup=warmup,
            chains=chains,
        )
        if plot is not None:
            zakai.filter(result.model, data, method=method).plot(plot)
        _write(result, out, None)
    _print(result, as_json)


@app.command(short_help="Draw states and observations from a model.")
def simulate(
    model: ModelPath,
    data: Annotated[
        Path | None, Argument(metavar="[DATA]", help="A table that lends its times, inputs and series.", readable=False)
    ] = None,
    until: Annotated[str | None, Option("--until", metavar="T", help="Without DATA: the last time.")] = None,
    every: Annotated[float | None, Option("--every", metavar="DT", help="Without DATA: the time between rows.")] = None,
    paths: Annotated[int, count("--paths", "Independent paths.")] = 1,
    scheme: Annotated[str, Option("--scheme", metavar="NAME", help="weak2 or euler.")] = "weak2",
    substeps: Annotated[int | None, count("--substeps", "Fixed steps in each gap, with no step control.")] = None,
    seed: Seed = 0,
    settings: Settings = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
) -> None:
    """Draw states and observations, as a table that filter reads back. Without --out, it is printed as CSV."""
    _check_outputs([model, data] if data else [model], out, plot)
    loaded = _load(model, settings)
    with showing_progress():
        result = zakai.simulate(
            loaded, data, until=until, every=every, paths=paths, scheme=scheme, substeps=substeps, seed=seed
        )
        _write(result, out, plot)
    if out or plot or as_json:
        _print(result, as_json)
    else:
        result.export.print_csv(sys.stdout)


def _print(result: Any, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)


def _check_outputs(
    inputs: list[Path], out: Path | None, plot: Path | None, formats: Sequence[str] = TABLE_SUFFIXES
) -> None:
    taken = list(inputs)
    for path, suffixes in ((out, formats), (plot, PLOT_SUFFIXES)):
        if path is not None:
            check_output(path, suffixes, taken)
            taken.append(path)


def _load(path: Path, settings: list[str] | None) -> "Model":
    values = parse_settings(settings)
    model = zakai.load_model(path)
    return model.with_parameters(**values) if values else model


def _write(result: Any, out: Path | None, plot: Path | None) -> None:
    if out is not None:
        result.save(out)
    if plot is not None:
        result.plot(plot)
