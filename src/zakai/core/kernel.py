"""A kernel: one method's representation of the law at one resolution, which it can move and then weight.

`Kernel` is all that filtering, the likelihood and fits need. The mixins below it each add one more ability.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint
from zakai.errors import InputError
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.matrices import UDFactor
from zakai.numerics.trees import Numbers, PyTree

State = TypeVar("State")
"""The law between two steps: a tree of arrays, carried by the loop."""

Snapshot = TypeVar("Snapshot")
"""What one step keeps of its law: a tree of arrays, from which `info` and `law` work."""


class StepInfo(NamedTuple):
    """What one step found, or several along a first axis. An impossible row has loglik -inf, an undefined one NaN."""

    loglik: Numbers  # the log of the row's predictive density
    mean: Numbers  # (states,)
    sd: Numbers  # (states,)
    error_floor: Numbers = 0.0  # the error of loglik that no comparison of resolutions shows: rounding, or lost mass
    diagnostics: PyTree = ()  # whatever else the kernel's own solver reads


@dataclass(frozen=True, kw_only=True)
class Kernel(Generic[State, Snapshot]):
    """Subclasses are frozen dataclasses under `jax.tree_util.register_dataclass`.

    A method that works on NumPy arrays says "on the host". The others are traced: pure, and of fixed shapes. Each
    `step` is one step. One that has no gap, no observation and no `is_row` must leave the law as it was.
    """

    fk: FeynmanKac

    slow_steps: ClassVar[bool] = False  # a step takes far longer than writing its snapshot

    def prepare(self, params: Values) -> Self:
        """Take these parameter values, and do the work that all steps share."""
        return replace(self, fk=self.fk.with_params(params))

    def precompute(self, step: Steps) -> PyTree:
        """The work of a step that does not depend on the law. It is vectorised over steps, outside the loop."""
        return step

    def init(self, step: Steps) -> State:
        """The prior, which holds at `step.start`."""
        raise NotImplementedError

    def predict(self, state: State, precomputed: PyTree, /) -> State:
        """Carry the law across the gap."""
        raise NotImplementedError

    def update(self, state: State, precomputed: PyTree, /) -> tuple[State, Snapshot]:
        """Bayes' rule."""
        raise NotImplementedError

    def after_row(self, state: State, precomputed: PyTree, /) -> State:
        """Apply the model's `after_row` if the step has `applies_after_row`. Called only if the model has one."""
        raise InputError("This method cannot apply after_row. Use another.")

    def info(self, snapshot: Snapshot, precomputed: PyTree, /) -> StepInfo:
        """Summarise a step. It is vectorised over steps, outside the loop."""
        raise NotImplementedError

    def law(self, snapshot: Snapshot) -> Law:
        """The whole law after a step, on the host."""
        raise NotImplementedError

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        """(steps, states, levels), on the host, from the stacked snapshots of several steps."""
        count = len(jax.tree.leaves(snapshots)[0])
        laws = (self.law(jax.tree.map(itemgetter(step), snapshots)) for step in range(count))
        return np.array([[law.marginal(i).quantile(levels) for i in range(self.fk.dim)] for law in laws])

    # For the law of an observation, which `forecast` and `diagnose` need.

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        """A quadrature rule for `law(snapshot)`, on the host: nodes (n, states) and weights, with one n for all."""
        law = self.law(snapshot)
        if not isinstance(law, Atoms):
            raise InputError("This method cannot predict observations, so it cannot forecast or diagnose. Use another.")
        return np.reshape(law.nodes, (len(law.weights), -1)), law.weights

    def own_points(self, snapshots: Snapshot) -> tuple[np.ndarray, np.ndarray] | None:
        """Fewer `points` for several steps, if the kernel has any that resolve the likelihood of what was observed."""
        return None

    def gaussian(self, snapshots: Snapshot) -> tuple[Numbers, UDFactor] | None:
        """The means and covariances of several steps, if its laws are Gaussian."""
        return None

    # For tables of many series.

    def restart(self, state: State, step: Steps) -> State:
        """The prior if a series starts here, else the state as it is."""
        return lax.cond(step.starts_series, self.init, lambda _: state, step)

    def batch_size(self, cpu: bool) -> int:
        """How many series may go side by side under `jax.vmap`, on a CPU or on an accelerator."""
        return 1

    def for_batch(self, state: State) -> State:
        """The state without whatever is too large to copy for each of those."""
        return state

    def starts(self, steps: Steps) -> np.ndarray:
        """Whether a worker's share of the steps could begin at each of these, by `after`."""
        return steps.starts_series

    def after(self, before: Steps) -> Self:
        """The kernel that goes on from these steps, the end of a series, without taking them: it skips their draws."""
        return self

    def continued(self, info: StepInfo, last: StepInfo) -> StepInfo:
        """The infos of a kernel from `after`, with any running total continued from the `last` step before."""
        return info


Scan = Callable[..., tuple[State, StepInfo, Snapshot]]
"""`core.scan.scan` through some steps, as a function of the state and of any tilts."""


@dataclass(frozen=True, kw_only=True)
class Smoother(Kernel[State, Snapshot]):
    """A kernel that can carry a message from the later rows backwards, for `smooth`."""

    def forward_store(
        self, scan: Scan[State, Snapshot], state: State, steps: Steps
    ) -> tuple[State, StepInfo, Snapshot, PyTree]:
        """The scan's results, and whatever else `backward` needs stored."""
        return *scan(state), None

    def backward_init(self, state: State) -> PyTree:
        """The message about this state if there are no later rows."""
        raise NotImplementedError

    def backward(
        self, message: PyTree, snapshots: Snapshot, stored: PyTree, steps: Steps, /
    ) -> tuple[PyTree, Snapshot]:
        """Carry the message back through some steps. Returns it with the snapshots of their smoothed laws."""
        raise NotImplementedError

    def smoothed_info(self, filtered: StepInfo, smoothed: StepInfo) -> StepInfo:
        """The smoother's info, from those of the filter's snapshots and of its own."""
        return filtered._replace(mean=smoothed.mean, sd=smoothed.sd)


class Monitor(NamedTuple):
    """What a stream reads at each step to tell whether its plan still holds."""

    error_floor: Numbers  # as in `StepInfo`
    alarm: Numbers = 0.0  # its sum over a stretch of rows is held against `Resumable.alarm_margin`
    variance: Numbers = 0.0  # of a Monte Carlo log-likelihood so far
    moment_error: Numbers = 0.0  # that no comparison of resolutions shows, in sds


@dataclass(frozen=True, kw_only=True)
class Resumable(Kernel[State, Snapshot]):
    """A kernel that can hand its law to another resolution, or to a later release, for `Stream`."""

    quick_steps: ClassVar[bool] = False  # a step takes about as long as calling a compiled program

    def export(self, state: State) -> Checkpoint:
        """The law that a state of NumPy arrays holds, on the host."""
        raise NotImplementedError

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        """A prepared kernel's first state with this law in place of the prior, on the host."""
        raise NotImplementedError

    def for_stream(self, state: State) -> tuple[Self, State]:
        """A prepared kernel and its state, without the short cuts that hold only for the rows that were planned for."""
        return self, state

    def stream_step(
        self, scan: Callable[[Self, State], tuple[State, StepInfo, Snapshot]], state: State
    ) -> tuple[State, StepInfo, Snapshot]:
        """`scan` through one step, from and to a state like that of `for_stream`."""
        return scan(self, state)

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        """What to read of a `stream_step`."""
        return Monitor(info.error_floor)

    def alarm_margin(self, tol: float) -> float:
        """The sum of alarms that this resolution can bear, on the host."""
        return np.inf


@dataclass(frozen=True, kw_only=True)
class Perturbable(Kernel[State, Snapshot]):
    """A kernel whose steps are smooth in the law, so that `stability` can follow a small change through them.

    Each `scale` is a typical sd of each state, (states,).
    """

    nudge: ClassVar[float | None] = None  # the size of a finite difference; None to differentiate the step instead

    def coordinates(self, state: State) -> Array:
        """The numbers in which the law is changed."""
        raise NotImplementedError

    def with_coordinates(self, state: State, coordinates: Array) -> State:
        """The state that has these."""
        raise NotImplementedError

    def difference(self, first: Array, second: Array) -> Array:
        """The change from the second coordinates to the first."""
        return first - second

    def change_size(self, state: State, change: Array, scale: Array) -> Array:
        """A norm of a change in the coordinates."""
        raise NotImplementedError

    def shift(self, state: State, direction: np.ndarray, scale: Array) -> Array:
        """A change in the coordinates that moves the law along a direction (states,), which is in sds."""
        raise NotImplementedError
