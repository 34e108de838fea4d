"""Draw one path of a model, a step at a time. Everything is traced, and meant for `vmap` over paths.

A step is exact for a Markov chain and for linear dynamics without bounds. Otherwise the gap is crossed by the scheme of
`sde`, in substeps whose lengths are chosen from the state at their start, which adds no bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from zakai import laws as named
from zakai.errors import ModelError
from zakai.laws import Censored, Custom, Law, Point, Stationary
from zakai.laws.named import Scalar
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.matrices import EPS, psd_sqrt
from zakai.numerics.precision import traced
from zakai.numerics.runge_kutta import equal_steps
from zakai.numerics.trees import Numbers, static
from zakai.transitions import affine
from zakai.transitions.prior_chart import prior_chart
from zakai.transitions.sde import Dynamics
from zakai.transitions.time_grid import resolve_time

FEWEST, FEWEST_TIMED = 4, 32
"""Substeps in a gap, and in one whose coefficients depend on t: step control reads only their change with the state."""

MOST = 2_000_000
"""A path that needs more substeps in one gap has stalled."""

BOUNDARY_STEPS = 64
"""Substeps in a gap for a state close to a boundary, where the scheme is only of order one."""

TRIES = 100_000
"""The most draws that are rejected for lying outside the bounds."""

SMOOTH = named.Normal, named.MultiNormal, named.LogNormal, named.Uniform, named.Cauchy, named.Laplace, named.Exponential
"""Laws whose draws are cheap, differentiable functions of standard normal ones."""


class Scheme(NamedTuple):
    """How an SDE is stepped."""

    name: str = "weak2"  # or "euler"
    substeps: int | None = None  # equal steps in each gap, in place of step control


class _Progress(NamedTuple):
    """Part of the way across a gap."""

    taken: Array  # substeps so far
    left: Array  # time
    allowed: Array  # the length that the last substep might have had
    x: Array
    previous: Array  # the state before it


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PathSimulator:
    """Draws one state x (states,) at a time, for one `step`. A draw that cannot be made is NaN."""

    fk: FeynmanKac
    scheme: Scheme = static(default=Scheme())

    @property
    def gaussian(self) -> bool:
        """Whether every transition, and so any stationary law, is Gaussian."""
        return self.fk.structure.affine_transition and not self.fk.space.bounded.any()

    @property
    def euler(self) -> bool:
        return self.scheme.name == "euler"

    @property
    def exact(self) -> bool:
        """Whether a move has no error from time steps."""
        return self.fk.discrete_time or (self.gaussian and not self.euler)

    @property
    def stepless(self) -> bool:
        """Whether particles cross any gap in one exact step."""
        return self.fk.discrete_time or (self.exact and not self.fk.structure.time_dependent)

    @property
    def settles(self) -> bool:
        """Whether `prior` can draw from a stationary law by itself."""
        on_line = self.fk.dim == 1 and not self.fk.discrete_time
        return (self.gaussian or on_line) and not self.fk.space.periodic.any()

    def prior(self, step: Steps, key: Array, settled: Array | None = None, z: Array | None = None) -> Array:
        """A draw (states,) at `step.start`. `settled` is one from the stationary law, needed unless it `settles`.

        Given standard normals `z` (states,), the laws that are `SMOOTH` use those in place of the key.
        """
        x = jnp.zeros(self.fk.dim)
        laws = self.fk.initial(step)
        keys = jax.random.split(key, len(laws) + 1)
        if settled is None and any(isinstance(law, Stationary) for law in laws):
            settled = self._settled(step, jax.random.normal(keys[-1], x.shape) if z is None else z)
        for index, states in enumerate(covered(laws)):
            law = self.fk.initial(step, x)[index]  # it may read the states that were drawn before it
            if settled is not None and isinstance(law, Stationary):
                part = jnp.asarray(settled)[states]
            else:
                part = self._within(law, states, keys[index], z)
            x = x.at[states].set(part)
        return self.fk.space.wrap(x)

    def move(self, step: Steps, x: Array, key: Array) -> tuple[Array, Array]:
        """The state after the gap, and the last finite one on the way.

        Coefficients that depend on t must be smooth on the gap (see `resolve_time`).
        """
        last = x
        if self.fk.discrete_time:
            y = lax.cond(self.fk.moves(step), lambda: self.chain(step, x, key), lambda: x)
        elif self.exact:
            y = self._linear(step, x, key)
        else:
            y, last = self._diffuse(step, x, key)
        return self.fk.space.wrap(y), last

    def observe(self, step: Steps, x: Array, key: Array) -> Array:
        """A draw of every column given x, (columns,)."""
        laws = self.fk.observation_laws(step, x)
        keys = jax.random.split(key, len(laws))
        return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(law.sample((), keys[i])) for i, law in enumerate(laws))])

    def after_row(self, step: Steps, x: Array) -> Array:
        """The state after the model's `after_row`, if that applies to this step, and within the bounds."""
        if not self.fk.has_after_row:
            return x
        jumped = jnp.clip(self.fk.after_row(step, x), np.array(self.fk.space.low), np.array(self.fk.space.high))
        return jnp.where(step.applies_after_row, jumped, x)

    def chain(self, step: Steps, x: Array, key: Array, z: Array | None = None) -> Array:
        """One step of a Markov chain, with `z` as in `prior`."""
        laws = self.fk.transition(step).laws(x)
        keys = jax.random.split(key, len(laws))
        return jnp.concatenate([self._within(laws[i], states, keys[i], z) for i, states in enumerate(covered(laws))])

    def dynamics(self, step: Steps) -> Dynamics:
        """The coefficients during a gap."""
        transition = self.fk.transition(step)
        return Dynamics(transition.b, transition.C_or_diagonal, self.fk.space, self.fk.structure.constant_noise)

    def with_smooth_steps(self, steps: Steps, accuracy: float = 1e-7) -> Steps:
        """The steps, with more inserted so that the simulator meets only coefficients that are smooth in time."""
        fk = self.fk
        if fk.discrete_time or not fk.structure.time_dependent or (self.scheme.substeps and not self.exact):
            return steps
        low, high = np.array(fk.space.low), np.array(fk.space.high)
        # Off the boundaries, where a coefficient such as rate(t) * x would be zero at every time.
        z = np.random.default_rng(0).normal(size=(min(fk.dim + 1, 4), fk.dim))
        depth = 1 / (1 / abs(z) + 1 / (high - low))
        points = np.where(low > -np.inf, low + depth, np.where(high < np.inf, high - depth, z))
        return resolve_time(fk, steps, points, accuracy)

    def require_drawable(self) -> None:
        """Refuse a stationary prior that `prior` cannot draw from."""
        if not self.settles and True in self.fk.law_shapes.stationary:
            raise ModelError(
                "This method knows the stationary law only of linear dynamics without bounds, or of an SDE in one "
                "state on a line. Give a prior, and a [data] start early enough for the model to forget it."
            )

    def _settled(self, step: Steps, z: Array) -> Array:
        """The draw from the stationary law that standard normals z stand for."""
        if self.gaussian:
            mean, cov = affine.stationary(self.fk, step)
            return mean + psd_sqrt(cov) @ z
        chart = prior_chart(self.fk, step)
        x, log_density = jax.vmap(chart)(np.linspace(-30, 30, 6001)[:, None])
        mass = jax.nn.softmax(log_density)
        return jnp.interp(ndtr(z), jnp.cumsum(mass) - mass / 2, x[:, 0])

    def _linear(self, step: Steps, x: Array, key: Array) -> Array:
        def piece(count: Numbers, k: Numbers, x: Array) -> Array:
            part = step._replace(t=step.t - step.dt * (count - 1 - k) / count, dt=step.dt / count)
            A, shift, Q = affine.transition(self.fk, part)
            return A @ x + shift + psd_sqrt(Q) @ jax.random.normal(jax.random.fold_in(key, k), x.shape)

        if not self.fk.structure.time_dependent:
            return piece(1, 0, x)
        # Under coefficients that vary, a transition may hold only part of a turn of any oscillation.
        count = jnp.ceil(affine.roundings(self.fk, step))
        return lax.fori_loop(0, count.astype(int), partial(piece, count), x)

    def _diffuse(self, step: Steps, x: Array, key: Array) -> tuple[Array, Array]:
        dynamics = self.dynamics(step)
        fewest = FEWEST_TIMED if self.fk.structure.time_dependent else FEWEST
        longest = step.dt / (self.scheme.substeps or fewest)

        def advance(now: _Progress) -> _Progress:
            allowed = longest
            if not self.scheme.substeps:
                trial = jnp.minimum(2 * now.allowed, longest)
                suited = dynamics.longest_step(now.x, step.inside(now.left), trial, step.dt / BOUNDARY_STEPS)
                allowed = jnp.minimum(trial, suited)
            pieces = equal_steps(now.left, allowed)
            h = now.left / pieces
            times = step.inside(jnp.stack([now.left, now.left - h]))
            normal_key, step_key = jax.random.split(jax.random.fold_in(key, now.taken))
            y = dynamics.step(now.x, times, h, jax.random.normal(normal_key, (dynamics.noises,)), step_key, self.euler)
            stalled = now.taken >= max(MOST, self.scheme.substeps or 0)
            left = jnp.where(pieces == 1, 0, now.left - h)
            return _Progress(now.taken + 1, left, allowed, jnp.where(stalled, jnp.nan, y), now.x)

        def unfinished(now: _Progress) -> Array:
            return (now.left > 0) & jnp.isfinite(now.x).all()

        end = lax.while_loop(unfinished, advance, _Progress(jnp.zeros((), int), step.dt, longest, x, x))
        return end.x, end.previous

    def _within(self, law: Law, states: slice, key: Array, z: Array | None = None) -> Array:
        """A draw from the law, cut to these states' range."""
        low, high = np.array(self.fk.space.low[states]), np.array(self.fk.space.high[states])
        if isinstance(law, Point):
            return jnp.clip(jnp.ravel(law.value), low, high)
        z = z[states] if z is not None and isinstance(law, SMOOTH) else None
        least, greatest = law.support
        known = not traced(least, greatest)
        if not self.fk.space.bounded[states].any() or (known and ((least >= low) & (greatest <= high)).all()):
            return jnp.ravel(law.sample((), key) if z is None else law.from_normal(z))  # type: ignore[attr-defined]
        if isinstance(law, Scalar | Censored) or (law.size == 1 and not isinstance(law, Custom)):
            return _by_inversion(law, low, high, key, z)
        return _by_rejection(law, low, high, key)


def _by_inversion(law: Law, low: np.ndarray, high: np.ndarray, key: Array, z: Array | None) -> Array:
    below = law.cdf(np.ceil(low) - 1 if law.discrete else np.nextafter(low, -np.inf))
    above = law.cdf(high)
    level = jax.random.uniform(key, low.shape, minval=EPS) if z is None else ndtr(jnp.clip(z, -8, 8))
    x = law.quantile(below + (above - below) * level)
    return jnp.where(above - below > 1e-12 * above, jnp.clip(x, low, high), jnp.nan)


def _by_rejection(law: Law, low: np.ndarray, high: np.ndarray, key: Array) -> Array:
    def outside(x: Array) -> Array:
        return ((x < low) | (x > high)).any()

    def draw(tries: Numbers) -> tuple[Numbers, Array]:
        return tries + 1, jnp.ravel(law.sample((), jax.random.fold_in(key, tries)))

    def rejected(last: tuple[Numbers, Array]) -> Array:
        tries, x = last
        return outside(x) & (tries < TRIES)

    _, x = lax.while_loop(rejected, lambda last: draw(last[0]), draw(0))
    return jnp.where(outside(x), jnp.nan, x)


def covered(laws: Sequence[Law]) -> list[slice]:
    """The states that each of these laws covers."""
    ends = np.cumsum([0, *(law.size for law in laws)]).tolist()
    return [slice(start, stop) for start, stop in pairwise(ends)]
