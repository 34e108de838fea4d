"""Choose a method, and follow its planners until the tolerance is met or nothing more can be tried."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from zakai.engine.options import APPROXIMATE, Options
from zakai.engine.plan import Attempt, Estimate, Planner, Problem, Undefined, best_of
from zakai.engine.traits import wants_particles
from zakai.errors import ModelError
from zakai.methods.grid.common import Region
from zakai.model import signals
from zakai.model.checks import check, explain
from zakai.model.model import Model, located
from zakai.model.structure import structure
from zakai.model.table import Table

PLANNERS = {
    "kalman": "exact",
    "grid": "grids",
    "projection": "projecting",
    "ekf": "gaussians",
    "ukf": "gaussians",
    "particle": "sampling",
    "enkf": "ensembles",
}
"""The module whose `attempts` plans each method."""

DEFAULT_TOL = {1: 1e-6, 2: 1e-3, 3: 0.05}


class Shortfall(Exception):
    """The planners ran out. `best` is their nearest `attempt`, if that gave numbers."""

    def __init__(self, message: str, attempt: Attempt) -> None:
        super().__init__(message)
        self.attempt, self.best = attempt, attempt if np.isfinite(attempt.estimate.loglik).all() else None


def default_tol(name: str, dim: int) -> float:
    """What a method aims at if the user sets none."""
    return DEFAULT_TOL[{"kalman": 1, "particle": 3}.get(name, min(dim, 3))]


def choose(model: Model, method: str, exacting: bool = False) -> str:
    """The method to run, or the reason why the one asked for cannot. An `exacting` caller would rather have a grid."""
    if method in (*APPROXIMATE, "particle"):
        return method
    system, region = _as_readings(model).system, Region.of(model.system, model.values)
    found = structure(system, model.values)
    faults = {
        "its dynamics are not linear with constant noise": not found.affine_transition,
        "its prior is not Gaussian": not found.gaussian_prior,
        "its observations are not linear with Gaussian noise": not found.gaussian_observations,
        "its after_row is not linear": not found.affine_after_row,
        "a state has a bound or a period": (region.bounded | region.circles).any(),
    }
    fault = next((words for words, holds in faults.items() if holds), None)
    if method == "kalman" and fault:
        raise ModelError(f"{model.source}: the Kalman filter is not exact for this model, as {fault}. Use auto.")
    if method != "grid" and not fault:
        return "kalman"
    if method == "grid" and system.dim > 3:
        other = "particle" if fault else "kalman"
        raise ModelError(f"{model.source}: the grid takes 1 to 3 states and the model has {system.dim}; use {other}.")
    sampled = method == "auto" and (system.dim > 3 or wants_particles(system, model.values, region, exacting))
    return "particle" if sampled else "grid"


def pose(model: Model, table: Table, options: Options, **asks: Any) -> tuple[Problem, Planner]:
    """Check the input, and state it as a problem for a planner. `asks` are further fields of `Problem`."""
    name, tol = choose(model, options.method, options.exacting or asks.get("repeated", False)), options.tol
    check(model, table)
    aim = default_tol(name, model.system.dim) if tol is None else float(tol)
    problem = Problem(model.system, model.values, table, aim, options, insist=tol is not None, **asks)
    planner = import_module(f"zakai.engine.{PLANNERS[name]}").attempts
    continuous = signals.columns(model.system, model.values).any()
    if name in ("grid", "particle"):
        free = name == "grid" != options.method and tol is None and not (problem.repeated or continuous)
        otherwise = import_module("zakai.engine.sampling").attempts if free else None
        planner = partial(import_module("zakai.engine.audit").attempts, planner, otherwise=otherwise)
    if continuous:
        planner = partial(import_module("zakai.engine.continuous").attempts, name, planner)
    return problem, planner


def _as_readings(model: Model) -> Model:
    """The model as its method will see it."""
    if not signals.columns(model.system, model.values).any():
        return model
    with located(model.source):
        return model.with_system(signals.as_readings(model.system, model.values))


def solve(model: Model, problem: Problem, planner: Planner) -> Attempt:
    """The first attempt that meets the tolerance or, if the user set none, the best that can be trusted."""
    try:
        best = best_of(problem, planner)
    except Undefined as found:
        at = ", ".join(f"{name} = {x:.6g}" for name, x in zip(model.system.states, found.x, strict=True))
        cause = _cause(model, problem.table, found.row, found.x)
        cause = cause or f"{problem.table.where(found.row)}: the model is undefined at {at}."
        raise ModelError(cause, rows={found.row: cause}) from None
    if accepts(problem, best.estimate):
        return best
    # A coefficient may be undefined whatever the state, as the Kalman filter's are if at all.
    (broken,), anywhere = np.nonzero(np.isnan(best.estimate.loglik)), np.nan_to_num(best.estimate.mean[0])
    if broken.size and (cause := _cause(model, problem.table, int(broken[0]), anywhere)):
        others = broken[np.unique(np.cumsum(problem.table.rows.first)[broken], return_index=True)[1][1:]].tolist()
        rows = {row: f"{problem.table.where(row)}: the filter broke down here." for row in others}
        raise ModelError(cause, rows={int(broken[0]): cause} | rows)
    raise shortfall(problem, best)


def accepts(problem: Problem, estimate: Estimate) -> bool:
    """Whether it meets the tolerance or, if the user set none, can be trusted."""
    miss = problem.miss(estimate)
    return miss <= 1 or not problem.insist and miss * problem.tol <= 1


def _cause(model: Model, table: Table, row: int, x: np.ndarray) -> str | None:
    """Which formula is undefined at x: on this row, or on the way to the next."""
    if (plain := _as_readings(model)) is not model:
        inputs, held = (np.column_stack([part, np.ones(len(table))]) for part in (table.rows.inputs, table.rows.held))
        table = replace(table, rows=table.rows._replace(inputs=inputs, held=held))
    return explain(plain, table, row, x) or explain(plain, table, min(row + 1, len(table) - 1), x)


def _impossible(problem: Problem, row: int) -> bool:
    if signals.columns(problem.system, problem.params).any():
        return False
    with np.errstate(all="ignore"):
        return import_module("zakai.engine.audit.reachable").impossible(problem, row)


def shortfall(problem: Problem, best: Attempt, rows: slice = slice(0, None)) -> Shortfall:
    """Say why the attempt fails, or why it does on the `rows` of one series."""
    estimate = Estimate(*(field[rows] if np.ndim(field) else field for field in best.estimate))

    def where(row: int) -> str:
        return problem.table.where(rows.start + row)

    if not np.isfinite(estimate.loglik).all():
        row = int(np.argmin(np.isfinite(estimate.loglik)))
        if _impossible(problem, rows.start + row):
            cause = "this row is impossible: no state that the earlier rows allow can give it. Check it and the model."
        elif estimate.loglik[row] == -np.inf:
            other = "the method particle" if best.plan.name == "grid" else "the method auto"
            cause = f"the filter found no state that gives this row, though the model may allow one. Try {other}."
        else:
            cause = f"the filter broke down here. {best.trouble}"
        return Shortfall(f"{where(row)}: {cause}".strip(), best)
    moments = np.nan_to_num(estimate.moment_error, nan=np.inf, posinf=np.inf) * (not problem.repeated)
    blame = moments if moments.max() > estimate.loglik_error else np.nan_to_num(estimate.blame, nan=np.inf)
    reached = max(estimate.loglik_error, moments.max())
    advice = f" A tol of {2 * reached:.1g} would be met." if reached < 0.5 else ""
    return Shortfall(
        f"{where(int(np.argmax(blame)))}: the error is largest here, and the best result misses tol = {problem.tol:g}. "
        f"It reached {estimate.loglik_error:.2g} in the log-likelihood and {moments.max():.2g} sd in the moments. "
        f"{best.trouble}{advice}",
        best,
    )
