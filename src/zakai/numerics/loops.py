"""A loop whose length is known only at run time, and that reverse mode can still differentiate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

BLOCK = 8
LONGEST = BLOCK**2


def repeat(step: Callable[[Array, Any], Any], count: Array, state: Any) -> Any:
    """Apply `step(k, state)` for k < count. The result is NaN if count > LONGEST.

    Under `vmap` it costs what the batch's largest count costs, and its gradient stores 2 BLOCK states.
    """
    most = _batch_max(count)

    def when_needed(work: Callable[[Array, Any], Any], starts: Array, state: Any) -> Any:
        guarded = jax.checkpoint(lambda state, k: (lax.cond(k < most, work, lambda _, same: same, k, state), None))
        return lax.scan(guarded, state, starts)[0]

    def one(k: Array, state: Any) -> Any:
        return jax.tree.map(lambda new, old: jnp.where(k < count, new, old), step(k, state), state)

    def block(k: Array, state: Any) -> Any:
        return when_needed(one, k + jnp.arange(BLOCK), state)

    state = when_needed(block, BLOCK * jnp.arange(BLOCK), state)
    return jax.tree.map(lambda a: jnp.where(count <= LONGEST, a, jnp.nan), state)


@custom_vmap
def _batch_max(count: Array) -> Array:
    """The largest count in every enclosing `vmap`. A cond on a batched value would run both of its branches."""
    return count


@_batch_max.def_vmap
def _(size: int, batched: Any, count: Array) -> tuple[Array, bool]:
    return _batch_max(count.max()), False
