"""Checks of the model: how each row compares with what the rows before it predicted."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.arguments import whole
from zakai.core import predictive
from zakai.core.laws import RunLaws
from zakai.core.solver import Solver
from zakai.display.presented import Presented
from zakai.display.summary import summarise_diagnosis
from zakai.inference.filter import infer
from zakai.inference.result import by_row, defined
from zakai.io.export import Export
from zakai.io.inserting import foreseen
from zakai.io.tables import read_table
from zakai.laws import Integrated, Normal
from zakai.model import continuous_observation
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.precision import float64
from zakai.results.diagnosis import DiagnosisData
from zakai.solvers.options import Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Diagnosis(DiagnosisData, Presented):
    """Arrays of rows × columns are NaN at an empty cell, and for a law with no distribution function."""

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. What is undefined is None."""
        return {
            "method": self.method,
            "rows": len(self.table),
            "loglik": defined(self.loglik),
            "loglik_error": defined(self.loglik_error),
            "uniformity": {name: defined(p) for name, p in self.uniformity.items()},
            "whiteness": {name: defined(p) for name, p in self.whiteness.items()},
            "surprising": [found._asdict() | {"tail": defined(found.tail)} for found in self.surprising()],
        }

    def __repr__(self) -> str:
        return summarise_diagnosis(self)

    def _draw(self) -> "Figure":
        from zakai.display.residuals import draw_diagnosis

        return draw_diagnosis(self)

    @property
    def _inputs(self) -> list[Path]:
        return [Path(self.table.source)]

    @property
    def _export(self) -> Export:
        values: dict[str, np.ndarray] = {}
        for name, pit, log_tail in zip(self.columns, self.pit.T, self.log_tail.T, strict=True):
            values |= {f"{name}_pit": pit, f"{name}_tail": np.exp(log_tail)}
        facts = {name: fact for name, fact in self.to_dict().items() if name != "surprising"}
        return by_row(self.table, values | {"loglik": self.row_loglik}, facts)


@float64
def diagnose(
    model: Model, data: Any, *, method: str | Solver = "auto", tol: float | None = None, seed: int = 0, **options: Any
) -> Diagnosis:
    """Test the model, by comparing each row with what the rows before it predicted.

    Args:
        model: The model, at its parameters' values.
        data: The table, as in `filter`.
        method: As in `filter`.
        tol: As in `filter`.
        seed: Of the filter, and of the PIT values of counts and of censored values. Those have a probability of their
            own, so their PIT value is drawn uniformly from the jump of the distribution function.
        **options: As in `filter`.

    Returns:
        The probability integral transforms `pit` (rows, columns), their normal scores `innovations`, the p-values of
            their `uniformity` and `whiteness`, and the most `surprising` rows.
    """
    table = read_table(data, model.layout, model.system.columns)
    y = table.rows.y
    rng = np.random.default_rng(whole("seed", seed, 0))

    def finish(laws: RunLaws, row_loglik: np.ndarray, **fields: Any) -> Diagnosis:
        # Each row comes twice: first empty, which gives its predicted law, and then with its values.
        logs = predictive.ask(laws.pick(slice(0, None, 2)), predictive.met, y[..., None], observed=True)
        if (continuous := continuous_observation.columns(model.system, model.values)).any():
            scores = _innovations(model, table, laws.pick(slice(1, None, 2)))[..., None]
            logs = np.where(continuous[:, None], Normal(0, 1).logcdf(scores * [1, 1, -1, -1]), logs)
        below, at_most, _, at_least = np.where(np.isnan(y), np.nan, np.moveaxis(logs, -1, 0))
        return Diagnosis(
            **{name: fields[name] for name in ("model", "loglik", "loglik_error")},
            method=fields["solver"].name,
            table=table,
            row_loglik=row_loglik[::2] + row_loglik[1::2],
            pit=np.minimum(np.exp(below) + rng.random(y.shape) * (np.exp(at_most) - np.exp(below)), 1),
            log_tail=np.minimum(np.log(2) + np.minimum(at_most, at_least), 0),
        )

    return infer(finish, "filtered", model, foreseen(table), Options.of(method=method, tol=tol, seed=seed, **options))


def _innovations(model: Model, table: Table, laws: RunLaws) -> np.ndarray:
    """Each change in a continuous record, less the one that the law at the row before expects, in sds."""
    system, params, rows = model.system, model.values, table.rows
    # The variance of a row's own observation is that of h, plus the noise's over the time that it stands for.
    mean, sd = np.roll(predictive.ask(laws, predictive.moments, [0.0]), 1, 0).transpose(2, 0, 1)
    noise = continuous_observation.noise_variances(system, params, rows)
    duration = laws.run.rows.inputs[laws.steps, -1:]
    no_origin = continuous_observation.columns(system, params, Integrated) & np.isnan(np.roll(rows.y, 1, 0))
    known = ~rows.starts_series[:, None] & ~no_origin
    with np.errstate(all="ignore"):
        variance_of_h = np.maximum(sd**2 - np.roll(noise / duration, 1, 0), 0)
        variance = variance_of_h + noise / rows.dt[:, None]
        scores = (continuous_observation.slopes(system, params, table) - mean) / np.sqrt(variance)
    return np.where(known, scores, np.nan)
