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

from zakai.core import batching, scan
from zakai.core.checkpoint import Checkpoint
from zakai.core.checkpointing import MEMORY, backwards, size_of
from zakai.core.kernel import Kernel, StepInfo
from zakai.core.progress import progress
from zakai.core.substeps import WHOLE, Substeps
from zakai.model.continuous_observation import BRANCH
from zakai.model.table import Steps, pad
from zakai.model.terms import Values
from zakai.numerics.chunking import CHUNKS, chunk_for
from zakai.numerics.trees import join, take

worker_pool: ContextVar[Any] = ContextVar("crew", default=None)
"""An `core.workers.Crew`, while there are workers to share out the series among."""

BLOCK = 2**20
"""Steps that are packed into lanes at a time, if their notes are not kept."""


class Chunk(NamedTuple):
    """What some consecutive steps found, as NumPy arrays."""

    steps: slice
    kernel: Kernel  # prepared
    info: StepInfo
    snapshots: Any
    filtered: Any  # beside a smoother's notes, the filter's


@dataclass(frozen=True, eq=False)
class Run:
    """A method at one resolution, with the steps that it takes through the data."""

    kernel: Kernel
    rows: Steps
    longest: int = 4096  # steps in a chunk, which bounds memory
    smoothed: bool = False  # moments and notes are those of the law given all rows
    checkpoint: Checkpoint | None = None  # a stream's stored law, which stands in place of the prior
    substeps: Substeps = WHOLE  # how it would cross other gaps
    like: int = 0  # `stacked` is padded as for so many steps, so that the shards of a run share their programs

    @cached_property
    def restarts(self) -> bool:
        return bool(self.rows.starts_series[1:].any())

    @cached_property
    def row_steps(self) -> np.ndarray:
        """The steps that are rows of the data."""
        return np.flatnonzero(self.rows.is_row)

    def row_of(self, step: Any) -> int:
        """The row of the data that a step leads to."""
        return int(np.searchsorted(self.row_steps, step))

    def steps_of(self, row: int) -> slice:
        """The steps that lead to a row of the data."""
        return slice(self.row_steps[row - 1] + 1 if row else 0, self.row_steps[row] + 1)

    def begin(self, params: Values, count: int = 1) -> tuple["Run", Any, Any]:
        """The run as it is swept, its prepared method and its first state, in so many lanes."""
        if self.rows.inserted is None:  # so that a forecast runs the filter's programs
            self = replace(self, rows=self.rows._replace(inserted=np.zeros(len(self.rows.t), bool)))
        kernel, state = scan.begin(self.kernel, params, take(self.rows, 0), count)
        if self.checkpoint is None:
            return self, kernel, state
        going = self.rows._replace(starts_series=np.zeros_like(self.rows.starts_series))
        return replace(self, rows=going), kernel, kernel.restore(state, self.checkpoint)

    def chunks(self, params: Values, snapshots: bool = False) -> Iterator[Chunk]:
        """Sweep from the host: forwards for the filter, and from the last chunk to the first for the smoother."""
        count, blocks = self._lanes(4 * self.longest * batching.backend().room if snapshots else BLOCK, snapshots)
        self, kernel, state = self.begin(params, count)
        done, total = 0, len(self.rows.t)
        sweep = self._alone if count == 1 else partial(self._batched, count, blocks)
        for steps, found in sweep(kernel, state, snapshots):
            yield Chunk(steps, kernel, *found)
            if tell := progress.get():
                tell(done := done + steps.stop - steps.start, total)

    def shared(self, job: Callable[["Run", Values], Any], params: Values) -> list[tuple[slice, Any]] | None:
        """What workers get from `job` on stretches of whole series, in order; None if it is not for them."""
        return workers.map(job, self, params) if (workers := worker_pool.get()) and self.restarts else None

    def in_order(self, params: Values, step: int = 0) -> Iterator[Chunk]:
        """Chunks with notes, forwards from the one that holds `step`. A smoother sweeps again when memory is full."""
        if not self.smoothed:
            yield from (chunk for chunk in self.chunks(params, snapshots=True) if chunk.steps.stop > step)
            return
        while step < len(self.rows.t):
            held: deque[Chunk] = deque()
            for chunk in self.chunks(params, snapshots=True):
                if held and len(held) * 2 * size_of(chunk.snapshots) > MEMORY:
                    held.pop()
                held.appendleft(chunk)
                if chunk.steps.start <= step:
                    break
            step = held[-1].steps.stop
            yield from held

    def infos(self, params: Values, snapshots: bool = False) -> StepInfo:
        """Every step's report. `snapshots` changes only which compiled program gives them."""
        found = None
        for steps, info in self._infos(params, snapshots):
            found = found or jax.tree.map(lambda a: np.empty((len(self.rows.t), *a.shape[1:]), a.dtype), info)
            for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(info), strict=True):
                whole[steps] = part
        assert found is not None
        return found

    def gathered(self, params: Values, steps: np.ndarray) -> StepInfo:
        """The reports of these steps alone, each with the loglik and the doubt of all since the one before."""
        sums, moments = np.zeros((2, len(steps))), np.zeros((2, len(steps), self.kernel.fk.dim))
        for part, info in self._infos(params, False):
            owner = np.searchsorted(steps, np.arange(part.start, part.stop))
            sums[:, owner[0] : owner[-1] + 1] += [
                np.bincount(owner - owner[0], a) for a in (info.loglik, info.error_floor)
            ]
            held = steps[owner] == np.arange(part.start, part.stop)
            moments[:, owner[held]] = info.mean[held], info.sd[held]
        return StepInfo(sums[0], moments[0], moments[1], sums[1])

    def traced(self, params: Values) -> StepInfo:
        """`infos` as one differentiable program."""
        rows, places = self.stacked
        # A custom derivative cannot close over NumPy's arrays.
        kernel, rows = jax.tree.map(jnp.asarray, (self.kernel, rows))
        return take(scan.through(kernel, params, rows, self.restarts), places)

    @cached_property
    def stacked(self) -> tuple[Steps, Any]:
        """The rows for `through`, and where their reports will be."""
        places: Any
        rows, places = self.rows, slice(len(self.rows.t))
        if (width := self._lanes(len(rows.t), False)[0]) > 1:
            rows, places = batching.pack(rows, width)
        depth = len(rows.t)
        if self.like:
            depth = -(-depth * self.like // len(self.rows.t))
            depth += -depth % 2 ** max(depth.bit_length() - 3, 3)
        count = -(-depth // self._depth(width))
        size = -(-depth // count)
        return jax.tree.map(lambda a: a.reshape(count, size, *a.shape[1:]), pad(rows, count * size)), places

    def _infos(self, params: Values, snapshots: bool) -> Iterator[tuple[slice, StepInfo]]:
        if (shards := self.shared(partial(Run.infos, snapshots=snapshots), params)) is None:
            yield from ((chunk.steps, chunk.info) for chunk in self.chunks(params, snapshots))
        last = None
        for steps, info in shards or ():
            yield steps, (info := info if last is None else self.kernel.continued(info, last))
            last = take(info, -1)

    def _lanes(self, block: int, bounded: bool) -> tuple[int, list[slice]]:
        """How many there are, and the blocks of steps that are packed together. A `bounded` one may not grow."""
        most = self.restarts and self.kernel.batch_size(batching.backend() is batching.CPU)
        if most <= 1 or bounded and batching.lengths(self.rows.starts_series).max() > block:
            return 1, []
        blocks = batching.cuts(self.rows.starts_series, block)
        return batching.best_count(
            self.rows.starts_series, blocks, min(most, self.longest * batching.backend().room // 8)
        ), blocks

    def _depth(self, count: int) -> int:
        """The most steps in a chunk of so many lanes."""
        return self.longest if count == 1 else self.longest * batching.backend().room // count

    @property
    def _size(self) -> int:
        return chunk_for(len(self.rows.t), self.longest)

    def _piece(self, start: int, size: int) -> tuple[slice, Steps]:
        steps = slice(start, min(start + size, len(self.rows.t)))
        return steps, pad(take(self.rows, steps), size)

    def _alone(self, kernel: Kernel, state: Any, snapshots: bool) -> Iterator[tuple[slice, Any]]:
        for steps, found in (self._backwards if self.smoothed else self._forwards)(kernel, state, snapshots):
            yield steps, take(jax.device_get(found), slice(steps.stop - steps.start))

    def _batched(
        self, count: int, blocks: list[slice], kernel: Kernel, state: Any, snapshots: bool
    ) -> Iterator[tuple[slice, Any]]:
        """`_alone` on each block's lanes, put back in order."""
        way = -1 if self.smoothed else 1
        for block in blocks[::way]:
            rows, places = batching.pack(take(self.rows, block), count)
            packed = replace(self, rows=rows, longest=min(self._depth(count), 2 * CHUNKS[1]))
            found = join([part for _, part in packed._alone(kernel, state, snapshots)][::way])
            found = jax.tree.map(lambda a: a.reshape(a.shape[0] * count, *a.shape[2:]), found)
            size = self.longest if snapshots else len(places)
            for start in range(0, len(places), size)[::way]:
                own = places[start : start + size]
                yield slice(block.start + start, block.start + start + len(own)), take(found, own)

    def _forwards(self, kernel: Kernel, state: Any, snapshots: bool) -> Iterator[tuple[slice, Any]]:
        # Needless notes are never fetched, and on a short table cost less than a second program for the laws.
        room = 2**24 if kernel.slow_steps else 2**20
        cheap = self.rows.t.size <= 4096 and self._size * size_of(state) < room
        if BRANCH in kernel.fk.inputs:
            state = kernel.for_batch(state)
            state = scan.Forked(state, state, np.zeros(self.rows.t.shape[1:]))
        for start in range(0, len(self.rows.t), self._size):
            steps, rows = self._piece(start, self._size)
            state, info, kept = scan.advance(kernel, state, rows, self.restarts, snapshots or cheap)
            yield steps, (info, kept if snapshots else None, None)

    def _backwards(self, kernel: Any, state: Any, snapshots: bool) -> Iterator[tuple[slice, Any]]:
        for size in (self._size, *(size for size in CHUNKS[::-1] if size < self._size)):
            bulk = size_of(scan.forward_store.eval_shape(kernel, state, self._piece(0, size)[1], self.restarts)[1])
            if bulk <= MEMORY:
                break

        def advance(state: Any, start: int) -> tuple[Any, Any]:
            steps, rows = self._piece(start, size)
            state, memory = scan.forward_store(kernel, state, rows, self.restarts)
            return state, (steps, rows, memory)

        later = (kernel.backward_init if self.rows.t.ndim == 1 else jax.vmap(kernel.backward_init))(state)
        for steps, rows, memory in backwards(advance, state, range(0, len(self.rows.t), size), max(1, MEMORY // bulk)):
            info, smoothed, _ = memory
            # No law is given a row that is impossible or undefined. The filter's laws stand, to show the planner why.
            if np.isfinite(info.loglik).all():
                later, info, smoothed = scan.backward(kernel, later, rows, *memory)
            yield steps, (info, smoothed, memory[1]) if snapshots else (info, None, None)
