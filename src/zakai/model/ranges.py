"""Bounds on a model's formulas over boxes of states."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from zakai.model.cache import cached
from zakai.model.system import System
from zakai.numerics.proofs.ranges import Ranges


@cached
def ranges_of(system: System, parameters: tuple[str, ...], f: Callable[..., Any], *first: Any) -> Ranges:
    """Of the function f(system, *first, x, t, inputs, y, params)."""
    rest = np.zeros(1), np.zeros((1, len(system.inputs))), np.zeros((1, len(system.columns)))
    return Ranges(partial(f, system, *first), system.dim, rest, dict.fromkeys(parameters, np.zeros(())))
