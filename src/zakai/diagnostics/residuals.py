"""Checks of the model: how each row compares with what the rows before it predicted."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from zakai.arguments import whole
from zakai.core import predictive
from zakai.core.laws import RunLaws
from zakai.display.presented import Presented
from zakai.display.summary import summarise_diagnosis, written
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
from zakai.solvers.options import Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Surprise(NamedTuple):
    """A cell of the data, and how unlikely it was."""

    row: int  # in the result, from 0
    where: str  # in the source
    time: str
    column: str
    value: float
    tail: float
    loglik: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Diagnosis(Presented):
    """Arrays of rows × columns are NaN at an empty cell, and for a law with no distribution function."""

    model: Model
    table: Table
    method: str
    loglik: float
    loglik_error: float | None
    row_loglik: np.ndarray  # (rows,) the log of each row's predictive density
    pit: np.ndarray  # (rows, columns) the predictive distribution function at the value, uniform if the model is right
    log_tail: np.ndarray  # (rows, columns) of twice the chance of a value as far out on its side, at most 1

    @property
    def columns(self) -> tuple[str, ...]:
        return self.model.system.columns

    @property
    def times(self) -> np.ndarray:
        return self.table.times

    @cached_property
    def uniformity(self) -> dict[str, float]:
        """For each column, the p-value of Kolmogorov and Smirnov's test that its PIT values are uniform."""
        from scipy.stats import kstest

        known = {name: pit[~np.isnan(pit)] for name, pit in zip(self.columns, self.pit.T, strict=True)}
        return {name: float(kstest(pit, "uniform").pvalue) if pit.size else np.nan for name, pit in known.items()}

    @cached_property
    def innovations(self) -> np.ndarray:
        """The PIT values as normal scores: white noise of sd 1 if the model is right."""
        return Normal(0, 1).quantile(np.clip(self.pit, 1e-16, 1 - 1e-16))

    @cached_property
    def whiteness(self) -> dict[str, float]:
        """For each column, the p-value of Ljung and Box's test that its innovations are uncorrelated."""
        return {name: _ljung_box(z[~np.isnan(z)]) for name, z in zip(self.columns, self.innovations.T, strict=True)}

    def surprising(self, count: int = 5) -> list[Surprise]:
        """The rows furthest out in a tail of their prediction. Those whose tails are unknown follow, by density."""
        y, table = self.table.rows.y, self.table
        logs = np.where(np.isnan(y), np.inf, np.nan_to_num(self.log_tail, nan=1, neginf=-np.inf))
        worst, column = logs.min(1), logs.argmin(1)
        rows = np.lexsort((self.row_loglik, worst))[: min(whole("count", count), (worst < np.inf).sum())].tolist()
        return [
            Surprise(
                row,
                table.where(row),
                written(table.times[[row]])[0],
                self.columns[column[row]],
                *map(float, (y[row, column[row]], np.exp(self.log_tail[row, column[row]]), self.row_loglik[row])),
            )
            for row in rows
        ]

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
    model: Model, data: Any, *, method: str = "auto", tol: float | None = None, seed: int = 0, **options: Any
) -> Diagnosis:
    """Compare each row with its prediction, with `method`, `tol` and `options` as in `filter`.

    Where a value has a probability of its own, as a count or a censored one does, its PIT value is drawn uniformly from
    the jump of the distribution function, by `seed`.
    """
    table = read_table(data, model.layout, model.system.columns)
    y, rng = table.rows.y, np.random.default_rng(whole("seed", seed, 0))

    def finish(laws: RunLaws, row_loglik: np.ndarray, **fields: Any) -> Diagnosis:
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
    # The variance of a row's own reading is that of h, plus the noise's over the time that it stands for.
    mean, sd = np.roll(predictive.ask(laws, predictive.moments, [0.0]), 1, 0).transpose(2, 0, 1)
    noise, before = continuous_observation.noise_variances(system, params, rows), np.roll(rows.y, 1, 0)
    known = ~rows.starts_series[:, None] & ~(
        continuous_observation.columns(system, params, Integrated) & np.isnan(before)
    )
    with np.errstate(all="ignore"):
        variance = (
            np.maximum(sd**2 - np.roll(noise / laws.run.rows.inputs[laws.steps, -1:], 1, 0), 0)
            + noise / rows.dt[:, None]
        )
        return np.where(
            known, (continuous_observation.slopes(system, params, table) - mean) / np.sqrt(variance), np.nan
        )


def _ljung_box(z: np.ndarray) -> float:
    from scipy.stats import chi2

    lags, z = np.arange(1, min(len(z) // 5, 10) + 1), z - z.sum() / max(len(z), 1)
    if not lags.size or not z.any():
        return np.nan
    correlations = np.array([z[lag:] @ z[:-lag] for lag in lags]) / (z @ z)
    return float(chi2.sf(len(z) * (len(z) + 2) * (correlations**2 / (len(z) - lags)).sum(), len(lags)))
