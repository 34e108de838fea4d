"""A row's columns as independent readings, each of which sees the state through a few numbers: its law's arguments.

The update regresses the states on those numbers. A positive argument is taken in logs and a probability in log odds,
unless it is already affine in the state, so `Poisson(exp(x))` and `Normal(0, exp(x / 2))` are linear regressions on x.
"""

from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from zakai.errors import ModelError
from zakai.laws import Custom, Law, MultiStudentT, Normal, StudentT, VonMises
from zakai.laws.multivariate import Elliptical
from zakai.laws.named import NONNEGATIVE, POSITIVE, PROBABILITY, Scalar, holds
from zakai.laws.wrapped import is_wrapped, shortest, unwrapped
from zakai.model.system import System
from zakai.model.terms import Values
from zakai.numerics.jaxprs import AFFINE, CONSTANT, degrees

_LINKS = {POSITIVE: "log", NONNEGATIVE: "log", PROBABILITY: "odds"}


class Kind(NamedTuple):
    """Observations whose laws have one form."""

    tree: Any
    links: tuple[str | None, ...]  # for each argument, how it is regressed on, or None if it is free of the state
    observations: tuple[int, ...] = ()

    @property
    def gaussian(self) -> bool:
        return self[:2] == (jax.tree.structure(Normal(0, 1)), ("plain", None))

    @property
    def width(self) -> int:
        return sum(link is not None for link in self.links)

    def law(self, fixed: list[Array], linked: Array) -> Law:
        """Of one reading, from its arguments."""
        given, varying = iter(fixed), iter(linked)
        return jax.tree.unflatten(self.tree, [_unlink(k, next(varying)) if k else next(given) for k in self.links])


class Readings(NamedTuple):
    """All the columns of one kind."""

    y: Array  # (columns,)
    linked: Array  # (width, members, columns)
    fixed: list[Array]  # each (columns,)
    offset: Array  # to add to the log-likelihood: NaN if a member's law is undefined


def kinds_of(system: System, params: Values) -> tuple[Kind, ...]:
    """The model's observations, grouped so that each form of law is compiled once."""

    def laws(x: Array, t: Array, params: Values, inputs: Array) -> list[Law]:
        return [law(x, t, system.values(params, inputs)) for _, law in system.observations]

    found = unwrapped(degrees(laws, np.zeros(system.dim), np.zeros(()), params, np.zeros(len(system.inputs))))
    groups: dict[Kind, list[int]] = {}
    for index, law in enumerate(found):
        if holds(law, Custom) or (holds(law, Elliptical) and not isinstance(law, Elliptical)):
            raise ModelError(
                f"The ensemble Kalman filter regresses on the arguments of a named law, which it cannot do for the "
                f"column {system.observations[index].columns[0]!r}. Use method particle."
            )
        groups.setdefault(_kind(law), []).append(index)
    return tuple(kind._replace(observations=tuple(members)) for kind, members in groups.items())


def read(system: System, kind: Kind, X: Array, t: Array, values: Values, y: Array) -> Readings:
    """At members X (members, states), from the whole row y."""
    ends = np.cumsum([0, *(len(columns) for columns, _ in system.observations)])
    parts, offset = [], jnp.zeros(())
    for index in kind.observations:
        law = jax.vmap(system.observations[index].law, (0, None, None))(X, t, values)
        cells = y[ends[index] : ends[index + 1]]
        law = jax.tree.map(partial(_on_one_turn, cells), law, is_leaf=is_wrapped)
        if isinstance(law, Elliptical):
            law, cells, volume = _whitened(law, cells)
            offset += volume
        leaves = [jnp.broadcast_to(a.reshape(len(X), -1), (len(X), len(cells))) for a in jax.tree.leaves(law)]
        parts.append([cells, *leaves])
    y, *leaves = (jnp.concatenate(each, -1) for each in zip(*parts, strict=True))
    # Where nothing is read the law may be anything, and is replaced before it can spoil a gradient.
    leaves = [jnp.where(jnp.isnan(y), 0.5, a if link else a[0]) for link, a in zip(kind.links, leaves, strict=True)]
    if not kind.gaussian:
        faults = [fault.found for fault in jax.tree.unflatten(kind.tree, leaves).faults()]
        offset += jnp.where((reduce(or_, faults) & ~jnp.isnan(y)).any(), jnp.nan, 0)
    linked = jnp.stack([_link(link, a) for link, a in zip(kind.links, leaves, strict=True) if link])
    return Readings(y, linked, [a for link, a in zip(kind.links, leaves, strict=True) if not link], offset)


def leading(system: System, kinds: tuple[Kind, ...], x: Array, t: Array, values: Values) -> Array:
    """For each column, in the order of the kinds, a number that depends on the states that its law depends on."""
    laws = [system.observations[index].law(x, t, values) for kind in kinds for index in kind.observations]
    return jnp.concatenate([jnp.zeros(0), *map(blended, laws)])


def blended(law: Law) -> Array:
    """A sum of the law's arguments, for each of its components."""
    law = unwrapped(law)
    leaves = [law.loc] if isinstance(law, Elliptical) else jax.tree.leaves(law)
    return sum((a * 0.618**k for k, a in enumerate(leaves)), jnp.zeros(law.size))


def _kind(law: Law) -> Kind:
    """From a law whose arguments hold their degrees in the state."""
    if isinstance(law, Elliptical):
        law = StudentT(0, AFFINE, 0) if isinstance(law, MultiStudentT) else Normal(AFFINE, 0)
    links: list[str | None] = []
    for part in jax.tree.leaves(law, lambda part: isinstance(part, Scalar)):
        domains: Any = part.domains if isinstance(part, Scalar) else (None,)
        for index, (domain, leaf) in enumerate(zip(domains, jax.tree.leaves(part), strict=True)):
            link = "plain" if np.max(leaf) <= AFFINE else _LINKS.get(domain, "plain")
            angle = isinstance(part, VonMises) and index == 0
            links.append(None if np.max(leaf) <= CONSTANT else "angle" if angle else link)
    return Kind(jax.tree.structure(law), tuple(links) if any(links) else ("plain", *links[1:]))


def _on_one_turn(y: Array, part: Any) -> Any:
    """The members' wrapped laws as laws on the line, gathered about their mean on the turn nearest to the reading."""
    if not is_wrapped(part):
        return part
    law, count = part.law, len(part.period)
    places = {name: getattr(law, name).reshape(count, -1) for name in ("loc", "low", "high") if hasattr(law, name)}
    centre, period = sum(places.values()) / len(places), part.period.reshape(count, -1)
    mean = jnp.nan_to_num(y) + shortest(_mean_angle(centre, period) - jnp.nan_to_num(y), period)
    shift = period * jnp.round((mean - centre) / jnp.where(period > 0, period, 1))
    return law.replaced(**{name: place + shift for name, place in places.items()})


def _mean_angle(a: Any, period: Any) -> Array:
    """Over the members."""
    radius = jnp.where(period > 0, period, 1) / (2 * np.pi)
    return radius * jnp.arctan2(jnp.sin(a / radius).sum(0), jnp.cos(a / radius).sum(0))


def _whitened(law: Elliptical, y: Array) -> tuple[Law, Array, Array]:
    """Uncorrelated readings that say the same, by the members' mean matrix, and the log of the change in volume."""
    seen = ~jnp.isnan(y)
    root = jnp.linalg.cholesky(jnp.where(seen[:, None] & seen, law.cov.mean(0), jnp.eye(len(y))))
    loc, ones = solve_triangular(root, jnp.where(seen, law.loc - y, 0).T, lower=True).T, jnp.ones(len(law.loc))
    apart = StudentT(law.df, loc, ones) if isinstance(law, MultiStudentT) else Normal(loc, ones)
    return apart, 0 * y, -jnp.log(jnp.diag(root)).sum()


def _link(link: str, a: Array) -> Array:
    """Of an argument (members, columns)."""
    if link == "plain":
        return a
    if link == "angle":
        return a - 2 * np.pi * jnp.round((a - _mean_angle(a, 2 * np.pi)) / (2 * np.pi))
    return _log(a) if link == "log" else _log(a) - _log(1 - a)


def _log(a: Array) -> Array:
    """A member at zero, as on a wall, counts as the least of the others."""
    inside = a > 1e-50 * a.max(0)
    return jnp.log(jnp.maximum(jnp.where(inside, a, jnp.where(inside, a, a.max(0)).min(0)), 1e-300))


def _unlink(link: str, u: Array) -> Array:
    return jnp.exp(u) if link == "log" else jax.nn.sigmoid(u) if link == "odds" else u
