"""One state on one mesh for all rows. The Fokker–Planck equation becomes a matrix, and a prediction one product.

L = b d/dx + (a/2) d²/dx² acts on functions; masses move by its transpose, m' = m exp(t L). At a wall where a > 0 the
functions have zero slope, which reflects. Where a = 0 they need no condition, and smoothness selects the process that
leaves the wall if the drift points inwards and stays if it vanishes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, Normal, Point, Stationary
from zakai.methods.affine import chain_moves, stationary
from zakai.methods.grid.common import (
    Region,
    Signs,
    expected_drop,
    likelihood_at,
    moments,
)
from zakai.methods.grid.equilibrium import Equilibrium
from zakai.methods.grid.law import Marginal, invert
from zakai.methods.grid.measure import law_nodes, log_share
from zakai.methods.grid.nodes import OnNodes
from zakai.methods.method import Report, static
from zakai.model.structure import Structure
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.elements import Operators
from zakai.numerics.guarded import where_defined
from zakai.numerics.semigroup import Digits, Matrices, act, times

# Blanes and Moan's commutator-free Magnus step of order four: two exponentials of generators at the Gauss times.
_GAUSS_TIMES = 0.5 + np.array([-1, 1]) * np.sqrt(3) / 6
_MAGNUS = 0.25 + np.array([[1, -1], [-1, 1]]) * np.sqrt(3) / 6


class Masses(NamedTuple):
    """The law: what it gives to each node."""

    masses: Array
    atom: Array | None  # a known start, until it moves, and then NaN; None if the prior is no point
    ledger: Any = None  # the matrices again: see `times`


class Terms(NamedTuple):
    row: Rows
    log_likelihood: Array
    likelihood: Array  # divided by exp(top)
    top: Array
    digits: Any


class Note(NamedTuple):
    predicted: Array
    posterior: Any
    evidence: Array
    atom: Any


def prior_law(system: System, structure: Structure, region: Region, params: Values, row: Rows) -> Law:
    """The prior of a model with one state. It stays a `Stationary` marker only where it has no closed form."""
    t, values = row.t - row.gap, system.values(params, row.held)
    (law,) = system.prior(jnp.zeros(1), t, values)
    if not isinstance(law, Stationary) or region.circles[0]:
        return law
    if structure.affine_transition and not region.bounded[0]:
        mean, cov = stationary(system, structure, params, row)
        return Normal(mean[0], jnp.sqrt(cov[0, 0]))
    if system.next is not None:
        return law
    return Equilibrium(lambda x: coefficients(system, x, t, values), region.low[0], region.high[0])


def coefficients(system: System, x: Array, t: Array, values: Values) -> tuple[Array, Array]:
    """The drift b and the squared diffusion a of one state."""
    return system.drift(x[None], t, values)[0], (system.diffusion(x[None], t, values) ** 2).sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class FixedGrid(OnNodes):
    structure: Structure = static()
    region: Region = static()
    lean: bool = static(default=False)  # densities are read at the nodes, and any trouble just gives NaN
    watchful: bool = static(default=True)  # reports carry `Signs`
    mesh: Operators
    digits: Digits | None  # None if the dynamics change from row to row, or are a chain's
    spacing: float = 1.0  # of the panels on which laws are integrated; runs that check each other differ in it
    rounding: float  # of each row's log-likelihood
    matrices: Any = None  # Matrices; for a chain, its tables are its transition matrix
    broken: Array | None = None  # the nodes where the dynamics are undefined

    def prepare(self, params: Mapping[str, Array]) -> Self:
        self = replace(self, params=params)
        if self.structure.varies:
            return self
        generator, broken = self._generator(jnp.zeros(()), jnp.zeros(len(self.system.inputs)))
        tables = self.digits.tables(generator) if self.digits else generator + jnp.eye(len(generator))
        return replace(self, matrices=Matrices(generator, tables), broken=broken)

    def terms(self, row: Rows) -> Terms:
        digits = self.digits and self.digits.write(row.gap)
        log_likelihood = self._at_nodes(likelihood_at(self.system, self.params, row), self.mesh.x[:, None])
        if self.lean:
            return Terms(row, log_likelihood, jnp.exp(log_likelihood), jnp.zeros(()), digits)
        defined = jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood)
        top = lax.stop_gradient(jnp.maximum(defined.max(), -1e300))
        return Terms(row, log_likelihood, jnp.exp(defined - top), top, digits)

    def init(self, row: Rows) -> Masses:
        return self._prior(row)._replace(ledger=self.matrices)

    def restart(self, state: Masses, row: Rows) -> Masses:
        chosen = lax.cond(row.first, self._prior, lambda _: state._replace(ledger=None), row)
        return chosen._replace(ledger=state.ledger)

    def _prior(self, row: Rows) -> Masses:
        law = prior_law(self.system, self.structure, self.region, self.params, row)
        if not isinstance(law, Stationary):
            return Masses(self._measure(law), jnp.reshape(law.value, ()) + 0.0 if isinstance(law, Point) else None)
        generator, _ = self._generator(row.t - row.gap, row.held)
        idle = self.mesh.weights == 0
        # m L = 0 and Σ m = 1 at once, as m (L - 1 wᵀ) = -w.
        slowest = lax.stop_gradient(abs(jnp.diag(generator)).min(where=~idle, initial=1e300))
        pull = slowest * self.mesh.weights / self.mesh.weights.sum()
        return Masses(jnp.linalg.solve((generator - pull - jnp.diag(idle * 1.0)).T, -pull), None)

    def lanes(self, cpu: bool) -> int:
        """Series that share one matrix make a product of matrices. Otherwise each lane needs a matrix of its own."""
        irregular = self.digits and (self.digits.radix, self.digits.places) != (2, 1)
        if self.structure.varies or irregular or self.system.after_row:
            return 1 if cpu else 2**26 // len(self.mesh.x) ** 2
        return 1 if cpu and len(self.mesh.x) < 128 else 2**21 // len(self.mesh.x)

    def in_lane(self, state: Masses) -> Masses:
        return state._replace(ledger=state.ledger and Matrices(None, None))

    def predict(self, state: Masses, terms: Terms) -> Masses:
        row, (masses, atom, ledger) = terms.row, state
        moves = chain_moves(row) if self.system.next else row.gap > 0
        if self.digits:
            masses, ledger = self.digits.carry(masses, ledger, self.matrices, *terms.digits)
        elif ledger:
            moved, tables = times(masses, ledger.tables, self.matrices.tables, ())
            masses, ledger = jnp.where(moves, moved, masses), ledger._replace(tables=tables)
        else:
            masses = lax.cond(moves, lambda: self._carry(masses, row), lambda: masses)
        return Masses(masses, None if atom is None else jnp.where(moves, jnp.nan, atom), ledger)

    def update(self, state: Masses, terms: Terms) -> tuple[Masses, Note]:
        joint = state.masses * terms.likelihood
        evidence = joint @ np.ones(len(joint))  # one step of the loop, where a sum takes two
        # After an impossible row the prediction stands, so that only that row shows the trouble.
        posterior = (
            joint / evidence
            if self.lean
            else jnp.where(evidence == 0, state.masses, joint / jnp.where(evidence == 0, 1, evidence))
        )
        return state._replace(masses=posterior), Note(state.masses, posterior, evidence, state.atom)

    def after_row(self, state: Masses, terms: Terms) -> Masses:
        row, after_row = terms.row, self.system.after_row
        assert after_row is not None

        def jump(x: Array) -> Array:
            return after_row(x[None], row.t, self.system.values(self.params, row.inputs))[0]

        def apply() -> Masses:
            targets = where_defined(jump, self.mesh.x)
            masses = jnp.where(jnp.isnan(targets), 0, state.masses)
            moved = self.mesh.deposit(self._onto_mesh(jnp.where(jnp.isnan(targets), self.mesh.x, targets)), masses)
            return Masses(moved, None if state.atom is None else jump(state.atom))

        return lax.cond(row.jumps, apply, lambda: state._replace(ledger=None))._replace(ledger=state.ledger)

    def report(self, note: Note, terms: Terms) -> Report:
        mesh, row, (predicted, posterior, evidence, atom) = self.mesh, terms.row, note
        mean, sd = moments(mesh.x[:, None], posterior, self.region)
        if atom is not None:
            mean, sd = jnp.where(jnp.isnan(atom), mean, self.region.wrap(atom[None])), jnp.where(jnp.isnan(atom), sd, 0)
        if not self.watchful:
            return Report(jnp.log(evidence), mean, sd, self.rounding)

        # The mesh need not cover a prior that its first row cuts down at once.
        cut = row.first & (row.gap == 0)
        lost = jnp.where(cut, 0, abs(predicted) @ mesh.open) + abs(posterior) @ mesh.open
        log_density = jnp.log(jnp.where(mesh.weights > 0, abs(predicted) / mesh.weights, 0))
        peak = jnp.where(mesh.inward == 0, log_density, -jnp.inf).max()
        best = terms.log_likelihood.max() if self.lean else terms.top
        surprise = expected_drop(terms.log_likelihood, posterior, best) + expected_drop(log_density, posterior, peak)
        if self.lean:
            # A density that is read at the nodes may also have mass between them.
            lost += jnp.where(cut, 0, abs(predicted.sum() - 1))
            return Report(jnp.log(evidence), mean, sd, self.rounding + lost, Signs(lost, 0.0, 0.0, mean, surprise))

        undefined = jnp.where(jnp.isnan(terms.log_likelihood), predicted, 0)
        undefined += jnp.where(self._broken(row), posterior, 0)
        signs = Signs(lost, 0.0, abs(undefined.sum()), mesh.x[jnp.argmax(undefined), None], surprise)
        doubt = self.rounding + signs.lost + signs.undefined + jnp.where(evidence < 0, jnp.inf, 0)
        return Report(jnp.log(abs(evidence)) + terms.top, *self._existing(mean, sd, posterior, row), doubt, signs)

    def nodes(self, note: Note) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.mesh.x)[:, None], note.posterior

    def own_points(self, notes: Note) -> tuple[np.ndarray, np.ndarray] | None:
        if not (self.lean and notes.posterior.min() > -1e-6):
            return None
        x, weights = self.nodes(notes)
        ripple = -2 * np.minimum(weights.min(1, keepdims=True), 0)
        return np.broadcast_to(x, (len(weights), *x.shape)), weights * (weights > ripple)

    def law(self, note: Note) -> Law:
        if note.atom is not None and np.isfinite(note.atom):
            return Point(float(note.atom))
        mesh = self.mesh.unpadded(bool(self.region.circles[0]))
        law = Marginal(mesh.nodes, note.posterior[: mesh.size], *mesh.tabulate(note.posterior))
        return law.opened(self.region.period[0]) if mesh.circle else law

    def quantiles(self, notes: Note, levels: np.ndarray) -> np.ndarray:
        if self.region.circles[0]:
            return super().quantiles(notes, levels)
        found = invert(*self.mesh.unpadded(False).tabulate(notes.posterior), levels)
        if notes.atom is not None:
            found = np.where(np.isnan(notes.atom)[:, None], found, notes.atom[:, None])
        return found[:, None]

    def _existing(self, mean: Array, sd: Array, posterior: Array, row: Rows) -> tuple[Array, Array]:
        """Mark as infinite a moment that a power-law tail still feeds where that tail has next to no mass."""
        (law,) = self.system.prior(jnp.zeros(1), row.t, self.system.values(self.params, row.held))
        if isinstance(law, Point) or not (isinstance(law, Stationary) or law.heavy):
            return mean, sd
        distance = abs(self.mesh.x - self.mesh.x[jnp.argmax(posterior / (self.mesh.weights + 1e-300))])
        far = distance > jnp.where(self.mesh.open, distance, jnp.inf).min() / 30
        faint = abs(posterior @ far) < 1e-7

        def diverges(power: int) -> Array:
            return faint & ((posterior * distance**power) @ far > 0.03 * posterior @ distance**power)

        return jnp.where(diverges(1), jnp.inf, mean), jnp.where(diverges(2), jnp.inf, sd)

    def _at_nodes(self, f: Any, x: Array) -> Array:
        return jax.vmap(f)(x) if self.lean else where_defined(f, x)

    def _onto_mesh(self, x: Array) -> Array:
        low, high = self.mesh.edges[0], self.mesh.edges[-1]
        return jnp.clip(self.region.wrap(x[:, None], (low + high) / 2)[:, 0], low, high)

    def _measure(self, law: Law, keep: bool = False) -> Array:
        """A law's masses. What lies beyond the mesh is dropped or, with `keep`, put at its ends."""
        if self.lean:
            return self.mesh.weights * jnp.exp(law.logpdf(self.mesh.x) - log_share(law, self.region))
        x, masses = law_nodes(law, self.region, self.mesh.edges, self.spacing)
        inside = keep | self.region.circles[0] | ((x >= self.mesh.edges[0]) & (x <= self.mesh.edges[-1]))
        return self.mesh.deposit(self._onto_mesh(x), jnp.where(inside, masses, 0))

    def _generator(self, t: Array, inputs: Array) -> tuple[Array, Array]:
        """L, or P - I for a chain; and the nodes where it is undefined, whose mass stays put."""
        mesh, system, values = self.mesh, self.system, self.system.values(self.params, inputs)
        if system.next is not None:
            step = self._at_nodes(lambda x: self._measure(system.next(x[None], t, values)[0], True), mesh.x)
            generator = step - jnp.eye(len(step))
        else:
            sides = self._at_nodes(lambda x: jnp.stack(coefficients(system, x, t, values)), mesh.sides.ravel())
            left, right = jnp.split(sides, 2)
            drift, variance = (right + mesh.left_share[:, None] * (left - right)).T
            inflow, beside = (
                mesh.inward * drift,
                jnp.where(mesh.inward > 0, jnp.roll(variance, -1), jnp.roll(variance, 1)),
            )
            # Noise that fades more slowly than the distance to a wall still reflects there, though it is zero on it.
            fades = (variance > 1e-10 * beside) & (variance < 0.3 * beside) & (inflow > 1e-9 * abs(drift).max())
            variance = jnp.where(fades & ~mesh.open, beside, variance)
            # An open end absorbs, unless the drift sweeps in so fast that no diffusion reaches it.
            absorbs = mesh.open & (8 * inflow * mesh.weights <= variance)
            drift = jnp.where(absorbs | ((inflow < 0) & (variance < -1e-6 * inflow * mesh.weights)), 0, drift)
            variance = jnp.where(absorbs, 0, variance)
            finite = self.lean | jnp.isfinite(drift + variance)
            drift, variance = (jnp.where(finite, part, 0)[:, None] for part in (drift, variance))
            return drift * mesh.first + variance / 2 * mesh.second, ~finite
        finite = self.lean | jnp.isfinite(generator).all(1)
        return jnp.where((finite & (mesh.weights > 0))[:, None], generator, 0), ~finite

    def _broken(self, row: Rows) -> Array:
        """The nodes from which the law cannot go on after this step."""
        system, values = self.system, self.system.values(self.params, row.inputs)

        def undefined(x: Array) -> Array:
            found = [system.after_row(x, row.t, values)] if system.after_row else []
            if self.structure.varies and system.next:
                found.append(system.next(x, row.t, values)[0].logpdf(x))
            elif self.structure.varies:
                found += [system.drift(x, row.t, values), system.diffusion(x, row.t, values)]
            return jnp.array([jnp.isnan(part).any() for part in found], bool).any()

        return jax.vmap(undefined)(self.mesh.x[:, None]) | (False if self.broken is None else self.broken)

    def _carry(self, masses: Array, row: Rows) -> Array:
        start = row.t - row.gap
        if self.system.next is not None:
            return masses + masses @ self._generator(start, row.held)[0]
        instants, mixes = (_GAUSS_TIMES, _MAGNUS) if self.structure.timed else (np.array([0.5]), np.ones((1, 1)))
        generators = jax.vmap(lambda s: self._generator(start + s * row.gap, row.held)[0])(instants)
        steps = row.gap * jnp.tensordot(mixes, generators, 1)
        return lax.scan(jax.checkpoint(lambda masses, step: (act(masses, step), None)), masses, steps)[0]
