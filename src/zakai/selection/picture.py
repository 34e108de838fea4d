"""The figure of a flow."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from zakai.display.plot import BAND, GREY, INK, SHADES, Picture, style
from zakai.display.scene import LEVELS, band, density_image

if TYPE_CHECKING:
    from zakai.selection.flow import Flow

MOST_PANELS, MOST_LAWS = 4, 300


def draw(flow: "Flow") -> Figure:
    """A panel for each dimension's density over time, and one for the fitness."""
    times, names = flow.times, flow.names[:MOST_PANELS]
    picked = np.unique(np.linspace(0, len(times) - 1, MOST_LAWS).round().astype(int))
    laws = map(flow.law, picked)
    found = np.swapaxes([[law.marginal(j).quantile(LEVELS) for j in range(len(names))] for law in laws], 0, 1)
    heights = [3.0 if len(names) == 1 else 1.8] * len(names) + [1.4]
    figure = Picture((9, 0.9 + sum(heights)), dpi=130, layout="constrained", facecolor="white")
    *panels, last = figure.subplots(len(heights), height_ratios=heights)
    for j, (ax, quantiles) in enumerate(zip(panels, found, strict=True)):
        low, high = band(quantiles, 0.005).min(), band(quantiles, 0.995).max()
        margin = 0.05 * (high - low) or 1.0
        edges = np.linspace(low - margin, high + margin, 61 if flow.method != "grid" else 301)
        if times[-1] > times[0]:
            image = density_image(times[picked], quantiles, edges, np.inf, 900)
            extent = times[0], times[-1], edges[0], edges[-1]
            ax.imshow(image, SHADES, extent=extent, origin="lower", aspect="auto", interpolation="bilinear")
        ax.plot(times, flow.mean[:, j], color=INK, linewidth=1.3, label="mean")
        for level, label in ((0.05, "5% and 95%"), (0.95, None)):
            ax.plot(times[picked], band(quantiles, level), color=BAND, linewidth=0.7, label=label)
        style(ax, times, False, names[j], last=False)
    last.plot(times, flow.mean_fitness, color="#d9541e", linewidth=1.3, label="mean fitness")
    if np.isfinite(flow.energy).any():
        last.plot(times, -flow.energy, color=GREY, linewidth=1, linestyle="--", label="−energy")
    style(last, times, False, "fitness", last=True)
    last.set_xlabel("time", color=GREY)
    figure.suptitle("The population's density, relative to its peak", x=0.008, ha="left", fontsize=12, color=INK)
    handles = panels[0].get_legend_handles_labels()[0] + last.get_legend_handles_labels()[0]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9, labelcolor=GREY)
    return figure
