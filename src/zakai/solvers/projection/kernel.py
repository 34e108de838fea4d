"""The projection filter: move a probability measure, then refit the family to it.

No equation for the parameters is integrated, so none can leave the family. As the steps shrink this tends to the filter
of Brigo, Hanzon and LeGland (1999), at order one. Between rows, that filter's Hellinger distance from the true law
grows by at most the integral of ‖R‖, where R is the part of d√q/dt that lies outside the family's tangent space.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes, weighted
from zakai.core.kernel import Monitor, Resumable, StepInfo
from zakai.laws import Law, Point
from zakai.laws.on_grid.law import Marginal, line_marginal
from zakai.laws.on_grid.points import COUNT, fine_points
from zakai.laws.state_space import moments
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.autodiff import until, where_defined
from zakai.numerics.cubature import gauss_hermite
from zakai.numerics.precision import float64
from zakai.numerics.trees import Numbers, static
from zakai.numerics.xla import barrier
from zakai.solvers.gaussian.kernel import residual_diagnostics
from zakai.solvers.projection.families import FITTED, Family, least_squares
from zakai.solvers.projection.law import Line, Surface
from zakai.solvers.projection.transport import EXPLODED, Transport
from zakai.solvers.projection.update import Density, Update, log_density
from zakai.solvers.projection.window import Quadrature, Window
from zakai.transitions.prior_chart import prior_chart
from zakai.transitions.simulate import PathSimulator

MOST_ROUGHNESS = 1.5
"""Nodes that leave a law rougher than this are refined."""

MOST_STEPS = 4000
"""In a gap. Dynamics that need more have exploded, or are in the wrong units of time."""

TIMED_STEPS = 4
"""The fewest in a gap if the dynamics depend on time, which their rates in the state do not show."""


class Diagnostics(NamedTuple):
    """What has happened since the last update."""

    time: Numbers = 0.0
    residual: Numbers = 0.0  # the integral of the residual's norm
    steps: Numbers = 0.0
    degree: Numbers = np.inf  # the lowest that was fitted
    misfit: Numbers = 0.0  # the worst of `Fit`
    roughness: Numbers = 0.0  # the worst of `Quadrature.roughness`
    lost: Numbers = 0.0  # mass that exploded, or lay where a formula is undefined
    lost_at: Numbers = None  # (states,) where most of it did


class State(NamedTuple):
    density: Density
    x: Array  # (states, n) its nodes
    weights: Array  # (n,) NaN once the filter has failed
    diagnostics: Diagnostics


class Progress(NamedTuple):
    """Part of the way across a gap."""

    state: State
    left: Array  # time
    pieces: Array  # of the current step, still to take
    h: Array  # their length
    window: Window  # in which that step ends
    time: Array  # when the residual was last read
    norm: Array  # what it was


class Held(NamedTuple):
    """A window whose limits a refit keeps, where that `applies`."""

    applies: Array
    window: Window


class Snapshot(NamedTuple):
    density: Density
    diagnostics: Diagnostics
    loglik: Array
    mean: Array
    sd: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ProjectionFilter(Resumable[State, Snapshot]):
    """Its law is a density of the family, with the nodes and weights of a quadrature rule for it."""

    substeps: int | None = static()  # equal steps in each gap, in place of step control
    family: Family = static()
    quadrature: Quadrature = static()
    branching: int = static()  # points for each noise
    most_passes: int = static()  # passes of the loop through a gap
    likelihood_only: bool = static()  # for a likelihood, which may be differentiated and needs no residual
    rate_step: Numbers  # rate × step
    parts: Numbers  # equal pieces of each such step, or None
    negligible: Numbers  # lost mass
    error_floor: Numbers  # of each step's log-likelihood

    def init(self, step: Steps) -> State:
        x, weights = self._prior_points(self.fk, step, fineness=8)
        return self._refit(None, x.T, weights, self._no_diagnostics())

    def predict(self, state: State, step: Steps) -> State:
        if self.fk.discrete_time:
            moves = self.fk.moves(step) & ~self._failed(state)
            return lax.cond(moves, self._chain, lambda state, _: state, state, step)
        transport = Transport(self.fk, step, self.branching, self.likelihood_only)
        most_steps = np.inf if self.substeps else MOST_STEPS * (1 if self.parts is None else self.parts)
        zero = jnp.zeros(())

        # The residual is read at both ends of every step, so there is a last pass that takes none.
        def advance(now: Progress) -> Progress:
            if self.likelihood_only:
                return self._substep(now, transport)
            now = self._integrate_residual(now, transport)
            return lax.cond(now.left > 0, lambda: self._substep(now, transport), lambda: now._replace(left=zero - 1))

        def over(now: Progress) -> Array:
            arrived = now.left <= 0 if self.likelihood_only else now.left < 0
            return arrived | (step.dt == 0) | self._failed(now.state) | (now.state.diagnostics.steps >= most_steps)

        start = Progress(state, step.dt + zero, zero, zero, state.density.window, state.diagnostics.time, zero)
        end = until(over, advance, start, self.most_passes + 1)
        failed = (end.left > 0) | self._failed(end.state)
        return end.state._replace(weights=jnp.where(failed, jnp.nan, end.state.weights))

    def update(self, state: State, step: Steps) -> tuple[State, Snapshot]:
        failed = self._failed(state)
        state, loglik = lax.cond(
            step.observed & ~failed, self._bayes, lambda state, _: (state, jnp.zeros(())), state, step
        )
        mean, sd = moments(state.x.T, state.weights, self.fk.space)
        sd = jnp.where((state.density.window.root == 0).all(1), 0, sd)
        # A row is impossible only if the filter had not already failed on the way to it.
        loglik = jnp.where(failed | (self._failed(state) & (loglik != -jnp.inf)), jnp.nan, loglik)
        state = state._replace(weights=jnp.where(jnp.isfinite(loglik), state.weights, jnp.nan))
        snapshot = Snapshot(state.density, state.diagnostics, loglik, mean, sd)
        return state._replace(diagnostics=self._no_diagnostics()), snapshot

    def after_row(self, state: State, step: Steps) -> State:
        def jump() -> State:
            x = where_defined(partial(PathSimulator(self.fk).after_row, step), state.x.T)
            return self._moved(state, x.T[:, None], np.ones((1, 1)))

        return lax.cond(step.applies_after_row & ~self._failed(state), jump, lambda: state)

    def info(self, snapshot: Snapshot, step: Steps) -> StepInfo:
        own = snapshot.diagnostics
        info = StepInfo(snapshot.loglik, snapshot.mean, snapshot.sd, self.error_floor)
        if self.fk.discrete_time or self.likelihood_only:
            return info
        return info._replace(diagnostics={**residual_diagnostics(own.residual, own.time), "degree": own.degree})

    @float64
    def law(self, snapshot: Snapshot) -> Law:
        window, space, dim = snapshot.density.window, self.fk.space, self.fk.dim
        if not window.has_spread.any():
            return Point(window.centre.squeeze())
        quadrature = replace(
            self.quadrature, counts=tuple(max(count, 512 if dim == 1 else 64) for count in self.quadrature.counts)
        )
        nodes = quadrature.nodes(window)
        logs = np.asarray(self.family.logs(snapshot.density.theta, nodes.x, nodes.z)) + nodes.log_volume
        log_mass = np.logaddexp.reduce(logs)
        weights = np.exp(logs - log_mass)
        density = partial(self._on_host, snapshot.density._replace(log_mass=log_mass))
        if dim == 2:
            return Surface(nodes.x.T, weights, quadrature.counts, space, density)
        line = line_marginal(nodes.x[0], weights)
        return Line(**vars(line), log_density=density) if isinstance(line, Marginal) else line

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        law = self.law(snapshot)
        if isinstance(law, Point) and self.fk.dim == 2:
            return np.tile(law.value, (COUNT, 1)), np.ones(COUNT)
        return fine_points(law, self.fk.dim)

    @float64
    def _on_host(self, density: Density, x: np.ndarray) -> np.ndarray:
        within = ((self.fk.space.low <= x.T) & (self.fk.space.high >= x.T) & np.isfinite(x.T)).all(1)
        return np.where(
            within,
            log_density(self.family, self.quadrature, density, np.where(within, x, density.window.centre[:, None])),
            -np.inf,
        )

    def _failed(self, state: State) -> Array:
        return jnp.isnan(state.weights[0]) | ~(
            (state.diagnostics.misfit < FITTED) & (state.diagnostics.lost <= self.negligible)
        )

    def _no_diagnostics(self) -> Diagnostics:
        return jax.tree.map(lambda a: jnp.asarray(a, float), Diagnostics(lost_at=np.zeros(self.fk.dim)))

    def _prior_points(self, fk: FeynmanKac, step: Steps, fineness: int) -> tuple[Array, Array]:
        """That model's prior, as points (n, states) and weights."""
        dim = fk.dim
        if fk.structure.gaussian_steps and not fk.space.bounded.any() and fineness == 1:
            u, weights = gauss_hermite(dim, self.branching)
            log_volume = np.log(weights) + (u**2).sum(1) / 2
        else:
            laws = fk.initial(step)
            reach = 4.5 if any(law.heavy for law in laws) else (10 if dim == 1 else 7) * min(fineness, 2)
            line = np.linspace(-reach, reach, int(self.quadrature.counts[0] * fineness ** (1 / dim) / dim))
            u = np.stack(np.meshgrid(*[line] * dim), -1).reshape(-1, dim)
            log_volume = np.zeros(())
        x, logs = jax.vmap(prior_chart(fk, step))(u)
        return x, jax.nn.softmax(logs + log_volume)

    def export(self, state: State) -> Checkpoint:
        return on_nodes(np.asarray(state.x).T, state.weights)

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        x, weights = weighted(checkpoint)
        return _onto_family(self, x.T, weights)

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        return Monitor(info.error_floor, snapshot.diagnostics.roughness - MOST_ROUGHNESS)

    def alarm_margin(self, tol: float) -> float:
        return 0.0

    def _substep(self, now: Progress, transport: Transport) -> Progress:
        """A step, or a piece of one.

        A window depends a little on the length of the step that made it. So a step in pieces is first tried whole, and
        its pieces use that window. Runs then share one family, and their errors are a series in the pieces' length.
        """
        state, left, gap = now.state, now.left, transport.row.dt
        whole = now.pieces == 0
        node_rates, rate = transport.rates(state.x, state.weights, left)
        fewest = TIMED_STEPS if self.fk.structure.time_dependent else 1
        steps_per_time = jnp.maximum(rate / self.rate_step, fewest / gap)
        h = gap / self.substeps if self.substeps else jnp.minimum(1 / steps_per_time, left)
        h = jnp.where(whole, h, now.h)
        held = None if self.parts is None else Held(~whole, now.window)
        diagnostics = state.diagnostics._replace(steps=state.diagnostics.steps + 1, time=state.diagnostics.time + h)
        branches, shares = transport.step(state.x, node_rates, left, h)
        moved = self._moved(state._replace(diagnostics=diagnostics), branches, shares, held)
        taken = now._replace(state=moved, left=jnp.where(left - h > 1e-9 * h, left - h, 0))
        if self.parts is None:
            return taken
        tried = now._replace(pieces=self.parts, h=h / self.parts, window=moved.density.window)
        return jax.tree.map(partial(jnp.where, whole), tried, taken._replace(pieces=now.pieces - 1))

    def _chain(self, state: State, step: Steps) -> State:
        def one(x: Array) -> Array:
            onward = self.fk.with_initial(lambda: self.fk.transition(step).laws(self.fk.space.clamp(x)))
            return jnp.column_stack(self._prior_points(onward, step, fineness=1))

        found = where_defined(one, state.x.T).T
        return self._moved(state, found[:-1], found[-1])

    def _moved(self, state: State, x: Array, shares: Numbers, held: Held | None = None) -> State:
        """Refit to each node's branches (states, branches, nodes), leaving out the nodes that are lost."""
        finite = abs(x).sum((0, 1)) + shares.sum(0) < EXPLODED
        weights = (state.weights * jnp.where(finite, shares, 0)).ravel()
        x = jnp.where(finite, x, state.density.window.centre[:, None, None]).reshape(len(x), -1)
        diagnostics = _lose(state.diagnostics, state.x, jnp.where(finite, 0, state.weights))
        return self._refit(state.density.theta, x, weights / weights.sum(), diagnostics, held)

    def _refit(
        self, previous: Array | None, x: Array, weights: Array, diagnostics: Diagnostics, held: Held | None = None
    ) -> State:
        """The state whose density is nearest to the weighted points x (states, n). `previous` is the last θ."""
        # Without barriers, each of the many sums over these points would compute them again.
        window, x = self.quadrature.around(*barrier((x, weights)))
        if held is not None:
            low = jnp.where(held.applies, held.window.low, window.low)
            high = jnp.where(held.applies, held.window.high, window.high)
            window = window._replace(low=low, high=high)
        nodes = barrier(self.quadrature.nodes(window))
        theta, degree, misfit = self.family.fit(window, nodes, x, weights, previous)
        logs = self.family.logs(theta, nodes.x, nodes.z) + nodes.log_volume
        log_mass = jax.nn.logsumexp(logs)
        weights = jnp.exp(logs - log_mass)
        diagnostics = diagnostics._replace(
            degree=jnp.minimum(diagnostics.degree, degree),
            misfit=jnp.maximum(diagnostics.misfit, misfit),
            roughness=jnp.maximum(diagnostics.roughness, self.quadrature.roughness(weights)),
        )
        return State(Density(window, theta, log_mass), nodes.x, weights, diagnostics)

    def _bayes(self, state: State, step: Steps) -> tuple[State, Array]:
        """Bayes' rule, on the law's own nodes if they resolve the posterior, and else on nodes that close in on it."""
        quadrature = self.quadrature
        update = Update(self.family, quadrature, partial(self.fk.log_potential, step))
        nodes, logs, undefined = update.on(state.density, update.window(state.density, state.weights))
        loglik = jax.nn.logsumexp(logs)
        weights = jnp.exp(logs - loglik)
        diagnostics = _lose(state.diagnostics, nodes.x, jnp.exp(undefined))
        diagnostics = diagnostics._replace(roughness=jnp.maximum(diagnostics.roughness, quadrature.roughness(weights)))
        return self._refit(state.density.theta, nodes.x, weights, diagnostics), loglik

    def _integrate_residual(self, now: Progress, transport: Transport) -> Progress:
        """By the trapezoid rule, over the time since it was last read."""
        norm = self._residual(now.state, transport, now.left)
        own = now.state.diagnostics
        own = own._replace(residual=own.residual + (own.time - now.time) * (now.norm + norm) / 2)
        return now._replace(state=now.state._replace(diagnostics=own), time=own.time, norm=norm)

    def _residual(self, state: State, transport: Transport, left: Array) -> Array:
        """‖R‖ = ½ sd of what the scores do not explain of L*q / q."""
        (window, theta, _), x, weights, _ = state
        growth = transport.fokker_planck(*self.family.derivatives(theta, window, x), x, left)
        _, unexplained = least_squares(self.family.scores(theta, x, window.whiten(x)), growth, weights)
        return jnp.sqrt(unexplained) / 2


def _lose(diagnostics: Diagnostics, x: Array, masses: Array) -> Diagnostics:
    """Record that these masses at the nodes x were lost."""
    x, masses = lax.stop_gradient((x, masses))
    at = jnp.where(masses.sum() > diagnostics.lost, x[:, jnp.argmax(masses)], diagnostics.lost_at)
    return diagnostics._replace(lost=diagnostics.lost + masses.sum(), lost_at=at)


@compiled()
def _onto_family(kernel: ProjectionFilter, x: Array, weights: Array) -> State:
    return kernel._refit(None, x, weights, kernel._no_diagnostics())
