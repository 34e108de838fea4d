"""A solver's rule for the steps across a gap. It makes a run's steps, and a stream's for the gaps yet to come."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from zakai.model.table import Steps

MOST_PARTS = 512
"""A stream's gap that would need more gets a new plan."""


class Unfit(Exception):
    """The plan does not hold for this row."""


def _unchanged(steps: Steps) -> Steps:
    return steps


@dataclass(frozen=True)
class Substeps:
    """A gap is divided into equal parts no longer than `longest`, and `cut` gives the steps through each part."""

    longest: float = math.inf
    cut: Callable[[Steps], Steps] = _unchanged

    def parts(self, gap: float, shortest: float) -> tuple[int, float]:
        """How many parts a positive gap takes, and the share of it that they leave out.

        `shortest` is the least of the gaps that were planned for. Raises `Unfit` if no number of parts will do.
        """
        count = gap / self.longest * (1 - 1e-9)
        if count > MOST_PARTS:
            raise Unfit
        return max(math.ceil(count), 1), 0.0


WHOLE = Substeps()
"""One step for each gap."""
