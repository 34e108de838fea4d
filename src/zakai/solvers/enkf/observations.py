"""A row's columns as independent observations, each of which sees the state through a few numbers: its law's arguments.

The update regresses the states on those numbers. A positive argument is taken in logs and a probability in log odds,
unless it is already affine in the state, so `Poisson(exp(x))` and `Normal(0, exp(x / 2))` are linear regressions on x.
"""

from functools import partial, reduce
from operator import or_
from typing import NamedTuple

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
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.jaxprs import AFFINE, CONSTANT, degrees
from zakai.numerics.trees import Numbers, PyTree

_LINKS = {POSITIVE: "log", NONNEGATIVE: "log", PROBABILITY: "odds"}


class Family(NamedTuple):
    """Observations whose laws have one form, and so share their compiled code."""

    tree: PyTree  # the structure of such a law
    links: tuple[str | None, ...]  # for each argument, how it is regressed on, or None if it is free of the state
    observations: tuple[int, ...] = ()  # indices into `FeynmanKac.observation_laws`

    @property
    def gaussian(self) -> bool:
        """Whether the law is normal, with an sd that is free of the state."""
        return self.tree == jax.tree.structure(Normal(0, 1)) and self.links == ("plain", None)

    @property
    def width(self) -> int:
        """How many arguments are regressed on."""
        return sum(link is not None for link in self.links)

    def columns(self, fk: FeynmanKac) -> list[str]:
        """The names of its columns, in order."""
        groups = fk.column_groups
        return [name for index in self.observations for name in groups[index]]

    def law(self, fixed: list[Array], linked: Array) -> Law:
        """Of one observation, from its arguments as `Observations` holds them."""
        given, varying = iter(fixed), iter(linked)
        arguments = [_unlink(link, next(varying)) if link else next(given) for link in self.links]
        return jax.tree.unflatten(self.tree, arguments)


class Observations(NamedTuple):
    """All the columns of one family."""

    y: Array  # (columns,)
    linked: Array  # (width, members, columns) the arguments that depend on the state, through their links
    fixed: list[Array]  # the other arguments, each (columns,)
    offset: Array  # to add to the log-likelihood: NaN if a member's law is undefined


def families_of(fk: FeynmanKac) -> tuple[Family, ...]:
    """The model's observations, grouped by the form of their law. Raises `ModelError` if one has no such form."""

    def laws(x: Array, t: Array, params: Values, inputs: Array) -> list[Law]:
        return fk.with_params(params).observation_laws(Steps.at(t, inputs), x)

    found = unwrapped(degrees(laws, np.zeros(fk.dim), np.zeros(()), fk.params, np.zeros(len(fk.inputs))))
    groups: dict[Family, list[int]] = {}
    for index, law in enumerate(found):
        if holds(law, Custom) or (holds(law, Elliptical) and not isinstance(law, Elliptical)):
            raise ModelError(
                f"The ensemble Kalman filter regresses on the arguments of a named law, which it cannot do for the "
                f"column {fk.column_groups[index][0]!r}. Use method particle."
            )
        groups.setdefault(_family(law), []).append(index)
    return tuple(family._replace(observations=tuple(indices)) for family, indices in groups.items())


def evaluate(fk: FeynmanKac, family: Family, step: Steps, X: Array) -> Observations:
    """The family's cells of this row, and their laws' arguments at the members X (members, states)."""
    ends = np.cumsum([0, *map(len, fk.column_groups)])
    parts, offset = [], jnp.zeros(())
    for index in family.observations:
        cells = step.y[ends[index] : ends[index + 1]]
        law = jax.vmap(partial(fk.observation_law, index, step))(X)
        law = jax.tree.map(partial(_on_one_turn, cells), law, is_leaf=is_wrapped)
        if isinstance(law, Elliptical):
            law, cells, log_volume = _whitened(law, cells)
            offset += log_volume
        arguments = [jnp.broadcast_to(a.reshape(len(X), -1), (len(X), len(cells))) for a in jax.tree.leaves(law)]
        parts.append([cells, *arguments])
    y, *arguments = (jnp.concatenate(each, -1) for each in zip(*parts, strict=True))

    # Where nothing is observed the law may be anything, and is replaced before it can spoil a gradient.
    missing = jnp.isnan(y)
    arguments = [jnp.where(missing, 0.5, a if link else a[0]) for link, a in zip(family.links, arguments, strict=True)]
    if not family.gaussian:
        faults = [fault.found for fault in jax.tree.unflatten(family.tree, arguments).faults()]
        offset += jnp.where((reduce(or_, faults) & ~missing).any(), jnp.nan, 0)
    linked = jnp.stack([_link(link, a) for link, a in zip(family.links, arguments, strict=True) if link])
    fixed = [a for link, a in zip(family.links, arguments, strict=True) if not link]
    return Observations(y, linked, fixed, offset)


def blended_columns(fk: FeynmanKac, families: tuple[Family, ...], x: Array, t: Array, inputs: Array) -> Array:
    """`blended` for every column's law at x, in the order of the families."""
    step = Steps.at(t, inputs)
    laws = [fk.observation_law(index, step, x) for family in families for index in family.observations]
    return jnp.concatenate([jnp.zeros(0), *map(blended, laws)])


def blended(law: Law) -> Array:
    """For each of the law's components, a sum of its arguments, which depends on every state that the law does."""
    law = unwrapped(law)
    leaves = [law.loc] if isinstance(law, Elliptical) else jax.tree.leaves(law)
    return sum((a * 0.618**k for k, a in enumerate(leaves)), jnp.zeros(law.size))


def _family(law: Law) -> Family:
    """From a law whose arguments hold their degrees in the state."""
    if isinstance(law, Elliptical):
        law = StudentT(0, AFFINE, 0) if isinstance(law, MultiStudentT) else Normal(AFFINE, 0)
    links: list[str | None] = []
    for part in jax.tree.leaves(law, lambda part: isinstance(part, Scalar)):
        domains: PyTree = part.domains if isinstance(part, Scalar) else (None,)
        for index, (domain, leaf) in enumerate(zip(domains, jax.tree.leaves(part), strict=True)):
            if np.max(leaf) <= CONSTANT:
                links.append(None)
            elif isinstance(part, VonMises) and index == 0:
                links.append("angle")
            else:
                links.append("plain" if np.max(leaf) <= AFFINE else _LINKS.get(domain, "plain"))
    # The update needs one argument to regress on, even if it is constant.
    return Family(jax.tree.structure(law), tuple(links) if any(links) else ("plain", *links[1:]))


def _on_one_turn(y: Array, part: PyTree) -> PyTree:
    """The members' wrapped laws as laws on the line, about their mean on the turn nearest to the observation."""
    if not is_wrapped(part):
        return part
    law = part.law
    count = len(part.period)
    places = {name: getattr(law, name).reshape(count, -1) for name in ("loc", "low", "high") if hasattr(law, name)}
    centre = reduce(jnp.add, places.values()) / len(places)
    period = part.period.reshape(count, -1)
    mean = jnp.nan_to_num(y) + shortest(_mean_angle(centre, period) - jnp.nan_to_num(y), period)
    shift = period * jnp.round((mean - centre) / jnp.where(period > 0, period, 1))
    return law.replaced(**{name: place + shift for name, place in places.items()})


def _mean_angle(a: Array, period: Numbers) -> Array:
    """Over the members."""
    radius = jnp.where(period > 0, period, 1) / (2 * np.pi)
    return radius * jnp.arctan2(jnp.sin(a / radius).sum(0), jnp.cos(a / radius).sum(0))


def _whitened(law: Elliptical, y: Array) -> tuple[Law, Array, Array]:
    """Uncorrelated observations that say the same, by the members' mean matrix, and the log of the change in volume."""
    seen = ~jnp.isnan(y)
    root = jnp.linalg.cholesky(jnp.where(seen[:, None] & seen, law.cov.mean(0), jnp.eye(len(y))))
    loc = solve_triangular(root, jnp.where(seen, law.loc - y, 0).T, lower=True).T
    ones = jnp.ones(len(law.loc))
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
    """A member at zero, as on a boundary, counts as the least of the others."""
    inside = a > 1e-50 * a.max(0)
    return jnp.log(jnp.maximum(jnp.where(inside, a, jnp.where(inside, a, a.max(0)).min(0)), 1e-300))


def _unlink(link: str, u: Array) -> Array:
    return jnp.exp(u) if link == "log" else jax.nn.sigmoid(u) if link == "odds" else u
