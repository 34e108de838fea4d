"""All the results for one model and its data."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from zakai.model.model import Model
from zakai.results.check import CheckData
from zakai.results.diagnosis import DiagnosisData
from zakai.results.estimates import EstimatesData
from zakai.results.result import ResultData
from zakai.results.stability import StabilityData


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ReportData:
    """The results in a `Report`."""

    title: str
    fitted: bool  # whether the other results are at the fit's values, or else at the model's own
    given: Model
    filter: ResultData
    smooth: ResultData | None
    fit: EstimatesData | None
    diagnose: DiagnosisData | None
    check: CheckData | None
    stability: StabilityData | None
    omitted: Mapping[str, str]
    rows: np.ndarray  # those of the results that the pictures of the states may show
