"""Refuse a model that needs digits which float32 has taken from its constants."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import ModelError
from zakai.laws import Custom, Law, Point, Stationary
from zakai.laws.paths import Continuous
from zakai.model.cache import cached, compiled
from zakai.model.equations import each_frozen
from zakai.model.frozen import Frozen
from zakai.model.model import Model
from zakai.model.system import System
from zakai.model.table import Table
from zakai.model.terms import Values, compact

HARMLESS = 1e-5
"""A shift of a law, in units of its own spread."""

SAMPLED = 64
"""Rows."""


def require_precise(model: Model, table: Table) -> None:
    """The lost digits must not move the prior, a step or a reading's law, from the prior's centre."""
    if not (lost := lost_numbers(model.system)) or not len(table):
        return
    rows, index = table.rows, np.linspace(0, len(table) - 1, SAMPLED).astype(int)
    shift = float(_shift(model.system, model.values, rows.t[index], rows.dt[index], rows.inputs[index]))
    if shift > HARMLESS:
        raise ModelError(
            f"{model.source}: it uses numbers such as {max(lost, key=abs):.9g} that were rounded to float32, as JAX's "
            f"arrays are by default. The digits that were lost could move a law by {shift:.1g} of its spread. Make "
            "them with np.array, or as Python's floats."
        )


@cached
def lost_numbers(system: System) -> list[float]:
    """Some of the constants whose later digits may have been lost to float32."""
    found: list[float] = []

    def note(frozen: Frozen) -> Frozen:
        found.extend(frozen.lost)
        return frozen

    each_frozen(system, note)
    return found


@compiled(static_argnums=0)
def _shift(system: System, params: Values, *rows: Array) -> Array:
    nudged = each_frozen(system, Frozen.nudged)

    def at(t: Array, gap: Array, inputs: Array) -> Array:
        values = system.values(params, inputs)
        centre, width = _bumps(system.prior(jnp.zeros(system.dim), t, values))
        args = centre, t, values
        noise = compact(system.diffusion)(*args).reshape(system.dim, -1)
        step = jnp.sqrt((noise**2).sum(1) * gap)
        shifts = [abs(nudged.drift(*args) - system.drift(*args)) * gap / jnp.where(step > 0, step, width)]
        if system.after_row and nudged.after_row:
            shifts.append(abs(nudged.after_row(*args) - system.after_row(*args)) / jnp.maximum(step, width))
        for law, other in zip(_laws(system, *args), _laws(nudged, *args), strict=True):
            shifts.append(_apart(law, other, jnp.where(step > 0, step, np.inf).min()))
        return jnp.concatenate(shifts)

    found = jax.vmap(at)(*rows)
    return jnp.where(jnp.isfinite(found), found, 0).max()


def _laws(system: System, *args: Any) -> list[Law]:
    laws = [*system.prior(*args), *(system.next(*args) if system.next else ())]
    laws += [law(*args) for _, law in system.observations]
    return [law.over(1.0) if isinstance(law, Continuous) else law for law in laws if not isinstance(law, Stationary)]


def _bumps(laws: tuple[Law, ...]) -> tuple[Array, Array]:
    """A centre and a width for each state."""
    marks = [(0.0, 1.0) if isinstance(law, Stationary) else law.landmarks() for law in laws]
    each = [[jnp.resize(mark, (law.size,)) for mark in pair] for law, pair in zip(laws, marks, strict=True)]
    centre, width = map(jnp.concatenate, zip(*each, strict=True))
    return centre, width


def _apart(law: Law, other: Law, step: Array) -> Array:
    """How far two laws differ, in units of their spread or, for a known value, of the least noise in a `step`."""
    if isinstance(law, Point) and isinstance(other, Point):
        return jnp.ravel(abs(other.value - law.value) / step)
    centre, width = law.landmarks()
    if not isinstance(law, Custom):
        return abs(other.landmarks()[0] - centre) / width
    y = jnp.resize(centre + width, law.shape)
    y = y.round() if law.discrete else y
    return jnp.ravel(abs(other.logpdf(y) - law.logpdf(y)) / jnp.maximum(abs(law.logpdf(y)), 1) ** 0.5)
