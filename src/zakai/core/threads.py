"""Independent jobs on threads. Compiled code releases Python's lock, and one run seldom fills more than a core."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from threading import Event
from typing import TypeVar

import jax

from zakai.core.progress import progress
from zakai.core.run import worker_pool
from zakai.numerics.cpu import available_cores
from zakai.numerics.precision import on_cpu

S = TypeVar("S")
T = TypeVar("T")


def cores() -> int:
    """How many jobs may run at once: one, if an accelerator or an executor does the work."""
    if not on_cpu() or worker_pool.get():
        return 1
    return available_cores()


def thread_map(job: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """`job` on each item. The first shows its progress. After an error or an interrupt, runs stop early."""
    if min(cores(), len(items)) <= 1:
        return [job(item) for item in items]
    ended, tell, device = Event(), progress.get(), jax.config.jax_default_device  # type: ignore[attr-defined]

    def run(index: int) -> T:
        def watch(done: int, total: int) -> None:
            if ended.is_set():
                raise CancelledError
            if tell and not index:
                tell(done, total)

        progress.set(watch)
        with jax.enable_x64(True), jax.default_device(device):  # JAX's settings belong to a thread
            return job(items[index])

    pool = ThreadPoolExecutor(cores())
    try:
        return [future.result() for future in [pool.submit(copy_context().run, run, i) for i in range(len(items))]]
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
