"""A Markov chain on the whole numbers in a box: the forward algorithm, exact but for the states outside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, Point, Stationary
from zakai.methods.affine import chain_moves
from zakai.methods.grid.common import Region, Signs, likelihood_at, moments
from zakai.methods.grid.law import Atoms
from zakai.methods.grid.nodes import OnNodes
from zakai.methods.method import Report, static
from zakai.model.structure import Structure
from zakai.model.table import Rows
from zakai.numerics.guarded import where_defined


class Tally(NamedTuple):
    masses: Array  # (states in the box,)
    undefined: Array  # the masses that were dropped since the last report, where a law was undefined


class Note(NamedTuple):
    predicted: Tally
    log_likelihood: Array
    posterior: Any
    loglik: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Counts(OnNodes):
    structure: Structure = static()
    region: Region = static()
    x: Any  # (n, states); repeats of the first are idle
    active: Any  # (n,)
    step: Array | None = None  # the transition matrix, if all rows share it

    def prepare(self, params: Mapping[str, Array]) -> Self:
        self = replace(self, params=params)
        return (
            self if self.structure.varies else replace(self, step=self._step(0.0, jnp.zeros(len(self.system.inputs))))
        )

    def init(self, row: Rows) -> Tally:
        t, values = row.t - row.gap, self.system.values(self.params, row.held)
        if not any(isinstance(law, Stationary) for law in self.system.prior(self.x[0], t, values)):
            log_masses = where_defined(lambda x: self._log_mass(self.system.prior(x, t, values), x), self.x)
            return Tally(jnp.where(self.active & ~jnp.isnan(log_masses), jnp.exp(log_masses), 0), 0.0 * self.active)
        # m P = m and Σ m = 1 at once, as m (I - P + 1 uᵀ) = u; what P loses from the box stays where it was.
        step, even = jnp.nan_to_num(self._step(t, row.held)), self.active / self.active.sum()
        matrix = jnp.diag(jnp.where(self.active, step.sum(1), 1)) - step + even
        return Tally(jnp.maximum(jnp.linalg.solve(matrix.T, even), 0), 0.0 * self.active)

    def lanes(self, cpu: bool) -> int:
        return 1 if self.structure.varies or self.system.after_row else 2**22 // len(self.x)

    def predict(self, state: Tally, row: Rows) -> Tally:
        def move(state: Tally) -> Tally:
            return _carry(state, self._step(row.t - row.gap, row.held) if self.step is None else self.step)

        return _when(chain_moves(row), move, state)

    def update(self, state: Tally, row: Rows) -> tuple[Tally, Note]:
        log_likelihood = where_defined(likelihood_at(self.system, self.params, row), self.x)
        defined = jnp.where((state.masses > 0) & ~jnp.isnan(log_likelihood), log_likelihood, -jnp.inf)
        top = lax.stop_gradient(jnp.maximum(defined.max(), -1e300))
        joint = state.masses * jnp.exp(defined - top)
        possible = joint.sum() > 0
        posterior = jnp.where(possible, joint / jnp.where(possible, joint.sum(), 1), state.masses)
        return Tally(posterior, 0 * posterior), Note(state, log_likelihood, posterior, jnp.log(joint.sum()) + top)

    def after_row(self, state: Tally, row: Rows) -> Tally:
        jump: Any = self.system.after_row
        values = self.system.values(self.params, row.inputs)
        return _when(row.jumps, lambda s: _carry(s, self._matrix(lambda x: (Point(jump(x, row.t, values)),))), state)

    def report(self, note: Note, row: Rows) -> Report:
        undefined = note.predicted.undefined + jnp.where(jnp.isnan(note.log_likelihood), note.predicted.masses, 0)
        lost = abs(1 - note.predicted.masses.sum() - note.predicted.undefined.sum())
        signs = Signs(lost, 0.0, undefined.sum(), self.x[jnp.argmax(undefined)], 0.0)
        return Report(note.loglik, *moments(self.x, note.posterior, self.region), 1e-13 + lost + signs.undefined, signs)

    def nodes(self, note: Note) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.x), note.posterior

    def law(self, note: Note) -> Law:
        x = np.asarray(self.x)
        return Atoms(x if self.system.dim > 1 else x[:, 0], note.posterior)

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
        for law, value, low, high in zip(scalars, y, self.region.low, self.region.high, strict=True):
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
