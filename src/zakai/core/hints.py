"""What is known of where the mass lies, beyond what a solver finds for itself."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from zakai.core.checkpoint import Checkpoint, weighted
from zakai.numerics.bumps import Bump
from zakai.numerics.trees import Numbers
from zakai.numerics.windows import Window


@dataclass(frozen=True)
class Hints:
    """What an audit found that an earlier plan had missed. Each solver takes those that it has a use for."""

    bumps: tuple[Bump, ...] = ()  # narrow features of a model with one state
    windows: tuple[Window, ...] = ()  # parts of the prior that need a lattice each
    span: tuple[Numbers, Numbers] = (np.inf, -np.inf)  # the corners of a box that holds a far mode
    depth: float = 0.0  # nats by which such a mode was once fainter than the tolerance
    particles: float = 0.0  # that would see it all

    def joined(self, *others: "Hints") -> "Hints":
        """All that these ask for. Only the first partition of the prior counts."""
        every = self, *others
        bumps: list[Bump] = []
        for bump in (bump for hints in every for bump in hints.bumps):
            if not any(known.holds(bump.centre) for known in bumps):
                bumps.append(bump)
        lows, highs = zip(*(hints.span for hints in every), strict=True)
        return Hints(
            tuple(bumps),
            next((hints.windows for hints in every if hints.windows), ()),
            (reduce(np.minimum, lows), reduce(np.maximum, highs)),
            max(hints.depth for hints in every),
            max(hints.particles for hints in every),
        )

    def exceed(self, other: "Hints", sampled: bool) -> bool:
        """Whether they ask more of a grid, or of particles if `sampled`, than the others did."""
        if sampled:
            return self.particles > other.particles
        wider = np.any(self.span[0] < other.span[0]) or np.any(self.span[1] > other.span[1])
        more = len(self.bumps) > len(other.bumps) or len(self.windows) > len(other.windows)
        return bool(wider or more or self.depth > other.depth + 1)

    def are_within(self, checkpoint: Checkpoint) -> bool:
        """Whether a stored law has any nodes in their `span`."""
        x = weighted(checkpoint)[0][np.isfinite(checkpoint["logs"]).ravel()]
        return bool(((x >= self.span[0]) & (x <= self.span[1])).all(1).any())


NO_HINTS = Hints()


PATIENCE = 64
"""Rows for which modes are sought beyond the ends of a new mesh. If there is none by then, the search rests."""


class Lookout(NamedTuple):
    """What a stream's search for dropped modes carries from row to row."""

    modes: np.ndarray | None = None  # packed; None before the first row and while the search rests
    rows: int = 0  # that it has taken
    awake: int = PATIENCE  # rows left until it may rest
    vetted: float = 0.0  # the greatest depth that a solver has been asked for
