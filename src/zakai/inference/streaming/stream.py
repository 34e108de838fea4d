"""The filter of rows that arrive one at a time."""

import datetime as dt
import os
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.engine.live.tally import Sums
from zakai.engine.live.task import STRETCH, Basis, Task
from zakai.engine.live.track import Track
from zakai.engine.options import APPROXIMATE, Options, whole
from zakai.errors import DataError, InputError
from zakai.inference.streaming import saving
from zakai.inference.streaming.series import Series, alike
from zakai.io.feed import Feed, Reading
from zakai.io.outputs import check_output
from zakai.io.sheet import as_label, as_text, quoted
from zakai.io.states import write_state
from zakai.laws import Law
from zakai.model.model import Model
from zakai.numerics.precision import float64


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

    @property
    def mean(self) -> np.ndarray:
        """Of each state."""
        return np.array(self.moments[0])

    @property
    def sd(self) -> np.ndarray:
        return np.array(self.moments[1])

    def to_dict(self) -> dict[str, Any]:
        """The line that the command prints: the keys of `filter --json`, and those that name the row."""
        dated = isinstance(self.time, np.datetime64)
        moments = zip(self.model.system.states, *self.moments, strict=True)
        return {
            "kind": "filtered",
            "method": self.method,
            "rows": self.rows,
            "series": self.series,
            "time": str(np.datetime_as_string(self.time, "auto")) if dated else np.asarray(self.time).item(),
            **({} if self.label is None else {"label": self.label}),
            "row_loglik": self.row_loglik,
            "loglik": self.loglik,
            "loglik_error": self.loglik_error,
            "moment_error": self.moment_error,
            "parameters": {name: parameter.value for name, parameter in self.model.parameters.items()},
            "last": {state: {"mean": _defined(mean), "sd": _defined(sd)} for state, mean, sd in moments},
        }

    def __repr__(self) -> str:
        return f"<Update at row {self.rows}: loglik {self.loglik:.10g}, mean {self.mean}, sd {self.sd}>"


class Stream:
    """Filter one row at a time, in constant memory. `method`, `tol` and `options` are those of `filter`.

    `tol` bounds the error of the log-likelihood of any 1000 rows, and of each row's means and sds. To recover from a
    row that the plan in use cannot follow, the stream keeps the last `history` to 2 · `history` rows of each series.
    If the file `state` exists the stream resumes from it, and `save` writes it.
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
        source: str = "stream",
        **options: Any,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"model must be a zk.Model, such as zk.load_model gives, not {type(model).__name__}.")
        if not isinstance(state, str | os.PathLike | None):
            raise InputError(f"state must be the name of a file, not {type(state).__name__}. Give rows to update.")
        self.task = Task(model, Options.of(method=method, tol=tol, **options), whole("history", history, 2), source)
        self.model, self.method, self.path = model, self.task.name, None if state is None else Path(state)
        self.feed = Feed(model.layout, model.system.columns, source)
        self.rows, self.sums, self.worst = 0, Sums(), 0.0
        self.each: dict[str | None, Series] = {}  # the latest last
        self.notes: dict[str, Any] = {}  # the command's, saved with the state
        if self.path is not None:
            check_output(self.path, ())
            if self.path.exists():
                saving.restore(self, self.path)

    def __repr__(self) -> str:
        return f"<Stream of {self.model.source!r} by {self.method}: {self.rows} rows, loglik {self.loglik:.10g}>"

    @property
    def loglik(self) -> float:
        """Of all rows so far."""
        return self.sums.loglik

    @property
    def loglik_error(self) -> float | None:
        return None if self.method in APPROXIMATE else self.sums.error

    def update(self, row: Any = None, /, **cells: Any) -> Update | None:
        """Use a row: a dict, a named tuple or a pandas row, or else keywords. None or NaN is a missing value.

        Returns None if the stream was resumed and had used this row. After any error the stream is as it was.
        """
        reading, _ = self.admit(*_named(cells if row is None else row, cells))
        return reading and self.take(reading)

    def admit(
        self, header: Sequence[Any], cells: Sequence[Any], line: int = 0, separator: str = ","
    ) -> tuple[Reading | None, bool]:
        """The first half of `update`: the row unless it has been used, and whether it was answered as a draft.

        A draft is the command's last line, if that had no line break. It is used now unless this row completes it.
        """
        reading = self.feed.read(header, cells, self.rows + 1, line, separator)
        series = self.each.get(reading.label)
        if series and series.behind and series.recognises(reading.stamp, self._t(reading, series), reading.values):
            return None, False
        if "draft" not in self.notes:
            return reading, False
        mark, names, fields, _ = self.notes["draft"]
        draft = self.feed.read(names, fields, self.rows + 1, 0, mark)
        if (draft.label, draft.stamp) == (reading.label, reading.stamp) and alike(draft.values, reading.values):
            return reading, True
        if "\n".join(map(as_text, cells)).startswith("\n".join(fields)):
            return reading, False
        self.take(draft)
        return self.admit(header, cells, line, separator)

    def take(self, reading: Reading) -> Update:
        """The second half: use the row."""
        number, line, label, stamp, time, values, spelling = reading
        each, layout = self.each, self.model.layout
        series = each.get(label) or Series(Track(self.task), stamp, Decimal(spelling.start or stamp))
        t, gap = self._t(reading, series), self.feed.between(stamp, series.last, spelling)
        if gap < 0 and not series.count:
            self.feed.refuse_time(reading, f"is before [data] start, {quoted(layout.start)}.")
        elif gap < 0:
            advice = " within each series" if layout.series else " or, if there are several series, set [data] series"
            self.feed.refuse_time(reading, f"is before that of a row that was used. Send the rows in order{advice}.")
        elif gap == np.inf:
            self.feed.refuse_time(reading, "is too far from the time before it.")

        track, before = series.track, series.track.sums
        # The errors of all series add up. These shares do so to less than two.
        share = 1 / (4 * (len(each) + (label not in each))) if layout.series else 1.0
        with jax.enable_x64(True):
            answer = track.take((number, line, t, gap, *values), share, self._latest())
        series.add(stamp, values)
        each[label] = each.pop(label, series)
        self.notes.pop("draft", None)
        self.feed.spelling, self.rows, self.worst = spelling, number, max(self.worst, answer.error)
        self.sums = self.sums.plus(track.sums.minus(before)) if layout.series else track.sums
        error, worst = (None, None) if self.method in APPROXIMATE else (self.sums.error, self.worst)
        facts = self.model, self.method, number, len(each), label, time, answer.loglik, self.sums.loglik
        return Update(*facts, error, worst, (answer.mean, answer.sd))

    @float64
    def law(self, label: Any = None) -> Law:
        """The whole law now, once any `after_row` has applied: of the series with this label, or of the latest."""
        if not self.each:
            raise InputError("The stream has had no row yet.")
        if label is not None and as_label(label) not in self.each:
            raise InputError(f"The stream has had no series {quoted(label)}.")
        return self.each[next(reversed(self.each)) if label is None else as_label(label)].track.law()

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

    def _latest(self) -> Basis | None:
        pace = self.task.shares and self.each and next(reversed(self.each.values())).track.pace
        return pace.basis if pace else None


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
