"""The package's exceptions. The command exits with 2 on an `InputError` and 3 on an `AccuracyError`."""

from collections.abc import Mapping
from typing import Any


class ZakaiError(Exception):
    """Base of every exception that zakai raises on purpose.

    If only some series are at fault, `series` has the cause for each by its label, and `result` is that of the others.
    """

    def __init__(self, message: str, result: Any = None, rows: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.result = result
        self.rows = rows or {}  # the cause at some rows of the table, if the fault lies in their series alone
        self.series: Mapping[Any, str] = {}


class InputError(ZakaiError, ValueError):
    """Bad input. The message names the place and the cause."""


class ModelError(InputError):
    """A fault in the model."""


class DataError(InputError):
    """A fault in the table."""


class AccuracyError(ZakaiError):
    """No trustworthy answer. `result` is the best one reached, or None."""


class ExecutorError(ZakaiError):
    """The workers could not be reached, or could not do their work. The command exits with 2."""
