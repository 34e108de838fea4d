"""A progress bar on standard error, for a terminal and a long run only."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE = 1.5
"""Seconds of work before the bar appears."""


@contextmanager
def showing_progress() -> Iterator[None]:
    """Follow the work inside the block. A solver may pass over the data several times, so passes are counted."""
    from zakai.core.progress import progress, stage

    began = time.monotonic()
    passes = 1
    bar = None
    doing = ""

    def announce(text: str) -> None:
        nonlocal doing
        doing = text
        tell(0, 1)

    def tell(done: int, total: int) -> None:
        nonlocal passes, bar
        if bar is None and time.monotonic() - began >= PATIENCE:
            bar = stack.enter_context(_bar())
        if bar is not None:
            bar.update(bar.task_ids[0], description=doing or f"pass {passes}", completed=done % total, total=total)
        if done == total:
            passes += 1

    with ExitStack() as stack:
        if sys.stderr is not None and sys.stderr.isatty():
            stack.callback(progress.reset, progress.set(tell))
            stack.callback(stage.reset, stage.set(announce))
        yield


def _bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

    bar = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("")
    return bar
