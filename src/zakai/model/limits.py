"""The states' ranges and periods, as a function of the parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from zakai.errors import ModelError
from zakai.model.equations import Scope
from zakai.model.float32 import as_number, as_typed
from zakai.model.frozen import Frozen, Recorder
from zakai.model.terms import Values
from zakai.numerics.precision import real


@dataclass(frozen=True)
class State:
    """A state's range, or its period on a circle. Each is a number, or a function f(p) of the parameters."""

    min: Any = -np.inf
    max: Any = np.inf
    period: Any = np.inf


class Limits:
    """Each state's min, max and period, with the meaning that they have at first. `read` names their parameters."""

    def __init__(self, states: Sequence[State], params: Values) -> None:
        self.read: set[str] = set()
        self._limits = [[self._fixed(state, key, params) for state in states] for key in ("min", "max", "period")]

    def __call__(self, values: Values) -> tuple[Any, Any, Any]:
        """NumPy arrays, unless they depend on a parameter that is being traced."""
        low, high, period = (real([each(values) if callable(each) else each for each in row]) for row in self._limits)
        return low, high, period

    def _fixed(self, state: State, key: str, params: Values) -> float | Callable[[Values], Any]:
        given, read = getattr(state, key), set[str]()
        if not callable(given):
            return getattr(State, key) if given is None else as_number(given, key)

        def limit(values: Values) -> Any:
            return real(given(Scope(values))).reshape(())

        params = {name: np.float64(value) for name, value in params.items()}
        first = float(as_typed(limit(Recorder(params, read))))
        self.read |= read
        if not read:
            return first
        try:
            frozen = Frozen(lambda _x, _t, values: limit(values), 0, tuple(params))
        except jax.errors.JAXTypeError:
            return _watched(limit, params, first, read)
        return lambda values: frozen(np.zeros(0), 0.0, values)


def _watched(limit: Callable[[Values], Any], params: Values, first: float, read: set[str]) -> Callable[[Values], Any]:
    """A limit that JAX cannot trace must be called again for other parameters, and is refused if it has changed."""

    def watched(values: Values) -> Any:
        if all(values[name] == params[name] for name in read):
            return first
        if as_typed(limit(params)) != first:
            raise ModelError("it has changed since the model was made. Write it in jax.numpy, or make the model anew")
        return limit(values)

    return watched
