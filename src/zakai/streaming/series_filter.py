"""One series of a stream: its law, and the bounded history from which a new plan can be made.

Rows come in blocks. A plan serves for as long as the error of the current block stays within its allowance and no alarm
outgrows what the solver has seen. Otherwise the solver is asked again, for this block and the one before, starting
from the checkpoint: the law that was stored before those. Only the current block's log-likelihood is then revised, so
that the other serves to forget the checkpoint's error. Every decision depends on the rows alone.
"""

import math
from array import array
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from zakai.core.checkpoint import Checkpoint
from zakai.core.error import ROUNDING
from zakai.core.hints import NO_HINTS, PATIENCE, Hints, Lookout
from zakai.core.running_error import SUSPECT, Answer, Found, RunningError, Sums
from zakai.core.substeps import Unfit
from zakai.errors import AccuracyError, DataError
from zakai.laws import Law
from zakai.model.continuous_observation import straightened
from zakai.model.validation import check
from zakai.streaming import failures
from zakai.streaming.checksum import Checksum
from zakai.streaming.planning import CELLS, STRETCH, Entry, Planning, Setup
from zakai.streaming.stepper import Route, States, Stepper


class PlanInUse(NamedTuple):
    """A plan, and how far it has come."""

    planning: Planning
    states: States
    account: RunningError
    vetted: float = 0.0  # the greatest alarm that the solver has seen
    slack: float = 1.0  # by which the tolerance is widened, where the user set none and the solver missed its aim

    @property
    def stepper(self) -> Stepper:
        return self.planning.stepper


class Outcome(NamedTuple):
    """After a row."""

    current: PlanInUse
    answer: Answer
    found: Found
    next_checkpoints: list[Checkpoint]
    at_last_sample: tuple[States, RunningError] | None = None  # after the last of the rows that are `_final`


@dataclass(eq=False)
class SeriesFilter:
    """Each `share` is the least part of a block's allowance for error that this series may use from its first row."""

    setup: Setup
    history: array = field(default_factory=lambda: array("d"))  # entries, end to end; any checkpoint's comes first
    start: int = 0  # the entries before the current block
    checkpoints: list[Checkpoint] = field(default_factory=list)  # the laws at the first entry
    next_checkpoints: list[Checkpoint] = field(default_factory=list)  # the laws before the current block
    closed: Sums = Sums()  # of the blocks before the current one
    sums: Sums = Sums()  # of all
    current: PlanInUse | None = None
    at_last_sample: tuple[States, RunningError] | None = None  # as in `Outcome`; a saved state does not keep it
    dropped: Checksum | None = Checksum()  # of the rows before the history; None if a saved state lacked it
    lookout: Lookout = Lookout()

    @cached_property
    def width(self) -> int:
        """The numbers in an entry."""
        return CELLS + len(self.setup.model.system.columns) + len(self.setup.model.system.inputs)

    def entries(self, *more: Entry) -> np.ndarray:
        """The history and any more entries, a line each."""
        return np.concatenate([self.history, *more]).reshape(-1, self.width)

    def cells(self, place: int) -> array:
        """The observations and inputs of an entry."""
        return self.history[place * self.width + CELLS : (place + 1) * self.width]

    def take(self, entry: Entry, share: float, other: Planning | None) -> Answer:
        """Use a row or, on any error, stay as before. `other` is another series' plan, which may serve this one."""
        setup, count = self.setup, len(self.history) // self.width + 1
        before = tuple(self.history[-self.width :])
        lacks_sample = bool(setup.paths) and setup.lacks_sample(before, entry)
        final = self._final(self.entries(entry)) if lacks_sample else count
        if final < count and count - self.start > setup.block + STRETCH:
            raise DataError(
                f"{setup.table_of((), entry).where(0)}: for {STRETCH} rows, none has had a sample of every "
                "Integrated column, which a stream needs to let go of its history. Use filter, a longer history, or "
                "Increments."
            )

        outcome = None
        with suppress(Unfit):
            if lacks_sample:
                outcome = self._step_over_empty_cells(entry, share)
            else:
                outcome = self._step(self.current, before, entry, count, share)
        if outcome is None:
            outcome = self._replan(self.entries(entry), share, other)
        elif count in (setup.settled, self.start + 1) and self._could_be_cheaper(outcome.current, count):
            with suppress(AccuracyError):
                outcome = self._replan(self.entries(entry), share, other, routine=True)
        if outcome.current.stepper.watch and not lacks_sample:
            outcome, self.lookout = self._audited(outcome, before, entry, share)

        # Nothing below can fail.
        loglik_before, answer = self.sums.loglik, outcome.answer
        self.history.extend(entry)
        self._adopt(outcome)
        if lacks_sample:  # a sample tells of all the rows since the one before
            answer = answer._replace(loglik=self.sums.loglik - loglik_before)
        if count - self.start >= setup.block and final == count:
            self._close_block(outcome)
        return answer

    def revise(self, entries: np.ndarray, changed: int, share: float) -> Answer:
        """Take a history whose cells differ from entry `changed` on or, on any error, stay as before."""
        closed = self.closed
        if changed < self.start:
            if self._final(entries[: self.start]) < self.start:
                where = self.setup.table(entries, False).where(self.start - 1)
                raise DataError(f"{where}: the stream has stored its law at this sample, so it cannot be taken back.")
            closed = self._previous_block(entries, share)
            if self.checkpoints:
                was = self._previous_block(self.entries(), share)
                closed = closed.plus(self.closed).plus(was._replace(loglik=-was.loglik))
        outcome = self._replan(entries, share, None)
        self.history, self.closed = array("d", entries.ravel()), closed
        self._adopt(outcome)
        self.lookout = self._caught_up(outcome.current.planning)
        return outcome.answer

    def law(self) -> Law:
        """After the last row."""
        current, entries = self.current, self.entries()
        if current is None or not current.planning.holds:
            current = self._replan(entries, 1.0, None).current
        return current.stepper.law(current.states, entries[-1, 2])

    def _adopt(self, outcome: Outcome) -> None:
        self.current, _, _, self.next_checkpoints, self.at_last_sample = outcome
        self.sums = self.closed.plus(outcome.current.account.sums)

    def _close_block(self, outcome: Outcome) -> None:
        """Let go of the block before the one that has just filled, and begin a new one."""
        if self.start:
            gone = self.entries()[: self.start - 1]
            self.dropped = self.dropped and self.dropped.added(gone[:, 2], gone[:, CELLS:])
            self.history = self.history[(self.start - 1) * self.width :]
            self.checkpoints = self.next_checkpoints
        current = outcome.current
        self.start = len(self.history) // self.width
        self.next_checkpoints = current.stepper.checkpoints(current.states, outcome.found)
        self.current = current._replace(account=current.account.renewed())
        self.closed = self.sums

    def _previous_block(self, entries: np.ndarray, share: float) -> Sums:
        return replace(self, start=0)._replan(entries[: self.start], share, None).current.account.sums

    # By the plan in use. These raise `Unfit` where it does not hold.

    def _step(self, current: PlanInUse | None, before: Entry, entry: Entry, count: int, share: float) -> Outcome:
        """Take the `count`th entry of the history. `before` is the one before it, or empty."""
        if current is None or not current.planning.holds:
            raise Unfit
        setup, stepper, first = self.setup, current.planning.stepper, not before
        table = partial(setup.table_of, before, entry)
        inputs_during = (before or entry)[self.width - len(setup.model.system.inputs) :]
        route = stepper.steps((*entry[2:CELLS], first, first, True, *entry[CELLS:], *inputs_during, False), table)
        states, found = stepper.advance(current.states, route)
        if found[0][SUSPECT] or first:
            check(setup.model, table())

        account, answer = stepper.combination.added(current.account, found, route.error_floor)
        after = PlanInUse(current.planning, states, account, current.vetted, current.slack)
        outcome = Outcome(after, answer, found, self.next_checkpoints)
        if not self._within_tol(outcome, count, share):
            raise Unfit
        if account.alarm > current.vetted:
            margin = stepper.kernels[0].alarm_margin(stepper.problem.tol)
            borne = margin if margin > current.vetted else 2 * current.vetted
            if account.alarm > borne or failures.may_have_dropped_a_mode(stepper, route, found, account):
                raise Unfit
        return outcome

    def _step_over_empty_cells(self, entry: Entry, share: float) -> Outcome:
        """`_step`, where a path lacks a sample. The next one sends the filter back over the rows since the last."""
        entries, current = self.entries(entry), self.current
        done, final = len(entries) - 1, self._final(entries[:-1])
        empty = np.isnan(entries[-2:, CELLS:][:, self.setup.paths])
        if final < done and (empty[0] & ~empty[-1]).any():
            if current is None or self.at_last_sample is None:
                raise Unfit
            states, account = self.at_last_sample
            done, current = final, current._replace(states=states, account=account)
        return self._steps(current, entries, done, share)

    def _steps(self, current: PlanInUse | None, entries: np.ndarray, done: int, share: float) -> Outcome:
        """Through the entries after the first `done`."""
        model, final, at_last_sample = self.setup.model, self._final(entries), self.at_last_sample
        y = straightened(model.system, model.values, self.setup.table(entries, False)).rows.y
        rows = np.column_stack([entries[:, :CELLS], y, entries[:, CELLS + y.shape[1] :]])
        for k in range(done, len(rows)):
            if k == final and current:
                at_last_sample = current.states, current.account
            before = tuple(rows[k - 1].tolist()) if k else ()
            outcome = self._step(current, before, tuple(rows[k].tolist()), len(rows), share)
            current = outcome.current
        return outcome._replace(at_last_sample=at_last_sample)

    def _final(self, entries: np.ndarray) -> int:
        """How many of the entries no later sample can change: those up to the last sample of every path."""
        sampled = (np.flatnonzero(~np.isnan(entries[:, CELLS + column])) for column in self.setup.paths)
        return min((int(rows[-1]) + 1 for rows in sampled if rows.size), default=len(entries))

    def _error_ratio(self, outcome: Outcome, count: int, share: float) -> float:
        """The error as a multiple of what is allowed."""
        slack, sums = outcome.current.slack, outcome.current.account.sums
        allowed = min(slack * self.setup.allowance(count, share), 1) + ROUNDING * abs(sums.loglik)
        return max(sums.error / allowed, outcome.answer.error / min(slack * self.setup.tol, 1))

    def _within_tol(self, outcome: Outcome, count: int, share: float) -> bool:
        planning, _, account, _, _ = outcome.current
        trusted = not planning.stepper.combination.beyond_trust(account, outcome.found)
        return trusted and self._error_ratio(outcome, count, share) <= 1

    # By a new plan.

    def _could_be_cheaper(self, current: PlanInUse, count: int) -> bool:
        """Whether a cheaper plan may do: this one was made for few rows, or for a surprise that is long past."""
        planning, setup = current.planning, self.setup
        quick = current.stepper.kernels[0].quick_steps
        if count == setup.settled:
            return setup.settles and quick and not planning.lasting
        past = bool(self.checkpoints) and not planning.routine and planning.entries[-1, 0] < self.history[0]
        return past and (current.vetted > failures.BAD_FIT or setup.settles and not (quick and planning.lasting))

    def _replan(
        self, entries: np.ndarray, share: float, other: Planning | None, routine: bool = False, hints: Hints = NO_HINTS
    ) -> Outcome:
        """Take these entries from the checkpoints by the `other` series' plan, if that serves, or by a new one."""
        setup, count = self.setup, len(entries)
        lasting = setup.settles and count >= setup.settled
        tried = self.current is not None and other is self.current.planning
        if other and setup.shares and not (self.start or tried) and other.holds and (other.lasting or not lasting):
            with suppress(Unfit):
                return self._steps(PlanInUse(other, other.stepper.first, RunningError()), entries, 0, share)

        for aim, lasts in setup.aims(count, share, lasting):
            planning = Planning(setup, entries, self.checkpoints, aim, lasts, routine, hints=hints)
            outcome, route = self._replay(planning)
            problem, solution = planning.planned
            ratio = self._error_ratio(outcome, count, share)
            missed = problem.error_ratio(solution.estimate) > 1
            if ratio <= 1 or missed and not lasts:
                break

        account, answer = outcome.current.account, outcome.answer
        if max(level.overlooked for level in planning.stepper.levels) > setup.tol:
            raise AccuracyError(f"{problem.table.where(-1)}: the stream cannot go on. {solution.failure_reason}")
        # Two checkpoints that differ by much may both be further off.
        slight = max(account.sums.error, answer.error) < max(0.01, 4 * setup.tol)
        if setup.options.tol is None and (missed or ratio > 1 and slight):
            outcome = outcome._replace(current=outcome.current._replace(slack=max(1, 3 * ratio)))
        if not self._within_tol(outcome, count, share):
            raise failures.tolerance_not_met(planning, account, answer, missed)
        if self.checkpoints and failures.may_have_dropped_a_mode(planning.stepper, route, outcome.found, account):
            failures.require_forgotten(planning, self.start, account, answer, outcome.current.slack)
        return outcome

    def _replay(self, planning: Planning) -> tuple[Outcome, Route]:
        """Take the history by a new plan's own steps. Also returns those to its last row."""
        stepper, final = planning.stepper, self._final(planning.entries)
        states: States = stepper.first
        account, vetted, worst = RunningError(), 0.0, 0.0
        next_checkpoints, at_last_sample = [], None
        for count, route in enumerate(stepper.planned(), 1):
            states, found = stepper.advance(states, route)
            account, answer = stepper.combination.added(account, found, 0.0)
            vetted, worst = max(vetted, account.alarm), max(worst, answer.error)
            if count == self.start:
                account, next_checkpoints = account.renewed(), stepper.checkpoints(states, found)
            if count == final < len(planning.entries):
                at_last_sample = states, account
        trust = stepper.combination.trust
        if trust and trust.calibrated:  # copies have shown the error of the earlier rows too
            answer = answer._replace(error=worst)
        current = PlanInUse(planning, states, account, vetted)
        return Outcome(current, answer, found, next_checkpoints, at_last_sample), route

    # The audit, for narrow features and far modes.

    def _audited(self, outcome: Outcome, before: Entry, entry: Entry, share: float) -> tuple[Outcome, Lookout]:
        """The outcome, or that of a new plan if the audit sees mass that it may miss; and the lookout after it."""
        table = partial(self.setup.table_of, before, entry)

        def looked(outcome: Outcome) -> tuple[Lookout, Hints | None]:
            new = self.current is None or outcome.current.planning is not self.current.planning
            lookout = self.lookout._replace(awake=PATIENCE, vetted=0.0) if new else self.lookout
            watch = outcome.current.stepper.watch
            return watch.after(lookout, table, outcome.answer) if watch else (lookout._replace(modes=None), None)

        watch, planned_for_it = outcome.current.stepper.watch, outcome.current.planning.entries[-1, 0] == entry[0]
        lookout, hints = looked(outcome)
        if not planned_for_it and (hints or watch and watch.near_feature(table, outcome.answer)):
            outcome = self._replan(self.entries(entry), share, None)
            lookout, hints = looked(outcome)
        if not hints:
            return outcome, lookout
        if self.checkpoints and not hints.are_within(self.checkpoints[0]):
            cause = "the rows up to here favour a far mode that was dropped before"
            raise failures.beyond_history(outcome.current.planning, cause)
        if not self.setup.solver.monte_carlo:
            outcome = self._replan(self.entries(entry), share, None, hints=hints)
            lookout, _ = looked(outcome)
        return outcome, lookout._replace(vetted=hints.depth - math.log(outcome.current.planning.aim) + 1)

    def _caught_up(self, planning: Planning) -> Lookout:
        """A new lookout, which has taken the rows that this plan was made for."""
        lookout, entries, watch = Lookout(), planning.entries, planning.stepper.watch
        if not (watch and watch.multimodal) or np.isnan(entries[:, CELLS:][:, self.setup.paths]).any():
            return lookout
        found = planning.planned.solution.estimate
        for k in range(1 if planning.checkpoints else 0, len(entries)):
            table = partial(self.setup.table, entries[max(k - 1, 0) : k + 1], k > 0)
            answer = Answer(found.loglik[k], found.mean[k], found.sd[k], 0.0)
            lookout, _ = watch.after(lookout._replace(awake=PATIENCE), table, answer)
        return lookout
