"""Rules for expectations under the standard normal law: E f(z) ≈ Σ wᵢ f(zᵢ) (Särkkä, 2013, chapter 6).

Each `Rule` is symmetric, and its first node is the origin. Its degree is that of the polynomials it gets right.
"""

import math
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

NODES = {1: (11, 17, 33, 65, 129), 2: (7, 9, 13, 21, 33), 3: (3, 5, 7, 11, 15), 4: (3, 5, 7, 9), 5: (3, 5), 6: (3, 5)}
"""Gauss–Hermite nodes along each axis, from a rule that only checks to the finest."""

DIRECTIONS = 192
"""Rays of the rule "shells", at least."""


class Rule(NamedTuple):
    """Hashable, so that it can be part of a compiled program."""

    kind: str  # "tangent", which is the origin alone, "unscented", "hermite", "fifth" or "shells"
    order: int = 0  # nodes along each axis for "hermite"; for "fifth", a seed that rotates the rule unless it is 0

    def nodes(self, dim: int) -> tuple[np.ndarray, np.ndarray]:
        """Nodes (n, dim) and weights."""
        return _nodes(self, dim)


TANGENT, UNSCENTED = Rule("tangent"), Rule("unscented")


def ladder(dim: int) -> list[Rule]:
    """Rules of degree five or more. The second is the default, and each is checked by the one before it."""
    products = [Rule("hermite", order) for order in NODES.get(dim, ())]
    return products if dim <= 4 else [Rule("fifth", 1), Rule("fifth"), *products]


def positive(dim: int, rule: Rule) -> Rule:
    """A rule for the square of what `rule` integrates. Up to four dimensions it has degree nine or more."""
    return Rule("hermite", max(5, rule.order)) if dim <= 4 or rule == Rule("hermite", 5) else Rule("shells")


@cache
def gauss_hermite(dim: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The product rule with so many nodes along each axis, in the order of a lattice: nodes (n, dim) and weights."""
    nodes, weights = hermegauss(order)
    index = np.array(list(product(range(order), repeat=dim)), int).reshape(order**dim, dim)
    return nodes[index], (weights / weights.sum())[index].prod(1)


@cache
def _nodes(rule: Rule, dim: int) -> tuple[np.ndarray, np.ndarray]:
    axes = np.concatenate([np.eye(dim), -np.eye(dim)])
    if rule.kind == "hermite":
        z, w = gauss_hermite(dim, rule.order)
        origin = len(w) // 2
        z, w = np.delete(z, origin, 0), np.delete(w, origin)
    elif rule.kind == "unscented":
        # The fourth moments are right up to three dimensions. Beyond, that would take a negative weight.
        z = max(dim, 3) ** 0.5 * axes
        w = np.full(2 * dim, 0.5 / max(dim, 3))
    elif rule.kind == "fifth":
        pairs = np.array([a + b for a, b in combinations(axes, 2) if a @ b == 0])
        z = 3**0.5 * np.concatenate([axes, pairs]) @ (_rotation(dim, rule.order) if rule.order else np.eye(dim))
        w = np.append(np.full(2 * dim, (4 - dim) / 18), np.full(len(pairs), 1 / 36))
    elif rule.kind == "shells":
        z, w = _shells(dim)
    else:
        z, w = np.zeros((0, dim)), np.zeros(0)
    return np.concatenate([np.zeros((1, dim)), z]), np.append(1 - w.sum(), w)


def _rotation(dim: int, seed: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((dim, dim)))[0]


def _shells(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss–Radau in the squared radius, of degree nine, along the axes of some random frames."""
    # With the origin fixed, the other nodes are Gauss's two for the chi-squared law of dim + 2 degrees.
    squares = dim + 4 + np.array([-1, 1]) * (2 * dim + 8) ** 0.5
    radial = dim * (1 + np.array([1, -1]) * (2 / (dim + 4)) ** 0.5) / (2 * squares)
    frames = np.concatenate([_rotation(dim, seed) for seed in range(math.ceil(DIRECTIONS / (2 * dim)))])
    z = np.sqrt(squares)[:, None, None] * np.concatenate([frames, -frames])
    return z.reshape(-1, dim), np.repeat(radial / z.shape[1], z.shape[1])


@cache
def cloud(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Many nodes (n, dim) that differ along every axis, and weights, for integrands as rough as a cdf.

    They are a Fibonacci lattice up to two dimensions, and then Sobol points with their covariance made exact.
    """
    if dim <= 2:
        count = (2049, 6765)[dim - 1]
        z = 16 * ((np.arange(count)[:, None] * np.array([1, 4181])[:dim] + 0.5) / count % 1) - 8
        weights = np.exp(-(z**2).sum(1) / 2)
        return z, weights / weights.sum()
    from scipy.special import ndtri
    from scipy.stats import qmc

    z = ndtri(qmc.Sobol(dim, seed=0).random_base2(max(12, (4 * dim).bit_length())) + 2.0**-31)
    z = np.linalg.solve(np.linalg.cholesky(z.T @ z / len(z)), z.T).T
    return np.concatenate([z, -z]), np.full(2 * len(z), 0.5 / len(z))
