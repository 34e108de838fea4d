"""The one loop over steps that every method shares, and the programs that are compiled from it.

The programs take steps along a first axis, or steps × series as `batching.pack` gives them. A state then has the
series along its first axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array, lax

from zakai.core import batching
from zakai.core.kernel import Kernel, Smoother, StepInfo
from zakai.model.cache import compiled
from zakai.model.continuous_observation import BRANCH
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.autodiff import KEEP_CHOICES
from zakai.numerics.trees import Numbers, PyTree, take


def scan(
    kernel: Kernel,
    state: PyTree,
    steps: Steps,
    restarts: bool,
    tilt: Callable[[PyTree, Array], PyTree] | None = None,
    tilts: Array | None = None,
) -> tuple[PyTree, StepInfo, PyTree]:
    """Carry a prepared kernel's state through the steps. Returns it with each step's info and snapshot.

    With `restarts`, each series begins from the prior. Without, `state` already is the prior. If given,
    `tilt(state, tilts[k])` changes the predicted law of step k.
    """

    def one_step(state: PyTree, inputs: tuple[Steps, PyTree, Array]) -> tuple[PyTree, PyTree]:
        step, precomputed, factors = inputs
        if restarts:
            state = kernel.restart(state, step)
        state = kernel.predict(state, precomputed)
        if tilt:
            state = tilt(state, factors)
        state, snapshot = kernel.update(state, precomputed)
        if kernel.fk.has_after_row:
            state = kernel.after_row(state, precomputed)
        return state, snapshot

    def forked_step(fork: Forked, inputs: tuple[Steps, PyTree, Array]) -> tuple[Forked, PyTree]:
        fork = fork.onto(inputs[0].inputs_during[kernel.fk.inputs.index(BRANCH)])
        state, snapshot = one_step(fork.state, inputs)
        return fork._replace(state=state), snapshot

    precomputed = jax.vmap(kernel.precompute)(steps)
    body: Callable = forked_step if isinstance(state, Forked) else one_step
    state, snapshots = lax.scan(body, state, (steps, precomputed, tilts))
    return state, jax.vmap(kernel.info)(snapshots, precomputed), snapshots


class Forked(NamedTuple):
    """The state of a scan that may be on a branch: see `core.branches`."""

    state: PyTree
    trunk: PyTree  # the state where the branch left
    branch: Numbers  # its number, or 0

    def onto(self, branch: Array) -> "Forked":
        """Before a step of that branch."""

        def switch() -> Forked:
            trunk = lax.cond(self.branch > 0, lambda: self.trunk, lambda: self.state)
            return Forked(trunk, trunk, branch)

        return lax.cond(branch == self.branch, lambda: self, switch)


def _started(kernel: Kernel, params: Values, step: Steps, width: int = 1) -> tuple[Kernel, PyTree]:
    """The prepared kernel, and its first state for a batch of so many series."""
    kernel = kernel.prepare(params)
    state = kernel.init(step)
    return kernel, state if width == 1 else jax.vmap(lambda: kernel.for_batch(state), axis_size=width)()


begin = compiled(static_argnames="width")(_started)


@compiled(static_argnames=("restarts", "snapshots"))
def advance(
    kernel: Kernel, state: PyTree, steps: Steps, restarts: bool, snapshots: bool
) -> tuple[PyTree, StepInfo, PyTree]:
    """`scan` through one chunk. Its snapshots are None unless they are asked for."""
    state, infos, kept = _batched_scan(kernel, state, steps, restarts)
    return state, infos, kept if snapshots else None


def through(kernel: Kernel, params: Values, chunks: Steps, restarts: bool) -> StepInfo:
    """Every step's info from `Run.stacked` chunks, traced. Its gradient recomputes each chunk rather than store all."""
    first = take(chunks, (0, 0))
    width = first.t.size
    if width > 1:  # the first series' step. The series of a batch share their `starts_series`
        first = take(first._replace(starts_series=None), 0)._replace(starts_series=first.starts_series)
    kernel, state = _started(kernel, params, first, width)

    def one_chunk(state: PyTree, steps: Steps) -> tuple[PyTree, StepInfo]:
        return _batched_scan(kernel, state, steps, restarts)[:2]

    if len(chunks.t) == 1:
        _, infos = one_chunk(state, take(chunks, 0))
        return jax.tree.map(lambda a: lax.collapse(a, 0, chunks.t.ndim - 1), infos)
    _, infos = lax.scan(jax.checkpoint(one_chunk, policy=KEEP_CHOICES), state, chunks)
    return jax.tree.map(lambda a: lax.collapse(a, 0, chunks.t.ndim), infos)


@compiled(static_argnames="restarts")
def forward_store(kernel: Smoother, state: PyTree, steps: Steps, restarts: bool) -> tuple[PyTree, list[PyTree]]:
    """A smoother's way forwards through a chunk. Returns the state, and the last three arguments of `backward`."""

    def one_series(own: Steps, state: PyTree) -> tuple[PyTree, list[PyTree]]:
        def forward(state: PyTree, *tilts: PyTree) -> tuple[PyTree, StepInfo, PyTree]:
            return scan(kernel, state, own, restarts, *tilts)

        state, info, snapshots, stored = kernel.forward_store(forward, state, own)
        return state, [info, snapshots, stored if steps.t.ndim == 1 else batching.apart(stored)]

    return batching.across(one_series, steps, (0,), (0, [1, 1, (0, None)]))(steps, state)


@compiled()
def backward(
    kernel: Smoother, message: PyTree, steps: Steps, info: StepInfo, snapshots: PyTree, stored: PyTree
) -> tuple[PyTree, StepInfo, PyTree]:
    """Its way back. Returns the message for the chunk before, and the smoothed infos and snapshots."""

    def one_series(
        own: Steps, message: PyTree, info: StepInfo, snapshots: PyTree, stored: PyTree
    ) -> tuple[PyTree, StepInfo, PyTree]:
        stored = stored if steps.t.ndim == 1 else batching.together(*stored)
        message, smoothed = kernel.backward(message, snapshots, stored, own)
        found = jax.vmap(lambda snapshot, step: kernel.info(snapshot, kernel.precompute(step)))(smoothed, own)
        return message, kernel.smoothed_info(info, found), smoothed

    batched = batching.across(one_series, steps, (0, 1, 1, (0, None)), (0, 1, 1))
    return batched(steps, message, info, snapshots, stored)


def _batched_scan(kernel: Kernel, state: PyTree, steps: Steps, restarts: bool) -> tuple[PyTree, StepInfo, PyTree]:
    def one_series(own: Steps, state: PyTree) -> tuple[PyTree, StepInfo, PyTree]:
        return scan(kernel, state, own, restarts)

    return batching.across(one_series, steps, (0,), (0, 1, 1))(steps, state)
