"""What belongs to the process rather than to a command: settings, signals, standard streams and the exit status."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from zakai.cli.cache import cache_compilations
from zakai.errors import AccuracyError, ExecutorError, InputError
from zakai.numerics.cpu import available_cores
from zakai.numerics.xla_flags import compiler_flags


def main() -> NoReturn:
    """Run the command line and end the process."""
    # Importing JAX makes half a million objects that all stay alive; by default the collector scans them many times.
    gc.set_threshold(200_000, 20, 20)
    cache_compilations()
    os.environ.setdefault("XLA_FLAGS", compiler_flags(available_cores()))
    warnings.filterwarnings("ignore", "Glyph .* missing from")  # one for each letter of a name that the font lacks
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    with suppress(OSError, AttributeError):
        sys.stderr.flush()
    os._exit(status)  # every file is closed by now, and JAX is slow to take apart


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status. Any failure is one message on standard error."""
    try:
        return _dispatch(arguments)
    except (InputError, ExecutorError) as error:
        return _fail(2, str(error))
    except AccuracyError as error:
        return _fail(3, str(error))
    except MemoryError:
        return _fail(3, "out of memory. Try a looser --tol, or fewer rows.")
    except KeyboardInterrupt:
        return _fail(130, "interrupted.")
    except BrokenPipeError:
        return 141
    except OSError as error:
        return _fail(2, f"{error.filename or 'standard output'}: {error.strerror or error}.")
    except Exception as error:
        if os.environ.get("ZAKAI_DEBUG"):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return _fail(1, f"internal error ({cause}). Set ZAKAI_DEBUG=1 to see where.")


def _dispatch(arguments: Sequence[str]) -> int:
    # Each adds its commands, in this order.
    from zakai.cli import commands, checking, stability, reporting, streaming, selection, spde  # noqa: F401, I001
    from zakai.cli.app import app

    status = 0
    try:
        app(list(arguments), prog_name="zakai")
    except SystemExit as end:
        # Typer turns these two into exits of its own.
        if isinstance(end.__context__, BrokenPipeError):
            raise end.__context__ from None
        if end.code == 130:
            raise KeyboardInterrupt from None
        status = int(end.code or 0)
    print(end="", flush=True)
    return status


def _fail(status: int, message: str) -> int:
    with suppress(OSError):
        print(f"zakai: {message}", file=sys.stderr)
    return status
