"""What a fit found, and the forms that it can take."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zakai.display.presented import Tabulated
from zakai.display.summary import summarise_fit
from zakai.inference.result import defined
from zakai.io.export import Export
from zakai.io.model_writer import write_values
from zakai.io.outputs import FIT_SUFFIXES, check_output
from zakai.model.model import Model
from zakai.results.estimates import Estimate, EstimatesData


def held(model: Model) -> tuple[dict[str, Estimate], list[str]]:
    """Every parameter as if it were fixed, and a note on each that is held although the user did not fix it."""
    notes = [
        f"{name} was held at {model.values[name]:g}, since it sets a state's range or period. To fit it, rescale that "
        "state to a constant range."
        for name in model.structural
        if not model.parameters[name].fixed
    ]
    return {name: Estimate(float(value), None, "fixed") for name, value in model.values.items()}, notes


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Estimates(EstimatesData, Tabulated):
    """What both kinds of fit give. `model` has the fitted values, and `loglik` is the log-likelihood there."""

    @property
    def facts(self) -> dict[str, Any]:
        """What this kind of fit adds to `to_dict`."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints. What is undefined or infinite is None."""
        return _plain(
            {key: getattr(self, key) for key in ("method", "loglik", "loglik_error", "parameters", "level", "notes")}
            | {"rows": len(self.table), "names": self.names, "correlation": self.correlation.tolist(), **self.facts}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file with the fitted values (.toml), or `to_frame` (.csv, .parquet or .nc)."""
        path = Path(path)
        check_output(path, FIT_SUFFIXES, self._inputs)
        if path.suffix.lower() == ".toml":
            write_values(self.model, path)
        else:
            self._save_table(path)

    def __repr__(self) -> str:
        return summarise_fit(self)

    @property
    def _inputs(self) -> list[Path]:
        return [Path(self.table.source), Path(self.model.source)]

    def _save_table(self, path: Path) -> None:
        self._export.save(path)

    @property
    def _export(self) -> Export:
        rows = [dict(estimate) for estimate in self.parameters.values()]
        for row in rows:
            row["low"], row["high"] = row.pop("interval") or (None, None)
        columns = {key: np.array([row[key] for row in rows], object if key == "status" else float) for key in rows[0]}
        facts = {key: value for key, value in self.to_dict().items() if not isinstance(value, list | dict)}
        return Export({"parameter": np.array(list(self.parameters), object)}, columns, facts)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Fit(Estimates):
    """A maximum of the likelihood."""

    headings = "estimate", "se"

    starts: tuple[float | None, ...]  # the maximum reached from each start

    @property
    def aic(self) -> float:
        return 2 * len(self.names) - 2 * self.loglik

    @property
    def bic(self) -> float:
        """The sample size is the number of rows with an observation."""
        seen = max(1, (~np.isnan(self.table.rows.y)).any(1).sum())
        return float(np.log(seen) * len(self.names) - 2 * self.loglik)

    @property
    def facts(self) -> dict[str, Any]:
        return {"aic": self.aic, "bic": self.bic, "starts": self.starts}

    @property
    def remarks(self) -> dict[str, str]:
        return {"AIC": f"{self.aic:.2f}", "BIC": f"{self.bic:.2f}"}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return defined(value) if isinstance(value, float) else value
