"""A plan: runs at several resolutions, and how they combine into an answer and its error."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.engine.options import Options
from zakai.engine.sweep import Run, take
from zakai.methods.grid.common import Region
from zakai.methods.grid.patches import Window
from zakai.methods.method import Method, Report
from zakai.model.structure import Structure, structure
from zakai.model.system import System, Values
from zakai.model.table import Rows, Table
from zakai.numerics.bumps import Bump

ROUNDING = 1e-12
"""Every result may be off by this fraction of its size, beyond the tolerance."""


@dataclass(frozen=True)
class Hints:
    """What an audit found that an earlier plan had missed. Each planner takes those that it has a use for."""

    bumps: tuple[Bump, ...] = ()  # narrow features of a model with one state
    windows: tuple[Window, ...] = ()  # parts of the prior that need a lattice each
    span: tuple[Any, Any] = (np.inf, -np.inf)  # the corners of a box that holds a far mode
    depth: float = 0.0  # nats by which such a mode was once fainter than the tolerance
    particles: float = 0.0

    def joined(self, *others: "Hints") -> "Hints":
        """Only the first partition of the prior counts."""
        every, bumps = (self, *others), list[Bump]()
        for bump in (bump for hints in every for bump in hints.bumps):
            bumps += [] if any(known.holds(bump.centre) for known in bumps) else [bump]
        lows, highs = zip(*(hints.span for hints in every), strict=True)
        return Hints(
            tuple(bumps),
            next((hints.windows for hints in every if hints.windows), ()),
            (reduce(np.minimum, lows), reduce(np.maximum, highs)),
            max(hints.depth for hints in every),
            max(hints.particles for hints in every),
        )

    def exceed(self, other: "Hints", sampled: bool) -> bool:
        """Whether they ask more of a grid, or of particles if `sampled`, than the others did."""
        if sampled:
            return self.particles > other.particles
        wider = np.any(self.span[0] < other.span[0]) or np.any(self.span[1] > other.span[1])
        more = len(self.bumps) > len(other.bumps) or len(self.windows) > len(other.windows)
        return bool(wider or more or self.depth > other.depth + 1)


NO_HINTS = Hints()


@dataclass(frozen=True)
class Problem:
    """What a planner is asked."""

    system: System
    params: Values
    table: Table
    tol: float
    options: Options = Options()
    repeated: bool = False  # the plan will give many log-likelihoods, so a faster one is worth a longer search
    insist: bool = True  # the user set tol, so planners may go past their default amount of work
    roomy: bool = False  # a repeated plan should last as the parameters move, and its successors share its programs
    smoothed: bool = False  # the laws, and so the moments that are checked, are those given all rows
    wanted: Any = None  # if only some rows' laws matter, which: a planner may then estimate those alone, to save memory
    unlike: bool = False  # the series could be planned apart, so nodes that they share need not grow for long
    origin: Any = None  # in a stream, a `live.stepper.Origin`, which may put a stored law in place of the prior
    hints: Hints = NO_HINTS

    @cached_property
    def structure(self) -> Structure:
        return structure(self.system, self.params)

    @cached_property
    def region(self) -> Region:
        return Region.of(self.system, self.params)

    @property
    def resumed(self) -> bool:
        """Whether a stream's stored law stands in place of the prior."""
        return bool(self.origin) and self.origin.anchor is not None

    def run(self, method: Method, rows: Rows, longest: int, kind: type[Run] = Run) -> Run:
        return kind(method, rows, longest, self.smoothed, self.origin)

    def miss(self, estimate: "Estimate") -> float:
        """The error as a multiple of what is allowed."""
        total = estimate.loglik.sum()
        moments = 0 if self.repeated else estimate.moment_error.max() / self.tol
        worst = np.maximum(estimate.loglik_error / (self.tol + ROUNDING * abs(total)), moments)
        return float(worst) if np.isfinite(total + worst) else np.inf


class Undefined(Exception):
    """A planner found real mass at a state where a formula is undefined."""

    def __init__(self, row: int, x: np.ndarray) -> None:
        self.row, self.x = row, x


class Unlike(Exception):
    """A planner leaves an `unlike` problem to be divided."""


class Estimate(NamedTuple):
    """A plan's answer for each row of the data."""

    loglik: Any  # (rows,)
    mean: Any  # (rows, states)
    sd: Any  # (rows, states)
    loglik_error: Any  # of the total
    moment_error: Any  # (rows,) of the worst mean or sd, in that row's sd
    blame: Any  # (rows,) each row's part in loglik_error

    def gathered(self, wanted: np.ndarray, xp: Any = np) -> "Estimate":
        """At the rows that `Problem.wanted` names, which end with the last. It may have only those already."""
        if len(self.loglik) == len(wanted):
            return self
        owner = np.repeat(np.arange(len(wanted)), np.diff(wanted, prepend=-1))
        total: Any = (lambda a, owner, count: np.bincount(owner, a, count)) if xp is np else jax.ops.segment_sum
        loglik, blame = (total(a, owner, len(wanted)) for a in (self.loglik, self.blame))
        return Estimate(loglik, self.mean[wanted], self.sd[wanted], self.loglik_error, self.moment_error[wanted], blame)


@dataclass(frozen=True)
class Plan:
    """The answer is `value @ results`, and each line of `checks @ results` estimates one source of its error.

    The weights of `value` sum to one, and those of a check to zero. The first run is the finest, and supplies the laws.
    """

    name: str
    runs: tuple[Run, ...]
    value: Sequence[float] = (1.0,)
    checks: Sequence[Sequence[float]] = ()
    wrap: Callable[[Any], Any] | None = None  # takes a difference of means the short way round any circle
    rows: Any = None  # if the first run has more rows than the table, which of them stand for the table's
    finer: tuple[Table, np.ndarray] | None = None  # a table that the first run was planned for instead, and the same
    auditor: Any = None  # the `audit.Auditor` that has seen it
    overlooked: float = 0.0  # the mass which that found it to miss

    def passes(self, params: Values, estimate: Estimate | None = None) -> bool:
        """Whether its audit stands at other parameter values, where it gives this estimate."""
        return self.auditor is None or self.auditor.passes(self, params, estimate)

    def combine(self, reports: Sequence[Report], xp: Any = np) -> Estimate:
        """Join the runs' reports, with NumPy or `jax.numpy`."""
        rows = [
            report if len(run.real) == len(run.rows.t) else take(report._replace(extra=()), run.real)
            for run, report in zip(self.runs, reports, strict=True)
        ]
        return self.join(rows, reports[0].doubt.sum(), xp)

    def join(self, rows: Sequence[Report], doubt: Any, xp: Any = np) -> Estimate:
        """`combine`, from reports that have one step for each row of the data."""

        def change(weights: Sequence[float], field: str) -> Any:
            # Differences from the first run, so that a large common part adds no rounding.
            base, *others = (getattr(report, field) for report in rows)
            wrap = self.wrap if field == "mean" and self.wrap else lambda same: same
            total = sum(w * wrap(other - base) for w, other in zip(weights[1:], others, strict=True) if w)
            # An infinite moment is one that does not exist, and an infinite loglik an impossible row.
            return xp.where(xp.isinf(base), 0, total)

        loglik, mean, sd = (getattr(rows[0], field) + change(self.value, field) for field in ("loglik", "mean", "sd"))
        error, blame, moved = doubt + self.overlooked, rows[0].doubt, xp.zeros_like(mean)
        for check in self.checks:
            shift = change(check, "loglik")
            # The total can cancel by chance; its partial sums and its root sum of squares cannot.
            error = error + xp.maximum(abs(xp.cumsum(shift)).max(), xp.sqrt(shift @ shift))
            blame = blame + abs(shift)
            moved = moved + xp.maximum(abs(change(check, "mean")), abs(change(check, "sd")))
        excess = moved - ROUNDING * abs(mean)
        return Estimate(loglik, mean, sd, error, xp.where((excess <= 0) | xp.isinf(sd), 0, excess / sd).max(1), blame)

    def across(self, found: Sequence[Estimate], xp: Any = np) -> Estimate:
        """`join`, where whole plans of this kind stand in place of runs. Their own errors add to the checks'."""
        joined = self.join([Report(part.loglik, part.mean, part.sd, 0 * found[0].blame) for part in found], 0.0, xp)

        def total(field: str) -> Any:
            own = (abs(w) * getattr(part, field) for w, part in zip(self.value, found, strict=True) if w)
            return sum(own, getattr(joined, field))

        return joined._replace(**{field: total(field) for field in ("loglik_error", "moment_error", "blame")})

    def estimate(self, params: Values, wanted: Any = None) -> Estimate:
        """At every row, or at those `wanted`, each with the log-likelihood since the one before."""
        if wanted is None:
            return self.combine([run.reports(params) for run in self.runs])
        reports = [run.gathered(params, run.real[wanted]) for run in self.runs]
        return self.join(reports, reports[0].doubt.sum())


class Attempt(NamedTuple):
    """What planners yield, each better than the last, until the caller is content or they run out."""

    plan: Plan
    estimate: Estimate
    trouble: str = ""  # what limits it, for the message if nothing better follows


Planner = Callable[[Problem], Iterator[Attempt]]


def best_of(problem: Problem, planner: Planner) -> Attempt:
    """The first attempt that meets the tolerance, or else the nearest."""
    best = None
    with np.errstate(all="ignore"):
        for attempt in planner(problem):
            if (miss := problem.miss(attempt.estimate)) <= 1:
                return attempt
            if best is None or miss <= problem.miss(best.estimate):
                best = attempt
    assert best is not None
    return best
