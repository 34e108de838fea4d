"""What tells one model from another, in terms that no release of zakai or of JAX changes.

A file's formulas are compared as text. Python's functions have none, so every model is also read at fixed points. That
pins down most of its constants, however they are written. Each of the others, such as the year of a break or a table,
must be a constant of both models, and both are read on either side of it.
"""

import hashlib
import json
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Integrated, Law, Point, Stationary
from zakai.laws.paths import Continuous
from zakai.model.angles import Angular
from zakai.model.cache import cached, compiled
from zakai.model.float32 import as_typed
from zakai.model.frozen import Frozen
from zakai.model.model import Model
from zakai.model.rounding import lost_numbers
from zakai.model.system import System
from zakai.model.terms import Values, compact

PROBES = 96

_WEIGHTS = np.linspace(1, 2, PROBES)

PINNED = 1e-2
"""A constant is pinned down if the sums at the probes change by this part of its own relative change."""

COMMON = 0.0, 1.0, np.finfo(float).max
"""The summaries of constants that JAX and zakai add freely. The last is that of infinity."""

PLACES = 64
"""The most constants near which a model is read."""


def identity(model: Model) -> dict[str, Any]:
    system, layout = model.system, model.layout
    tables = [system.document.get(section, {}) for section in ("definitions", "states", "observations")]
    text = "".join(json.dumps(tables, sort_keys=True).split())
    probes, equations = _probes(model), _equations(system, tuple(sorted(model.values)))
    values = np.asarray(_values(system, model.values, *probes))
    constants = {_summary(constant): constant for constant in equations.constants()}
    own = {size: constant for size, constant in constants.items() if size not in COMMON and not system.document}
    loose = _loose(model, own, probes, values) if own else []
    places = sorted((size for size in own if own[size].size == 1), key=lambda size: (size not in loose, -size))[:PLACES]
    return {
        "names": [list(system.states), list(system.columns), list(system.inputs)],
        "data": [layout.series, layout.unit, None if layout.start is None else str(layout.start)],
        "formulas": hashlib.sha256(text.encode()).hexdigest() if system.document else None,
        "parameters": {name: float(value) for name, value in model.values.items()},
        "ranges": np.array(system.limits(model.values), float),
        "values": values,
        "jax": jax.__version__,
        "float32": bool(lost_numbers(system)),  # what was computed in it differs with the machine and with JAX
        "constants": np.array(list(constants)),
        "loose": np.array(loose),
        "places": np.array(places),
        "near": np.array([_values(system, model.values, *_near(probes, place)) for place in places]),
    }


def difference(saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    """How the first of two identities differs from the second, if it does."""
    if saved["names"] != own["names"]:
        return "another model, with other states, columns or inputs"
    # The first states have no constants, and their models did not read a float32 as typed.
    early = "constants" not in saved
    parameters = {
        name: float(as_typed(value)) if early and value != own["parameters"].get(name) else value
        for name, value in saved["parameters"].items()
    }
    if parameters.keys() == own["parameters"].keys():
        for name, value in parameters.items():
            if value != own["parameters"][name]:
                return f"other parameters: {name} was {value!r}, and is {own['parameters'][name]!r}"
    if saved["data"] != own["data"]:
        return "another model, whose [data] has another series, unit or start"
    if saved["formulas"] and own["formulas"]:
        alike = saved["formulas"] == own["formulas"]
    else:
        first, second = (np.append(each["ranges"], each["values"]) for each in (saved, own))
        rounded = early or saved["float32"] or own["float32"]
        alike = _close(first, second, rounded) and (early or _same_constants(saved, own, rounded))
    return None if alike and parameters == own["parameters"] else "another model, with other equations"


def _close(first: np.ndarray, second: np.ndarray, rounded: bool) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-6 if rounded else 1e-8, atol=0)


def _same_constants(first: dict[str, Any], second: dict[str, Any], rounded: bool) -> bool:
    def lacks(one: dict[str, Any], other: dict[str, Any]) -> bool:
        return not np.isclose(other["loose"][:, None], one["constants"], 1e-6 if rounded else 1e-13, 0).any(1).all()

    # Another JAX may add a constant to its own functions or drop one, so then only an exchange counts.
    differ = (any if first["jax"] == second["jax"] else all)([lacks(first, second), lacks(second, first)])
    shared = np.argwhere(first["places"][:, None] == second["places"])
    return not differ and all(_close(first["near"][i], second["near"][j], rounded) for i, j in shared)


def _summary(constant: np.ndarray) -> float:
    """The size of a number, whose sign depends on how it is written, or a weighted sum that knows an array's order."""
    entries = np.nan_to_num(np.real(constant) + np.imag(constant) * 0.618).astype(float).ravel()
    if len(np.unique(entries)) == 1:
        return float(abs(entries[0]))
    k = np.arange(len(entries))
    weights = 1 + (7919 * k + 104_729 * k * k) % 1_000_003 / 1e6
    return float(weights @ (np.arcsinh(abs(entries)) * (2 + np.sign(entries))))


def _loose(
    model: Model, constants: dict[float, np.ndarray], probes: list[np.ndarray], values: np.ndarray
) -> list[float]:
    """The summaries of the constants that the probes do not pin down."""
    zeros = {size: np.zeros(constant.shape) for size, constant in constants.items() if constant.dtype == float}
    try:
        slopes = jax.device_get(_slopes(model.system, model.values, zeros, values, *probes))
    except (ValueError, TypeError, NotImplementedError):  # a callback or a while loop has no gradient
        slopes = {}
    return [size for size in constants if not np.all(abs(slopes.get(size, 0.0)) > PINNED)]


def _near(probes: list[np.ndarray], place: float) -> list[np.ndarray]:
    """With half of their entries at the place, or just to one side of it, or at its negative."""
    moved = []
    for i, probe in enumerate(probes):
        k, j = np.indices((PROBES, probe[0].size))
        draw = (7919 * (k + 3) * (j + 5 * i + 7) + 104_729 * k * k) % 1009
        there = place * np.array([1, 1 + 1e-7, 1 - 1e-7, 1.01, 0.99, -1, -1 - 1e-7])[draw % 7]
        moved.append(np.where(draw // 7 % 2, there, probe.reshape(k.shape)).reshape(probe.shape))
    return moved


def _probes(model: Model) -> list[np.ndarray]:
    """States, times, inputs and readings of many sizes, a third of them whole and two thirds positive."""
    system, (low, high, _) = model.system, model.system.limits(model.values)
    sizes = np.cumsum([system.dim, 1, len(system.inputs), max(len(system.columns), system.dim)])
    k, j = np.ogrid[:PROBES, : sizes[-1]]
    share = (7919 * (k + 3) * (j + 5) + 104_729 * k * k) % 1009 / 1009 + 1 / 2018
    points = np.where(k % 3 == 2, 2 * share - 1, share) * np.array([1, 1, 3, 10, 100, 2000])[k // 3 % 6]
    x, t, inputs, y = np.split(np.where(k % 3 == 1, np.round(points), points), sizes[:-1], 1)
    with np.errstate(invalid="ignore"):
        inside = np.where(
            np.isfinite(high - low),
            low + (high - low) * share[:, : system.dim],
            np.where(low > -np.inf, low + abs(x), high - abs(x)),
        )
    return [np.where((x < low) | (x > high), inside, x), t[:, 0], inputs, y]


@cached
def _equations(system: System, parameters: tuple[str, ...]) -> Frozen:
    """All of them as one function. Which readings are angles follows from the rest, and is left out."""
    readings = [law.law if isinstance(law, Angular) else law for _, law in system.observations]

    def equations(x: Array, t: Array, values: Values) -> tuple[Any, ...]:
        args = x, t, values
        laws = [*system.prior(*args), *(system.next(*args) if system.next else ()), *(law(*args) for law in readings)]
        after = system.after_row(*args) if system.after_row else x
        return system.drift(*args), compact(system.diffusion)(*args), after, laws

    return Frozen(equations, system.dim, (*parameters, *system.inputs))


def _terms(equations: Frozen, system: System, params: Values, x: Array, t: Array, inputs: Array, y: Array) -> Array:
    """What each equation gives at a probe, as a positive term, in which no rounding can be magnified."""
    drift, root, after, laws = equations(x, t, system.values(params, inputs))
    noise = [root**2] * 2 if root.ndim == 1 else [(root**2).sum(1), root @ root.sum(0)]
    found = jnp.concatenate([drift, *noise, after, *(_read(law, y) for law in laws)])
    found = jnp.where(jnp.isfinite(found), found, 0)
    return jnp.arcsinh(abs(found)) * (2 + jnp.sign(found))


@compiled(static_argnums=0)
def _values(system: System, params: Values, *probes: Array) -> Array:
    """For each equation, the weighted sum of its terms."""
    equations = _equations(system, tuple(params))
    return _WEIGHTS @ lax.map(lambda probe: _terms(equations, system, params, *probe), probes)


@compiled(static_argnums=0)
def _slopes(system: System, params: Values, zeros: dict[float, Array], values: Array, *probes: Array) -> Any:
    """Of the logs of `_values`, summed, in the log of each constant. Probes where it is undefined are left out."""

    def total(changes: dict[float, Array], probe: tuple[Array, ...]) -> Array:
        def changed(constant: np.ndarray) -> Any:
            change = changes.get(_summary(constant))
            if change is None or constant.dtype != float or change.shape != constant.shape:
                return constant
            return constant + change * abs(constant).max(where=np.isfinite(constant), initial=0)

        terms = _terms(_equations(system, tuple(params)).changing(changed), system, params, *probe)
        return (terms / jnp.where(values > 0, values, np.inf)).sum()

    slopes = lax.map(partial(jax.grad(total), zeros), probes)
    return jax.tree.map(lambda a: jnp.tensordot(_WEIGHTS, jnp.where(jnp.isfinite(a), a, 0), 1), slopes)


def _read(law: Law, y: Array) -> Array:
    if isinstance(law, Stationary):
        return jnp.ones(1)
    if isinstance(law, Point):
        return jnp.ravel(law.value)
    kind = jnp.full(1, isinstance(law, Continuous) + isinstance(law, Integrated) * 1.0)
    law = law.over(1.0) if isinstance(law, Continuous) else law
    return jnp.concatenate([kind, jnp.ravel(law.log_likelihood(y[: law.size])), *map(jnp.ravel, law.support)])
