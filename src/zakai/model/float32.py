"""Numbers that were rounded to float32 on their way into a model, as `jnp.array([1000.1])` is by default.

A float32 holds any decimal of 6 digits, and most of 7, so these are read as typed. Longer ones are lost.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from zakai.errors import ModelError

UNTYPED_DIGITS = 10
"""A float64 that is exactly a float32, yet has more digits than this, came from one: nobody types 1000.099975586."""


def as_typed(constant: Any) -> np.ndarray:
    """With floats in float64: short decimals, if the whole array came from those, and otherwise the same values."""
    constant = np.asarray(constant)
    if not jnp.issubdtype(constant.dtype, jnp.floating):
        return constant
    exact = constant.astype(float)
    if (narrow := _before_widening(constant)) is None:
        return exact
    decimal = _short_decimal(narrow)
    found = ~np.isnan(decimal)
    return np.where(found, decimal, exact) if (found | np.isnan(narrow)).all() else exact


def as_number(value: Any, what: str, finite: bool = False) -> float:
    """One number that the user gave, as typed."""
    try:
        value = as_typed(value) if getattr(value, "dtype", None) in (np.float32, np.float16) else value
        number = np.nan if isinstance(value, bool | str) or np.ndim(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = np.nan
    if np.isnan(number) or (finite and np.isinf(number)):
        raise ModelError(f"{what} must be a {'finite ' * finite}number, not {value!r:.60}")
    return number


def uncertainty(constant: Any) -> np.ndarray:
    """How far each entry of `as_typed` may be from the number that was meant."""
    constant = np.asarray(constant)
    narrow = _before_widening(constant) if jnp.issubdtype(constant.dtype, jnp.floating) else None
    # A whole array in float64 is taken at its word. But JAX widens a lone float32 before it can be seen.
    if narrow is None or constant.dtype == float and constant.ndim:
        return np.zeros(constant.shape)
    typed, digits = as_typed(constant), jnp.finfo(narrow.dtype).precision
    short = _rounded(typed, digits) == typed
    exact = (typed == narrow) & (_rounded(typed, digits + 2) == typed)  # as are all integers that the type can count
    spacing = abs(np.spacing(np.nan_to_num(narrow) / 2)).astype(float)
    return np.where(short | exact | np.isnan(narrow), 0, spacing)


def _before_widening(constant: np.ndarray) -> np.ndarray | None:
    """The array in its type of fewer than 64 bits, if it has or evidently had one; NaN for an entry that had not."""
    if constant.dtype.itemsize < 8:
        return constant
    with np.errstate(all="ignore"):
        fits = np.isfinite(constant) & (constant.astype(np.float32) == constant)
    found = constant[fits]
    many_bits = np.frexp(found)[0] * 2**12 % 1 != 0  # unlike a power of 2
    if not (many_bits & (_rounded(found, UNTYPED_DIGITS) != found)).any():
        return None
    return np.where(fits, constant, np.nan).astype(np.float32)


def _short_decimal(narrow: np.ndarray) -> np.ndarray:
    """The shortest decimal that rounds to each entry; NaN if it needs more than 7 digits, in the case of float32."""
    found, digits = np.full(narrow.shape, np.nan), jnp.finfo(narrow.dtype).precision
    for count in (digits + 1, digits):
        decimal = _rounded(narrow.astype(float), count)
        with np.errstate(over="ignore"):
            found = np.where(decimal.astype(narrow.dtype) == narrow, decimal, found)
    return found


def _rounded(x: np.ndarray, digits: int) -> np.ndarray:
    """To so many significant digits."""
    with np.errstate(all="ignore"):
        places = digits - 1 - np.floor(np.log10(abs(x)))
        up, down = 10.0 ** np.maximum(places, 0), 10.0 ** np.maximum(-places, 0)
        return np.where(np.isfinite(places), np.round(x * up / down) / up * down, x)
