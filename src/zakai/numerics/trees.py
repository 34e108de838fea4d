"""Trees of arrays."""

from dataclasses import field
from typing import Any

import jax
import numpy as np

PyTree = Any
"""Arrays in nested tuples, lists, dicts or registered classes."""

Numbers = Any
"""A number, or an array of NumPy's on the host and of JAX's under a trace."""


def take(tree: Any, index: Any) -> Any:
    """Index every array of a tree along its first axis."""
    return jax.tree.map(lambda a: a[index], tree)


def join(trees: list[Any]) -> Any:
    """Concatenate like trees along their first axis."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def static(**options: Any) -> Any:
    """Mark a field as part of the compiled program rather than as its input."""
    return field(metadata={"static": True}, **options)
