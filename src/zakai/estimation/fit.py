"""Estimate a model's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Real
from typing import Any

from zakai.arguments import whole
from zakai.core.problem import Purpose
from zakai.core.solver import Solver
from zakai.core.workers import sharing
from zakai.errors import InputError, ModelError
from zakai.estimation.mle import Starts, maximum_likelihood
from zakai.estimation.objective import LogLikelihood
from zakai.estimation.surrogate import SurrogateLikelihood
from zakai.inference.panel.errors import SeriesErrors
from zakai.model.continuous_observation import noise_parameters, quadratic_variation
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.precision import float64
from zakai.solvers.auto import choose
from zakai.solvers.options import Options


@float64
def fit(
    model: Model,
    data: Any,
    *,
    method: str = "auto",
    tol: float | None = None,
    starts: Starts = 1,
    profile: bool = False,
    level: float = 0.95,
    seed: int = 0,
    bayes: bool = False,
    draws: int = 500,
    warmup: int = 200,
    chains: int = 4,
    executor: Any = None,
    **options: Any,
) -> Any:
    """Estimate the model's parameters by maximum likelihood, or sample their posterior.

    Every parameter that is not `fixed` is fitted, within its `min` and `max`. Series share the parameters.

    Args:
        model: The model. The search starts from its parameters' values.
        data: A path, a pandas or polars frame, or a dict of columns.
        method: The filter that gives the likelihood, as in `filter`.
        tol: A bound on the log-likelihood's error at every point that the search accepts.
        starts: The number of starts, of which the later ones are random; or a list of dicts of parameter values, to
            try after the model's.
        profile: Whether to add profile-likelihood intervals.
        level: The level of the profile or posterior intervals.
        seed: Of the random starts, the sampler and any particles.
        bayes: Whether to sample the posterior by NUTS instead. Each fitted parameter then needs a `prior`, or both
            bounds.
        draws: With `bayes`, the draws that are kept in each chain.
        warmup: With `bayes`, the draws that tune each chain.
        chains: With `bayes`, the number of independent chains.
        executor: A `concurrent.futures.Executor` or a Dask client, whose workers share out the series. A Bayesian fit
            takes none.
        **options: The method's own options, as in `filter`.

    Returns:
        A `Fit`, with each parameter's estimate and standard error, their covariance, the log-likelihood and the fitted
            model. With `bayes` it is a `Posterior`, which has the posterior's means and sds in their place, and the
            draws.

    Raises:
        InputError: The model, the data or an option cannot be used, or there is nothing to fit.
        AccuracyError: There is no maximum, none was found, or `tol` cannot be met.
    """
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise InputError(f"level is {level!r}: it must lie between 0 and 1, such as 0.95.")
    if not (isinstance(starts, Sequence) and all(isinstance(start, Mapping) for start in starts)):
        starts = whole("starts", starts)
    asked = Options.of(method=method, tol=tol, seed=seed, **options)
    table = _read_all_series(model, data, asked)
    _require_known_noise(model, table)
    solver = choose(model, asked, exacting=bayes)
    if bayes:
        _require_sampling_possible(solver, executor, profile, starts)
        from zakai.estimation.bayes import Sampling, posterior

        sampling = Sampling(whole("draws", draws, 10), whole("warmup", warmup, 10), whole("chains", chains), seed)
        return posterior(model, table, asked, sampling, level)
    kind = LogLikelihood
    if solver.monte_carlo:
        kind = SurrogateLikelihood
        asked = replace(asked, method=solver)
    with sharing(executor, len(table)):
        return maximum_likelihood(kind, model, table, asked, starts, level if profile else None)


def _read_all_series(model: Model, data: Any, options: Options) -> Table:
    """The table. If any series cannot be read or fails the model's checks, one error names them all."""
    errors = SeriesErrors()
    table = errors.read(model, data)
    errors.pose(model, table, options, Purpose.LIKELIHOOD)
    errors.require_none()
    return table


def _require_sampling_possible(solver: Solver, executor: object, profile: bool, starts: Starts) -> None:
    if executor is not None:
        raise InputError("A Bayesian fit is one compiled program on one machine: give it no executor or scheduler.")
    if solver.monte_carlo:
        raise InputError(
            "A Bayesian fit needs gradients, which a particle filter lacks. Name the method ukf or projection, and "
            "see with check how far off it is."
        )
    if profile or starts != 1:
        raise InputError("profile and starts belong to maximum likelihood: leave them out of a Bayesian fit.")
    if not (find_spec("numpyro") and find_spec("arviz")):
        from zakai.extras import missing

        raise missing("bayes", "A Bayesian fit needs NumPyro and ArviZ")


def _require_known_noise(model: Model, table: Table) -> None:
    for name, columns in noise_parameters(model.system, model.values).items():
        parameter = model.parameters[name]
        if not (parameter.fixed or parameter.min == parameter.max):
            sds = quadratic_variation(model.system, model.values, table)[columns]
            found = ", ".join(f"{sd:.4g} for {c}" for c, sd in zip(model.system.columns[columns], sds, strict=True))
            raise ModelError(
                f"{model.source}: {name} sets the sd of a continuous observation, which cannot be fitted: the "
                f"likelihood is a ratio against noise of that sd. The record's quadratic variation gives an sd of "
                f"{found}. Set {name} from that, with fixed = true."
            )
