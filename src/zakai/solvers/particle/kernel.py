"""The particle filter, with the variance of its own results.

Particles move by the model. If a row then leaves few of them any weight, they move again, guided by it. They are
resampled when their effective number falls, and children keep their parents' order. So the descendants of a run of
particles stay a run: a tribe, which acts as an independent filter. The variance of the log-likelihood is the sum of the
squared changes in the tribes' shares of the weight (Chan and Lai, 2013). New tribes are drawn before a few take all,
and the old ones are followed for one more term, since what a tribe gains on one row it tends to gain on the next.

An outlier says that the state was already far out in earlier rows, where no particle is. The planner then has those
rows run again from a saved cloud, with a `TwistSchedule` that tilts each law towards where the outlier puts it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes, resampled, weighted
from zakai.core.kernel import Monitor, Resumable, Smoother, StepInfo
from zakai.errors import InputError
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.resampling import between, normalise, systematic
from zakai.numerics.trees import static
from zakai.solvers.particle import defensive, genealogy
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator, Scheme

TRIBES = 32

MIXED = 0.1
"""New tribes are drawn once the youngest have gathered this much variance."""

FAR = 1e100
"""A particle beyond this has exploded."""

NO_DERIVATIVE = (
    "A particle filter's likelihood has no useful derivative, as resampling makes it jump. For gradients use "
    "the grid up to three states; beyond, name the method ukf or projection, and see with check how far off it is."
)


class TwistSchedule(NamedTuple):
    """What a planner asks of a step, as `Steps.solver_data`."""

    reported: Any  # a row counts once, however often it is run
    save: Any  # the cloud as it is before this step
    restore: Any  # begin this step from the saved cloud
    tilt: Any  # (states,) the law after this step is multiplied by exp(tilt · (x - centre))
    centre: Any


class Cloud(NamedTuple):
    x: Array  # (states, n)
    log_weights: Array  # (n,) of sum one, with any tilt
    tilted: Any  # (n,) that tilt, if the filter is guided
    effective: Array
    edges: Array  # (2, tribes + 1) where each of the old and of the young tribes starts
    variance: Array  # (3,) of the log-likelihood: before the old tribes, since them, and since the young ones
    loglik: Array


class State(NamedTuple):
    cloud: Cloud
    saved: Cloud | None
    told: Array  # the log-likelihood that has been reported
    clock: Array  # steps taken


class Diagnostics(NamedTuple):
    """What a step tells the planner."""

    effective: Any  # particles; 0 if none fits the row
    kept: Any  # the share of the effective number that the row left
    variance: Any  # of the log-likelihood so far
    error: Any  # the largest standard error of a mean or an sd, in sds
    escaped: Any  # mass that exploded
    undefined: Any  # mass where a formula is undefined
    undefined_at: Any  # (states,) at or just before such a place
    misfit: Any  # nats that the row cost the law in moving it, less the mean log-likelihood afterwards
    steps: Any  # negative if the gap could not be crossed


class Snapshot(NamedTuple):
    info: StepInfo
    x: Any
    weights: Any
    parents: Array  # (n,) among the particles of the step before
    plain: Array  # the weights have no tilt


class Trial(NamedTuple):
    """Particles after moving and weighting."""

    x: Array
    log_weights: Array
    tilted: Any
    weights: Array
    evidence: Array
    effective: Array
    log_g: Array
    steps: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ParticleFilter(Smoother[State, Snapshot], Resumable[State, Snapshot]):
    """Everything happens in `update`, which may have to move the particles twice."""

    scheme: Scheme = static(default=Scheme())
    count: int = static()
    guided: bool = static(default=False)
    defended: bool = static(default=False)  # rare values are drawn more often: see `defensive`
    discrete: tuple[int, ...] = static(default=())  # the states whose every value is kept by resampling
    seed: Any = 0
    substeps: Any = 1
    resample: Any = 0.5  # when the effective number falls below this share
    hard: Any = 0.0  # a row that keeps less of it is guided
    enough: Any = np.inf  # lineages, for the smoother
    clock: Any = 0  # steps taken before the first

    @property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.fk, self.scheme)

    @property
    def tribes(self) -> int:
        return int(np.clip(self.count // 8, 2, TRIBES))

    def prepare(self, params: Any) -> "ParticleFilter":
        return replace(self, fk=self.fk.with_params(_rigid(dict(params))))

    def init(self, row: Steps) -> State:
        zeros, zero = jnp.zeros(self.count), jnp.zeros(())
        x, tilted = jnp.zeros((self.fk.dim, self.count)), zeros if self.guided else None
        cloud = Cloud(x, zeros, tilted, zero, self._even(), jnp.zeros(3), zero)
        return State(cloud, cloud if self.guided else None, zero, jnp.asarray(self.clock, int))

    def restart(self, state: State, row: Steps) -> State:
        return state

    def starts(self, rows: Steps) -> np.ndarray:
        return rows.starts_series & ~rows.solver_data.restore if self.guided else rows.starts_series

    def after(self, before: Steps) -> "ParticleFilter":
        return replace(self, clock=self.clock + int(_live(before).sum()))

    def continued(self, info: StepInfo, last: StepInfo) -> StepInfo:
        return info._replace(
            diagnostics=info.diagnostics._replace(variance=info.diagnostics.variance + last.diagnostics.variance)
        )

    def predict(self, state: State, precomputed: Steps) -> State:
        return state

    def update(self, state: State, row: Steps) -> tuple[State, Snapshot]:
        cloud, saved, cue, live = state.cloud, state.saved, row.solver_data, _live(row)
        if self.guided:
            saved = lax.cond(cue.save & live, lambda: cloud, lambda: saved)
            cloud = lax.cond(cue.restore & live, lambda: saved, lambda: cloud)
        key = noise.fold(jax.random.key(self.seed), state.clock)
        step = jax.jit(self._step)  # so that it is traced once for its shapes and its values
        idle = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), step.eval_shape(cloud, row, key)[1])
        idle = idle._replace(parents=self._all())
        cloud, snapshot = lax.cond(live, step, lambda cloud, *_: (cloud, idle), cloud, row, key)
        told = jnp.where(row.is_row & (cue.reported if self.guided else True), cloud.loglik, state.told)
        snapshot = snapshot._replace(info=snapshot.info._replace(loglik=told - state.told))
        return State(cloud, saved, told, state.clock + live), snapshot

    def after_row(self, state: State, row: Steps) -> State:
        x = jax.vmap(lambda x: self.simulator.after_row(row, x), 1, 1)(state.cloud.x)
        return state._replace(cloud=state.cloud._replace(x=x))

    def info(self, snapshot: Snapshot, precomputed: Steps) -> StepInfo:
        return snapshot.info

    def backward_init(self, state: State) -> Array:
        return jnp.zeros((2, self.count))

    def backward(self, later: Array, snapshots: Snapshot, memo: None, rows: Steps) -> tuple[Array, Snapshot]:
        def step(later: Array, inputs: tuple[Snapshot, Array]) -> tuple[Array, Snapshot]:
            snapshot, first = inputs
            later = genealogy.renewed(later, snapshot.x, snapshot.weights, snapshot.plain, self.enough, self.fk.space)
            mean, sd, error = genealogy.summary(snapshot.x, later[0], self.tribes, self.fk.space)
            diagnostics = snapshot.info.diagnostics._replace(error=jnp.maximum(error, jnp.sqrt(later[0] @ later[0])))
            snapshot = snapshot._replace(
                weights=later[0], info=snapshot.info._replace(mean=mean, sd=sd, diagnostics=diagnostics)
            )
            return jnp.where(first, 0, jnp.zeros_like(later).at[:, snapshot.parents].add(later)), snapshot

        return lax.scan(step, later, (snapshots, rows.starts_series), reverse=True)

    def smoothed_info(self, filtered: StepInfo, smoothed: StepInfo) -> StepInfo:
        return smoothed

    def law(self, snapshot: Snapshot) -> Law:
        x, weights = self.points(snapshot)
        return Atoms(x[:, 0] if self.fk.dim == 1 else x, weights)

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        x: Any = np.where(snapshot.weights > 0, snapshot.x, snapshot.x[:, snapshot.weights.argmax(), None]).T
        return np.asarray(self.fk.space.wrap(x, np.nan_to_num(snapshot.info.mean, posinf=0))), snapshot.weights

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        laws = (self.law(jax.tree.map(itemgetter(i), snapshots)) for i in range(len(snapshots.x)))
        return np.array([law.quantile(levels).reshape(len(levels), -1).T for law in laws])

    def export(self, state: State) -> Checkpoint:
        return on_nodes(np.asarray(state.cloud.x).T, 1.0, state.cloud.log_weights)

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        x, weights = weighted(checkpoint)
        logs: Any = np.log(np.maximum(weights, 1e-300))
        boosts = np.asarray(defensive.log_boosts(logs, x.T[self.discrete, :])) if self.discrete else 0 * logs
        parents = resampled(weights * np.exp(boosts), self.count)
        logs = -np.log(self.count) - boosts[parents]
        cloud = state.cloud._replace(x=x[parents].T, log_weights=logs, effective=1 / np.exp(2 * logs).sum())  # type: ignore[arg-type]
        return state._replace(cloud=cloud)

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        found, some = info.diagnostics, snapshot.x[:, :: max(self.count // 64, 1)].T
        wider = jnp.concatenate([info.mean + reach * (some - info.mean) for reach in (1, 4, 32)])
        log_g = jax.vmap(partial(self.fk.log_potential, step))(self.fk.space.clamp(wider))
        best = jnp.nan_to_num(log_g, nan=-jnp.inf, posinf=0).max()
        alarm = jnp.where(step.is_row, jnp.fmax(best + found.misfit, 0) - 1 - (~jnp.isnan(step.y)).sum(), 0)
        return Monitor(jnp.where(self.collapsed(found), jnp.nan, info.error_floor), alarm, found.variance, found.error)

    def collapsed(self, found: Diagnostics) -> Any:
        """The steps at which so few particles hold the weight that the error cannot be estimated."""
        return (found.effective < np.clip(self.count / 50, min(3, 0.6 * self.count), 40)) | (found.steps < 0)

    def _step(self, cloud: Cloud, row: Steps, key: Array) -> tuple[Cloud, Snapshot]:
        simulator = replace(self.simulator, fk=defensive.defensive(self.fk)) if self.defended else self.simulator
        keys, propagator = noise.split(key, 4), ParticlePropagator(simulator, row)
        case = jnp.where(row.starts_series, 2, cloud.effective < self.resample * self.count)
        cloud, parents = lax.switch(case, [lambda c, _: (c, self._all()), self._resampled, self._fresh], cloud, keys[0])
        trial = blind = self._try(propagator, cloud, keys[1])
        kept, tilted = (
            trial.effective / cloud.effective,
            row.solver_data.tilt.any() if self.guided else jnp.bool_(False),
        )
        if self.guided:

            def again() -> Trial:
                log_g = partial(self.fk.log_potential, row)
                steered = propagator.guided(lambda x: log_g(x) + self._tilt(row, x), keys[2], self.count)
                return self._try(steered, cloud, keys[3])

            trial = lax.cond((kept < self.hard) & row.observed | tilted, again, lambda: blind)

        x, weights, tribes = trial.x, trial.weights, self.tribes
        escaped, undefined, at = lax.cond(jnp.isnan(trial.log_g.sum()), self._losses, self._no_losses, cloud, trial)
        mean, sd, error = genealogy.summary(x, weights, tribes, self.fk.space)
        shares = jax.vmap(between, (None, 0))(weights, cloud.edges) - jnp.diff(self._even()) / self.count
        # The chance that two particles are of different tribes falls as e^(-variance).
        spent = jnp.minimum((shares**2).sum(1) * tribes / (tribes - 1), 0.99)
        variance = cloud.variance.at[1:].set(-jnp.log1p(-spent))
        misfit = self._misfit(blind.x, cloud.log_weights, trial, mean)
        fits = trial.evidence > -jnp.inf
        diagnostics = Diagnostics(
            trial.effective * fits,
            trial.effective * fits / cloud.effective,
            _total(variance),
            error,
            escaped,
            undefined,
            at,
            misfit,
            trial.steps,
        )
        loglik = cloud.loglik + jnp.where(fits, trial.evidence, 0)
        log_weights = jnp.where(fits, trial.log_weights - trial.evidence, -np.log(self.count))
        cloud = Cloud(x, log_weights, trial.tilted, trial.effective, cloud.edges, variance, loglik)
        return cloud, Snapshot(
            StepInfo(loglik, mean, sd, escaped + undefined, diagnostics), x, weights, parents, ~tilted
        )

    def _try(self, propagator: ParticlePropagator, cloud: Cloud, key: Array) -> Trial:
        row, (first, second) = propagator.row, noise.split(key, 2)
        steered = jnp.zeros(() if propagator.log_g is None else self.count)
        x, steered = lax.cond(
            row.starts_series, lambda: propagator.prior(self.count, first)[:2], lambda: (cloud.x, steered)
        )
        start, (x, onward, steps) = x, propagator.move(x, second, self.substeps)
        log_g = lax.cond(row.observed, jax.vmap(partial(self.fk.log_potential, row), 1), lambda x: 0 * x[0], x)
        log_g = jnp.where((abs(x) < FAR).all(0) & (log_g < jnp.inf), log_g, jnp.nan)
        joint, tilted = cloud.log_weights + log_g + propagator.correction(steered + onward), None
        if self.defended:
            joint += self._undefended(propagator, start, x)
        if self.guided:
            tilted = jnp.nan_to_num(jax.vmap(lambda x: self._tilt(row, x), 1)(x), posinf=0, neginf=0)
            joint += tilted - cloud.tilted
        joint = jnp.where(jnp.isnan(joint), -jnp.inf, joint)
        weights, evidence = normalise(joint)
        return Trial(x, joint, tilted, weights, evidence, 1 / (weights @ weights), log_g, steps)

    def _undefended(self, propagator: ParticlePropagator, start: Array, end: Array) -> Array:
        """The log weights that make up for defensive draws of the prior, and of a chain's step."""
        row, models = propagator.row, (self.fk, propagator.simulator.fk)

        def weights(used: Array, laws: Callable[[FeynmanKac, Array], tuple[Law, ...]], drawn: Array) -> Array:
            def one(x: Array, y: Array) -> Array:
                model, proposal = (laws(fk, x) for fk in models)
                return defensive.log_ratio(model, proposal, y, self.fk.space)

            return lax.cond(used, jax.vmap(one, 1), lambda *_: jnp.zeros(self.count), start, drawn)

        total = weights(row.starts_series, lambda fk, x: fk.initial(row, x), start)
        if self.fk.discrete_time:
            total += weights(self.fk.moves(row), lambda fk, x: fk.transition(row).laws(x), end)
        return total

    def _tilt(self, row: Steps, x: Array) -> Array:
        return (row.solver_data.tilt * self.fk.space.wrap(x - row.solver_data.centre)).sum()

    def _resampled(self, cloud: Cloud, key: Array) -> tuple[Cloud, Array]:
        boosts: Any = defensive.log_boosts(cloud.log_weights, cloud.x[self.discrete, :]) if self.discrete else 0
        parents, ends = systematic(jnp.exp((cloud.log_weights + boosts).astype(jnp.float32)), noise.uniform(key))
        fresh, _ = self._fresh(cloud, key)
        if self.discrete:
            log_weights = fresh.log_weights - boosts[parents]
            fresh = fresh._replace(log_weights=log_weights, effective=1 / jnp.exp(2 * log_weights).sum())
        (before, old, young), edges = cloud.variance, jnp.where(cloud.edges > 0, ends[cloud.edges - 1], 0)
        children = fresh._replace(
            x=cloud.x.at[:, parents].get(mode="promise_in_bounds", wrap_negative_indices=False),
            tilted=cloud.tilted[parents] if self.guided else None,
            edges=jnp.where(young > MIXED, jnp.stack([edges[1], fresh.edges[1]]), edges),
            variance=jnp.where(young > MIXED, jnp.stack([before + old - young, young, 0]), cloud.variance),
        )
        return children, parents

    def _fresh(self, cloud: Cloud, key: Array) -> tuple[Cloud, Array]:
        """Equal weights and new tribes."""
        weights, tilted = jnp.full(self.count, -np.log(self.count)), jnp.zeros(self.count) if self.guided else None
        variance = jnp.stack([_total(cloud.variance), 0, 0])
        cloud = Cloud(cloud.x, weights, tilted, jnp.float64(self.count), self._even(), variance, cloud.loglik)
        return cloud, self._all()

    def _losses(self, cloud: Cloud, trial: Trial) -> tuple[Array, Array, Array]:
        """The mass that exploded, the mass that is undefined, and a state at or before which that happened."""
        lost, sound = jnp.where(jnp.isnan(trial.log_g), jnp.exp(cloud.log_weights), 0), (abs(trial.x) < FAR).all(0)
        escaped, worst = (abs(trial.x) >= FAR).any(0), jnp.argmax(lost)
        at = jnp.where(sound[worst], trial.x[:, worst], cloud.x[:, worst])
        return (lost * escaped).sum(), (lost * ~escaped).sum(), at

    def _no_losses(self, cloud: Cloud, trial: Trial) -> tuple[Array, Array, Array]:
        return jnp.zeros(()), jnp.zeros(()), jnp.zeros(self.fk.dim)

    def _misfit(self, predicted: Array, log_weights: Array, trial: Trial, mean: Array) -> Array:
        """Half the square of how far the row moved a mean, in predicted sds, less the mean of log g; from a sample."""
        some = slice(None, None, max(self.count // 128, 1))
        before, after = (normalise(logs[some])[0] for logs in (log_weights, trial.log_weights))
        offsets = jnp.where(before[:, None] > 0, self.fk.space.wrap(predicted[:, some].T - mean), 0)
        shift = before @ offsets
        pull = jnp.nan_to_num(shift**2 / (before @ (offsets - shift) ** 2), posinf=0).max() / 2
        typical = jnp.where(after > 0, after * trial.log_g[some], 0).sum()
        return pull - jnp.fmax(typical, trial.evidence)

    def _even(self) -> Array:
        return jnp.asarray(np.linspace([0, 0], self.count, self.tribes + 1).T, jnp.int32)

    def _all(self) -> Array:
        return jnp.arange(self.count, dtype=jnp.int32)


def _live(rows: Steps) -> Any:
    """Whether a step does anything, and so uses a key."""
    return rows.is_row | rows.starts_series | (rows.dt > 0) | (rows.y == rows.y).any(-1)


def _total(variance: Array) -> Array:
    return jnp.maximum(variance[0] + variance[1], variance[2])


@jax.custom_jvp
def _rigid(params: Any) -> Any:
    return params


@_rigid.defjvp
def _no_derivative(*_: Any) -> Any:
    raise InputError(NO_DERIVATIVE)
