"""A series' place in time."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from zakai.streaming.series_filter import SeriesFilter


@dataclass(eq=False)
class Series:
    filter: SeriesFilter
    first: Decimal  # stamps, as in `Reading`
    last: Decimal
    count: int = 0  # of the rows at the last time
    opener: Any = None  # the cells of the first of those, which the history may have dropped

    def add(self, stamp: Decimal, values: list[float]) -> None:
        """Count a row that has been used."""
        if stamp != self.last or not self.count:
            self.last, self.count, self.opener = stamp, 0, values
        self.count += 1
