"""Pictures and animations of a field's first path."""

from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from zakai.core.progress import progress
from zakai.display.plot import BAND, GREY, INK, Picture

if TYPE_CHECKING:
    from zakai.spde.field import Field

MOST_SPECIES, SNAPSHOTS, MOST_FRAMES, MOST_ROWS = 4, 4, 240, 1500
FRAME_MS = 50
AGES = LinearSegmentedColormap.from_list("ages", ["#f0b55b", "#d9541e", BAND, INK])


def draw(field: "Field") -> Figure:
    """A row of panels for each species."""
    fields, flat = _fields(field), field.y is None
    moments = _evenly(field.times, SNAPSHOTS + flat)
    size = (
        (11, 0.5 + 3.6 * len(fields)) if flat else (1.2 + 2.6 * len(moments), 0.9 + 2.5 * _aspect(field) * len(fields))
    )
    figure = _figure(field, size, 150)
    rows = figure.subplots(
        len(fields), 2 if flat else len(moments), squeeze=False, width_ratios=[3, 2] if flat else None
    )
    for axes, (name, u) in zip(rows, fields.items(), strict=True):
        colours = _colours(u)
        if flat:
            _space_and_time(axes[0], field, u, colours)
            for i, age in zip(moments, np.linspace(1, 0, len(moments))[::-1], strict=True):
                axes[1].plot(field.x, u[i], color=AGES(age), linewidth=1.3, label=f"t = {field.times[i]:.4g}")
            axes[1].legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.2)
            _profile_axes(axes[1], field, name)
        else:
            for ax, i in zip(axes, moments, strict=True):
                _snapshot(ax, field, u[i], colours)
                ax.set_title(f"t = {field.times[i]:.4g}", fontsize=10, color=GREY)
                ax.label_outer(remove_inner_ticks=True)
        _colour_bar(axes[:1] if flat else axes, colours, "" if flat else name)
    return figure


def animate(field: "Field", file: BinaryIO, form: str) -> None:
    """Frames evenly spaced in time. Only what moves is drawn again."""
    from PIL import Image

    fields, flat, moving = _fields(field), field.y is None, []
    size = (7, 0.8 + 2.6 * len(fields)) if flat else (5.4 * len(fields), 1.0 + 4 * _aspect(field))
    figure = _figure(field, size, 100)
    grid = figure.subplots(*((len(fields), 1) if flat else (1, len(fields))), squeeze=False).ravel()
    for ax, (name, u) in zip(grid, fields.items(), strict=True):
        if flat:
            moving.append(ax.plot(field.x, u[0], color=INK, linewidth=1.6, animated=True)[0])
            ax.plot(field.x, u[0], color=BAND, linewidth=1, alpha=0.4)
            ax.update_datalim([(0, u.min()), (0, u.max())])
            _profile_axes(ax, field, name)
        else:
            moving.append(_snapshot(ax, field, u[0], colours := _colours(u), animated=True))
            _colour_bar([ax], colours, name)
    grid[0].set_title(" ", fontsize=10)  # leaves room for the clock
    clock = grid[0].text(0, 1.02, "", transform=grid[0].transAxes, fontsize=10, color=GREY, animated=True)
    canvas, frames, tell = FigureCanvasAgg(figure), [], progress.get()
    canvas.draw()
    background, moments = canvas.copy_from_bbox(figure.bbox), _evenly(field.times, MOST_FRAMES)
    decimals = max(0, 2 - int(np.floor(np.log10(field.problem.span or 1))))
    for i in moments:
        canvas.restore_region(background)
        for artist, u in zip(moving, fields.values(), strict=True):
            artist.set_data(*((field.x, u[i]) if flat else (u[i].T,)))
            figure.draw_artist(artist)
        clock.set_text(f"t = {field.times[i]:.{decimals}f}")
        figure.draw_artist(clock)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())[..., :3].copy()))
        if tell:
            tell(len(frames), len(moments))
    if form == "gif":  # one palette for all frames, so that nothing flickers
        sample = Image.fromarray(np.concatenate([np.asarray(frames[i]) for i in (0, len(frames) // 2, -1)]))
        palette = sample.quantize(255, Image.Quantize.MAXCOVERAGE)
        frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
        entries = np.reshape(palette.getpalette() or [], (-1, 3))
        entries[np.asarray(frames[0])[0, 0]] = 255  # the page stays white
        for frame in frames:
            frame.putpalette(entries.ravel().tolist())
    frames[0].save(file, form, save_all=True, append_images=frames[1:], duration=FRAME_MS, loop=0)


def _fields(field: "Field") -> dict[str, np.ndarray]:
    return {name: field.frames[0, :, i] for i, name in enumerate(field.equation.species[:MOST_SPECIES])}


def _figure(field: "Field", size: tuple[float, float], dpi: int) -> Figure:
    figure = Picture(size, dpi=dpi, layout="constrained", facecolor="white")
    paths = field.problem.paths or 1
    title = repr(field.equation) + f": the first of {paths:,} paths" * (paths > 1)
    figure.suptitle(title, x=0.01, ha="left", color=INK, fontsize=11, parse_math=False)
    return figure


def _aspect(field: "Field") -> float:
    width, height = field.problem.space.lengths
    return float(np.clip(height / width, 0.3, 2))


def _evenly(times: np.ndarray, count: int) -> np.ndarray:
    """The indices of at most so many times, nearest to evenly spaced ones."""
    return np.unique(np.rint(np.interp(np.linspace(times[0], times[-1], count), times, np.arange(len(times))))).astype(
        int
    )


def _colours(u: np.ndarray) -> ScalarMappable:
    """Diverging about 0 for a field of both signs. The rarest extremes are left to saturate."""
    sample = u[:: max(1, u.size // 2**20)]
    low, high = np.quantile(sample, [0.001, 0.999])
    if not high - low > 0.01 * np.ptp(u):
        low, high = u.min(), u.max()
    if min(-low, high) > 0.1 * max(-low, high):
        return ScalarMappable(Normalize(-max(-low, high), max(-low, high)), "RdBu_r")
    margin = 0 if high - low > 1e-12 * abs(high) else abs(high) / 10 or 1
    return ScalarMappable(Normalize(low - margin, high + margin), "magma")


def _space_and_time(ax: Axes, field: "Field", u: np.ndarray, colours: ScalarMappable) -> None:
    """Rows are interpolated to even times, so that uneven ones are drawn to scale."""
    times = field.times
    place = np.interp(np.linspace(times[0], times[-1], min(8 * len(times), MOST_ROWS)), times, np.arange(len(times)))
    below, share = place.astype(int), (place % 1)[:, None]
    rows = (1 - share) * u[below] + share * u[np.minimum(below + 1, len(times) - 1)]
    extent = (*_edges(field.x), times[0], times[-1] if field.problem.span else times[0] + 1)
    _image(ax, rows, extent, colours, aspect="auto")
    ax.set(xlabel="x", ylabel="t")


def _snapshot(ax: Axes, field: "Field", u: np.ndarray, colours: ScalarMappable, **style: Any) -> Any:
    assert field.y is not None
    ax.set(xlabel="x", ylabel="y")
    ax.set_box_aspect(_aspect(field))
    return _image(ax, u.T, (*_edges(field.x), *_edges(field.y)), colours, aspect="auto", **style)


def _edges(x: np.ndarray) -> tuple[float, float]:
    return -x[1] / 2, x[-1] + x[1] / 2


def _image(ax: Axes, rows: np.ndarray, extent: Any, colours: ScalarMappable, **style: Any) -> Any:
    ax.spines[:].set_visible(False)
    ax.tick_params(labelsize=8, colors=GREY)
    smooth: dict[str, Any] = {"interpolation": "spline16", "interpolation_stage": "data", "norm": colours.norm}
    return ax.imshow(rows, colours.cmap, origin="lower", extent=extent, **smooth, **style)


def _profile_axes(ax: Axes, field: "Field", name: str) -> None:
    ax.autoscale_view()
    ax.set(xlabel="x", xlim=(0, field.problem.space.lengths[0]))
    ax.set_ylabel(name, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(GREY)
    ax.tick_params(labelsize=8, colors=GREY)


def _colour_bar(axes: Any, colours: ScalarMappable, name: str) -> None:
    bar = axes[0].figure.colorbar(colours, ax=list(axes), pad=0.015, aspect=25, shrink=0.9)
    bar.set_label(name, parse_math=False)
    bar.outline.set_visible(False)
    bar.ax.tick_params(labelsize=8, colors=GREY)
