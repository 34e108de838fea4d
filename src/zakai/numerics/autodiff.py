"""Constructs that run plainly, and take a more careful route only when they are differentiated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from zakai.numerics.loops import nested

KEEP_CHOICES = jax.checkpoint_policies.save_only_these_names("choice")


def choice(values: Any) -> Any:
    """Mark values as arbitrary: they have no derivative, and `jax.checkpoint` under KEEP_CHOICES stores them.

    Recomputed by other code, whose rounding differs, an eigenvector could come out turned. The backward pass would then
    meet another lattice than the forward pass made.
    """
    return jax.tree.map(lambda value: checkpoint_name(lax.stop_gradient(value), "choice"), values)


def _hoist(f: Callable[[Any], Any], example: Any) -> tuple[Callable[[Any, Any], Any], list[Any]]:
    """f as a function of what it closes over too, which a custom derivative must be told."""
    closed, shapes = jax.make_jaxpr(f, return_shape=True)(example)

    def call(consts: Any, argument: Any) -> Any:
        found = jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, consts))(*jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return call, list(closed.consts)


def _differentiate_as(plain: Callable[..., Any], careful: Callable[..., Any], *args: Any) -> Any:
    function = jax.custom_jvp(plain)
    function.defjvp(lambda primals, tangents: jax.jvp(careful, primals, tangents))
    return function(*args)


def where_defined(f: Callable[[Array], Array], x: Array) -> Array:
    """f at each of x. Where it is not finite it has no derivative, rather than a NaN that would spread to all."""
    batch, consts = _hoist(jax.vmap(f), x)

    def careful(consts: Any, x: Array) -> Array:
        plain = batch(*lax.stop_gradient((consts, x)))
        finite = jnp.isfinite(plain).reshape(len(x), -1).all(1)

        def choose(good: Array, bad: Array) -> Array:
            return jnp.where(finite.reshape(-1, *[1] * (good.ndim - 1)), good, bad)

        return choose(batch(consts, choose(x, lax.stop_gradient(x[jnp.argmax(finite)]))), plain)

    return _differentiate_as(batch, careful, consts, x)


def until(done: Callable[[Any], Array], step: Callable[[Any], Any], state: Any, most: int) -> Any:
    """Apply `step` until `done`, or `most` times. Reverse mode sees nested loops of fixed length that can idle."""
    call, consts = _hoist(step, state)
    finished, extra = _hoist(done, state)

    def advance(consts: Any, counted: tuple[Array, Any]) -> tuple[Array, Any]:
        return counted[0] + 1, call(consts, counted[1])

    def going(extra: Any, counted: tuple[Array, Any]) -> Array:
        return (counted[0] < most) & ~finished(extra, counted[1])

    def loop(how: Callable[..., Any], consts: Any, extra: Any, state: Any) -> Any:
        return how(partial(going, extra), partial(advance, consts), (jnp.array(0), state))[1]

    careful = partial(loop, partial(nested, most=most))
    return _differentiate_as(partial(loop, lax.while_loop), careful, consts, extra, state)
