"""Draw one path of a model, a step of the sweep at a time. Everything is traced, and meant for `vmap` over paths.

A step is exact for a Markov chain and for linear dynamics without walls. Otherwise the gap is crossed by the scheme of
`schemes`, in steps whose lengths are chosen from the state at their start, which adds no bias.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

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
from zakai.numerics.trees import static
from zakai.transitions import affine
from zakai.transitions.prior_chart import prior_chart
from zakai.transitions.sde import Dynamics
from zakai.transitions.time_grid import resolve_time

FEWEST, FEWEST_TIMED, MOST = 4, 32, 2_000_000
"""Steps in a gap."""

WALL_STEPS = 64
"""Steps in a gap for a state close to a wall."""

TRIES = 100_000

SMOOTH = named.Normal, named.MultiNormal, named.LogNormal, named.Uniform, named.Cauchy, named.Laplace, named.Exponential
"""Laws whose draws are cheap, differentiable functions of standard normal ones."""


class Scheme(NamedTuple):
    """How an SDE is stepped."""

    name: str = "weak2"  # or "euler"
    substeps: int | None = None  # equal steps in each gap, in place of step control


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PathSimulator:
    """Draws one state at a time. A draw that cannot be made is NaN."""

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
        return self.fk.discrete_time or (self.gaussian and not self.euler)

    @property
    def stepless(self) -> bool:
        """Whether a cloud crosses any gap in one exact step."""
        return self.fk.discrete_time or (self.exact and not self.fk.structure.time_dependent)

    @property
    def settles(self) -> bool:
        """Whether `prior` can draw from a stationary law by itself."""
        on_line = self.fk.dim == 1 and not self.fk.discrete_time
        return (self.gaussian or on_line) and not self.fk.space.periodic.any()

    def prior(self, row: Steps, key: Array, settled: Array | None = None, z: Any = None) -> Array:
        """A draw at `row.start`. `settled` is one from the stationary law, needed unless it `settles`.

        Given standard normals `z`, one for each state, the laws that are `SMOOTH` use those in place of the key.
        """
        x, blocks, start = jnp.zeros(self.fk.dim), self.fk.initial(row), 0
        keys = jax.random.split(key, len(blocks) + 1)
        if settled is None and any(isinstance(law, Stationary) for law in blocks):
            settled = self._settled(row, jax.random.normal(keys[-1], x.shape) if z is None else z)
        for index, block in enumerate(blocks):
            law, states = self.fk.initial(row, x)[index], slice(start, start := start + block.size)
            stationary = settled is not None and isinstance(law, Stationary)
            part = jnp.asarray(settled)[states] if stationary else self._within(law, states, keys[index], z)
            x = x.at[states].set(part)
        return self.fk.space.wrap(x)

    def move(self, row: Steps, x: Array, key: Array) -> tuple[Array, Array]:
        """The state after the gap, and the last finite one on the way.

        Coefficients that depend on t must be smooth on the gap (see `resolve_time`).
        """
        if self.fk.discrete_time:
            y, last = lax.cond(self.fk.moves(row), lambda: self.chain(row, x, key), lambda: x), x
        elif self.exact:
            y, last = self._linear(row, x, key), x
        else:
            y, last = self._diffuse(row, x, key)
        return self.fk.space.wrap(y), last

    def observe(self, row: Steps, x: Array, key: Array) -> Array:
        """A draw of every column."""
        laws = self.fk.observation_laws(row, x)
        keys = jax.random.split(key, len(laws))
        return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(law.sample((), keys[i])) for i, law in enumerate(laws))])

    def after_row(self, row: Steps, x: Array) -> Array:
        if not self.fk.has_after_row:
            return x
        jumped = self.fk.after_row(row, x)
        return jnp.where(
            row.applies_after_row, jnp.clip(jumped, np.array(self.fk.space.low), np.array(self.fk.space.high)), x
        )

    def chain(self, row: Steps, x: Array, key: Array, z: Any = None) -> Array:
        """One step of a Markov chain, with `z` as in `prior`."""
        laws = self.fk.transition(row).laws(x)
        keys, ends = jax.random.split(key, len(laws)), np.cumsum([0, *(law.size for law in laws)])
        return jnp.concatenate([self._within(law, slice(*ends[i : i + 2]), keys[i], z) for i, law in enumerate(laws)])

    def dynamics(self, row: Steps) -> Dynamics:
        """The coefficients during a gap."""
        transition = self.fk.transition(row)
        return Dynamics(transition.b, transition.C_or_diagonal, self.fk.space, self.fk.structure.constant_noise)

    def with_smooth_steps(self, rows: Steps, accuracy: float = 1e-7) -> Steps:
        """The rows, with such steps between them that the simulator meets only coefficients that are smooth in time."""
        fk, (low, high, _) = self.fk, np.array(self.fk.space)
        if fk.discrete_time or not fk.structure.time_dependent or self.scheme.substeps and not self.exact:
            return rows
        # Off the boundaries, where a coefficient such as rate(t) * x would be zero at every time.
        z = np.random.default_rng(0).normal(size=(min(fk.dim + 1, 4), fk.dim))
        depth = 1 / (1 / abs(z) + 1 / (high - low))
        points = np.where(low > -np.inf, low + depth, np.where(high < np.inf, high - depth, z))
        return resolve_time(fk, rows, points, accuracy)

    def require_drawable(self) -> None:
        """Refuse a stationary prior that `prior` cannot draw from."""
        if not self.settles and True in self.fk.law_shapes.stationary:
            raise ModelError(
                "This method knows the stationary law only of linear dynamics without bounds, or of an SDE in one "
                "state on a line. Give a prior, and a [data] start early enough for the model to forget it."
            )

    def _settled(self, row: Steps, z: Array) -> Array:
        if self.gaussian:
            mean, cov = affine.stationary(self.fk, row)
            return mean + psd_sqrt(cov) @ z
        chart = prior_chart(self.fk, row)
        x, log_density = jax.vmap(chart)(np.linspace(-30, 30, 6001)[:, None])
        mass = jax.nn.softmax(log_density)
        return jnp.interp(ndtr(z), jnp.cumsum(mass) - mass / 2, x[:, 0])

    def _linear(self, row: Steps, x: Array, key: Array) -> Array:
        # Under coefficients that vary, a transition may hold only part of a turn of any oscillation.
        count: Any = jnp.ceil(affine.roundings(self.fk, row)) if self.fk.structure.time_dependent else 1

        def piece(k: Any, x: Array) -> Array:
            part = row._replace(t=row.t - row.dt * (count - 1 - k) / count, dt=row.dt / count)
            A, shift, Q = affine.transition(self.fk, part)
            return A @ x + shift + psd_sqrt(Q) @ jax.random.normal(jax.random.fold_in(key, k), x.shape)

        return lax.fori_loop(0, count.astype(int), piece, x) if self.fk.structure.time_dependent else piece(0, x)

    def _diffuse(self, row: Steps, x: Array, key: Array) -> tuple[Array, Array]:
        dynamics = self.dynamics(row)
        noises = jax.eval_shape(dynamics.loading, x, row.t).shape[-1]
        longest = row.dt / (self.scheme.substeps or (FEWEST_TIMED if self.fk.structure.time_dependent else FEWEST))

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, left, before, x, _ = state
            h = longest
            if not self.scheme.substeps:
                h = jnp.minimum(2 * before, longest)
                h = jnp.minimum(h, dynamics.longest_step(x, row.inside(left), h, row.dt / WALL_STEPS))
            pieces = equal_steps(left, h)
            step = left / pieces
            times = row.inside(jnp.stack([left, left - step]))
            first, second = jax.random.split(jax.random.fold_in(key, count))
            y = dynamics.step(x, times, step, jax.random.normal(first, (noises,)), second, self.euler)
            stalled = count >= max(MOST, self.scheme.substeps or 0)
            return count + 1, jnp.where(pieces == 1, 0, left - step), h, jnp.where(stalled, jnp.nan, y), x

        start: tuple[Array, ...] = jnp.zeros((), int), row.dt, longest, x, x
        end = lax.while_loop(lambda state: (state[1] > 0) & jnp.isfinite(state[3]).all(), advance, start)
        return end[3], end[4]

    def _within(self, law: Law, states: slice, key: Array, z: Any = None) -> Array:
        """A draw from the law, cut to these states' range."""
        low, high = np.array(self.fk.space.low[states]), np.array(self.fk.space.high[states])
        if isinstance(law, Point):
            return jnp.clip(jnp.ravel(law.value), low, high)
        least, greatest = law.support
        z = z[states] if z is not None and isinstance(law, SMOOTH) else None
        known = not traced(least, greatest)
        if not self.fk.space.bounded[states].any() or (known and ((least >= low) & (greatest <= high)).all()):
            return jnp.ravel(law.sample((), key) if z is None else law.from_normal(z))  # type: ignore[attr-defined]
        if isinstance(law, Scalar | Censored) or (law.size == 1 and not isinstance(law, Custom)):
            below, above = law.cdf(np.ceil(low) - 1 if law.discrete else np.nextafter(low, -np.inf)), law.cdf(high)
            level = jax.random.uniform(key, low.shape, minval=EPS) if z is None else ndtr(jnp.clip(z, -8, 8))
            x = law.quantile(below + (above - below) * level)
            return jnp.where(above - below > 1e-12 * above, jnp.clip(x, low, high), jnp.nan)

        def outside(x: Array) -> Array:
            return ((x < low) | (x > high)).any()

        def draw(state: tuple[Any, Array]) -> tuple[Array, Array]:
            return state[0] + 1, jnp.ravel(law.sample((), jax.random.fold_in(key, state[0])))

        _, x = lax.while_loop(lambda state: outside(state[1]) & (state[0] < TRIES), draw, draw((0, jnp.zeros(0))))
        return jnp.where(outside(x), jnp.nan, x)
