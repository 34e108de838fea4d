"""The breakpoints of a likelihood: the states at which it jumps or kinks. A quadrature rule should be cut there."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import Law
from zakai.laws.wrapped import periods, shortest
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.jaxprs import switches

FLANK = 8
"""A narrow component's mass lies within so many of its widths."""


def breakpoints_at(fk: FeynmanKac, step: Steps, narrow_components: bool) -> Callable[[Array], Array]:
    """A vector function of one state (states,), which changes sign wherever the step's likelihood may jump or kink.

    With `narrow_components`, it also does on either side of each mixture's narrowest component.
    """
    laws = partial(fk.observation_laws, step)

    def signs(x: Array) -> Array:
        found, start = [switches(laws)(x)], 0
        for law in laws(x):
            y = step.y[start : start + law.size]
            start += law.size
            found.append(jnp.ravel(law.corners(y)))
            if narrow_components and np.size(law.landmarks()[1]) > law.size:
                residual = _narrowest_residual(law, y)
                found += [residual - FLANK, residual + FLANK]
        return jnp.concatenate(found)

    return signs


def _narrowest_residual(law: Law, y: Array) -> Array:
    """How many of its widths each cell of y lies from the law's narrowest component."""
    centres, scales = (jnp.reshape(part, (-1, law.size)) for part in law.landmarks())
    residuals = shortest(y - centres, periods(law).reshape(-1)) / scales
    return jnp.take_along_axis(residuals, scales.argmin(0)[None], 0)[0]
