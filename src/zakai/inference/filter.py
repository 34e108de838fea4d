"""The law of the state given the rows so far."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from zakai.engine.laws import RunLaws
from zakai.engine.options import APPROXIMATE, Options
from zakai.engine.plan import Attempt
from zakai.engine.solve import Shortfall, pose, solve
from zakai.errors import AccuracyError
from zakai.inference.result import Result
from zakai.io.tables import read_table
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.precision import float64

T = TypeVar("T")


@float64
def filter(model: Model, data: Any, *, method: str = "auto", tol: float | None = None, **options: Any) -> Result:
    """Filter `data`: a path, a pandas or polars frame, or a dict of columns.

    `tol` bounds the error of the total log-likelihood, and of each row's mean and sd in units of that sd. If it cannot
    be met, an `AccuracyError` says why and carries the best result. Without it the filter aims at 1e-6, 1e-3 or 0.05
    for one, two or three states, and reports what it reached. `options` tune the method, as `particles=1000` does.
    """
    asked = Options.of(method=method, tol=tol, **options)
    return infer(Result, "filtered", model, read_table(data, model.layout, model.system.columns), asked)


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
        laws=RunLaws.of(plan, model.values),
    )
