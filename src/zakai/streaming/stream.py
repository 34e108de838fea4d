"""The filter of rows that arrive one at a time."""

import datetime as dt
import os
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zakai.arguments import whole
from zakai.core.running_error import Answer, Sums
from zakai.errors import DataError, InputError, ZakaiError
from zakai.io.feed import Feed, Reading
from zakai.io.outputs import check_output
from zakai.io.sheet import as_label, as_text, quoted
from zakai.io.states import write_state
from zakai.laws import Law
from zakai.model.layout import UNITS
from zakai.model.model import Model
from zakai.numerics.precision import float64, x64
from zakai.solvers.options import Options
from zakai.streaming import saving
from zakai.streaming.planning import STRETCH, Planning, Setup
from zakai.streaming.replay import Mismatch, Replay, Verdict, alike
from zakai.streaming.series import Series
from zakai.streaming.series_filter import SeriesFilter


class Update(NamedTuple):
    """What a stream knows as of one row. A moment that does not exist is NaN."""

    model: Model
    method: str
    rows: int
    series: int  # how many there have been
    label: str | None  # of this row's
    time: Any  # a number or a datetime64
    row_loglik: float
    loglik: float
    loglik_error: float | None
    moment_error: float | None  # of the worst mean or sd so far, in its row's sd
    moments: tuple[list[float], list[float]]
    revised: tuple[int, ...] = ()  # the numbers of used rows that were corrected; all else is then as of the last row
    zoned: bool = False  # the time had a zone, and is in UTC

    @property
    def mean(self) -> np.ndarray:
        """Of each state."""
        return np.array(self.moments[0])

    @property
    def sd(self) -> np.ndarray:
        return np.array(self.moments[1])

    def to_dict(self) -> dict[str, Any]:
        """The line that the command prints: the keys of `filter --json`, and those that name the row."""
        time = np.asarray(self.time).item()
        if isinstance(self.time, np.datetime64):
            time = str(np.datetime_as_string(self.time, "auto"))
            time += ("Z" if "T" in time else "T00:00Z") * self.zoned
        moments = zip(self.model.system.states, *self.moments, strict=True)
        return {
            "kind": "filtered",
            "method": self.method,
            "rows": self.rows,
            "series": self.series,
            "time": time,
            **({} if self.label is None else {"label": self.label}),
            **({"revised": list(self.revised)} if self.revised else {}),
            "row_loglik": self.row_loglik,
            "loglik": self.loglik,
            "loglik_error": self.loglik_error,
            "moment_error": self.moment_error,
            "parameters": {name: parameter.value for name, parameter in self.model.parameters.items()},
            "last": {state: {"mean": _defined(mean), "sd": _defined(sd)} for state, mean, sd in moments},
        }

    def __repr__(self) -> str:
        return f"<Update at row {self.rows}: loglik {self.loglik:.10g}, mean {self.mean}, sd {self.sd}>"


class Admitted(NamedTuple):
    """A row that is to be used."""

    reading: Reading
    corrects: int | None = None  # the place in its series' history of the row that it replaces
    told: bool = False  # it has been answered already, as a draft


class Stream:
    """Filter one row at a time, in constant memory.

    Args:
        model: The model.
        state: A file. If it exists the stream resumes from it, and `save` writes it.
        method: As in `filter`.
        tol: Bounds the error of the log-likelihood of any 1000 rows, and of each row's means and sds.
        history: To recover from a row that the plan in use cannot follow, the stream keeps the last `history` to
            2 · `history` rows of each series.
        replay: Whether the feed may repeat or correct rows that a resumed stream has used. If not, every row is new.
        source: What messages call the feed.
        **options: As in `filter`.
    """

    @float64
    def __init__(
        self,
        model: Model,
        state: str | os.PathLike[str] | None = None,
        *,
        method: str = "auto",
        tol: float | None = None,
        history: int = STRETCH,
        replay: bool = True,
        source: str = "stream",
        **options: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"model must be a zk.Model, such as zk.load_model gives, not {type(model).__name__}.")
        if not isinstance(state, str | os.PathLike | None):
            raise InputError(f"state must be the name of a file, not {type(state).__name__}. Give rows to update.")
        self.setup = Setup(model, Options.of(method=method, tol=tol, **options), whole("history", history, 2), source)
        self.model, self.method, self.path = model, self.setup.solver.name, None if state is None else Path(state)
        self.feed = Feed(model.layout, model.system.columns, source)
        self.rows, self.sums, self.worst = 0, Sums(), 0.0
        self.each: dict[str | None, Series] = {}  # the latest last
        self.notes: dict[str, Any] = {}  # the command's, saved with the state
        if self.path is not None:
            check_output(self.path, ())
            if self.path.exists():
                saving.restore(self, self.path)
        self.warn: Callable[[str], None] = lambda message: warnings.warn(message, stacklevel=2)
        self._replays: dict[str | None, Replay | None] = dict.fromkeys(self.each if replay else ())
        self._repeated: dict[str | None, Sequence[float]] = {}  # the values of each series' latest repeated row
        self._replay, self._sent, self._since = replay, 0, np.inf

    def __repr__(self) -> str:
        return f"<Stream of {self.model.source!r} by {self.method}: {self.rows} rows, loglik {self.loglik:.10g}>"

    @property
    def loglik(self) -> float:
        """Of all rows so far."""
        return self.sums.loglik

    @property
    def loglik_error(self) -> float | None:
        return None if self.setup.solver.approximate else self.sums.error

    def update(self, row: Any = None, /, **cells: Any) -> Update | None:
        """Use a row: a dict, a named tuple or a pandas row, or else keywords. None or NaN is a missing value.

        If the stream was resumed and had used this row, it returns None, or the revised filter if the cells differ.
        After any error the stream is as it was.
        """
        if (admitted := self.admit(*_named(cells if row is None else row, cells))) is None:
            return None
        return self.take(admitted.reading) if admitted.corrects is None else self.revise([admitted])

    def admit(
        self, header: Sequence[Any], cells: Sequence[Any], line: int = 0, separator: str = ","
    ) -> Admitted | None:
        """The first half of `update`: the row, unless it has been used as it is.

        A draft is the command's last line, if that had no line break. It is used now unless this row replaces it.
        """
        reading, self._sent = self.feed.read(header, cells, self.rows + 1, line, separator), self._sent + 1
        if "draft" not in self.notes:
            return self._judge(reading) if reading.label in self._replays else Admitted(reading)
        mark, names, fields, text = self.notes["draft"]
        draft = self.feed.read(names, fields, self.rows + 1, 0, mark)
        replay = self._replays.get(reading.label)
        repeated = replay.sent if replay and draft.label == reading.label else 0
        at_once = (draft.label, draft.stamp) == (reading.label, reading.stamp)
        same = at_once and alike(draft.values, reading.values)
        longer = not same and "\n".join(map(as_text, cells)).startswith("\n".join(fields))
        # Unless the feed begins with the draft, the used rows come first.
        if repeated or not at_once:
            admitted = self._judge(reading)
            if admitted is None or admitted.corrects is not None:
                return admitted
        if same and self._replay or longer or repeated > (not at_once):
            return Admitted(reading, told=same and text is not None)
        self.take(draft)
        self._replays |= {draft.label: None} if self._replay else {}
        return self._judge(reading._replace(number=self.rows + 1))

    def _judge(self, reading: Reading) -> Admitted | None:
        """Compare a row with those that its series had used when it was resumed."""
        if reading.label not in self._replays:
            return Admitted(reading)
        series, as_sent = self.each[reading.label], reading._replace(number=self._sent)
        replay = self._replays[reading.label] or Replay(series, lambda t: self._time_at(t, series))
        self._replays[reading.label] = replay
        t = self._t(reading, series)
        previous: Sequence[float] = series.filter.cells(max(int(replay.t.searchsorted(t, "right")) - 1, 0))
        if replay.sent and reading.stamp >= replay.stamp:
            previous = self._repeated[reading.label]
        reading = reading._replace(values=self.feed.filled(reading, previous))
        try:
            verdict, remarks = replay.judge(reading.stamp, t, reading.values, self._since)
        except Mismatch as mismatch:
            self.feed.refuse_time(as_sent, str(mismatch))
        for remark in remarks:
            try:
                self.feed.refuse_time(as_sent, remark)
            except DataError as worded:
                self.warn(str(worded))
        self._since, self._repeated[reading.label] = min(self._since, replay.since), reading.values
        return None if verdict is Verdict.USED else Admitted(reading, None if verdict is Verdict.NEW else verdict)

    @float64
    def revise(self, corrections: Sequence[Admitted]) -> Update:
        """The second half of `update`, for corrections of one series: filter its history again."""
        label = corrections[0].reading.label
        series = self.each[label]
        entries, before = series.filter.entries(), series.filter.sums
        changes = {place: reading for reading, place, _ in corrections if place is not None}
        for place, reading in changes.items():
            entries[place, 1], entries[place, 4:] = reading.line, reading.values
        try:
            answer = series.filter.revise(entries, min(changes), self._share(label))
        except ZakaiError:
            self._replays[label] = None
            raise
        if series.count <= len(entries):
            series.opener = entries[-series.count, 4:].tolist()
        if "draft" in self.notes:  # the line that it was given no longer holds
            self.notes["draft"] = [*self.notes["draft"][:3], None]
        update = self._account(label, series, self._time(series.last), before, answer)
        return update._replace(revised=tuple(int(entries[place, 0]) for place in changes))

    def take(self, reading: Reading) -> Update:
        """The second half of `update`, for a new row."""
        number, line, label, stamp, time, values, spelling = reading
        each, layout = self.each, self.model.layout
        series = each.get(label) or Series(SeriesFilter(self.setup), stamp, Decimal(spelling.start or stamp))
        t, gap = self._t(reading, series), self.feed.between(stamp, series.last, spelling)
        if gap < 0 and not series.count:
            self.feed.refuse_time(reading, f"is before [data] start, {quoted(layout.start)}.")
        elif gap < 0:
            advice = " within each series" if layout.series else " or, if there are several series, set [data] series"
            self.feed.refuse_time(reading, f"is before that of a row that was used. Send the rows in order{advice}.")
        elif gap == np.inf:
            self.feed.refuse_time(reading, "is too far from the time before it.")

        if layout.fill:
            values = self.feed.filled(reading, series.filter.history[-len(values) :])
        before = series.filter.sums
        with x64():
            answer = series.filter.take((number, line, t, gap, *values), self._share(label), self._latest())
        series.add(stamp, values)
        self._replays.pop(label, None)
        self.notes.pop("draft", None)
        self.feed.spelling, self.rows = spelling, number
        return self._account(label, series, time, before, answer)

    def _share(self, label: str | None) -> float:
        """The errors of all series add up. These shares of the allowance do so to less than two."""
        return 1 / (4 * (len(self.each) + (label not in self.each))) if self.model.layout.series else 1.0

    def _account(self, label: str | None, series: Series, time: Any, before: Sums, answer: Answer) -> Update:
        """Bring the totals up to date with a series whose sums were those `before`."""
        each, sums = self.each, series.filter.sums
        each[label] = each.pop(label, series)
        self.worst = max(self.worst, answer.error)
        self.sums = self.sums.plus(sums.minus(before)) if self.model.layout.series else sums
        error, worst = (None, None) if self.setup.solver.approximate else (self.sums.error, self.worst)
        facts = self.model, self.method, self.rows, len(each), label, time, answer.loglik, self.sums.loglik
        return Update(*facts, error, worst, (answer.mean, answer.sd), zoned=bool(self.feed.spelling.zoned))

    @float64
    def law(self, label: Any = None) -> Law:
        """The whole law now, once any `after_row` has applied: of the series with this label, or of the latest."""
        if not self.each:
            raise InputError("The stream has had no row yet.")
        if label is not None and as_label(label) not in self.each:
            raise InputError(f"The stream has had no series {quoted(label)}.")
        return self.each[next(reversed(self.each)) if label is None else as_label(label)].filter.law()

    def save(self, path: str | os.PathLike[str] | None = None) -> None:
        """Write the state atomically, by default to the file that was given as `state`."""
        if (target := self.path if path is None else Path(path)) is None:
            raise InputError("Name the file to save the stream to, here or as its state.")
        check_output(target, (), [Path(self.model.source)])
        write_state(target, saving.contents(self))

    def _t(self, reading: Reading, series: Series) -> float:
        """The time as formulas see it."""
        return (
            self.feed.between(reading.stamp, series.first, reading.spelling)
            if reading.spelling.dated
            else float(reading.stamp)
        )

    def _time(self, stamp: Decimal) -> Any:
        """A stamp as a number or a datetime64."""
        if not self.feed.spelling.dated:
            return int(stamp) if stamp == int(stamp) else float(stamp)
        places, unit = (6, "us") if stamp == round(stamp, 6) else (9, "ns")
        return np.datetime64(int(stamp.scaleb(places)), unit)  # type: ignore[call-overload]

    def _time_at(self, t: float, series: Series) -> str:
        """The inverse of `_t`, for a message."""
        if not self.feed.spelling.dated:
            return str(self._time(Decimal(t)))
        stamp = series.first + round(Decimal(t) * UNITS[self.model.layout.unit or "second"], 3)
        return str(np.datetime_as_string(self._time(stamp), "auto"))

    def _latest(self) -> Planning | None:
        current = self.setup.shares and self.each and next(reversed(self.each.values())).filter.current
        return current.planning if current else None


def _named(row: Any, cells: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A row's names and cells."""
    if hasattr(row, "_asdict"):
        # pandas puts its own row numbers first.
        row = {name: cell for name, cell in row._asdict().items() if name != "Index" or not isinstance(cell, int)}
    elif isinstance(getattr(row, "name", None), dt.date | dt.timedelta):  # a pandas row, from such an index
        row = {"Index": row.name, **row}
    if not hasattr(row, "items"):
        raise DataError(f"A row must be a dict, a named tuple or a row of a pandas frame, not {type(row).__name__}.")
    named = row if type(row) is dict and (row is cells or not cells) else dict(row.items()) | cells
    return tuple(named), tuple(named.values())


def _defined(value: float) -> float | None:
    return value if value == value else None
