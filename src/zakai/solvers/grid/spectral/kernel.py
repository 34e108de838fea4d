"""One state on one mesh for all rows. The Fokker–Planck equation becomes a matrix, and a prediction one product.

L = b d/dx + (a/2) d²/dx² acts on functions; masses move by its transpose, m' = m exp(t L). At a wall where a > 0 the
functions have zero slope, which reflects. Where a = 0 they need no condition, and smoothness selects the process that
leaves the wall if the drift points inwards and stays if it vanishes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from zakai.core.checkpoint import Checkpoint, on_nodes, weighted
from zakai.core.kernel import Monitor, StepInfo
from zakai.laws import Law, Point, Stationary
from zakai.laws.on_grid.law import Marginal, invert
from zakai.laws.on_grid.measure import law_nodes, log_share
from zakai.laws.state_space import moments
from zakai.model.cache import compiled
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.elements import Operators, lobatto
from zakai.numerics.semigroup import Digits, Matrices, act, times
from zakai.numerics.trees import static
from zakai.solvers.grid.common import Diagnostics, expected_drop
from zakai.solvers.grid.kernel import GridFilter
from zakai.transitions.prior_chart import prior_law, scalar_moments

# Blanes and Moan's commutator-free Magnus step of order four: two exponentials of generators at the Gauss times.
_GAUSS_TIMES = 0.5 + np.array([-1, 1]) * np.sqrt(3) / 6
_MAGNUS = 0.25 + np.array([[1, -1], [-1, 1]]) * np.sqrt(3) / 6


STRAY = 500
"""Mass at the end of a mesh has been seen to go with errors in the moments of 50 to 350 times as much."""


class Masses(NamedTuple):
    """The law: what it gives to each node."""

    masses: Array
    atom: Array | None  # a known start, until it moves, and then NaN; None if the prior is no point
    ledger: Any = None  # the matrices again: see `times`


class Precomputed(NamedTuple):
    row: Steps
    log_likelihood: Array
    likelihood: Array  # divided by exp(top)
    top: Array
    digits: Any


class Snapshot(NamedTuple):
    predicted: Array
    posterior: Any
    evidence: Array
    atom: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class SpectralElementFilter(GridFilter):
    collocated: bool = static(default=False)  # densities are read at the nodes, and any trouble just gives NaN
    diagnosed: bool = static(default=True)  # reports carry `Diagnostics`
    mesh: Operators
    digits: Digits | None  # None if the dynamics change from row to row, or are a chain's
    spacing: float = 1.0  # of the panels on which laws are integrated; runs that check each other differ in it
    rounding: float  # of each row's log-likelihood
    matrices: Any = None  # Matrices; for a chain, its tables are its transition matrix
    broken: Array | None = None  # the nodes where the dynamics are undefined

    quick_steps = True

    def prepare(self, params: Mapping[str, Array]) -> Self:
        self = replace(self, fk=self.fk.with_params(params))
        if self.fk.structure.inhomogeneous:
            return self
        generator, broken = self._generator(jnp.zeros(()), jnp.zeros(len(self.fk.inputs)))
        tables = self.digits.tables(generator) if self.digits else generator + jnp.eye(len(generator))
        return replace(self, matrices=Matrices(generator, tables), broken=broken)

    def precompute(self, row: Steps) -> Precomputed:
        digits = self.digits and self.digits.write(row.dt)
        log_likelihood = self._at_nodes(partial(self.fk.log_potential, row), self.mesh.x[:, None])
        if self.collocated:
            return Precomputed(row, log_likelihood, jnp.exp(log_likelihood), jnp.zeros(()), digits)
        defined = jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood)
        top = lax.stop_gradient(jnp.maximum(defined.max(), -1e300))
        return Precomputed(row, log_likelihood, jnp.exp(defined - top), top, digits)

    def init(self, row: Steps) -> Masses:
        return self._prior(row)._replace(ledger=self.matrices)

    def restart(self, state: Masses, row: Steps) -> Masses:
        chosen = lax.cond(row.starts_series, self._prior, lambda _: state._replace(ledger=None), row)
        return chosen._replace(ledger=state.ledger)

    def _prior(self, row: Steps) -> Masses:
        law = prior_law(self.fk, row)
        if not isinstance(law, Stationary):
            return Masses(self._measure(law), jnp.reshape(law.value, ()) + 0.0 if isinstance(law, Point) else None)
        generator, _ = self._generator(row.start, row.inputs_during)
        idle = self.mesh.weights == 0
        # m L = 0 and Σ m = 1 at once, as m (L - 1 wᵀ) = -w.
        slowest = lax.stop_gradient(abs(jnp.diag(generator)).min(where=~idle, initial=1e300))
        pull = slowest * self.mesh.weights / self.mesh.weights.sum()
        return Masses(jnp.linalg.solve((generator - pull - jnp.diag(idle * 1.0)).T, -pull), None)

    def batch_size(self, cpu: bool) -> int:
        """Series that share one matrix make a product of matrices. Otherwise each lane needs a matrix of its own."""
        irregular = self.digits and (self.digits.radix, self.digits.places) != (2, 1)
        if self.fk.structure.inhomogeneous or irregular or self.system.after_row:
            return 1 if cpu else 2**26 // len(self.mesh.x) ** 2
        return 1 if cpu and len(self.mesh.x) < 128 else 2**21 // len(self.mesh.x)

    def for_batch(self, state: Masses) -> Masses:
        return state._replace(ledger=state.ledger and Matrices(None, None))

    def predict(self, state: Masses, precomputed: Precomputed) -> Masses:
        row, (masses, atom, ledger) = precomputed.row, state
        moves = self.fk.moves(row)
        if self.digits:
            masses, ledger = self.digits.carry(masses, ledger, self.matrices, *precomputed.digits)
        elif ledger:
            moved, tables = times(masses, ledger.tables, self.matrices.tables, ())
            masses, ledger = jnp.where(moves, moved, masses), ledger._replace(tables=tables)
        else:
            masses = lax.cond(moves, lambda: self._carry(masses, row), lambda: masses)
        return Masses(masses, None if atom is None else jnp.where(moves, jnp.nan, atom), ledger)

    def update(self, state: Masses, precomputed: Precomputed) -> tuple[Masses, Snapshot]:
        joint = state.masses * precomputed.likelihood
        evidence = joint @ np.ones(len(joint))  # one step of the loop, where a sum takes two
        # After an impossible row the prediction stands, so that only that row shows the trouble.
        posterior = (
            joint / evidence
            if self.collocated
            else jnp.where(evidence == 0, state.masses, joint / jnp.where(evidence == 0, 1, evidence))
        )
        return state._replace(masses=posterior), Snapshot(state.masses, posterior, evidence, state.atom)

    def after_row(self, state: Masses, precomputed: Precomputed) -> Masses:
        row, after_row = precomputed.row, self.system.after_row
        assert after_row is not None

        def jump(x: Array) -> Array:
            return after_row(x[None], row.t, self.system.values(self.params, row.inputs))[0]

        def apply() -> Masses:
            targets = where_defined(jump, self.mesh.x)
            masses = jnp.where(jnp.isnan(targets), 0, state.masses)
            moved = self.mesh.deposit(self._onto_mesh(jnp.where(jnp.isnan(targets), self.mesh.x, targets)), masses)
            return Masses(moved, None if state.atom is None else jump(state.atom))

        return lax.cond(row.applies_after_row, apply, lambda: state._replace(ledger=None))._replace(ledger=state.ledger)

    def info(self, snapshot: Snapshot, precomputed: Precomputed) -> StepInfo:
        mesh, row, (predicted, posterior, evidence, atom) = self.mesh, precomputed.row, snapshot
        mean, sd = moments(mesh.x[:, None], posterior, self.fk.space)
        if atom is not None:
            mean, sd = (
                jnp.where(jnp.isnan(atom), mean, self.fk.space.wrap(atom[None])),
                jnp.where(jnp.isnan(atom), sd, 0),
            )
        if not self.diagnosed:
            return StepInfo(jnp.log(evidence), mean, sd, self.rounding)

        # The mesh need not cover a prior that its first row cuts down at once.
        cut = row.starts_series & (row.dt == 0)
        lost = jnp.where(cut, 0, abs(predicted) @ mesh.open) + abs(posterior) @ mesh.open
        log_density = jnp.log(jnp.where(mesh.weights > 0, abs(predicted) / mesh.weights, 0))
        peak = jnp.where(mesh.inward == 0, log_density, -jnp.inf).max()
        best = precomputed.log_likelihood.max() if self.collocated else precomputed.top
        surprise = expected_drop(precomputed.log_likelihood, posterior, best) + expected_drop(
            log_density, posterior, peak
        )
        if self.collocated:
            # A density that is read at the nodes may also have mass between them.
            lost += jnp.where(cut, 0, abs(predicted.sum() - 1))
            return StepInfo(
                jnp.log(evidence), mean, sd, self.rounding + lost, Diagnostics(lost, 0.0, 0.0, mean, surprise)
            )

        undefined = jnp.where(jnp.isnan(precomputed.log_likelihood), predicted, 0)
        undefined += jnp.where(self._broken(row), posterior, 0)
        diagnostics = Diagnostics(lost, 0.0, abs(undefined.sum()), mesh.x[jnp.argmax(undefined), None], surprise)
        error_floor = self.rounding + diagnostics.lost + diagnostics.undefined + jnp.where(evidence < 0, jnp.inf, 0)
        return StepInfo(
            jnp.log(abs(evidence)) + precomputed.top,
            *self._existing(mean, sd, posterior, row),
            error_floor,
            diagnostics,
        )

    def nodes(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.mesh.x)[:, None], snapshot.posterior

    def own_points(self, snapshots: Snapshot) -> tuple[np.ndarray, np.ndarray] | None:
        if not (self.collocated and snapshots.posterior.min() > -1e-6):
            return None
        x, weights = self.nodes(snapshots)
        ripple = -2 * np.minimum(weights.min(1, keepdims=True), 0)
        return np.broadcast_to(x, (len(weights), *x.shape)), weights * (weights > ripple)

    def law(self, snapshot: Snapshot) -> Law:
        if snapshot.atom is not None and np.isfinite(snapshot.atom):
            return Point(float(snapshot.atom))
        mesh = self.mesh.unpadded(bool(self.fk.space.periodic[0]))
        law = Marginal(mesh.nodes, snapshot.posterior[: mesh.size], *mesh.tabulate(snapshot.posterior))
        return law.opened(self.fk.space.period[0]) if mesh.circle else law

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        if self.fk.space.periodic[0]:
            return super().quantiles(snapshots, levels)
        found = invert(*self.mesh.unpadded(False).tabulate(snapshots.posterior), levels)
        if snapshots.atom is not None:
            found = np.where(np.isnan(snapshots.atom)[:, None], found, snapshots.atom[:, None])
        return found[:, None]

    def weighted_nodes(self, state: Masses) -> tuple[Array, Array]:
        return self.mesh.x[:, None], state.masses

    def export(self, state: Masses) -> Checkpoint:
        return on_nodes(*_off_mesh(self, state))

    def restore(self, state: Masses, checkpoint: Checkpoint) -> Masses:
        x, weights = weighted(checkpoint)
        idle = 4 ** int(np.ceil(np.log2(max(len(x), 1024)) / 2)) - len(x)  # points, so that few sizes are compiled
        masses = _onto_mesh(self, np.pad(x[:, 0], (0, idle), "edge"), np.pad(weights, (0, idle)))
        return state._replace(masses=masses, atom=None if state.atom is None else np.float64(np.nan))  # type: ignore[arg-type]

    def for_stream(self, state: Masses) -> tuple[Self, Masses]:
        """Without the state's copy of the matrices, which serves only gradients."""
        return self, state._replace(ledger=None)

    def stream_step(
        self, scan: Callable[..., tuple[Masses, StepInfo, Snapshot]], state: Masses
    ) -> tuple[Masses, StepInfo, Snapshot]:
        state, info, snapshot = scan(replace(self, diagnosed=True), state._replace(ledger=self.matrices))
        return state._replace(ledger=None), info, snapshot

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        alarm = 0.0 if self.fk.structure.gaussian_observations else self.surprise_alarm(info)
        if self.diagnosed:
            return Monitor(info.error_floor, alarm)
        # Its check stands for lost mass. But an outlier magnifies the ripples of both runs, which may then agree.
        return Monitor(self.rounding, alarm, moment_error=STRAY * abs(snapshot.posterior) @ self.mesh.open)

    def _existing(self, mean: Array, sd: Array, posterior: Array, row: Steps) -> tuple[Array, Array]:
        """Mark as infinite a moment that a power-law tail still feeds where that tail has next to no mass."""
        (law,) = self.system.prior(jnp.zeros(1), row.t, self.system.values(self.params, row.inputs_during))
        if isinstance(law, Point) or not (isinstance(law, Stationary) or law.heavy):
            return mean, sd
        distance = abs(self.mesh.x - self.mesh.x[jnp.argmax(posterior / (self.mesh.weights + 1e-300))])
        far = distance > jnp.where(self.mesh.open, distance, jnp.inf).min() / 30
        faint = abs(posterior @ far) < 1e-7

        def diverges(power: int) -> Array:
            return faint & ((posterior * distance**power) @ far > 0.03 * posterior @ distance**power)

        return jnp.where(diverges(1), jnp.inf, mean), jnp.where(diverges(2), jnp.inf, sd)

    def _at_nodes(self, f: Any, x: Array) -> Array:
        return jax.vmap(f)(x) if self.collocated else where_defined(f, x)

    def _onto_mesh(self, x: Array) -> Array:
        low, high = self.mesh.edges[0], self.mesh.edges[-1]
        return jnp.clip(self.fk.space.wrap(x[:, None], (low + high) / 2)[:, 0], low, high)

    def _measure(self, law: Law, keep: bool = False) -> Array:
        """A law's masses. What lies beyond the mesh is dropped or, with `keep`, put at its ends."""
        if self.collocated:
            return self.mesh.weights * jnp.exp(law.logpdf(self.mesh.x) - log_share(law, self.fk.space))
        x, masses = law_nodes(law, self.fk.space, self.mesh.edges, self.spacing)
        inside = keep | self.fk.space.periodic[0] | ((x >= self.mesh.edges[0]) & (x <= self.mesh.edges[-1]))
        return self.mesh.deposit(self._onto_mesh(x), jnp.where(inside, masses, 0))

    def _generator(self, t: Array, inputs: Array) -> tuple[Array, Array]:
        """L, or P - I for a chain; and the nodes where it is undefined, whose mass stays put."""
        mesh, system, values = self.mesh, self.system, self.system.values(self.params, inputs)
        if system.discrete_time:
            step = self._at_nodes(lambda x: self._measure(system.next(x[None], t, values)[0], True), mesh.x)
            generator = step - jnp.eye(len(step))
        else:
            sides = self._at_nodes(
                lambda x: jnp.stack(scalar_moments(self.fk.transition(Steps.at(t, inputs)), x, t)), mesh.sides.ravel()
            )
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
            finite = self.collocated | jnp.isfinite(drift + variance)
            drift, variance = (jnp.where(finite, part, 0)[:, None] for part in (drift, variance))
            return drift * mesh.first + variance / 2 * mesh.second, ~finite
        finite = self.collocated | jnp.isfinite(generator).all(1)
        return jnp.where((finite & (mesh.weights > 0))[:, None], generator, 0), ~finite

    def _broken(self, row: Steps) -> Array:
        """The nodes from which the law cannot go on after this step."""
        system, values = self.system, self.system.values(self.params, row.inputs)

        def undefined(x: Array) -> Array:
            found = [system.after_row(x, row.t, values)] if system.after_row else []
            if self.fk.structure.inhomogeneous and system.discrete_time:
                found.append(system.next(x, row.t, values)[0].logpdf(x))
            elif self.fk.structure.inhomogeneous:
                found += [system.drift(x, row.t, values), system.diffusion(x, row.t, values)]
            return jnp.array([jnp.isnan(part).any() for part in found], bool).any()

        return jax.vmap(undefined)(self.mesh.x[:, None]) | (False if self.broken is None else self.broken)

    def _carry(self, masses: Array, row: Steps) -> Array:
        start = row.start
        if self.fk.discrete_time:
            return masses + masses @ self._generator(start, row.inputs_during)[0]
        instants, mixes = (
            (_GAUSS_TIMES, _MAGNUS) if self.fk.structure.time_dependent else (np.array([0.5]), np.ones((1, 1)))
        )
        generators = jax.vmap(lambda s: self._generator(start + s * row.dt, row.inputs_during)[0])(instants)
        steps = row.dt * jnp.tensordot(mixes, generators, 1)
        return lax.scan(jax.checkpoint(lambda masses, step: (act(masses, step), None)), masses, steps)[0]


def _off_mesh(kernel: SpectralElementFilter, state: Any) -> tuple[np.ndarray, np.ndarray]:
    """The density on more nodes than the mesh has, so that a finer mesh does not see them as a comb."""
    if state.atom is not None and np.isfinite(state.atom):
        return np.full((2, 1), state.atom), np.full(2, 0.5)
    mesh = kernel.mesh.unpadded(bool(kernel.fk.space.periodic[0]))
    if mesh.stretch:
        from scipy.interpolate import make_interp_spline

        # One polynomial would spread its ripples into the tails, and the next mesh would have to follow them.
        density, u = abs(mesh.densities(state.masses)[0]), np.linspace(-1, 1, 8 * mesh.degree + 1)[1::2]
        logs = make_interp_spline(lobatto(mesh.degree)[0], np.log(density + 1e-40 * density.max()), k=5)
        x, slope = mesh.place(u)
        return x.T, np.exp(logs(u)) * slope[0]
    u, shares = _finer(mesh.degree)
    return mesh.place(u)[0].reshape(-1, 1), ((mesh.densities(state.masses) * mesh.geometry[1]) @ shares).ravel()


@cache
def _finer(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss points, and the matrix from a density at an element's nodes to its masses there."""
    u, rule = legendre.leggauss(4 * degree)
    return u, (legendre.legvander(u, degree) @ lobatto(degree)[3]).T * rule


@compiled()
def _onto_mesh(kernel: SpectralElementFilter, x: Array, weights: Array) -> Array:
    return kernel.mesh.deposit(kernel._onto_mesh(x), weights)
