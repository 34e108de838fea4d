"""The rows that a feed sends to a resumed series, beside those that the series has used.

A feed may begin anywhere, and from there repeats the used rows in order. Each is compared with its entry in the history
or, if it is older than that, added to a checksum. Other cells are a correction. A row more or fewer is refused, since
the feed may as well be out of order or have a hole.
"""

from collections.abc import Callable, Sequence
from decimal import Decimal
from enum import Enum
from typing import Any

import numpy as np

from zakai.streaming.checksum import Checksum
from zakai.streaming.series import Series

AFRESH = "delete the state and send the whole table"
EITHER = (
    "To repeat or correct rows, begin the feed at an earlier time. If it holds only new rows, say --no-replay (in "
    "Python, replay=False)."
)


class Verdict(Enum):
    NEW = "new"
    USED = "used"


class Mismatch(Exception):
    """The row cannot be placed. The message goes on from "time T"."""


class Replay:
    """`shown` gives a time as the user knows it, from its t."""

    def __init__(self, series: Series, shown: Callable[[float], Any]) -> None:
        self.series, self.shown, self.remarks = series, shown, list[str]()
        history, resumed = series.filter.entries(), bool(series.filter.checkpoints)
        self.numbers, self.t, self.gaps = history[:, 0].astype(int), history[:, 2], history[:, 3]
        self.at_last = range(max(len(history) - series.count, 0), len(history))
        self.hidden = series.count - len(self.at_last)  # rows at the last time that are older than the history
        # If the history begins inside the rows of an earlier time, then all of those count as older.
        tied = resumed and not self.gaps[0]
        self.edge = min(int(np.searchsorted(self.t, self.t[0], "right")), self.at_last.start) if tied else 0
        self.since = np.inf  # the number of a row before which the feed is known to have begun
        self._restart()

    def _restart(self) -> None:
        self.sent, self.stamp = 0, Decimal("-Infinity")  # how many rows the feed has repeated, and the latest
        self.places: list[int] = []  # where in the history its next row may belong; none until it gets there
        self.sure = False  # that it repeats rows, rather than sending new ones with the same cells
        self.older, self.passed = Checksum(), 0  # of its rows before the history, and how many are at the last time

    def judge(self, stamp: Decimal, t: float, values: list[float], since: float) -> tuple[Verdict | int, list[str]]:
        """The verdict on the feed's next row, or the place in the history of the row that it corrects; and any doubts.

        The feed has repeated row number `since` of another series. After a `Mismatch` it may begin anywhere again.
        """
        self.remarks = []
        if stamp < self.stamp:
            self._restart()
        try:
            if stamp < self.series.first:
                raise Mismatch(_LATE)
            self.sure |= stamp < self.series.last or since < self.numbers[self.at_last.start]
            if self._is_older(stamp, t, values):
                verdict: Verdict | int = self._pass(stamp, t, values)
            else:
                verdict = self._place(stamp, t, values, since)
        except Mismatch:
            self._restart()
            raise
        if verdict is not Verdict.NEW:
            self.sent, self.stamp = self.sent + 1, stamp
        return verdict, self.remarks

    def _is_older(self, stamp: Decimal, t: float, values: list[float]) -> bool:
        series = self.series
        if self.places or not series.filter.checkpoints or stamp > series.last:
            return False
        if stamp < series.last:
            return bool(t < self.t[0] or t == self.t[0] and (self.edge or not self.at_last.start))
        from_opener = self.sure or self.sent or series.opener is not None and alike(series.opener, values)
        return bool(from_opener and self.passed < self.hidden)

    def _pass(self, stamp: Decimal, t: float, values: list[float]) -> Verdict:
        if not (self.sure or self.sent):
            self.remarks.append(_PASSED)
        self.older = self.older.added(np.array([t]), np.array([values]))
        self.passed += stamp == self.series.last
        self.since = min(self.since, self.numbers[0] - 1)
        return Verdict.USED

    def _compare_older(self) -> None:
        """Once the feed has reached the history."""
        own, sent = self.series.filter, self.older
        if own.dropped is None:
            return
        tied = own.entries()[: self.edge]
        used = own.dropped.added(tied[:, 2], tied[:, 4:])
        if sent.total == used.total:
            return
        if sent.opens > used.opens:
            self.remarks.append(
                f"follows {sent.rows:,} rows that were passed over unchecked, as the stream's history no longer has "
                "them. A feed that begins at the first row is checked in full."
            )
            return
        place, t = used.difference(sent)
        if t == used.opens and sent.rows < used.rows:  # it began among the rows of the first time
            return
        change = ("been removed", "changed", "been inserted")[np.sign(sent.rows - used.rows) + 1]
        if t is None:
            cause = f"several rows up to time {self.shown(self.t[0])} differ from those that were used"
        else:
            cause = f"{f'row {place} of its series' if place else 'a row'} at time {self.shown(t)} has {change}"
        raise Mismatch(f"cannot be used: {cause}. That is before the stream's history, so undo the change or {AFRESH}.")

    def _place(self, stamp: Decimal, t: float, values: list[float], since: float) -> Verdict | int:
        """For a row that is not older than the history."""
        series, group = self.series, self._rows_at(stamp, t)
        if not group and stamp <= series.last:
            raise Mismatch(_LATE)
        places = self.places
        if not self.sent:
            places = [group.start] if not group or since < self.numbers[group.start] else list(group)
        elif not places:
            self._compare_older()
            places = [self.edge]
        if self.sent and stamp > self.stamp:
            self._require_none_skipped(max(places), group.start, stamp >= series.last)
            places = [group.start]

        cells = series.filter.cells
        if same := [place for place in places if place in group and alike(cells(place), values)]:
            if not (self.sure or self.sent):
                self.remarks.append(_PASSED)
            self.places, self.since = [place + 1 for place in same], min(self.since, self.numbers[same[-1]])
            return Verdict.USED
        if group.stop in places:
            if stamp < series.last:
                raise Mismatch(_LATE)
            return Verdict.NEW
        ties = not self.hidden and (self.gaps[1:] == 0).any()
        filled = (_fills_in(values, cells(place)) and np.equal(values, cells(place)).any() for place in group)
        if ties and not (self.sure or self.sent or any(filled)):
            self.remarks.append(
                f"is the last that was used. The row has other cells, and is taken as a further one. {EITHER}"
            )
            return Verdict.NEW
        return self._corrected(places, group, values)

    def _corrected(self, places: list[int], group: range, values: list[float]) -> int:
        """The place of a row whose cells are not those that were used there."""
        own, place = self.series.filter, places[0]
        if not (self.sure or self.series.count == 1 and _fills_in(values, own.cells(place))):
            raise Mismatch(f"is the last that was used, so this row may be new or may correct a used one. {EITHER}")
        if len(places) > 1 or any(alike(own.cells(later), values) for later in range(place + 1, group.stop)):
            raise Mismatch(
                f"has several rows that were used. Row {self.numbers[place]} differs from this one, and may have been "
                f"corrected or left out. Undo the change, or {AFRESH}."
            )
        if own.checkpoints and not place:
            raise Mismatch(
                f"is that of row {self.numbers[0]}, which has changed. That is before the stream's history, so undo "
                f"the change or {AFRESH}."
            )
        self.places = [place + 1]
        return place

    def _rows_at(self, stamp: Decimal, t: float) -> range:
        """The places in the history of the rows at this time."""
        if stamp >= self.series.last:
            return self.at_last if stamp == self.series.last else range(len(self.t), len(self.t))
        earlier = self.t[: self.at_last.start]
        return range(np.searchsorted(earlier, t), np.searchsorted(earlier, t, "right"))

    def _require_none_skipped(self, reached: int, wanted: int, going_on: bool) -> None:
        """One earlier row, with nothing after it until the last time, is a correction on its own and no replay."""
        if reached >= wanted:
            return
        row = f"row {self.numbers[reached]} at time {self.shown(self.t[reached])}"
        if not (self.sent == 1 and self.sure and going_on):
            raise Mismatch(
                f"follows a hole in the feed: {row} was used, and is left out. Send it, with empty cells if it was "
                f"wrong; or {AFRESH}."
            )
        self.remarks.append(f"follows a hole in the feed, from {row}. The rows in it stay as they were used.")


_LATE = f"is before that of a row that was used, and no such row was used at it. Leave the row out, or {AFRESH}."
_PASSED = f"is the last that was used. The row has the cells of a used one, and is passed over. {EITHER}"


def _fills_in(values: list[float], cells: Sequence[float]) -> bool:
    """Whether the values differ from a row's only where it has empty cells."""
    return all(a == b or b != b for a, b in zip(values, cells, strict=True))


def alike(cells: Sequence[float], values: list[float]) -> bool:
    """Whether a row has these values and lacks the same ones."""
    return all(a == b or a != a and b != b for a, b in zip(cells, values, strict=True))
