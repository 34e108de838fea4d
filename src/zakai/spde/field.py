"""A solution at its times, and the forms that it can take."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.display.presented import Presented
from zakai.io.export import FORMAT_VERSION, Export
from zakai.io.outputs import TABLE_SUFFIXES, check_output, save_netcdf, writing
from zakai.spde.equations import Equation
from zakai.spde.problem import Problem

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

ANIMATION_SUFFIXES = (".gif", ".webp")


@dataclass(frozen=True, eq=False, repr=False)
class Field(Presented):
    """A solution on its grid, at each of the times.

    Attributes:
        steps: The number of time steps.
        error: A cautious estimate of the largest error of any value. With noise or fixed steps it is None.
        seed: The seed of the noise, if there is any.
    """

    problem: Problem
    frames: np.ndarray  # (paths, times, species, *points); one path stands for all if they are the same
    steps: int
    error: float | None = None
    seed: int | None = None

    @property
    def equation(self) -> Equation:
        return self.problem.equation

    @property
    def times(self) -> np.ndarray:
        """Of shape (times,)."""
        return self.problem.times

    @property
    def x(self) -> np.ndarray:
        """The grid's points along the first axis."""
        return self.problem.space.coordinates()[0]

    @property
    def y(self) -> np.ndarray | None:
        """Those along the second, or None in one dimension."""
        return self.problem.space.coordinates()[1] if self.problem.space.dim == 2 else None

    @property
    def values(self) -> np.ndarray:
        """The solution, of shape `([paths,] times, [species,] *grid)`."""
        return self.public(self.frames if len(self.equation.species) > 1 else self.frames[:, :, 0])

    def integral(self, f: Callable[..., np.ndarray] | None = None) -> "xr.DataArray":
        """The integral over the domain at each time.

        Args:
            f: A NumPy function f(u), or f(u, v, ...) of each species, that works point by point. By default the first
                species itself is integrated.

        Returns:
            An array over [path,] time.
        """
        space, fields = self.problem.space, self.frames.transpose(2, 0, 1, *range(3, self.frames.ndim))
        sums = ((fields[0] if f is None else f(*fields)) * space.cells()).sum(space.axes)
        return self.labelled({"integral": sums})["integral"]

    def public(self, array: np.ndarray) -> np.ndarray:
        """An array whose first axis is that of `frames`, with as many paths as were asked for."""
        paths = self.problem.paths
        if paths is None:
            return array[0]
        return array if len(array) == paths else np.broadcast_to(array, (paths, *array.shape[1:]))

    def labelled(self, arrays: dict[str, np.ndarray], **axes: np.ndarray) -> "xr.Dataset":
        """Arrays of shape (paths, times, *axes), with the facts of the run."""
        import xarray as xr

        coords = {"path": np.arange(1, self.problem.paths + 1)} if self.problem.paths else {}
        coords |= {"time": self.times, **axes}
        facts = {name: fact for name, fact in self._facts.items() if fact is not None}
        facts |= {"format_version": FORMAT_VERSION, "truncated": int(self.problem.truncated)}
        return xr.Dataset({name: (tuple(coords), self.public(a)) for name, a in arrays.items()}, coords, facts)

    def to_xarray(self) -> "xr.Dataset":
        """A variable for each species, over [path,] time, x [, y]."""
        axes = dict(zip("xy", self.problem.space.coordinates(), strict=False))
        return self.labelled({name: self.frames[:, :, i] for i, name in enumerate(self.equation.species)}, **axes)

    def to_dict(self) -> dict[str, Any]:
        """The facts of the run, and each species' mean, sd and range over the domain and the paths at the end."""
        space, last = self.problem.space, {}
        for name, u in zip(self.equation.species, self.frames[:, -1].swapaxes(0, 1), strict=True):
            shares, scale = np.broadcast_to(space.cells(), u.shape), abs(u).max() or 1.0
            mean = np.average(u, weights=shares)
            sd = scale * np.average(((u - mean) / scale) ** 2, weights=shares) ** 0.5
            last[name] = {"mean": float(mean), "sd": float(sd), "min": float(u.min()), "max": float(u.max())}
        sizes = {"points": list(space.points), "times": len(self.times), "paths": self.problem.paths or 1}
        return self._facts | sizes | {"until": float(self.times[-1]), "last": last}

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .nc; or as .csv or .parquet, with a row for each path, time and point."""
        if (path := Path(path)).suffix.lower() != ".nc":
            return super().save(path)
        check_output(path, TABLE_SUFFIXES)
        save_netcdf(self.to_xarray(), path)

    def animate(self, path: str | os.PathLike[str]) -> None:
        """The first path, as a .gif or .webp."""
        from zakai.spde.pictures import animate

        check_output(path := Path(path), ANIMATION_SUFFIXES)
        with writing(path) as file:
            animate(self, file, path.suffix[1:].lower())

    def __repr__(self) -> str:
        facts = self.to_dict()
        grid = " × ".join(map(str, facts["points"])) + " points" + " (truncated)" * self.problem.truncated
        paths = f", {facts['paths']:,} paths" * (facts["paths"] > 1)
        error = "" if self.error is None else f", error below {_rounded_up(self.error):.1e}"
        lines = [f"{self.equation}", f"{grid}{paths}, {self.steps:,} steps{error}"]
        for name, last in facts["last"].items():
            lines.append(
                f"{name} at t = {self.times[-1]:g}: mean {last['mean']:.4g}, sd {last['sd']:.4g}, "
                f"from {last['min']:.4g} to {last['max']:.4g}"
            )
        return "\n".join(lines)

    def _draw(self) -> "Figure":
        from zakai.spde.pictures import draw

        return draw(self)

    @property
    def _export(self) -> Export:
        dataset = self.to_xarray()
        names = list(map(str, dataset.coords))
        keys = np.meshgrid(*(dataset[name].values for name in names), indexing="ij")
        values = {name: dataset[name].values.ravel() for name in self.equation.species}
        return Export(dict(zip(names, map(np.ravel, keys), strict=True)), values, self._facts)

    @property
    def _facts(self) -> dict[str, Any]:
        problem = self.problem
        run = {"truncated": problem.truncated, "steps": self.steps, "error": self.error, "seed": self.seed}
        return {"equation": repr(problem.equation), "boundary": problem.space.boundary, **run}


def _rounded_up(x: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(x)) - 1) if x > 1e-300 else 1e-301
    return math.ceil(x / unit) * unit
