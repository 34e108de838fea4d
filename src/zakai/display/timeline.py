"""The states over time, for a page: charts of the laws and the data, and each row's densities for the script."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from zakai.core.solver import Form
from zakai.display.axis import Axis, numeric
from zakai.display.charts import Chart, chart
from zakai.display.outlines import TOP, bell, outline
from zakai.display.panels import Course, Panel, data_dots, state_panel
from zakai.display.scene import LEVELS, overlays, periods, spread
from zakai.display.summary import count, short, to_error
from zakai.io.export import times_as_text
from zakai.io.inserting import by_series
from zakai.model.table import Table
from zakai.results.result import ResultData

MOST_STATES, MOST_COLUMNS, MOST_PANELS = 12, 4, 24
MOST_LAWS = 6000
"""Densities in one page, of about 100 bytes each. Past that, rows are sampled evenly in time."""


class Track(NamedTuple):
    """A chart over time, with what the page sets beside it."""

    chart: Chart
    state: int | None  # None for a column that measures no state directly
    columns: dict[int, str]  # the data that are drawn
    remark: str = ""


@dataclass(frozen=True)
class Timeline:
    """The panels of each series by its label, what the script reads of each, and what had to be left out."""

    panels: dict[str, list[Track]]
    records: list[dict[str, Any]]
    notes: list[str]


class _Laws(NamedTuple):
    """Of one kind, as rows × states."""

    quantiles: np.ndarray  # for the shading
    bands: np.ndarray  # the 5% and 95% quantiles
    entries: np.ndarray


def timeline(results: list[ResultData], rows: np.ndarray, wanted: list[int]) -> Timeline:
    """`results` holds the filter's, and the smoother's if there is one. Any sample of `rows` keeps those `wanted`."""
    filtered = results[0]
    table, column_count = filtered.table, len(filtered.model.system.columns)
    states = min(len(filtered.states), MOST_STATES)
    shown = by_series(table, rows)[: max(MOST_PANELS // states, 4)]
    room = _share(MOST_LAWS // (states * len(results)), [len(span) for span in shown])
    homes = {c: j for c, j in overlays(filtered).items() if j < states}
    apart = [c for c in range(column_count) if c not in homes][:MOST_COLUMNS]
    columns = sorted([*homes, *apart])
    pixels = (1000, 220) if len(shown) * states <= 4 else (500, 110)

    tracks, records = {}, []
    for span in shown:
        sample = span[spread(numeric(table.times[span]), room)]
        picked = np.union1d(sample, np.intersect1d(span, wanted)).astype(int)
        laws = {result.kind: _laws(result, picked, states) for result in results}
        series = _Series(results, span, picked, Axis.along(table.times[span]), laws)
        label = "" if table.series is None else str(table.series[span[0]])
        tracks[label] = [series.state(j, [c for c in homes if homes[c] == j], pixels) for j in range(states)]
        tracks[label] += map(series.column, apart)
        records.append(series.record(columns))

    drawn = sum(map(len, shown))
    parts = {
        "states": (states, len(filtered.states)),
        "observed columns": (len(columns), column_count),
        "series": (len(shown), int(table.rows.starts_series.sum())),
        "rows": (drawn, len(table)),
    }
    held = sum(len(record["rows"]) for record in records)
    return Timeline(tracks, records, _notes(parts, filtered.solver.form, held, drawn))


@dataclass(frozen=True)
class _Series:
    """The rows of one series that are drawn, and the whole laws at those of them that are `picked`."""

    results: list[ResultData]
    span: np.ndarray
    picked: np.ndarray
    axis: Axis
    laws: dict[str, _Laws]  # by their kind

    @property
    def table(self) -> Table:
        return self.results[0].table

    def state(self, j: int, columns: list[int], pixels: tuple[int, int]) -> Track:
        """With the columns that measure it."""
        filtered, table, courses = self.results[0], self.table, []
        for result in self.results:
            laws = self.laws[result.kind]
            courses.append(Course(result.kind, result.mean[self.span, j], laws.quantiles[:, j], *laws.bands[:, j].T))
        x, some = numeric(table.times[self.span]), numeric(table.times[self.picked])
        data = {c: table.rows.y[self.span, c] for c in columns}
        panel = state_panel(short(filtered.states[j]), x, some, courses, data, periods(filtered)[j])
        remark = _peaks(self.laws[filtered.kind].entries[:, j]) if filtered.solver.form is Form.DENSITY else ""
        names = {c: short(filtered.model.system.columns[c]) for c in columns}
        return Track(chart(panel, self.axis, short(table.time_name), pixels=pixels), j, names, remark)

    def column(self, c: int) -> Track:
        table, name = self.table, short(self.results[0].model.system.columns[c])
        y = table.rows.y[self.span, c]
        panel = Panel(name, [data_dots(c, numeric(table.times[self.span]), y)])
        return Track(chart(panel, self.axis, short(table.time_name), Axis.around(y)), None, {c: name})

    def record(self, columns: list[int]) -> dict[str, Any]:
        """What the page's script reads."""
        times, data = self.table.times[self.picked], self.table.rows.y[self.picked][:, columns]
        return {
            "rows": self.table.numbers[self.picked].tolist(),
            "times": times_as_text(times),
            "places": self.axis.share(numeric(times)).round(5).tolist(),
            "data": [[f"{y:.10g}".replace("nan", "missing") for y in row] for row in data],
            "columns": columns,
            "laws": {kind: laws.entries.tolist() for kind, laws in self.laws.items()},
        }


def _notes(parts: dict[str, tuple[int, int]], form: Form, held: int, drawn: int) -> list[str]:
    """`parts` says how many of each thing are shown, and of how many. Densities are `held` for some rows `drawn`."""
    notes = []
    if cuts := [f"{part:,} of the {whole:,} {name}" for name, (part, whole) in parts.items() if part < whole]:
        notes.append(f"The pictures show {', '.join(cuts)}. The numbers and tests use them all.")
    if form is Form.SAMPLE:
        notes.append("The densities are coarse histograms of a sample, so their small bumps are noise.")
    if held < drawn:
        notes.append(
            f"To keep the page small, it holds the densities of {held:,} of these {drawn:,} rows, spread evenly in "
            "time. A report with --rows FIRST:LAST holds every row of a shorter stretch."
        )
    return notes


def _share(room: int, lengths: list[int]) -> int:
    """The most rows that a series may keep, once the shorter ones have kept all of theirs."""
    for k, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - k) > room:
            return room // (len(lengths) - k)
        room -= length
    return max(lengths)


def _laws(result: ResultData, rows: np.ndarray, states: int) -> _Laws:
    """A Gaussian law is known from its moments, which saves a pass over the data."""
    shape = len(rows), states
    laws = _Laws(np.empty((*shape, len(LEVELS))), np.empty((*shape, 2)), np.empty(shape, object))
    levels = np.append(LEVELS, [0.05, 0.5, 0.95])
    scores = ndtri(levels)
    gaussian = result.solver.form is Form.GAUSSIAN and np.isfinite(result.sd).all()
    for i, row in enumerate(rows):
        law = None if gaussian else result.law(row)
        for j, mean, sd in zip(range(states), result.mean[row].tolist(), result.sd[row].tolist(), strict=False):
            if law is None:
                found, curve = mean + sd * scores, bell(mean, sd)
            else:
                marginal = law.marginal(j)
                found = np.broadcast_to(marginal.quantile(levels), levels.shape)
                curve = outline(marginal, found[:-3])
            laws.quantiles[i, j] = found[:-3]
            if curve.get("whole"):  # each whole number is shaded as a cell
                edges = np.unique(found[:, None] + [-0.5, 0.5])
                laws.quantiles[i, j] = np.interp(LEVELS, marginal.cdf(edges), edges)
            low, median, high = found[-3:].tolist()
            place = (high - low) / 300 or sd / 100
            laws.bands[i, j] = low, high
            laws.entries[i, j] = curve | {
                "numbers": [to_error(value, place) for value in (mean, sd, low, median, high)]
            }
    return laws


def _peaks(entries: np.ndarray) -> str:
    """Two peaks count if the lower has a sixteenth of the other's height, and the valley two thirds of its own."""
    several = 0
    for heights in (np.array(entry["heights"]) for entry in entries if "heights" in entry):
        rim = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
        if ((rim > TOP / 4) & (heights < 0.82 * rim)).any():
            several += 1
    if not several:
        return ""
    return f"The filtered law has several peaks on {count(several, 'row')}, where its mean says little."
