"""What both grids share: the states' region, the likelihood on nodes, and a law's moments and tails."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import Law
from zakai.laws.wrapped import periods, shortest
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.jaxprs import switches


def corners_at(system: System, params: Values, row: Steps, spikes: bool) -> Callable[[Array], Array]:
    """TRANSITIONAL: use `zakai.model.breakpoints.breakpoints_at(fk, step, narrow_components)`.

    A vector function of one state that changes sign wherever the row's likelihood may jump or kink.

    With `spikes`, also on either side of each mixture's narrowest part.
    """
    values = system.values(params, row.inputs)

    def laws(x: Array) -> list[Law]:
        return [law(x, row.t, values) for _, law in system.observations]

    def corners(x: Array) -> Array:
        found, start = [switches(laws)(x)], 0
        for law in laws(x):
            y = row.y[start : (start := start + law.size)]
            found.append(jnp.ravel(law.corners(y)))
            if spikes and np.size(law.landmarks()[1]) > law.size:
                centres, scales = (jnp.reshape(part, (-1, law.size)) for part in law.landmarks())
                residual = jnp.take_along_axis(
                    shortest(y - centres, periods(law).reshape(-1)) / scales, scales.argmin(0)[None], 0
                )[0]
                found += [residual - 8, residual + 8]
        return jnp.concatenate(found)

    return corners
