"""What a grid's run shows beyond its answer: lost mass, undefined formulas, explosions and rows that fit badly."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.failures import Undefined
from zakai.core.kernel import StepInfo
from zakai.core.run import Run
from zakai.numerics.trees import Numbers

AGREEMENT = 0.7
"""A mass is real, and no artefact of the nodes, if the finest and the coarsest run differ by less than this share."""


class Diagnostics(NamedTuple):
    """What a step tells the solver, beside its answer.

    `excess_nll` is the posterior mean of the nats by which the log-likelihood and the predicted log density lie below
    their peaks. It is large if the row and the prediction favour different states.
    """

    lost: Numbers  # mass that left the grid
    escaped: Numbers  # the part of it that reached infinity
    undefined: Numbers  # mass where a formula is undefined
    undefined_at: Numbers  # (states,) the heaviest such place
    excess_nll: Numbers
    rate: Numbers = 0.0  # of the drift where the law is, if it limits the steps


def expected_drop(log_values: Array, weights: Array, top: Array) -> Array:
    """How far `log_values` (nodes,) lie below `top`, on average under the positive part of the weights."""
    counted = jnp.where((weights > 0) & jnp.isfinite(log_values), weights, 0)
    return jnp.where(counted > 0, counted * (top - log_values), 0).sum() / counted.sum()


def require_defined(runs: Sequence[Run], infos: Sequence[StepInfo], tol: float) -> None:
    """Raise `Undefined` if the model is undefined where there is enough mass to matter. The finest run is first."""
    mass, diagnostics = _agreed(runs, infos, "undefined"), infos[0].diagnostics
    if mass.sum() > tol:
        step = np.argmax(diagnostics.undefined >= min(0.1 * mass.max(), diagnostics.undefined.max()))
        raise Undefined(runs[0].row_of(step), diagnostics.undefined_at[step])


def explodes(runs: Sequence[Run], infos: Sequence[StepInfo], tol: float) -> int | None:
    """The row before which enough mass to matter reaches infinity, if there is one."""
    mass = _agreed(runs, infos, "escaped")
    return int(np.argmax(mass > 0.1 * mass.max())) if mass.sum() > tol else None


def _agreed(runs: Sequence[Run], infos: Sequence[StepInfo], field: str) -> np.ndarray:
    """For each row of the data, a mass that the finest and the coarsest run both found."""

    def by_row(run: Run, info: StepInfo) -> np.ndarray:
        return np.add.reduceat(getattr(info.diagnostics, field), np.append(0, run.row_steps[:-1] + 1))

    fine, coarse = by_row(runs[0], infos[0]), by_row(runs[-1], infos[-1])
    return np.where(abs(fine - coarse) < AGREEMENT * fine, fine, 0)
