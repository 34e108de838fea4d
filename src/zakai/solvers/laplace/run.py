"""Laplace's approximation as a `Run`. It needs the whole path, so it does not go through the scan of a kernel."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from zakai.core.gradient import Differentiated
from zakai.core.kernel import StepInfo
from zakai.core.progress import progress
from zakai.core.run import Chunk, Run
from zakai.model.cache import compiled
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.matrices import UDFactor
from zakai.numerics.trees import Numbers, take
from zakai.solvers.kalman.gaussian_law import GaussianLaws
from zakai.solvers.laplace import traced
from zakai.solvers.laplace.gaussian import GaussianFilter, Twisted, smoother
from zakai.solvers.laplace.horizon import NoMode
from zakai.solvers.laplace.newton import Line
from zakai.solvers.laplace.path import Path
from zakai.transitions.noise_form import NoiseForm

T = TypeVar("T")

DECREMENT = 1e-12
"""To which the mode of a whole series is sought. Laplace's value errs by about the root of it."""

ROWS = 512
"""In a chunk."""


class Snapshot(NamedTuple):
    mean: Numbers
    P: UDFactor


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LaplaceKernel(GaussianLaws[None, Snapshot]):
    """It only reads snapshots."""


class Rows(NamedTuple):
    """At each row. All is NaN from a row that has no mode to the end of the table."""

    loglik: np.ndarray  # (rows,)
    mean: np.ndarray  # (rows, states)
    cov: np.ndarray  # (rows, states, states)


class Solved(NamedTuple):
    """At some parameter values."""

    path: Path  # climbed whole
    smoothed: Rows  # whose `loglik` are only the rows' shares of the cost
    filtered: Rows | None  # if the search went row by row

    @property
    def found(self) -> bool:
        return bool(np.isfinite(self.smoothed.loglik).all())


@dataclass(frozen=True, eq=False, kw_only=True)
class LaplaceRun(Differentiated):
    """Its steps are the table's rows. Unless it `filters`, it gives only the total and the smoothed laws."""

    steps: Steps  # that the stages divide
    parts: np.ndarray  # the stages in each
    level: int  # of `Halving`
    start: Path | None = None  # for the search. Without one, or if it leads nowhere, the search goes row by row
    filters: bool = False
    last: dict[tuple, Solved] = field(default_factory=dict)  # by its parameter values

    def solved(self, params: Values) -> Solved:
        if (key := tuple(params.items())) not in self.last:
            self.last.clear()
            with np.errstate(all="ignore"):
                self.last[key] = self._solve(params)
        return self.last[key]

    def blank(self, params: Values) -> Path:
        """A path through its stages, with no noise."""
        return Path(self.kernel.fk.with_params(params), self.steps, self.parts)

    def starting_at(self, params: Values) -> Self:
        """The run that searches from its mode at these values."""
        solved = self.solved(params)
        return replace(self, start=solved.path if solved.found else None)

    def filtering(self, smoothed: bool) -> Self:
        """The run that gives each row's own log-likelihood, and the filtered or the `smoothed` laws."""
        known = {key: solved for key, solved in self.last.items() if solved.filtered}
        return replace(self, start=None, filters=True, smoothed=smoothed, last=known)

    def chunks(self, params: Values, snapshots: bool = False) -> Iterator[Chunk]:
        path, smoothed, filtered = self.solved(params)
        loglik, mean, cov = filtered if filtered and self.filters else smoothed
        if self.smoothed:
            _, mean, cov = smoothed
        kernel, space = self.kernel.prepare(params), path.form.fk.space
        mean = np.clip(space.wrap(mean), space.low, space.high)
        info = StepInfo(loglik, mean, np.sqrt(abs(np.diagonal(cov, 0, 1, 2))), np.zeros(len(loglik)))
        for start in range(0, len(loglik), ROWS)[:: -1 if self.smoothed else 1]:
            rows = slice(start, min(start + ROWS, len(loglik)))
            laws = Snapshot(mean[rows], _factors(cov[rows])) if snapshots else None
            yield Chunk(rows, kernel, take(info, rows), laws, None)

    def shared(self, job: Callable[[Run, Values], T], params: Values) -> None:
        return None

    def traced(self, params: Values) -> StepInfo:
        path = self.start or self.solved(self.kernel.fk.params).path
        form = NoiseForm(self.kernel.fk.with_params(params))
        line, found = traced.settled(form, path.stages, path.line, path.expansion.control.gain, DECREMENT)
        onward = traced.log_evidence(form, path.stages, line, found.control.gain)
        loglik = _by_row(onward, path.stages, jnp)
        mean = line.end[path.stages.is_row]
        unsettled = jnp.where(found.decrement.sum() < DECREMENT**0.5, 0, jnp.inf)
        return StepInfo(loglik, mean, jnp.ones_like(mean), jnp.full(len(mean), unsettled))

    def slopes(self, params: Values) -> Values:
        path = self.solved(params).path
        form = NoiseForm(self.kernel.fk.with_params(jax.tree.map(np.float64, params)))
        return _slopes(form, path.stages, path.line, path.expansion.control.gain, path.convex).fk.params

    def _solve(self, params: Values) -> Solved:
        if self.start is not None:
            path = self.start.at(self.kernel.fk.with_params(params))
            if all(path.climb(window, DECREMENT) for window in path.wholes):
                return Solved(path, _smoothed(path), None)
        path = self.blank(params)
        filtered = _rows(path, GaussianFilter(path))
        if np.isnan(filtered.loglik).any():
            return Solved(path, filtered, filtered)
        for window in path.wholes:
            path.climb(window, DECREMENT)
        loglik = with_totals(filtered.loglik, path.loglik(), self.rows)
        return Solved(path, _smoothed(path), filtered._replace(loglik=loglik))


def with_totals(loglik: np.ndarray, totals: np.ndarray, rows: Steps) -> np.ndarray:
    """The rows' log-likelihoods, moved alike within each series so that they sum to its total.

    Rows that have no observation stay at zero.
    """
    series = np.cumsum(rows.starts_series) - 1
    loglik = np.where(rows.observed | np.isnan(loglik), loglik, 0)
    each = (totals - np.bincount(series, loglik)) / np.maximum(np.bincount(series, rows.observed), 1)
    return loglik + rows.observed * each[series]


def _rows(path: Path, laws: Iterable[Twisted]) -> Rows:
    """From the law after each row, up to any that has no mode."""
    count, dim, tell = int(path.stages.is_row.sum()), path.form.fk.dim, progress.get()
    total, mean, cov = (np.full((count, *shape), np.nan) for shape in ((), (dim,), (dim, dim)))
    with suppress(NoMode):
        for row, law in enumerate(laws):
            total[row], mean[row], cov[row] = law.log_mass, law.end_mean, law.end_cov
            if tell:
                tell(row + 1, count)
    starts_series = path.steps.starts_series[_firsts(path.steps)]
    return Rows(total - np.where(starts_series, 0, np.roll(total, 1)), mean, cov)


def _smoothed(path: Path) -> Rows:
    later = np.append(np.cumsum(path.loglik()[::-1])[-2::-1], 0)[np.cumsum(path.stages.starts_series) - 1]
    loglik = _by_row(later - path.expansion.cost_to_go.value, path.stages, np)
    return _rows(path, smoother(path))._replace(loglik=loglik)


def _by_row(onward: Numbers, stages: Steps, xp: Numbers) -> Numbers:
    """Each row's part of a sum over the stages, from the sum from each stage onwards."""
    return -xp.diff(xp.append(onward[_firsts(stages)], 0))


def _firsts(steps: Steps) -> np.ndarray:
    """The first step that leads to each row."""
    return np.append(0, np.flatnonzero(steps.is_row)[:-1] + 1)


def _factors(cov: np.ndarray) -> UDFactor:
    """Of a stack of covariances, by the eigenvectors of their correlations."""
    cov = np.nan_to_num(cov)
    sd = np.sqrt(abs(np.diagonal(cov, 0, 1, 2)))
    unit = np.where(sd > 0, sd, 1)
    values, vectors = np.linalg.eigh(cov / unit[:, :, None] / unit[:, None])
    D: Numbers = np.where(values > 1e-14, values, 0)
    return UDFactor(vectors.mT * sd[:, None], D, 0 * D)


@compiled()
def _slopes(form: NoiseForm, stages: Steps, line: Line, gain: Numbers, exact: bool) -> NoiseForm:
    return jax.grad(lambda form: traced.log_evidence(form, stages, line, gain, exact)[0])(form)
