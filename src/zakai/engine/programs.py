"""The one loop over rows that every method shares, and the programs that are compiled from it.

Their rows are steps, or steps × lanes as `lanes.pack` gives them. A state then has the lanes along its first axis.
"""

from typing import Any, NamedTuple

import jax
from jax import lax

from zakai.engine import lanes
from zakai.methods.method import Method, Report
from zakai.model.cache import compiled
from zakai.model.signals import BRANCH
from zakai.model.system import Values
from zakai.model.table import Rows
from zakai.numerics.guarded import KEEP_CHOICES


class Forked(NamedTuple):
    """The state of a sweep that may be on a branch: see `engine.branches`."""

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
    method: Method, state: Any, rows: Rows, restarts: bool, tilt: Any = None, tilts: Any = None
) -> tuple[Any, Report, Any]:
    """Carry `state` through `rows`; returns it with each step's report and note.

    With `restarts`, every `first` step begins from the prior. Without, `state` already is the prior. If given,
    `tilt(state, tilts[k])` changes each predicted law.
    """

    def step(state: Any, inputs: tuple[Rows, Any, Any]) -> tuple[Any, Any]:
        row, terms, factors = inputs
        if restarts:
            state = method.restart(state, row)
        state = method.predict(state, terms)
        state, note = method.update(tilt(state, factors) if tilt else state, terms)
        return (state if method.system.after_row is None else method.after_row(state, terms)), note

    def forked_step(fork: Forked, inputs: tuple[Rows, Any, Any]) -> tuple[Forked, Any]:
        fork = fork.onto(inputs[0].held[method.system.inputs.index(BRANCH)])
        state, note = step(fork.state, inputs)
        return fork._replace(state=state), note

    terms = jax.vmap(method.terms)(rows)
    state, notes = lax.scan(forked_step if isinstance(state, Forked) else step, state, (rows, terms, tilts))
    return state, jax.vmap(method.report)(notes, terms), notes


def through(method: Method, params: Values, rows: Rows, restarts: bool) -> Report:
    """Every report from `Run.stacked` rows, traced. Its gradient recomputes each chunk rather than store them all."""
    head = take(rows, (0, 0))
    count = head.t.size
    row = head if count == 1 else take(head._replace(first=None), 0)._replace(first=head.first)
    method, state = _started(method, params, row, count)

    def sweep(state: Any, rows: Rows) -> tuple[Any, Report]:
        return _scan(method, state, rows, restarts)[:2]

    if len(rows.t) == 1:
        return jax.tree.map(lambda a: lax.collapse(a, 0, rows.t.ndim - 1), sweep(state, take(rows, 0))[1])
    _, reports = lax.scan(jax.checkpoint(sweep, policy=KEEP_CHOICES), state, rows)
    return jax.tree.map(lambda a: lax.collapse(a, 0, rows.t.ndim), reports)


def _started(method: Method, params: Values, row: Rows, count: int = 1) -> tuple[Method, Any]:
    method = method.prepare(params)
    state = method.init(row)
    return method, state if count == 1 else jax.vmap(lambda: method.in_lane(state), axis_size=count)()


begin = compiled(static_argnames="count")(_started)


def _scan(method: Method, state: Any, rows: Rows, restarts: bool) -> tuple[Any, Report, Any]:
    return lanes.across(lambda rows, state: scan(method, state, rows, restarts), rows, (0,), (0, 1, 1))(rows, state)


@compiled(static_argnames=("restarts", "notes"))
def advance(method: Method, state: Any, rows: Rows, restarts: bool, notes: bool) -> tuple[Any, Report, Any]:
    state, reports, kept = _scan(method, state, rows, restarts)
    return state, reports, kept if notes else None


@compiled(static_argnames="restarts")
def remember(method: Method, state: Any, rows: Rows, restarts: bool) -> tuple[Any, list[Any]]:
    def lane(own: Rows, state: Any) -> tuple[Any, list[Any]]:
        state, *found, memo = method.remember(lambda at, *tilts: scan(method, at, own, restarts, *tilts), state, own)
        return state, [*found, memo if rows.t.ndim == 1 else lanes.apart(memo)]

    return lanes.across(lane, rows, (0,), (0, [1, 1, (0, None)]))(rows, state)


@compiled()
def recall(method: Method, later: Any, rows: Rows, report: Report, notes: Any, memo: Any) -> tuple[Any, Report, Any]:
    def lane(own: Rows, later: Any, report: Report, notes: Any, memo: Any) -> tuple[Any, Report, Any]:
        earlier, smoothed = method.recall(later, notes, memo if rows.t.ndim == 1 else lanes.together(*memo), own)
        found = jax.vmap(lambda note, row: method.report(note, method.terms(row)))(smoothed, own)
        return earlier, method.revised(report, found), smoothed

    return lanes.across(lane, rows, (0, 1, 1, (0, None)), (0, 1, 1))(rows, later, report, notes, memo)


def take(tree: Any, index: Any) -> Any:
    """Index every array of a tree along its first axis."""
    return jax.tree.map(lambda a: a[index], tree)
