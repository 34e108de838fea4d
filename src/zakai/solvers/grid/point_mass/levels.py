"""The resolutions at which the moving lattice runs, and how their results combine.

Space is refined along a ladder whose rungs have both more nodes and a greater depth, and checked against the rung
below. Time needs refining only where drift and noise are split. The noise is then added at the Gauss points of each
piece of a gap (Laskar and Robutel, 2001), which leaves an error in even powers of the piece's length: first three
points are checked against two, and if that is not enough, runs with more and more pieces are extrapolated.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zakai.core.kernel import StepInfo
from zakai.numerics.extrapolation import to_zero
from zakai.numerics.lattice import Range

COUNTS = {
    1: (40, 56, 80, 128, 192, 288, 448, 672, 1024, 1536, 2304, 3456, 5120, 7680),
    2: (20, 24, 28, 32, 40, 48, 64, 80, 100, 128, 160, 200, 256, 320),
    3: (16, 20, 24, 28, 32, 40, 48, 56, 64),
}
"""Nodes along each axis, for each number of states."""

PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
DEEPEST = 1e7


class Resolution(NamedTuple):
    """One run's resolution."""

    nodes: int  # along each axis
    depth: float
    pieces: int = 1
    points: int = 2


class ExtrapolationScheme(NamedTuple):
    """Runs from the finest to the one on the rung below, and their weights in the answer and in each check."""

    settings: list[Resolution]
    value: Any
    checks: Sequence[Any]

    def in_space(self) -> "ExtrapolationScheme":
        """Just the first run, checked against the last."""
        return ExtrapolationScheme([self.settings[0], self.settings[-1]], [1.0, 0], [[-2.0, 2]])

    def apart(self) -> "ExtrapolationScheme":
        """Two runs that differ in both space and time, with one between them that tells the two apart."""
        fine, coarse = self.settings
        return ExtrapolationScheme(
            [fine, coarse._replace(points=fine.points), coarse], [1.0, 0, 0], [[-2.0, 2, 0], [0, -2.0, 2]]
        )


class RefinementState(NamedTuple):
    """How far the refinement has come."""

    base: float  # the depth that the tolerance needs
    dim: int
    power_law: bool = False  # the laws' tails may be, so that each nat of depth widens the lattice by a like factor
    missed: float = np.inf  # the miss that led here
    extra: float = 0.0  # the further depth that surprising rows need
    guessed: bool = False  # `extra` is a guess from a posterior that the lattice cut off
    barren: bool = False  # some row has had no likelihood anywhere, so only depth is worth adding
    rungs: int = 0  # above the lowest that could do
    steps: float = 0  # of depth above the least
    level: int = 0  # of refinement in time

    def design(self, splits: bool) -> ExtrapolationScheme | None:
        """None at the end of either ladder."""
        # The kernels are right to exp(-depth) with about two nodes for each nat. Far tails, if noise resolves them,
        # need about one node for each sd.
        far = np.sqrt(2 * (self.base + self.extra)) * (not self.barren)
        lowest = int(np.searchsorted(COUNTS[self.dim], max(2 * self.base, min(4 * far, 50 + 2.2 * far))))
        rung = min(lowest, len(COUNTS[self.dim]) - 2) + self.rungs
        if rung + 1 >= len(COUNTS[self.dim]) or self.level + 2 > len(PIECES):
            return None
        depths = self.base + max(2, 0.15 * self.base) * (self.steps + np.arange(2)) + self.extra * np.array([1, 1.03])
        coarse, fine = (Resolution(COUNTS[self.dim][rung + k], round(float(depths[k]), 1)) for k in (0, 1))
        if not (splits and self.level):
            return ExtrapolationScheme([fine._replace(points=2 + splits), coarse], [1.0, 0], [[-2.0, 2]])
        pieces = PIECES[: self.level + 2][:-5:-1]
        settings = [*(fine._replace(pieces=n) for n in pieces), coarse._replace(pieces=pieces[0])]
        space = [-2.0, *[0.0] * (len(pieces) - 1), 2.0]
        # Two lower extrapolations differ by more than the error of the highest, even if the order is only one.
        time = np.pad(to_zero(pieces[:-1], 2), (0, 2)) - np.pad(to_zero(pieces[1:], 2), 1)
        return ExtrapolationScheme(settings, np.pad(to_zero(pieces, 2), (0, 1)), [space, 1.5 * time])

    def deepened(self, info: StepInfo, setting: Resolution, needed: float) -> "RefinementState | None":
        """The position with the depth that this run has shown to be `needed`, if that is not the present one."""
        barren = bool(np.isneginf(info.loglik).any())
        wanted = 10 * setting.depth if barren else 1.1 * max(needed - 5, 0)
        guessed = not np.nanmax(info.diagnostics.surprise) < 0.85 * setting.depth
        # A run that broke down for want of nodes is surprised by everything.
        credible = barren or (guessed and self.dim == 1) or not self.extra or np.isfinite(info.error_floor).all()
        if credible and wanted > self.extra + 0.1 * self.base and self.extra < DEEPEST:
            # A guess stops short of the depth that would need the slowest arithmetic.
            most = 0.85 * Range.DOUBLE.value if wanted < 0.8 * Range.DOUBLE.value else DEEPEST
            return self._replace(
                extra=min(wanted * (1.05 + guessed * (1.2 if self.dim == 1 else 0.5)), most),
                guessed=guessed,
                barren=barren,
            )
        if self.guessed and np.isfinite(info.error_floor).all() and 1.4 * wanted + 10 < self.extra < 30 * wanted:
            return self._replace(extra=1.1 * wanted, guessed=False, barren=False)
        return None

    def climbed(self, miss: float) -> "RefinementState":
        """One rung up, so that the finer run serves again as the coarser; or two after a wide miss.

        With several states a wide miss is seldom for want of depth, which costs resolution. With three, each rung costs
        too many times the last to skip one. Under a power law the usual depth would use up all of a rung's new nodes,
        so less is added for as long as the miss keeps falling.
        """
        steps = self.steps - 0.5 * (self.power_law and self.dim > 1 and miss < 0.6 * self.missed)
        far = self._replace(
            rungs=self.rungs + 2, steps=steps + (2 if self.dim == 1 else 0.5), barren=False, missed=miss
        )
        if miss > 30 and self.dim < 3 and far.design(False):
            return far
        return far._replace(rungs=self.rungs + 1, steps=steps + 1)

    def quickened(self, miss: float) -> "RefinementState":
        return self._replace(level=self.level + 1 + (miss > 300))
