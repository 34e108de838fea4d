"""A partition of unity by Gaussian windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from zakai.numerics.trees import Numbers


class Window(NamedTuple):
    """The function exp(height - ½ |rootᵀ (x - centre)|²). A patch takes its window's share of the sum of them all."""

    height: Numbers
    centre: Numbers  # (states,)
    root: Numbers  # (states, states)

    @classmethod
    def stacked(cls, windows: Sequence["Window"]) -> "Window":
        return cls(*map(np.array, zip(*windows, strict=True)))

    def log_shares(self, x: Numbers, xp: Any = jnp) -> Numbers:
        """Of stacked windows, at points (n, states): an array (windows, n)."""
        logs = self.height[:, None] - (((x - self.centre[:, None]) @ self.root) ** 2).sum(-1) / 2
        logs = logs - logs.max(0)
        return logs - xp.log(xp.exp(logs).sum(0))
