"""What a long job is doing, for whoever shows its progress."""

from collections.abc import Callable
from contextvars import ContextVar

stage: ContextVar[Callable[[str], None] | None] = ContextVar("stage", default=None)


def announce(text: str) -> None:
    if tell := stage.get():
        tell(text)
