"""The particle filter (Gordon, Salmond and Smith, 1993), with the variance of its own results.

Each step resamples the particles if their effective sample size has fallen, moves them by the model and weights them.
If the row then leaves few of them any weight, they move again by a proposal that is guided by it.

An outlier says that the state was already far out in earlier rows, where no particle is. The solver then has those
rows run again from saved particles, with a `TwistSchedule` that moves each law towards where the outlier puts it.
"""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes, resampled, weighted
from zakai.core.kernel import Monitor, Resumable, Smoother, StepInfo
from zakai.errors import InputError
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics import noise
from zakai.numerics.resampling import systematic
from zakai.numerics.trees import Numbers, static
from zakai.solvers.particle import defensive, genealogy, importance
from zakai.solvers.particle.importance import Weighted
from zakai.solvers.particle.state import Diagnostics, Particles, Snapshot, State
from zakai.solvers.particle.variance import AncestorBlocks, block_count
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator, Scheme

COLLAPSE_SHARE, COLLAPSE_RANGE = 1 / 50, (3, 40)
"""An effective sample size below this share of the particles, held within this range, voids the error's estimate."""

NO_DERIVATIVE = (
    "A particle filter's likelihood has no useful derivative, as resampling makes it jump. For gradients use "
    "the grid up to three states; beyond, name the method ukf or projection, and see with check how far off it is."
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ParticleFilter(Smoother[State, Snapshot], Resumable[State, Snapshot]):
    """Everything happens in `update`, which may have to move the particles twice."""

    scheme: Scheme = static(default=Scheme())
    count: int = static()
    guided: bool = static(default=False)  # its steps then have a `TwistSchedule`
    defended: bool = static(default=False)  # rare values are drawn more often: see `defensive`
    discrete: tuple[int, ...] = static(default=())  # the states whose every value is kept by resampling
    seed: Numbers = 0
    substeps: Numbers = 1  # in each piece of a gap
    resample: Numbers = 0.5  # when the effective sample size falls below this share
    guide_below: Numbers = 0.0  # a row that keeps a smaller share of it is guided
    enough_lineages: Numbers = np.inf  # for the smoother
    clock: Numbers = 0  # steps taken before the first

    @property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.fk, self.scheme)

    @property
    def twists(self) -> bool:
        """Whether the particles' weights may hold a twist."""
        return self.guided

    def prepare(self, params: Values) -> "ParticleFilter":
        return super().prepare(_without_derivative(dict(params)))

    def init(self, step: Steps) -> State:
        """Placeholders: `update` draws from the prior, so that the first row can guide it."""
        zero, zeros = jnp.zeros(()), jnp.zeros(self.count)
        x = jnp.zeros((self.fk.dim, self.count))
        particles = Particles(
            x, zeros, zeros if self.twists else None, zero, AncestorBlocks.even(self.count, zero), zero
        )
        return State(particles, particles if self.guided else None, zero, jnp.asarray(self.clock, int))

    def predict(self, state: State, step: Steps) -> State:
        return state

    def update(self, state: State, step: Steps) -> tuple[State, Snapshot]:
        particles, saved = state.particles, state.saved
        active, reported = _active(step), step.is_row
        if self.guided:
            schedule = step.solver_data
            saved = lax.cond(schedule.save & active, lambda: particles, lambda: saved)
            particles = lax.cond(schedule.restore & active, lambda: saved, lambda: particles)
            reported = reported & schedule.reported

        key = noise.fold(jax.random.key(self.seed), state.clock)
        advance = jax.jit(self._advance)  # so that it is traced once for its shapes and its values
        _, shapes = advance.eval_shape(particles, step, key)
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)._replace(ancestors=self._themselves())
        particles, snapshot = lax.cond(active, advance, lambda same, *_: (same, blank), particles, step, key)

        total = jnp.where(reported, particles.loglik, state.reported)
        snapshot = snapshot._replace(info=snapshot.info._replace(loglik=total - state.reported))
        return State(particles, saved, total, state.clock + active), snapshot

    def after_row(self, state: State, step: Steps) -> State:
        x = jax.vmap(partial(self.simulator.after_row, step), 1, 1)(state.particles.x)
        return state._replace(particles=state.particles._replace(x=x))

    def info(self, snapshot: Snapshot, step: Steps) -> StepInfo:
        return snapshot.info

    def collapsed(self, diagnostics: Diagnostics) -> Numbers:
        """The steps at which so few particles hold the weight that the error cannot be estimated."""
        least, most = COLLAPSE_RANGE
        needed = np.clip(self.count * COLLAPSE_SHARE, min(least, 0.6 * self.count), most)
        return (diagnostics.ess < needed) | (diagnostics.steps < 0)

    def law(self, snapshot: Snapshot) -> Law:
        x, weights = self.points(snapshot)
        return Atoms(x[:, 0] if self.fk.dim == 1 else x, weights)

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        # A particle with no weight may be NaN.
        x: Numbers = np.where(snapshot.weights > 0, snapshot.x, snapshot.x[:, snapshot.weights.argmax(), None]).T
        return np.asarray(self.fk.space.wrap(x, np.nan_to_num(snapshot.info.mean, posinf=0))), snapshot.weights

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        laws = (self.law(jax.tree.map(itemgetter(i), snapshots)) for i in range(len(snapshots.x)))
        return np.array([law.quantile(levels).reshape(len(levels), -1).T for law in laws])

    # For tables of many series.

    def restart(self, state: State, step: Steps) -> State:
        return state

    def starts(self, steps: Steps) -> np.ndarray:
        return steps.starts_series & ~steps.solver_data.restore if self.guided else steps.starts_series

    def after(self, before: Steps) -> "ParticleFilter":
        return replace(self, clock=self.clock + int(_active(before).sum()))

    def continued(self, info: StepInfo, last: StepInfo) -> StepInfo:
        variance = info.diagnostics.variance + last.diagnostics.variance
        return info._replace(diagnostics=info.diagnostics._replace(variance=variance))

    # The smoother. Its message is the old and the young smoothed weights of `genealogy`, (2, n).

    def backward_init(self, state: State) -> Array:
        return jnp.zeros((2, self.count))

    def backward(self, message: Array, snapshots: Snapshot, stored: None, steps: Steps) -> tuple[Array, Snapshot]:
        space = self.fk.space

        def step_back(message: Array, inputs: tuple[Snapshot, Array]) -> tuple[Array, Snapshot]:
            snapshot, starts_series = inputs
            x, info = snapshot.x, snapshot.info
            message = genealogy.renewed(message, x, snapshot.weights, snapshot.untwisted, self.enough_lineages, space)
            weights = message[0]
            mean, sd, error = genealogy.summary(x, weights, block_count(self.count), space)
            diagnostics = info.diagnostics._replace(moment_error=jnp.maximum(error, jnp.sqrt(weights @ weights)))
            smoothed = snapshot._replace(weights=weights, info=info._replace(mean=mean, sd=sd, diagnostics=diagnostics))
            inherited = jnp.zeros_like(message).at[:, snapshot.ancestors].add(message)
            return jnp.where(starts_series, 0, inherited), smoothed

        return lax.scan(step_back, message, (snapshots, steps.starts_series), reverse=True)

    def smoothed_info(self, filtered: StepInfo, smoothed: StepInfo) -> StepInfo:
        return smoothed

    # For streams.

    def export(self, state: State) -> Checkpoint:
        return on_nodes(np.asarray(state.particles.x).T, 1.0, state.particles.log_weights)

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        x: Numbers
        x, weights = weighted(checkpoint)
        boosts = np.zeros(len(weights))
        if self.discrete:
            boosts = np.asarray(defensive.log_boosts(np.log(np.maximum(weights, 1e-300)), x.T[self.discrete, :]))
        ancestors = resampled(weights * np.exp(boosts), self.count)
        log_weights = -np.log(self.count) - boosts[ancestors]
        ess = 1 / np.exp(2 * log_weights).sum()
        return state._replace(particles=state.particles._replace(x=x[ancestors].T, log_weights=log_weights, ess=ess))

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        """The alarm is how much better a state far outside the particles would fit the row, beyond chance."""
        diagnostics = info.diagnostics
        some = snapshot.x[:, :: max(self.count // 64, 1)].T
        wider = jnp.concatenate([info.mean + reach * (some - info.mean) for reach in (1, 4, 32)])
        log_g = jax.vmap(partial(self.fk.log_potential, step))(self.fk.space.clamp(wider))
        best = jnp.nan_to_num(log_g, nan=-jnp.inf, posinf=0).max()
        by_chance = 1 + (~jnp.isnan(step.y)).sum()
        alarm = jnp.where(step.is_row, jnp.fmax(best + diagnostics.misfit, 0) - by_chance, 0)
        error_floor = jnp.where(self.collapsed(diagnostics), jnp.nan, info.error_floor)
        return Monitor(error_floor, alarm, diagnostics.variance, diagnostics.moment_error)

    # One step.

    def _advance(self, particles: Particles, step: Steps, key: Array) -> tuple[Particles, Snapshot]:
        """Resample, move and weight. The snapshot's loglik is that of all steps so far."""
        resample_key, *keys = noise.split(key, 4)
        before, ancestors = lax.switch(
            jnp.where(step.starts_series, 2, particles.ess < self.resample * self.count),
            [self._kept, partial(self._resampled, key=resample_key), self._equalised],
            particles,
        )
        twisted = step.solver_data.slope.any() if self.guided else jnp.bool_(False)
        bootstrap, after = self._proposed(before, step, twisted, keys)

        mean, sd, moment_error = genealogy.summary(after.x, after.weights, block_count(self.count), self.fk.space)
        escaped, undefined, undefined_at = importance.losses(before, after)
        blocks = before.blocks.reweighted(after.weights)
        possible = after.log_evidence > -jnp.inf
        ess = after.ess * possible
        diagnostics = Diagnostics(
            ess=ess,
            ess_ratio=ess / before.ess,
            variance=blocks.variance,
            moment_error=moment_error,
            escaped=escaped,
            undefined=undefined,
            undefined_at=undefined_at,
            misfit=importance.misfit(self.fk.space, bootstrap.x, before.log_weights, after, mean),
            steps=after.steps,
        )
        loglik = before.loglik + jnp.where(possible, after.log_evidence, 0)
        log_weights = jnp.where(possible, after.log_weights - after.log_evidence, -np.log(self.count))
        info = StepInfo(loglik, mean, sd, escaped + undefined, diagnostics)
        particles = Particles(after.x, log_weights, after.log_twist, after.ess, blocks, loglik)
        return particles, Snapshot(info, after.x, after.weights, ancestors, ~twisted)

    def _proposed(self, before: Particles, step: Steps, twisted: Array, keys: list[Array]) -> tuple[Weighted, Weighted]:
        """The particles as the bootstrap moves them, and as they are kept: the same, or moved again and guided."""
        drawn_from = defensive.defensive(self.fk) if self.defended else self.fk
        propagator = ParticlePropagator(PathSimulator(drawn_from, self.scheme), step)
        bootstrap = importance.move_and_weight(self.fk, propagator, before, keys[0], self.substeps, self.defended)
        if not self.guided:
            return bootstrap, bootstrap

        def log_target(x: Array) -> Array:
            return self.fk.log_potential(step, x) + importance.log_twist(self.fk.space, step, x)

        def again() -> Weighted:
            guided = propagator.guided(log_target, keys[1], self.count)
            return importance.move_and_weight(self.fk, guided, before, keys[2], self.substeps, self.defended)

        degenerate = (bootstrap.ess / before.ess < self.guide_below) & step.observed
        return bootstrap, lax.cond(degenerate | twisted, again, lambda: bootstrap)

    # Each way to begin a step gives the particles and their ancestors.

    def _kept(self, particles: Particles) -> tuple[Particles, Array]:
        return particles, self._themselves()

    def _resampled(self, particles: Particles, key: Array) -> tuple[Particles, Array]:
        boosts: Numbers = 0
        if self.discrete:
            boosts = defensive.log_boosts(particles.log_weights, particles.x[self.discrete, :])
        ancestors, ends = systematic(jnp.exp((particles.log_weights + boosts).astype(jnp.float32)), noise.uniform(key))
        offspring = self._equalised(particles)[0]._replace(
            x=particles.x.at[:, ancestors].get(mode="promise_in_bounds", wrap_negative_indices=False),
            log_twist=particles.log_twist[ancestors] if self.twists else None,
            blocks=particles.blocks.resampled(ends),
        )
        if self.discrete:
            log_weights = offspring.log_weights - boosts[ancestors]
            offspring = offspring._replace(log_weights=log_weights, ess=1 / jnp.exp(2 * log_weights).sum())
        return offspring, ancestors

    def _equalised(self, particles: Particles) -> tuple[Particles, Array]:
        """Equal weights and new blocks."""
        equal = particles._replace(
            log_weights=jnp.full(self.count, -np.log(self.count)),
            log_twist=jnp.zeros(self.count) if self.twists else None,
            ess=jnp.float64(self.count),
            blocks=AncestorBlocks.even(self.count, particles.blocks.variance),
        )
        return equal, self._themselves()

    def _themselves(self) -> Array:
        return jnp.arange(self.count, dtype=jnp.int32)


def _active(steps: Steps) -> Numbers:
    """Whether a step does anything, and so uses a key."""
    return steps.is_row | steps.starts_series | (steps.dt > 0) | steps.observed


@jax.custom_jvp
def _without_derivative(params: Values) -> Values:
    return params


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise InputError(NO_DERIVATIVE)
