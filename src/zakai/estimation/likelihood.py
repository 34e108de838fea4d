"""The log-likelihood as a function of the parameters: planned once, compiled once, and checked on every call."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.error import ROUNDING
from zakai.core.problem import Purpose
from zakai.errors import InputError
from zakai.estimation.objective import Planned, solve_or_raise, tol_to_hold
from zakai.inference.panel.errors import SeriesErrors
from zakai.model.continuous_observation import noise_parameters
from zakai.model.model import Model
from zakai.model.terms import Values
from zakai.numerics.precision import float64, x64
from zakai.numerics.trees import Numbers
from zakai.solvers.options import Options

LONG = 1_000_000
"""Past so many steps, plain calls do not compile the whole table into one program, which would hold several copies."""


def likelihood(
    model: Model, data: Any, *, method: str = "auto", tol: float | None = None, **options: Any
) -> "Likelihood":
    """Make the log-likelihood of the data into a function of the model's parameters.

    The filter is planned once, at the model's values, and its error is estimated on every call. Where the plan no
    longer meets `tol`, a plain call plans anew. Under `jax.jit`, `jax.grad` or `jax.vmap`, which need JAX's x64 mode,
    it cannot, and gives NaN instead.

    Args:
        model: The model. Its parameters' values should be typical of those that will be asked for.
        data: A path, a pandas or polars frame, or a dict of columns.
        method: The filter, as in `filter`.
        tol: A bound on the error of each log-likelihood. By default it is that of `filter`.
        **options: The method's own options, as in `filter`.

    Returns:
        A function from a dict of parameter values to the log-likelihood, summed over all series. Parameters that are
            left out keep the model's values. Its attribute `error` is the estimated error of the last plain call.

    Raises:
        InputError: The model, the data or an option cannot be used.
        AccuracyError: `tol` cannot be met at the model's values. A plain call raises it in the same way.
    """
    return Likelihood(model, data, Options.of(method=method, tol=tol, **options))


class Likelihood:
    """See `likelihood`. `error` is the estimated error of the last plain call."""

    _compiled: Callable[[Numbers], Array]
    _plain: Callable[[Numbers], Array]

    def __init__(self, model: Model, data: Any, options: Options) -> None:
        errors = SeriesErrors()
        self.model = model
        self.table = errors.read(model, data)
        self._options = options
        self._values = model.values
        self._replan(model, errors)

    def __call__(self, parameters: Values | None = None) -> Any:
        """The log-likelihood: a float or, if any of the values is traced, a JAX scalar."""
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
        return value if holds else self._replan(self.model.with_parameters(**parameters), SeriesErrors())

    def _traced(self, parameters: Values) -> Array:
        if jax.dtypes.canonicalize_dtype(float) != np.float64:
            raise InputError(
                "The likelihood needs float64 under jax.jit, jax.grad and jax.vmap: "
                'call jax.config.update("jax_enable_x64", True) first.'
            )
        values = self.model.values
        self.model.with_parameters(**{name: values.get(name, 0.0) for name in parameters})  # refuses an unknown name
        return self._compiled(jnp.array([parameters.get(name, value) for name, value in values.items()], float))[0]

    @float64
    def _replan(self, model: Model, errors: SeriesErrors) -> float:
        """Plan for the model's values, and return the log-likelihood there."""
        solver, problem = errors.pose(model, self.table, self._options, Purpose.LIKELIHOOD)
        errors.require_none()
        solution = solve_or_raise(model, solver, problem)
        self.plan = solution.plan
        self.error = float(solution.estimate.loglik_error)
        self.tol = tol_to_hold(problem.tol, self.error, problem.strict)
        planned = Planned(model, solver, self.plan, self.tol)
        self._compiled = jax.jit(checked(planned))
        long = sum(len(run.rows.t) for run in self.plan.runs) > LONG
        self._plain = checked(planned, np) if long else self._compiled
        return float(solution.estimate.loglik.sum())


def checked(planned: Planned, xp: ModuleType = jnp) -> Callable[[Numbers], Array]:
    """A function from all the parameters' values (parameters,) to the log-likelihood and its error, (2,).

    The log-likelihood is NaN where the plan does not hold. With NumPy for `xp` the function runs the filter from the
    host, and cannot be traced.
    """
    model, solver, plan, tol = planned
    planned_values = np.array(list(model.values.values()))
    # Bounds and periods are part of a plan, and so are a grid's breakpoints and a continuous record's sd.
    built_in = [*model.structural, *solver.frozen_parameters(model.fk), *noise_parameters(model.system, model.values)]
    frozen = np.array([name in built_in for name in model.values], bool)
    low, high = np.array([(p.min, p.max) for p in model.parameters.values()]).reshape(-1, 2).T
    plan = plan.for_reuse(model.values)

    def evaluate(vector: Numbers) -> Array:
        params = dict(zip(model.values, vector, strict=True))
        infos = [
            run.infos(params) if xp is np else run.traced(params if weight else lax.stop_gradient(params))
            for run, weight in zip(plan.runs, plan.value, strict=True)
        ]
        with np.errstate(all="ignore"):
            estimate = plan.combine(infos, xp)
        total = estimate.loglik.sum()
        error = lax.stop_gradient(estimate.loglik_error)
        total += sum(jnp.sqrt(0 * params[name]) for name in built_in)  # zero, with a derivative of NaN
        allowed = jnp.isfinite(vector) & (vector >= low) & (vector <= high) & ~(frozen & (vector != planned_values))
        holds = allowed.all() & jnp.isfinite(total) & (error <= tol + ROUNDING * abs(total))
        # A product, so that the gradient is NaN wherever the value is.
        return jnp.stack([total * jnp.where(holds, 1, jnp.nan), error])

    return evaluate
