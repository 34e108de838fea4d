"""A series' place in time, and which rows of a feed it has used already."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from zakai.engine.live.track import Track


@dataclass(eq=False)
class Series:
    track: Track
    first: Decimal  # stamps, as in `Reading`
    last: Decimal
    count: int = 0  # of the rows at the last time
    opener: Any = None  # the cells of the first of those, which the history may have dropped
    behind: bool = False  # it was resumed, and has had no new row since
    replayed: bool = False  # the feed has sent a row from before the last time, so it will send all of those at it
    passed: int = 0  # how many of those it has sent

    def add(self, stamp: Decimal, values: list[float]) -> None:
        """Count a row that has been used."""
        if stamp != self.last or not self.count:
            self.last, self.count, self.opener = stamp, 0, values
        self.count, self.behind = self.count + 1, False

    def recognises(self, stamp: Decimal, t: float, values: list[float]) -> bool:
        """Whether the feed's next row has been used. Rows must be shown in the feed's order."""
        if not self.behind or stamp > self.last:
            return False
        entries = self.track.entries()
        if stamp < self.last:
            self.replayed, self.passed = True, 0
            # A time that the history lacks was never used: it came late, and is out of order.
            return bool(t < entries[0, 2] and stamp >= self.first or (entries[:, 2] == t).any())
        if self.passed < self.count and (self.replayed or self.opener is not None and alike(self.opener, values)):
            self.passed, self.replayed = self.passed + 1, True
            return True
        # A feed that begins at the last time may begin anywhere among its rows, or after them. Their cells tell.
        cells = entries[max(len(entries) - self.count + self.passed, 0) :, 4:]
        if (same := np.flatnonzero(alike(cells, values))).size:
            self.passed, self.replayed = self.count - len(cells) + int(same[0]) + 1, True
        return bool(same.size)


def alike(cells: Any, values: list[float]) -> Any:
    """Whether a row, or each of several, has these values and lacks the same ones."""
    return (np.equal(cells, values) | np.isnan(cells) & np.isnan(values)).all(-1)
