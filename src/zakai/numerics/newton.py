"""Newton's method for the mode of a log density, traced (Nocedal and Wright, 2006, section 3.4)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.numerics.matrices import modified_cholesky, parts, substitute

MOST_STEPS = 40


def newton_mode(log_f: Callable[[Array], Array], dim: int) -> tuple[Array, Array]:
    """Newton's method from the best of a few starts: the mode, and the curvature there made positive."""
    lengths = np.append(0, 2.0 ** np.arange(6, -24, -1.5))

    def slopes(u: Array) -> tuple[Array, Array]:
        hessian, gradient = lax.stop_gradient(jax.jacfwd(lambda u: (jax.jacfwd(log_f)(u),) * 2, has_aux=True)(u))
        sound = jnp.isfinite(hessian).all() & jnp.isfinite(gradient).all()
        return jnp.where(sound, gradient, 0), jnp.where(sound, -hessian, np.eye(dim))

    def best(candidates: Array) -> tuple[Array, Array]:
        logs = lax.stop_gradient(jax.vmap(log_f)(candidates))
        return candidates[logs.argmax()], logs.max() - logs[0]

    def climb(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, u, _ = state
        gradient, curvature = slopes(u)
        T, D, _ = modified_cholesky(curvature)
        convex = (D > 0.1).all()
        step = substitute(T, substitute(T, gradient[:, None], True) / jnp.where(convex, D, 1)[:, None])[:, 0]
        step = jnp.where(convex, step, gradient * lax.rsqrt((gradient * gradient).sum() + 1e-200))
        u, gain = best(u + lengths[:, None] * step)
        return count + 1, gain, u, parts(T, jnp.maximum(D, 1)).cov

    starts = np.concatenate([np.zeros((1, dim)), np.random.default_rng(0).normal(0, 1.5, (32, dim))])
    start: tuple[Array, ...] = jnp.zeros((), int), jnp.array(np.inf), best(jnp.asarray(starts))[0], jnp.eye(dim)
    *_, mode, curvature = lax.while_loop(lambda state: (state[0] < MOST_STEPS) & (state[1] > 1e-6), climb, start)
    return mode, curvature
