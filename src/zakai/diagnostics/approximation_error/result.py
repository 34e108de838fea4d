"""What `check` found, and the forms that it can take."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.display.presented import Presented
from zakai.display.verdict import summarise_check, verdict
from zakai.inference.result import Result, by_row, defined
from zakai.io.export import Export
from zakai.results.check import CONDITIONS, CheckData, spread_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Check(CheckData, Presented):
    """An approximate filter's distance from the optimal one. What is unknown is NaN.

    `hellinger_bound`, `bayes_factor` and `budget` are proven bounds, under `conditions`. All else is an estimate.
    """

    result: Result  # of the filter itself

    @property
    def verdict(self) -> str:
        """One line, which says what to use instead if anything."""
        return verdict(self)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. What is undefined is None."""
        numbers = "loglik loglik_error optimal_loglik optimal_loglik_error mean_error hellinger_error resolution"
        return {
            "method": self.method,
            "reference": self.reference,
            "rows": len(self.status),
            **{name: defined(getattr(self, name)) for name in numbers.split()},
            "lost_rows": self.lost_rows.tolist(),
            "grade": self.grade,
            "verdict": self.verdict,
            "bounds": {
                "hellinger_bound": spread_of(self.hellinger_bound),
                "time_step_error": spread_of(self.time_step_error),
                "bayes_factor": spread_of(self.bayes_factor),
                "budget": self.budget and self.budget._asdict(),
                "no_budget": self.no_budget,
                "conditions": CONDITIONS,
            },
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return summarise_check(self)

    def _draw(self) -> "Figure":
        from zakai.display.distances import draw_check

        return draw_check(self)

    @property
    def _inputs(self) -> list[Path]:
        return [Path(self.result.table.source)]

    @property
    def _export(self) -> Export:
        result, values = self.result, dict[str, np.ndarray]()
        for name, mean, sd, shift in zip(result.states, result.mean.T, result.sd.T, self.shift.T, strict=True):
            values |= {f"{name}_mean": mean, f"{name}_sd": sd, f"{name}_shift": shift}
        values |= {"loglik": result.row_loglik, "optimal_loglik": self._errors.row_loglik}
        values |= {"mean_error": np.sqrt((self.shift**2).mean(1)), "lost": self._errors.lost.astype(int)}
        for name in ("hellinger", "mass_outside", "status", "hellinger_bound", "time_step_error", "bayes_factor"):
            values[name] = getattr(self, name)
        values["bayes_factor"] = np.where(np.isinf(self.bayes_factor), np.nan, self.bayes_factor)
        facts = {name: fact for name, fact in self.to_dict().items() if not isinstance(fact, list)}
        return by_row(result.table, values, facts)
