"""The one loop over rows that every method shares, and the programs that are compiled from it.

Their rows are steps, or steps × lanes as `batch_size.pack` gives them. A state then has the lanes along its first axis.
"""

from typing import Any, NamedTuple

import jax
from jax import lax

from zakai.core import batching
from zakai.core.kernel import Kernel, Smoother, StepInfo
from zakai.model.cache import compiled
from zakai.model.continuous_observation import BRANCH
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.autodiff import KEEP_CHOICES
from zakai.numerics.trees import take


class Forked(NamedTuple):
    """The state of a sweep that may be on a branch: see `core.branches`."""

    state: Any
    trunk: Any  # the state where the branch left
    branch: Any  # its number, or 0

    def onto(self, branch: Any) -> "Forked":
        """Before a step of that branch."""

        def switch() -> Forked:
            trunk = lax.cond(self.branch > 0, lambda: self.trunk, lambda: self.state)
            return Forked(trunk, trunk, branch)

        return lax.cond(branch == self.branch, lambda: self, switch)


def scan(
    kernel: Kernel, state: Any, rows: Steps, restarts: bool, tilt: Any = None, tilts: Any = None
) -> tuple[Any, StepInfo, Any]:
    """Carry `state` through `rows`; returns it with each step's report and note.

    With `restarts`, every `first` step begins from the prior. Without, `state` already is the prior. If given,
    `tilt(state, tilts[k])` changes each predicted law.
    """

    def step(state: Any, inputs: tuple[Steps, Any, Any]) -> tuple[Any, Any]:
        row, precomputed, factors = inputs
        if restarts:
            state = kernel.restart(state, row)
        state = kernel.predict(state, precomputed)
        state, snapshot = kernel.update(tilt(state, factors) if tilt else state, precomputed)
        return (state if not kernel.fk.has_after_row else kernel.after_row(state, precomputed)), snapshot

    def forked_step(fork: Forked, inputs: tuple[Steps, Any, Any]) -> tuple[Forked, Any]:
        fork = fork.onto(inputs[0].inputs_during[kernel.fk.inputs.index(BRANCH)])
        state, snapshot = step(fork.state, inputs)
        return fork._replace(state=state), snapshot

    precomputed = jax.vmap(kernel.precompute)(rows)
    state, snapshots = lax.scan(forked_step if isinstance(state, Forked) else step, state, (rows, precomputed, tilts))
    return state, jax.vmap(kernel.info)(snapshots, precomputed), snapshots


def through(kernel: Kernel, params: Values, rows: Steps, restarts: bool) -> StepInfo:
    """Every report from `Run.stacked` rows, traced. Its gradient recomputes each chunk rather than store them all."""
    head = take(rows, (0, 0))
    count = head.t.size
    row = head if count == 1 else take(head._replace(starts_series=None), 0)._replace(starts_series=head.starts_series)
    kernel, state = _started(kernel, params, row, count)

    def sweep(state: Any, rows: Steps) -> tuple[Any, StepInfo]:
        return _scan(kernel, state, rows, restarts)[:2]

    if len(rows.t) == 1:
        return jax.tree.map(lambda a: lax.collapse(a, 0, rows.t.ndim - 1), sweep(state, take(rows, 0))[1])
    _, infos = lax.scan(jax.checkpoint(sweep, policy=KEEP_CHOICES), state, rows)
    return jax.tree.map(lambda a: lax.collapse(a, 0, rows.t.ndim), infos)


def _started(kernel: Kernel, params: Values, row: Steps, count: int = 1) -> tuple[Kernel, Any]:
    kernel = kernel.prepare(params)
    state = kernel.init(row)
    return kernel, state if count == 1 else jax.vmap(lambda: kernel.for_batch(state), axis_size=count)()


begin = compiled(static_argnames="count")(_started)


def _scan(kernel: Kernel, state: Any, rows: Steps, restarts: bool) -> tuple[Any, StepInfo, Any]:
    return batching.across(lambda rows, state: scan(kernel, state, rows, restarts), rows, (0,), (0, 1, 1))(rows, state)


@compiled(static_argnames=("restarts", "snapshots"))
def advance(kernel: Kernel, state: Any, rows: Steps, restarts: bool, snapshots: bool) -> tuple[Any, StepInfo, Any]:
    state, infos, kept = _scan(kernel, state, rows, restarts)
    return state, infos, kept if snapshots else None


@compiled(static_argnames="restarts")
def forward_store(kernel: Smoother, state: Any, rows: Steps, restarts: bool) -> tuple[Any, list[Any]]:
    def lane(own: Steps, state: Any) -> tuple[Any, list[Any]]:
        state, *found, memo = kernel.forward_store(
            lambda at, *tilts: scan(kernel, at, own, restarts, *tilts), state, own
        )
        return state, [*found, memo if rows.t.ndim == 1 else batching.apart(memo)]

    return batching.across(lane, rows, (0,), (0, [1, 1, (0, None)]))(rows, state)


@compiled()
def backward(
    kernel: Smoother, later: Any, rows: Steps, info: StepInfo, snapshots: Any, memo: Any
) -> tuple[Any, StepInfo, Any]:
    def lane(own: Steps, later: Any, info: StepInfo, snapshots: Any, memo: Any) -> tuple[Any, StepInfo, Any]:
        earlier, smoothed = kernel.backward(
            later, snapshots, memo if rows.t.ndim == 1 else batching.together(*memo), own
        )
        found = jax.vmap(lambda snapshot, row: kernel.info(snapshot, kernel.precompute(row)))(smoothed, own)
        return earlier, kernel.smoothed_info(info, found), smoothed

    return batching.across(lane, rows, (0, 1, 1, (0, None)), (0, 1, 1))(rows, later, info, snapshots, memo)
