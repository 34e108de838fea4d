"""A Gaussian sum (Alspach and Sorenson, 1972) that follows modes however faint, with its weights in logs.

It gives no answer itself. Beside a finished filter, it shows what the later rows could give to a mode which that filter
dropped. Each hypothesis moves by the linearised model, and takes a row at the mode that Newton's method finds. Its
likelihood is Jensen's lower bound, so a poor Gaussian claims no gain.

Half of the hypotheses are *children*: other modes of the prior, or of a prediction, times the likelihood. Their weights
are known. The others are random starts, which are put far off to find modes that take many rows to form, or that the
dynamics keep apart. How mass gets to those is not known, so they have only a generous upper bound on their weight.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.kernel import Kernel, StepInfo
from zakai.laws import Stationary
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.matrices import psd_sqrt
from zakai.numerics.trees import Numbers, static
from zakai.transitions import affine, proposals
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator, Scheme

COUNT = 16
"""Hypotheses that are followed at once."""

SETTLED = 8
"""Rows after which a hypothesis that is still apart counts as a mode. Until then it may be a mere tail."""

PIECES = 8
"""Linearised steps in a gap."""

NEWTON = 24
"""The most steps towards a row's mode."""

VALLEY = 1 / 8
"""Under linear Gaussian dynamics, a path to a mode z sds away loses this times z² nats by its halfway point."""

DISCOUNT = 0.65
"""Mass may reach a mode more cheaply over several rows than at once. This share of its first log weight bounds that."""

TURNS = 61
"""Rows after which the places of new hypotheses repeat."""

_CHILD = np.arange(COUNT) < COUNT // 2


class Filtered(NamedTuple):
    """What the finished filter found at a row, as `Steps.solver_data`."""

    mean: Numbers
    sd: Numbers
    loglik: Numbers  # since the last row that is `known`
    known: Numbers
    number: Numbers  # of the row


class Modes(NamedTuple):
    """Each field has the hypotheses along its first axis."""

    mean: Numbers
    cov: Numbers
    weight: Numbers  # the log of its share of the law; -inf for a random start
    weight_bound: Numbers  # the most that its weight may be
    source: Numbers  # the name of the hypothesis whose birth gave that bound, or -1 if the floor did
    gain: Numbers  # on the finished filter, over the best stretch of rows that ends here
    recent: Numbers  # its mean gain on the last few rows
    name: Numbers  # COUNT times the row of its birth, plus its place
    low: Numbers  # (states,) the least that its mean has been
    high: Numbers
    ended: Numbers  # it is to be replaced
    joined: Numbers  # because it has run into a hypothesis of the law that the filter kept
    kept: Numbers  # the finished filter's mean lies within it

    @property
    def born(self) -> Numbers:
        return self.name // COUNT


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GaussianSum(Kernel):
    """The state is the `Modes`. Everything happens in `update`."""

    scheme: Scheme = static(default=Scheme())
    held: tuple[int, ...] = static()  # discrete states among continuous ones, which take the filter's latest values
    resumed: Numbers  # the first row stands for a stored law, and not for the prior
    floor: (
        float  # the least weight bound of a mode: the log of about the greatest share that the filter can have dropped
    )

    @property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.fk, self.scheme)

    def init(self, row: Steps) -> Modes:
        x, cov = jnp.zeros((COUNT, self.fk.dim)), jnp.zeros((COUNT, self.fk.dim, self.fk.dim))
        none, no, names = jnp.zeros(COUNT), jnp.zeros(COUNT, bool), jnp.zeros(COUNT, int)
        return Modes(x, cov, none, none, names, none, none, names, x, x, ~no, no, no)

    def restart(self, state: Modes, row: Steps) -> Modes:
        return state

    def predict(self, state: Modes, precomputed: Steps) -> Modes:
        return state

    def update(self, state: Modes, row: Steps) -> tuple[Modes, Modes]:
        step = row.solver_data.number
        table = jnp.where(row.starts_series, 0, step % TURNS)
        offsets, flips = (jnp.asarray(entries)[table] for entries in _tables(self.fk.dim))
        modes = self._renewed(state, row, offsets, flips)
        mean, cov = jax.vmap(self._moved, (0, 0, None))(modes.mean, modes.cov, row)
        mean, cov = self._holding(mean, cov, mean)
        root = jax.vmap(psd_sqrt)(cov)
        precision = self._precision(cov, row)
        young = modes.born == step

        # A new child sets out for its mode from far away, or from a mirror image.
        mirrored = (root.mT @ precision @ (-2 * flips * mean)[..., None])[..., 0]
        start = jnp.where(flips.any(1, keepdims=True), mirrored, offsets) * (young & _CHILD)[:, None]
        found, spread, loglik = jax.vmap(self._weighted, (0, 0, 0, None))(mean, root, start, row)

        # A new random start is a piece of the law that a new child starts from.
        child, wrap = jnp.argmax(young), self.fk.space.wrap
        own = _log_normal(wrap(found - mean), precision)
        ratio = _log_normal(wrap(found - mean[child]), precision[child]) - own
        if not self.fk.structure.gaussian_prior:
            at = jnp.where(row.dt == 0, found, modes.mean)
            prior = jax.vmap(self._prior_over, (0, 0, 0, None))(at, modes.mean, modes.cov, row)
            starts = row.starts_series & jnp.logical_not(self.resumed)
            loglik, ratio = loglik + jnp.where(starts, prior, 0), jnp.where(starts, 0, ratio)
        loglik += jnp.where(young & ~_CHILD, ratio, 0)

        found, spread = self._holding(found, spread, row.solver_data.mean)
        modes = self._scored(modes._replace(mean=found, cov=spread), loglik, self._distance(found, precision, row), row)
        modes = self._merged(modes, row, _heaviest(state))
        return modes, modes

    def after_row(self, state: Modes, row: Steps) -> Modes:
        def jump(x: Array) -> Array:
            return self.simulator.after_row(row, x)

        A = jax.vmap(jax.jacfwd(jump))(state.mean)
        return state._replace(mean=jax.vmap(jump)(state.mean), cov=A @ state.cov @ A.mT)

    def info(self, snapshot: Modes, precomputed: Steps) -> StepInfo:
        return StepInfo((), (), (), (), snapshot)

    def _renewed(self, modes: Modes, row: Steps, offsets: Array, flips: Array) -> Modes:
        """With new hypotheses in place of any that have ended, or else of the lightest child and the worst start."""
        merit = jnp.where(
            _CHILD, modes.weight_bound, jnp.where(row.solver_data.number - modes.born < 3, jnp.inf, modes.recent)
        )
        worst = jnp.where(modes.ended, -jnp.inf, merit).reshape(2, -1).argmin(1) + np.array([0, COUNT // 2])
        new = (modes.ended | row.starts_series).at[worst].set(True)

        parent = _heaviest(modes)
        mean, cov = self._prior(row)
        mean = jnp.where(row.starts_series, mean, modes.mean[parent])
        cov = jnp.where(row.starts_series, cov, modes.cov[parent])
        weight = jnp.where(_CHILD, jnp.where(row.starts_series, 0, modes.weight[parent]), -jnp.inf)

        centre, sd = row.solver_data.mean, row.solver_data.sd
        offsets = jnp.where(flips.any(1, keepdims=True), -2 * flips * centre * (sd > 0), offsets * sd)
        mean = jnp.where(_CHILD[:, None], mean, self.fk.space.clamp(centre + offsets))
        cov = jnp.where(_CHILD[:, None, None], cov, jax.vmap(jnp.diag)(sd**2 + offsets**2 / 64))
        names = row.solver_data.number * COUNT + np.arange(COUNT)
        fresh = Modes(mean, cov, weight, 0.0, names, 0.0, 0.0, names, jnp.inf, -jnp.inf, False, False, False)
        return jax.tree.map(lambda a, b: jnp.where(new.reshape(-1, *[1] * (b.ndim - 1)), a, b), fresh, modes)

    def _holding(self, mean: Array, cov: Array, values: Array) -> tuple[Array, Array]:
        """With the `held` states known to be the whole numbers nearest to these values."""
        free = ~np.isin(np.arange(self.fk.dim), self.held)
        return jnp.where(free, mean, values.round()), cov * np.outer(free, free)

    def _prior(self, row: Steps) -> tuple[Array, Array]:
        """A Gaussian for each hypothesis."""
        centre, sd = row.solver_data.mean, row.solver_data.sd
        mean, cov = jax.vmap(partial(prior_gaussian, self.fk, row, centre, sd))(np.arange(COUNT))
        return jnp.where(self.resumed, centre, mean), jnp.where(self.resumed, jnp.diag(sd**2), cov)

    def _prior_over(self, x: Array, mean: Array, cov: Array, row: Steps) -> Array:
        """The log of the prior's density over that of the Gaussian which stands for it."""
        variances, total, start = jnp.diag(cov), jnp.zeros(()), 0
        gaussian = -((x - mean) ** 2 / variances + jnp.log(2 * np.pi * variances)) / 2
        for law in self.fk.initial(row, x):
            block = slice(start, start + law.size)
            start = block.stop
            if not (isinstance(law, Stationary) or law.discrete):
                total += law.logpdf(x[block].reshape(law.shape)).sum() - gaussian[block].sum()
        return total

    def _moved(self, mean: Array, cov: Array, row: Steps) -> tuple[Array, Array]:
        propagator = ParticlePropagator(self.simulator, row)
        if self.fk.discrete_time:
            A = jax.jacfwd(lambda x: propagator.mean_and_cov(x)[0])(mean)
            moved, Q = propagator.mean_and_cov(mean)
            moves = self.fk.moves(row)
            return jnp.where(moves, moved, mean), jnp.where(moves, A @ cov @ A.T + Q, cov)
        if self.simulator.stepless:
            A, shift, Q = affine.transition(self.fk, row)
            return A @ mean + shift, A @ cov @ A.T + Q
        dynamics, h, eye = propagator.dynamics, row.dt / PIECES, jnp.eye(len(mean))

        def piece(k: Array, law: tuple[Array, Array]) -> tuple[Array, Array]:
            """The linearly implicit midpoint rule, which is stable however stiff the drift."""
            t = row.inside(row.dt - (k + 0.5) * h)
            F, drift = jax.jacfwd(lambda x: (dynamics.b(x, t),) * 2, has_aux=True)(law[0])
            damping = jnp.linalg.inv(eye - h * F / 2)
            A, noise = 2 * damping - eye, damping @ dynamics.C(law[0], t)
            return law[0] + h * damping @ drift, A @ law[1] @ A.T + h * noise @ noise.T

        return lax.fori_loop(0, PIECES, piece, (mean, cov))

    def _weighted(self, mean: Array, root: Array, start: Array, row: Steps) -> tuple[Array, Array, Array]:
        """The Gaussian at a mode of the posterior, and the bound on the row's log-likelihood that it gives."""
        dim, likelihood = len(mean), partial(self.fk.log_potential, row)

        def log_g(x: Array) -> Array:
            return likelihood(self.fk.space.clamp(x))

        u, _, inverse, _ = proposals.mode(lambda u: mean + root @ u, log_g, dim, start, NEWTON)
        mean, spread = mean + root @ u, root @ inverse
        expected = jax.vmap(log_g)(mean + np.sqrt(dim) * jnp.vstack([spread.T, -spread.T])).mean()
        divergence = (u @ u + (inverse**2).sum() - dim) / 2 - jnp.log(jnp.diag(inverse)).sum()
        return self.fk.space.clamp(mean), spread @ spread.T, expected - divergence

    def _scored(self, modes: Modes, loglik: Array, distance: Array, row: Steps) -> Modes:
        """With this row's gains. `distance` is from the finished filter, in predicted sds and squared."""
        ended = ~jnp.isfinite(loglik + modes.cov.sum((1, 2)))
        known, age = row.solver_data.known, row.solver_data.number - modes.born
        gain = jnp.where(ended, -jnp.inf, loglik - row.solver_data.loglik)
        # No mode has more than all of the law, so one that seems to shows by how much the filter's likelihood is low.
        gain -= jnp.where(known, jnp.maximum((modes.weight + gain).max(), 0), 0)

        found = self.fk.structure
        floor = jnp.minimum(self.floor, -VALLEY * distance * (found.affine_transition and found.gaussian_prior))
        weight_bound = modes.weight_bound + gain * jnp.where(age == 0, DISCOUNT, 1)
        lifted = known & (age >= SETTLED) & (floor > weight_bound)
        gained = jnp.where(age == 0, 0, modes.gain + gain)
        return modes._replace(
            weight=modes.weight + gain,
            weight_bound=jnp.where(lifted, floor, weight_bound),
            source=jnp.where(lifted, -1, modes.source),
            gain=jnp.where(known, jnp.maximum(gained, 0), gained),
            recent=jnp.where(age > 1, modes.recent + (gain - modes.recent) / jnp.clip(age, 1, SETTLED), gain),
            low=jnp.where(lifted[:, None], modes.mean, jnp.minimum(modes.low, modes.mean)),
            high=jnp.where(lifted[:, None], modes.mean, jnp.maximum(modes.high, modes.mean)),
            ended=ended,
        )

    def _merged(self, modes: Modes, row: Steps, parent: Array) -> Modes:
        """Of those that coincide only the oldest goes on, with the best weight and bound of any."""
        precision, index = self._precision(modes.cov, row), np.arange(COUNT)
        kept = ~modes.ended & (self._distance(modes.mean, precision, row) < (2 + np.sqrt(self.fk.dim)) ** 2)
        apart = _squared(self.fk.space.wrap(modes.mean - modes.mean[:, None]), precision[:, None])
        same = (jnp.maximum(apart, apart.T) < 4) & ~modes.ended & ~modes.ended[:, None] | np.eye(COUNT, dtype=bool)
        ended = modes.ended | (jnp.where(same, modes.name, np.iinfo(int).max).argmin(1) != index)

        best = jnp.where(same, modes.weight_bound, -jnp.inf).argmax(1)
        # Those that were born of a mode, and stayed in it, do not raise its bound.
        best = jnp.where(kept | (index == parent) | (modes.weight_bound[best] < modes.weight_bound + 1), index, best)
        # Lower bounds lose a little on every row, which the mode that the finished filter has shows.
        weight = jnp.where(same, modes.weight, -jnp.inf).max(1)
        heaviest = jnp.argmax(weight)
        return modes._replace(
            weight=weight - jnp.where(kept[heaviest] & row.solver_data.known, jnp.maximum(weight[heaviest], -1), 0),
            weight_bound=modes.weight_bound[best],
            source=modes.source[best],
            ended=ended,
            joined=ended & kept,
            kept=kept,
        )

    def _precision(self, cov: Array, row: Steps) -> Array:
        """A state that is known counts as very narrow."""
        variances = jnp.diagonal(cov, 0, 1, 2)
        ridge = 1e-13 * variances + jnp.where(variances > 0, 0, 1e-18 * row.solver_data.mean**2 + 1e-100)
        return jnp.linalg.inv(cov + jax.vmap(jnp.diag)(ridge))

    def _distance(self, mean: Array, precision: Array, row: Steps) -> Array:
        return _squared(self.fk.space.wrap(mean - row.solver_data.mean), precision)


def prior_gaussian(fk: FeynmanKac, row: Steps, mean: Array, sd: Array, part: Numbers) -> tuple[Array, Array]:
    """The mean and covariance of a Gaussian like the prior or, of a mixture, like the part with this index.

    `mean` and `sd` are the filter's at the row, and stand in for a stationary law that is not Gaussian.
    """
    if fk.structure.gaussian_prior:
        B, mean, cov = affine.prior(fk, row)
        return B @ mean, B @ cov @ B.T
    sd, start = 3 * sd, 0
    for index in range(len(fk.initial(row, mean))):
        law = fk.initial(row, mean)[index]
        block = slice(start, start + law.size)
        start = block.stop
        if not isinstance(law, Stationary):
            centres, widths = (jnp.asarray(marks).reshape(-1, law.size) for marks in law.landmarks())
            which, part = part % len(centres), part // len(centres)
            mean, sd = mean.at[block].set(centres[which]), sd.at[block].set(widths[which])
    return mean, jnp.diag(sd**2)


def _heaviest(modes: Modes) -> Array:
    return jnp.argmax(jnp.where(modes.ended, -jnp.inf, modes.weight))


def _squared(offsets: Array, precision: Array) -> Array:
    return (offsets[..., :, None] * precision * offsets[..., None, :]).sum((-2, -1))


def _log_normal(offsets: Array, precision: Array) -> Array:
    """Up to a constant."""
    return (jnp.linalg.slogdet(precision)[1] - _squared(offsets, precision)) / 2


def _tables(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Where new hypotheses are put, at each of some steps in turn: by how many sds, or else which states to mirror.

    The first is for a series' first row. It has the prior's own mode, and the mirror images of the first few states.
    """
    rng, shape = np.random.default_rng(0), (TURNS, COUNT, dim)
    directions = rng.normal(size=shape) * (1e-9 + (rng.random(shape) < 0.75))
    offsets = directions / np.linalg.norm(directions, axis=-1, keepdims=True) * 3 * 100 ** rng.random((*shape[:2], 1))
    flips = (rng.random(shape) < 0.6) & (rng.random((*shape[:2], 1)) < 0.35)
    images = np.array(list(np.ndindex((2,) * min(dim, 3))), bool)
    offsets[0, 0], flips[0] = 0, False
    flips[0, : len(images), :3], flips[0, -len(images) + 1 :, :3] = images, images[1:]
    return offsets, flips
