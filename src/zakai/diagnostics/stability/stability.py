"""How fast the filter forgets its prior, and how far a wrong model takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.core.kernel import Perturbable
from zakai.core.solver import Solver
from zakai.diagnostics.stability.guarantee import guarantee
from zakai.diagnostics.stability.schedule import Schedule
from zakai.display.presented import Presented
from zakai.display.rates import summarise_stability
from zakai.errors import InputError, ModelError
from zakai.io.calendars import read_number
from zakai.io.export import Export
from zakai.model import continuous_observation
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.model.validation import check
from zakai.numerics.precision import float64
from zakai.results.stability import StabilityData
from zakai.solvers import PERTURBABLE, SURROGATE
from zakai.solvers.options import Exacting, Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from zakai.diagnostics.stability.comparison import Comparison
    from zakai.inference.result import Result

FADED = 0.01
"""The share of a change in the first row's law that no longer matters."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Stability(StabilityData, Presented):
    """Rates are per unit of time: distances between filters fall as exp(-rate · t), and KL twice as fast."""

    priors: "Comparison | None" = None
    wrong: "Comparison | None" = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. What is undefined or infinite is None."""
        rates = "guaranteed_rate", "sharper_rate", "kappa_squared", "measured_rate", "measured_error"
        numbers = {name: getattr(self, name) for name in rates}
        return {
            **{name: value if value is not None and np.isfinite(value) else None for name, value in numbers.items()},
            **{name: getattr(self, name) for name in ("theorem", "checks", "reason", "method", "forgotten_after")},
            **{name: None if (a := getattr(self, name)) is None else a.tolist() for name in ("covariance", "gain")},
            **{name: (pair := getattr(self, name)) and pair.to_dict() for name in ("priors", "wrong")},
        }

    def __repr__(self) -> str:
        return summarise_stability(self)

    def _draw(self) -> "Figure":
        from zakai.display.forgetting import draw_stability

        return draw_stability(self, self._table)

    @property
    def _inputs(self) -> list[Path]:
        return [Path(self._table.source)]

    @property
    def _table(self) -> Table:
        if self.table is None:
            raise InputError("A table or a plot of the stability needs data.")
        return self.table

    @cached_property
    def _export(self) -> Export:
        from zakai.inference.result import by_row

        values = {"log_perturbation": self.log_perturbation, "contraction_bound": self.proof.contraction}
        for name in ("priors", "wrong"):
            if pair := getattr(self, name):
                values |= {f"{name}_{kind}": getattr(pair, kind) for kind in ("hellinger", "tv", "kl", "loglik_loss")}
        if self.wrong and self.wrong.accounts:
            for key, column in vars(self.wrong.accounts).items():
                values[key if key == "additive_bound" else f"gap_{key}"] = column
        facts = {name: fact for name, fact in self.to_dict().items() if name not in ("covariance", "gain")}
        return by_row(self._table, {name: a for name, a in values.items() if a is not None}, facts)


@float64
def stability(
    model: Model,
    data: Any = None,
    *,
    every: float | None = None,
    priors: Sequence[Any] | None = None,
    wrong: Model | Mapping[str, Any] | None = None,
    method: str | Solver = "auto",
    tol: float | None = None,
    **options: Any,
) -> Stability:
    """How fast the filter forgets its prior, and how far another prior or a wrong model takes it.

    Args:
        model: The model, at its parameters' values.
        data: The table, as in `filter`. Without it there is only the proven rate.
        every: The time between rows, if there are no data.
        priors: Two priors whose filters are compared, or one to compare with the model's.
        wrong: A second model, or a dict of changes to this one: parameters' values, `drift`, `diffusion` or `prior`.
        method: As in `filter`, except that "auto" takes the unscented filter where that would take particles.
        tol: As in `filter`.
        **options: As in `filter`.

    Returns:
        The `guaranteed_rate` and the `measured_rate`, per unit of time. Its `priors` and `wrong` hold the divergences
            (rows,) between each pair of filters.
    """
    asked = Options.of(method=method, tol=tol, **options)
    if data is None:
        if priors is not None or wrong is not None:
            raise InputError("Comparing two priors or two models needs data to filter.")
        return Stability(model=model, proof=guarantee(model.fk, _schedule(model, every)))
    if every is not None:
        raise InputError("The rows' times come either from the data or from every, not from both.")
    return _on_data(model, data, asked, priors, wrong)


def _schedule(model: Model, every: Any) -> Schedule:
    """It also refuses a model that is wrong whatever its data."""
    if every is not None:
        every = read_number("every", every)
        if not every > 0:
            raise InputError(f"every is {every:g}: it must be positive.")
    start = model.layout.start
    start = float(start) if isinstance(start, int | float) else 0.0
    sample: Any = Schedule.without_data(model.fk, every or 1.0, start).rows
    if not model.system.inputs:
        check(model, Table("the model", sample._replace(y=np.nan * sample.y), "t", sample.t, np.arange(1, 3)))
    return Schedule.without_data(model.fk, every, start)


def _on_data(model: Model, data: Any, options: Options, priors: Any, wrong: Any) -> Stability:
    from zakai.diagnostics.stability.comparison import Comparison, compare_models
    from zakai.inference.filter import infer
    from zakai.inference.result import Result
    from zakai.io.tables import read_table
    from zakai.solvers.auto import choose

    table = read_table(data, model.layout, model.system.columns)
    table = continuous_observation.straightened(model.system, model.values, table)
    starts = _with_priors(model, priors)
    other = _wrong_model(model, wrong)
    continuous = bool(continuous_observation.columns(model.system, model.values).any())

    def options_for(*models: Model) -> Options:
        sampled = options.method == "auto" and any(choose(each, Options()).random for each in models)
        return replace(options, method=SURROGATE) if sampled else Exacting(**vars(options))

    if options.method != "auto" and (solver := choose(model, options)).random:
        raise _cannot_perturb(solver.name)
    result = infer(Result, "filtered", model, table, options_for(model))
    found = stability_of(result)
    pair = [
        result if start is model else infer(Result, "filtered", start, table, options_for(*starts)) for start in starts
    ]
    return replace(
        found,
        priors=Comparison(results=(pair[0], pair[1])) if pair else None,
        wrong=compare_models(model, other, table, options_for(model, other), continuous) if other else None,
    )


@float64
def stability_of(result: "Result") -> Stability:
    """The two rates, for a filter that has been run."""
    from zakai.diagnostics.stability.decay_rate import mean_rate, settled
    from zakai.diagnostics.stability.tangent import Decay, follow
    from zakai.inference.filter import infer
    from zakai.inference.panel.plan import PanelLaws
    from zakai.io.inserting import series_spans

    system, values = result.model.system, result.model.values
    if (continuous_observation.last_samples(system, values, result.table.rows) >= 0).any():
        # A perturbation is followed along one line of steps, with no branches.
        straight = continuous_observation.straightened(system, values, result.table)
        result = infer(type(result), "filtered", result.model, straight, Options(result.solver))
    model, table, laws = result.model, result.table, result.laws
    parts: Any = list(zip(laws.laws, laws.shares, strict=True)) if isinstance(laws, PanelLaws) else [(laws, ...)]
    if not all(isinstance(own.run.kernel, Perturbable) for own, _ in parts):
        raise _cannot_perturb(result.method)
    sizes, vanished, longest = np.zeros(len(table)), np.zeros(len(table), bool), np.zeros(len(table))
    for own, rows in parts:
        sizes[rows], vanished[rows], longest[rows] = follow(own, result.sd[rows], table.rows.starts_series[rows])
    continuous = bool(continuous_observation.columns(model.system, model.values).any())
    schedule = Schedule.of(model.fk, table)
    spans = series_spans(table)
    decay = Decay(sizes, vanished, float(longest.max()))
    uneven = not (schedule.complete and schedule.spacing)
    measured = mean_rate(decay, table.rows.t, spans, uneven=uneven, several=model.system.dim > 1)
    if not (result.sd != 0).any():  # the state is known throughout, so there is nothing to perturb
        measured = None
    step = decay.longest if continuous else 0.0
    return Stability(
        model=model,
        proof=guarantee(model.fk, schedule),
        table=table,
        solver=result.solver,
        measured_rate=measured and measured.rate,
        measured_error=measured and measured.error + _numerical_error(measured.rate, result, step),
        forgotten_after=measured and settled(decay.log_size, np.log(FADED), spans),
        log_perturbation=decay.log_size,
    )


def _cannot_perturb(method: str) -> InputError:
    return InputError(
        f"A small change cannot be followed through the {method} filter, whose sampling or refitting would drown it. "
        f"Use the {PERTURBABLE}."
    )


def _numerical_error(rate: float, result: "Result", step: float) -> float:
    """What the filter's own error may add to the rate's, with that of its steps through a continuous record."""
    own = max(result.moment_error or 0, 1e-9 if result.solver.exact else 1e-4)
    splitting = min((rate * step) ** 2, 1)
    return abs(rate) * (own + splitting)


def _with_priors(model: Model, priors: Any) -> list[Model]:
    """The two models whose priors are compared, or none."""
    from zakai.io.variants import changed

    if priors is None:
        return []
    if not isinstance(priors, list | tuple):
        priors = [priors]
    if not 1 <= len(priors) <= 2:
        raise InputError(f"Give one prior to compare with the model's, or two to compare, not {len(priors)}.")
    return [model, *(changed(model, {"prior": prior}) for prior in priors)][-2:]


def _wrong_model(model: Model, wrong: Any) -> Model | None:
    from zakai.io.variants import changed

    if isinstance(wrong, Mapping):
        return changed(model, wrong)
    if wrong is None:
        return None
    if not isinstance(wrong, Model):
        raise InputError(f"wrong must be a model or a dict of changes, not {wrong!r:.60}.")
    for what in ("states", "columns", "inputs"):
        theirs, mine = getattr(wrong.system, what), getattr(model.system, what)
        if theirs != mine:
            raise ModelError(f"{wrong.source}: its {what} are {theirs}, but must be those of {model.source}, {mine}.")
    return wrong
