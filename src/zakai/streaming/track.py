"""One series of a stream: its law, and the bounded history from which a new plan can be made.

Rows come in blocks. A plan serves for as long as the error of the current block stays within its allowance and no alarm
outgrows what the planner has seen. Otherwise the planner is asked again, for this block and the one before, starting
from the anchor: the law that was stored before those. Only the current block's log-likelihood is then revised, so that
the other serves to forget the anchor's error. Every decision depends on the rows alone.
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
from zakai.core.hints import NO_HINTS, PATIENCE, Hints, Lookout, stored
from zakai.core.problem import SMALLEST_TOL
from zakai.core.running_error import ODD, Answer, Found, Sums, Tally
from zakai.core.substeps import Unfit
from zakai.errors import AccuracyError, DataError, ZakaiError
from zakai.laws import Law
from zakai.model import continuous_observation
from zakai.model.table import Table
from zakai.model.validation import check
from zakai.streaming.checksum import Checksum
from zakai.streaming.stepper import Route, States, Stepper
from zakai.streaming.task import STRETCH, Basis, Task

Entry = tuple[float, ...]
"""A row: its number in the stream, its line (0 if it has none), t, the gap, the observations and the inputs."""

SUSPECT = 8.0
"""Rows that fit badly by so many nats may have favoured a mode that was dropped."""


class Pace(NamedTuple):
    """A plan in use."""

    basis: Basis
    states: States
    tally: Tally
    vetted: float = 0.0  # the greatest alarm that the planner has seen
    slack: float = 1.0  # by which the tolerance is widened, where the user set none and the planner missed its aim


class Outcome(NamedTuple):
    """After a row."""

    pace: Pace
    answer: Answer
    found: Found
    marks: list[Checkpoint]
    fork: tuple[States, Tally] | None = None  # as they were after the last of the rows that are `_final`


@dataclass(eq=False)
class Track:
    task: Task
    history: array = field(default_factory=lambda: array("d"))  # entries, end to end; with anchors, theirs comes first
    start: int = 0  # the entries before the current block
    checkpoints: list[Checkpoint] = field(default_factory=list)
    marks: list[Checkpoint] = field(
        default_factory=list
    )  # the laws before the current block, which will be the anchors
    closed: Sums = Sums()  # of the blocks before the current one
    sums: Sums = Sums()  # of all
    pace: Pace | None = None
    fork: tuple[States, Tally] | None = None  # as in `Outcome`; a saved state does not keep it
    dropped: Checksum | None = Checksum()  # of the rows before the history; None if a saved state lacked it
    lookout: Lookout = Lookout()

    @cached_property
    def width(self) -> int:
        return 4 + len(self.task.model.system.columns) + len(self.task.model.system.inputs)

    def entries(self, *more: Entry) -> np.ndarray:
        return np.concatenate([self.history, *more]).reshape(-1, self.width)

    def cells(self, place: int) -> array:
        """The observations and inputs of an entry."""
        return self.history[place * self.width + 4 : (place + 1) * self.width]

    def take(self, entry: Entry, share: float, other: Basis | None) -> Answer:
        """Use a row or, on any error, stay as before. `share` is of the allowance, and `other` another series' plan."""
        task, count = self.task, len(self.history) // self.width + 1
        before = tuple(self.history[-self.width :])
        holed = bool(task.paths) and any(math.isnan(row[4 + j]) for row in (before, entry) if row for j in task.paths)
        final = self._final(self.entries(entry)) if holed else count
        if final < count and count - self.start > task.block + STRETCH:
            raise DataError(
                f"{task.table(np.array([entry]), False).where(0)}: for {STRETCH} rows, none has had a sample of every "
                "Integrated column, which a stream needs to let go of its history. Use filter, a longer history, or "
                "Increments."
            )
        try:
            outcome = self._bridge(entry, share) if holed else self._step(self.pace, before, entry, count, share)
        except Unfit:
            outcome = None
        if outcome is None:
            outcome = self._recover(self.entries(entry), share, other)
        elif count in (task.settled, self.start + 1) and self._wasteful(outcome.pace, count):
            with suppress(AccuracyError):
                outcome = self._recover(self.entries(entry), share, other, routine=True)

        if outcome.pace.basis.stepper.watch and not holed:
            outcome, self.lookout = self._audited(outcome, before, entry, share)
        (pace, answer, found, marks, self.fork), loglik = outcome, self.sums.loglik
        self.history.extend(entry)
        self.pace, self.marks, self.sums = pace, marks, self.closed.plus(pace.tally.sums)
        if holed:  # a sample tells of all the rows since the one before
            answer = answer._replace(loglik=self.sums.loglik - loglik)
        if count - self.start >= task.block and final == count:
            if self.start:
                gone = self.entries()[: self.start - 1]
                self.dropped = self.dropped and self.dropped.added(gone[:, 2], gone[:, 4:])
                self.history, self.checkpoints = self.history[(self.start - 1) * self.width :], self.marks
            self.start, self.marks = len(self.history) // self.width, pace.basis.stepper.checkpoints(pace.states, found)
            self.pace, self.closed = pace._replace(tally=pace.tally.renewed()), self.sums
        return answer

    def revise(self, entries: np.ndarray, changed: int, share: float) -> Answer:
        """Take a history whose cells differ from entry `changed` on or, on any error, stay as before."""
        closed = self.closed
        if changed < self.start:
            if self._final(entries[: self.start]) < self.start:
                where = self.task.table(entries, False).where(self.start - 1)
                raise DataError(f"{where}: the stream has stored its law at this sample, so it cannot be taken back.")
            closed = self._block(entries, share)
            if self.checkpoints:
                was = self._block(self.entries(), share)
                closed = closed.plus(self.closed).plus(was._replace(loglik=-was.loglik))
        pace, answer, _, marks, self.fork = self._recover(entries, share, None)
        self.history, self.pace, self.marks = array("d", entries.ravel()), pace, marks
        self.closed, self.sums = closed, closed.plus(pace.tally.sums)
        self.lookout = self._caught_up(pace.basis)
        return answer

    def _caught_up(self, basis: Basis) -> Lookout:
        """A new lookout, which has taken the rows that this plan was made for."""
        lookout, entries, found = Lookout(), basis.entries, basis.planned.solution.estimate
        if (
            (watch := basis.stepper.watch)
            and watch.multimodal
            and not np.isnan(entries[:, 4:][:, self.task.paths]).any()
        ):
            for k in range(bool(basis.checkpoints), len(entries)):
                table = partial(self.task.table, entries[max(k - 1, 0) : k + 1], k > 0)
                answer = Answer(found.loglik[k], found.mean[k], found.sd[k], 0.0)
                lookout = watch.after(lookout._replace(awake=PATIENCE), table, answer)[0]
        return lookout

    def _audited(self, outcome: Outcome, before: Entry, entry: Entry, share: float) -> tuple[Outcome, Lookout]:
        """By a new plan, if the lookout sees a narrow feature or a far mode that the outcome's may miss."""

        def table() -> Table:
            return self.task.table(np.array([before, entry] if before else [entry]), bool(before))

        def looked(outcome: Outcome) -> tuple[Lookout, Hints | None]:
            new = self.pace is None or outcome.pace.basis is not self.pace.basis
            lookout = self.lookout._replace(awake=PATIENCE, vetted=0.0) if new else self.lookout
            watch = outcome.pace.basis.stepper.watch
            return watch.after(lookout, table, outcome.answer) if watch else (lookout._replace(modes=None), None)

        fresh = outcome.pace.basis.entries[-1, 0] == entry[0]
        lookout, hints = looked(outcome)
        if not fresh and (hints or outcome.pace.basis.stepper.watch.near_feature(table, outcome.answer)):
            lookout, hints = looked(outcome := self._recover(self.entries(entry), share, None))
        if not hints:
            return outcome, lookout
        if self.checkpoints and not stored(self.checkpoints[0], hints):
            raise self._beyond(outcome.pace.basis, "the rows up to here favour a far mode that was dropped before")
        if not self.task.solver.monte_carlo:
            lookout, _ = looked(outcome := self._recover(self.entries(entry), share, None, hints=hints))
        return outcome, lookout._replace(vetted=hints.depth - math.log(outcome.pace.basis.aim) + 1)

    def _block(self, entries: np.ndarray, share: float) -> Sums:
        """Of the block before the current one."""
        return replace(self, start=0)._recover(entries[: self.start], share, None).pace.tally.sums

    def law(self) -> Law:
        pace, entries = self.pace, self.entries()
        if pace is None or not pace.basis.holds:
            pace = self._recover(entries, 1.0, None).pace
        return pace.basis.stepper.law(pace.states, entries[-1, 2])

    def _step(self, pace: Pace | None, before: Entry, entry: Entry, count: int, share: float) -> Outcome:
        """By the plan in use."""
        if pace is None or not pace.basis.holds:
            raise Unfit
        task, stepper = self.task, pace.basis.stepper

        def table() -> Table:
            return task.table(np.array([before, entry] if before else [entry]), bool(before))

        first, held = not before, (before or entry)[self.width - len(task.model.system.inputs) :]
        steps = stepper.steps((*entry[2:4], first, first, True, *entry[4:], *held, False), table)
        states, found = stepper.advance(pace.states, steps)
        if found[0][ODD] or not before:
            check(task.model, table())
        tally, answer = stepper.mix.added(pace.tally, found, steps.error_floor)
        if not self._miss(tally, answer, count, share, pace.slack) <= 1 or stepper.mix.doubted(tally, found):
            raise Unfit
        if tally.alarm > pace.vetted:
            margin = stepper.kernels[0].alarm_margin(stepper.problem.tol)
            spare = margin if margin > pace.vetted else 2 * pace.vetted
            if tally.alarm > spare or _suspect(stepper, steps, found, tally):
                raise Unfit
        return Outcome(Pace(pace.basis, states, tally, pace.vetted, pace.slack), answer, found, self.marks)

    def _final(self, entries: np.ndarray) -> int:
        """How many of the entries no later sample can change: those up to the last sample of every path."""
        sampled = (np.flatnonzero(~np.isnan(entries[:, 4 + column])) for column in self.task.paths)
        return min((int(rows[-1]) + 1 for rows in sampled if rows.size), default=len(entries))

    def _bridge(self, entry: Entry, share: float) -> Outcome:
        """`_step`, where a path lacks a sample. The next one sends the filter back over the rows since the last."""
        entries, pace = self.entries(entry), self.pace
        done, final, empty = len(entries) - 1, self._final(entries[:-1]), np.isnan(entries[-2:, 4:][:, self.task.paths])
        if final < done and (empty[0] & ~empty[-1]).any():
            done, pace = final, pace and self.fork and pace._replace(states=self.fork[0], tally=self.fork[1])
        return self._walk(pace, entries, done, share)

    def _walk(self, pace: Pace | None, entries: np.ndarray, done: int, share: float) -> Outcome:
        """Through the entries after the first `done`, by the plan in use."""
        model, count, final, fork = self.task.model, len(entries), self._final(entries), self.fork
        y = continuous_observation.straightened(model.system, model.values, self.task.table(entries, False)).rows.y
        rows = np.column_stack([entries[:, :4], y, entries[:, 4 + y.shape[1] :]])
        for k in range(done, count):
            if k == final and pace:
                fork = pace.states, pace.tally
            outcome = self._step(pace, tuple(rows[k - 1].tolist()) if k else (), tuple(rows[k].tolist()), count, share)
            pace = outcome.pace
        return outcome._replace(fork=fork)

    def _wasteful(self, pace: Pace, count: int) -> bool:
        """Whether a cheaper plan may do: this one was made for few rows, or for a surprise that is long past."""
        basis, task = pace.basis, self.task
        quick = basis.stepper.kernels[0].quick_steps
        if count == task.settled:
            return task.settles and quick and not basis.roomy
        gone = bool(self.checkpoints) and not basis.routine and basis.entries[-1, 0] < self.history[0]
        return gone and (pace.vetted > SUSPECT or task.settles and not (quick and basis.roomy))

    def _miss(self, tally: Tally, answer: Answer, count: int, share: float, slack: float = 1.0) -> float:
        """The error as a multiple of what is allowed."""
        allowed = min(slack * self.task.allowance(count, share), 1) + ROUNDING * abs(tally.sums.loglik)
        return max(tally.sums.error / allowed, answer.error / min(slack * self.task.tol, 1))

    def _recover(
        self, entries: np.ndarray, share: float, other: Basis | None, routine: bool = False, hints: Hints = NO_HINTS
    ) -> Outcome:
        """By another plan."""
        task, count = self.task, len(entries)
        roomy = task.settles and count >= task.settled
        untried = other and task.shares and not self.start and other is not (self.pace and self.pace.basis)
        if other and untried and other.holds and (other.roomy or not roomy):
            with suppress(Unfit):
                return self._walk(Pace(other, other.stepper.first, Tally()), entries, 0, share)

        # With one state, accuracy is so cheap that a plan should last. Otherwise the stream may end before it pays.
        cheap = task.model.system.dim == 1 and not task.solver.monte_carlo
        aim = max(task.allowance(count, share / (8 if cheap else 2)), SMALLEST_TOL)
        for tried in ([(aim, True)] if roomy else []) + [(aim, False), (max(aim / 4, SMALLEST_TOL), False)]:
            basis = Basis(task, entries, self.checkpoints, *tried, routine, hints=hints)
            (pace, answer, found, marks, fork), steps = self._replay(basis)
            problem, solution, _ = basis.planned
            miss, missed = self._miss(pace.tally, answer, count, share), problem.error_ratio(solution.estimate) > 1
            if miss <= 1 or missed and not basis.roomy:
                break
        if max(level.overlooked for level in basis.stepper.levels) > task.tol:
            raise AccuracyError(f"{problem.table.where(-1)}: the stream cannot go on. {solution.failure_reason}")
        # Two anchors that differ by much may both be further off.
        slight = max(pace.tally.sums.error, answer.error) < max(0.01, 4 * task.tol)
        if task.options.tol is None and (missed or miss > 1 and slight):
            pace = pace._replace(slack=max(1, 3 * miss))
        if not self._miss(pace.tally, answer, count, share, pace.slack) <= 1 or basis.stepper.mix.doubted(
            pace.tally, found
        ):
            raise self._shortfall(basis, pace.tally, answer, missed)
        if self.checkpoints and _suspect(basis.stepper, steps, found, pace.tally):
            self._require_forgotten(basis, pace, answer)
        return Outcome(pace, answer, found, marks, fork)

    def _replay(self, basis: Basis) -> tuple[Outcome, Route]:
        """Take the history by a new plan's own steps."""
        stepper, tally, vetted, marks = basis.stepper, Tally(), 0.0, []
        states: States = stepper.first
        final, fork, worst = self._final(basis.entries), None, 0.0
        for count, steps in enumerate(stepper.planned(), 1):
            states, found = stepper.advance(states, steps)
            tally, answer = stepper.mix.added(tally, found, 0.0)
            vetted, worst = max(vetted, tally.alarm), max(worst, answer.error)
            if count == self.start:
                tally, marks = tally.renewed(), stepper.checkpoints(states, found)
            if count == final < len(basis.entries):
                fork = states, tally
        if stepper.mix.trust and stepper.mix.trust.calibrated:  # copies have shown the error of the earlier rows too
            answer = answer._replace(error=worst)
        return Outcome(Pace(basis, states, tally, vetted), answer, found, marks, fork), steps

    def _require_forgotten(self, basis: Basis, pace: Pace, answer: Answer) -> None:
        """A mode that the anchor lacks cannot matter if the history gives the same answer from the model's prior."""
        with suppress(ZakaiError):
            fresh = self.task.plan(basis.entries, True, None, basis.aim, False, NO_HINTS).solution.estimate
            moved = np.maximum(
                abs(basis.planned.problem.fk.space.wrap(fresh.mean[-1] - answer.mean)), abs(fresh.sd[-1] - answer.sd)
            )
            allowed = self.task.tol * pace.slack * (4 if self.task.solver.monte_carlo else 1)
            changed = abs(fresh.loglik[self.start :].sum() - pace.tally.sums.loglik)
            if changed <= allowed and not (moved > allowed * fresh.sd[-1]).any():
                return
        raise self._beyond(basis, "the rows up to here fit badly, and may favour a far mode that was dropped before")

    def _shortfall(self, basis: Basis, tally: Tally, answer: Answer, missed: bool) -> AccuracyError:
        if self.checkpoints and not missed:
            return self._beyond(basis, "this row depends on a part of the law that was too coarsely kept at")
        where, errors = basis.planned.problem.table.where(-1), (tally.sums.error, answer.error)
        reached = "{:.2g} in the log-likelihood of the latest rows and {:.2g} sd in this row's moments".format(*errors)
        reached = f"It reached {reached}." if math.isfinite(sum(errors)) else "Its error could not be estimated."
        failure_reason = basis.planned.solution.failure_reason
        return AccuracyError(
            f"{where}: the stream cannot hold tol = {self.task.tol:g} here. {reached} {failure_reason}".strip()
        )

    def _beyond(self, basis: Basis, cause: str) -> AccuracyError:
        return AccuracyError(
            f"{basis.planned.problem.table.where(-1)}: {cause} row {basis.entries[0, 0]:.0f}, where the stream's "
            "history begins. Check the row; or start again with a longer history, or use filter."
        )


def _suspect(stepper: Stepper, steps: Route, found: Found, tally: Tally) -> bool:
    return tally.alarm > SUSPECT and stepper.solver.drops_modes and stepper.rivalled(steps, found, tally.alarm)
