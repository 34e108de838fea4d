"""The decay of a small change in the filter, followed beside the filter and scaled back up after every step.

Whatever the change is at first, its slowest part soon dominates. So its mean rate is the filter's top Lyapunov exponent
on these data (Benettin's method).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import Kernel, Perturbable, StepInfo
from zakai.core.laws import RunLaws
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.matrices import EPS
from zakai.numerics.trees import Numbers


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TangentFilter(Kernel):
    """The state is the filter's, with a change of unit size. A step reports the log of its growth as `loglik`."""

    inner: Perturbable
    scale: Numbers  # (states,) a typical sd

    def prepare(self, params: Values) -> Self:
        return replace(self, inner=self.inner.prepare(params))

    def precompute(self, row: Steps) -> Any:
        return row, self.inner.precompute(row)

    def init(self, row: Steps) -> Any:
        state = self.inner.init(row)
        return state, jnp.zeros_like(self.inner.coordinates(state))

    def restart(self, state: Any, row: Steps) -> Any:
        return self.inner.restart(state[0], row), state[1]

    def predict(self, state: Any, precomputed: Any) -> Any:
        return state

    after_row = predict

    def update(self, state: Any, precomputed: Any) -> tuple[Any, StepInfo]:
        (law, change), (row, precomputed), inner = state, precomputed, self.inner

        def step(law: Any) -> Any:
            law = inner.update(inner.predict(law, precomputed), precomputed)[0]
            return law if not self.fk.has_after_row else inner.after_row(law, precomputed)

        def moved(coordinates: Array) -> tuple[Array, Any]:
            after = step(inner.with_coordinates(law, coordinates))
            return inner.coordinates(after), after

        def norm(change: Array) -> Array:
            return inner.change_size(law, change, self.scale)

        if (nudge := inner.nudge) is None:
            _, change, law = jax.jvp(moved, (inner.coordinates(law),), (change,), has_aux=True)
            noise: Any = 1e-5
        else:
            other, law = moved(inner.coordinates(law) + nudge * change)[0], step(law)
            change = inner.difference(other, inner.coordinates(law)) / nudge
            noise = 1e3 * EPS * (1 + norm(inner.coordinates(law))) / nudge
        size, seed = norm(change), inner.shift(law, _direction(self.fk.dim), self.scale)
        alive = (size > noise) & (size < np.inf) & ~row.is_lead_in
        change = jnp.where(alive, change / size, jnp.nan_to_num(seed / norm(seed), posinf=0, neginf=0))
        growth = jnp.where(row.is_lead_in, 0, jnp.log(jnp.where(alive, size, jnp.minimum(noise, 1))))
        return (law, change), StepInfo(growth, (), (), ~alive & ~row.is_lead_in)

    def info(self, snapshot: StepInfo, precomputed: Any) -> StepInfo:
        return snapshot


def _direction(dim: int) -> np.ndarray:
    """One that is unlikely to miss any mode."""
    return np.random.default_rng(0).uniform(0.5, 1.5, dim) * (-1) ** np.cumsum(np.arange(dim))


class Decay(NamedTuple):
    """At each row of the table."""

    log_size: np.ndarray  # of the change, relative to its size at the series' first row
    vanished: np.ndarray  # it fell below what a step can resolve, so `log_size` is too high from here on
    longest: float  # step of the run


def follow(laws: RunLaws, sd: np.ndarray, first: np.ndarray) -> Decay:
    """`sd` is the filter's at each row, and `first` marks the rows that start a series."""
    run, scale = laws.run, np.quantile(np.nan_to_num(sd, posinf=0), 0.9, 0)
    assert isinstance(run.kernel, Perturbable)
    twin = TangentFilter(fk=run.kernel.fk, inner=run.kernel, scale=scale)
    info = replace(run, kernel=twin).infos(laws.params)
    total, losses = np.cumsum(info.loglik)[laws.steps], np.cumsum(info.error_floor)[laws.steps]
    start = np.flatnonzero(first)[np.cumsum(first) - 1]
    return Decay(total - total[start], (np.diff(losses, prepend=0) > 0) & ~first, float(run.rows.dt.max()))
