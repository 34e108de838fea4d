"""Where one short step of the dynamics takes each node: a few weighted branches that have the right moments.

The noise is added between two halves of the drift's flow (Strang), at Gauss–Hermite points, with Platen's correction
if it depends on the state. Walls reflect. The residual measures what the family cannot follow.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import hermegauss

from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.matrices import divide, root
from zakai.numerics.runge_kutta import RK4_TIMES, rk4
from zakai.solvers.projection.window import stack
from zakai.transitions.simulate import PathSimulator

STABLE = 1.5
"""Rate × step beyond which a far node's clock is slowed, since Runge–Kutta would throw it about."""


@cache
def branches(dim: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss–Hermite nodes (n, dim) and weights."""
    z, w = hermegauss(points)
    index = np.array(list(product(range(points), repeat=dim)), int).reshape(points**dim, dim)
    return z[index], (w / w.sum())[index].prod(1)


@dataclass(frozen=True)
class Transport:
    """On the way to one row. Times are counted back from it."""

    simulator: PathSimulator
    row: Steps
    points: int  # for each noise
    differentiable: bool

    def b(self, x: Array, left: Array) -> Array:
        return self.simulator.dynamics(self.row).b(x, self.row.inside(left))

    def C(self, x: Array, left: Array) -> Array:
        """With no more noises than states."""
        C = self.simulator.dynamics(self.row).C(x, self.row.inside(left))
        if C.shape[1] <= len(x):
            return C
        a = C @ C.T
        first = divide(a[0], root(a[0, 0]))
        return (
            first[:, None]
            if len(x) == 1
            else jnp.array([[first[0], 0], [first[1], root(abs(a[1, 1] - first[1] ** 2))]])
        )

    def rates(self, x: Array, weights: Array, left: Array) -> tuple[Array, Array]:
        """The drift's rate at each node, and the rate at which steps must follow the law as a whole."""
        found = where_defined(lambda x: jnp.stack([jax.jacfwd(self.b)(x, left), self._a(x, left)]), x.T)
        J, a = jnp.moveaxis(jnp.where(abs(found) < 1e100, found, 0), 0, -1)
        each = abs(J[0, 0]) if len(x) == 1 else root(J[0, 0] ** 2 + J[1, 1] ** 2 + 2 * abs(J[0, 1] * J[1, 0]))
        # The drift may have no bound at a wall.
        rate = root(jnp.minimum(each, 10 * each @ weights) ** 2 @ weights)
        var, noise = (x - (x @ weights)[:, None]) ** 2 @ weights, jnp.diagonal(a).T
        gap, mean = jnp.where(self.row.dt > 0, self.row.dt, 1), noise @ weights
        wide = var + mean * gap
        if len(x) == 2:
            # One state may drive the other with no feedback, as a velocity does a position.
            pushed = jnp.stack([J[0, 1] ** 2 @ weights * wide[1], J[1, 0] ** 2 @ weights * wide[0]])
            rate = jnp.maximum(rate, root(divide(pushed, wide + pushed * gap**2).max()))
        if not self.simulator.fk.structure.constant_noise:
            rate += divide((noise - mean[:, None]) ** 2 @ weights, mean * var).max() / 4
        if not (self.simulator.fk.structure.affine_transition and not self.simulator.fk.space.bounded.any()):
            # A step should not spread a narrow law over features of the dynamics that it has not yet seen.
            rate = jnp.maximum(rate, divide(mean, 4 * var + mean * gap).max())
        if len(x) == 1 and not self.simulator.fk.structure.affine_drift:
            # Under a slow drift the family errs so little that a long step would err more.
            rate = jnp.maximum(rate, 0.4 / gap)
        return each, rate

    def step(self, x: Array, rates: Array, left: Array, h: Array) -> tuple[Array, np.ndarray]:
        """The branches (states, branches, nodes) a time h later, and their weights."""
        noises = 0 if self.simulator.fk.structure.noiseless else jax.eval_shape(self.C, x[:, 0], left).shape[1]
        (z, weights), space = branches(noises, self.points), self.simulator.fk.space
        half = h / 2 / jnp.maximum(rates * h / 2 / STABLE, 1)

        def ends(x: Array) -> Array:
            flow = jax.vmap(self._flow, (0, None, None, 0))
            middle = flow(list(x), left, h / 2, half)
            kicks = np.zeros((len(x), 1, 1))
            if noises:
                kicks = jax.vmap(self._kicks, (1, None, 0, None), 2)(stack(middle), left - h / 2, 2 * half, z)
            shaken = [self._reflect(i, y + kick) for i, (y, kick) in enumerate(zip(middle, kicks, strict=True))]
            found = jax.vmap(lambda y: flow(y, left - h / 2, h / 2, half))(shaken)
            return space.clamp(stack(found).T).T

        found = lax.optimization_barrier(ends(x))
        if self.differentiable:
            # A node that is lost must not be followed at all, or its NaN would reach every derivative.
            sound = (abs(found) < 1e100).all((0, 1))
            found = jnp.where(sound, ends(jnp.where(sound, x, lax.stop_gradient(x[:, sound.argmax(), None]))), jnp.nan)
        return found, weights[:, None]

    def growth(self, slope: Array, bend: Array, x: Array, left: Array) -> Array:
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

    def _kicks(self, x: Array, left: Array, h: Array, z: np.ndarray) -> Array:
        """(states, branches) under dx = C dW."""
        C = jnp.sqrt(h) * self.C(x, left)
        if self.simulator.fk.structure.constant_noise:
            return sum((C[:, j, None] * z[:, j] for j in range(1, z.shape[1])), C[:, 0, None] * z[:, 0])
        plus, minus = (jnp.sqrt(h) * jax.vmap(self.C, (0, None))(x + side * C.T, left) for side in (1, -1))
        pairs = z[:, :, None] * z[:, None] - np.eye(z.shape[1])
        level = C + (plus + minus - 2 * C).sum(0) / 4
        return (level[:, None] * z).sum(2) + ((plus - minus).transpose(1, 0, 2)[:, None] * pairs).sum((2, 3)) / 4

    def _reflect(self, i: int, y: Array) -> Array:
        space = self.simulator.fk.space
        return 2 * jnp.clip(y, space.low[i], space.high[i]) - y if space.bounded[i] else y
