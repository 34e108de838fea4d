"""float64 on the host and plain JAX under a trace, with no change to any global setting."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


def float64(function: Callable[P, T]) -> Callable[P, T]:
    """Run a host entry point with JAX's 64-bit mode on."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return call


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
