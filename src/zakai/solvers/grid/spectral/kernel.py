"""One state on one mesh of spectral elements (Patera, 1984) for all rows.

The Fokker–Planck equation becomes a matrix. Unless that changes from step to step its exponentials are tabulated, so a
prediction is a product with a matrix or two, and an update a product with the likelihood at the nodes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes
from zakai.core.kernel import Monitor, StepInfo
from zakai.laws import Law, Point, Stationary
from zakai.laws.on_grid.law import Marginal, invert
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.autodiff import where_defined
from zakai.numerics.elements import Mesh, Operators
from zakai.numerics.semigroup import ExponentialTable, Matrices, times
from zakai.numerics.trees import Numbers, static
from zakai.solvers.grid.diagnostics import Diagnostics, expected_drop
from zakai.solvers.grid.kernel import GridFilter
from zakai.solvers.grid.spectral import checkpoint as stored
from zakai.solvers.grid.spectral.operators import ModelOnMesh
from zakai.transitions.prior_chart import prior_law

STRAY = 500
"""Mass at the end of a mesh has been seen to go with errors in the moments of 50 to 350 times as much."""


class Masses(NamedTuple):
    """The law: what it gives to each node."""

    masses: Numbers  # (nodes,)
    atom: Numbers  # a known start, until it moves, and then NaN; None if the prior is no point
    carrier: Matrices | None = None  # for the matrices' cotangents: see `times`


class Precomputed(NamedTuple):
    step: Steps
    log_likelihood: Array
    likelihood: Array  # divided by exp(top)
    top: Array
    digits: tuple[Array, Array] | None  # of the gap, and its rest


class Snapshot(NamedTuple):
    predicted: Array
    posterior: Numbers
    evidence: Array  # divided by exp(top)
    atom: Numbers


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class SpectralElementFilter(GridFilter):
    """A single stretched element is `collocated`, which compiles and runs faster but cannot say what went wrong."""

    collocated: bool = static(default=False)  # densities are read at the nodes, not integrated; trouble gives NaN
    diagnosed: bool = static(default=True)  # infos carry `Diagnostics`
    mesh: Operators
    exponentials: ExponentialTable | None  # None if the dynamics change from row to row, or are a chain's
    spacing: float = 1.0  # of the panels on which laws are integrated; runs that check each other differ in it
    rounding: float  # of each row's log-likelihood
    matrices: Matrices | None = None  # for a chain, their tables are its transition matrix
    broken: Array | None = None  # the nodes where the dynamics are undefined

    quick_steps = True

    @property
    def on_mesh(self) -> ModelOnMesh:
        return ModelOnMesh(self.fk, self.mesh, self.collocated, self.spacing)

    @property
    def host_mesh(self) -> Mesh:
        """The mesh without its idle nodes, on the host."""
        return self.mesh.unpadded(bool(self.fk.space.periodic[0]))

    def prepare(self, params: Values) -> Self:
        self = replace(self, fk=self.fk.with_params(params))
        if self.fk.structure.inhomogeneous:
            return self
        generator, broken = self.on_mesh.generator(jnp.zeros(()), jnp.zeros(len(self.fk.inputs)))
        tables = self.exponentials.tables(generator) if self.exponentials else generator + jnp.eye(len(generator))
        return replace(self, matrices=Matrices(generator, tables), broken=broken)

    def precompute(self, step: Steps) -> Precomputed:
        digits = self.exponentials.digits(step.dt) if self.exponentials else None
        log_likelihood = self.on_mesh.at_nodes(partial(self.fk.log_potential, step), self.mesh.x[:, None])
        if self.collocated:
            return Precomputed(step, log_likelihood, jnp.exp(log_likelihood), jnp.zeros(()), digits)
        defined = jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood)
        top = lax.stop_gradient(jnp.maximum(defined.max(), -1e300))
        return Precomputed(step, log_likelihood, jnp.exp(defined - top), top, digits)

    def init(self, step: Steps) -> Masses:
        return self._prior(step)._replace(carrier=self.matrices)

    def restart(self, state: Masses, step: Steps) -> Masses:
        chosen = lax.cond(step.starts_series, self._prior, lambda _: state._replace(carrier=None), step)
        return chosen._replace(carrier=state.carrier)

    def _prior(self, step: Steps) -> Masses:
        law = prior_law(self.fk, step)
        if isinstance(law, Stationary):
            return Masses(self.on_mesh.stationary(step), None)
        masses = self.on_mesh.masses_of(law)
        return Masses(masses, jnp.reshape(law.value, ()) + 0.0 if isinstance(law, Point) else None)

    def batch_size(self, cpu: bool) -> int:
        """Series that share one matrix make a product of matrices. Otherwise each needs a matrix of its own."""
        irregular = self.exponentials and not self.exponentials.regular
        if self.fk.structure.inhomogeneous or irregular or self.fk.has_after_row:
            return 1 if cpu else 2**26 // len(self.mesh.x) ** 2
        return 1 if cpu and len(self.mesh.x) < 128 else 2**21 // len(self.mesh.x)

    def for_batch(self, state: Masses) -> Masses:
        return state._replace(carrier=state.carrier and Matrices(None, None))

    def predict(self, state: Masses, precomputed: Precomputed) -> Masses:
        step, matrices = precomputed.step, self.matrices
        masses, atom, carrier = state
        moves = self.fk.moves(step)
        if self.exponentials:
            assert carrier and matrices and precomputed.digits
            masses, carrier = self.exponentials.apply(masses, carrier, matrices, *precomputed.digits)
        elif carrier and matrices:
            moved, tables = times(masses, carrier.tables, matrices.tables, ())
            masses = jnp.where(moves, moved, masses)
            carrier = carrier._replace(tables=tables)
        else:
            masses = lax.cond(moves, lambda: self.on_mesh.moved(masses, step), lambda: masses)
        return Masses(masses, None if atom is None else jnp.where(moves, jnp.nan, atom), carrier)

    def update(self, state: Masses, precomputed: Precomputed) -> tuple[Masses, Snapshot]:
        joint = state.masses * precomputed.likelihood
        evidence = joint @ np.ones(len(joint))  # one step of the loop, where a sum takes two
        if self.collocated:
            posterior = joint / evidence
        else:  # after an impossible row the prediction stands, so that only that row shows the trouble
            posterior = jnp.where(evidence == 0, state.masses, joint / jnp.where(evidence == 0, 1, evidence))
        return state._replace(masses=posterior), Snapshot(state.masses, posterior, evidence, state.atom)

    def after_row(self, state: Masses, precomputed: Precomputed) -> Masses:
        step = precomputed.step

        def jump(x: Array) -> Array:
            return self.fk.after_row(step, x[None])[0]

        def apply() -> Masses:
            targets = where_defined(jump, self.mesh.x)
            masses = jnp.where(jnp.isnan(targets), 0, state.masses)
            moved = self.on_mesh.deposit(jnp.where(jnp.isnan(targets), self.mesh.x, targets), masses)
            return Masses(moved, None if state.atom is None else jump(state.atom))

        after = lax.cond(step.applies_after_row, apply, lambda: state._replace(carrier=None))
        return after._replace(carrier=state.carrier)

    def info(self, snapshot: Snapshot, precomputed: Precomputed) -> StepInfo:
        mesh, step = self.mesh, precomputed.step
        predicted, posterior, evidence, _ = snapshot
        mean, sd = self._moments(snapshot)
        if not self.diagnosed:
            return StepInfo(jnp.log(evidence), mean, sd, self.rounding)

        # The mesh need not cover a prior that its first row cuts down at once.
        cut = step.starts_series & (step.dt == 0)
        lost = jnp.where(cut, 0, abs(predicted) @ mesh.open) + abs(posterior) @ mesh.open
        excess_nll = self._excess_nll(snapshot, precomputed)
        if self.collocated:
            # A density that is read at the nodes may also have mass between them.
            lost += jnp.where(cut, 0, abs(predicted.sum() - 1))
            diagnostics = Diagnostics(lost, 0.0, 0.0, mean, excess_nll)
            return StepInfo(jnp.log(evidence), mean, sd, self.rounding + lost, diagnostics)

        undefined = jnp.where(jnp.isnan(precomputed.log_likelihood), predicted, 0)
        broken = self.on_mesh.undefined_after(step) | (False if self.broken is None else self.broken)
        undefined += jnp.where(broken, posterior, 0)
        diagnostics = Diagnostics(lost, 0.0, abs(undefined.sum()), mesh.x[jnp.argmax(undefined), None], excess_nll)
        error_floor = self.rounding + diagnostics.lost + diagnostics.undefined + jnp.where(evidence < 0, jnp.inf, 0)
        loglik = jnp.log(abs(evidence)) + precomputed.top
        return StepInfo(loglik, *self._existing(mean, sd, posterior, step), error_floor, diagnostics)

    def _moments(self, snapshot: Snapshot) -> tuple[Array, Array]:
        mean, sd = moments(self.mesh.x[:, None], snapshot.posterior, self.fk.space)
        if (atom := snapshot.atom) is None:
            return mean, sd
        return jnp.where(jnp.isnan(atom), mean, self.fk.space.wrap(atom[None])), jnp.where(jnp.isnan(atom), sd, 0)

    def _excess_nll(self, snapshot: Snapshot, precomputed: Precomputed) -> Array:
        """See `Diagnostics`. The ends are left out of the density's peak, since mass may pile up there."""
        mesh, posterior = self.mesh, snapshot.posterior
        log_density = jnp.log(jnp.where(mesh.weights > 0, abs(snapshot.predicted) / mesh.weights, 0))
        peak = jnp.where(mesh.inward == 0, log_density, -jnp.inf).max()
        best = precomputed.log_likelihood.max() if self.collocated else precomputed.top
        return expected_drop(precomputed.log_likelihood, posterior, best) + expected_drop(log_density, posterior, peak)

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
        mesh = self.host_mesh
        law = Marginal(mesh.nodes, snapshot.posterior[: mesh.size], *mesh.tabulate(snapshot.posterior))
        return law.opened(self.fk.space.period[0]) if mesh.periodic else law

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        if self.fk.space.periodic[0]:
            return super().quantiles(snapshots, levels)
        found = invert(*self.host_mesh.tabulate(snapshots.posterior), levels)
        if snapshots.atom is not None:
            found = np.where(np.isnan(snapshots.atom)[:, None], found, snapshots.atom[:, None])
        return found[:, None]

    def weighted_nodes(self, state: Masses) -> tuple[Array, Array]:
        return self.mesh.x[:, None], state.masses

    def export(self, state: Masses) -> Checkpoint:
        if state.atom is not None and np.isfinite(state.atom):
            return on_nodes(np.full((2, 1), state.atom), np.full(2, 0.5))
        return stored.export(self.host_mesh, state.masses)

    def restore(self, state: Masses, checkpoint: Checkpoint) -> Masses:
        atom = None if state.atom is None else np.float64(np.nan)
        return state._replace(masses=stored.restore(self.fk, self.mesh, checkpoint), atom=atom)

    def for_stream(self, state: Masses) -> tuple[Self, Masses]:
        """Without the state's copy of the matrices, which serves only gradients."""
        return self, state._replace(carrier=None)

    def stream_step(
        self, scan: Callable[..., tuple[Masses, StepInfo, Snapshot]], state: Masses
    ) -> tuple[Masses, StepInfo, Snapshot]:
        state, info, snapshot = scan(replace(self, diagnosed=True), state._replace(carrier=self.matrices))
        return state._replace(carrier=None), info, snapshot

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        alarm = 0.0 if self.fk.structure.gaussian_observations else self.cusum_increment(info)
        if self.diagnosed:
            return Monitor(info.error_floor, alarm)
        # Its check stands for lost mass. But an outlier magnifies the ripples of both runs, which may then agree.
        return Monitor(self.rounding, alarm, moment_error=STRAY * abs(snapshot.posterior) @ self.mesh.open)

    def _existing(self, mean: Array, sd: Array, posterior: Array, step: Steps) -> tuple[Array, Array]:
        """Mark as infinite a moment that a power-law tail still feeds where that tail has next to no mass."""
        (law,) = self.fk.initial(step)
        if isinstance(law, Point) or not (isinstance(law, Stationary) or law.heavy):
            return mean, sd
        distance = abs(self.mesh.x - self.mesh.x[jnp.argmax(posterior / (self.mesh.weights + 1e-300))])
        far = distance > jnp.where(self.mesh.open, distance, jnp.inf).min() / 30
        faint = abs(posterior @ far) < 1e-7

        def diverges(power: int) -> Array:
            return faint & ((posterior * distance**power) @ far > 0.03 * posterior @ distance**power)

        return jnp.where(diverges(1), jnp.inf, mean), jnp.where(diverges(2), jnp.inf, sd)
