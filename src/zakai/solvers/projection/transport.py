"""Where one short step of the dynamics takes each node: a few weighted branches that have the right moments.

The noise is added between two halves of the drift's flow (Strang), at Gauss–Hermite points, with Platen's correction
if it depends on the state. Boundaries reflect. The residual measures what the family cannot follow.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.cubature import gauss_hermite
from zakai.numerics.matrices import divide, psd_sqrt, root
from zakai.numerics.runge_kutta import RK4_TIMES, rk4
from zakai.numerics.trees import Numbers
from zakai.numerics.xla import barrier
from zakai.solvers.projection.window import stack
from zakai.transitions.sde import diffusion_increment, platen_correction

STABLE = 1.5
"""Rate × step beyond which a far node's clock is slowed, since Runge–Kutta would throw it about."""

EXPLODED = 1e100
"""A node or a coefficient beyond this is lost: soon its powers would overflow."""

RATE_CAP = 10
"""No node's rate counts for more than so many times the average, since the drift may have no bound at a boundary."""

LEAST_RATE = 0.4
"""Per gap, for one state. Under a slow drift the family errs so little that a long step would err more."""


@dataclass(frozen=True)
class Transport:
    """On the way to one row. Each `left` is a time before it, and nodes x are (states, nodes)."""

    fk: FeynmanKac
    row: Steps
    points: int  # for each noise
    differentiable: bool

    def b(self, x: Array, left: Array) -> Array:
        """The drift at one state."""
        return self.fk.transition(self.row).b(self.fk.space.clamp(x), self.row.inside(left))

    def C(self, x: Array, left: Array) -> Array:
        """The diffusion at one state, with no more noises than states."""
        C = self.fk.transition(self.row).C(self.fk.space.clamp(x), self.row.inside(left))
        return C if C.shape[1] <= len(x) else psd_sqrt(C @ C.T)

    def rates(self, x: Array, weights: Array, left: Array) -> tuple[Array, Array]:
        """The drift's rate at each node, and the rate at which steps must follow the law as a whole."""
        found = where_defined(lambda x: jnp.stack([jax.jacfwd(self.b)(x, left), self._a(x, left)]), x.T)
        J, a = jnp.moveaxis(jnp.where(abs(found) < EXPLODED, found, 0), 0, -1)
        each = abs(J[0, 0]) if len(x) == 1 else root(J[0, 0] ** 2 + J[1, 1] ** 2 + 2 * abs(J[0, 1] * J[1, 0]))
        rate = root(jnp.minimum(each, RATE_CAP * each @ weights) ** 2 @ weights)
        var = (x - (x @ weights)[:, None]) ** 2 @ weights
        noise = jnp.diagonal(a).T
        gap = jnp.where(self.row.dt > 0, self.row.dt, 1)
        mean_noise = noise @ weights
        wide = var + mean_noise * gap  # about the variance at the gap's end
        if len(x) == 2:
            # One state may drive the other with no feedback, as a velocity does a position.
            pushed = jnp.stack([J[0, 1] ** 2 @ weights * wide[1], J[1, 0] ** 2 @ weights * wide[0]])
            rate = jnp.maximum(rate, root(divide(pushed, wide + pushed * gap**2).max()))
        if not self.fk.structure.constant_noise:
            rate += divide((noise - mean_noise[:, None]) ** 2 @ weights, mean_noise * var).max() / 4
        if not self.fk.structure.affine_transition or self.fk.space.bounded.any():
            # A step should not spread a narrow law over features of the dynamics that it has not yet seen.
            rate = jnp.maximum(rate, divide(mean_noise, 4 * var + mean_noise * gap).max())
        if len(x) == 1 and not self.fk.structure.affine_drift:
            rate = jnp.maximum(rate, LEAST_RATE / gap)
        return each, rate

    def step(self, x: Array, rates: Array, left: Array, h: Array) -> tuple[Array, np.ndarray]:
        """The branches (states, branches, nodes) a time h later, and their weights."""
        noises = 0 if self.fk.structure.noiseless else jax.eval_shape(self.C, x[:, 0], left).shape[1]
        z, weights = gauss_hermite(noises, self.points)
        half = h / 2 / jnp.maximum(rates * h / 2 / STABLE, 1)

        def ends(x: Array) -> Array:
            flow = jax.vmap(self._flow, (0, None, None, 0))
            middle = flow(list(x), left, h / 2, half)
            increments: Numbers = np.zeros((len(x), 1, 1))
            if noises:
                increments = jax.vmap(self._noise_increments, (1, None, 0, None), 2)(
                    stack(middle), left - h / 2, 2 * half, z
                )
            perturbed = [
                self._reflect(i, y + increment) for i, (y, increment) in enumerate(zip(middle, increments, strict=True))
            ]
            found = jax.vmap(lambda y: flow(y, left - h / 2, h / 2, half))(perturbed)
            return self.fk.space.clamp(stack(found).T).T

        # Without the barrier, each sum over the branches would compute them again.
        found = barrier(ends(x))
        if self.differentiable:
            # A node that is lost must not be followed at all, or its NaN would reach every derivative.
            finite = (abs(found) < EXPLODED).all((0, 1))
            found = jnp.where(
                finite, ends(jnp.where(finite, x, lax.stop_gradient(x[:, finite.argmax(), None]))), jnp.nan
            )
        return found, weights[:, None]

    def fokker_planck(self, slope: Array, bend: Array, x: Array, left: Array) -> Array:
        """L*q / q at the nodes, for the Fokker–Planck operator L*, from the first two derivatives of log q."""

        def divergence(y: Array) -> Array:
            return jnp.trace(jax.jacfwd(self._a)(y, left), axis1=1, axis2=2)

        def coefficients(x: Array) -> tuple[Array, Array, Array]:
            source = jnp.trace(jax.jacfwd(lambda y: divergence(y) / 2 - self.b(y, left))(x))
            return source, divergence(x) - self.b(x, left), self._a(x, left) / 2

        source, push, spread = jax.vmap(coefficients, 1, -1)(x)
        found = source + (push * slope).sum(0) + (spread * (bend + slope * slope[:, None])).sum((0, 1))
        return jnp.nan_to_num(found, posinf=0, neginf=0)

    def _a(self, x: Array, left: Array) -> Array:
        C = self.C(x, left)
        return (C[:, None] * C).sum(2)

    def _flow(self, x: list[Array], left: Array, span: Array, h: Array) -> list[Array]:
        """One Runge–Kutta step of length h, while the clock moves by `span`. Components stay apart, to vectorise."""
        return rk4(lambda y, left: list(self.b(jnp.stack(y), left)), x, left - RK4_TIMES * span, h)[0]

    def _noise_increments(self, x: Array, left: Array, h: Array, z: np.ndarray) -> Array:
        """(states, branches) under dx = C dW, by Platen's scheme of weak order two, without Lévy's areas."""
        C, root_h = self.C(x, left), jnp.sqrt(h)
        supports = []
        if not self.fk.structure.constant_noise:
            supports = [(self.C(x + offset, left), self.C(x - offset, left)) for offset in root_h * C.T]

        def increment(z: Array) -> Array:
            total = diffusion_increment(C, root_h * z)
            for r, (plus, minus) in enumerate(supports):
                integrals = root_h * (z[r] * z - np.eye(len(z))[r])
                total += platen_correction(plus, C, minus, root_h * z, integrals)
            return total

        return jax.vmap(increment, out_axes=1)(jnp.asarray(z))

    def _reflect(self, i: int, y: Array) -> Array:
        space = self.fk.space
        return 2 * jnp.clip(y, space.low[i], space.high[i]) - y if space.bounded[i] else y
