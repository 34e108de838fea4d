"""Meshes of one long element, whose nodes crowd where the law is."""

from typing import NamedTuple

import numpy as np

from zakai.laws.state_space import StateSpace
from zakai.numerics.elements import Mesh, Stretch

NODES = 160
"""The size of the first such mesh that is tried. Others are padded to it, to share its compiled program."""


class Shape(NamedTuple):
    """How nodes are spaced: evenly within a `core`, and beyond it evenly in the log of their distance.

    The core is about the middle of the law's bulk, and measured in half-widths of that. If `logarithmic`, it is about
    the state's only boundary, and measured as a share of the mesh's distance from that.
    """

    core: float
    evenness: float = 0.97  # see `Stretch`
    logarithmic: bool = False

    def mesh(self, edges: np.ndarray, nodes: int, bulk: np.ndarray, boundaries: np.ndarray) -> Mesh:
        """Between two edges, for a law whose `bulk` has two ends."""
        if self.logarithmic:
            stretch = Stretch(boundaries[0], self.core * abs(edges - boundaries).min(), self.evenness)
        else:
            stretch = Stretch(bulk.mean(), self.core * np.ptp(bulk) / 2, self.evenness)
        return Mesh(edges, nodes - 1, stretch=stretch)


def fits(mesh: Mesh, space: StateSpace) -> bool:
    """Whether the element lies strictly within the state's bounds, as it must: it has no boundary conditions."""
    return bool(space.low[0] < mesh.edges[0] < mesh.edges[1] < space.high[0])
