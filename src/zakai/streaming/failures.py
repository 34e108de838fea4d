"""When a stream cannot go on, and the messages that say why."""

import math
from contextlib import suppress

import numpy as np

from zakai.core.hints import NO_HINTS
from zakai.core.running_error import Answer, Found, RunningError
from zakai.errors import AccuracyError, ZakaiError
from zakai.streaming.planning import Planning
from zakai.streaming.stepper import Route, Stepper

BAD_FIT = 8.0
"""Rows that fit badly by so many nats may have favoured a mode that was dropped."""

SPREAD = 4
"""Two Monte Carlo results agree within so many of their standard errors."""


def may_have_dropped_a_mode(stepper: Stepper, route: Route, found: Found, account: RunningError) -> bool:
    """Whether the rows up to this one fit badly, and it leaves a place for a mode that they could have favoured."""
    fit_badly = account.alarm > BAD_FIT
    return fit_badly and stepper.solver.drops_modes and stepper.leaves_room_for_a_mode(route, found, account.alarm)


def require_forgotten(planning: Planning, start: int, account: RunningError, answer: Answer, slack: float) -> None:
    """A mode that the checkpoint lacks cannot matter if the history gives the same answer from the model's prior.

    `account` is that of the history from entry `start` on, and `slack` widens the tolerance.
    """
    setup = planning.setup
    allowed = setup.tol * slack * (SPREAD if setup.solver.monte_carlo else 1)
    with suppress(ZakaiError):
        fresh = setup.plan(planning.entries, True, None, planning.aim, False, NO_HINTS).solution.estimate
        shift = planning.planned.problem.fk.space.wrap(fresh.mean[-1] - answer.mean)
        moved = np.maximum(abs(shift), abs(fresh.sd[-1] - answer.sd))
        changed = abs(fresh.loglik[start:].sum() - account.sums.loglik)
        if changed <= allowed and not (moved > allowed * fresh.sd[-1]).any():
            return
    raise beyond_history(planning, "the rows up to here fit badly, and may favour a far mode that was dropped before")


def tolerance_not_met(planning: Planning, account: RunningError, answer: Answer, missed: bool) -> AccuracyError:
    """If the solver has not `missed` its own aim, the fault lies with the checkpoint that it started from."""
    if planning.checkpoints and not missed:
        return beyond_history(planning, "this row depends on a part of the law that was too coarsely kept at")
    reached = "Its error could not be estimated."
    if math.isfinite(account.sums.error + answer.error):
        reached = (
            f"It reached {account.sums.error:.2g} in the log-likelihood of the latest rows and {answer.error:.2g} sd "
            "in this row's moments."
        )
    problem, solution = planning.planned
    cause = f"the stream cannot hold tol = {planning.setup.tol:g} here. {reached} {solution.failure_reason}"
    return AccuracyError(f"{problem.table.where(-1)}: {cause}".strip())


def beyond_history(planning: Planning, cause: str) -> AccuracyError:
    """The `cause` ends with a word such as "before", which leads on to the first row of the history."""
    return AccuracyError(
        f"{planning.planned.problem.table.where(-1)}: {cause} row {planning.entries[0, 0]:.0f}, where the stream's "
        "history begins. Check the row; or start again with a longer history, or use filter."
    )
