"""Estimate a model's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from numbers import Real
from typing import Any

from zakai.arguments import whole
from zakai.core.problem import Purpose
from zakai.core.workers import sharing
from zakai.errors import InputError, ModelError
from zakai.estimation.mle import Starts, maximum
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
    """Maximise the likelihood of `data`, starting from the model's values, and return a `Fit`.

    `tol` bounds the log-likelihood's error at every point that the search accepts. `starts` is the number of starts,
    the later ones random, or a list of dicts to try after the model's values. `profile` adds profile-likelihood
    intervals at `level`. An `AccuracyError` says so if there is no maximum. An `executor` shares out the series among
    its workers.

    With `bayes`, sample the posterior by NUTS instead, `draws` in each of `chains`, and return a `Posterior`.
    """
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise InputError(f"level is {level!r}: it must lie between 0 and 1, such as 0.95.")
    if not (isinstance(starts, Sequence) and all(isinstance(start, Mapping) for start in starts)):
        starts = whole("starts", starts)
    asked = Options.of(method=method, tol=tol, seed=seed, **options)
    table = (errors := SeriesErrors()).read(model, data)
    errors.pose(model, table, asked, Purpose.LIKELIHOOD)
    errors.require_none()
    _require_known_noise(model, table)
    sampled = (solver := choose(model, asked, exacting=bayes)).monte_carlo
    asked = replace(asked, method=solver) if sampled else asked
    if not bayes:
        with sharing(executor, len(table)):
            return maximum(
                SurrogateLikelihood if sampled else LogLikelihood,
                model,
                table,
                asked,
                starts,
                level if profile else None,
            )
    if executor is not None:
        raise InputError("A Bayesian fit is one compiled program on one machine: give it no executor or scheduler.")
    if sampled:
        raise InputError(
            "A Bayesian fit needs gradients, which a particle filter lacks. Name the method ukf or projection, and "
            "see with check how far off it is."
        )
    if profile or starts != 1:
        raise InputError("profile and starts belong to maximum likelihood: leave them out of a Bayesian fit.")
    if not (find_spec("numpyro") and find_spec("arviz")):
        from zakai.extras import missing

        raise missing("bayes", "A Bayesian fit needs NumPyro and ArviZ")
    from zakai.estimation.bayes import Effort, posterior

    effort = Effort(whole("draws", draws, 10), whole("warmup", warmup, 10), whole("chains", chains), seed)
    return posterior(model, table, asked, effort, level)


def _require_known_noise(model: Model, table: Table) -> None:
    for name, columns in noise_parameters(model.system, model.values).items():
        if not (model.parameters[name].fixed or model.parameters[name].min == model.parameters[name].max):
            sds = quadratic_variation(model.system, model.values, table)[columns]
            found = ", ".join(f"{sd:.4g} for {c}" for c, sd in zip(model.system.columns[columns], sds, strict=True))
            raise ModelError(
                f"{model.source}: {name} sets the sd of a continuous observation, which cannot be fitted: the "
                f"likelihood is a ratio against noise of that sd. The record's quadratic variation gives an sd of "
                f"{found}. Set {name} from that, with fixed = true."
            )
