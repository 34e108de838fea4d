"""Checks of the keywords that users give."""

from numbers import Integral
from typing import Any

from zakai.errors import InputError


def whole(name: str, value: Any, least: int = 1) -> int:
    """Refuse anything but a whole number of at least this size."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise InputError(f"{name} is {value!r}: it must be a whole number, {least} or more.")
    return int(value)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Refuse anything but one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.")
    return value
