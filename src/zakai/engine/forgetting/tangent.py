"""The decay of a small change in the filter, followed beside the filter and scaled back up after every step.

Whatever the change is at first, its slowest part soon dominates. So its mean rate is the filter's top Lyapunov exponent
on these data (Benettin's method).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.laws import RunLaws
from zakai.methods.gaussian.filter import Gaussian
from zakai.methods.grid.common import Region
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.grid.nodes import OnNodes
from zakai.methods.kalman import Kalman
from zakai.methods.method import Method, Report, static
from zakai.model.table import Rows
from zakai.numerics.matrices import EPS, parts, repair

FOLLOWED = Kalman, Gaussian, OnNodes
"""The methods whose steps are smooth in the law."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Twin(Method):
    """The state is the filter's, with a change of unit size. A step reports the log of its growth as `loglik`.

    Masses on nodes change in total variation. A Gaussian's mean and covariance change in units of `scale`.
    """

    inner: Any
    region: Region = static()
    scale: Any  # (states,) a typical sd

    def prepare(self, params: Mapping[str, Array]) -> Self:
        return replace(self, params=params, inner=self.inner.prepare(params))

    def terms(self, row: Rows) -> Any:
        return row, self.inner.terms(row)

    def init(self, row: Rows) -> Any:
        state = self.inner.init(row)
        return state, jnp.zeros_like(self._read(state))

    def restart(self, state: Any, row: Rows) -> Any:
        return self.inner.restart(state[0], row), state[1]

    def predict(self, state: Any, terms: Any) -> Any:
        return state

    after_row = predict

    def update(self, state: Any, terms: Any) -> tuple[Any, Report]:
        (law, change), (row, terms), inner = state, terms, self.inner

        def step(law: Any) -> Any:
            law = inner.update(inner.predict(law, terms), terms)[0]
            return law if self.system.after_row is None else inner.after_row(law, terms)

        def moved(values: Array) -> tuple[Array, Any]:
            after = step(self._write(law, values))
            return self._read(after), after

        if isinstance(inner, MovingGrid):  # a second lattice would have other nodes
            _, change, law = jax.jvp(moved, (self._read(law),), (change,), has_aux=True)
            noise: Any = 1e-5
        else:
            nudge = 1.0 if isinstance(inner, Kalman) else 1e-5 if isinstance(inner, Gaussian) else 1e-3
            other, law = moved(self._read(law) + nudge * change)[0], step(law)
            change = other - self._read(law)
            if not isinstance(inner, OnNodes):
                change = change.at[0].set(self.region.wrap(change[0]))
            change, noise = change / nudge, 1e3 * EPS * (1 + self._size(law, self._read(law))) / nudge
        size, seed = self._size(law, change), self._seed(law)
        alive = (size > noise) & (size < np.inf) & ~row.opening
        change = jnp.where(alive, change / size, jnp.nan_to_num(seed / self._size(law, seed), posinf=0, neginf=0))
        growth = jnp.where(row.opening, 0, jnp.log(jnp.where(alive, size, jnp.minimum(noise, 1))))
        return (law, change), Report(growth, (), (), ~alive & ~row.opening)

    def report(self, note: Report, terms: Any) -> Report:
        return note

    def _read(self, law: Any) -> Array:
        if isinstance(self.inner, OnNodes):
            return self.inner.masses(law)
        return law.mean[None] if isinstance(self.inner, Kalman) else jnp.vstack([law.law.mean, law.law.P.cov])

    def _write(self, law: Any, values: Array) -> Any:
        if isinstance(self.inner, OnNodes):
            return self.inner.with_masses(law, values)
        if isinstance(self.inner, Kalman):
            return law._replace(mean=values[0])
        P = repair(values[1:])
        return law._replace(law=law.law._replace(mean=values[0], P=parts(P.T, P.D)))

    def _size(self, law: Any, change: Array) -> Array:
        if isinstance(self.inner, OnNodes):
            return abs(
                change * (jnp.exp(self.inner.cloud(law).masses.log) if isinstance(self.inner, MovingGrid) else 1)
            ).sum()
        per_sd = jnp.where(self.scale > 0, 1 / self.scale, 0)
        return jnp.linalg.norm(change * per_sd * jnp.append(1, per_sd / 2)[: len(change), None])

    def _seed(self, law: Any) -> Array:
        """A shift in a direction that is unlikely to miss any mode."""
        values, direction = self._read(law), np.random.default_rng(0).uniform(0.5, 1.5, self.system.dim)
        direction = direction * (-1) ** np.cumsum(np.arange(self.system.dim))
        if not isinstance(self.inner, OnNodes):
            return jnp.zeros_like(values).at[0].set(direction * self.scale)
        if isinstance(self.inner, MovingGrid):
            x, weights = (cloud := self.inner.cloud(law)).x, cloud.weights
        else:
            grid: Any = self.inner
            x, weights = grid.mesh.x[:, None] if hasattr(grid, "mesh") else grid.x, values
        x = x - weights @ x
        sd = jnp.sqrt(abs(weights @ x**2))
        tilt = jnp.tanh(jnp.where(sd > 1e-6 * self.scale, x / sd, 0) @ direction / 4)
        return values * (tilt - weights @ tilt)


class Decay(NamedTuple):
    """At each row of the table."""

    log_size: np.ndarray  # of the change, relative to its size at the series' first row
    vanished: np.ndarray  # it fell below what a step can resolve, so `log_size` is too high from here on
    longest: float  # step of the run


def follow(laws: RunLaws, sd: np.ndarray, first: np.ndarray) -> Decay:
    """`sd` is the filter's at each row, and `first` marks the rows that start a series."""
    run, system = laws.run, laws.run.method.system
    scale = np.quantile(np.nan_to_num(sd, posinf=0), 0.9, 0)
    twin = Twin(system=system, inner=run.method, region=Region.of(system, laws.params), scale=scale)
    report = replace(run, method=twin).reports(laws.params)
    total, losses = np.cumsum(report.loglik)[laws.steps], np.cumsum(report.doubt)[laws.steps]
    start = np.flatnonzero(first)[np.cumsum(first) - 1]
    return Decay(total - total[start], (np.diff(losses, prepend=0) > 0) & ~first, float(run.rows.gap.max()))
