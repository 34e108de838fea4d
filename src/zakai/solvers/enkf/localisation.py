"""Which states and observations each observation may move, for an ensemble too small to estimate distant covariances.

An observation sits at the state on which its law depends most, as the derivatives of the traced model show. Its effect
falls with distance by Gaspari and Cohn's (1999) fifth-order taper.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from zakai.core.problem import Problem
from zakai.errors import InputError
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.trees import Numbers
from zakai.solvers.enkf.analysis import Localisation
from zakai.solvers.enkf.observations import Family, blended, blended_columns

MOST_PAIRS = 2**25
"""Of an observation and a line that it moves, for the sake of memory."""

Neighbours = Callable[[np.ndarray], Iterator[tuple[np.ndarray, np.ndarray]]]
"""For each of some states, those within the radius and their distances."""

Probes = tuple[Numbers, Numbers, Numbers]
"""A few states, times and inputs, along the first axis of each."""


class Geometry(NamedTuple):
    """How far apart the states are, as the user gave it. By default they lie in order on a line or a ring."""

    coordinates: ArrayLike | None  # (states,) or (states, axes)
    periods: ArrayLike | None  # of those axes
    distance: Callable[[int, np.ndarray], ArrayLike] | None  # from one state to each of some others, by their indices


class Coupling(NamedTuple):
    reach: int  # how far apart in index two states may be if one moves the other
    ring: bool  # the last state is beside the first


def coupling(problem: Problem) -> Coupling:
    """From the derivatives of a few states' dynamics."""
    dim = problem.fk.dim
    sampled = np.linspace(0, dim - 1, 8).astype(int)
    slopes = np.asarray(_dynamics(problem.fk, _probes(problem), sampled))
    apart = abs(np.arange(dim) - sampled[:, None])[slopes > 0]
    return Coupling(int(np.minimum(apart, dim - apart).max(initial=0)), bool((2 * apart > dim).any()))


def localise(geometry: Geometry, problem: Problem, families: tuple[Family, ...], radius: float) -> Localisation:
    """For the observations in the order of their families. Raises `InputError` if one has no one place."""
    fk = problem.fk
    neighbours = _neighbours(geometry, problem, radius)
    columns = [name for family in families for name in family.columns(fk)]
    widths = [family.width for family in families for _ in family.columns(fk)]
    sites, *ends = _sites(problem, families)
    # The state at which each line of the augmented ensemble sits, and so the lines at each state.
    homes = np.append(np.arange(fk.dim), np.repeat(sites, widths))
    by_home = np.argsort(homes, kind="stable")
    held = np.bincount(homes)
    starts = np.cumsum(held) - held

    found, most = [], 0
    for j, (states, distances) in enumerate(neighbours(sites)):
        if any(end[j] != sites[j] and end[j] not in states for end in ends):
            raise InputError(
                f"The column {columns[j]!r} does not read one neighbourhood of radius {radius:g}, so it cannot be "
                "localised. Give a larger localisation, or inf for none."
            )
        each = held[states]
        lines = by_home[np.repeat(starts[states] - np.cumsum(each) + each, each) + np.arange(each.sum())]
        found.append((lines, np.repeat(distances, each)))
        most = max(most, len(lines))
        if most * len(sites) > MOST_PAIRS:
            raise InputError(f"localisation is {radius:g}, which joins too many pairs of states. Give a smaller one.")

    all_lines = np.full((len(sites), most), len(homes), np.int32)
    all_distances = np.full((len(sites), most), radius)
    for j, (lines, distances) in enumerate(found):
        all_lines[j, : len(lines)] = lines
        all_distances[j, : len(lines)] = distances
    return Localisation(all_lines, taper(all_distances / radius))


def taper(fraction: np.ndarray) -> np.ndarray:
    """From 1 at no distance, through 5/24 at half the radius, to 0 at the radius."""
    z = 2 * np.minimum(fraction, 1)
    inner = 1 + z**2 * (-5 / 3 + z * (5 / 8 + z * (1 / 2 - z / 4)))
    return np.where(z <= 1, inner, (2 - z) ** 4 * (z**2 + 2 * z - 0.5) / (12 * np.maximum(z, 1)))


def _neighbours(geometry: Geometry, problem: Problem, radius: float) -> Neighbours:
    dim = problem.fk.dim

    def by_function(
        distance: Callable[[int, np.ndarray], ArrayLike], sites: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for site in sites:
            far = np.asarray(distance(site, np.arange(dim)), float)
            if far.shape != (dim,) or not (far >= 0).all() or far[site]:
                raise InputError("distance(i, j) must give a number, 0 or more, for each index in j, and 0 at i.")
            yield np.flatnonzero(far < radius), far[far < radius]

    if geometry.distance is not None:
        return partial(by_function, geometry.distance)
    if geometry.coordinates is None:
        places = np.arange(dim, dtype=float)[:, None]
        periods = np.array([dim if coupling(problem).ring else np.inf])
    else:
        places, periods = _coordinates(geometry.coordinates, geometry.periods, dim)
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


def _coordinates(given: ArrayLike, periods: ArrayLike | None, dim: int) -> tuple[np.ndarray, np.ndarray]:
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


def _probes(problem: Problem) -> Probes:
    """At which no derivative is likely to vanish by chance."""
    rows, space = problem.table.rows, problem.fk.space
    index = np.linspace(0, len(rows.t) - 1, 3).astype(int)
    x = np.random.default_rng(0).uniform(0.5, 1.5, (3, problem.fk.dim)) * np.array([[1], [-0.3], [100]])
    return np.clip(x, space.low, space.high), rows.t[index], rows.inputs[index]


def _sites(problem: Problem, families: tuple[Family, ...]) -> np.ndarray:
    """(3, observations): the state in the middle of those that each depends on, the first of them and the last."""
    probes = _probes(problem)
    sites = np.tile(np.asarray(_single(problem.fk, families, probes)), (3, 1))
    wide = np.flatnonzero(sites[0] < 0)
    if wide.size:
        sites[:, wide] = np.asarray(_spans(problem.fk, families, probes, wide)).T
    return sites


def _slopes(f: Callable[[Array, Array, Array], Array], probes: Probes, component: Array) -> Array:
    """How much one component of f(x, t, inputs) depends on each state."""
    found = abs(jax.vmap(jax.grad(lambda *args: f(*args)[component]))(*probes))
    found = jnp.where(found < jnp.inf, found, 0)
    return (found / jnp.maximum(found.max(1, keepdims=True), 1e-300)).sum(0)


@compiled()
def _dynamics(fk: FeynmanKac, probes: Probes, states: Array) -> Array:
    """How much the motion of each of these states depends on every state."""

    def motion(x: Array, t: Array, inputs: Array) -> Array:
        transition = fk.transition(Steps.at(t, inputs))
        return jnp.concatenate(list(map(blended, transition.laws(x)))) if fk.discrete_time else transition.b(x, t)

    return lax.map(partial(_slopes, motion, probes), states)


@compiled(static_argnums=1)
def _single(fk: FeynmanKac, families: tuple[Family, ...], probes: Probes) -> Array:
    """The state that each observation depends on, or -1 unless there is just one: from three derivatives for all."""
    index = jnp.arange(fk.dim, dtype=float)

    def at(x: Array, t: Array, inputs: Array) -> Array:
        _, slope = jax.linearize(lambda x: blended_columns(fk, families, x, t, inputs), x)
        # The slope along the indices names the state, and that along an irregular mark confirms it.
        one, place, mark = jax.vmap(slope)(jnp.stack([1 + 0 * index, index, jnp.sin(index**2)]))
        site = jnp.round(place / one)
        return jnp.where(abs(mark / one - jnp.sin(site**2)) < 1e-9, site, -1).astype(int)

    sites = jax.vmap(at)(*probes)
    return jnp.where((sites == sites[0]).all(0), sites[0], -1)


@compiled(static_argnums=1)
def _spans(fk: FeynmanKac, families: tuple[Family, ...], probes: Probes, observations: Array) -> Array:
    """`_sites`, transposed, for these observations: from a gradient for each."""
    index = jnp.arange(fk.dim)

    def span(observation: Array) -> Array:
        slopes = _slopes(partial(blended_columns, fk, families), probes, observation)
        felt = slopes >= 0.01 * slopes.max()
        strong = slopes >= 0.5 * slopes.max()
        middle = (index * strong).sum() / strong.sum()
        site = jnp.where(strong, abs(index - middle), jnp.inf).argmin()
        return jnp.stack([site, felt.argmax(), fk.dim - 1 - felt[::-1].argmax()])

    return lax.map(span, observations)
