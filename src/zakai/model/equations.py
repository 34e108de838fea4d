"""From the many ways to write a model's equations to the one form that `System` holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import ModelError
from zakai.laws import Law, Point, Stationary
from zakai.laws.named import Scalar
from zakai.model.angles import Angular
from zakai.model.formulas import Formula
from zakai.model.frozen import Frozen, Function
from zakai.model.names import suggest
from zakai.model.system import Observation, System
from zakai.model.terms import Blocks, DiffusionMatrix, Field, Values, compact
from zakai.numerics.precision import real

Names = tuple[str, ...]

KEYS = "drift", "diffusion", "prior", "next", "after_row"

WRITTEN_OUT = 32
"""Up to so many states, a diffusion is traced entry by entry, which shows its zeros."""


class Scope:
    """The `p` of a model's functions: parameters and inputs, as p["a"] or p.a."""

    __slots__ = ("_values",)

    def __init__(self, values: Values) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise ModelError(f"there is no parameter or input {name!r}. {suggest(name, self._values)}")
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


def equation(key: str, given: Any, states: Names, names: Names) -> Any:
    """The field of `System` with this name, for parameters and inputs of these names."""
    if key == "diffusion":
        return DiffusionMatrix(fixed(compact(diffusion_field(given, states)), given, len(states), names))
    if key in ("prior", "next"):
        return fixed(blocks(given, states, chain=key == "next"), given, len(states), names)
    return fixed(vector_field(given, states, keep=key == "after_row"), given, len(states), names)


def fixed(function: Function, given: Any, dim: int, names: Names) -> Function:
    """A function that was made from `given`, in a form whose meaning cannot change."""
    return function if _immutable(given) else Frozen(function, dim, names)


def each_frozen(system: System, change: Callable[[Frozen], Function]) -> System:
    """The system with `change` of each function that was frozen."""

    def changed(function: Any) -> Any:
        match function:
            case DiffusionMatrix():
                return DiffusionMatrix(changed(function.compact))
            case Angular():
                return Angular(changed(function.law), function.period)
        return change(function) if isinstance(function, Frozen) else function

    observations = tuple(Observation(columns, changed(law)) for columns, law in system.observations)
    return replace(system, observations=observations, **{key: changed(getattr(system, key)) for key in KEYS})


def _immutable(given: Any) -> bool:
    """A dict counts, since its entries are copied."""
    if isinstance(given, Mapping):
        return all(map(_immutable, given.values()))
    return isinstance(given, Formula | int | float | str)


def vector_field(given: Any, states: Names, keep: bool = False) -> Field:
    """`drift`, or with `keep` `after_row`: a state that is left out gets 0, or keeps its value."""
    given = _by_state(given, states, lambda i: _component(i) if keep else 0.0)

    def field(x: Array, t: Array, values: Values) -> Array:
        value = _numbers(_evaluate(given, x, t, Scope(values)))
        if value.shape not in ((), (len(states),)):
            raise ModelError(f"it has shape {value.shape}, but needs one number for each of the {len(states)} states")
        return jnp.broadcast_to(value, (len(states),))

    return field


def diffusion_field(given: Any, states: Names) -> Field:
    """A number is that times the identity, a vector is diagonal, and a dict by state may name shared noises."""
    if isinstance(given, Mapping):
        _require_states(given, states)
        rows = [given.get(state, {}) for state in states]
        loads = [row if isinstance(row, Mapping) else {i: row} for i, row in enumerate(rows)]
        noises = list(dict.fromkeys(noise for load in loads for noise in load)) or [0]
        if len(states) <= WRITTEN_OUT:
            given = [[load.get(noise, 0.0) for noise in noises] for load in loads]
        elif noises == list(range(len(states))) and not any(isinstance(row, Mapping) for row in rows):
            given = rows
        else:
            given = _sparse(loads, noises)

    def diffusion(x: Array, t: Array, values: Values) -> Array:
        dim, value = len(states), _numbers(_evaluate(given, x, t, Scope(values)))
        if value.shape in ((), (dim,)):
            return jnp.broadcast_to(value, (dim,))
        if value.ndim != 2 or len(value) != dim or not value.size:
            raise ModelError(f"it has shape {value.shape}, but must be a number, ({dim},) or ({dim}, noises)")
        return jnp.asarray(value)

    return DiffusionMatrix(diffusion)


def _sparse(loads: Sequence[Mapping[Any, Any]], noises: Sequence[Any]) -> Callable[..., Any]:
    """The matrix that has each state's loads in their noises' columns, and 0 elsewhere."""
    columns, entries = {noise: j for j, noise in enumerate(noises)}, [0.0]
    places = np.zeros((len(loads), len(noises)), np.int32)
    for i, load in enumerate(loads):
        places[i, [columns[noise] for noise in load]] = len(entries) + np.arange(len(load))
        entries += load.values()
    return lambda x, t, p: _numbers(_evaluate(entries, x, t, p))[places]


def blocks(given: Any, states: Names, chain: bool = False) -> Blocks:
    """`prior`, or with `chain` `next`, in which a state that is left out keeps its value."""

    def left_out(i: int) -> Any:
        if not chain:
            raise ModelError(f"the state {states[i]} has none. Give a law, a known start or 'stationary'")
        return _component(i)

    given, dim = _by_state(given, states, left_out), len(states)

    def laws(x: Array, t: Array, values: Values) -> tuple[Law, ...]:
        value = _evaluate(given, x, t, Scope(values))
        parts = tuple(map(_block, value)) if isinstance(value, list) else _repeat(_block(value), dim)
        if (size := sum(part.size for part in parts)) != dim:
            raise ModelError(f"it covers {size} states, but the model has {dim}")
        if chain and any(isinstance(part, Stationary) for part in parts):
            raise ModelError("only a prior can be 'stationary'")
        return parts

    return laws


def observation(key: str | Sequence[str], given: Any) -> Observation:
    """The law of the columns that `key` names: "y", "east, north" or ("east", "north")."""
    columns = tuple(name.strip() for name in key.split(",")) if isinstance(key, str) else key
    if not (isinstance(columns, tuple) and columns and all(isinstance(name, str) and name for name in columns)):
        raise ModelError(f"{key!r} does not name a column, or several")

    def law(x: Array, t: Array, values: Values) -> Law:
        value = _evaluate(given, x, t, Scope(values))
        if not isinstance(value, Law) or isinstance(value, Point | Stationary):
            raise ModelError("it must be a law with some spread, such as Normal(x, 0.5)")
        if value.shape not in ((), (value.size,)) or value.size != len(columns):
            raise ModelError(f"it names {len(columns)} column(s), but its law covers {value.size}")
        return _block(value)

    return Observation(columns, law)


def _evaluate(given: Any, x: Array, t: Array, p: Scope) -> Any:
    """Call whatever is a function, also within lists."""
    value = given(x, t, p) if callable(given) else given
    return [_evaluate(part, x, t, p) for part in value] if isinstance(value, list | tuple) else value


def _component(i: int) -> Callable[..., Array]:
    return lambda x, t, p: x[i]


def _require_states(given: Mapping[str, Any], states: Names) -> None:
    known = set(states)
    for name in given:
        if name not in known:
            raise ModelError(f"there is no state {name!r}. {suggest(name, states)}")


def _by_state(given: Any, states: Names, left_out: Callable[[int], Any]) -> Any:
    if not isinstance(given, Mapping):
        return given
    _require_states(given, states)
    return [given[state] if state in given else left_out(i) for i, state in enumerate(states)]


def _numbers(value: Any) -> Any:
    """An array, from numbers in nested lists. An entry of shape (1,), as a function of a single state gives, is one."""
    if isinstance(value, list):
        parts = [_numbers(part) for part in value]
        parts = [a if isinstance(part, list) or a.shape != (1,) else a[0] for part, a in zip(value, parts, strict=True)]
        if len({part.shape for part in parts}) > 1:
            raise ModelError(f"its entries have unequal shapes {[part.shape for part in parts]}")
        return real(parts)
    if value is None or isinstance(value, str | Law | Mapping):
        raise ModelError(f"it must give numbers, not {value!r}")
    return real(value)


def _block(value: Any) -> Law:
    """A law whose shape is () if it covers one state or column."""
    if isinstance(value, str) and value == "stationary":
        return Stationary()
    law = value if isinstance(value, Law) else Point(_numbers(value))
    if len(law.shape) > 1:
        raise ModelError(f"its law has shape {law.shape}, but must be of a number or a vector")
    return law.marginal(0) if law.shape == (1,) else law


def _repeat(law: Law, dim: int) -> tuple[Law, ...]:
    """A law of one number stands for independent copies, one for each state."""
    if law.shape or dim == 1:
        return (law,)
    return (jax.tree.map(lambda a: a * np.ones(dim), law),) if isinstance(law, Scalar) else (law,) * dim
