"""How far an approximate filter is from the optimal one, on the user's own data.

The estimates compare it with a reference (`solvers.references`). docs/checking.md proves the bounds.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zakai.arguments import whole
from zakai.core.error import ROUNDING
from zakai.core.laws import RunLaws
from zakai.core.problem import Problem
from zakai.core.solver import Solver
from zakai.diagnostics.approximation_error.combine import LOST, combine
from zakai.diagnostics.approximation_error.result import Check
from zakai.diagnostics.approximation_error.supremum import log_suprema
from zakai.diagnostics.divergence import by_row
from zakai.errors import AccuracyError, InputError
from zakai.inference.filter import infer
from zakai.inference.result import Result
from zakai.io.tables import read_table
from zakai.model import continuous_observation
from zakai.model.model import Model
from zakai.numerics.precision import float64
from zakai.results.check import CLOSE, MISSING, SHARP, Errors, Proven
from zakai.solvers.options import Options
from zakai.solvers.references import Subject, described, require_approximate, require_reference, spread_out

__all__ = ["Check", "check"]

DISTANCES, DISTANCES_OTHERWISE = {1: 2000, 2: 100, 3: 20}, 1000
"""Rows at which whole laws are compared, by the number of states. Past three they are Gaussian, and so cheap again."""

FEWEST_SCOUTS = 256


@float64
def check(
    model: Model,
    data: Any,
    *,
    method: str | Solver,
    tol: float | None = None,
    reference: str = "auto",
    probes: int | None = None,
    scouts: int | None = None,
    simulated: int | None = None,
    **options: Any,
) -> Check:
    """Run an approximate filter, and measure its distance from the optimal one.

    Args:
        model: The model, at its parameters' values.
        data: The table, as in `filter`.
        method: The filter to check: "ekf", "ukf", "laplace", "projection", "enkf" or "particle".
        tol: That filter's tolerance, as in `filter`.
        reference: What stands in for the optimal filter. "auto" takes the Kalman filter or the "grid" where one serves,
            and otherwise the "probe" with its scout, which are Monte Carlo estimates. "projection" is a projection
            filter of higher degree.
        probes: The most rows that are probed, or at which two whole laws are compared.
        scouts: The most particles of the scout.
        simulated: The rows that are simulated for the budget. With 0 there is no budget.
        **options: The filter's, as in `filter`.

    Returns:
        The `verdict` and its evidence: the error of the means in `shift` (rows, states), the `hellinger` distances
            (rows,), the `lost_rows`, and the bounds that can be proven.
    """
    require_approximate(method, or_monte_carlo=True)
    asked = Options.of(method=method, tol=tol, **options)
    require_reference(model, asked, reference)
    for name, value, least in (("probes", probes, 0), ("scouts", scouts, FEWEST_SCOUTS), ("simulated", simulated, 0)):
        if value is not None:
            whole(name, value, least)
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
    model, dim = result.model, len(result.states)
    if (continuous_observation.last_samples(model.system, model.values, result.table.rows) >= 0).any():
        # The probe and the scout follow one line of steps, with no branches.
        table = continuous_observation.straightened(model.system, model.values, result.table)
        result = infer(Result, "filtered", model, table, options)
        optimal = None
    # Samples of a known state differ by rounding, which is no yardstick.
    rounding = (result.sd > 0) & (result.sd < ROUNDING * abs(result.mean))
    if rounding.any():
        result = replace(result, sd=np.where(rounding, 0, result.sd))
    subject = _subject(result)

    notes: tuple[str, ...] = ()
    if optimal is None and (better := subject.better_filter(model, options, reference)):
        name, its_options = better
        try:
            optimal = _reference_filter(result, its_options)
        except AccuracyError as error:
            if reference != "auto":
                raise
            notes = (f"The {name} filter could not serve as the reference. {error}",)
    if optimal is None:
        name, errors = _against_monte_carlo(result, subject, probes, scouts)
        against = described(name, result.solver, dim, grid_failed=bool(notes))
    else:
        errors = _against_filter(result, subject, optimal, probes, rounding)
        against = described(optimal.method, result.solver, dim, own=optimal.solver)
    return Check(result, against, errors, _proven(result, subject, simulated), notes)


def _subject(result: Result) -> Subject:
    laws = result.laws
    assert isinstance(laws, RunLaws)
    table, picked = laws.finer or (result.table, np.arange(len(result.table)))
    return Subject(result.solver, laws, result.mean, result.sd, Problem(laws.run.kernel.fk, table, tol=1.0), picked)


def _reference_filter(result: Result, options: Options) -> Result:
    """It may miss its tol, as long as it can still tell a close filter from a poor one."""
    try:
        return infer(Result, "filtered", result.model, result.table, options)
    except AccuracyError as error:
        if error.result is None or not (error.result.moment_error or 0) < CLOSE:
            raise
        return error.result


def _against_filter(result: Result, subject: Subject, optimal: Result, probes: int | None, known: np.ndarray) -> Errors:
    """`known` (rows, states) marks where the filter has no spread but for rounding."""
    assert isinstance(optimal.laws, RunLaws)
    shift = subject.in_sds(optimal.mean)
    varies = (result.sd > 0) & np.isfinite(shift)
    outside = subject.mass_outside(optimal.laws)
    if not subject.gaussian and (outside > LOST).any():
        outside -= subject.mass_outside(subject.laws)  # the filter's own law may reach as far
    lost = outside > LOST
    return Errors(
        shift=shift,
        hellinger=np.where(known.any(1), np.nan, _hellinger(optimal, result, probes)),
        outside=outside.clip(0, 1),
        lost=lost,
        status=np.where(lost, MISSING, SHARP).astype(object),
        row_loglik=optimal.row_loglik,
        loglik=optimal.loglik,
        loglik_se=np.nan if optimal.loglik_error is None else optimal.loglik_error,
        mean_error=float(np.sqrt(np.mean(shift[varies] ** 2))) if varies.any() else 0.0,
        noise=optimal.moment_error or 0.0,
    )


def _hellinger(optimal: Result, result: Result, most: int | None) -> np.ndarray:
    """The distances at up to `most` rows. They are NaN at the others, and where they cannot be resolved."""
    distances = np.full(len(result.table), np.nan)
    if most is None:
        most = DISTANCES.get(len(result.states), DISTANCES_OTHERWISE)
    rows = spread_out(len(distances), most)
    try:
        values, errors = by_row(optimal, result, "hellinger", rows)
    except InputError:  # particles and counts have no density, and nor has an ensemble with fewer members than states
        return distances
    distances[rows] = np.where(errors < CLOSE + values / 2, values, np.nan)
    return distances


def _against_monte_carlo(
    result: Result, subject: Subject, probes: int | None, scouts: int | None
) -> tuple[str, Errors]:
    """The name of the reference, and the errors: by the probe where that applies, and by the scout."""
    with np.errstate(all="ignore"):
        probed = subject.probe(probes)
        errors = combine(probed, partial(subject.scout, scouts), result.sd > 0)
    errors = errors._replace(loglik=errors.loglik + float((result.row_loglik - _log_evidence(result, subject)).sum()))
    if result.solver.monte_carlo:
        errors = errors._replace(hellinger=np.full(len(result.table), np.nan))
    return "scout" if probed is None else "probe and scout", errors


def _log_evidence(result: Result, subject: Subject) -> np.ndarray:
    """Each row's log-likelihood as the run has it, which for a continuous record is not a ratio against noise."""
    laws = subject.laws
    if laws.finer is None:
        return result.row_loglik
    return np.diff(np.cumsum(laws.run.infos(laws.params).loglik)[laws.steps], prepend=0)


def _proven(result: Result, subject: Subject, simulated: int | None) -> Proven:
    """Bayes' rule multiplies an error in total variation by at most sup g / ∫ g q⁻."""
    bounds = subject.bounds(_log_evidence(result, subject), result.diagnostics.get("hellinger_bound"), simulated)
    by_step = log_suprema(subject.problem.fk.with_params(subject.laws.params), subject.problem.table.rows)
    log_supremum = np.add.reduceat(by_step, np.append(0, subject.picked[:-1] + 1))
    with np.errstate(over="ignore"):
        factor = np.maximum(np.exp(log_supremum - bounds.log_evidence), 1)
    return Proven(np.minimum(bounds.hellinger, 2**0.5), bounds.time_step_error, factor, bounds.budget)
