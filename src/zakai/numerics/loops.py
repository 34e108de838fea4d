"""Loops and branches that are decided at run time, and yet stay cheap under `vmap` and in reverse mode."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from zakai.numerics.xla import WRITTEN_OUT

State = TypeVar("State")

BLOCK = 8
"""The passes in one level of nested scans."""

LONGEST = BLOCK**2
"""The most passes of `repeat`."""


def nested(going: Callable[[State], Array], advance: Callable[[State], State], state: State, most: int) -> State:
    """Apply `advance` while the state is `going`, with room for at least `most` passes.

    It is scans within scans whose parts can idle, so its gradient stores BLOCK states for each level of nesting.
    """
    if most <= 1:
        return advance(state)
    length = most if most <= 4 * BLOCK else BLOCK

    def part(state: State, _: None) -> tuple[State, None]:
        inner = partial(nested, going, advance, most=-(-most // length))
        return lax.cond(going(state), inner, lambda same: same, state), None

    return lax.scan(jax.checkpoint(part), state, length=length)[0]


def repeat(step: Callable[[Array, State], State], count: Array, state: State) -> State:
    """Apply `step(k, state)` for k < count. The result is NaN if count > LONGEST.

    Under `vmap` it costs what the batch's largest count costs.
    """
    most = batch_max(count)

    def advance(counted: tuple[Array, State]) -> tuple[Array, State]:
        k, state = counted
        return k + 1, jax.tree.map(partial(jnp.where, k < count), step(k, state), state)

    _, state = nested(lambda counted: counted[0] < most, advance, (jnp.zeros((), int), state), LONGEST)
    return jax.tree.map(lambda a: jnp.where(count <= LONGEST, a, jnp.nan), state)


def where_rarely(mask: Array, special: Callable[[], Array], usual: Array) -> Array:
    """`jnp.where` for vectors, but the special values are computed only if some member of a `vmap` needs one."""
    needed = batch_max(small_sum(mask.astype(jnp.int32))) > 0
    return lax.cond(needed, lambda: jnp.where(mask, special(), usual), lambda: usual)


def small_sum(terms: Array) -> Array:
    """The sum along the first axis. A short one is written out: under `vmap` it would cost more than all the rest."""
    return reduce(jnp.add, terms) if len(terms) <= WRITTEN_OUT else terms.sum(0)


@custom_vmap
def batch_max(count: Array) -> Array:
    """The largest count in every enclosing `vmap`. A cond on a batched value would run both of its branches."""
    return count


@batch_max.def_vmap
def _(_size: int, _batched: list[bool], count: Array) -> tuple[Array, bool]:
    return batch_max(count.max()), False
