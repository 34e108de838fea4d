"""What a long job is doing, for whoever shows its progress."""

from collections.abc import Callable
from contextvars import ContextVar

progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)
"""Called with (steps done, steps in all) during each pass over the data."""


stage: ContextVar[Callable[[str], None] | None] = ContextVar("stage", default=None)


def announce(text: str) -> None:
    if tell := stage.get():
        tell(text)
