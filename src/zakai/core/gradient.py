"""The exact gradient of a plan's log-likelihood, by programs that serve every plan of the same shapes."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.kernel import Kernel, StepInfo
from zakai.core.plan import Plan
from zakai.core.run import Run
from zakai.core.scan import through
from zakai.model.cache import compiled
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.trees import join, take


def score(plan: Plan, params: Values) -> dict[str, float]:
    """The derivative in each parameter. Runs that only check the answer are left out."""
    total = dict.fromkeys(params, 0.0)
    for run, weight in zip(plan.runs, plan.value, strict=True):
        if weight:
            for name, slope in _own_slopes(run, params).items():
                total[name] += weight * float(slope)
    return total


class Differentiated(Run):
    """A run that finds its own gradient."""

    def slopes(self, params: Values) -> Values:
        """The derivative of its log-likelihood in each parameter."""
        raise NotImplementedError


class Scored(Differentiated):
    """A run whose infos come from its gradient's program, where compiling another would cost more than it saves."""

    def infos(self, params: Values, snapshots: bool = False) -> StepInfo:
        return self.at(params)[1]

    def slopes(self, params: Values) -> Values:
        return self.at(params)[0]

    def at(self, params: Values) -> tuple[Values, Any]:
        """The gradient and the infos. A search asks for one after the other, so the last pair is kept."""
        if (key := tuple(params.items())) not in self._last:
            self._last.clear()
            self._last[key] = _evaluate(self, params)
        return self._last[key]

    @cached_property
    def _last(self) -> dict[Any, tuple[Values, Any]]:
        return {}


def _own_slopes(run: Run, params: Values) -> Values:
    return run.slopes(params) if isinstance(run, Differentiated) else _evaluate(run, params)[0]


def _evaluate(run: Run, params: Values) -> tuple[Values, StepInfo | None]:
    scored = isinstance(run, Scored)
    if (shards := run.shared(partial(_slopes, scored=scored), params)) is None:
        return _slopes(run, params, scored=scored)
    slopes, infos = zip(*(found for _, found in shards), strict=True)
    return jax.tree.map(lambda *parts: sum(parts), *slopes), join(list(infos))


def _slopes(run: Run, params: Values, scored: bool) -> tuple[Values, StepInfo | None]:
    rows, places = run.stacked
    # Python's floats are weakly typed, and would compile a program of their own.
    slopes, infos = jax.device_get(_score(run.kernel, jax.tree.map(np.float64, params), rows, run.restarts, scored))
    return slopes, take(infos, places)


@compiled(static_argnames=("restarts", "scored"))
def _score(kernel: Kernel, params: Values, rows: Steps, restarts: bool, scored: bool) -> Any:
    def loglik(params: Values) -> tuple[Array, StepInfo | None]:
        info = through(kernel, params, rows, restarts)
        return jnp.where(rows.is_row.ravel(), info.loglik, 0).sum(), info if scored else None

    return jax.grad(loglik, has_aux=True)(params)
