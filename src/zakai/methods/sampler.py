"""Draw one path of a model, a step of the sweep at a time. Everything is traced, and meant for `vmap` over paths.

A step is exact for a Markov chain and for linear dynamics without walls. Otherwise the gap is crossed by the scheme of
`schemes`, in steps whose lengths are chosen from the state at their start, which adds no bias.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from zakai import laws as named
from zakai.laws import Censored, Custom, Law, Point, Stationary
from zakai.laws.named import Scalar
from zakai.methods import affine
from zakai.methods.grid.chart import prior_chart
from zakai.methods.grid.common import Region
from zakai.methods.schemes import Dynamics
from zakai.model.equations import compact
from zakai.model.structure import Structure
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.matrices import EPS, colouring
from zakai.numerics.precision import traced

FEWEST, FEWEST_TIMED, MOST = 4, 32, 2_000_000
"""Steps in a gap."""

WALL_STEPS = 64
"""Steps in a gap for a state close to a wall."""

TRIES = 100_000

SMOOTH = named.Normal, named.MultiNormal, named.LogNormal, named.Uniform, named.Cauchy, named.Laplace, named.Exponential
"""Laws whose draws are cheap, differentiable functions of standard normal ones."""


@dataclass(frozen=True)
class Sampler:
    """Hashable, so that it can be a static argument. Trouble is NaN."""

    system: System
    structure: Structure
    region: Region
    scheme: str = "weak2"
    substeps: int | None = None  # equal steps in each gap, in place of step control

    @property
    def gaussian(self) -> bool:
        """Whether every transition, and so any stationary law, is Gaussian."""
        return self.structure.affine_transition and not self.region.bounded.any()

    @property
    def euler(self) -> bool:
        return self.scheme == "euler"

    @property
    def exact(self) -> bool:
        return self.system.next is not None or (self.gaussian and not self.euler)

    @property
    def stepless(self) -> bool:
        """Whether a cloud crosses any gap in one exact step."""
        return self.system.next is not None or (self.exact and not self.structure.timed)

    @property
    def settles(self) -> bool:
        """Whether `prior` can draw from a stationary law by itself."""
        on_line = self.system.dim == 1 and self.system.next is None
        return (self.gaussian or on_line) and not self.region.circles.any()

    def prior(self, params: Values, row: Rows, key: Array, settled: Array | None = None, z: Any = None) -> Array:
        """A draw at `row.t - row.gap`. `settled` is one from the stationary law, needed unless it `settles`.

        Given standard normals `z`, one for each state, the laws that are `SMOOTH` use those in place of the key.
        """
        t, values, x = row.t - row.gap, self.system.values(params, row.held), jnp.zeros(self.system.dim)
        blocks, start = self.system.prior(x, t, values), 0
        keys = jax.random.split(key, len(blocks) + 1)
        if settled is None and any(isinstance(law, Stationary) for law in blocks):
            settled = self._settled(params, row, jax.random.normal(keys[-1], x.shape) if z is None else z)
        for index, block in enumerate(blocks):
            law, states = self.system.prior(x, t, values)[index], slice(start, start := start + block.size)
            stationary = settled is not None and isinstance(law, Stationary)
            part = jnp.asarray(settled)[states] if stationary else self._within(law, states, keys[index], z)
            x = x.at[states].set(part)
        return self.region.wrap(x)

    def move(self, params: Values, row: Rows, x: Array, key: Array) -> tuple[Array, Array]:
        """The state after the gap, and the last finite one on the way.

        Coefficients that depend on t must be smooth on the gap (see `resolve_time`).
        """
        if self.system.next is not None:
            y, last = lax.cond(affine.chain_moves(row), lambda: self.chain(params, row, x, key), lambda: x), x
        elif self.exact:
            y, last = self._linear(params, row, x, key), x
        else:
            y, last = self._diffuse(params, row, x, key)
        return self.region.wrap(y), last

    def observe(self, params: Values, row: Rows, x: Array, key: Array) -> Array:
        """A draw of every column."""
        values, keys = self.system.values(params, row.inputs), jax.random.split(key, len(self.system.observations))
        laws = [law(x, row.t, values) for _, law in self.system.observations]
        return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(law.sample((), keys[i])) for i, law in enumerate(laws))])

    def after_row(self, params: Values, row: Rows, x: Array) -> Array:
        if self.system.after_row is None:
            return x
        jumped = self.system.after_row(x, row.t, self.system.values(params, row.inputs))
        return jnp.where(row.jumps, jnp.clip(jumped, np.array(self.region.low), np.array(self.region.high)), x)

    def chain(self, params: Values, row: Rows, x: Array, key: Array, z: Any = None) -> Array:
        """One step of a Markov chain, with `z` as in `prior`."""
        assert self.system.next is not None
        laws = self.system.next(x, row.t - row.gap, self.system.values(params, row.held))
        keys, ends = jax.random.split(key, len(laws)), np.cumsum([0, *(law.size for law in laws)])
        return jnp.concatenate([self._within(law, slice(*ends[i : i + 2]), keys[i], z) for i, law in enumerate(laws)])

    def dynamics(self, params: Values, row: Rows) -> Dynamics:
        """The coefficients during a gap."""
        system, values = self.system, self.system.values(params, row.held)

        def field(f: Callable[..., Array]) -> Callable[[Array, Array], Array]:
            return lambda x, t: f(x, t, values)

        return Dynamics(
            field(system.drift), field(compact(system.diffusion)), self.region, self.structure.constant_noise
        )

    def _settled(self, params: Values, row: Rows, z: Array) -> Array:
        if self.gaussian:
            mean, cov = affine.stationary(self.system, self.structure, params, row)
            return mean + colouring(cov) @ z
        chart = prior_chart(self.system, self.structure, self.region, params, row)
        x, log_density = jax.vmap(chart)(np.linspace(-30, 30, 6001)[:, None])
        mass = jax.nn.softmax(log_density)
        return jnp.interp(ndtr(z), jnp.cumsum(mass) - mass / 2, x[:, 0])

    def _linear(self, params: Values, row: Rows, x: Array, key: Array) -> Array:
        # Under coefficients that vary, a transition may hold only part of a turn of any oscillation.
        count: Any = jnp.ceil(affine.roundings(self.system, self.structure, params, row)) if self.structure.timed else 1

        def piece(k: Any, x: Array) -> Array:
            part = row._replace(t=row.t - row.gap * (count - 1 - k) / count, gap=row.gap / count)
            A, shift, Q = affine.transition(self.system, self.structure, params, part)
            return A @ x + shift + colouring(Q) @ jax.random.normal(jax.random.fold_in(key, k), x.shape)

        return lax.fori_loop(0, count.astype(int), piece, x) if self.structure.timed else piece(0, x)

    def _diffuse(self, params: Values, row: Rows, x: Array, key: Array) -> tuple[Array, Array]:
        dynamics = self.dynamics(params, row)
        noises = jax.eval_shape(dynamics.loading, x, row.t).shape[-1]
        longest = row.gap / (self.substeps or (FEWEST_TIMED if self.structure.timed else FEWEST))

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            count, left, before, x, _ = state
            h = longest
            if not self.substeps:
                h = jnp.minimum(2 * before, longest)
                h = jnp.minimum(h, dynamics.longest_step(x, row.inside(left), h, row.gap / WALL_STEPS))
            pieces = jnp.maximum(jnp.ceil(left / h - 1e-6), 1)
            step = left / pieces
            times = row.inside(jnp.stack([left, left - step]))
            first, second = jax.random.split(jax.random.fold_in(key, count))
            y = dynamics.step(x, times, step, jax.random.normal(first, (noises,)), second, self.euler)
            stalled = count >= max(MOST, self.substeps or 0)
            return count + 1, jnp.where(pieces == 1, 0, left - step), h, jnp.where(stalled, jnp.nan, y), x

        start: tuple[Array, ...] = jnp.zeros((), int), row.gap, longest, x, x
        end = lax.while_loop(lambda state: (state[1] > 0) & jnp.isfinite(state[3]).all(), advance, start)
        return end[3], end[4]

    def _within(self, law: Law, states: slice, key: Array, z: Any = None) -> Array:
        """A draw from the law, cut to these states' range."""
        low, high = np.array(self.region.low[states]), np.array(self.region.high[states])
        if isinstance(law, Point):
            return jnp.clip(jnp.ravel(law.value), low, high)
        least, greatest = law.support
        z = z[states] if z is not None and isinstance(law, SMOOTH) else None
        known = not traced(least, greatest)
        if not self.region.bounded[states].any() or (known and ((least >= low) & (greatest <= high)).all()):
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
