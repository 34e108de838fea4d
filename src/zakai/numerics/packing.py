"""A tree of arrays as one vector of floats, since each argument of a compiled call takes time."""

from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np


class Packing(NamedTuple):
    """How a tree of arrays lies in one vector of floats."""

    tree: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]  # each one's shape and type

    @classmethod
    def of(cls, example: Any) -> "Packing":
        leaves, tree = jax.tree.flatten(example)
        return cls(tree, tuple((np.shape(leaf), np.asarray(leaf).dtype) for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(prod(shape) for shape, _ in self.leaves)

    def unpack(self, vector: Any) -> Any:
        leaves, end = [], 0
        for shape, kind in self.leaves:
            leaves.append(vector[end : (end := end + prod(shape))].reshape(shape).astype(kind))
        return jax.tree.unflatten(self.tree, leaves)


def pack(tree: Any, xp: Any = np) -> Any:
    return xp.concatenate([xp.zeros(0), *(xp.ravel(xp.asarray(leaf)) for leaf in jax.tree.leaves(tree))], dtype=float)
