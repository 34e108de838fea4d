"""The one loop over rows that every method shares."""

from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zakai.engine.reversal import MEMORY, backwards, size_of
from zakai.methods.method import Method, Report
from zakai.model.system import Values
from zakai.model.table import Rows
from zakai.numerics.guarded import KEEP_CHOICES

progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)
"""Called with (steps done, steps in all) during each pass over the data."""

CHUNKS = (8, 64, 512, 4096, 32768)
"""Steps are padded to one of a few lengths, so that one more row compiles nothing new."""


def scan(
    method: Method, state: Any, rows: Rows, restarts: bool, tilt: Any = None, tilts: Any = None
) -> tuple[Any, Report, Any]:
    """Carry `state` through `rows`; returns it with each step's report and note.

    With `restarts`, every `first` step begins from the prior. Without, `state` already is the prior. If given,
    `tilt(state, tilts[k])` changes each predicted law.
    """

    def step(state: Any, inputs: tuple[Rows, Any, Any]) -> tuple[Any, Any]:
        row, terms, factors = inputs
        if restarts:
            state = method.restart(state, row)
        state = method.predict(state, terms)
        state, note = method.update(tilt(state, factors) if tilt else state, terms)
        return (state if method.system.after_row is None else method.after_row(state, terms)), note

    terms = jax.vmap(method.terms)(rows)
    state, notes = lax.scan(step, state, (rows, terms, tilts))
    return state, jax.vmap(method.report)(notes, terms), notes


class Chunk(NamedTuple):
    """What some consecutive steps found, as NumPy arrays."""

    steps: slice
    method: Method  # prepared
    report: Report
    notes: Any
    filtered: Any  # beside a smoother's notes, the filter's


@dataclass(frozen=True)
class Run:
    """A method at one resolution, with the steps that it takes through the data."""

    method: Method
    rows: Rows
    longest: int = 4096  # steps in a chunk, which bounds memory
    smoothed: bool = False  # moments and notes are those of the law given all rows

    @cached_property
    def restarts(self) -> bool:
        return bool(self.rows.first[1:].any())

    @cached_property
    def real(self) -> np.ndarray:
        """The steps that are rows of the data."""
        return np.flatnonzero(self.rows.real)

    def row_of(self, step: Any) -> int:
        """The row of the data that a step leads to."""
        return int(np.searchsorted(self.real, step))

    def steps_of(self, row: int) -> slice:
        """The steps that lead to a row of the data."""
        return slice(self.real[row - 1] + 1 if row else 0, self.real[row] + 1)

    def chunks(self, params: Values, notes: bool = False) -> Iterator[Chunk]:
        """Sweep from the host: forwards for the filter, and from the last chunk to the first for the smoother."""
        method, state = _begin(self.method, params, take(self.rows, 0))
        done, total = 0, len(self.rows.t)
        for steps, found in (self._backwards if self.smoothed else self._forwards)(method, state, notes):
            report, kept, filtered = take(jax.device_get(found), slice(steps.stop - steps.start))
            yield Chunk(steps, method, report, kept, filtered)
            if tell := progress.get():
                tell(done := done + len(report.loglik), total)

    def in_order(self, params: Values, step: int = 0) -> Iterator[Chunk]:
        """Chunks with notes, forwards from the one that holds `step`. A smoother sweeps again when memory is full."""
        if not self.smoothed:
            yield from (chunk for chunk in self.chunks(params, notes=True) if chunk.steps.stop > step)
            return
        while step < len(self.rows.t):
            held: deque[Chunk] = deque()
            for chunk in self.chunks(params, notes=True):
                if held and len(held) * 2 * size_of(chunk.notes) > MEMORY:
                    held.pop()
                held.appendleft(chunk)
                if chunk.steps.start <= step:
                    break
            step = held[-1].steps.stop
            yield from held

    def reports(self, params: Values, notes: bool = False) -> Report:
        """Every step's report. `notes` changes only which compiled program gives them."""
        found = None
        for steps, _, report, _, _ in self.chunks(params, notes):
            found = found or jax.tree.map(lambda a: np.empty((len(self.rows.t), *a.shape[1:]), a.dtype), report)
            for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(report), strict=True):
                whole[steps] = part
        assert found is not None
        return found

    def gathered(self, params: Values, steps: np.ndarray) -> Report:
        """The reports of these steps alone, each with the loglik and the doubt of all since the one before."""
        sums, moments = np.zeros((2, len(steps))), np.zeros((2, len(steps), self.method.system.dim))
        for part, _, report, _, _ in self.chunks(params):
            owner = np.searchsorted(steps, np.arange(part.start, part.stop))
            sums[:, owner[0] : owner[-1] + 1] += [
                np.bincount(owner - owner[0], a) for a in (report.loglik, report.doubt)
            ]
            held = steps[owner] == np.arange(part.start, part.stop)
            moments[:, owner[held]] = report.mean[held], report.sd[held]
        return Report(sums[0], moments[0], moments[1], sums[1])

    def traced(self, params: Values) -> Report:
        """`reports` as one differentiable program. Its gradient recomputes each chunk rather than store them all."""
        steps = len(self.rows.t)
        method = jax.tree.map(jnp.asarray, self.method).prepare(params)
        state = method.init(take(self.rows, 0))
        count = -(-steps // self.longest)
        if count == 1:
            return scan(method, state, self.rows, self.restarts)[1]
        rows = pad(self.rows, count * -(-steps // count))
        advance = jax.checkpoint(lambda state, rows: scan(method, state, rows, self.restarts)[:2], policy=KEEP_CHOICES)
        _, reports = lax.scan(advance, state, jax.tree.map(lambda a: np.stack(np.split(a, count)), rows))
        return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:steps], reports)

    @property
    def _size(self) -> int:
        return min(max(size for size in CHUNKS if size <= max(64, 2 * len(self.rows.t))), self.longest)

    def _piece(self, start: int, size: int) -> tuple[slice, Rows]:
        steps = slice(start, min(start + size, len(self.rows.t)))
        return steps, pad(take(self.rows, steps), size)

    def _forwards(self, method: Method, state: Any, notes: bool) -> Iterator[tuple[slice, Any]]:
        for start in range(0, len(self.rows.t), self._size):
            steps, rows = self._piece(start, self._size)
            state, *found = _advance(method, state, rows, self.restarts, notes)
            yield steps, (*found, None)

    def _backwards(self, method: Method, state: Any, notes: bool) -> Iterator[tuple[slice, Any]]:
        for size in (size for size in CHUNKS[::-1] if size <= self._size):
            bulk = size_of(_remember.eval_shape(method, state, self._piece(0, size)[1], self.restarts)[1])
            if bulk <= MEMORY:
                break

        def advance(state: Any, start: int) -> tuple[Any, Any]:
            steps, rows = self._piece(start, size)
            state, memory = _remember(method, state, rows, self.restarts)
            return state, (steps, rows, memory)

        later = method.silence(state)
        for steps, rows, memory in backwards(advance, state, range(0, len(self.rows.t), size), max(1, MEMORY // bulk)):
            report, smoothed, _ = memory
            # No law is given a row that is impossible or undefined. The filter's laws stand, to show the planner why.
            if np.isfinite(report.loglik).all():
                later, report, smoothed = _recall(method, later, rows, *memory)
            yield steps, (report, smoothed, memory[1]) if notes else (report, None, None)


@jax.jit
def _begin(method: Method, params: Values, row: Rows) -> tuple[Method, Any]:
    method = method.prepare(params)
    return method, method.init(row)


@partial(jax.jit, static_argnames=("restarts", "notes"))
def _advance(method: Method, state: Any, rows: Rows, restarts: bool, notes: bool) -> tuple[Any, Report, Any]:
    state, reports, kept = scan(method, state, rows, restarts)
    return state, reports, kept if notes else None


@partial(jax.jit, static_argnames="restarts")
def _remember(method: Method, state: Any, rows: Rows, restarts: bool) -> tuple[Any, list[Any]]:
    state, *memory = method.remember(lambda state, *tilts: scan(method, state, rows, restarts, *tilts), state, rows)
    return state, memory


@jax.jit
def _recall(method: Method, later: Any, rows: Rows, report: Report, notes: Any, memo: Any) -> tuple[Any, Report, Any]:
    earlier, smoothed = method.recall(later, notes, memo, rows)
    found = jax.vmap(lambda note, row: method.report(note, method.terms(row)))(smoothed, rows)
    return earlier, method.revised(report, found), smoothed


def take(tree: Any, index: Any) -> Any:
    """Index every array of a tree along its first axis."""
    return jax.tree.map(lambda a: a[index], tree)


def join(trees: list[Any]) -> Any:
    """Concatenate like trees along their first axis."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def pad(rows: Rows, size: int) -> Rows:
    """Append steps that change nothing."""
    if size == len(rows.t):
        return rows
    padded = take(rows, np.minimum(np.arange(size), len(rows.t) - 1))
    for field, idle in ((padded.gap, 0), (padded.first, False), (padded.real, False), (padded.y, np.nan)):
        field[len(rows.t) :] = idle
    return padded
