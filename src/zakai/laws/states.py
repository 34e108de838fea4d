"""A law as that of a whole state (dim,). One of a single number stands for independent copies of itself."""

import jax.numpy as jnp
from jax import Array

from zakai.errors import ModelError
from zakai.laws import Law
from zakai.laws.named import Named
from zakai.numerics.trees import Numbers


def draw_state(law: Law, key: Array, dim: int) -> Array:
    """One state (dim,). Traced."""
    if not isinstance(law, Named) or law.size not in (1, dim):
        raise ModelError(f"it must give a law of one number or of {dim}, not {law!r:.60}")
    return jnp.ravel(law.sample(dim // law.size, key)).astype(float)


def log_density(law: Law, x: Numbers) -> Numbers:
    """(n,), at states (n, dim)."""
    return law.logpdf(x).reshape(len(x), -1).sum(1)
