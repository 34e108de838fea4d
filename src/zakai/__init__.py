"""The optimal filter for a hidden SDE, to a stated tolerance.

Names load on first use, so that `zakai --help` does not wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zakai.errors import AccuracyError, DataError, ExecutorError, InputError, ModelError, ZakaiError

if TYPE_CHECKING:
    from zakai import laws as laws
    from zakai import selection as selection
    from zakai import spde as spde
    from zakai.diagnostics.approximation_error.check import Check as Check
    from zakai.diagnostics.approximation_error.check import check as check
    from zakai.diagnostics.divergence import divergence as divergence
    from zakai.diagnostics.residuals import Diagnosis as Diagnosis
    from zakai.diagnostics.residuals import diagnose as diagnose
    from zakai.diagnostics.stability.stability import Stability as Stability
    from zakai.diagnostics.stability.stability import stability as stability
    from zakai.estimation.fit import fit as fit
    from zakai.estimation.likelihood import likelihood as likelihood
    from zakai.estimation.result import Fit as Fit
    from zakai.inference.filter import filter as filter
    from zakai.inference.forecast import forecast as forecast
    from zakai.inference.pathwise import Pathwise as Pathwise
    from zakai.inference.pathwise import pathwise as pathwise
    from zakai.inference.prediction import Forecast as Forecast
    from zakai.inference.result import Result as Result
    from zakai.inference.simulate import simulate as simulate
    from zakai.inference.simulation import Simulation as Simulation
    from zakai.inference.smooth import Smoothed as Smoothed
    from zakai.inference.smooth import smooth as smooth
    from zakai.io.model_file import load_model as load_model
    from zakai.model.layout import Layout as Layout
    from zakai.model.limits import State as State
    from zakai.model.model import Model as Model
    from zakai.model.model import Parameter as Parameter
    from zakai.reporting import Report as Report
    from zakai.reporting import report as report
    from zakai.streaming import Stream as Stream

_PACKAGES = ("laws", "selection", "spde")

_HOMES = {
    "Check": "diagnostics.approximation_error.check",
    "Diagnosis": "diagnostics.residuals",
    "Fit": "estimation.result",
    "Forecast": "inference.prediction",
    "Layout": "model.layout",
    "Model": "model.model",
    "Parameter": "model.model",
    "Pathwise": "inference.pathwise",
    "Report": "reporting",
    "Result": "inference.result",
    "Simulation": "inference.simulation",
    "Smoothed": "inference.smooth",
    "Stability": "diagnostics.stability.stability",
    "State": "model.limits",
    "Stream": "streaming",
    "check": "diagnostics.approximation_error.check",
    "diagnose": "diagnostics.residuals",
    "divergence": "diagnostics.divergence",
    "filter": "inference.filter",
    "fit": "estimation.fit",
    "forecast": "inference.forecast",
    "likelihood": "estimation.likelihood",
    "load_model": "io.model_file",
    "pathwise": "inference.pathwise",
    "report": "reporting",
    "simulate": "inference.simulate",
    "smooth": "inference.smooth",
    "stability": "diagnostics.stability.stability",
}

__all__ = ["AccuracyError", "DataError", "ExecutorError", "InputError", "ModelError", "ZakaiError", *_PACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"zakai.{name}")
    if name in _HOMES:
        return getattr(import_module(f"zakai.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'zakai' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
