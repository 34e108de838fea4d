"""The figure of `stability`: a perturbation's decay beside the rates, and the divergences between two filters."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from zakai.display.plot import BAND, DATA_COLOURS, GREY, INK, MOST_SERIES, positions, style, titled
from zakai.io.inserting import series_spans
from zakai.model.table import Table
from zakai.results.stability import ComparisonData, StabilityData


def draw_stability(found: StabilityData, table: Table) -> Figure:
    """All series share the panels."""
    pairs = {name: pair for name, pair in (("two priors", found.priors), ("wrong model", found.wrong)) if pair}
    accounts = found.wrong and found.wrong.accounts
    count, x, spans = 1 + len(pairs) + 2 * bool(accounts), positions(table.times), series_spans(table)[:MOST_SERIES]
    figure = titled(f"Forgetting: {Path(table.source).name}", 1.6 + 2.3 * count)
    axes = iter(figure.subplots(count, squeeze=False)[:, 0])

    def panel(name: str, curves: dict[str, tuple[Any, str, str]], log: bool = False) -> Axes:
        ax = next(axes)
        for label, (values, colour, line) in curves.items():
            shown = np.where(np.isfinite(values) & ((values > 0) | (not log)), values, np.nan)
            for k, span in enumerate(spans):
                ax.plot(x[span], shown[span], line, color=colour, linewidth=1.3, label=None if k else label)
            if log and np.isfinite(shown).any():
                ax.set_yscale("log")
        style(ax, np.sort(x), table.times.dtype.kind == "M", name, last=ax is figure.axes[-1])
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, labelcolor=GREY)
        return ax

    elapsed = table.rows.t - table.rows.t[table.rows.starts_series][np.cumsum(table.rows.starts_series) - 1]
    decay = {"a small change": (np.asarray(found.log_perturbation) / np.log(10), INK, "-")}
    for label, rate, colour in (
        ("measured", found.measured_rate, BAND),
        ("guaranteed", found.guaranteed_rate, DATA_COLOURS[0]),
    ):
        if rate is not None:
            decay[f"{label} rate {rate:.3g}"] = -rate * elapsed / np.log(10), colour, "--"
    top = panel("share that is left", decay)
    top.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    top.yaxis.set_major_formatter(FuncFormatter(lambda power, _: f"$10^{{{power + 0:g}}}$"))
    for name, pair in pairs.items():
        _floor(panel(name, _divergences(pair), log=True))
    if found.wrong and accounts:
        terms = {
            "bound on KL's growth": (accounts.bound, DATA_COLOURS[0], "--"),
            "KL's growth": (accounts.after - accounts.before, DATA_COLOURS[0], "-"),
            "supplied": (accounts.supplied, INK, "-"),
            "dissipated": (accounts.dissipated, BAND, "-"),
        }
        panel("in each gap", terms)
        spent = found.wrong.kl + found.wrong.loglik_loss
        totals = {
            "bound, on average": (accounts.additive_bound, DATA_COLOURS[0], "--"),
            "on these data": (spent, INK, "-"),
        }
        panel("KL + loglik lost", totals)
    figure.axes[-1].set_xlabel(table.time_name, color=GREY, parse_math=False)
    return figure


def _divergences(pair: ComparisonData) -> dict[str, tuple[Any, str, str]]:
    return {
        "Hellinger": (pair.hellinger, INK, "-"),
        "total variation": (pair.tv, BAND, "-"),
        "KL": (pair.kl, DATA_COLOURS[1], "-"),
    }


def _floor(ax: Axes) -> None:
    """Below this, the curves show only the filters' own errors."""
    low, high = ax.get_ylim()
    if ax.get_yscale() == "log" and high > 1e-6:
        ax.set_ylim(max(low, 1e-8), high)
