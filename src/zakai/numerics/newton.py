"""Newton's method for the mode of a log density, traced (Nocedal and Wright, 2006, section 3.4)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.matrices import modified_cholesky, parts, substitute

MOST_STEPS = 40

LEAST_GAIN = 1e-6
"""Nats. The search ends after a step that gains less."""

STEP_LENGTHS = np.append(0, 2.0 ** np.arange(6, -24, -1.5))
"""Multiples of the step, all tried at once: far enough for an outlier, and short enough for a sharp ridge."""

LEAST_PIVOT = 0.1
"""Where the curvature has a smaller one, Newton's step is not to be trusted, and the gradient's is taken."""


class _Iterate(NamedTuple):
    steps: Array
    gain: Array
    u: Array
    curvature: Array


def newton_mode(log_f: Callable[[Array], Array], dim: int) -> tuple[Array, Array]:
    """The mode (dim,) of a likelihood times the standard normal density, from the best of a few starts.

    Also returns the curvature there, (dim, dim), with no pivot below the normal law's 1. Neither has a derivative.
    """

    def derivatives(u: Array) -> tuple[Array, Array]:
        def gradient_twice(u: Array) -> tuple[Array, Array]:
            gradient = jax.jacfwd(log_f)(u)
            return gradient, gradient

        hessian, gradient = lax.stop_gradient(jax.jacfwd(gradient_twice, has_aux=True)(u))
        finite = jnp.isfinite(hessian).all() & jnp.isfinite(gradient).all()
        return jnp.where(finite, gradient, 0), jnp.where(finite, -hessian, np.eye(dim))

    def best(candidates: Array) -> tuple[Array, Array]:
        """The highest candidate, and what it gains on the first."""
        logs = lax.stop_gradient(jax.vmap(log_f)(candidates))
        return candidates[logs.argmax()], logs.max() - logs[0]

    def climb(now: _Iterate) -> _Iterate:
        gradient, curvature = derivatives(now.u)
        T, D, _ = modified_cholesky(curvature)
        concave = (D > LEAST_PIVOT).all()
        forward = substitute(T, gradient[:, None], transposed=True)
        step = substitute(T, forward / jnp.where(concave, D, 1)[:, None])[:, 0]
        step = jnp.where(concave, step, gradient * lax.rsqrt((gradient * gradient).sum() + 1e-200))
        u, gain = best(now.u + STEP_LENGTHS[:, None] * step)
        return _Iterate(now.steps + 1, gain, u, parts(T, jnp.maximum(D, 1)).cov)

    starts = np.concatenate([np.zeros((1, dim)), np.random.default_rng(0).normal(0, 1.5, (32, dim))])
    start = _Iterate(jnp.zeros((), int), jnp.array(np.inf), best(jnp.asarray(starts))[0], jnp.eye(dim))
    end = lax.while_loop(lambda now: (now.steps < MOST_STEPS) & (now.gain > LEAST_GAIN), climb, start)
    return end.u, end.curvature
