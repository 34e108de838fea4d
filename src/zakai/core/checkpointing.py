"""Go through a forward computation backwards in bounded memory, by keeping some states and redoing the rest."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

MEMORY = 2**28
"""Bytes for each store of things that could be computed again."""


def size_of(tree: Any) -> int:
    """In bytes, of arrays or their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def backwards(advance: Callable[[Any, int], tuple[Any, Any]], state: Any, stages: range, room: int) -> Iterator[Any]:
    """What `advance(state, stage) -> (state, found)` finds, from the last stage to the first.

    At most `room` findings are held at once. Beyond that each stage runs once more for each level of the recursion.
    """
    if len(stages) <= room:
        found = []
        for stage in stages:
            state, finding = advance(state, stage)
            found.append(finding)
        while found:
            yield found.pop()
        return
    stride = max(room, -(-len(stages) // max(8, MEMORY // size_of(state))))
    parts, starts = [stages[k : k + stride] for k in range(0, len(stages), stride)], [state]
    for part in parts[:-1]:
        for stage in part:
            state, _ = advance(state, stage)
        starts.append(state)
    while starts:
        yield from backwards(advance, starts.pop(), parts.pop(), room)
