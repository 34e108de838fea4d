"""The law of the state given the rows so far."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from zakai.engine.options import APPROXIMATE, Options
from zakai.engine.plan import Attempt
from zakai.engine.shards import sharing
from zakai.engine.solve import Shortfall, pose, solve
from zakai.errors import AccuracyError
from zakai.inference.parts import laws_of
from zakai.inference.result import Result
from zakai.inference.series import Faults
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.precision import float64

T = TypeVar("T")


@float64
def filter(
    model: Model, data: Any, *, method: str = "auto", tol: float | None = None, executor: Any = None, **options: Any
) -> Result:
    """Filter `data`: a path, a pandas or polars frame, or a dict of columns.

    `tol` bounds the error of the total log-likelihood, and of each row's mean and sd in units of that sd. If it cannot
    be met, an `AccuracyError` says why and carries the best result. Without it the filter aims at 1e-6, 1e-3 or 0.05
    for one, two or three states, and reports what it reached. `options` tune the method, as `particles=1000` does.

    An `executor` shares out the series among its workers. If some series fail, the error names them in `series`, and
    its `result` is that of the others.
    """
    asked, faults = Options.of(method=method, tol=tol, **options), Faults()
    return infer_each(Result, "filtered", model, faults.read(model, data), asked, faults, executor)


def infer_each(
    finish: Callable[..., T], kind: str, model: Model, table: Table, options: Options, faults: Faults, executor: Any
) -> T:
    """`infer`, with several plans if one does not serve, and without the series that join the `faults`."""
    with sharing(executor, len(table)):
        problem, planner = faults.pose(model, table, options, smoothed=kind == "smoothed")
        try:
            table, attempt = faults.solve(model, problem, planner)
        except Shortfall as short:
            best = short.best and finish(**_fields(kind, model, table, short.best))
            raise AccuracyError(str(short), best) from None
    no_total = {"failed": faults.causes, "loglik": np.nan, "loglik_error": None} if faults else {}
    faults.require_none(result := finish(**_fields(kind, model, table, attempt) | no_total))
    return result


def infer(finish: Callable[..., T], kind: str, model: Model, table: Table, options: Options) -> T:
    """Find the "filtered" or the "smoothed" laws, and call `finish` with the fields of a `Result`."""
    try:
        attempt = solve(model, *pose(model, table, options, smoothed=kind == "smoothed"))
    except Shortfall as short:
        raise AccuracyError(str(short), short.best and finish(**_fields(kind, model, table, short.best))) from None
    return finish(**_fields(kind, model, table, attempt))


def _fields(kind: str, model: Model, table: Table, attempt: Attempt) -> dict[str, Any]:
    plan, estimate, _ = attempt
    known = plan.name not in APPROXIMATE
    return dict(
        model=model,
        table=table,
        method=plan.name,
        kind=kind,
        loglik=float(estimate.loglik.sum()),
        loglik_error=float(estimate.loglik_error) if known else None,
        moment_error=float(estimate.moment_error.max()) if known else None,
        row_loglik=estimate.loglik,
        mean=np.where(np.isinf(estimate.mean), np.nan, estimate.mean),
        sd=np.where(np.isinf(estimate.sd), np.nan, estimate.sd),
        laws=laws_of(plan, model.values),
    )
