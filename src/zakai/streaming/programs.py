"""One step of the scan as a program with one array in and one out, which is what makes a call cheap."""

from collections.abc import Callable, Iterable, Sequence
from operator import add
from struct import Struct
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import Resumable, StepInfo
from zakai.core.running_error import MOMENTS, VARIANCE, Found
from zakai.core.scan import scan
from zakai.model.cache import cached
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.numerics.packing import Packing, pack
from zakai.numerics.trees import PyTree, take
from zakai.numerics.xla import hands_over_calls, on_calling_thread

SMALL = 4096
"""Each argument of a call takes time, so a kernel's arrays of fewer entries are passed as one."""


def pack_steps(rows: Steps) -> np.ndarray:
    """A line for each step."""
    whole = rows._replace(inserted=np.zeros(len(rows.t), bool)) if rows.inserted is None else rows
    return np.column_stack(jax.tree.leaves(whole)).astype(float)


class Shapes(NamedTuple):
    """All that a program has built in."""

    kernels: Any  # the tree of their arrays
    small: Packing  # those arrays that are passed as one, and None for the others
    states: Packing
    row: Packing
    restarts: bool


class Program:
    """The step of some runs that take the same steps. Their states are packed into bytes, which are quick to join."""

    def __init__(self, kernels: Sequence[Resumable], states: Sequence[Any], rows: Steps, restarts: bool) -> None:
        arrays, tree = jax.tree.flatten(tuple(kernels))
        small = [a if a.size < SMALL and a.dtype in (float, bool) else None for a in map(jnp.asarray, arrays)]
        row = take(rows._replace(inserted=rows.is_row), 0)
        self.shapes = Shapes(tree, Packing.of(small), Packing.of(tuple(states)), Packing.of(row), restarts)
        self.arguments = [jnp.asarray(pack(small)), *(a for a, b in zip(arrays, small, strict=True) if b is None)]
        self.first = pack(states).tobytes()
        self.line, self.found = Struct(f"{self.shapes.row.size}d"), Struct(f"{MOMENTS + 2 * kernels[0].fk.dim}d")
        self.step = _compiled(kernels[0].fk.system, self.shapes, kernels[0].quick_steps and hands_over_calls())

    def through(self, states: bytes, lines: Iterable[Any]) -> tuple[bytes, Found]:
        """Take a step for each line. Whatever is not finite is found as NaN."""
        size, total = len(states), None
        for line in lines:
            vector = np.asarray(self.step(np.frombuffer(states + self.line.pack(*line)), *self.arguments)).tobytes()
            states, found = vector[:size], list(map(list, self.found.iter_unpack(vector[size:])))
            if total:
                for now, before in zip(found, total, strict=True):
                    now[:VARIANCE] = map(add, now, before[:VARIANCE])
            total = found
        return states, found


@cached
def _compiled(system: System, shapes: Shapes, inline: bool) -> Callable[..., Array]:
    def step(vector: Array, small: Array, *large: Array) -> Array:
        rest = iter(large)
        arrays = [next(rest) if a is None else a for a in shapes.small.unpack(small)]
        row, states, found = shapes.row.unpack(vector[shapes.states.size :]), [], list[Any]()
        for kernel, state in zip(jax.tree.unflatten(shapes.kernels, arrays), shapes.states.unpack(vector), strict=True):
            state, info, snapshot = advance(kernel, state, row, shapes.restarts)
            diagnostics = (0.0,) * (MOMENTS - 1) if found else _monitored(kernel, row, info, snapshot)
            loglik = jnp.where(jnp.isnan(info.mean + info.sd).any(), jnp.nan, jnp.where(row.is_row, info.loglik, 0))
            states.append(state)
            found.append((loglik, *diagnostics, info.mean, info.sd))
        packed = pack(found, jnp)
        if inline:
            packed = on_calling_thread(packed, row.dt)
        return pack((states, jnp.where(jnp.isfinite(packed), packed, jnp.nan)), jnp)

    return jax.jit(step)


def advance(kernel: Resumable, state: PyTree, row: Steps, restarts: bool = False) -> tuple[PyTree, StepInfo, PyTree]:
    """The scan through one step."""

    def through(kernel: Resumable, state: PyTree) -> tuple[PyTree, StepInfo, PyTree]:
        return scan(kernel, state, take(row, None), restarts)

    state, info, snapshot = kernel.stream_step(through, state)
    return state, *take((info, snapshot), 0)


def _monitored(kernel: Resumable, row: Steps, info: StepInfo, snapshot: PyTree) -> tuple[Array, ...]:
    """The fields from ERROR_FLOOR to MOMENT_ERROR."""
    fk, found = kernel.fk, kernel.monitor(row, info, snapshot)
    # A cell or an input that no state allows is not finite at the mean either, though a filter may not notice.
    suspect = ~jnp.isfinite(fk.log_potential(row, info.mean))
    for law in fk.transition(row).laws(info.mean) if fk.discrete_time else ():
        suspect |= jnp.isnan(law.logpdf(jnp.zeros(law.shape))).any()
    return found.error_floor, found.alarm, suspect, found.variance, found.moment_error
