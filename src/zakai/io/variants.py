"""A model with one part changed: its prior, or its drift, diffusion or parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from zakai.errors import ModelError
from zakai.io.model_file import read_equation
from zakai.model import equations
from zakai.model.formulas import Vocabulary
from zakai.model.model import Model, blaming_the_function, located
from zakai.model.names import suggest
from zakai.numerics.precision import float64

_KEYS = "prior", "drift", "diffusion"


@float64
def changed(model: Model, changes: Mapping[str, Any]) -> Model:
    """A copy of the model with `changes`: parameters' values, and any of `prior`, `drift` and `diffusion`.

    An equation is given as to `Model`, or as text: one formula, or "x = formula; v = formula" by state. States that a
    dict or a text leaves out keep their prior and their drift.
    """
    parts = {key: given for key, given in changes.items() if key in _KEYS and key not in model.parameters}
    model = model.with_parameters(**{name: value for name, value in changes.items() if name not in parts})
    if not parts:
        return model
    names = (*model.parameters, *model.system.inputs)
    fields = {}
    for key, given in parts.items():
        with located(f"{model.source}, the other {key}"):
            if key != "prior" and model.system.discrete_time:
                raise ModelError("a Markov chain has none")
            given = _completed(model, key, _read(model, key, given))
            with blaming_the_function():
                fields[key] = equations.equation(key, given, model.system.states, names)
    return model.with_equations(**fields)


def _read(model: Model, key: str, given: Any) -> Any:
    """Text as formulas by state."""
    states = model.system.states
    if isinstance(given, str):
        pairs = [[side.strip() for side in part.split("=", 1)] for part in given.split(";") if part.strip()]
        named = bool(pairs) and all(len(pair) == 2 and pair[0].isidentifier() and pair[1][:1] != "=" for pair in pairs)
        given = {pair[0]: pair[1] for pair in pairs} if named else dict.fromkeys(states, given)
    if not isinstance(given, Mapping):
        return given
    for name in given.keys() - set(states):
        raise ModelError(f"there is no state {name!r}. {suggest(name, states)}")
    vocabulary = Vocabulary(states, [*model.parameters, *model.system.inputs])
    return {
        name: read_equation(key, name, part, vocabulary) if isinstance(part, str) else part
        for name, part in given.items()
    }


def _completed(model: Model, key: str, given: Any) -> Any:
    """An equation by state, with the model's own for the states that it leaves out."""
    system = model.system
    if not isinstance(given, Mapping) or len(given) == system.dim:
        return given
    names = [*model.parameters, *system.inputs]
    blocks = jax.eval_shape(system.prior, np.zeros(system.dim), 0.0, dict.fromkeys(names, 1.0))
    if key == "diffusion" or (key == "prior" and len(blocks) < system.dim):
        raise ModelError(f"give it for every state: {', '.join(system.states)}")

    def own(i: int) -> Any:
        return lambda x, t, p: getattr(system, key)(x, t, {name: p[name] for name in names})[i]

    return {name: given.get(name, own(i)) for i, name in enumerate(system.states)}
