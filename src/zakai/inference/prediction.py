"""A forecast, and the forms that it can take."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.display.summary import summarise_forecast
from zakai.inference.result import LEVELS, Result, defined, statistics
from zakai.inference.simulation import unused
from zakai.io.export import Export
from zakai.results.forecast import ForecastData

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Forecast(ForecastData, Result):
    """The predicted law at each time after the last observation. `loglik` is that of the data."""

    history: Result | None  # the filter up to the last observation, if there is one

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. What is undefined is None."""
        last = zip(self.columns, self.observation_mean[-1], self.observation_sd[-1], strict=True)
        return super().to_dict() | {
            "observations": {name: {"mean": defined(mean), "sd": defined(sd)} for name, mean, sd in last},
            "probabilities": {event: defined(chances[-1]) for event, chances in self.event_chances.items()},
        }

    def __repr__(self) -> str:
        return summarise_forecast(self)

    def _draw_rows(self, rows: np.ndarray) -> "Figure":
        from zakai.display.fans import draw_forecast

        return draw_forecast(self, rows)

    @cached_property
    def _export(self) -> Export:
        export, quantiles = super()._export, self.observation_quantiles(list(LEVELS.values()))
        names = [unused(name, self.states) for name in self.columns]
        values = {name: column for name, column in export.values.items() if name != "loglik"}
        values |= statistics(names, self.observation_mean, self.observation_sd, quantiles)
        values |= {f"P({event})": chances for event, chances in self.event_chances.items()}
        return replace(export, values=values | {"kind": np.full(len(self.table), self.kind, object)})
