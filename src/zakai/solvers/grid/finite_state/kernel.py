"""A Markov chain on the whole numbers in a box: the forward algorithm of a hidden Markov model (Rabiner, 1989).

It is exact but for the mass that leaves the box, as in the finite state projection of Munsky and Khammash (2006).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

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
from zakai.model.terms import Values
from zakai.numerics.autodiff import where_defined
from zakai.numerics.trees import Numbers
from zakai.solvers.grid.diagnostics import Diagnostics
from zakai.solvers.grid.kernel import GridFilter


class Probabilities(NamedTuple):
    masses: Array  # (states in the box,)
    undefined: Array  # the masses that were dropped since the last update, where a law was undefined


class Snapshot(NamedTuple):
    predicted: Probabilities
    log_likelihood: Array
    posterior: Numbers
    loglik: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class FiniteStateFilter(GridFilter):
    x: Numbers  # (n, states); repeats of the first are idle
    active: Numbers  # (n,) false for those
    transition: Array | None = None  # the transition matrix, if all rows share it

    def prepare(self, params: Values) -> Self:
        self = replace(self, fk=self.fk.with_params(params))
        if self.fk.structure.inhomogeneous:
            return self
        return replace(self, transition=self._transition(self.fk.blank_step))

    def init(self, step: Steps) -> Probabilities:
        if any(isinstance(law, Stationary) for law in self.fk.initial(step, self.x[0])):
            return Probabilities(self._stationary(step), 0.0 * self.active)
        log_masses = where_defined(lambda x: self._log_mass(self.fk.initial(step, x), x), self.x)
        masses = jnp.where(self.active & ~jnp.isnan(log_masses), jnp.exp(log_masses), 0)
        return Probabilities(masses, 0.0 * self.active)

    def batch_size(self, cpu: bool) -> int:
        return 1 if self.fk.structure.inhomogeneous or self.fk.has_after_row else 2**22 // len(self.x)

    def predict(self, state: Probabilities, step: Steps) -> Probabilities:
        def move(state: Probabilities) -> Probabilities:
            return _carry(state, self._transition(step) if self.transition is None else self.transition)

        return _when(self.fk.moves(step), move, state)

    def update(self, state: Probabilities, step: Steps) -> tuple[Probabilities, Snapshot]:
        log_likelihood = where_defined(partial(self.fk.log_potential, step), self.x)
        defined = jnp.where((state.masses > 0) & ~jnp.isnan(log_likelihood), log_likelihood, -jnp.inf)
        top = lax.stop_gradient(jnp.maximum(defined.max(), -1e300))
        joint = state.masses * jnp.exp(defined - top)
        possible = joint.sum() > 0
        posterior = jnp.where(possible, joint / jnp.where(possible, joint.sum(), 1), state.masses)
        return Probabilities(posterior, 0 * posterior), Snapshot(
            state, log_likelihood, posterior, jnp.log(joint.sum()) + top
        )

    def after_row(self, state: Probabilities, step: Steps) -> Probabilities:
        def jump(state: Probabilities) -> Probabilities:
            return _carry(state, self._matrix(lambda x: (Point(self.fk.after_row(step, x)),)))

        return _when(step.applies_after_row, jump, state)

    def info(self, snapshot: Snapshot, step: Steps) -> StepInfo:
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

    def weighted_nodes(self, state: Probabilities) -> tuple[Array, Array]:
        return self.x, state.masses

    def export(self, state: Probabilities) -> Checkpoint:
        return on_nodes(np.asarray(self.x), state.masses)

    def restore(self, state: Probabilities, checkpoint: Checkpoint) -> Probabilities:
        x, weights = weighted(checkpoint)
        held = {tuple(node): weight for node, weight in zip(x.tolist(), weights, strict=True) if weight}
        masses = np.array([held.get(tuple(node), 0.0) for node in np.asarray(self.x).tolist()])
        return state._replace(masses=masses * np.asarray(self.active))

    def _stationary(self, step: Steps) -> Array:
        """m P = m and Σ m = 1 at once, as m (I - P + 1 uᵀ) = u. What P loses from the box stays where it was."""
        P = jnp.nan_to_num(self._transition(step))
        u = self.active / self.active.sum()
        matrix = jnp.diag(jnp.where(self.active, P.sum(1), 1)) - P + u
        return jnp.maximum(jnp.linalg.solve(matrix.T, u), 0)

    def _transition(self, step: Steps) -> Array:
        return self._matrix(self.fk.transition(step).laws)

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


def _when(condition: Array, move: Callable[[Probabilities], Probabilities], state: Probabilities) -> Probabilities:
    """Reverse mode makes each step's matrix again, rather than store them all."""
    return jax.checkpoint(lambda state: lax.cond(condition, move, lambda same: same, state), prevent_cse=False)(state)


def _carry(state: Probabilities, matrix: Array) -> Probabilities:
    broken = jnp.isnan(matrix).any(1)
    return Probabilities(state.masses @ jnp.where(broken[:, None], 0, matrix), state.undefined + state.masses * broken)
