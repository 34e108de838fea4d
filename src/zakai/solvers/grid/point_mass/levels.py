"""The resolutions at which the moving lattice runs, and how their results combine.

Each level in space has both more nodes and longer tails than the one below, against which it is checked. Time needs
refining only where drift and noise are split. The noise is then added at the Gauss points of each piece of a gap
(Laskar and Robutel, 2001), which leaves an error in even powers of the piece's length. First three points are checked
against two. If that is not enough, runs with more and more pieces are combined by Richardson extrapolation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zakai.core.kernel import StepInfo
from zakai.numerics.extrapolation import to_zero
from zakai.numerics.lattice import Range

NODES = {
    1: (40, 56, 80, 128, 192, 288, 448, 672, 1024, 1536, 2304, 3456, 5120, 7680),
    2: (20, 24, 28, 32, 40, 48, 64, 80, 100, 128, 160, 200, 256, 320),
    3: (16, 20, 24, 28, 32, 40, 48, 56, 64),
}
"""Nodes along each axis at each level, for each number of states."""

PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""Pieces of each step at each level in time."""

MOST_EXTRAPOLATED = 4
"""Runs in one extrapolation. Coarser ones are too far from the limit to help."""

LONGEST_TAILS = 1e7
"""The most nats by which tails are extended. A row that has no likelihood even then is given up."""

SKIP_IN_SPACE, SKIP_IN_TIME = 30, 300
"""Error ratios that one level would not mend, so that a level is skipped."""

CUT_OFF = 0.85
"""A row whose excess negative log-likelihood is this share of the cutoff has its posterior at the lattice's edge."""


class Resolution(NamedTuple):
    """Of one run."""

    nodes: int  # along each axis
    log_tail_cutoff: float  # the lattice covers masses down to exp(-this)
    pieces: int = 1  # of each step
    points: int = 2  # Gauss points in each piece


class ExtrapolationScheme(NamedTuple):
    """Runs from the finest to the one a level below in space, and their weights as in `Plan`.

    The first check is of space, and any second of time.
    """

    resolutions: list[Resolution]
    value: Sequence[float]
    checks: Sequence[Sequence[float]]

    @property
    def finest(self) -> Resolution:
        return self.resolutions[0]

    def in_space(self) -> "ExtrapolationScheme":
        """Just the first run, checked against the last."""
        return ExtrapolationScheme([self.finest, self.resolutions[-1]], [1.0, 0], [[-2.0, 2]])

    def apart(self) -> "ExtrapolationScheme":
        """Two runs that differ in both space and time, with one between them that tells the two apart."""
        fine, coarse = self.resolutions
        between = coarse._replace(points=fine.points)
        return ExtrapolationScheme([fine, between, coarse], [1.0, 0, 0], [[-2.0, 2, 0], [0, -2.0, 2]])


class RefinementState(NamedTuple):
    """How far the refinement has come."""

    base_cutoff: float  # the log tail cutoff that the tolerance needs
    dim: int
    splits: bool  # steps have an error in time
    power_law: bool = False  # the laws' tails may be, so that each nat of cutoff widens the lattice by a like factor
    extra_cutoff: float = 0.0  # for rows that fit badly
    guessed: bool = False  # that is a guess from a posterior that the lattice cut off
    no_likelihood: bool = False  # some row has had none at any node, so only longer tails are worth adding
    space_level: int = 0  # above the lowest that could do
    tail_level: float = 0
    time_level: int = 0
    last_ratio: float = np.inf  # the error ratio that led to this level in space

    @property
    def exhausted(self) -> bool:
        """Whether it is past the last level in space or in time."""
        return self._coarse_level + 1 >= len(NODES[self.dim]) or self.time_level + 2 > len(PIECES)

    def scheme(self) -> ExtrapolationScheme:
        """The runs to make, unless it is `exhausted`."""
        coarse, fine = self._in_space()
        if not (self.splits and self.time_level):
            return ExtrapolationScheme([fine._replace(points=3 if self.splits else 2), coarse], [1.0, 0], [[-2.0, 2]])
        pieces = PIECES[: self.time_level + 2][::-1][:MOST_EXTRAPOLATED]
        resolutions = [*(fine._replace(pieces=n) for n in pieces), coarse._replace(pieces=pieces[0])]
        value = np.pad(to_zero(pieces, 2), (0, 1))
        space = [-2.0, *[0.0] * (len(pieces) - 1), 2.0]
        # Two lower extrapolations differ by more than the error of the highest, even if the order is only one.
        time = np.pad(to_zero(pieces[:-1], 2), (0, 2)) - np.pad(to_zero(pieces[1:], 2), 1)
        return ExtrapolationScheme(resolutions, value.tolist(), [space, (1.5 * time).tolist()])

    @property
    def _coarse_level(self) -> int:
        # The kernels are right to exp(-cutoff) with about two nodes for each nat. Far tails, if noise resolves them,
        # need about one node for each sd.
        sds = 0.0 if self.no_likelihood else np.sqrt(2 * (self.base_cutoff + self.extra_cutoff))
        least_nodes = max(2 * self.base_cutoff, min(4 * sds, 50 + 2.2 * sds))
        lowest = int(np.searchsorted(NODES[self.dim], least_nodes))
        return min(lowest, len(NODES[self.dim]) - 2) + self.space_level

    def _in_space(self) -> list[Resolution]:
        """The coarse level and the fine one."""
        per_level = max(2, 0.15 * self.base_cutoff)
        cutoffs = self.base_cutoff + per_level * (self.tail_level + np.arange(2))
        cutoffs += self.extra_cutoff * np.array([1, 1.03])
        return [Resolution(NODES[self.dim][self._coarse_level + k], round(float(cutoffs[k]), 1)) for k in (0, 1)]

    def extend_tails(self, info: StepInfo, cutoff: float, needed: float) -> "RefinementState | None":
        """With the extra cutoff that a run has shown to be `needed`, or None if the present one will do.

        The run had this `cutoff`. An earlier guess that proves far too large is taken back.
        """
        no_likelihood = bool(np.isneginf(info.loglik).any())
        wanted = 10 * cutoff if no_likelihood else 1.1 * max(needed - 5, 0)
        guessed = not np.nanmax(info.diagnostics.excess_nll) < CUT_OFF * cutoff
        # Every row fits badly in a run that broke down for want of nodes.
        sound = np.isfinite(info.error_floor).all()
        credible = sound or no_likelihood or (guessed and self.dim == 1) or not self.extra_cutoff
        if credible and wanted > self.extra_cutoff + 0.1 * self.base_cutoff and self.extra_cutoff < LONGEST_TAILS:
            margin = (1.2 if self.dim == 1 else 0.5) if guessed else 0
            # A guess stops short of the cutoff that would need the slowest arithmetic.
            most = 0.85 * Range.DOUBLE.value if wanted < 0.8 * Range.DOUBLE.value else LONGEST_TAILS
            extra = min(wanted * (1.05 + margin), most)
            return self._replace(extra_cutoff=extra, guessed=guessed, no_likelihood=no_likelihood)
        if self.guessed and sound and 1.4 * wanted + 10 < self.extra_cutoff < 30 * wanted:
            return self._replace(extra_cutoff=1.1 * wanted, guessed=False, no_likelihood=False)
        return None

    def refine_space(self, error_ratio: float) -> "RefinementState":
        """One level up, so that the finer run serves again as the coarser; or two after a large error.

        With several states a large error is seldom for want of tails, which cost resolution. With three, each level
        costs too many times the last to skip one. Under a power law the usual tails would use up all of a level's new
        nodes, so less is added for as long as the error keeps falling.
        """
        tail_level = self.tail_level
        if self.power_law and self.dim > 1 and error_ratio < 0.6 * self.last_ratio:
            tail_level -= 0.5
        state = self._replace(no_likelihood=False, last_ratio=error_ratio)
        two_up = state._replace(space_level=self.space_level + 2, tail_level=tail_level + (2 if self.dim == 1 else 0.5))
        if error_ratio > SKIP_IN_SPACE and self.dim < 3 and not two_up.exhausted:
            return two_up
        return state._replace(space_level=self.space_level + 1, tail_level=tail_level + 1)

    def refine_time(self, error_ratio: float) -> "RefinementState":
        """One level up, or two after a large error."""
        return self._replace(time_level=self.time_level + (2 if error_ratio > SKIP_IN_TIME else 1))
