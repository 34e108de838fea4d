"""The figure of a simulation: a panel for each state and each column."""

from matplotlib.figure import Figure

from zakai.display.plot import DATA_COLOURS, DOTS, INK, MOST_COLUMNS, MOST_STATES, Picture
from zakai.io.inserting import series_spans
from zakai.results.simulation import SimulationData

MOST_LINES = 30


def draw_paths(simulation: SimulationData) -> Figure:
    """Each series of each path is one line."""
    table, system = simulation.table, simulation.model.system
    spans = series_spans(table)[:MOST_LINES]
    lines = [(path, span) for path in range(min(len(simulation.x), MOST_LINES)) for span in spans][:MOST_LINES]
    line, dots = {"color": INK, "linewidth": 1}, {"color": DATA_COLOURS[0], "markersize": 3, **DOTS}
    panels = [(name, simulation.x[..., j], line) for j, name in enumerate(system.states[:MOST_STATES])]
    panels += [(name, simulation.y[..., j], dots) for j, name in enumerate(system.columns[:MOST_COLUMNS])]
    figure = Picture(figsize=(9, 0.6 + 1.9 * len(panels)), layout="constrained")
    for axes, (name, values, style) in zip(
        figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0], panels, strict=True
    ):
        for path, span in lines:
            axes.plot(table.times[span], values[path, span], alpha=len(lines) ** -0.35, **style)
        axes.set_ylabel(name, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[-1].set_xlabel(table.time_name, parse_math=False)
    return figure
