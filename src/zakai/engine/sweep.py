"""A run of a method over the data, driven from the host a chunk at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zakai.engine import lanes, programs
from zakai.engine.programs import scan as scan
from zakai.engine.programs import take as take
from zakai.engine.reversal import MEMORY, backwards, size_of
from zakai.methods.grid.nodes import OnNodes
from zakai.methods.method import Method, Report
from zakai.model.signals import BRANCH
from zakai.model.system import Values
from zakai.model.table import Rows

progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)
"""Called with (steps done, steps in all) during each pass over the data."""

crew: ContextVar[Any] = ContextVar("crew", default=None)
"""An `engine.shards.Crew`, while there are workers to share out the series among."""

BLOCK = 2**20
"""Steps that are packed into lanes at a time, if their notes are not kept."""

CHUNKS = (8, 64, 512, 4096, 32768)
"""Steps are padded to one of a few lengths, so that one more row compiles nothing new."""


class Chunk(NamedTuple):
    """What some consecutive steps found, as NumPy arrays."""

    steps: slice
    method: Method  # prepared
    report: Report
    notes: Any
    filtered: Any  # beside a smoother's notes, the filter's


@dataclass(frozen=True, eq=False)
class Run:
    """A method at one resolution, with the steps that it takes through the data."""

    method: Method
    rows: Rows
    longest: int = 4096  # steps in a chunk, which bounds memory
    smoothed: bool = False  # moments and notes are those of the law given all rows
    origin: Any = None  # that of a stream's `Problem`
    like: int = 0  # `stacked` is padded as for so many steps, so that the shards of a run share their programs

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

    def begin(self, params: Values, count: int = 1) -> tuple["Run", Method, Any]:
        """The run as it is swept, its prepared method and its first state, in so many lanes."""
        if self.rows.inserted is None:  # so that a forecast runs the filter's programs
            self = replace(self, rows=self.rows._replace(inserted=np.zeros(len(self.rows.t), bool)))
        found: Any = self, *programs.begin(self.method, params, take(self.rows, 0), count)
        return self.origin.resume(*found) if self.origin else found

    def chunks(self, params: Values, notes: bool = False) -> Iterator[Chunk]:
        """Sweep from the host: forwards for the filter, and from the last chunk to the first for the smoother."""
        count, blocks = self._lanes(4 * self.longest * lanes.backend().room if notes else BLOCK, notes)
        self, method, state = self.begin(params, count)
        done, total = 0, len(self.rows.t)
        sweep = self._alone if count == 1 else partial(self._abreast, count, blocks)
        for steps, found in sweep(method, state, notes):
            yield Chunk(steps, method, *found)
            if tell := progress.get():
                tell(done := done + steps.stop - steps.start, total)

    def shared(self, job: Callable[["Run", Values], Any], params: Values) -> list[tuple[slice, Any]] | None:
        """What workers get from `job` on stretches of whole series, in order; None if it is not for them."""
        return workers.map(job, self, params) if (workers := crew.get()) and self.restarts else None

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
        for steps, report in self._reports(params, notes):
            found = found or jax.tree.map(lambda a: np.empty((len(self.rows.t), *a.shape[1:]), a.dtype), report)
            for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(report), strict=True):
                whole[steps] = part
        assert found is not None
        return found

    def gathered(self, params: Values, steps: np.ndarray) -> Report:
        """The reports of these steps alone, each with the loglik and the doubt of all since the one before."""
        sums, moments = np.zeros((2, len(steps))), np.zeros((2, len(steps), self.method.system.dim))
        for part, report in self._reports(params, False):
            owner = np.searchsorted(steps, np.arange(part.start, part.stop))
            sums[:, owner[0] : owner[-1] + 1] += [
                np.bincount(owner - owner[0], a) for a in (report.loglik, report.doubt)
            ]
            held = steps[owner] == np.arange(part.start, part.stop)
            moments[:, owner[held]] = report.mean[held], report.sd[held]
        return Report(sums[0], moments[0], moments[1], sums[1])

    def traced(self, params: Values) -> Report:
        """`reports` as one differentiable program."""
        rows, places = self.stacked
        # A custom derivative cannot close over NumPy's arrays.
        method, rows = jax.tree.map(jnp.asarray, (self.method, rows))
        return take(programs.through(method, params, rows, self.restarts), places)

    @cached_property
    def stacked(self) -> tuple[Rows, Any]:
        """The rows for `through`, and where their reports will be."""
        places: Any
        rows, places = self.rows, slice(len(self.rows.t))
        if (width := self._lanes(len(rows.t), False)[0]) > 1:
            rows, places = lanes.pack(rows, width)
        depth = len(rows.t)
        if self.like:
            depth = -(-depth * self.like // len(self.rows.t))
            depth += -depth % 2 ** max(depth.bit_length() - 3, 3)
        count = -(-depth // self._depth(width))
        size = -(-depth // count)
        return jax.tree.map(lambda a: a.reshape(count, size, *a.shape[1:]), pad(rows, count * size)), places

    def _reports(self, params: Values, notes: bool) -> Iterator[tuple[slice, Report]]:
        if (shards := self.shared(partial(Run.reports, notes=notes), params)) is None:
            yield from ((chunk.steps, chunk.report) for chunk in self.chunks(params, notes))
        last = None
        for steps, report in shards or ():
            yield steps, (report := report if last is None else self.method.continued(report, last))
            last = take(report, -1)

    def _lanes(self, block: int, bounded: bool) -> tuple[int, list[slice]]:
        """How many there are, and the blocks of steps that are packed together. A `bounded` one may not grow."""
        most = self.restarts and self.method.lanes(lanes.backend() is lanes.CPU)
        if most <= 1 or bounded and lanes.lengths(self.rows.first).max() > block:
            return 1, []
        blocks = lanes.cuts(self.rows.first, block)
        return lanes.best_count(self.rows.first, blocks, min(most, self.longest * lanes.backend().room // 8)), blocks

    def _depth(self, count: int) -> int:
        """The most steps in a chunk of so many lanes."""
        return self.longest if count == 1 else self.longest * lanes.backend().room // count

    @property
    def _size(self) -> int:
        return min(max(size for size in CHUNKS if size <= max(64, 2 * len(self.rows.t))), self.longest)

    def _piece(self, start: int, size: int) -> tuple[slice, Rows]:
        steps = slice(start, min(start + size, len(self.rows.t)))
        return steps, pad(take(self.rows, steps), size)

    def _alone(self, method: Method, state: Any, notes: bool) -> Iterator[tuple[slice, Any]]:
        for steps, found in (self._backwards if self.smoothed else self._forwards)(method, state, notes):
            yield steps, take(jax.device_get(found), slice(steps.stop - steps.start))

    def _abreast(
        self, count: int, blocks: list[slice], method: Method, state: Any, notes: bool
    ) -> Iterator[tuple[slice, Any]]:
        """`_alone` on each block's lanes, put back in order."""
        way = -1 if self.smoothed else 1
        for block in blocks[::way]:
            rows, places = lanes.pack(take(self.rows, block), count)
            packed = replace(self, rows=rows, longest=min(self._depth(count), 2 * CHUNKS[1]))
            found = join([part for _, part in packed._alone(method, state, notes)][::way])
            found = jax.tree.map(lambda a: a.reshape(a.shape[0] * count, *a.shape[2:]), found)
            size = self.longest if notes else len(places)
            for start in range(0, len(places), size)[::way]:
                own = places[start : start + size]
                yield slice(block.start + start, block.start + start + len(own)), take(found, own)

    def _forwards(self, method: Method, state: Any, notes: bool) -> Iterator[tuple[slice, Any]]:
        # Needless notes are never fetched, and on a short table cost less than a second program for the laws.
        room = 2**24 if isinstance(method, OnNodes) else 2**20  # a grid's step takes far longer than writing its note
        cheap = self.rows.t.size <= 4096 and self._size * size_of(state) < room
        if BRANCH in method.system.inputs:
            state = method.in_lane(state)
            state = programs.Forked(state, state, np.zeros(self.rows.t.shape[1:]))
        for start in range(0, len(self.rows.t), self._size):
            steps, rows = self._piece(start, self._size)
            state, report, kept = programs.advance(method, state, rows, self.restarts, notes or cheap)
            yield steps, (report, kept if notes else None, None)

    def _backwards(self, method: Method, state: Any, notes: bool) -> Iterator[tuple[slice, Any]]:
        for size in (self._size, *(size for size in CHUNKS[::-1] if size < self._size)):
            bulk = size_of(programs.remember.eval_shape(method, state, self._piece(0, size)[1], self.restarts)[1])
            if bulk <= MEMORY:
                break

        def advance(state: Any, start: int) -> tuple[Any, Any]:
            steps, rows = self._piece(start, size)
            state, memory = programs.remember(method, state, rows, self.restarts)
            return state, (steps, rows, memory)

        later = (method.silence if self.rows.t.ndim == 1 else jax.vmap(method.silence))(state)
        for steps, rows, memory in backwards(advance, state, range(0, len(self.rows.t), size), max(1, MEMORY // bulk)):
            report, smoothed, _ = memory
            # No law is given a row that is impossible or undefined. The filter's laws stand, to show the planner why.
            if np.isfinite(report.loglik).all():
                later, report, smoothed = programs.recall(method, later, rows, *memory)
            yield steps, (report, smoothed, memory[1]) if notes else (report, None, None)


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
