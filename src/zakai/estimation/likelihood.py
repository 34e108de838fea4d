"""The log-likelihood as a function of the parameters: planned once, compiled once, and checked on every call."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.error import ROUNDING
from zakai.core.failures import ToleranceNotMet
from zakai.core.plan import Plan
from zakai.core.problem import Purpose
from zakai.core.solver import Solver
from zakai.errors import AccuracyError, InputError
from zakai.inference.panel.errors import SeriesErrors, solve_all
from zakai.model.continuous_observation import noise_parameters
from zakai.model.model import Model
from zakai.model.terms import Values
from zakai.numerics.precision import float64, x64
from zakai.solvers.options import Options

LONG = 1_000_000
"""Past so many steps, plain calls do not compile the whole table into one program, which would hold several copies."""


def likelihood(
    model: Model, data: Any, *, method: str = "auto", tol: float | None = None, **options: Any
) -> "Likelihood":
    """The function from a dict of parameter values to the log-likelihood of `data`, to within `tol`.

    Parameters that are left out keep the model's values. Where the plan no longer meets `tol`, a plain call plans anew.
    Under `jax.jit`, `jax.grad` or `jax.vmap`, which need JAX's x64 mode, it cannot, and gives NaN instead.
    """
    return Likelihood(model, data, Options.of(method=method, tol=tol, **options))


class Likelihood:
    """See `likelihood`. `error` is the estimated error of the last plain call."""

    _compiled: Callable[[Any], Array]
    _plain: Callable[[Any], Array]

    def __init__(self, model: Model, data: Any, options: Options) -> None:
        self.model, self.table = model, (errors := SeriesErrors()).read(model, data)
        self._asked, self._values = options, model.values
        self._plan(model, errors)

    def __call__(self, parameters: Mapping[str, Any] | None = None) -> Any:
        parameters = dict(parameters or {})
        if any(isinstance(value, jax.core.Tracer) for value in parameters.values()):
            return self._traced(parameters)
        values = self._values | parameters
        if len(values) > len(self._values) or not all(isinstance(value, float) for value in values.values()):
            values = self.model.with_parameters(**parameters).values
        with x64():
            value, self.error = np.asarray(self._plain(np.array(list(values.values())))).tolist()
            holds = not math.isnan(value) and self.plan.passes(values)
        # A value out of bounds gives NaN too, and is refused here.
        return value if holds else self._plan(self.model.with_parameters(**parameters), SeriesErrors())

    def _traced(self, parameters: Values) -> Array:
        if jax.dtypes.canonicalize_dtype(float) != np.float64:
            raise InputError(
                "The likelihood needs float64 under jax.jit, jax.grad and jax.vmap: "
                'call jax.config.update("jax_enable_x64", True) first.'
            )
        self.model.with_parameters(**{name: self.model.values.get(name, 0.0) for name in parameters})
        return self._compiled(jnp.array([parameters.get(name, v) for name, v in self.model.values.items()], float))[0]

    @float64
    def _plan(self, model: Model, errors: SeriesErrors) -> float:
        solver, problem = errors.pose(model, self.table, self._asked, Purpose.LIKELIHOOD)
        errors.require_none()
        try:
            plan, estimate, *_ = solve_all(model, solver, problem)
        except ToleranceNotMet as short:
            raise AccuracyError(str(short)) from None
        self.plan, self.error = plan, float(estimate.loglik_error)
        # Without a tol of the user's, the plan may have settled for less than the default.
        self.tol = problem.tol if problem.strict else max(problem.tol, min(3 * self.error, 1))
        self._compiled = self._plain = jax.jit(checked(model, solver, plan, self.tol))
        if sum(len(run.rows.t) for run in plan.runs) > LONG:
            self._plain = checked(model, solver, plan, self.tol, np)
        return float(estimate.loglik.sum())


def checked(model: Model, solver: Solver, plan: Plan, tol: float, xp: Any = jnp) -> Callable[[Array], Array]:
    """From a vector of parameter values to the log-likelihood, NaN where the plan does not hold, and its error.

    With NumPy for `xp` it sweeps from the host, and cannot be traced.
    """
    planned = np.array(list(model.values.values()))
    # Bounds and periods are part of a plan, and so are a grid's cuts where the dynamics jump and a record's sd.
    built_in = [*model.structural, *solver.frozen_parameters(model.fk)]
    built_in += noise_parameters(model.system, model.values)
    frozen = np.array([name in built_in for name in model.values], bool)
    low, high = np.array([(p.min, p.max) for p in model.parameters.values()]).reshape(-1, 2).T
    plan = plan.for_reuse(model.values)

    def evaluate(vector: Array) -> Array:
        params = dict(zip(model.values, vector, strict=True))
        infos = [
            run.infos(params) if xp is np else run.traced(params if weight else lax.stop_gradient(params))
            for run, weight in zip(plan.runs, plan.value, strict=True)
        ]
        with np.errstate(all="ignore"):
            estimate = plan.combine(infos, xp)
        total, error = estimate.loglik.sum(), lax.stop_gradient(estimate.loglik_error)
        total += sum(jnp.sqrt(0 * params[name]) for name in built_in)  # zero, with a derivative of NaN
        allowed = jnp.isfinite(vector) & (vector >= low) & (vector <= high) & ~(frozen & (vector != planned))
        holds = allowed.all() & jnp.isfinite(total) & (error <= tol + ROUNDING * abs(total))
        # A product, so that the gradient is NaN wherever the value is.
        return jnp.stack([total * jnp.where(holds, 1, jnp.nan), error])

    return evaluate
