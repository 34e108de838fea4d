"""The proven rate: the Riccati equation's for a linear model, and otherwise what convexity gives."""

from dataclasses import replace
from typing import Any

import numpy as np

from zakai.diagnostics.stability import linear
from zakai.diagnostics.stability.comparison_model import Transfer, contraction, steady_rate
from zakai.diagnostics.stability.curvature import Curvatures, Exact, information
from zakai.diagnostics.stability.schedule import Schedule
from zakai.model import continuous_observation
from zakai.model.system import System
from zakai.model.terms import Values
from zakai.numerics.proofs.algebra import Unprovable
from zakai.results.stability import Guarantee


def guarantee(system: System, params: Values, schedule: Schedule) -> Guarantee:
    marked, exact = continuous_observation.columns(system, params), None
    paths = [bool(marked[system.columns.index(columns[0])]) for columns, _ in system.observations]
    try:
        exact = linear.steady_state(system, params, schedule, paths)
    except Unprovable as obstacle:
        note = f"no exact rate, as {obstacle}"
    else:
        note = "not linear and Gaussian" if exact is None else "holds"
    if exact and system.dim > 4:  # convexity could add only κ, and its algebra grows fast
        found = Guarantee()
    else:
        with np.errstate(all="ignore"):
            found = _by_convexity(system, params, schedule, paths)
    found = replace(found, continuous=bool(paths) and all(paths))
    checks = {"linear model": note} | found.checks
    if exact:
        return replace(
            found, rate=exact.rate, theorem="riccati", sharper_rate=None, checks=checks, failed=None, steady=exact
        )
    if found.failed and note.startswith("no exact"):
        return replace(found, checks=checks, failed=f"The model is linear, but has {note}. {found.failed}")
    return replace(found, checks=checks)


def _by_convexity(system: System, params: Values, schedule: Schedule, paths: list[bool]) -> Guarantee:
    checks: dict[str, str] = {}
    known: dict[str, Any] = {"checks": checks}
    try:
        model = Exact(system, params, schedule, checks)
        found = Curvatures.of(model, paths)
        if not system.discrete_time:
            known["kappa_squared"] = 2 * found.potential if np.isfinite(found.potential) else None
        found.require_finite()
        J = information(model, paths)
    except Unprovable as obstacle:
        return Guarantee(**known, failed=f"The theorem does not apply, as {obstacle}.")

    rows: Any = schedule.rows
    transfer = Transfer(found.potential, found.drift, found.stretch)
    if rows is None or all(paths):
        J = J if rows is not None else np.minimum(J, 0)
        if np.any(J < 0) or system.discrete_time:
            return Guarantee(**known, failed="The rate depends on the rows' times: give the data, or their spacing.")
        rate = transfer.continuous_rate()
    else:
        rate = steady_rate(transfer, rows, J)
    if not rate:
        return Guarantee(**known, failed=_shortfall(found, J, paths, schedule))
    # A record says nothing of any time before its first row.
    if (
        schedule.given
        and not np.isnan(rows.y[rows.starts_series][:, continuous_observation.columns(system, params)]).any()
    ):
        known["contraction"] = contraction(transfer, rows, J)
    if paths and all(paths):
        published = found.drift >= 0 and found.bounded and not model.varies
        theorem = "published" if published else "convexity"
        return Guarantee(**known, rate=rate / 2**0.5, sharper_rate=rate, theorem=theorem)
    return Guarantee(**known, rate=rate, theorem="convexity")


def _shortfall(found: Curvatures, J: np.ndarray, paths: list[bool], schedule: Schedule) -> str:
    if found.stretch:
        return "The readings are not proven to outweigh the chain's own growth."
    faults = {
        f"A.1 fails, since the drift may push states apart at a rate of up to {-found.drift:.4g}": found.drift < 0,
        f"A.2 fails, since the proven κ² = {2 * found.potential + 0:.4g} is not positive": found.potential <= 0,
        "the likelihood is not shown to be log-concave": np.any(J < 0),
    }
    text = "; and ".join(words for words, holds in faults.items() if holds) or "the bound does not contract"
    if not all(paths):
        lacking = "Give the data, or their spacing, for the readings to count" if schedule.rows is None else None
        text += f". {lacking or 'The readings are not proven to make up for that'}"
    return f"{text[0].upper()}{text[1:]}."
