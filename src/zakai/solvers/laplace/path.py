"""The search for the mode of a path, on the host. It takes any window of one series, so it can follow the rows."""

from copy import copy
from typing import NamedTuple

import jax
import numpy as np

from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps, pad
from zakai.numerics.trees import PyTree, join, take
from zakai.solvers.laplace import newton
from zakai.solvers.laplace.newton import CostToGo, Expansion, Line, Stage
from zakai.transitions import noise_form
from zakai.transitions.noise_form import Affine, NoiseForm

ITERATIONS = 100
"""Of Newton's method. From a good start it takes 3 to 15."""

ARMIJO, SHORTEST_SHARE = 0.2, 1e-5
"""A step is halved until the cost falls by this share of what was foreseen, but not below this share of itself."""

FLAT = 1e-9
"""A fall in the cost that is lost in its rounding. So near the mode, whole steps are taken on trust."""

STIFFEST = 2.0
"""Rate × the length of a stage at the coarsest level. Each half is then well within the stability of Runge–Kutta."""

ENTRIES = 2**25
"""Of stages × (states + noises)². A path takes about 16 bytes for each, and up to four are held."""

MANY_STATES = 20
"""With more, the exact expansion takes several times as long as Gauss and Newton's, which is then worth compiling."""

AFFINE_CHUNK = 64
"""Stages in one call for their matrices."""


class Window(NamedTuple):
    """The stages from `low` up to `high`, within one series. The state at its start stays where it is."""

    low: int
    high: int


class Path:
    """A line through all the stages, with its `expansion` where one has been made. Both change in place."""

    def __init__(self, fk: FeynmanKac, steps: Steps, parts: np.ndarray) -> None:
        """With no noise, through the steps cut into so many parts each. Its states are found by the first `climb`."""
        self.form, self.steps, self.parts = NoiseForm(fk), steps, parts
        self.stages = noise_form.stages(steps, parts)
        count, d, m = len(self.stages.t), fk.dim, self.form.noises
        self.linear = self._matrices()
        self.line = Line(*(np.zeros((count, *shape)) for shape in ((d,), (m,), (d,), (d,), ())))
        self.expansion = Expansion(
            CostToGo(*(np.zeros((count, *shape)) for shape in ((), (d,), (d, d)))),
            newton.Control(*(np.zeros((count, *shape)) for shape in ((m,), (m, d), (m, m), (m, m)))),
            decrement=np.zeros(count),
            slope=np.zeros((count, d, d + m)),
            jump=np.zeros((count, d, d)) if fk.has_after_row else None,
        )
        self.convex = False  # the last climb ended with the expansion that it wanted
        self._chunk = 32 if d <= MANY_STATES else 8  # stages in a call: those that pad it still take time to write

    @property
    def series(self) -> list[np.ndarray]:
        """For each series, the stage of its prior and then the stage that follows each row."""
        firsts = np.flatnonzero(self.stages.starts_series)
        ends = np.flatnonzero(self.stages.is_row) + 1
        own = np.split(ends, np.searchsorted(ends, firsts[1:], "right"))
        return [np.append(first, rest) for first, rest in zip(firsts, own, strict=True)]

    @property
    def wholes(self) -> list[Window]:
        """A window for each series."""
        return [Window(edges[0], edges[-1]) for edges in self.series]

    def middles(self) -> np.ndarray:
        """The state that each series' prior gives for the path's noise, (series, states)."""
        return self._forward(Window(0, len(self.stages.t)), 0.0).end[self.stages.starts_series]

    def loglik(self) -> np.ndarray:
        """Laplace's value for each series, once it has been climbed whole."""
        return -self.expansion.cost_to_go.value[self.stages.starts_series]

    def at(self, fk: FeynmanKac) -> "Path":
        """A copy, as a start for other parameter values."""
        other = copy(self)
        other.line, other.expansion = jax.tree.map(np.copy, (self.line, self.expansion))
        if fk.params != self.form.fk.params:
            other.form = NoiseForm(fk)
            other.linear = other._matrices()
        return other

    def halved(self) -> "Path":
        """A start with stages half as long. Two halves share the noise of the whole, and the first its feedback."""
        finer = Path(self.form.fk, self.steps, 2 * self.parts)
        counts = 1 + (self.stages.dt > 0)
        first = np.cumsum(counts) - counts
        finer.line.u[:] = np.repeat(self.line.u / np.sqrt(counts)[:, None], counts, 0)
        finer.line.start[first] = self.line.start
        finer.expansion.control.gain[first] = self.expansion.control.gain * np.sqrt(counts)[:, None, None]
        return finer

    def cost(self, window: Window) -> float:
        return self.line.cost[slice(*window)].sum()

    def cost_to_go(self, stage: int, end: int) -> CostToGo:
        """From this stage to the end of the window that was climbed. A copy, since the expansion changes in place."""
        if stage == end:
            return CostToGo.zero(self.form.fk.dim)
        return CostToGo(*map(np.copy, take(self.expansion.cost_to_go, stage)))

    def saved(self, window: Window) -> PyTree:
        """What `restore` needs to undo any change within the window."""
        return jax.tree.map(np.copy, take((self.line, self.expansion), slice(*window)))

    def restore(self, window: Window, saved: PyTree) -> None:
        _put((self.line, self.expansion), slice(*window), saved)

    def climb(self, window: Window, decrement: float, quick: bool = False) -> bool:
        """Go to the mode given the window's rows, until a step would gain less than `decrement`. False if it fails.

        The expansion there is exact if the cost is convex, and otherwise Gauss and Newton's. A `quick` climb in
        many states takes theirs in any case.
        """
        own, rough = slice(*window), quick and self.form.fk.dim > MANY_STATES
        self.expansion.control.step[own] = 0
        if not self._step(window, 0.0, np.inf):
            return False
        share, last_gain = 1.0, np.inf
        for left in reversed(range(ITERATIONS)):
            # Far from the mode, as a short step shows, the exact expansion is seldom convex or better.
            self.convex = (share == 1 or not left) and self._backward(window, None if rough else True)
            if not (self.convex or self._backward(window, None if rough else False)):
                return False
            gain, cost = self.expansion.decrement[own].sum(), self.cost(window)
            flat = gain < FLAT * (1 + abs(cost))
            if gain < decrement and share < 1:
                share = 1.0
                continue
            if gain < decrement or not left or (flat and gain > last_gain / 2):
                break
            share, last_gain = 1.0, gain
            while not self._step(window, share, np.inf if flat else cost - ARMIJO * share * gain):
                if (share := share / 2) < SHORTEST_SHARE:
                    return bool(gain < 1)  # the mode lies at a kink
        return bool(gain < 1)

    def _step(self, window: Window, share: float, ceiling: float) -> bool:
        """Take this share of Newton's step, if the cost is then below the ceiling."""
        line = self._forward(window, share)
        if not (-np.inf < line.cost.sum() < ceiling and np.isfinite(line.end).all()):
            return False
        _put(self.line, slice(*window), line)
        return True

    def _forward(self, window: Window, share: float) -> Line:
        control, found = self.expansion.control, []
        x = self.line.after[window.low - 1]
        for low in range(*window, self._chunk):
            index, stages = self._padded(low, window.high)
            x, line = _forward(self.form, stages, control.step[index], control.gain[index], x, share)
            found.append([np.asarray(part)[: window.high - low] for part in line])
        return Line(*map(np.concatenate, zip(*found, strict=True)))

    def _backward(self, window: Window, exact: bool | None) -> bool:
        """Expand the cost about the line. False if it is not convex, which leaves the expansion spoilt."""
        later = CostToGo.zero(self.form.fk.dim)
        for low in range(*window, self._chunk)[::-1]:
            later, found = _backward(self.form, self._padded(low, window.high)[1], later, exact)
            if not all(np.isfinite(part).all() for part in map(np.asarray, later)):
                return False
            _put(self.expansion, slice(low, min(low + self._chunk, window.high)), found)
        return True

    def _padded(self, low: int, high: int) -> tuple[np.ndarray, Stage]:
        numbers = np.arange(low, low + self._chunk)
        index = np.minimum(numbers, high - 1)
        return index, take(Stage(self.stages, self.linear, self.line), index)._replace(active=numbers < high)

    def _matrices(self) -> Affine | None:
        starts = range(0, len(self.stages.t), AFFINE_CHUNK)
        chunks = (pad(take(self.stages, slice(low, low + AFFINE_CHUNK)), AFFINE_CHUNK) for low in starts)
        return take(join([_affine(self.form, chunk) for chunk in chunks]), slice(len(self.stages.t)))


def first_parts(fk: FeynmanKac, steps: Steps, substeps: int | None) -> np.ndarray:
    """The stages in each step: `substeps` if given, or else enough for the drift at the middle of the prior."""
    ones = np.ones(len(steps.t), int)
    if NoiseForm(fk).exact:
        return ones
    if substeps:
        return substeps * ones
    priors = take(steps, steps.starts_series)
    middles = Path(fk, priors, ones[steps.starts_series]).middles()[np.cumsum(steps.starts_series) - 1]
    rates = np.nan_to_num(noise_form.rates(fk, steps, middles))
    return np.clip(np.ceil(rates * steps.dt / STIFFEST), 1, 2**31).astype(int)


def fits_in_memory(form: NoiseForm, parts: np.ndarray) -> bool:
    """Whether a few paths can be held that have so many stages in each step."""
    return parts.sum() * (form.fk.dim + form.noises + 4) ** 2 <= ENTRIES


def _put(tree: PyTree, index: slice, values: PyTree) -> None:
    """Write the first of the values into each array of the tree."""
    for whole, part in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        whole[index] = np.asarray(part)[: index.stop - index.start]


_forward, _backward = compiled()(newton.forward), compiled()(newton.backward)


@compiled()
def _affine(form: NoiseForm, stages: Steps) -> Affine | None:
    return jax.vmap(form.affine)(stages)
