"""The projection filter: move a probability measure, then refit the family to it.

No equation for the parameters is integrated, so none can leave the family. As the steps shrink this tends to the filter
of Brigo, Hanzon and LeGland (1999), at order one. Between rows, that filter's Hellinger distance from the true law
grows by at most the integral of ‖R‖, where R is the part of d√q/dt that lies outside the family's tangent space.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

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
from zakai.numerics.precision import float64, namespace
from zakai.numerics.trees import static
from zakai.solvers.projection.families import Family, regress
from zakai.solvers.projection.law import Line, Surface
from zakai.solvers.projection.transport import Transport, branches
from zakai.solvers.projection.window import Rule, Window
from zakai.transitions.prior_chart import prior_chart
from zakai.transitions.simulate import PathSimulator, Scheme

SMOOTH = 0.3
"""A posterior that is rougher than this on its nodes gets nodes of its own."""

ROUGH = 1.5
"""Nodes that leave a law rougher than this are refined."""

MOST_STEPS, MOST_ZOOMS = 4000, 40


class Density(NamedTuple):
    window: Window
    theta: Array
    log_mass: Array


class Account(NamedTuple):
    """What has happened since the last step of the sweep."""

    time: Any = 0.0
    bound: Any = 0.0  # the integral of the residual's norm
    steps: Any = 0.0
    degree: Any = np.inf  # the lowest that was fitted
    misfit: Any = 0.0
    roughness: Any = 0.0
    lost: Any = 0.0  # mass that exploded, or lay where a formula is undefined
    lost_at: Any = None


class State(NamedTuple):
    density: Density
    x: Array  # its nodes
    weights: Array
    account: Account


class Progress(NamedTuple):
    """Part of the way across a gap."""

    state: State
    left: Array  # time
    pieces: Array  # of the current step, still to take
    h: Array  # their length
    window: Window  # in which that step ends
    time: Array  # when the residual was last read
    norm: Array  # what it was


class Snapshot(NamedTuple):
    density: Density
    account: Account
    loglik: Array
    mean: Array
    sd: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ProjectionFilter(Resumable[State, Snapshot]):
    scheme: Scheme = static(default=Scheme())
    family: Family = static()
    rule: Rule = static()
    branching: int = static()  # points for each noise
    most: int = static()  # passes of the loop through a gap
    repeated: bool = static()  # for a likelihood, which may be differentiated and needs no residual
    stride: Any  # rate × step
    parts: Any  # equal pieces of each such step, or None
    negligible: Any  # lost mass
    error_floor: Any  # of each step's log-likelihood

    @property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.fk, self.scheme)

    def init(self, row: Steps) -> State:
        x, weights = self._drawn(self.fk, row, 8)
        return self._refit(None, x.T, weights, self._blank())

    def predict(self, state: State, row: Steps) -> State:
        if self.fk.discrete_time:
            moves = self.fk.moves(row) & ~self._failed(state)
            return lax.cond(moves, self._chain, lambda state, _: state, state, row)
        transport, zero = Transport(self.simulator, row, self.branching, self.repeated), jnp.zeros(())

        # The residual is read at both ends of every step, so there is a last pass that takes none.
        def advance(now: Progress) -> Progress:
            if self.repeated:
                return self._step(now, transport)
            norm, account = self._residual(now.state, transport, now.left), now.state.account
            account = account._replace(bound=account.bound + (account.time - now.time) * (now.norm + norm) / 2)
            now = now._replace(state=now.state._replace(account=account), time=account.time, norm=norm)
            return lax.cond(now.left > 0, lambda: self._step(now, transport), lambda: now._replace(left=zero - 1))

        def arrived(now: Progress) -> Array:
            most = np.inf if self.simulator.scheme.substeps else MOST_STEPS * (1 if self.parts is None else self.parts)
            lost = self._failed(now.state) | (now.state.account.steps >= most)
            return (now.left <= 0 if self.repeated else now.left < 0) | (row.dt == 0) | lost

        start = Progress(state, row.dt + zero, zero, zero, state.density.window, state.account.time, zero)
        end = until(arrived, advance, start, self.most + 1)
        failed = (end.left > 0) | self._failed(end.state)
        return end.state._replace(weights=jnp.where(failed, jnp.nan, end.state.weights))

    def update(self, state: State, row: Steps) -> tuple[State, Snapshot]:
        failed = self._failed(state)
        state, loglik = lax.cond(
            row.observed & ~failed, self._weigh, lambda state, _: (state, jnp.zeros(())), state, row
        )
        mean, sd = moments(state.x.T, state.weights, self.rule.space)
        sd = jnp.where((state.density.window.root == 0).all(1), 0, sd)
        # A row is impossible only if the filter had not already failed on the way to it.
        loglik = jnp.where(failed | (self._failed(state) & (loglik != -jnp.inf)), jnp.nan, loglik)
        state = state._replace(weights=jnp.where(jnp.isfinite(loglik), state.weights, jnp.nan))
        snapshot = Snapshot(state.density, state.account, loglik, mean, sd)
        return state._replace(account=self._blank()), snapshot

    def after_row(self, state: State, row: Steps) -> State:
        def jump() -> State:
            x = where_defined(partial(self.simulator.after_row, row), state.x.T)
            return self._moved(state, x.T[:, None], np.ones((1, 1)))

        return lax.cond(row.applies_after_row & ~self._failed(state), jump, lambda: state)

    def info(self, snapshot: Snapshot, row: Steps) -> StepInfo:
        account, extra = snapshot.account, {}
        if not self.fk.discrete_time and not self.repeated:
            mean = account.bound / jnp.where(account.time > 0, account.time, 1)
            extra = {"residual": mean, "hellinger_bound": jnp.minimum(account.bound, 2**0.5), "degree": account.degree}
        return StepInfo(snapshot.loglik, snapshot.mean, snapshot.sd, self.error_floor, extra or ())

    @float64
    def law(self, snapshot: Snapshot) -> Law:
        window, space, dim = snapshot.density.window, self.rule.space, self.fk.dim
        if not window.alive.any():
            return Point(window.centre.squeeze())
        rule = replace(self.rule, counts=tuple(max(count, 512 if dim == 1 else 64) for count in self.rule.counts))
        nodes = rule.nodes(window)
        logs = np.asarray(self.family.logs(snapshot.density.theta, nodes.x, nodes.z)) + nodes.log_volume
        log_mass = np.logaddexp.reduce(logs)
        weights, density = np.exp(logs - log_mass), partial(self._on_host, snapshot.density._replace(log_mass=log_mass))
        if dim == 2:
            return Surface(nodes.x.T, weights, rule.counts, space, density)
        line = line_marginal(nodes.x[0], weights)
        return Line(**vars(line), log_density=density) if isinstance(line, Marginal) else line

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        law = self.law(snapshot)
        if isinstance(law, Point) and self.fk.dim == 2:
            return np.tile(law.value, (COUNT, 1)), np.ones(COUNT)
        return fine_points(law, self.fk.dim)

    def log_density(self, density: Density, x: Any) -> Any:
        """At points (states, n). Beyond its window, a density falls as the Gaussian of its mean and covariance does."""
        window = density.window
        z = window.whiten(self.rule.wrap(x, window.centre))
        near = window.clip(z)
        at = window.centre[:, None] + (window.root[:, :, None] * near).sum(1)
        at = namespace(at).clip(at, *(np.array(end)[:, None] for end in self.rule.space[:2]))
        return self.family.logs(density.theta, at, near) - (z**2 - near**2).sum(0) / 2 - density.log_mass

    @float64
    def _on_host(self, density: Density, x: np.ndarray) -> np.ndarray:
        within = ((self.rule.space.low <= x.T) & (self.rule.space.high >= x.T) & np.isfinite(x.T)).all(1)
        return np.where(within, self.log_density(density, np.where(within, x, density.window.centre[:, None])), -np.inf)

    def _failed(self, state: State) -> Array:
        return jnp.isnan(state.weights[0]) | ~((state.account.misfit < 1e-6) & (state.account.lost <= self.negligible))

    def _blank(self) -> Account:
        return jax.tree.map(lambda a: jnp.asarray(a, float), Account(lost_at=np.zeros(self.fk.dim)))

    def _drawn(self, fk: FeynmanKac, row: Steps, fineness: int) -> tuple[Array, Array]:
        """That model's prior, as points (n, states) and weights."""
        structure, dim, space = fk.structure, fk.dim, self.rule.space
        if structure.gaussian_steps and not space.bounded.any() and fineness == 1:
            u, weights = branches(dim, self.branching)
            log_volume = np.log(weights) + (u**2).sum(1) / 2
        else:
            laws = fk.initial(row)
            reach = 4.5 if any(law.heavy for law in laws) else (10 if dim == 1 else 7) * min(fineness, 2)
            line = np.linspace(-reach, reach, int(self.rule.counts[0] * fineness ** (1 / dim) / dim))
            u, log_volume = np.stack(np.meshgrid(*[line] * dim), -1).reshape(-1, dim), np.zeros(())
        x, logs = jax.vmap(prior_chart(fk, row))(u)
        return x, jax.nn.softmax(logs + log_volume)

    def export(self, state: State) -> Checkpoint:
        return on_nodes(np.asarray(state.x).T, state.weights)

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        x, weights = weighted(checkpoint)
        return _onto_family(self, x.T, weights)

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        return Monitor(info.error_floor, snapshot.account.roughness - ROUGH)

    def alarm_margin(self, tol: float) -> float:
        return 0.0

    def _step(self, now: Progress, transport: Transport) -> Progress:
        """A step, or a piece of one.

        A window depends a little on the length of the step that made it. So a step in pieces is first tried whole, and
        its pieces use that window. Runs then share one family, and their errors are a series in the pieces' length.
        """
        state, left, gap, whole = now.state, now.left, transport.row.dt, now.pieces == 0
        rates, rate = transport.rates(state.x, state.weights, left)
        rate = jnp.maximum(rate / self.stride, (4 if self.fk.structure.time_dependent else 1) / gap)
        h = gap / self.simulator.scheme.substeps if self.simulator.scheme.substeps else jnp.minimum(1 / rate, left)
        h, held = jnp.where(whole, h, now.h), None if self.parts is None else (~whole, now.window)
        account = state.account._replace(steps=state.account.steps + 1, time=state.account.time + h)
        moved = self._moved(state._replace(account=account), *transport.step(state.x, rates, left, h), held)
        taken = now._replace(state=moved, left=jnp.where(left - h > 1e-9 * h, left - h, 0))
        if self.parts is None:
            return taken
        tried = now._replace(pieces=self.parts, h=h / self.parts, window=moved.density.window)
        return jax.tree.map(partial(jnp.where, whole), tried, taken._replace(pieces=now.pieces - 1))

    def _chain(self, state: State, row: Steps) -> State:
        def one(x: Array) -> Array:
            onward = self.fk.with_initial(lambda: self.fk.transition(row).laws(self.fk.space.clamp(x)))
            return jnp.column_stack(self._drawn(onward, row, 1))

        found = where_defined(one, state.x.T).T
        return self._moved(state, found[:-1], found[-1])

    def _moved(self, state: State, x: Array, shares: Any, held: Any = None) -> State:
        """Refit to each node's branches (states, branches, nodes), leaving out the nodes that are lost."""
        sound = abs(x).sum((0, 1)) + shares.sum(0) < 1e100
        weights = (state.weights * jnp.where(sound, shares, 0)).ravel()
        x = jnp.where(sound, x, state.density.window.centre[:, None, None]).reshape(len(x), -1)
        account = _lose(state.account, state.x, jnp.where(sound, 0, state.weights))
        return self._refit(state.density.theta, x, weights / weights.sum(), account, held)

    def _refit(self, previous: Array | None, x: Array, weights: Array, account: Account, held: Any = None) -> State:
        # Without barriers, each of the many sums over these points would compute them again.
        window, x = self.rule.around(*lax.optimization_barrier((x, weights)))
        if held is not None:
            low, high = (jnp.where(held[0], kept, own) for kept, own in zip(held[1][2:], window[2:], strict=True))
            window = window._replace(low=low, high=high)
        nodes = lax.optimization_barrier(self.rule.nodes(window))
        theta, degree, misfit = self.family.fit(window, nodes, x, weights, previous)
        logs = self.family.logs(theta, nodes.x, nodes.z) + nodes.log_volume
        log_mass = jax.nn.logsumexp(logs)
        weights = jnp.exp(logs - log_mass)
        account = account._replace(
            degree=jnp.minimum(account.degree, degree),
            misfit=jnp.maximum(account.misfit, misfit),
            roughness=jnp.maximum(account.roughness, self.rule.roughness(weights)),
        )
        return State(Density(window, theta, log_mass), nodes.x, weights, account)

    def _weigh(self, state: State, row: Steps) -> tuple[State, Array]:
        """Bayes' rule, on the law's own nodes if they resolve the posterior, and else on nodes that close in on it."""
        rule, own = self.rule, state.density.window
        likelihood = partial(self.fk.log_potential, row)

        def weigh(density: Density, window: Window) -> tuple[Any, Array, Array]:
            nodes = rule.nodes(window)
            found = where_defined(lambda x: likelihood(rule.space.clamp(x)), nodes.x.T)
            prior = self.log_density(density, nodes.x) + nodes.log_volume
            logs = jnp.where(found < jnp.inf, prior + found, -jnp.inf)
            return nodes, logs, jnp.where(jnp.isnan(found), prior, -jnp.inf)

        def zoom(now: tuple[Any, ...]) -> tuple[Any, ...]:
            count, _, window, rim = now
            nodes, logs, _ = weigh(lax.stop_gradient(state.density), window)
            weights = jax.nn.softmax(jnp.where(logs.max() > -jnp.inf, logs, 0))
            closer = rule.around(nodes.x, weights, rule.cell(window))[0]
            beyond = weights @ nodes.rim > rim
            wider = window._replace(centre=closer.centre, root=3 * window.root)
            spans = [each.root.diagonal() * (each.high - each.low) for each in (closer, window)]
            again = beyond | ((rule.roughness(weights) > SMOOTH) & (1.5 * spans[0] < spans[1]).any())
            onward = jax.tree.map(partial(jnp.where, beyond), wider, closer)
            # The first window's rim may hold some of the family's own mass.
            return count + 1, again, jax.tree.map(partial(jnp.where, again), onward, window), jnp.maximum(rim, 1e-4)

        held = 1e-6 + 100 * state.weights @ rule.nodes(own).rim
        start = lax.stop_gradient((0, jnp.array(True), own, jnp.minimum(held, 1e-2)))
        count, _, window, _ = lax.while_loop(lambda now: now[1] & (now[0] < MOST_ZOOMS), zoom, start)
        window = jax.tree.map(partial(jnp.where, count > 1), lax.stop_gradient(window), own)
        nodes, logs, undefined = weigh(state.density, window)
        loglik = jax.nn.logsumexp(logs)
        weights = jnp.exp(logs - loglik)
        account = _lose(state.account, nodes.x, jnp.exp(undefined))
        account = account._replace(roughness=jnp.maximum(account.roughness, rule.roughness(weights)))
        return self._refit(state.density.theta, nodes.x, weights, account), loglik

    def _residual(self, state: State, transport: Transport, left: Array) -> Array:
        """‖R‖ = ½ sd of what the scores do not explain of L*q / q."""
        (window, theta, _), x, weights, _ = state
        growth = transport.growth(*self.family.derivatives(theta, window, x), x, left)
        return jnp.sqrt(regress(self.family.scores(theta, x, window.whiten(x)), growth, weights)[1]) / 2


def _lose(account: Account, x: Array, masses: Array) -> Account:
    x, masses = lax.stop_gradient((x, masses))
    at = jnp.where(masses.sum() > account.lost, x[:, jnp.argmax(masses)], account.lost_at)
    return account._replace(lost=account.lost + masses.sum(), lost_at=at)


@compiled()
def _onto_family(kernel: ProjectionFilter, x: Array, weights: Array) -> Any:
    return kernel._refit(None, x, weights, kernel._blank())
