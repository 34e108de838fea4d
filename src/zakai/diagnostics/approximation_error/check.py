"""How far an approximate filter is from the optimal one, on the user's own data."""

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from zakai.arguments import one_of, whole
from zakai.core.error import ROUNDING
from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.diagnostics.approximation_error.combine import LOST, MISSING, SHARP, Errors, judge
from zakai.diagnostics.approximation_error.result import Check, Proven
from zakai.diagnostics.approximation_error.supremum import ceilings
from zakai.diagnostics.divergence import by_row
from zakai.errors import AccuracyError, InputError
from zakai.inference.filter import infer
from zakai.inference.result import Result
from zakai.io.tables import read_table
from zakai.model import continuous_observation
from zakai.model.model import Model
from zakai.numerics.precision import float64
from zakai.numerics.trees import take
from zakai.solvers import APPROXIMATE
from zakai.solvers.auto import choose
from zakai.solvers.gaussian import bounds, probe
from zakai.solvers.gaussian.kernel import GaussianFilter
from zakai.solvers.gaussian.residuals import Trace
from zakai.solvers.kalman.kernel import KalmanFilter
from zakai.solvers.options import Options
from zakai.solvers.particle.scout import Frame, scout

__all__ = ["Check", "check"]

GRID_TOL = {1: 1e-3, 2: 1e-2}
"""Three states take the grid's default."""

DISTANCES = {1: 2000, 2: 100, 3: 20}
"""Rows at which a grid's law is compared with the filter's as a whole."""


@float64
def check(
    model: Model,
    data: Any,
    *,
    method: str,
    tol: float | None = None,
    reference: str = "auto",
    probes: int | None = None,
    scouts: int | None = None,
    simulated: int | None = None,
    **options: Any,
) -> Check:
    """Run an approximate filter, with `tol` and `options` as in `filter`, and measure its error.

    The `reference` is the Kalman filter or the "grid" where one serves, and otherwise the "probe" with its scout;
    "projection" is a projection filter of higher degree. Three numbers cap the cost: the rows that are probed, the
    scout's particles, and the rows that are simulated for the budget. With `simulated=0` there is no budget.
    """
    asked = Options.of(method=one_of("approximate method", method, (*APPROXIMATE, "particle")), tol=tol, **options)
    one_of("reference", reference, ("auto", "grid", "probe", "projection"))
    for name, value, least in (("probes", probes, 0), ("scouts", scouts, 256), ("simulated", simulated, 0)):
        if value is not None:
            whole(name, value, least)
    if _referee(model, reference) == "projection" and (model.system.dim > 2 or (asked.degree or 0) >= 8):
        raise InputError('The reference "projection" needs one or two states, and a filter of degree below 8.')
    table = read_table(data, model.layout, model.system.columns)
    return check_of(infer(Result, "filtered", model, table, asked), asked, reference, probes, scouts, simulated)


@float64
def check_of(
    result: Result,
    options: Options,
    reference: str = "auto",
    probes: int | None = None,
    scouts: int | None = None,
    simulated: int | None = None,
    optimal: Result | None = None,
) -> Check:
    """`check`, for a filter that has been run with these options. `optimal` is an exact filter's result, if at hand."""
    model = result.model
    if (continuous_observation.last_samples(model.system, model.values, result.table.rows) >= 0).any():
        # The probe and the scout follow one line of steps, with no branches.
        table = continuous_observation.straightened(model.system, model.values, result.table)
        result, optimal = infer(Result, "filtered", model, table, options), None
    name = optimal.method if optimal else _referee(model, reference)
    subject, errors, notes = _Subject(result, options), None, []
    if name not in ("probe", "particle"):
        try:
            errors = subject.compared(name, probes, optimal)
        except AccuracyError as error:
            if reference != "auto":
                raise
            notes.append(f"The {name} filter could not serve as the reference. {error}")
    if errors is None:
        name, errors = subject.probed(probes, scouts)
    return Check(subject.result, name, errors, subject.proven(simulated), tuple(notes))


def _referee(model: Model, reference: str) -> str:
    return choose(model, Options(reference)).name if reference in ("auto", "grid") else reference


class _Subject:
    """The filter under test. Its run may have more rows than the table, and a system of its own."""

    picked: np.ndarray

    def __init__(self, result: Result, options: Options) -> None:
        assert isinstance(result.laws, RunLaws)
        # Samples of a known state differ by rounding, which is no yardstick.
        self.blurred = (result.sd > 0) & (result.sd < ROUNDING * abs(result.mean))
        self.options, self.laws = options, result.laws
        self.result = replace(result, sd=np.where(self.blurred, 0, result.sd)) if self.blurred.any() else result
        table, self.picked = self.laws.finer or (result.table, np.arange(len(result.table)))
        self.problem = Problem(self.laws.run.kernel.fk, table, 1.0)

    @cached_property
    def evidence(self) -> np.ndarray:
        """Each row's log-likelihood as the run has it, which for a continuous record is not a ratio against noise."""
        if self.laws.finer is None:
            return self.result.row_loglik
        return np.diff(np.cumsum(self.laws.run.infos(self.laws.params).loglik)[self.laws.steps], prepend=0)

    @cached_property
    def trace(self) -> Trace | None:
        return (
            Trace.of(cast(Any, self.result.solver), self.problem, self.laws)
            if isinstance(self.laws.run.kernel, GaussianFilter | KalmanFilter)
            else None
        )

    @cached_property
    def frame(self) -> Frame:
        whiten = None
        if self.trace is not None:
            T, D, _ = take(self.trace.nodes.after.P, self.trace.picked)
            whiten = np.linalg.inv(T) / np.sqrt(np.where(D > 0, D, np.inf))[:, None]
        return Frame(self.result.mean, self.result.sd, whiten, self.problem.fk.space)

    def in_sds(self, mean: Any, rows: Any = slice(None)) -> np.ndarray:
        own, sd = self.result.mean[rows], self.result.sd[rows]
        return np.asarray(self.problem.fk.space.wrap(mean - own)) / np.where(sd > 0, sd, np.inf)

    def compared(self, name: str, probes: int | None, optimal: Result | None) -> Errors:
        """With a better filter."""
        result, dim = self.result, len(self.result.states)
        better = Options(name, GRID_TOL.get(dim) if name == "grid" else None)
        if name == "projection":
            # Both would share the error of their steps, unless the tol shortened these.
            own = 2 if self.trace is not None or result.method != name else self.options.degree or 4
            better = Options(name, 0.01 if own > 2 else None, degree=own + 2)
        try:
            best = optimal or infer(Result, "filtered", result.model, result.table, better)
        except AccuracyError as error:
            if error.result is None or not (error.result.moment_error or 0) < 0.1:
                raise
            best = error.result
        assert isinstance(best.laws, RunLaws)
        shift, hellinger = self.in_sds(best.mean), np.full(len(best.sd), np.nan)
        if result.method != "particle":
            rows = probe.spread_out(len(hellinger), DISTANCES.get(dim, 1000) if probes is None else probes)
            try:
                values, doubts = by_row(best, result, "hellinger", rows)
                hellinger[rows] = np.where((doubts < 0.1 + values / 2) & ~self.blurred[rows].any(1), values, np.nan)
            except InputError:
                pass  # counts have no density, and nor has an ensemble with fewer members than states
        outside = self.frame.mass_outside(best.laws)
        if self.trace is None and (outside > LOST).any():
            outside -= self.frame.mass_outside(self.laws)
        varies = (result.sd > 0) & np.isfinite(shift)
        rms = float(np.sqrt(np.mean(shift[varies] ** 2))) if varies.any() else 0.0
        lost, se = outside > LOST, np.nan if best.loglik_error is None else best.loglik_error
        status = np.where(lost, MISSING, SHARP).astype(object)
        found = shift, hellinger, outside.clip(0, 1), lost, status, best.row_loglik, best.loglik, se, rms
        return Errors(*found, noise=best.moment_error or 0.0)

    def probed(self, probes: int | None, scouts: int | None) -> tuple[str, Errors]:
        """By the probe, where that applies, and the scout."""
        trace, found, seed, (rows, dim) = self.trace, None, self.options.seed, self.result.sd.shape
        with np.errstate(all="ignore"):
            if trace is not None and probes != 0 and probe.applies(trace):
                found = probe.probe(trace, probes, seed)
                shift = self.in_sds(trace.nodes.after.mean[trace.picked[found.rows]] + found.shift, found.rows)
                found = found._replace(shift=shift, loglik=found.loglik + trace.nodes.loglik.sum())
            most = scouts or 3 * 2 ** int(np.log2(np.clip(min(2048 * (1 + dim), 2e8 / (rows * dim)), 1024, 8192)))

            def send(confirm: bool) -> Any:
                return scout(self.problem, self.picked, self.frame, most if confirm else most // 3, seed)

            errors = judge(found, send, self.result.sd > 0)
        errors = errors._replace(loglik=errors.loglik + float((self.result.row_loglik - self.evidence).sum()))
        if self.result.method == "particle":
            errors = errors._replace(hellinger=np.full(rows, np.nan))
        return "scout" if found is None else "probe and scout", errors

    def proven(self, simulated: int | None) -> Proven:
        trace, result, system = self.trace, self.result, self.problem.fk.system
        unknown = np.full(len(result.sd), np.nan)
        local, stepping, evidence = unknown, unknown, self.evidence
        budget: bounds.Budget | str = "it is proven only for Gaussian filters"
        gaps = not system.discrete_time and self.laws.finer is None  # in which the law only diffuses
        if trace is not None:
            stepping, evidence = bounds.apart(trace, result.mean, result.sd), bounds.evidence(trace)
            if gaps:
                local = result.diagnostics["hellinger_bound"] if result.diagnostics else bounds.local(trace)
                local = np.where(trace.by_row(~trace.smooth), np.nan, local)
            effort = max(16_000 // system.dim, 800) if simulated is None else simulated
            budget = bounds.budget(trace, effort, self.options.seed) if effort else "it was not asked for"
        elif result.diagnostics and gaps and not self.problem.fk.space.bounded.any():
            local = result.diagnostics["hellinger_bound"]
        elif result.method == "enkf" and not self.problem.fk.structure.gaussian_observations:
            evidence = unknown
        tops = ceilings(system, self.laws.params, self.problem.table.rows)
        with np.errstate(over="ignore"):
            factor = np.maximum(np.exp(np.add.reduceat(tops, np.append(0, self.picked[:-1] + 1)) - evidence), 1)
        return Proven(np.minimum(local, 2**0.5), stepping, factor, budget)
