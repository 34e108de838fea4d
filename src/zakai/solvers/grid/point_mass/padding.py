"""The size to which a lattice is padded with idle nodes, so that nearby resolutions share a compiled program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from zakai.solvers.grid.point_mass.levels import Resolution

SHARED = {1: (128, 448, 1536), 2: (32, 48, 64, 100), 3: (24, 32)}
"""Sizes that smaller lattices may be padded to, for each number of states."""

COMPILING = 1e11
"""Compiling for one more size takes about as long as so many floating-point operations."""

USES = 60
"""A fit costs about as much as so many runs."""


@dataclass(frozen=True)
class Padding:
    """Idle nodes are put up with until they have cost as much as compiling for a smaller size would."""

    dim: int
    work: Callable[[Resolution], float]
    compiling: float  # the work of compiling for one more size
    optimised: bool  # the runs are for a fit
    wasted: Mapping[int, float] = field(default_factory=dict)  # on idle nodes, for each size that has been compiled

    def size_for(self, resolution: Resolution) -> int:
        """The smallest size that is compiled and still worth using, or else the largest that wastes little."""
        sizes = sorted(size for size in {*SHARED[self.dim], *self.wasted} if size >= resolution.nodes)
        for size in sizes:
            if size in self.wasted and self.wasted[size] + self._waste(resolution, size) < self.compiling:
                return size
        share = 1 / USES if self.optimised else 1 / 8
        if self.wasted and resolution.nodes > max(self.wasted):
            share = 0.7  # a problem that has outgrown one size will likely need more nodes yet
        cheap = (size for size in sizes if self._waste(resolution, size) < share * self.compiling)
        return max(cheap, default=resolution.nodes)

    def after(self, resolution: Resolution, size: int) -> "Padding":
        """With a run of this size on record."""
        total = self.wasted.get(size, 0) + self._waste(resolution, size)
        return replace(self, wasted={**self.wasted, size: total})

    def size_for_reuse(self, resolution: Resolution, finest: Resolution) -> int:
        """The size for a run that will be repeated. In a fit, one program serves all the runs of a plan."""
        if not self.optimised:
            return resolution.nodes
        cheap = (size for size in self.wasted if 0 <= self._waste(finest, size) < COMPILING / USES)
        return min(cheap, default=finest.nodes)

    def _waste(self, resolution: Resolution, size: int) -> float:
        return self.work(resolution._replace(nodes=size)) - self.work(resolution)
