"""Every trick that leans on how XLA compiles for a CPU. Its flags are in `xla_flags`, which does not import JAX.

None changes a result. tests/test_xla.py checks in the compiled program that each still has its effect.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from zakai.numerics.precision import on_cpu

T = TypeVar("T")

WRITTEN_OUT = 8
"""The most terms in a sum of `small_matmul`."""

UNSPLIT_STACK = 512
"""Given several cores, XLA splits the writing of longer stacks of matrices, and a scan is ten times slower."""


def small_matmul(a: Array, b: Array) -> Array:
    """a @ b, for a matrix a. Small products are written out, so that a loop round them compiles to one kernel."""
    if len(b) > WRITTEN_OUT:
        return a @ b
    return (a * b if b.ndim == 1 else a[:, :, None] * b).sum(1)


def barrier(arrays: T) -> T:
    """The arrays, which recent releases of XLA then do not compute again inside each loop that reads them."""
    return lax.optimization_barrier(arrays)


def row_times_slice(row: Array, table: Array, index: tuple[Array, Array]) -> Array:
    """row @ table[index], for a small matrix. XLA would copy that out of the table first, which takes longer."""
    zero = jnp.zeros_like(index[1])
    lines = (lax.dynamic_slice(table, (*index, zero + k, zero), (1, 1, 1, len(row))).ravel() for k in range(len(row)))
    return sum((row[k] * line for k, line in enumerate(lines)), 0 * row)


def computed_once(compute: Callable[[], T]) -> T:
    """`barrier(compute())` for every release, at the cost of a branch.

    XLA does not fuse across a branch, and the barrier hides from it that this one is always taken.
    """
    compute = jax.jit(compute)  # so that it is traced once for its shapes and its values

    def never() -> T:
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(compute))

    return lax.cond(barrier(jnp.bool_(True)), compute, never)


def hands_over_calls() -> bool:
    """Whether JAX runs each call on another thread, which takes longer than a very small program does."""
    return on_cpu() and jax.config.values.get("jax_cpu_enable_async_dispatch", True)


def on_calling_thread(result: Array, never_negative: Array) -> Array:
    """The result, from a program that JAX does not hand over, since it has a callback, which is never reached.

    The price is that the program cannot be kept in the compilation cache.
    """
    return result + lax.cond(
        never_negative < 0, lambda: jax.pure_callback(abs, never_negative, never_negative), lambda: 0.0
    )
