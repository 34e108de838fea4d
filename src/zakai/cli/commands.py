"""The commands. Each checks its output paths, calls the function of the same name, and delivers the result."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import zakai
from zakai.cli.options import DataPath, Json, Method, ModelPath, Out, Plot, Settings, Tol, parse_settings
from zakai.cli.progress import showing_progress
from zakai.io.outputs import PLOT_SUFFIXES, TABLE_SUFFIXES, check_output

if TYPE_CHECKING:
    from zakai import Model, Result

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
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)


def _check_outputs(inputs: list[Path], out: Path | None, plot: Path | None) -> None:
    taken = list(inputs)
    for path, suffixes in ((out, TABLE_SUFFIXES), (plot, PLOT_SUFFIXES)):
        if path is not None:
            check_output(path, suffixes, taken)
            taken.append(path)


def _load(path: Path, settings: list[str] | None) -> "Model":
    values = parse_settings(settings)
    model = zakai.load_model(path)
    return model.with_parameters(**values) if values else model


def _write(result: "Result", out: Path | None, plot: Path | None) -> None:
    if out is not None:
        result.save(out)
    if plot is not None:
        result.plot(plot)
