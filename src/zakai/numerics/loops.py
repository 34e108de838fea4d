"""Loops whose length is known only at run time, and that reverse mode can still differentiate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

BLOCK = 8
LONGEST = BLOCK**2


def nested(going: Callable[[Any], Array], advance: Callable[[Any], Any], state: Any, most: int) -> Any:
    """A while loop with room for at least `most` passes, as scans within scans whose parts can idle.

    Its gradient stores BLOCK states for each level of nesting.
    """
    if most <= 1:
        return advance(state)
    length = most if most <= 4 * BLOCK else BLOCK

    def part(state: Any, _: None) -> tuple[Any, None]:
        inner = partial(nested, going, advance, most=-(-most // length))
        return lax.cond(going(state), inner, lambda same: same, state), None

    return lax.scan(jax.checkpoint(part), state, length=length)[0]


def repeat(step: Callable[[Array, Any], Any], count: Array, state: Any) -> Any:
    """Apply `step(k, state)` for k < count. The result is NaN if count > LONGEST.

    Under `vmap` it costs what the batch's largest count costs.
    """
    most = batch_max(count)

    def advance(counted: tuple[Array, Any]) -> tuple[Array, Any]:
        k, state = counted
        return k + 1, jax.tree.map(partial(jnp.where, k < count), step(k, state), state)

    _, state = nested(lambda counted: counted[0] < most, advance, (jnp.zeros((), int), state), LONGEST)
    return jax.tree.map(lambda a: jnp.where(count <= LONGEST, a, jnp.nan), state)


@custom_vmap
def batch_max(count: Array) -> Array:
    """The largest count in every enclosing `vmap`. A cond on a batched value would run both of its branches."""
    return count


@batch_max.def_vmap
def _(_size: int, _batched: Any, count: Array) -> tuple[Array, bool]:
    return batch_max(count.max()), False
