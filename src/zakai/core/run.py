"""A run of a kernel over the data, driven from the host a chunk of steps at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from zakai.core import batching, scan
from zakai.core.checkpoint import Checkpoint
from zakai.core.checkpointing import MEMORY, backwards, size_of
from zakai.core.kernel import Kernel, Resumable, Smoother, StepInfo
from zakai.core.progress import progress
from zakai.core.substeps import WHOLE, Substeps
from zakai.model.continuous_observation import BRANCH
from zakai.model.table import Steps, pad
from zakai.model.terms import Values
from zakai.numerics.chunking import CHUNKS, chunk_for
from zakai.numerics.trees import PyTree, join, take

T = TypeVar("T")

BLOCK = 2**20
"""Steps that are packed into a batch at a time, if their snapshots are not kept."""

BATCHED_CHUNK = 128
"""The most steps of each series in a chunk of a batch."""

SHORT, NEEDLESS_BYTES = 4096, {False: 2**20, True: 2**24}
"""On a table of so few steps, writing so many bytes of snapshots that nobody fetches costs less than compiling a second
program that leaves them out. There may be more if the kernel has `slow_steps`."""


class Workers(Protocol):
    """Other threads or processes, among which a run's series can be shared out."""

    def map(self, job: Callable[["Run", Values], T], run: "Run", params: Values) -> list[tuple[slice, T]] | None:
        """The job's result on each stretch of whole series, in order; None if the run is too short to share."""


worker_pool: ContextVar[Workers | None] = ContextVar("worker_pool", default=None)


class Chunk(NamedTuple):
    """What some consecutive steps found, as NumPy arrays."""

    steps: slice
    kernel: Kernel  # prepared
    info: StepInfo
    snapshots: PyTree  # None unless they were asked for
    filtered: PyTree  # beside a smoother's snapshots, the filter's


Found = tuple[StepInfo, PyTree, PyTree]
"""The last three fields of a `Chunk`."""


@dataclass(frozen=True, eq=False)
class Run:
    """A kernel, and the steps that it takes through the data. Nothing is computed until it is given parameters."""

    kernel: Kernel
    rows: Steps  # the table's, and any that the solver has put between them
    longest: int = 4096  # steps in a chunk, which bounds memory
    smoothed: bool = False  # moments and snapshots are those of the law given all rows
    checkpoint: Checkpoint | None = None  # a stream's stored law, which stands in place of the prior
    substeps: Substeps = WHOLE  # how it would cross other gaps
    padded_as: int = 0  # `stacked` is padded as for so many steps, so that the shards of a run share their programs

    @cached_property
    def restarts(self) -> bool:
        """Whether there are several series."""
        return bool(self.rows.starts_series[1:].any())

    @cached_property
    def row_steps(self) -> np.ndarray:
        """The steps that are rows of the data."""
        return np.flatnonzero(self.rows.is_row)

    def row_of(self, step: int | np.integer) -> int:
        """The row of the data that a step leads to."""
        return int(np.searchsorted(self.row_steps, step))

    def steps_of(self, row: int) -> slice:
        """The steps that lead to a row of the data."""
        return slice(self.row_steps[row - 1] + 1 if row else 0, self.row_steps[row] + 1)

    def infos(self, params: Values, snapshots: bool = False) -> StepInfo:
        """Every step's info, as NumPy arrays. `snapshots` changes only which compiled program gives them."""
        found = None
        for steps, info in self._infos(params, snapshots):
            found = found or jax.tree.map(lambda a: np.empty((len(self.rows.t), *a.shape[1:]), a.dtype), info)
            for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(info), strict=True):
                whole[steps] = part
        assert found is not None
        return found

    def gathered(self, params: Values, steps: np.ndarray) -> StepInfo:
        """The infos of these steps alone, each with the loglik and the error floor of all since the one before."""
        loglik, error_floor = np.zeros((2, len(steps)))
        mean, sd = np.zeros((2, len(steps), self.kernel.fk.dim))
        for part, info in self._infos(params, False):
            numbers = np.arange(part.start, part.stop)
            owner = np.searchsorted(steps, numbers)
            owners = slice(owner[0], owner[-1] + 1)
            loglik[owners] += np.bincount(owner - owner[0], info.loglik)
            error_floor[owners] += np.bincount(owner - owner[0], info.error_floor)
            kept = steps[owner] == numbers
            mean[owner[kept]], sd[owner[kept]] = info.mean[kept], info.sd[kept]
        return StepInfo(loglik, mean, sd, error_floor)

    def traced(self, params: Values) -> StepInfo:
        """`infos` as one differentiable program."""
        chunks, places = self.stacked
        # A custom derivative cannot close over NumPy's arrays.
        kernel, chunks = jax.tree.map(jnp.asarray, (self.kernel, chunks))
        return take(scan.through(kernel, params, chunks, self.restarts), places)

    def chunks(self, params: Values, snapshots: bool = False) -> Iterator[Chunk]:
        """Go through the steps: forwards for the filter, and from the last chunk to the first for the smoother."""
        block = 4 * self.longest * batching.backend().room if snapshots else BLOCK
        width, blocks = self._batches(block, bounded=snapshots)
        run, kernel, state = self.begin(params, width)
        go = run._unbatched if width == 1 else partial(run._batched, width, blocks)
        done = 0
        for steps, found in go(kernel, state, snapshots):
            yield Chunk(steps, kernel, *found)
            done += steps.stop - steps.start
            if tell := progress.get():
                tell(done, len(run.rows.t))

    def in_order(self, params: Values, step: int = 0) -> Iterator[Chunk]:
        """Chunks with snapshots, forwards from the one that holds `step`. A smoother runs again when memory is full."""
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

    def begin(self, params: Values, width: int = 1) -> tuple["Run", Kernel, PyTree]:
        """The run as it is scanned, its prepared kernel, and its first state for a batch of so many series."""
        rows = self.rows
        if rows.inserted is None:  # so that a forecast runs the filter's programs
            rows = rows._replace(inserted=np.zeros(len(rows.t), bool))
        kernel, state = scan.begin(self.kernel, params, take(rows, 0), width)
        if self.checkpoint is not None:
            assert isinstance(kernel, Resumable)
            state = kernel.restore(state, self.checkpoint)
            rows = rows._replace(starts_series=np.zeros_like(rows.starts_series))
        return replace(self, rows=rows), kernel, state

    def shared(self, job: Callable[["Run", Values], T], params: Values) -> list[tuple[slice, T]] | None:
        """`Workers.map`, if there are workers and several series; else None."""
        workers = worker_pool.get()
        return workers.map(job, self, params) if workers and self.restarts else None

    @cached_property
    def stacked(self) -> tuple[Steps, slice | np.ndarray]:
        """The steps as chunks × steps for `scan.through`, and where their infos will be among its results."""
        places: slice | np.ndarray
        rows, places = self.rows, slice(len(self.rows.t))
        width, _ = self._batches(len(rows.t), bounded=False)
        if width > 1:
            rows, places = batching.pack(rows, width)
        length = len(rows.t)
        if self.padded_as:
            length = -(-length * self.padded_as // len(self.rows.t))
            length += -length % 2 ** max(length.bit_length() - 3, 3)  # one of four lengths in each doubling
        count = -(-length // self._longest_chunk(width))
        size = -(-length // count)
        return jax.tree.map(lambda a: a.reshape(count, size, *a.shape[1:]), pad(rows, count * size)), places

    def _infos(self, params: Values, snapshots: bool) -> Iterator[tuple[slice, StepInfo]]:
        shards = self.shared(partial(Run.infos, snapshots=snapshots), params)
        if shards is None:
            yield from ((chunk.steps, chunk.info) for chunk in self.chunks(params, snapshots))
            return
        last = None
        for steps, info in shards:
            if last is not None:
                info = self.kernel.continued(info, last)
            yield steps, info
            last = take(info, -1)

    def _batches(self, block: int, bounded: bool) -> tuple[int, list[slice]]:
        """How many series go side by side, and the blocks of steps that are packed together.

        A block has about so many steps. If `bounded`, a series that is longer than that rules out batching.
        """
        backend, starts = batching.backend(), self.rows.starts_series
        most = self.kernel.batch_size(backend is batching.CPU) if self.restarts else 1
        if most <= 1 or bounded and batching.lengths(starts).max() > block:
            return 1, []
        blocks = batching.cuts(starts, block)
        return batching.best_count(starts, blocks, min(most, self.longest * backend.room // CHUNKS[0])), blocks

    def _longest_chunk(self, width: int) -> int:
        return self.longest if width == 1 else self.longest * batching.backend().room // width

    def _piece(self, start: int, size: int) -> tuple[slice, Steps]:
        steps = slice(start, min(start + size, len(self.rows.t)))
        return steps, pad(take(self.rows, steps), size)

    def _unbatched(self, kernel: Kernel, state: PyTree, snapshots: bool) -> Iterator[tuple[slice, Found]]:
        for steps, found in (self._backwards if self.smoothed else self._forwards)(kernel, state, snapshots):
            yield steps, take(jax.device_get(found), slice(steps.stop - steps.start))

    def _batched(
        self, width: int, blocks: list[slice], kernel: Kernel, state: PyTree, snapshots: bool
    ) -> Iterator[tuple[slice, Found]]:
        """Run each block as a batch, and put its results back in the order of the steps."""
        way = -1 if self.smoothed else 1
        for block in blocks[::way]:
            rows, places = batching.pack(take(self.rows, block), width)
            packed = replace(self, rows=rows, longest=min(self._longest_chunk(width), BATCHED_CHUNK))
            found = join([part for _, part in packed._unbatched(kernel, state, snapshots)][::way])
            found = jax.tree.map(lambda a: a.reshape(a.shape[0] * width, *a.shape[2:]), found)
            size = self.longest if snapshots else len(places)
            for start in range(0, len(places), size)[::way]:
                own = places[start : start + size]
                yield slice(block.start + start, block.start + start + len(own)), take(found, own)

    def _forwards(self, kernel: Kernel, state: PyTree, snapshots: bool) -> Iterator[tuple[slice, Found]]:
        size = chunk_for(len(self.rows.t), self.longest)
        cheap = self.rows.t.size <= SHORT and size * size_of(state) < NEEDLESS_BYTES[kernel.slow_steps]
        if BRANCH in kernel.fk.inputs:
            state = kernel.for_batch(state)
            state = scan.Forked(state, state, np.zeros(self.rows.t.shape[1:]))
        for start in range(0, len(self.rows.t), size):
            steps, rows = self._piece(start, size)
            state, info, kept = scan.advance(kernel, state, rows, self.restarts, snapshots or cheap)
            yield steps, (info, kept if snapshots else None, None)

    def _backwards(self, kernel: Kernel, state: PyTree, snapshots: bool) -> Iterator[tuple[slice, Found]]:
        assert isinstance(kernel, Smoother)
        size, stored_bytes = self._storable_chunk(kernel, state)

        def forward(state: PyTree, start: int) -> tuple[PyTree, PyTree]:
            steps, rows = self._piece(start, size)
            state, stored = scan.forward_store(kernel, state, rows, self.restarts)
            return state, (steps, rows, stored)

        message = (kernel.backward_init if self.rows.t.ndim == 1 else jax.vmap(kernel.backward_init))(state)
        starts = range(0, len(self.rows.t), size)
        for steps, rows, stored in backwards(forward, state, starts, max(1, MEMORY // stored_bytes)):
            info, filtered, _ = stored
            smoothed = filtered
            # No law is given a row that is impossible or undefined. The filter's laws stand, to show the solver why.
            if np.isfinite(info.loglik).all():
                message, info, smoothed = scan.backward(kernel, message, rows, *stored)
            yield steps, (info, smoothed, filtered) if snapshots else (info, None, None)

    def _storable_chunk(self, kernel: Smoother, state: PyTree) -> tuple[int, int]:
        """The length of a chunk whose store fits in memory, and the bytes that it takes."""
        usual = chunk_for(len(self.rows.t), self.longest)
        for size in (usual, *(size for size in CHUNKS[::-1] if size < usual)):
            _, stored = scan.forward_store.eval_shape(kernel, state, self._piece(0, size)[1], self.restarts)
            if size_of(stored) <= MEMORY:
                break
        return size, size_of(stored)
