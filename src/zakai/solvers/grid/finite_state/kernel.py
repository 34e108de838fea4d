"""A Markov chain on the whole numbers in a box: the forward algorithm, exact but for the states outside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes, weighted
from zakai.core.kernel import StepInfo
from zakai.laws import Law, Point, Stationary
from zakai.laws.on_grid.law import Atoms
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.solvers.grid.common import Diagnostics
from zakai.solvers.grid.kernel import GridFilter


class Tally(NamedTuple):
    masses: Array  # (states in the box,)
    undefined: Array  # the masses that were dropped since the last report, where a law was undefined


class Snapshot(NamedTuple):
    predicted: Tally
    log_likelihood: Array
    posterior: Any
    loglik: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class FiniteStateFilter(GridFilter):
    x: Any  # (n, states); repeats of the first are idle
    active: Any  # (n,)
    step: Array | None = None  # the transition matrix, if all rows share it

    def prepare(self, params: Mapping[str, Array]) -> Self:
        self = replace(self, fk=self.fk.with_params(params))
        return (
            self
            if self.fk.structure.inhomogeneous
            else replace(self, step=self._step(0.0, jnp.zeros(len(self.fk.inputs))))
        )

    def init(self, row: Steps) -> Tally:
        t, values = row.start, self.system.values(self.params, row.inputs_during)
        if not any(isinstance(law, Stationary) for law in self.system.prior(self.x[0], t, values)):
            log_masses = where_defined(lambda x: self._log_mass(self.system.prior(x, t, values), x), self.x)
            return Tally(jnp.where(self.active & ~jnp.isnan(log_masses), jnp.exp(log_masses), 0), 0.0 * self.active)
        # m P = m and Σ m = 1 at once, as m (I - P + 1 uᵀ) = u; what P loses from the box stays where it was.
        step, even = jnp.nan_to_num(self._step(t, row.inputs_during)), self.active / self.active.sum()
        matrix = jnp.diag(jnp.where(self.active, step.sum(1), 1)) - step + even
        return Tally(jnp.maximum(jnp.linalg.solve(matrix.T, even), 0), 0.0 * self.active)

    def batch_size(self, cpu: bool) -> int:
        return 1 if self.fk.structure.inhomogeneous or self.system.after_row else 2**22 // len(self.x)

    def predict(self, state: Tally, row: Steps) -> Tally:
        def move(state: Tally) -> Tally:
            return _carry(state, self._step(row.start, row.inputs_during) if self.step is None else self.step)

        return _when(self.fk.moves(row), move, state)

    def update(self, state: Tally, row: Steps) -> tuple[Tally, Snapshot]:
        log_likelihood = where_defined(partial(self.fk.log_potential, row), self.x)
        defined = jnp.where((state.masses > 0) & ~jnp.isnan(log_likelihood), log_likelihood, -jnp.inf)
        top = lax.stop_gradient(jnp.maximum(defined.max(), -1e300))
        joint = state.masses * jnp.exp(defined - top)
        possible = joint.sum() > 0
        posterior = jnp.where(possible, joint / jnp.where(possible, joint.sum(), 1), state.masses)
        return Tally(posterior, 0 * posterior), Snapshot(state, log_likelihood, posterior, jnp.log(joint.sum()) + top)

    def after_row(self, state: Tally, row: Steps) -> Tally:
        jump: Any = self.system.after_row
        values = self.system.values(self.params, row.inputs)
        return _when(
            row.applies_after_row, lambda s: _carry(s, self._matrix(lambda x: (Point(jump(x, row.t, values)),))), state
        )

    def info(self, snapshot: Snapshot, row: Steps) -> StepInfo:
        undefined = snapshot.predicted.undefined + jnp.where(
            jnp.isnan(snapshot.log_likelihood), snapshot.predicted.masses, 0
        )
        lost = abs(1 - snapshot.predicted.masses.sum() - snapshot.predicted.undefined.sum())
        diagnostics = Diagnostics(lost, 0.0, undefined.sum(), self.x[jnp.argmax(undefined)], 0.0)
        return StepInfo(
            snapshot.loglik,
            *moments(self.x, snapshot.posterior, self.fk.space),
            1e-13 + lost + diagnostics.undefined,
            diagnostics,
        )

    def nodes(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.x), snapshot.posterior

    def law(self, snapshot: Snapshot) -> Law:
        x = np.asarray(self.x)
        return Atoms(x if self.fk.dim > 1 else x[:, 0], snapshot.posterior)

    def weighted_nodes(self, state: Tally) -> tuple[Array, Array]:
        return self.x, state.masses

    def export(self, state: Tally) -> Checkpoint:
        return on_nodes(np.asarray(self.x), state.masses)

    def restore(self, state: Tally, checkpoint: Checkpoint) -> Tally:
        x, weights = weighted(checkpoint)
        held = {tuple(node): weight for node, weight in zip(x.tolist(), weights, strict=True) if weight}
        masses = np.array([held.get(tuple(node), 0.0) for node in np.asarray(self.x).tolist()])
        return state._replace(masses=masses * np.asarray(self.active))

    def _step(self, t: Any, inputs: Array) -> Array:
        laws: Any = self.system.next
        return self._matrix(lambda x: laws(x, t, self.system.values(self.params, inputs)))

    def _matrix(self, laws: Callable[[Array], tuple[Law, ...]]) -> Array:
        """The chance of going from each state to each. A row is NaN where the laws are undefined."""

        def row(x: Array) -> Array:
            found = laws(x)
            return jnp.exp(jax.vmap(lambda y: self._log_mass(found, y))(self.x))

        return jnp.where(self.active[:, None] & self.active, where_defined(row, self.x), 0)

    def _log_mass(self, laws: tuple[Law, ...], y: Array) -> Array:
        """Of independent laws, each cut to its state's range and renormalised."""
        total = jnp.zeros(())
        scalars = (law.marginal(i) for law in laws for i in range(law.size))
        for law, value, low, high in zip(scalars, y, self.fk.space.low, self.fk.space.high, strict=True):
            total += law.logpdf(value)
            if not isinstance(law, Point) and (low > 0 or high < np.inf):
                total -= jnp.log(law.cdf(high) - law.cdf(np.ceil(low) - 1))
        return total


def _when(condition: Array, move: Callable[[Tally], Tally], state: Tally) -> Tally:
    """Reverse mode makes each step's matrix again, rather than store them all."""
    return jax.checkpoint(lambda state: lax.cond(condition, move, lambda same: same, state), prevent_cse=False)(state)


def _carry(state: Tally, matrix: Array) -> Tally:
    broken = jnp.isnan(matrix).any(1)
    return Tally(state.masses @ jnp.where(broken[:, None], 0, matrix), state.undefined + state.masses * broken)
