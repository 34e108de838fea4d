"""A model: its equations, its parameters, and how to read its data."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from types import MappingProxyType
from typing import Any, NoReturn

import jax
import numpy as np

from zakai.errors import ModelError
from zakai.laws import Law
from zakai.model import continuous_observation, equations
from zakai.model.angles import with_angles
from zakai.model.cache import Cache, CacheLink
from zakai.model.feynman_kac import FeynmanKac, bind
from zakai.model.float32 import as_number
from zakai.model.frozen import Frozen
from zakai.model.layout import Layout
from zakai.model.limits import Limits, State
from zakai.model.names import suggest
from zakai.model.system import Observation, System
from zakai.numerics.precision import float64


@dataclass(frozen=True)
class Parameter:
    """A number that the equations may use. `min`, `max`, `fixed` and `prior` say how it may be fitted."""

    value: float
    min: float = -np.inf
    max: float = np.inf
    fixed: bool = False
    prior: Law | None = None


class Model:
    """A hidden SDE or Markov chain, and the law of each observed column. It is immutable.

    Each equation is a constant, or a function f(x, t, p) of JAX arrays, or a list or dict of those by state. There x
    has shape (states,), t is the time, and p["a"] or p.a is a parameter or an input.

    Args:
        states: A list of names, a dict from names to `State`s, or a number n for the states x0 ... x(n-1).
        prior: The law of the state where a series starts: laws, known values or "stationary".
        observations: From a column's name, or a tuple of several, to its law given the state.
        parameters: From names to numbers or `Parameter`s.
        drift: b in Itô's dx = b dt + C dW, of shape (states,).
        diffusion: C, as a number, a diagonal (states,) or a matrix (states, noises).
        next: For a Markov chain, in place of those two: the law of the state at the next row.
        after_row: The state just after a row has been observed, of shape (states,), such as after a dose.
        data: How to read a table for this model.
        source: What messages call it.
    """

    system: System
    parameters: Mapping[str, Parameter]
    layout: Layout
    source: str
    structural: tuple[str, ...]  # the parameters that a state's min, max or period uses

    @float64
    def __init__(
        self,
        states: int | str | Sequence[str] | Mapping[str, State | None],
        *,
        prior: Any,
        observations: Mapping[Any, Any],
        parameters: Mapping[str, Any] | None = None,
        drift: Any = None,
        diffusion: Any = None,
        next: Any = None,
        after_row: Any = None,
        data: Layout | None = None,
        source: str = "model",
    ) -> None:
        layout = data or Layout()
        with located(source):
            for key, value, kind in (
                ("observations", observations, Mapping),
                ("parameters", parameters or {}, Mapping),
                ("data", layout, Layout),
            ):
                if not isinstance(value, kind):
                    raise ModelError(f"{key} must be a {'zk.Layout' if kind is Layout else 'dict'}, not {value!r}")
            ranges = _states(states)
            names = tuple(name for name, _ in ranges)
            checked = {name: _with_frozen_prior(_parameter(name, given)) for name, given in (parameters or {}).items()}
            require_distinct({"the time": ["t"], "a state": names, "a parameter": checked, "an input": layout.inputs})
            if next is not None and (drift is not None or diffusion is not None):
                raise ModelError("a model has either next (a Markov chain) or drift and diffusion (an SDE), not both")

        inputs, dim = tuple(layout.inputs), len(names)
        scope = (*checked, *inputs)

        def part(key: str, given: Any) -> Any:
            with located(f"{source}, {key}"), blaming_the_function():
                return None if given is None else equations.equation(key, given, names, scope)

        def observation(key: Any, given: Any) -> Observation:
            with located(f"{source}, observations"):
                columns, law = equations.observation(key, given)
            with located(f"{source}, observations.{', '.join(columns)}"), blaming_the_function():
                return Observation(columns, equations.fixed(law, given, dim, scope))

        with located(f"{source}, min, max or period"), blaming_the_function():
            limits = Limits([state for _, state in ranges], {name: given.value for name, given in checked.items()})
        system = System(
            states=names,
            inputs=inputs,
            drift=part("drift", 0.0 if drift is None else drift),
            diffusion=part("diffusion", {} if diffusion is None else diffusion),
            prior=part("prior", {} if prior is None else prior),
            next=part("next", next),
            after_row=part("after_row", after_row),
            observations=tuple(observation(key, given) for key, given in observations.items()),
            limits=limits,
        )
        vars(self).update(system=system, parameters=MappingProxyType(checked), layout=layout, source=source)
        vars(self)["_cache"] = Cache(system.cache)
        with located(source):
            roles = {"the time column": layout.time, "the series column": layout.series}
            require_distinct({**{k: [v] for k, v in roles.items() if v}, "an observed column": system.columns})
        vars(self)["structural"] = tuple(name for name in checked if name in limits.read)
        self._check_limits()
        self.check_shapes()
        with located(f"{source}, observations"), blaming_the_function():
            vars(self)["system"] = with_angles(system, self.values)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("a Model is immutable: with_parameters makes a changed copy")

    def __repr__(self) -> str:
        values = {name: parameter.value for name, parameter in self.parameters.items()}
        return f"<Model {self.source!r}: states {self.system.states}, columns {self.system.columns}, {values}>"

    def _repr_html_(self) -> str:
        from zakai.model.written import as_html

        return as_html(self)

    @property
    def values(self) -> dict[str, np.float64]:
        """Each parameter's value."""
        return {name: np.float64(parameter.value) for name, parameter in self.parameters.items()}

    @property
    def fk(self) -> FeynmanKac:
        """The model at its parameters' values, as solvers see it."""
        return bind(self.system, self.values)

    @float64
    def with_parameters(self, /, **values: float) -> "Model":
        """A copy with other values. It shares its `system`, so nothing is compiled again."""
        parameters = dict(self.parameters)
        with located(self.source):
            for name, value in values.items():
                if name not in parameters:
                    raise ModelError(f"there is no parameter {name!r}. {suggest(name, parameters)}")
                parameters[name] = _parameter(name, replace(parameters[name], value=value))
        model = copy.copy(self)
        vars(model)["parameters"] = MappingProxyType(parameters)
        if not values.keys().isdisjoint(self.structural):
            model._check_limits()
        return model

    def with_system(self, system: System) -> "Model":
        """A copy with other equations, which are not checked."""
        model = copy.copy(self)
        vars(model)["system"] = system
        return model

    def observed_at_rows(self) -> "Model":
        """The model with each continuous column as an ordinary one, which is how a solver will see it."""
        if not continuous_observation.columns(self.system, self.values).any():
            return self
        with located(self.source):
            return self.with_system(continuous_observation.as_readings(self.system, self.values))

    def with_equations(self, **equations: Any) -> "Model":
        """A model of its own, with other functions for these fields of its `system`."""
        model = self.with_system(replace(self.system, cache=CacheLink(), **equations))
        vars(model)["_cache"] = Cache(model.system.cache)
        model.check_shapes()
        return model

    def _check_limits(self) -> None:
        """Refuse a range that is empty at these values."""
        with located(f"{self.source}, min, max or period"), blaming_the_function():
            limits = self.system.limits(self.values)
        for name, low, high, period in zip(self.system.states, *limits, strict=True):
            with located(f"{self.source}, states.{name}"):
                if not low < high:
                    raise ModelError(f"min ({low:g}) must be below max ({high:g})")
                if not period > 0:
                    raise ModelError(f"period must be positive, not {period:g}")
                if period < np.inf and (low > -np.inf or high < np.inf):
                    raise ModelError("a state on a circle has a period, and no min or max")

    def check_shapes(self) -> None:
        """Trace every equation once, so that a mistake shows here and not deep inside a filter."""
        system, number = self.system, jax.ShapeDtypeStruct((), np.float64)
        functions = {key: getattr(system, key) for key in equations.KEYS}
        functions |= {f"observations.{', '.join(columns)}": law for columns, law in system.observations}
        x = jax.ShapeDtypeStruct((system.dim,), np.float64)
        values = dict.fromkeys([*self.parameters, *system.inputs], number)

        def try_each(*args: Any) -> None:
            for key, function in functions.items():
                if function is not None:
                    with located(f"{self.source}, {key}"), blaming_the_function():
                        function(*args)

        jax.eval_shape(try_each, x, number, values)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where a `ModelError` arose."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from error.__cause__


def require_distinct(roles: Mapping[str, Any]) -> None:
    """Refuse a name that stands for two things. `roles` maps a kind of thing to the names of that kind."""
    seen: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if name in seen:
                clash = f"is {role} twice" if seen[name] == role else f"is both {seen[name]} and {role}"
                raise ModelError(f"the name {name!r} {clash}. Each thing needs a name of its own")
            seen[name] = role


@contextmanager
def blaming_the_function() -> Iterator[None]:
    """Turn whatever a user's function raises into a `ModelError`."""
    try:
        yield
    except ModelError:
        raise
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise ModelError("JAX cannot trace it. Use jax.numpy for NumPy and math, and jnp.where for `if`") from error
    except Exception as error:
        raise ModelError(f"calling it raised {type(error).__name__}: {error}") from error


def _states(given: Any) -> list[tuple[str, State]]:
    if isinstance(given, Integral):
        given = [f"x{i}" for i in range(int(given))]
    elif isinstance(given, str):
        given = [given]
    if not (isinstance(given, Sequence | Mapping) and given and all(isinstance(name, str) and name for name in given)):
        raise ModelError("states must be a list of names, a dict from names to zk.State, or a positive number")
    states = [(name, (given[name] if isinstance(given, Mapping) else None) or State()) for name in given]
    for name, state in states:
        if not isinstance(state, State):
            raise ModelError(f"the state {name} must be a zk.State, not {state!r}")
    return states


def _parameter(name: Any, given: Any) -> Parameter:
    if not isinstance(name, str):
        raise ModelError(f"a parameter's name must be text, not {name!r}")
    parameter = given if isinstance(given, Parameter) else Parameter(given)
    with located(f"parameter {name}"):
        value = as_number(parameter.value, "its value", finite=True)
        low = -np.inf if parameter.min is None else as_number(parameter.min, "min")
        high = np.inf if parameter.max is None else as_number(parameter.max, "max")
        if low > high:
            raise ModelError(f"min ({low:g}) is above max ({high:g})")
        if not low <= value <= high:
            raise ModelError(f"its value {value:g} is outside its bounds [{low:g}, {high:g}]")
        if not isinstance(parameter.fixed, bool | np.bool_):
            raise ModelError(f"fixed must be true or false, not {parameter.fixed!r}")
        if parameter.prior is not None and not (isinstance(parameter.prior, Law) and parameter.prior.size == 1):
            raise ModelError(f"its prior must be a law of one number, not {parameter.prior!r}")
    return replace(parameter, value=value, min=low, max=high)


def _with_frozen_prior(parameter: Parameter) -> Parameter:
    if (law := parameter.prior) is None:
        return parameter
    with blaming_the_function():
        return replace(parameter, prior=Frozen(lambda *_: law, 0, ())(np.zeros(0), 0.0, {}))
