"""What tells one model from another, in terms that no release of zakai or of JAX changes.

A file's formulas are compared as text. Python's functions have none, so every model is also read at fixed points.
"""

import hashlib
import json
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Integrated, Law, Point, Stationary
from zakai.laws.paths import Continuous
from zakai.model.cache import compiled
from zakai.model.equations import compact
from zakai.model.model import Model
from zakai.model.system import System, Values

PROBES = 96


def identity(model: Model) -> dict[str, Any]:
    system, layout = model.system, model.layout
    tables = [system.document.get(section, {}) for section in ("definitions", "states", "observations")]
    text = "".join(json.dumps(tables, sort_keys=True).split())
    return {
        "names": [list(system.states), list(system.columns), list(system.inputs)],
        "data": [layout.series, layout.unit, None if layout.start is None else str(layout.start)],
        "formulas": hashlib.sha256(text.encode()).hexdigest() if system.document else None,
        "parameters": {name: float(value) for name, value in model.values.items()},
        "ranges": np.array(system.limits(model.values), float),
        "values": np.asarray(_values(system, model.values, *_probes(model))),
    }


def difference(saved: dict[str, Any], own: dict[str, Any]) -> str | None:
    """How the first of two identities differs from the second, if it does."""
    if saved["names"] != own["names"]:
        return "another model, with other states, columns or inputs"
    if saved["parameters"].keys() == own["parameters"].keys():
        for name, value in saved["parameters"].items():
            if value != own["parameters"][name]:
                return f"other parameters: {name} was {value!r}, and is {own['parameters'][name]!r}"
    if saved["data"] != own["data"]:
        return "another model, whose [data] has another series, unit or start"
    if saved["formulas"] and own["formulas"]:
        alike = saved["formulas"] == own["formulas"]
    else:
        first, second = (np.append(each["ranges"], each["values"]) for each in (saved, own))
        alike = first.shape == second.shape and np.allclose(first, second, rtol=1e-8, atol=0)
    return None if alike and saved["parameters"] == own["parameters"] else "another model, with other equations"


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


@compiled(static_argnums=0)
def _values(system: System, params: Values, *probes: Array) -> Array:
    """For each equation, a sum over the probes of positive terms, in which no rounding can be magnified."""

    def at(x: Array, t: Array, inputs: Array, y: Array) -> Array:
        args = x, t, system.values(params, inputs)
        root = compact(system.diffusion)(*args)
        noise = [root**2] * 2 if root.ndim == 1 else [(root**2).sum(1), root @ root.sum(0)]
        fields = [system.drift(*args), *noise, system.after_row(*args) if system.after_row else x]
        laws = [*system.prior(*args), *(system.next(*args) if system.next else ())]
        laws += [law(*args) for _, law in system.observations]
        found = jnp.concatenate([*fields, *(_read(law, y) for law in laws)])
        return jnp.where(jnp.isfinite(found), found, 0)

    found = lax.map(lambda probe: at(*probe), probes)
    return (jnp.arcsinh(abs(found)) * (2 + jnp.sign(found)) * np.linspace(1, 2, PROBES)[:, None]).sum(0)


def _read(law: Law, y: Array) -> Array:
    if isinstance(law, Stationary):
        return jnp.ones(1)
    if isinstance(law, Point):
        return jnp.ravel(law.value)
    kind = jnp.full(1, isinstance(law, Continuous) + isinstance(law, Integrated) * 1.0)
    law = law.over(1.0) if isinstance(law, Continuous) else law
    return jnp.concatenate([kind, jnp.ravel(law.log_likelihood(y[: law.size])), *map(jnp.ravel, law.support)])
