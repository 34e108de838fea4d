"""Plans for masses on fixed nodes.

Steps are extrapolated to a length of zero, as for continuous observation. The error in space shows against a lattice
that is both narrower and coarser; if that is too large, each of the two is tried alone, to find what must improve.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.laws import RunLaws
from zakai.core.run import Run
from zakai.errors import AccuracyError
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.model.feynman_kac import bind
from zakai.numerics.chunking import CHUNKS
from zakai.numerics.extrapolation import LEVELS, WINDOW
from zakai.numerics.trees import take
from zakai.selection.fitness import Fitness, Population, number, undefined
from zakai.selection.kernels import Leap, Matrix, Step
from zakai.selection.landscape import heights
from zakai.selection.lattice import Lattice, Shifts
from zakai.selection.laws import bumps, independent, log_density
from zakai.selection.masses import Masses, Signs
from zakai.selection.refuges import refuges
from zakai.selection.task import Figures, Found, Task, largest, limit, mixed, worst
from zakai.transitions.time_grid import subdivide

COARSER = 0.78
PACE = 0.6

SHIFTS = np.array([0.5, 0.25, 0.375])
"""In cells along each axis, so that neither an axis nor a diagonal keeps its place among the nodes."""

WORK = {False: 1e9, True: 5e9}
"""Nodes × steps × their cost in all the runs, without and with a tol of the user's. A unit is about 20 ns."""

DENSE = 6200
"""The most nodes for work on all pairs of them."""


class TooLarge(Exception):
    """The next run would pass a limit."""


class Swept(NamedTuple):
    run: Run
    figures: Figures
    signs: Signs  # at every step
    rims: np.ndarray


def solve(task: Task) -> Found:
    best = None
    try:
        for found in Planner(task).attempts():
            best = found if best is None or found.error <= best.error else best
            if best.error <= task.tol:
                return best
    except TooLarge as stop:
        if best is None:
            raise AccuracyError(f"{stop} Try a looser tol, a shorter time, or method='moran'.") from None
        return best._replace(failure_reason=str(stop))
    assert best is not None
    return best


class Planner:
    def __init__(self, task: Task) -> None:
        self.task, self.work = task, 0.0
        self.lattice = None if task.mutation.finite else _first_lattice(task)
        self.rows = subdivide(task.rows, 1 if task.mutation.generations else np.ceil(4 * task.rows.dt / task.span))

    def attempts(self) -> Iterator[Found]:
        task = self.task
        # Selection alone at a fixed fitness, and generations, have no error in time.
        still = task.mutation.noise is task.mutation.kernel is None and not task.mutation.diffuses
        exact = task.mutation.generations or still and task.fitness.linear and not task.fitness.timed
        while True:
            done, pieces = [self._settled()], [1]
            space, stop = self._space(done[0], 1), None
            while True:
                value, figures, time = limit(pieces, [swept.figures for swept in done])
                time = jax.tree.map(np.zeros_like, time) if exact else time
                if len(done) > 1 and self._error(time, figures) < task.tol / 2:
                    space = self._space(done[0], pieces[0])
                found = self._found(done[:WINDOW], value, figures, jax.tree.map(np.add, time, space))
                if np.isfinite(found.error):
                    yield found
                if not stop and self._error(space, figures) > task.tol / 2:
                    try:
                        self._improve(done[0], pieces[0])
                        break
                    except TooLarge as error:
                        stop = error
                if stop and self._error(time, figures) <= self._error(space, figures) < np.inf or exact:
                    raise stop or TooLarge("The lattice cannot be improved.")
                if pieces[0] == LEVELS[-1]:
                    raise TooLarge("The flow changes too abruptly in time.")
                pieces = [LEVELS[LEVELS.index(pieces[0]) + 1], *pieces[:WINDOW]]
                done = [self._sweep(done[0].run.kernel, pieces[0]), *done[:WINDOW]]

    def _settled(self) -> Swept:
        """A run whose steps are short enough to show the flow roughly, on a lattice that holds it."""
        task, faint = self.task, 0.02 * self.task.tol
        while True:
            swept, lattice = self._sweep(self._method(self.lattice), 1), self.lattice
            pace, growth = np.nan_to_num(swept.signs.pace), swept.figures.log_growth
            if not task.mutation.generations and pace.max() > PACE:
                self.rows = subdivide(self.rows, np.where(pace > 0.7 * PACE, np.ceil(1.4 * pace / PACE), 1))
                continue
            if (mass := np.nan_to_num(swept.signs.undefined)).max() > task.tol:
                raise undefined(swept.run.kernel.x[swept.signs.undefined_at[mass.argmax()]])  # type: ignore[attr-defined]
            heavy = np.nan_to_num(swept.rims).max(0) > faint
            if lattice is None or not (np.isfinite(growth).all() or heavy.any()):
                if not np.isfinite(growth).all():
                    raise AccuracyError(
                        f"The population dies out before t = {task.times[np.isfinite(growth).argmin()]:g}."
                    )
                return swept
            # Steps in the tails make noise that spreads, and that no wider lattice would hold.
            narrowest = np.nanmin(swept.figures.sd[1:], 0, initial=np.inf)
            finer = np.where(narrowest < 1e-3 * lattice.spacing, 1, np.clip(2.2 * lattice.spacing / narrowest, 1, 2))
            if heavy.any() or finer.max() > 1.3:
                self.lattice = lattice.changed(heavy * np.ceil(0.3 * lattice.count), np.where(finer > 1.3, finer, 1))
            elif task.mutation.kernel is not None and swept.signs.lost.max() > max(faint, 1e-10):
                self.lattice = lattice.changed(np.ceil(0.2 * lattice.count))
            elif (outwards := self._refuges(swept, lattice)).any():
                self.lattice = lattice.changed(outwards)
            else:
                return swept

    def _refuges(self, swept: Swept, lattice: Lattice) -> np.ndarray:
        """How many cells each end must move out, to hold every place where a faint tail might come to matter."""
        x = refuges(self.task, swept.figures)
        ends = np.stack([lattice.low - x.min(0, initial=np.inf), x.max(0, initial=-np.inf) - lattice.high])
        cells = ends / lattice.spacing + lattice.rim
        return np.where(cells > 0, np.ceil(cells + 0.08 * (lattice.count + cells)), 0)

    def _space(self, swept: Swept, pieces: int, narrower: bool = True, coarser: Any = True) -> Figures:
        lattice = self.lattice
        if lattice is None:
            return mixed([1, -1], [swept.figures] * 2)

        def change(check: Lattice, factor: float, floor: float = 0.0) -> Figures:
            other = self._sweep(replace(self._method(check), floor=floor), pieces)
            return largest(mixed([factor, -factor], [swept.figures, other.figures]))

        errors = change(lattice.changed(-lattice.rim * narrower, np.where(coarser, COARSER, 1)), 2, 1e-250 * narrower)
        if not np.any(coarser) or self._error(errors, swept.figures) < 1e-3 * self.task.tol:
            return errors
        # At a jump or a kink the error depends on its place within a cell, and a coarser lattice may well err alike.
        shifted = lattice._replace(low=lattice.low + coarser * SHIFTS[: self.task.dim] * lattice.spacing)
        return largest(errors, change(shifted, 2))

    def _improve(self, swept: Swept, pieces: int) -> None:
        lattice, dim = self.lattice, self.task.dim
        if lattice is None:
            raise TooLarge("The flow cannot be followed.")
        trials = [(True, False), *((False, np.arange(dim) == axis) for axis in range(dim))]
        errors = np.array([self._error(self._space(swept, pieces, *trial), swept.figures) for trial in trials])
        narrow, *coarse = errors >= min(self.task.tol / 4, errors.max())
        rims = swept.rims.max(0)
        outwards = (narrow and not any(coarse)) * (rims >= 1e-3 * rims.max()) * np.ceil(0.2 * lattice.count)
        better = lattice.changed(outwards, np.where(coarse, (1.7, 1.4, 1.3)[dim - 1], 1))
        self._shape(better)
        self.lattice = better

    def _shape(self, lattice: Lattice) -> tuple[int, ...]:
        if lattice.shape is None or np.prod(lattice.shape) > 3e6:
            cells = " × ".join(map(str, lattice.count))
            raise TooLarge(f"The population spreads too far for its finest features: it needs {cells} nodes or more.")
        return lattice.shape

    def _error(self, errors: Figures, figures: Figures) -> float:
        return worst(self._relative(errors, figures)[0])

    def _relative(self, errors: Figures, figures: Figures) -> tuple[Figures, Any]:
        """Also the times at which the law may be rough, and its energy shows it."""
        task, lattice = self.task, self.lattice
        floor = 1e-3 * np.ptp(task.mutation.types(), axis=0) if lattice is None else lattice.spacing
        found = task.relative(errors, figures, floor)
        smoothed = task.mutation.noise is not None and task.mutation.noise.all()
        rough = (lattice is not None) & ((task.times == task.times[0]) | (not smoothed))
        unknown = rough & (found.energy > min(1e3 * task.tol, 1e-4))
        return found._replace(energy=np.where(rough, 0, found.energy)), unknown

    def _found(self, done: list[Swept], value: np.ndarray, figures: Figures, errors: Figures) -> Found:
        relative, unknown = self._relative(errors, figures)
        laws: list[Any] = [RunLaws(swept.run, {}) for swept in done]
        lattice, method = self.lattice, laws[0].run.kernel

        def law(row: int) -> Law:
            masses = np.asarray(sum(weight * each[row].weights for weight, each in zip(value, laws, strict=True)))
            if lattice is None:
                return Atoms(method.x if self.task.dim > 1 else method.x[:, 0], np.maximum(masses, 0))
            return lattice.law(masses, method.shape)

        return Found(figures._replace(energy=np.where(unknown, np.nan, figures.energy)), errors, worst(relative), law)

    def _method(self, lattice: Lattice | None) -> Masses:
        """A check has the shape of the lattice that it checks, and so its compiled code."""
        task, mutation, kernel = self.task, self.task.mutation, self.task.mutation.kernel
        make = partial(Masses, fk=bind(mutation.system, {}), fitness=task.fitness)
        if lattice is None or self.lattice is None:
            x = mutation.types()
            return make(mutation=mutation, x=x, used=np.ones(len(x), bool), start=_on_types(task.initial, x))
        shape = self._shape(self.lattice)
        (x, used), spectrum = lattice.nodes(shape), _spectrum(task.fitness, lattice, shape)
        steps = independent(kernel.law, task.dim) if isinstance(kernel, Step) else None
        if len(x) > DENSE and (kernel and not steps or _pairs(task.fitness, spectrum)):
            raise TooLarge(
                f"The jumps or the fitness work on all pairs of nodes, and {len(x):,} are too many for that."
            )
        if kernel is not None:
            kernel = Shifts.of(steps, lattice, shape) if steps else Matrix(_dense(kernel, x) * lattice.spacing.prod())
        start, mutation = lattice.masses(task.initial, shape), replace(mutation, kernel=kernel)
        return make(shape=shape, mutation=mutation, lattice=lattice, x=x, used=used, start=start, spectrum=spectrum)

    def _sweep(self, method: Any, pieces: int) -> Swept:
        task, nodes, mutation = self.task, len(method.x), self.task.mutation
        cost = (1 + sum(method.shape) / 200) * (1 + 8 * (mutation.kernel is not None) + 50 * mutation.diffuses)
        cost += 0 if task.fitness.linear else 10 + nodes / 3 * _pairs(task.fitness, method.spectrum)
        self.work += (500 + nodes * cost) * len(self.rows.t) * pieces
        if self.work > WORK[task.strict]:
            raise TooLarge(f"The flow needs more than {len(self.rows.t) * pieces:,} steps on {nodes:,} nodes.")
        run = Run(method, subdivide(self.rows, pieces), CHUNKS[nodes < 30_000])
        # Laws are computed on demand. By then a function that is not `Traced` may read other values.
        info = run.infos({}, snapshots=mutation.diffuses or not task.fitness.linear)
        (rest, signs, rims), real = info.diagnostics, run.row_steps
        figures = take(Figures._make([info.mean, info.sd, *rest, np.cumsum(info.loglik)]), real)
        return Swept(run, figures, signs, rims)


def _first_lattice(task: Task) -> Lattice:
    """It holds the initial law and one jump, with room for the first mutation."""
    mutation, (centres, widths) = task.mutation, bumps(task.initial, task.dim)
    noise = np.zeros(task.dim) if mutation.noise is None else mutation.noise
    if mutation.diffuses:
        noise = np.linalg.norm(mutation.system.diffusion(jnp.asarray(centres[0]), task.times[0], {}), axis=1)
    early = np.append(task.times[task.times > task.times[0]] - task.times[0], 0)[0]
    # The law spreads freely until the first report, or until selection holds it.
    radii = np.geomspace(1e-6, 0.5, 60)[:, None] * noise * np.sqrt(early)
    probes = centres[0] + np.multiply.outer([0, -1, 1], radii[:, None] * np.eye(task.dim))
    rates = heights(task.fitness, probes, task.times[0], Population(centres[[0, 0]], np.full(2, 0.5)))
    with np.errstate(invalid="ignore"):
        widths = np.maximum(widths, (radii * (abs(rates - rates[0]).max(0) * radii**2 < noise**2 / 8)).max(0))
    if (kernel := mutation.kernel) is not None:
        step = isinstance(kernel, Step)
        law = kernel.law if step else kernel.function(jnp.asarray(centres[0]))
        ends, spreads = bumps(law, task.dim)
        centres = np.concatenate([centres, ends + step * centres[0]])
        widths = np.concatenate([widths, spreads + step * 1e-9 * abs(ends)])
    reach = (np.sqrt(2 * np.log(100 / task.tol)) + 1) * widths
    low, high = (centres - reach).min(0), (centres + reach).max(0)
    extent = np.where(high > low, high - low, np.where(low != 0, abs(low), 1))
    spacing = np.where(widths > 1e-6 * extent, widths, extent / 20).min(0) / (6, 2.8, 2.2)[task.dim - 1]
    middle, half = (low + high) / 2, np.maximum(extent / 2, 17 * spacing)
    return Lattice.between(middle - half, middle + half, spacing)


def _on_types(law: Any, types: np.ndarray) -> np.ndarray:
    listed = isinstance(law, Atoms) and np.array_equal(law.nodes.ravel(), types.ravel())
    return law.weights if listed else np.exp(log_density(law, types))


@jax.jit
def _dense(kernel: Step | Leap, x: Array) -> Array:
    return jnp.exp(jax.vmap(kernel.log_density, (0, None))(x, x))


def _pairs(fitness: Fitness, spectrum: Any) -> bool:
    return bool(fitness.interaction and spectrum is None) or not fitness.linear and fitness.pairwise


def _spectrum(fitness: Fitness, lattice: Lattice, shape: tuple[int, ...]) -> np.ndarray | None:
    """The interaction's Fourier transform, if moving both x and y across the lattice leaves it as it is."""
    if fitness.interaction is None:
        return None
    offsets = np.meshgrid(*(np.fft.fftfreq(2 * size, 1 / (2 * size)) for size in shape), indexing="ij")
    offsets = np.clip(np.stack(offsets, -1).reshape(-1, len(shape)), 1 - lattice.count, lattice.count - 1)
    places = np.random.default_rng(0).uniform(lattice.low, lattice.high, offsets.shape)
    here, there = (np.asarray(_between(fitness, y + offsets * lattice.spacing, y)) for y in (0 * places, places))
    same = np.isfinite(here).all() and abs(here - there).max() <= 1e-12 * abs(here).max()
    return np.fft.rfftn(here.reshape([2 * size for size in shape])) if same else None


@partial(jax.jit, static_argnums=0)
def _between(fitness: Any, x: Array, y: Array) -> Array:
    return jax.vmap(lambda x, y: number(fitness.interaction(x, y)))(x, y)
