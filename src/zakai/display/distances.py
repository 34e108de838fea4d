"""The figure of a check: the filter beside the optimal mean, and each row's errors and bounds."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from zakai.display.plot import BAND, DATA_COLOURS, DOTS, GREY, INK, positions, style, titled
from zakai.display.verdict import verdict
from zakai.results.check import CheckData


def draw_check(check: CheckData) -> Figure:
    """The top panel shows the state whose mean errs most. Several series follow each other, along their rows."""
    result, table = check.result, check.result.table
    several = table.rows.starts_series[1:].any()
    x = np.arange(len(table), dtype=float) if several else positions(table.times)
    worst = int(np.nan_to_num(check.shift**2).sum(0).argmax())
    mean, sd, shift = (a[:, worst] for a in (result.mean, result.sd, check.shift))
    figure = titled(textwrap.fill(verdict(check), 125), 9, size=12)
    axes = top, middle, lower, bottom = figure.subplots(4, height_ratios=(2, 1, 1.3, 1))
    dots = DOTS | {"markersize": 3 if len(x) < 500 else 2, "rasterized": True}
    top.fill_between(
        x, mean - 2 * sd, mean + 2 * sd, color=BAND, alpha=0.3, linewidth=0, label=f"{check.method}: ±2 sd"
    )
    top.plot(x, mean, color=BAND, linewidth=0.8)
    top.plot(x, mean + shift * sd, color=INK, label="optimal mean (estimate)", **dots)
    middle.plot(x, shift, color=INK, label="optimal less the filter's (estimate)", **dots)
    lower.plot(x, check.hellinger, color=INK, label="from the optimal law (estimate)", **dots)
    lower.plot(x, check.hellinger_bound, color=DATA_COLOURS[1], label="added by the gap alone (bound)", **dots)
    lower.set_ylim(bottom=0)
    bottom.plot(x, np.log10(check.bayes_factor), color=DATA_COLOURS[1], label="on an inherited error (bound)", **dots)
    names = result.states[worst], "shift, in sds", "Hellinger distance", "log₁₀ of the factor"
    for ax, name in zip(axes, names, strict=True):
        if check.lost_rows.size:
            lines = {"transform": ax.get_xaxis_transform(), "label": "lost mode" if ax is top else None}
            ax.vlines(x[check.lost_rows], 0, 1, color=DATA_COLOURS[0], alpha=0.25, linewidth=1, zorder=0, **lines)
        style(ax, x, table.times.dtype.kind == "M" and not several, name, last=ax is bottom)
        ax.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=3, frameon=False, fontsize=9, labelcolor=GREY)
    bottom.set_xlabel("row" if several else table.time_name, color=GREY, parse_math=False)
    return figure
