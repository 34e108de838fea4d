"""Share out a run's series among the workers of a `concurrent.futures.Executor`.

The plan is made here, and only its runs travel. So the plan, the draws and the result are those of one machine,
however many workers there are. A worker keeps what it has been sent under the hash of its bytes: the equations stay one
object there and compile once, and a task that names rows which the worker lacks comes back to be sent with them.
"""

import hashlib
import pickle
import sys
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import jax

from zakai.core.batching import cuts
from zakai.core.progress import progress
from zakai.core.run import Run, worker_pool
from zakai.errors import ExecutorError, InputError, ModelError, ZakaiError
from zakai.extras import missing
from zakai.model.terms import Values
from zakai.numerics.precision import float64
from zakai.numerics.trees import take

Job = Callable[[Run, Values], Any]

FEWEST, MOST, LONGEST = 8, 64, 2**18
"""Shards of a run, as far as its series allow; and the steps past which there are more."""

GRACE = 20.0
"""Seconds for which a Dask cluster may be without workers."""

LOCAL = "--host 127.0.0.1 --dashboard-address 127.0.0.1:0"
"""Without both, Dask listens on every interface."""

KEPT = 2**30
"""Bytes that a worker keeps."""


@contextmanager
def sharing(executor: Any, rows: int) -> Iterator[None]:
    """Inside the block, runs over a table of so many rows go to an executor or a Dask client, if there is one."""
    token = worker_pool.set(None if executor is None else WorkerPool(executor, rows))
    try:
        yield
    finally:
        worker_pool.reset(token)


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """A client of the Dask scheduler at this address, if there is one."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise missing("dask", "A scheduler needs Dask") from None
    try:
        client = Client(address, timeout=GRACE / 2, set_as_default=False)
    except Exception as error:
        raise ExecutorError(
            f"No Dask scheduler answers at {address!r} ({_brief(error)}). Start one, as with `dask scheduler "
            f"{LOCAL}`, and give the address that it prints."
        ) from None
    with client:
        yield client


class Shard:
    """A stretch of whole series, as a run of its own."""

    def __init__(self, steps: slice, run: Run) -> None:
        self.steps, self.run = steps, run

    def parcels(self) -> list[bytes]:
        """The kernel's equations, its arrays and the rows, which each change more seldom than a task."""
        leaves, shape = jax.tree.flatten(self.run.kernel)
        return [_equations(shape), pickle.dumps(jax.device_get(leaves)), pickle.dumps(self.run.rows)]

    @cached_property
    def names(self) -> list[bytes]:
        return [hashlib.sha256(parcel).digest() for parcel in self.parcels()]


class WorkerPool:
    """An executor, and what it has been sent."""

    def __init__(self, executor: Any, rows: int) -> None:
        self.client = _dask_client(executor)
        self.executor = executor.get_executor() if executor is self.client else executor
        if not isinstance(self.executor, Executor):
            raise InputError(f"executor is {executor!r:.60}: give a concurrent.futures.Executor or a Dask client.")
        self.address = self.client and self.client.scheduler and self.client.scheduler.address
        self.rows, self._sent = rows, set[bytes]()
        self._shards: WeakKeyDictionary[Run, list[Shard]] = WeakKeyDictionary()

    def map(self, job: Job, run: Run, params: Values) -> list[tuple[slice, Any]] | None:
        """`Run.shared`. A solver's trials on a few of the rows are quicker here."""
        if len(run.rows.t) <= min(run.longest, self.rows / FEWEST):
            return None
        if run not in self._shards:
            self._shards[run] = _split(run)
        shards, found, done = self._shards[run], {}, 0
        waiting: dict[Future[Any], Shard] = {}
        try:
            for shard in shards:
                waiting[self._submit(job, shard, params, self._sent)] = shard
            while waiting:
                for future in self._finished(waiting):
                    shard = waiting.pop(future)
                    if (answer := future.result()) is None:
                        waiting[self._submit(job, shard, params, set())] = shard
                        continue
                    found[shard], done = answer, done + len(shard.run.rows.t)
                    if tell := progress.get():
                        tell(done, len(run.rows.t))
        except (ZakaiError, MemoryError):
            raise
        except (Exception, CancelledError) as error:
            if self.client is not None:
                self._workers()
            # Only a task that could not be unpacked points to what the workers have installed.
            unknown = isinstance(error, ImportError | AttributeError | TypeError | pickle.UnpicklingError)
            advice = " Each needs this version of zakai, and every module that the model's functions come from."
            raise ExecutorError(f"The workers failed ({_brief(error)}).{advice * unknown}") from error
        finally:
            for future in waiting:
                future.cancel()
        self._sent.update(name for shard in shards for name in vars(shard).get("names", ()))
        return [(shard.steps, found[shard]) for shard in shards]

    def _submit(self, job: Job, shard: Shard, params: Values, known: set[bytes]) -> Future[Any]:
        run = shard.run
        if isinstance(self.executor, ThreadPoolExecutor):
            return self.executor.submit(_do, job, run, params)
        pairs = () if known.issuperset(shard.names) else zip(shard.names, shard.parcels(), strict=True)
        parcels = {name: parcel for name, parcel in pairs if name not in known}
        # Dask would look inside any other argument, and take two equal tasks for one.
        settings = {name: getattr(run, name) for name in ("longest", "smoothed", "padded_as")}
        order = job, params, settings, shard.names, parcels, uuid.uuid4()
        return self.executor.submit(_serve, pickle.dumps(order))

    def _finished(self, waiting: Any) -> set[Future[Any]]:
        """Wait for a task. Dask would wait for ever for a worker."""
        staffed = time.monotonic()
        while not (done := wait(waiting, GRACE / 20, FIRST_COMPLETED).done):
            if self.client is None or self._workers():
                staffed = time.monotonic()
            elif time.monotonic() - staffed > GRACE:
                raise ExecutorError(
                    f"The Dask scheduler at {self.address} has had no workers for {GRACE:g} s. Start some, as with "
                    f"`dask worker {self.address} {LOCAL}`."
                )
        return done

    def _workers(self) -> int:
        """How many the Dask scheduler has, if it is still there."""
        with suppress(Exception):  # a lost connection has errors of many kinds
            if self.client.status == "running":
                return len(self.client.nthreads(callback_timeout=GRACE))
        at = f" at {self.address}" * bool(self.address)
        raise ExecutorError(f"The Dask scheduler{at} has closed or no longer answers, or its client was closed.")


def _split(run: Run) -> list[Shard]:
    steps = len(run.rows.t)
    pieces = cuts(run.kernel.starts(run.rows), min(max(steps / MOST, min(run.longest, steps / FEWEST)), LONGEST))
    kernel, shards, longest = run.kernel, [], max(piece.stop - piece.start for piece in pieces)
    for piece in pieces:
        rows = take(run.rows, piece)
        padded_as = longest if longest <= 4 * len(rows.t) else len(rows.t)
        shards.append(Shard(piece, Run(kernel, rows, run.longest, run.smoothed, padded_as=padded_as)))
        kernel = kernel.after(rows)
    return shards


def _dask_client(executor: Any) -> Any:
    """The client that was given, or whose executor was."""
    if (dask := sys.modules.get("distributed")) is None:
        return None
    if isinstance(executor, dask.cfexecutor.ClientExecutor):
        return executor._client  # it need not be the current one, and nothing public names it
    return executor if isinstance(executor, dask.Client) else None


@lru_cache(maxsize=64)
def _equations(shape: Any) -> bytes:
    """A kernel without its arrays. Pickling it again might give other bytes, and then workers would compile again."""
    import cloudpickle

    try:
        return cloudpickle.dumps(shape.unflatten([0] * shape.num_leaves))
    except Exception as error:
        raise ModelError(
            f"The model cannot be sent to other processes ({_brief(error)}). Let its functions use only numbers, "
            "arrays and other functions, or give a ThreadPoolExecutor."
        ) from None


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(":. ")


# What follows runs on a worker.

_lock = threading.Lock()
_kept: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()


def _do(job: Job, run: Run, params: Values) -> Any:
    return Context().run(float64(job), run, params)


@float64
def _serve(order: bytes) -> Any:
    """The job's result, or None if a parcel is missing."""
    job, params, settings, names, parcels, _ = pickle.loads(order)
    with _lock:
        for name in parcels.keys() - _kept.keys():
            _kept[name] = pickle.loads(parcels[name]), len(parcels[name])
        if not _kept.keys() >= set(names):
            return None
        equations, leaves, rows = (_kept[name][0] for name in names)
        for name in names:
            _kept.move_to_end(name)
        while len(_kept) > len(names) and sum(size for _, size in _kept.values()) > KEPT:
            _kept.popitem(last=False)
    return _do(job, Run(jax.tree.unflatten(jax.tree.structure(equations), leaves), rows, **settings), params)
