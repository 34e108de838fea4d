"""The particle filter, with the variance of its own results.

Particles move by the model. If a row then leaves few of them any weight, they move again, guided by it. They are
resampled when their effective number falls, and children keep their parents' order. So the descendants of a run of
particles stay a run: a tribe, which acts as an independent filter. The variance of the log-likelihood is the sum of the
squared changes in the tribes' shares of the weight (Chan and Lai, 2013). New tribes are drawn before a few take all,
and the old ones are followed for one more term, since what a tribe gains on one row it tends to gain on the next.

An outlier says that the state was already far out in earlier rows, where no particle is. The planner then has those
rows run again from a saved cloud, with a `Cue` that tilts each law towards where the outlier puts it.
"""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.errors import InputError
from zakai.laws import Law
from zakai.methods import affine, defensive, lineages
from zakai.methods.grid.common import likelihood_at, observed
from zakai.methods.grid.law import Atoms
from zakai.methods.method import Method, Report, static
from zakai.methods.sampler import Sampler
from zakai.methods.swarm import Swarm
from zakai.model.table import Rows
from zakai.numerics import noise
from zakai.numerics.resampling import between, normalise, systematic

TRIBES = 32

MIXED = 0.1
"""New tribes are drawn once the youngest have gathered this much variance."""

FAR = 1e100
"""A particle beyond this has exploded."""

NO_DERIVATIVE = (
    "A particle filter's likelihood has no useful derivative, as resampling makes it jump. For gradients use "
    "the grid up to three states; beyond, name the method ukf or projection, and see with check how far off it is."
)


class Cue(NamedTuple):
    """What a planner asks of a step, as `Rows.pivot`."""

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


class Signs(NamedTuple):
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


class Note(NamedTuple):
    report: Report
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
class Particles(Method):
    """Everything happens in `update`, which may have to move the particles twice."""

    sampler: Sampler = static()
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
    def tribes(self) -> int:
        return int(np.clip(self.count // 8, 2, TRIBES))

    def prepare(self, params: Any) -> "Particles":
        return replace(self, params=_rigid(dict(params)))

    def init(self, row: Rows) -> State:
        zeros, zero = jnp.zeros(self.count), jnp.zeros(())
        x, tilted = jnp.zeros((self.system.dim, self.count)), zeros if self.guided else None
        cloud = Cloud(x, zeros, tilted, zero, self._even(), jnp.zeros(3), zero)
        return State(cloud, cloud if self.guided else None, zero, jnp.asarray(self.clock, int))

    def restart(self, state: State, row: Rows) -> State:
        return state

    def starts(self, rows: Rows) -> np.ndarray:
        return rows.first & ~rows.pivot.restore if self.guided else rows.first

    def after(self, before: Rows) -> "Particles":
        return replace(self, clock=self.clock + int(_live(before).sum()))

    def continued(self, report: Report, last: Report) -> Report:
        return report._replace(extra=report.extra._replace(variance=report.extra.variance + last.extra.variance))

    def predict(self, state: State, terms: Rows) -> State:
        return state

    def update(self, state: State, row: Rows) -> tuple[State, Note]:
        cloud, saved, cue, live = state.cloud, state.saved, row.pivot, _live(row)
        if self.guided:
            saved = lax.cond(cue.save & live, lambda: cloud, lambda: saved)
            cloud = lax.cond(cue.restore & live, lambda: saved, lambda: cloud)
        key = noise.fold(jax.random.key(self.seed), state.clock)
        step = jax.jit(self._step)  # so that it is traced once for its shapes and its values
        idle = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), step.eval_shape(cloud, row, key)[1])
        idle = idle._replace(parents=self._all())
        cloud, note = lax.cond(live, step, lambda cloud, *_: (cloud, idle), cloud, row, key)
        told = jnp.where(row.real & (cue.reported if self.guided else True), cloud.loglik, state.told)
        note = note._replace(report=note.report._replace(loglik=told - state.told))
        return State(cloud, saved, told, state.clock + live), note

    def after_row(self, state: State, row: Rows) -> State:
        x = jax.vmap(lambda x: self.sampler.after_row(self.params, row, x), 1, 1)(state.cloud.x)
        return state._replace(cloud=state.cloud._replace(x=x))

    def report(self, note: Note, terms: Rows) -> Report:
        return note.report

    def silence(self, state: State) -> Array:
        return jnp.zeros((2, self.count))

    def recall(self, later: Array, notes: Note, memo: None, rows: Rows) -> tuple[Array, Note]:
        def step(later: Array, inputs: tuple[Note, Array]) -> tuple[Array, Note]:
            note, first = inputs
            later = lineages.renewed(later, note.x, note.weights, note.plain, self.enough, self.sampler.region)
            mean, sd, error = lineages.summary(note.x, later[0], self.tribes, self.sampler.region)
            signs = note.report.extra._replace(error=jnp.maximum(error, jnp.sqrt(later[0] @ later[0])))
            note = note._replace(weights=later[0], report=note.report._replace(mean=mean, sd=sd, extra=signs))
            return jnp.where(first, 0, jnp.zeros_like(later).at[:, note.parents].add(later)), note

        return lax.scan(step, later, (notes, rows.first), reverse=True)

    def revised(self, filtered: Report, smoothed: Report) -> Report:
        return smoothed

    def law(self, note: Note) -> Law:
        x, weights = self.points(note)
        return Atoms(x[:, 0] if self.system.dim == 1 else x, weights)

    def points(self, note: Note) -> tuple[np.ndarray, np.ndarray]:
        x: Any = np.where(note.weights > 0, note.x, note.x[:, note.weights.argmax(), None]).T
        return np.asarray(self.sampler.region.wrap(x, np.nan_to_num(note.report.mean, posinf=0))), note.weights

    def quantiles(self, notes: Note, levels: np.ndarray) -> np.ndarray:
        laws = (self.law(jax.tree.map(itemgetter(i), notes)) for i in range(len(notes.x)))
        return np.array([law.quantile(levels).reshape(len(levels), -1).T for law in laws])

    def _step(self, cloud: Cloud, row: Rows, key: Array) -> tuple[Cloud, Note]:
        sampler = replace(self.sampler, system=defensive.defensive(self.system)) if self.defended else self.sampler
        keys, swarm = noise.split(key, 4), Swarm(sampler, self.params, row)
        case = jnp.where(row.first, 2, cloud.effective < self.resample * self.count)
        cloud, parents = lax.switch(case, [lambda c, _: (c, self._all()), self._resampled, self._fresh], cloud, keys[0])
        trial = blind = self._try(swarm, cloud, keys[1])
        kept, tilted = trial.effective / cloud.effective, row.pivot.tilt.any() if self.guided else jnp.bool_(False)
        if self.guided:

            def again() -> Trial:
                log_g = likelihood_at(self.system, self.params, row)
                steered = swarm.guided(lambda x: log_g(x) + self._tilt(row, x), keys[2], self.count)
                return self._try(steered, cloud, keys[3])

            trial = lax.cond((kept < self.hard) & observed(row) | tilted, again, lambda: blind)

        x, weights, tribes = trial.x, trial.weights, self.tribes
        escaped, undefined, at = lax.cond(jnp.isnan(trial.log_g.sum()), self._losses, self._no_losses, cloud, trial)
        mean, sd, error = lineages.summary(x, weights, tribes, self.sampler.region)
        shares = jax.vmap(between, (None, 0))(weights, cloud.edges) - jnp.diff(self._even()) / self.count
        # The chance that two particles are of different tribes falls as e^(-variance).
        spent = jnp.minimum((shares**2).sum(1) * tribes / (tribes - 1), 0.99)
        variance = cloud.variance.at[1:].set(-jnp.log1p(-spent))
        misfit = self._misfit(blind.x, cloud.log_weights, trial, mean)
        fits = trial.evidence > -jnp.inf
        signs = Signs(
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
        return cloud, Note(Report(loglik, mean, sd, escaped + undefined, signs), x, weights, parents, ~tilted)

    def _try(self, swarm: Swarm, cloud: Cloud, key: Array) -> Trial:
        row, (first, second) = swarm.row, noise.split(key, 2)
        steered = jnp.zeros(() if swarm.log_g is None else self.count)
        x, steered = lax.cond(row.first, lambda: swarm.prior(self.count, first)[:2], lambda: (cloud.x, steered))
        start, (x, onward, steps) = x, swarm.move(x, second, self.substeps)
        log_g = lax.cond(
            observed(row), jax.vmap(likelihood_at(self.system, self.params, row), 1), lambda x: 0 * x[0], x
        )
        log_g = jnp.where((abs(x) < FAR).all(0) & (log_g < jnp.inf), log_g, jnp.nan)
        joint, tilted = cloud.log_weights + log_g + swarm.correction(steered + onward), None
        if self.defended:
            joint += self._undefended(swarm, start, x)
        if self.guided:
            tilted = jnp.nan_to_num(jax.vmap(lambda x: self._tilt(row, x), 1)(x), posinf=0, neginf=0)
            joint += tilted - cloud.tilted
        joint = jnp.where(jnp.isnan(joint), -jnp.inf, joint)
        weights, evidence = normalise(joint)
        return Trial(x, joint, tilted, weights, evidence, 1 / (weights @ weights), log_g, steps)

    def _undefended(self, swarm: Swarm, start: Array, end: Array) -> Array:
        """The log weights that make up for defensive draws of the prior, and of a chain's step."""
        row, systems, region = swarm.row, (self.system, swarm.sampler.system), self.sampler.region
        t, values = row.t - row.gap, self.system.values(self.params, row.held)

        def weights(used: Array, part: str, given: Array, drawn: Array) -> Array:
            def one(x: Array, y: Array) -> Array:
                model, proposal = (getattr(system, part)(x, t, values) for system in systems)
                return defensive.log_ratio(model, proposal, y, region)

            return lax.cond(used, jax.vmap(one, 1), lambda *_: jnp.zeros(self.count), given, drawn)

        total = weights(row.first, "prior", start, start)
        return total + weights(affine.chain_moves(row), "next", start, end) if self.system.next else total

    def _tilt(self, row: Rows, x: Array) -> Array:
        return (row.pivot.tilt * self.sampler.region.wrap(x - row.pivot.centre)).sum()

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
        return jnp.zeros(()), jnp.zeros(()), jnp.zeros(self.system.dim)

    def _misfit(self, predicted: Array, log_weights: Array, trial: Trial, mean: Array) -> Array:
        """Half the square of how far the row moved a mean, in predicted sds, less the mean of log g; from a sample."""
        some = slice(None, None, max(self.count // 128, 1))
        before, after = (normalise(logs[some])[0] for logs in (log_weights, trial.log_weights))
        offsets = jnp.where(before[:, None] > 0, self.sampler.region.wrap(predicted[:, some].T - mean), 0)
        shift = before @ offsets
        pull = jnp.nan_to_num(shift**2 / (before @ (offsets - shift) ** 2), posinf=0).max() / 2
        typical = jnp.where(after > 0, after * trial.log_g[some], 0).sum()
        return pull - jnp.fmax(typical, trial.evidence)

    def _even(self) -> Array:
        return jnp.asarray(np.linspace([0, 0], self.count, self.tribes + 1).T, jnp.int32)

    def _all(self) -> Array:
        return jnp.arange(self.count, dtype=jnp.int32)


def _live(rows: Rows) -> Any:
    """Whether a step does anything, and so uses a key."""
    return rows.real | rows.first | (rows.gap > 0) | (rows.y == rows.y).any(-1)


def _total(variance: Array) -> Array:
    return jnp.maximum(variance[0] + variance[1], variance[2])


@jax.custom_jvp
def _rigid(params: Any) -> Any:
    return params


@_rigid.defjvp
def _no_derivative(*_: Any) -> Any:
    raise InputError(NO_DERIVATIVE)
