"""The commands. Each calls the function of the same name."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import zakai
from zakai.cli.app import command, show
from zakai.cli.options import (
    FILTERING,
    RESULT,
    DataPath,
    Json,
    ModelPath,
    OptionalData,
    Out,
    Plot,
    Scheduler,
    count,
    step,
)
from zakai.io.outputs import FIT_SUFFIXES


@command("The law of the state given the rows so far.", FILTERING)
def filter(
    model: ModelPath,
    data: DataPath,
    scheduler: Scheduler = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
    **options: Any,
) -> Any:
    """The law of the state given the rows so far, and the log-likelihood."""
    infer = partial(zakai.filter, model, data, **options)
    return _delivered(infer, scheduler, partial(_write, out=out, plot=plot), as_json)


@command("The law of the state given all rows.", FILTERING)
def smooth(
    model: ModelPath,
    data: DataPath,
    at: Annotated[list[str] | None, Option("--at", metavar="T", help="Add a time between rows. Repeatable.")] = None,
    every: Annotated[str | None, step("Add times at this step.")] = None,
    paths: Annotated[int | None, count("--paths", "Have --out and --plot hold so many sampled paths instead.")] = None,
    scheduler: Scheduler = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
    **options: Any,
) -> Any:
    """The law of the state given all rows, at the rows and between them, or whole paths drawn from it."""
    if paths is not None and not (out or plot):
        raise zakai.InputError("--paths needs --out or --plot, to say where the paths go.")

    def write(result: Any) -> None:
        if paths is None:
            _write(result, out, plot)
        elif not result.failed:  # a table of paths would not show that some series are missing
            _write(result.paths(paths, seed=options.get("seed", 0)), out, plot)

    return _delivered(partial(zakai.smooth, model, data, at=at, every=every, **options), scheduler, write, as_json)


@command("Predict the state and the observations.", FILTERING)
def forecast(
    model: ModelPath,
    data: DataPath,
    until: Annotated[str | None, Option("--until", metavar="T", help="The last time or, in dates, a duration.")] = None,
    steps: Annotated[int | None, count("--steps", "In place of --until: so many steps ahead.")] = None,
    every: Annotated[str | None, step("By default the data's own calendar.")] = None,
    events: Annotated[
        list[str] | None, Option("--probability", metavar="EVENT", help='Such as "x > 3". Repeatable.')
    ] = None,
    **options: Any,
) -> Any:
    """Predict the state and the observations. Rows of DATA after the last observation give future inputs."""
    return zakai.forecast(model, data, until=until, every=every, steps=steps, probabilities=events or (), **options)


@command("Check the model against the data.", FILTERING)
def diagnose(model: ModelPath, data: DataPath, **options: Any) -> Any:
    """Compare each row with its prediction: log predictive densities, PIT values and the most surprising rows."""
    return zakai.diagnose(model, data, **options)


@command("Estimate the parameters.", FILTERING, FIT_SUFFIXES)
def fit(
    model: ModelPath,
    data: DataPath,
    starts: Annotated[int, count("--starts", "Search from so many starts, the later ones random.")] = 1,
    profile: Annotated[bool, Option("--profile", help="Add profile-likelihood intervals.")] = False,
    level: Annotated[float, Option("--level", metavar="X", help="The level of the intervals.")] = 0.95,
    bayes: Annotated[bool, Option("--bayes", help="Sample the posterior by NUTS instead.")] = False,
    draws: Annotated[int, count("--draws", "With --bayes: draws kept in each chain.")] = 500,
    warmup: Annotated[int, count("--warmup", "With --bayes: draws that tune each chain.")] = 200,
    chains: Annotated[int, count("--chains", "With --bayes: independent chains.")] = 4,
    scheduler: Scheduler = None,
    out: Annotated[
        Path | None,
        Option("--out", metavar="FILE", help="Write the fitted model (.toml) or a table (.csv, .parquet, .nc)."),
    ] = None,
    plot: Annotated[Path | None, Option("--plot", metavar="FILE", help="Draw the filter at the fitted values.")] = None,
    **options: Any,
) -> Any:
    """Estimate the parameters by maximum likelihood, with standard errors, or sample their posterior.

    --set gives a starting value, and --tol bounds the log-likelihood's error at every accepted point.
    """
    from zakai.core.workers import connected

    effort: dict[str, Any] = dict(
        starts=starts, profile=profile, bayes=bayes, draws=draws, warmup=warmup, chains=chains
    )
    with connected(scheduler) as client:
        result = zakai.fit(model, data, level=level, executor=client, **effort, **options)
        _write(result, out, None)
        if plot is not None:
            options.pop("tol", None)
            zakai.filter(result.model, data, executor=client, **options).plot(plot)
    return result


@command("Draw states and observations from a model.", ("scheme", "substeps", "seed", *RESULT))
def simulate(
    model: ModelPath,
    data: OptionalData = None,
    until: Annotated[str | None, Option("--until", metavar="T", help="The last time.")] = None,
    steps: Annotated[int | None, count("--steps", "In place of --until: so many rows, after any of DATA.")] = None,
    every: Annotated[str | None, step("The time between rows; by default DATA's own calendar.")] = None,
    paths: Annotated[int, count("--paths", "Independent paths.")] = 1,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
    **options: Any,
) -> Any:
    """Draw states and observations, as a table that filter reads back. Without --out, it is printed as CSV.

    DATA lends its times, inputs and series. --until and --steps go on from its last row.
    """
    result = zakai.simulate(model, data, until=until, every=every, steps=steps, paths=paths, **options)
    _write(result, out, plot)
    if out or plot or as_json:
        return result
    result.export.print_csv(sys.stdout)
    return None


def _delivered(infer: Callable[..., Any], scheduler: str | None, write: Callable[[Any], None], as_json: bool) -> Any:
    """Find a result and write it, with any cluster's help. If some series fail, the others' is written and shown."""
    from zakai.core.workers import connected, sharing

    with connected(scheduler) as client:
        try:
            result, failure = infer(executor=client), None
        except zakai.ZakaiError as error:
            if not (error.series and error.result):
                raise
            result, failure = error.result, error
        with sharing(client, len(result.table)):
            write(result)
    if failure:
        show(result, as_json)
        raise failure
    return result


def _write(result: Any, out: Path | None, plot: Path | None) -> None:
    if out is not None:
        result.save(out)
    if plot is not None:
        result.plot(plot)
