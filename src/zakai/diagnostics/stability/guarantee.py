"""The proven rate: the Riccati equation's for a linear model, and otherwise what convexity gives."""

from dataclasses import replace

import numpy as np

from zakai.diagnostics.stability import linear
from zakai.diagnostics.stability.comparison_model import ComparisonModel
from zakai.diagnostics.stability.curvature import chain_curvatures, diffusion_curvatures, information
from zakai.diagnostics.stability.schedule import Schedule
from zakai.diagnostics.stability.symbolic import SymbolicModel
from zakai.model import continuous_observation
from zakai.model.feynman_kac import FeynmanKac
from zakai.numerics.proofs.algebra import Unprovable
from zakai.results.stability import Guarantee

MOST_LINEAR_STATES = 4
"""For a larger linear model convexity is not tried: it could add only κ, and its algebra grows fast."""


def guarantee(fk: FeynmanKac, schedule: Schedule) -> Guarantee:
    """What can be proven of the model when it is observed on this schedule, or what stands in the way."""
    continuous_columns = continuous_observation.columns(fk.system, fk.params)
    continuous = [bool(continuous_columns[fk.columns.index(group[0])]) for group in fk.column_groups]
    steady = inexact = None
    try:
        steady = linear.steady_state(fk, schedule, continuous)
    except Unprovable as obstacle:
        inexact = f"no exact rate, as {obstacle}"
    if steady and fk.dim > MOST_LINEAR_STATES:
        found = Guarantee()
    else:
        with np.errstate(all="ignore"):
            found = _by_convexity(fk, schedule, continuous, continuous_columns)
    checks = {"linear model": inexact or ("holds" if steady else "not linear and Gaussian")} | found.checks
    found = replace(found, checks=checks, continuous=bool(continuous) and all(continuous))
    if steady:
        return replace(found, rate=steady.rate, theorem="riccati", sharper_rate=None, failed=None, steady=steady)
    if found.failed and inexact:
        return replace(found, failed=f"The model is linear, but has {inexact}. {found.failed}")
    return found


def _by_convexity(
    fk: FeynmanKac, schedule: Schedule, continuous: list[bool], continuous_columns: np.ndarray
) -> Guarantee:
    found = Guarantee()
    bounded = False
    try:
        model = SymbolicModel(fk, schedule, found.checks)
        if fk.discrete_time:
            comparison = chain_curvatures(model, continuous)
        else:
            comparison, bounded = diffusion_curvatures(model, continuous)
            if np.isfinite(comparison.potential):
                found = replace(found, kappa_squared=2 * comparison.potential)
        comparison.require_finite()
        J = information(model, continuous)
    except Unprovable as obstacle:
        return replace(found, failed=f"The theorem does not apply, as {obstacle}.")

    rows = schedule.rows
    if rows is None or all(continuous):
        if rows is None:  # observations at unknown times cannot count in the filter's favour
            J = np.minimum(J, 0)
        if np.any(J < 0) or fk.discrete_time:
            return replace(found, failed="The rate depends on the rows' times: give the data, or their spacing.")
        rate = comparison.continuous_rate()
    else:
        rate = comparison.steady_rate(rows, J)
    if not rate:
        return replace(found, failed=_why_no_rate(comparison, J, continuous, schedule))
    # A record says nothing of any time before its first row.
    if rows is not None and schedule.given and not np.isnan(rows.y[rows.starts_series][:, continuous_columns]).any():
        found = replace(found, contraction=comparison.contraction(rows, J))
    if continuous and all(continuous):
        return replace(found, rate=rate / 2**0.5, sharper_rate=rate, theorem="published" if bounded else "convexity")
    return replace(found, rate=rate, theorem="convexity")


def _why_no_rate(comparison: ComparisonModel, J: np.ndarray, continuous: list[bool], schedule: Schedule) -> str:
    if comparison.singular_values:
        return "The readings are not proven to outweigh the chain's own growth."
    causes = []
    if comparison.terminal < 0:
        causes.append(f"A.1 fails, since the drift may push states apart at a rate of up to {-comparison.terminal:.4g}")
    if comparison.potential <= 0:
        causes.append(f"A.2 fails, since the proven κ² = {2 * comparison.potential + 0:.4g} is not positive")
    if np.any(J < 0):
        causes.append("the likelihood is not shown to be log-concave")
    text = "; and ".join(causes) or "the bound does not contract"
    if not all(continuous):
        if schedule.rows is None:
            text += ". Give the data, or their spacing, for the readings to count"
        else:
            text += ". The readings are not proven to make up for that"
    return f"{text[0].upper()}{text[1:]}."
