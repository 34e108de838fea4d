"""Estimated parameters, from either kind of fit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from zakai.model.model import Model
from zakai.model.table import Table


@dataclass(frozen=True)
class Estimate(Mapping[str, Any]):
    """One parameter. Its fields can be read as attributes or as keys."""

    value: float
    se: float | None
    status: str  # estimated, fixed, on bound, unbounded or not identified
    interval: tuple[float, float] | None = None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EstimatesData:
    """The numbers of an `Estimates`."""

    headings: ClassVar[tuple[str, str]]  # of `value` and `se`

    model: Model
    table: Table
    method: str
    loglik: float
    loglik_error: float | None  # None for an approximate filter
    parameters: Mapping[str, Estimate]
    names: tuple[str, ...]  # the fitted parameters, along both axes of `covariance`
    covariance: np.ndarray  # NaN for a parameter without a standard error
    level: float | None  # of the intervals
    notes: tuple[str, ...]

    @property
    def correlation(self) -> np.ndarray:
        se = np.sqrt(np.diag(self.covariance))
        return np.clip(self.covariance / se / se[:, None], -1, 1)

    @property
    def remarks(self) -> dict[str, str]:
        """The lines that this kind of fit adds to the summary, by their labels."""
        raise NotImplementedError
