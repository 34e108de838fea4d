"""Gaussian smoothing between scattered points and a lattice of unit spacing, for any variance down to zero.

Where the lattice resolves the Gaussian, the kernel is that Gaussian: it is positive, so tails keep their relative
accuracy. Where it does not, the kernel is a wider Gaussian times the Hermite series that takes the extra variance out
again (the distributed approximating functional of Hoffman, Kouri and others). That keeps the first 2·order + 1 moments.
"""

from enum import Enum
from functools import cache, partial
from math import factorial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import hermite_e

from zakai.numerics.autodiff import until
from zakai.numerics.precision import on_cpu
from zakai.numerics.trees import Numbers
from zakai.numerics.xla import barrier

_product = partial(jnp.matmul, precision="highest")
"""Left to itself, a GPU keeps three digits of a float32."""


def _batch() -> int:
    """Numbers to work on at once: what stays in a CPU's cache, or what fills a GPU."""
    return 2**18 if on_cpu() else 2**25


class SignedLog(NamedTuple):
    """The numbers factor · exp(log), of either sign and any size."""

    factor: Array
    log: Array

    def tidy(self) -> "SignedLog":
        """With factors of size one, so that `log` tells the size."""
        size = lax.stop_gradient(abs(self.factor))
        alive = (size > 0) & (self.log > -jnp.inf)
        size = jnp.where(alive, size, 1)
        return SignedLog(jnp.where(alive, self.factor / size, 0), jnp.where(alive, self.log + jnp.log(size), -jnp.inf))

    def plain(self) -> tuple[Array, Array]:
        """As values · exp(top), along the last axis."""
        top = lax.stop_gradient(jnp.maximum(self.log.max(-1), -1e300))
        return self.factor * jnp.exp(self.log - top[..., None]), top

    def sum(self) -> "SignedLog":
        values, top = self.plain()
        return SignedLog(values.sum(-1), top)

    def where(self, keep: Array) -> "SignedLog":
        return SignedLog(jnp.where(keep, self.factor, 0), jnp.where(keep, self.log, -jnp.inf))


@cache
def _hermite(order: int) -> np.ndarray:
    """Row m: the coefficients of He₂ₘ(v) / m! in powers of v²."""
    rows = [hermite_e.herme2poly(np.eye(2 * m + 1)[-1])[::2] / factorial(m) for m in range(order + 1)]
    return np.array([np.pad(row, (0, order + 1 - len(row))) for row in rows])


class SmoothingKernel(NamedTuple):
    """exp(-v²/2) · polynomial(v²), with v = distance / width.

    Far out in a law's tail, masses fall too steeply from node to node for any such kernel. Given a Gaussian that
    resembles the smoothed law, the kernel therefore acts on the ratio to that: the same smoothing, written so that it
    is exact for the Gaussian at any depth.
    """

    variance: Numbers
    hermite: Numbers
    coarseness: Numbers
    centre: Numbers  # of that Gaussian
    precision: Numbers  # 0 for none

    @classmethod
    def of(
        cls, variance: Numbers, order: int, coarseness: Numbers = 1.0, centre: Numbers = 0.0, precision: Numbers = 0.0
    ) -> "SmoothingKernel":
        """For lattices on either side whose squared spacing is at most `coarseness`."""
        return cls(variance, _hermite(order), coarseness, centre, precision)

    def scaled(self, source: Numbers, target: Numbers) -> SignedLog:
        """The density at each target of a unit mass at each source. The two broadcast together."""
        variance, hermite, coarseness, centre, precision = self
        order = len(hermite) - 1
        # Both widths put the lattice's alias of a constant near exp(-2 order).
        resolved = variance >= coarseness * order / 8
        precision = jnp.where(resolved, 0, jnp.minimum(precision, 0.16 / coarseness))
        shrink = 1 - variance * precision  # the part of the Gaussian's variance that is there before the smoothing
        wide = jnp.where(resolved, variance, coarseness * 2.42 * order / np.pi**2)
        ratio = jnp.where(resolved, 0, (shrink * variance / wide - 1) / 2)
        powers = jnp.cumprod(jnp.where(np.arange(order + 1) > 0, ratio, 1))
        polynomial = powers @ hermite * jnp.sqrt(shrink / (2 * np.pi * wide))

        source, target = source - centre, target - centre
        per_width = 1 / jnp.sqrt(wide)
        square = (source * per_width - target * (shrink * per_width)) ** 2
        tilt = precision / (2 * shrink) * source**2 - precision / 2 * target**2
        # Beyond the clip the Gaussian has long won; it only keeps the polynomial finite.
        power, terms = jnp.minimum(square, 400), list(polynomial)
        while len(terms) > 1:  # Estrin's scheme, whose short chains let the processor overlap them
            pairs = [low + power * high for low, high in zip(terms[::2], terms[1::2], strict=False)]
            power, terms = power * power, pairs + terms[2 * len(pairs) :]
        return SignedLog(terms[0], tilt - square / 2)

    def __call__(self, source: Numbers, target: Numbers = 0.0, dtype: Any = float) -> Array:
        factor, log = self.scaled(source, target)
        return factor.astype(dtype) * jnp.exp(log.astype(dtype))


def _pairs(kernel: SmoothingKernel, points: Array, layout: tuple[int, int], dtype: Any) -> Array:
    """The kernel between points (blocks, 1, n) and a line of nodes. `layout` is (size, way): see `_factors`."""
    size, way = layout
    source, target = (points, jnp.arange(size)[:, None])[::way]
    return kernel(source, target, dtype)


_factor = jax.custom_jvp(_pairs, nondiff_argnums=(2, 3))


@_factor.defjvp
def _(
    layout: Any, dtype: Any, primals: tuple[SmoothingKernel, Array], tangents: tuple[SmoothingKernel, Array]
) -> tuple[Array, Array]:
    """Reverse mode then sums over all pairs twice, and not once for each term of the polynomial."""
    kernel, points = primals
    total = jnp.zeros((), dtype)

    def slope(k: int, at: tuple[Array, Array]) -> Array:
        def values(moved: Array) -> Array:
            variance, points = (at[0], moved) if k else (moved, at[1])
            return _pairs(kernel._replace(variance=variance), points, layout, dtype)

        return jax.jvp(values, (at[k],), (jnp.ones_like(at[k]),))[1]

    for k, change in enumerate((tangents[0].variance + 0 * tangents[1], tangents[1])):
        # The barriers keep each slope in one loop of its own, which is faster than sharing whole arrays.
        at = barrier((kernel.variance, points, k))[:2]
        total += barrier(slope(k, at)) * change.astype(dtype)
    return _factor(kernel, points, layout, dtype), total


def indices(size: int, dim: int) -> Array:
    """The lattice's nodes, (size ** dim, dim)."""
    return jnp.indices((size,) * dim, float).reshape(dim, -1).T


class Range(Enum):
    """How small a mass a lattice must keep, in nats. Each is several times slower than the one before."""

    SINGLE = 70  # and only seven digits
    DOUBLE = 600
    UNLIMITED = np.inf


_recomputed = partial(jax.checkpoint, static_argnums=(3, 4), prevent_cse=False)
"""Reverse mode makes the kernels' factors again, for they take far more memory than the lattice."""


@_recomputed
def spread(points: Array, masses: SignedLog, kernels: list[SmoothingKernel], size: int, span: Range) -> SignedLog:
    """Carry masses at points (n, dim) to the lattice."""
    if span is Range.UNLIMITED:
        return _all_pairs(points, masses, indices(size, len(kernels)), kernels)
    values, top = masses.plain()
    found = outer_sum(values, _factors(points, kernels, size, span))
    return SignedLog(found, jnp.full(found.shape, top))


@_recomputed
def gather(masses: SignedLog, points: Array, kernels: list[SmoothingKernel], size: int, span: Range) -> SignedLog:
    """The density at points (n, dim) of the smoothed masses on the lattice: the transpose of `spread`."""
    if span is Range.UNLIMITED:
        return _all_pairs(indices(size, len(kernels)), masses, points, kernels)
    values, top = masses.plain()

    def read(factors: list[Array]) -> Array:
        *others, last = factors
        found = _product(values.astype(last.dtype).reshape(-1, size), last)
        for factor in reversed(others):
            found = (found.reshape(-1, *factor.shape) * factor).sum(1)
        return found.astype(float)

    found = lax.map(jax.checkpoint(read), _factors(points, kernels, size, span, -1)).ravel()
    return SignedLog(found, jnp.full(found.shape, top))


def outer_sum(values: Array, factors: list[Array]) -> Array:
    """Σₚ values[p] f₀[i, p] f₁[j, p] ⋯, flattened. Each factor is (blocks, size, points of a block)."""
    first = values.reshape(len(factors[0]), 1, -1).astype(factors[0].dtype) * factors[0]
    if len(factors) == 1:
        return first.sum((0, 2))

    def add(total: Array, block: list[Array]) -> tuple[Array, None]:
        rows = block[0] if len(block) == 2 else (block[0][:, None] * block[1]).reshape(-1, first.shape[2])
        return total + _product(rows, block[-1].T).ravel(), None

    return lax.scan(jax.checkpoint(add), jnp.zeros(first.shape[1] ** len(factors)), [first, *factors[1:]])[0]


def blocks(points: Array, size: int, dim: int) -> Array:
    """Split the first axis into blocks whose work in `outer_sum` stays in the cache."""
    length = next(
        n for n in range(min(_batch() // size ** max(dim - 1, 1), len(points)), 0, -1) if len(points) % n == 0
    )
    return points.reshape(-1, length, *points.shape[1:])


def _factors(points: Array, kernels: list[SmoothingKernel], size: int, span: Range, way: int = 1) -> list[Array]:
    """Each axis's kernel from the points to the lattice or, with `way` = -1, back."""
    dtype = jnp.float32 if span is Range.SINGLE else float
    points = blocks(points, size, len(kernels))
    return [_factor(kernel, points[:, None, :, a], (size, way), dtype) for a, kernel in enumerate(kernels)]


def _all_pairs(sources: Array, masses: SignedLog, targets: Array, kernels: list[SmoothingKernel]) -> SignedLog:
    def at(target: Array) -> SignedLog:
        factor, log = masses
        for a, kernel in enumerate(kernels):
            part = kernel.scaled(sources[:, a], target[a])
            factor, log = factor * part.factor, log + part.log
        return SignedLog(factor, log).sum()

    batch = int(np.gcd(len(targets), 2 ** max(0, (_batch() // len(sources)).bit_length() - 1)))
    return lax.map(jax.checkpoint(at), targets, batch_size=batch)


def diffuse(masses: Array, covariance: Array, size: int, order: int) -> Array:
    """Solve ∂m = ½ ∂ᵢ∂ⱼ(aᵢⱼ m) for a unit of time, with a = covariance (nodes, dim, dim), by a Chebyshev series.

    The series has at most 4·size terms. That caps a, at far more than any that leaves its mass on the lattice.
    """
    dim = covariance.shape[1]
    shape = (size,) * dim
    terms = 4 * size
    nats = 2 * order + 8  # of accuracy in the series
    kernel = SmoothingKernel.of(jnp.zeros(()), order)
    offsets = jnp.arange(1.0 - size, size)
    pairs = jnp.arange(size)[:, None] - jnp.arange(size) + size - 1
    slope = jax.grad(kernel.__call__)
    first, second = jax.vmap(slope)(offsets), jax.vmap(jax.grad(slope))(offsets)
    first, second = first[pairs], second[pairs] - second.sum() * jnp.eye(size)

    rates = lax.stop_gradient(np.pi**2 / 2 * abs(covariance).sum((1, 2)))
    stiffness = jnp.clip(rates.max(), 1e-3, terms**2 / nats / 1.5)
    a = (covariance / jnp.maximum(rates, stiffness)[:, None, None]).T.reshape(dim, dim, *shape)

    def along(axis: int, matrix: Array, values: Numbers) -> Array:
        return jnp.moveaxis(jnp.tensordot(matrix, values, (1, axis)), 0, axis)

    def shifted(m: Array) -> Array:
        """The operator, with its spectrum moved to [-1, 1]."""
        total = m + sum(along(i, second, a[i, i] * m) for i in range(dim))
        for i in range(1, dim):
            total += 2 * along(i, first, sum(along(j, first, a[i, j] * m) for j in range(i)))
        return total

    angles = jnp.arange(4 * terms) * (np.pi / (2 * terms))
    series = jnp.fft.rfft(jnp.exp(stiffness * (jnp.cos(angles) - 1) / 2)).real / (2 * terms)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, before, here, total = state
        after = jnp.where(k > 0, 2, 1) * shifted(here) - before
        return k + 1, here, after, total + series[k + 1] * after

    m = masses.reshape(shape)
    needed = jnp.minimum(jnp.sqrt(stiffness * nats) + order, terms)
    return until(lambda state: state[0] >= needed, step, (jnp.array(0), 0 * m, m, series[0] / 2 * m), terms)[3].ravel()
