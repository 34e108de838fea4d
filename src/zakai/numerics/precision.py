"""float64 on the host and plain JAX under a trace, with no change to JAX's settings."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.xla_bridge import backends_are_initialized

from zakai.errors import ExecutorError
from zakai.numerics.xla_flags import WHOLE_LOOPS

P = ParamSpec("P")
T = TypeVar("T")

_forked = False


def float64(function: Callable[P, T]) -> Callable[P, T]:
    """Run a host entry point with JAX's 64-bit mode on."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with x64():
            return function(*args, **kwargs)

    return call


def x64() -> AbstractContextManager[Any]:
    """JAX's 64-bit mode, for a block that runs its programs."""
    _start_xla()
    return jax.enable_x64(True)


@cache
def _start_xla() -> None:
    """With the flag that its release needs, unless the user has given flags or started it."""
    if _forked:
        raise ExecutorError(
            "JAX hangs in a process that was forked after it had started. Start the workers by spawn, as in "
            'multiprocessing.get_context("spawn").Pool(), or use threads.'
        )
    if WHOLE_LOOPS and "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = WHOLE_LOOPS
        try:
            jax.devices()
        finally:
            os.environ.pop("XLA_FLAGS", None)


def _after_fork() -> None:
    """A child has none of its parent's threads, and XLA would wait for them for ever."""
    global _forked
    _forked = backends_are_initialized()
    _start_xla.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def on_cpu() -> bool:
    """Whether JAX's default device is one."""
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(device, "platform", device) == "cpu"


def traced(*trees: Any) -> bool:
    """Whether any leaf is being traced."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """NumPy for concrete values, since it compiles nothing and keeps constants constant; else `jax.numpy`."""
    return jnp if traced(trees) else np


def real(value: Any) -> Any:
    """A number or nested list as floats: NumPy's float64, unless some part is traced."""
    if not traced(value):
        return np.asarray(value, dtype=np.float64)[()]
    if isinstance(value, list | tuple):
        return jnp.stack([real(part) for part in value])
    return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)
