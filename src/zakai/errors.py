"""The package's exceptions. The command exits with 2 on an `InputError` and 3 on an `AccuracyError`."""

from typing import Any


class ZakaiError(Exception):
    """Base of every exception that zakai raises on purpose."""


class InputError(ZakaiError, ValueError):
    """Bad input. The message names the place and the cause."""


class ModelError(InputError):
    """A fault in the model."""


class DataError(InputError):
    """A fault in the table."""


class AccuracyError(ZakaiError):
    """No trustworthy answer. `result` is the best one reached, or None."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
