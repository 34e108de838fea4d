"""The states over time, for a page: charts of the laws and the data, and each row's densities for the script."""

import base64
import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.special import ndtri

from zakai.core.solver import Form
from zakai.display.charts import WIDTH, Axis, Chart, numeric
from zakai.display.findings import count
from zakai.display.outlines import TOP, bell, outline
from zakai.display.scene import LEVELS, density_image, extent_of, overlays, spread
from zakai.display.summary import short, to_error
from zakai.io.export import times_as_text
from zakai.io.inserting import by_series
from zakai.results.result import ResultData

MOST_STATES, MOST_COLUMNS, MOST_PANELS = 12, 4, 24
MOST_LAWS = 6000
"""Densities in one page, of about 100 bytes each. Past that, rows are sampled evenly in time."""

SHADES = {"filtered": (62, 142, 222), "smoothed": (34, 168, 132)}
"""Between the colours that the style sheet gives each kind on a light and on a dark ground."""


class Panel(NamedTuple):
    chart: Chart
    state: int | None  # None for a column that measures no state directly
    columns: dict[int, str]  # the data that are drawn
    remark: str = ""


@dataclass(frozen=True)
class Timeline:
    """The panels of each series by its label, what the script reads of each, and what had to be left out."""

    panels: dict[str, list[Panel]]
    records: list[dict[str, Any]]
    notes: list[str]


class _Laws(NamedTuple):
    """Of one kind, as rows × states."""

    quantiles: np.ndarray  # for the shading
    bands: np.ndarray  # the 5% and 95% quantiles
    entries: np.ndarray


def timeline(results: list[ResultData], rows: np.ndarray, wanted: list[int]) -> Timeline:
    """`results` holds the filter's, and the smoother's if there is one. Any sample of `rows` keeps those `wanted`."""
    table, system = results[0].table, results[0].model.system
    states, x = min(system.dim, MOST_STATES), numeric(table.times)
    shown = by_series(table, rows)[: max(MOST_PANELS // states, 4)]
    room = _share(MOST_LAWS // (states * len(results)), [len(span) for span in shown])
    picks = [np.union1d(span[spread(x[span], room)], np.intersect1d(span, wanted)).astype(int) for span in shown]
    homes = {c: j for c, j in overlays(results[0]).items() if j < states}
    apart = [c for c in range(len(system.columns)) if c not in homes][:MOST_COLUMNS]
    columns, periods = sorted([*homes, *apart]), np.asarray(system.limits(results[0].model.values)[2])
    pixels = (1000, 220) if len(shown) * states <= 4 else (500, 110)

    panels, records = {}, []
    for span, picked in zip(shown, picks, strict=True):
        laws, axis = [_laws(result, picked, states) for result in results], Axis.along(table.times[span])
        label, own = "" if table.series is None else str(table.series[span[0]]), []
        for j in range(states):
            data = {c: table.rows.y[span, c] for c, home in homes.items() if home == j}
            curves = {
                r.kind: (r.mean[span, j], law.quantiles[:, j], law.bands[:, j].T)
                for r, law in zip(results, laws, strict=True)
            }
            chart = _state(short(system.states[j]), axis, x[span], x[picked], curves, data, periods[j], pixels)
            remark = _peaks(laws[0].entries[:, j]) if results[0].solver.form is Form.DENSITY else ""
            own.append(Panel(chart, j, {c: short(system.columns[c]) for c in data}, remark))
        for c in apart:
            chart = Chart(short(system.columns[c]), axis, Axis.around(table.rows.y[span, c]))
            chart.dots(f"data data-{c % 4}", x[span], table.rows.y[span, c])
            own.append(Panel(chart, None, {c: chart.title}))
        for panel in own:
            panel.chart.x_title = short(table.time_name)
        panels[label] = own
        records.append(
            {
                "rows": table.numbers[picked].tolist(),
                "times": times_as_text(table.times[picked]),
                "places": axis.share(x[picked]).round(5).tolist(),
                "data": [
                    [f"{y:.10g}".replace("nan", "missing") for y in row] for row in table.rows.y[picked][:, columns]
                ],
                "columns": columns,
                "laws": {result.kind: law.entries.tolist() for result, law in zip(results, laws, strict=True)},
            }
        )

    drawn, held = sum(map(len, shown)), sum(map(len, picks))
    parts = {"states": (states, system.dim), "observed columns": (len(columns), len(system.columns))}
    parts |= {"series": (len(shown), int(table.rows.starts_series.sum())), "rows": (drawn, len(table))}
    cuts = [f"{part:,} of the {whole:,} {name}" for name, (part, whole) in parts.items() if part < whole]
    notes = [f"The pictures show {', '.join(cuts)}. The numbers and tests use them all."] * bool(cuts)
    if results[0].solver.form is Form.SAMPLE:
        notes.append("The densities are coarse histograms of a sample, so their small bumps are noise.")
    if held < drawn:
        notes.append(
            f"To keep the page small, it holds the densities of {held:,} of these {drawn:,} rows, spread evenly in "
            "time. A report with --rows FIRST:LAST holds every row of a shorter stretch."
        )
    return Timeline(panels, records, notes)


def _share(room: int, lengths: list[int]) -> int:
    """The most rows that a series may keep, once the shorter ones have kept all of theirs."""
    for k, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - k) > room:
            return room // (len(lengths) - k)
        room -= length
    return max(lengths)


def _laws(result: ResultData, rows: np.ndarray, states: int) -> _Laws:
    """A Gaussian law is known from its moments, which saves a pass over the data."""
    quantiles, entries = np.empty((len(rows), states, len(LEVELS))), np.empty((len(rows), states), object)
    bands, levels = np.empty((len(rows), states, 2)), np.append(LEVELS, [0.05, 0.5, 0.95])
    gaussian, scores = result.solver.form is Form.GAUSSIAN and np.isfinite(result.sd).all(), ndtri(levels)
    for i, row in enumerate(rows):
        law = None if gaussian else result.law(row)
        for j, mean, sd in zip(range(states), result.mean[row].tolist(), result.sd[row].tolist(), strict=False):
            if law is None:
                found, shape = mean + sd * scores, bell(mean, sd)
            else:
                found = np.broadcast_to((marginal := law.marginal(j)).quantile(levels), levels.shape)
                shape = outline(marginal, found[:-3])
            quantiles[i, j], (low, median, high) = found[:-3], found[-3:].tolist()
            if shape.get("whole"):  # each whole number is shaded as a cell
                edges = np.unique(found[:, None] + [-0.5, 0.5])
                quantiles[i, j] = np.interp(LEVELS, marginal.cdf(edges), edges)
            bands[i, j], place = (low, high), (high - low) / 300 or sd / 100
            entries[i, j] = shape | {"numbers": [to_error(value, place) for value in (mean, sd, low, median, high)]}
    return _Laws(quantiles, bands, entries)


def _peaks(entries: np.ndarray) -> str:
    """Two peaks count if the lower has a sixteenth of the other's height, and the valley two thirds of its own."""
    several = 0
    for heights in (np.array(entry["heights"]) for entry in entries if "heights" in entry):
        rim = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
        several += bool(((rim > TOP / 4) & (heights < 0.82 * rim)).any())
    return f"The filtered law has several peaks on {count(several, 'row')}, where its mean says little." * bool(several)


def _state(
    name: str,
    axis: Axis,
    x: np.ndarray,
    picked: np.ndarray,
    curves: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]],
    data: dict[int, np.ndarray],
    period: float,
    pixels: tuple[int, int],
) -> Chart:
    """`curves` has each kind's mean at the times `x`, and its quantiles and band at the times `picked`."""
    if circle := np.isfinite(period):
        limits = -period / 2, period / 2
        data = {c: (y + period / 2) % period - period / 2 for c, y in data.items()}
    else:
        means, _, bands = zip(*curves.values(), strict=True)
        low, high = np.concatenate(bands, 1)
        limits = extent_of(low, high, np.concatenate([*means, *data.values()]))
    chart = Chart(name, axis, Axis.around(limits, margin=0))
    for kind, (mean, quantiles, band) in curves.items():
        if lasts := picked[-1] > picked[0]:
            edges = np.linspace(chart.y.low, chart.y.high, pixels[1] + 1)
            image = _png(density_image(picked, quantiles, edges, period, pixels[0])[::-1], SHADES[kind])
            left, right = WIDTH * axis.share(picked[[0, -1]])
            chart.images.append((f"{kind} only", round(left, 1), round(right - left, 1), image))
        for edge in band if not circle and len(x) <= 700 else ():
            (chart.line if lasts else chart.dots)(f"edge {kind} only", picked, edge)
        (chart.line if lasts and not circle else chart.dots)(f"mean {kind}", x, mean)
    for c, y in data.items():
        chart.dots(f"data data-{c % 4}", x, y)
    return chart


def _png(shares: np.ndarray, colour: tuple[int, int, int]) -> str:
    """One colour at sixteen opacities, which suits any ground."""
    image, file = Image.fromarray((15 * shares).round().astype(np.uint8)), io.BytesIO()
    image.putpalette(colour * 16)
    image.save(file, "png", bits=4, transparency=bytes(range(0, 160, 10)), compress_level=9)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
