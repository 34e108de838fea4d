"""Which states and readings each reading may move, for an ensemble too small to estimate distant covariances.

A reading sits at the state on which its law depends most, as the derivatives of the traced model show. Its effect
falls with distance by Gaspari and Cohn's (1999) fifth-order taper.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.problem import Problem
from zakai.errors import InputError
from zakai.model.cache import compiled
from zakai.model.system import System
from zakai.model.terms import Values
from zakai.solvers.enkf.analysis import Reach
from zakai.solvers.enkf.observations import Kind, blended, leading

MOST_PAIRS = 2**25

Neighbours = Callable[[np.ndarray], Iterator[tuple[np.ndarray, np.ndarray]]]
"""For each of some states, those within the radius and their distances."""


def coupling(problem: Problem) -> tuple[int, bool]:
    """How far apart in index two states may be if one moves the other, and whether the last is beside the first."""
    dim, rows = problem.fk.dim, np.linspace(0, problem.fk.dim - 1, 8).astype(int)
    slopes = np.asarray(_dynamics(problem.fk.system, problem.params, _probes(problem), rows))
    apart = abs(np.arange(dim) - rows[:, None])[slopes > 0]
    return int(np.minimum(apart, dim - apart).max(initial=0)), bool((2 * apart > dim).any())


def localise(options: Any, problem: Problem, kinds: tuple[Kind, ...], radius: float) -> Reach:
    """Raises `InputError` if a reading has no one place."""
    system, near = problem.fk.system, _neighbours(options, problem, radius)
    order = [system.observations[i].columns for kind in kinds for i in kind.observations]
    columns, (sites, *ends) = [name for names in order for name in names], _sites(problem, kinds)
    counts = [sum(len(system.observations[i].columns) for i in kind.observations) for kind in kinds]
    # The state at which each line of the update's table sits, and the lines at each state.
    homes = np.append(np.arange(system.dim), np.repeat(sites, np.repeat([kind.width for kind in kinds], counts)))
    by_home, held = np.argsort(homes, kind="stable"), np.bincount(homes)
    starts, found, most = np.cumsum(held) - held, [], 0
    for j, (states, distances) in enumerate(near(sites)):
        if any(end[j] != sites[j] and end[j] not in states for end in ends):
            raise InputError(
                f"The column {columns[j]!r} does not read one neighbourhood of radius {radius:g}, so it cannot be "
                "localised. Give a larger localisation, or inf for none."
            )
        each = held[states]
        lines = by_home[np.repeat(starts[states] - np.cumsum(each) + each, each) + np.arange(each.sum())]
        found.append((lines, np.repeat(distances, each)))
        if (most := max(most, len(lines))) * len(sites) > MOST_PAIRS:
            raise InputError(f"localisation is {radius:g}, which joins too many pairs of states. Give a smaller one.")
    lines, distances = np.full((len(sites), most), len(homes), np.int32), np.full((len(sites), most), radius)
    for j, (own, far) in enumerate(found):
        lines[j, : len(own)], distances[j, : len(own)] = own, far
    return Reach(lines, taper(distances / radius))


def taper(fraction: np.ndarray) -> np.ndarray:
    """From 1 at no distance, through 5/24 at half the radius, to 0 at the radius."""
    z = 2 * np.minimum(fraction, 1)
    inner = 1 + z**2 * (-5 / 3 + z * (5 / 8 + z * (1 / 2 - z / 4)))
    return np.where(z <= 1, inner, (2 - z) ** 4 * (z**2 + 2 * z - 0.5) / (12 * np.maximum(z, 1)))


def _neighbours(options: Any, problem: Problem, radius: float) -> Neighbours:
    dim = problem.fk.dim

    def by_function(sites: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for site in sites:
            far = np.asarray(options.distance(site, np.arange(dim)), float)
            if far.shape != (dim,) or not (far >= 0).all() or far[site]:
                raise InputError("distance(i, j) must give a number, 0 or more, for each index in j, and 0 at i.")
            yield np.flatnonzero(far < radius), far[far < radius]

    if options.distance is not None:
        return by_function
    if options.coordinates is None:
        places, periods = np.arange(dim, dtype=float)[:, None], np.array([dim if coupling(problem)[1] else np.inf])
    else:
        places, periods = _coordinates(options.coordinates, options.periods, dim)
    # An axis with no period gets one too long to matter.
    periods = np.where(np.isinf(periods), np.ptp(places, axis=0) + 2 * radius, periods)
    places = (places - places.min(0)) % periods

    def by_tree(sites: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        from scipy.spatial import KDTree

        tree = KDTree(places, boxsize=periods)
        for site in sites:
            states = np.array(tree.query_ball_point(places[site], radius * (1 - 1e-12)))
            apart = abs(places[states] - places[site])
            yield states, np.sqrt((np.minimum(apart, periods - apart) ** 2).sum(1))

    return by_tree


def _coordinates(given: Any, periods: Any, dim: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        places = np.asarray(given, float)
        places = places[:, None] if places.ndim == 1 else places
        periods = np.broadcast_to(np.asarray(np.inf if periods is None else periods, float), places.shape[1:])
        if places.ndim == 2 and len(places) == dim and np.isfinite(places).all() and (periods > 0).all():
            return places, periods
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"coordinates must be finite numbers of shape ({dim},) or ({dim}, axes), and periods a positive number or "
        "one for each axis."
    )


def _probes(problem: Problem) -> tuple[np.ndarray, ...]:
    """States, times and inputs at which no derivative is likely to vanish by chance."""
    rows, space = problem.table.rows, problem.fk.space
    index = np.linspace(0, len(rows.t) - 1, 3).astype(int)
    x = np.random.default_rng(0).uniform(0.5, 1.5, (3, problem.fk.dim)) * np.array([[1], [-0.3], [100]])
    return np.clip(x, space.low, space.high), rows.t[index], rows.inputs[index]


def _sites(problem: Problem, kinds: tuple[Kind, ...]) -> np.ndarray:
    """For each reading, the state in the middle of those that it reads, the first of them and the last."""
    args = problem.fk.system, kinds, problem.params, _probes(problem)
    found = np.tile(np.asarray(_single(*args)), (3, 1))
    if (wide := np.flatnonzero(found[0] < 0)).size:
        found[:, wide] = np.asarray(_spans(*args, wide)).T
    return found


def _slopes(f: Callable[..., Array], probes: tuple[Array, ...], row: Array) -> Array:
    """How much one component of f(x, t, inputs) depends on each state."""
    found = abs(jax.vmap(jax.grad(lambda *args: f(*args)[row]))(*probes))
    found = jnp.where(found < jnp.inf, found, 0)
    return (found / jnp.maximum(found.max(1, keepdims=True), 1e-300)).sum(0)


@compiled(static_argnums=0)
def _dynamics(system: System, params: Values, probes: tuple[Array, ...], rows: Array) -> Array:
    def onward(x: Array, t: Array, inputs: Array) -> Array:
        args = x, t, system.values(params, inputs)
        return system.drift(*args) if system.next is None else jnp.concatenate(list(map(blended, system.next(*args))))

    return lax.map(partial(_slopes, onward, probes), rows)


@compiled(static_argnums=(0, 1))
def _single(system: System, kinds: tuple[Kind, ...], params: Values, probes: tuple[Array, ...]) -> Array:
    """The state that each reading depends on, or -1 unless there is just one: from three derivatives for them all."""
    index = jnp.arange(system.dim, dtype=float)

    def at(x: Array, t: Array, inputs: Array) -> Array:
        slope = jax.linearize(lambda x: leading(system, kinds, x, t, system.values(params, inputs)), x)[1]
        one, place, mark = jax.vmap(slope)(jnp.stack([1 + 0 * index, index, jnp.sin(index**2)]))
        site = jnp.round(place / one)
        return jnp.where(abs(mark / one - jnp.sin(site**2)) < 1e-9, site, -1).astype(int)

    sites = jax.vmap(at)(*probes)
    return jnp.where((sites == sites[0]).all(0), sites[0], -1)


@compiled(static_argnums=(0, 1))
def _spans(system: System, kinds: tuple[Kind, ...], params: Values, probes: tuple[Array, ...], rows: Array) -> Array:
    index = jnp.arange(system.dim)

    def span(row: Array) -> Array:
        slopes = _slopes(lambda x, t, inputs: leading(system, kinds, x, t, system.values(params, inputs)), probes, row)
        read, most = slopes >= 0.01 * slopes.max(), slopes >= 0.5 * slopes.max()
        site = jnp.where(most, abs(index - (index * most).sum() / most.sum()), jnp.inf).argmin()
        return jnp.stack([site, read.argmax(), system.dim - 1 - read[::-1].argmax()])

    return lax.map(span, rows)
