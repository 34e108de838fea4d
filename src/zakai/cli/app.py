"""The application, and what all its commands do: check the output paths, load the model, and deliver the result."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import zakai
from zakai.cli.options import SHARED, parse_settings
from zakai.cli.progress import showing_progress
from zakai.io.outputs import PLOT_SUFFIXES, TABLE_SUFFIXES, check_output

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


def show(result: Any, as_json: bool) -> None:
    """Print a result's summary, or its JSON."""
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result, flush=True)


def _check_outputs(given: dict[str, Any], formats: Sequence[str]) -> None:
    """Before any work: refuse an output that cannot be written, or that would overwrite an input or the other one."""
    in_use = [given[name] for name in ("model", "data") if given.get(name)]
    for name, suffixes in (("out", formats), ("plot", PLOT_SUFFIXES)):
        if given.get(name):
            check_output(given[name], suffixes, in_use)
            in_use.append(given[name])


def command(summary: str, shared: Sequence[str], formats: Sequence[str] = TABLE_SUFFIXES) -> Callable[[Any], Any]:
    """Make a command of a function that returns a result, and give it the named `SHARED` options.

    The function gets its `model` loaded, and as further keywords those of the options that were typed. The result is
    saved by --out and drawn by --plot, unless the function names that option and so does it itself. Then it is printed.
    """

    def register(job: Any) -> Any:
        own = {name: p for name, p in inspect.signature(job).parameters.items() if p.kind is not p.VAR_KEYWORD}

        def run(**given: Any) -> None:
            _check_outputs(given, formats)
            delivery = {name: given.pop(name, None) for name in ("out", "plot", "as_json") if name not in own}
            if "model" in given:
                values = parse_settings(given.pop("settings", None))
                given["model"] = zakai.load_model(given["model"]).with_parameters(**values)
            with showing_progress():
                result = job(**{name: value for name, value in given.items() if name in own or value is not None})
                if out := delivery.get("out"):
                    result.save(out)
                if plot := delivery.get("plot"):
                    result.plot(plot)
            if result is not None:
                show(result, bool(delivery.get("as_json") or given.get("as_json")))

        # Typer reads the options from the signature.
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=SHARED[name])
            for name in shared
            if name not in own
        ]
        run.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in (*own.values(), *added)}
        return app.command(job.__name__, help=job.__doc__, short_help=summary)(run)

    return register
