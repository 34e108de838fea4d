"""A user's function may leave out the last of its arguments, such as the time."""

import inspect
from collections.abc import Callable
from typing import Any


def required(function: Callable[..., Any]) -> int:
    """How many positional arguments it insists on, and at least one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    return max(1, sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters))
