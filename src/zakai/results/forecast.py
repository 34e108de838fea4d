"""The predicted laws of the state and of the observations, and the chances of events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zakai.core import predictive
from zakai.core.laws import RunLaws
from zakai.errors import InputError
from zakai.io.calendars import read_number
from zakai.model import continuous_observation
from zakai.model.names import suggest
from zakai.model.system import System
from zakai.numerics.precision import float64
from zakai.results.result import ResultData, read_levels

SIDES = ("<", "<=", ">", ">=")
"""In the order of `predictive.chances`."""


class Event(NamedTuple):
    """A state or an observed column on one side of a number."""

    name: str
    side: str
    bound: float

    @classmethod
    def read(cls, text: Any, system: System) -> "Event":
        if not (found := re.fullmatch(r"\s*(.+?)\s*([<>]=?)\s*([^<>=]+?)\s*", str(text))):
            raise InputError(f'The event {text!r} must compare a state or a column with a number, such as "x > 3".')
        name, side, bound = found.groups()
        if name not in (names := (*system.states, *system.columns)):
            raise InputError(f"The event {text!r}: there is no state or column {name!r}. {suggest(name, names)}")
        return cls(name, side, read_number(f"The bound in {text!r}", bound))

    def __str__(self) -> str:
        return f"{self.name} {self.side} {self.bound:.15g}"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ForecastData(ResultData):
    """The numbers of a `Forecast`."""

    laws: RunLaws
    history: ResultData | None
    events: tuple[Event, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names along the last axis of `observation_mean` and `observation_sd`."""
        return self.model.system.columns

    @property
    def observation_mean(self) -> np.ndarray:
        """(rows, columns)."""
        return self._observed_moments[..., 0]

    @property
    def observation_sd(self) -> np.ndarray:
        """(rows, columns)."""
        return self._observed_moments[..., 1]

    def observation_quantiles(self, levels: float | Sequence[float] | np.ndarray) -> np.ndarray:
        """Each observed column's quantiles: (rows, columns, levels), or (rows, columns) for one number."""
        asked = read_levels(levels)
        found = self._ask(predictive.quantiles, asked.ravel())
        return found.reshape(found.shape[:2] + asked.shape)

    @float64
    def probability(self, event: str) -> np.ndarray:
        """At each row, the chance of an event such as "x > 3", for a state or an observed column."""
        system = self.model.system
        name, side, bound = Event.read(event, system)
        if name not in system.states:
            logs = self._ask(predictive.chances, [bound])
            return np.exp(logs[:, system.columns.index(name), SIDES.index(side)])
        edge = predictive.just_below(bound) if side in ("<", ">=") else bound
        below = np.array([self.law(row).marginal(system.states.index(name)).cdf(edge) for row in range(len(self.sd))])
        return below if side.startswith("<") else 1 - below

    def _ask(self, question: predictive.Question, numbers: Any) -> np.ndarray:
        """A continuous record's value depends on the state's whole path, so its law at one time cannot give it."""
        continuous = continuous_observation.columns(self.model.system, self.model.values)
        return np.where(continuous[:, None], np.nan, predictive.ask(self.laws, question, numbers))

    @cached_property
    def _observed_moments(self) -> np.ndarray:
        # Where a moment of the state does not exist, a sum over points would hide that the column's need not either.
        exists = np.isfinite(np.stack([self.mean, self.sd], 1)[:, None]).all(3)
        return np.where(exists, self._ask(predictive.moments, [0.0]), np.nan)

    @cached_property
    def event_chances(self) -> dict[str, np.ndarray]:
        """The `probability` (rows,) of each event that the forecast was asked for."""
        return {event: self.probability(event) for event in map(str, self.events)}
