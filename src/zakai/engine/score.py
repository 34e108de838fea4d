"""The exact gradient of a plan's log-likelihood, by programs that serve every plan of the same shapes."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.plan import Plan
from zakai.engine.programs import through
from zakai.engine.sweep import Run, join, take
from zakai.methods.method import Method, Report
from zakai.model.cache import compiled
from zakai.model.system import Values
from zakai.model.table import Rows


def score(plan: Plan, params: Values) -> dict[str, float]:
    """The derivative in each parameter. Runs that only check the answer are left out."""
    total = dict.fromkeys(params, 0.0)
    for run, weight in zip(plan.runs, plan.value, strict=True):
        if weight:
            for name, slope in (run.at(params) if isinstance(run, Scored) else _evaluate(run, params))[0].items():
                total[name] += weight * float(slope)
    return total


class Scored(Run):
    """A run whose reports come from its gradient's program, where compiling another would cost more than it saves."""

    def reports(self, params: Values, notes: bool = False) -> Report:
        return self.at(params)[1]

    def at(self, params: Values) -> tuple[Values, Any]:
        """The gradient and the reports. A search asks for one after the other, so the last pair is kept."""
        if (key := tuple(params.items())) not in self._last:
            self._last.clear()
            self._last[key] = _evaluate(self, params)
        return self._last[key]

    @cached_property
    def _last(self) -> dict[Any, tuple[Values, Any]]:
        return {}


def _evaluate(run: Run, params: Values) -> tuple[Values, Report | None]:
    scored = isinstance(run, Scored)
    if (shards := run.shared(partial(_slopes, scored=scored), params)) is None:
        return _slopes(run, params, scored=scored)
    slopes, reports = zip(*(found for _, found in shards), strict=True)
    return jax.tree.map(lambda *parts: sum(parts), *slopes), join(list(reports))


def _slopes(run: Run, params: Values, scored: bool) -> tuple[Values, Report | None]:
    rows, places = run.stacked
    # Python's floats are weakly typed, and would compile a program of their own.
    slopes, reports = jax.device_get(_score(run.method, jax.tree.map(np.float64, params), rows, run.restarts, scored))
    return slopes, take(reports, places)


@compiled(static_argnames=("restarts", "scored"))
def _score(method: Method, params: Values, rows: Rows, restarts: bool, scored: bool) -> Any:
    def loglik(params: Values) -> tuple[Array, Report | None]:
        report = through(method, params, rows, restarts)
        return jnp.where(rows.real.ravel(), report.loglik, 0).sum(), report if scored else None

    return jax.grad(loglik, has_aux=True)(params)
