"""The optimal filter for a hidden SDE, to a stated tolerance.

Names load on first use, so that `zakai --help` does not wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zakai.errors import AccuracyError, DataError, InputError, ModelError, ZakaiError

if TYPE_CHECKING:
    from zakai import laws as laws
    from zakai.inference.filter import filter as filter
    from zakai.inference.fit import fit as fit
    from zakai.inference.fitted import Fit as Fit
    from zakai.inference.likelihood import likelihood as likelihood
    from zakai.inference.result import Result as Result
    from zakai.inference.simulate import simulate as simulate
    from zakai.inference.simulation import Simulation as Simulation
    from zakai.io.model_file import load_model as load_model
    from zakai.model.model import Layout as Layout
    from zakai.model.model import Model as Model
    from zakai.model.model import Parameter as Parameter
    from zakai.model.model import State as State

_HOMES = {
    "Fit": "inference.fitted",
    "Layout": "model.model",
    "Model": "model.model",
    "Parameter": "model.model",
    "Result": "inference.result",
    "Simulation": "inference.simulation",
    "State": "model.model",
    "filter": "inference.filter",
    "fit": "inference.fit",
    "likelihood": "inference.likelihood",
    "load_model": "io.model_file",
    "simulate": "inference.simulate",
}

__all__ = ["AccuracyError", "DataError", "InputError", "ModelError", "ZakaiError", "laws", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "laws":
        return import_module("zakai.laws")
    if name in _HOMES:
        return getattr(import_module(f"zakai.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'zakai' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
