"""The decay of a small change in the filter, followed beside the filter and scaled back up after every step.

Whatever the change is at first, its slowest part soon dominates. So its mean rate is the filter's top Lyapunov exponent
on these data (Benettin, Galgani, Giorgilli and Strelcyn, 1980).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import Kernel, Perturbable, StepInfo
from zakai.core.laws import RunLaws
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.matrices import EPS
from zakai.numerics.trees import Numbers, PyTree

SMALLEST_GROWTH = 1e-5
"""A change that one differentiated step shrinks to less than this share may be only that step's error."""


class TangentState(NamedTuple):
    law: PyTree  # the filter's own state
    change: Array  # in its coordinates, of unit size


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TangentFilter(Kernel):
    """A filter with a small change beside it. Its `update` takes the filter's whole step.

    A step's `loglik` is the log of the change's growth, and its `error_floor` is whether the change vanished.
    """

    inner: Perturbable
    scale: Numbers  # (states,) a typical sd

    def prepare(self, params: Values) -> Self:
        return replace(self, inner=self.inner.prepare(params))

    def precompute(self, step: Steps) -> tuple[Steps, PyTree]:
        return step, self.inner.precompute(step)

    def init(self, step: Steps) -> TangentState:
        law = self.inner.init(step)
        return TangentState(law, jnp.zeros_like(self.inner.coordinates(law)))

    def restart(self, state: TangentState, step: Steps) -> TangentState:
        return state._replace(law=self.inner.restart(state.law, step))

    def predict(self, state: TangentState, precomputed: PyTree) -> TangentState:
        return state

    after_row = predict

    def update(self, state: TangentState, precomputed: tuple[Steps, PyTree]) -> tuple[TangentState, StepInfo]:
        step, inner_precomputed = precomputed
        law, change, noise = self._propagate(state, inner_precomputed)
        size = self.inner.change_size(law, change, self.scale)
        # A series starts with a fresh change, and so does a step after one that has vanished.
        fresh = self.inner.shift(law, _direction(self.fk.dim), self.scale)
        alive = (size > noise) & (size < np.inf) & ~step.is_lead_in
        change = jnp.where(alive, change / size, self._normalised(law, fresh))
        growth = jnp.where(step.is_lead_in, 0, jnp.log(jnp.where(alive, size, jnp.minimum(noise, 1))))
        return TangentState(law, change), StepInfo(growth, (), (), error_floor=~alive & ~step.is_lead_in)

    def info(self, snapshot: StepInfo, precomputed: PyTree) -> StepInfo:
        return snapshot

    def _propagate(self, state: TangentState, precomputed: PyTree) -> tuple[PyTree, Array, Numbers]:
        """The law and the change after the filter's step, and the size below which that change is only noise."""
        inner = self.inner

        def advanced(law: PyTree) -> PyTree:
            law, _ = inner.update(inner.predict(law, precomputed), precomputed)
            return inner.after_row(law, precomputed) if self.fk.has_after_row else law

        def in_coordinates(coordinates: Array) -> tuple[Array, PyTree]:
            after = advanced(inner.with_coordinates(state.law, coordinates))
            return inner.coordinates(after), after

        if inner.nudge is None:
            _, change, law = jax.jvp(in_coordinates, (inner.coordinates(state.law),), (state.change,), has_aux=True)
            return law, change, SMALLEST_GROWTH
        nudged, _ = in_coordinates(inner.coordinates(state.law) + inner.nudge * state.change)
        law = advanced(state.law)
        change = inner.difference(nudged, inner.coordinates(law)) / inner.nudge
        return law, change, 1e3 * EPS * (1 + inner.change_size(law, inner.coordinates(law), self.scale)) / inner.nudge

    def _normalised(self, law: PyTree, change: Array) -> Array:
        return jnp.nan_to_num(change / self.inner.change_size(law, change, self.scale), posinf=0, neginf=0)


def _direction(dim: int) -> np.ndarray:
    """One that is unlikely to miss any mode."""
    return np.random.default_rng(0).uniform(0.5, 1.5, dim) * (-1) ** np.cumsum(np.arange(dim))


class Decay(NamedTuple):
    """At each row of the table."""

    log_size: np.ndarray  # of the change, relative to its size at the series' first row
    vanished: np.ndarray  # it fell below what a step can resolve, so `log_size` is too high from here on
    longest: float  # step of the run


def follow(laws: RunLaws, sd: np.ndarray, first: np.ndarray) -> Decay:
    """Run the filter again with a change beside it. `sd` (rows, states) is its own, and `first` starts each series."""
    run = laws.run
    assert isinstance(run.kernel, Perturbable)
    scale = np.quantile(np.nan_to_num(sd, posinf=0), 0.9, 0)
    tangent = TangentFilter(fk=run.kernel.fk, inner=run.kernel, scale=scale)
    info = replace(run, kernel=tangent).infos(laws.params)
    log_size = np.cumsum(info.loglik)[laws.steps]
    vanished = np.diff(np.cumsum(info.error_floor)[laws.steps], prepend=0) > 0
    series_start = np.flatnonzero(first)[np.cumsum(first) - 1]
    return Decay(log_size - log_size[series_start], vanished & ~first, float(run.rows.dt.max()))
