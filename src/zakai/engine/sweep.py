"""The one loop over rows that every method shares."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zakai.methods.method import Method, Report
from zakai.model.system import Values
from zakai.model.table import Rows

progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)
"""Called with (steps done, steps in all) during each pass over the data."""

CHUNKS = (8, 64, 512, 4096, 32768)
"""Steps are padded to one of a few lengths, so that one more row compiles nothing new."""


def scan(method: Method, state: Any, rows: Rows, restarts: bool) -> tuple[Any, Report, Any]:
    """Carry `state` through `rows`; returns it with each step's report and note.

    With `restarts`, every `first` step begins from the prior. Without, `state` already is the prior.
    """

    def step(state: Any, inputs: tuple[Rows, Any]) -> tuple[Any, Any]:
        row, terms = inputs
        if restarts:
            state = method.restart(state, row)
        state, note = method.update(method.predict(state, terms), terms)
        return (state if method.system.after_row is None else method.after_row(state, terms)), note

    terms = jax.vmap(method.terms)(rows)
    state, notes = lax.scan(step, state, (rows, terms))
    return state, jax.vmap(method.report)(notes, terms), notes


@dataclass(frozen=True)
class Run:
    """A method at one resolution, with the steps that it takes through the data."""

    method: Method
    rows: Rows
    longest: int = 4096  # steps in a chunk, which bounds memory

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

    def chunks(self, params: Values, notes: bool = False) -> Iterator[tuple[Method, Report, Any]]:
        """Sweep from the host. Yields the prepared method, and each chunk's reports and notes as NumPy arrays."""
        steps = len(self.rows.t)
        size = min(max(size for size in CHUNKS if size <= max(64, 2 * steps)), self.longest)
        method, state = _begin(self.method, params, take(self.rows, 0))
        for start in range(0, steps, size):
            rows = pad(take(self.rows, slice(start, start + size)), size)
            state, *found = _advance(method, state, rows, self.restarts, notes)
            yield method, *take(jax.device_get(found), slice(steps - start))
            if tell := progress.get():
                tell(min(start + size, steps), steps)

    def reports(self, params: Values, notes: bool = False) -> Report:
        """Every step's report. `notes` changes only which compiled program gives them."""
        return join([report for _, report, _ in self.chunks(params, notes)])

    def traced(self, params: Values) -> Report:
        """`reports` as one differentiable program. Its gradient recomputes each chunk rather than store them all."""
        steps = len(self.rows.t)
        method = jax.tree.map(jnp.asarray, self.method).prepare(params)
        state = method.init(take(self.rows, 0))
        count = -(-steps // self.longest)
        if count == 1:
            return scan(method, state, self.rows, self.restarts)[1]
        rows = pad(self.rows, count * -(-steps // count))
        advance = jax.checkpoint(lambda state, rows: scan(method, state, rows, self.restarts)[:2])
        _, reports = lax.scan(advance, state, jax.tree.map(lambda a: np.stack(np.split(a, count)), rows))
        return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:steps], reports)


@jax.jit
def _begin(method: Method, params: Values, row: Rows) -> tuple[Method, Any]:
    method = method.prepare(params)
    return method, method.init(row)


@partial(jax.jit, static_argnames=("restarts", "notes"))
def _advance(method: Method, state: Any, rows: Rows, restarts: bool, notes: bool) -> tuple[Any, Report, Any]:
    state, reports, kept = scan(method, state, rows, restarts)
    return state, reports, kept if notes else None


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
