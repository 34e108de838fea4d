"""The command `stream`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from zakai.cli.app import command
from zakai.cli.options import FILTERING, ModelPath, count
from zakai.io.outputs import check_output

STATE = "Resume from this file if it exists, and keep it up to date. Rows that it has used are passed over."
REPLAY = "With --no-replay the feed holds only new rows, so that none is passed over or taken as a correction."
HISTORY = "Keep N to 2N rows of each series to recover from. By default 1000."
TUNING = [name for name in FILTERING if name not in ("out", "plot")]


@command("Filter rows as they arrive.", TUNING)
def stream(
    model: ModelPath,
    state: Annotated[Path | None, Option("--state", metavar="FILE", help=STATE, readable=False)] = None,
    history: Annotated[int, count("--history", HISTORY)] = 1000,
    replay: Annotated[bool, Option(help=REPLAY)] = True,
    **options: Any,
) -> None:
    """Read CSV rows from standard input, and print one line of JSON for each, with the keys of filter --json.

    --tol bounds the error of the log-likelihood of any 1000 rows, and of each row's means and sds.
    """
    import jax

    from zakai.core.progress import progress
    from zakai.io.states import claimed
    from zakai.streaming import Stream
    from zakai.streaming.relay import Relay

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # every step is waited for at once
    progress.set(None)  # a bar would stay among the lines for good
    if state:
        check_output(state, (), [Path(model.source)])
    with claimed(state) if state else nullcontext() as outbox:
        live = Stream(model, state, history=history, replay=replay, source="standard input", **options)
        live.warn = _note
        if note := Relay(live, _read, _emit, outbox).run():
            _note(note)


def _note(message: str) -> None:
    print(f"zakai: {message}", file=sys.stderr)


def _read() -> bytes:
    return sys.stdin.buffer.read1(2**16) if sys.stdin else b""  # type: ignore[union-attr]


def _emit(text: str) -> None:
    print(text, end="", flush=True)
