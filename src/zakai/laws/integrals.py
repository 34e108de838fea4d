"""Expectations under a law, on the host."""

from collections.abc import Callable
from itertools import pairwise, product
from typing import Any

import numpy as np

from zakai.laws.law import Law

_LEVELS = np.array([0, 1e-15, 1e-9, 1e-5, 0.01, 0.2, 0.5, 0.8, 0.99, 1 - 1e-5, 1 - 1e-9, 1 - 1e-15, 1])


def integrate(law: Law, f: Callable[[Any], Any]) -> Any:
    """E f(X) for a law of one number: a sum over counts, or adaptive quadrature between quantiles."""
    from scipy.integrate import quad_vec

    knots = law.quantile(_LEVELS)
    if np.isnan(knots).any():
        return np.nan
    if law.discrete:
        counts = np.arange(knots[1], min(2 * knots[-2] - knots[6] + 1, knots[-1] + 1))
        return np.average([f(k) for k in counts], axis=0, weights=law.pdf(counts))

    def weighted(x: float) -> Any:
        density = law.pdf(x)
        return (
            density * np.asarray(f(x if 0 < density < np.inf else knots[6]), dtype=float) if density < np.inf else 0.0
        )

    def piece(a: float, b: float, epsabs: float) -> Any:
        return quad_vec(weighted, a, b, epsabs=epsabs, epsrel=1e-11, limit=200)[0]

    size = np.max([np.abs(np.asarray(f(x), dtype=float)) for x in knots[4:-4]])
    return sum(piece(a, b, 1e-13 * size + 1e-300) for a, b in pairwise(np.unique(knots)))


def normal_cubature(dim: int, levels: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights for the standard normal law; with `levels`, the points' values of its distribution function.

    Gauss-Hermite up to five dimensions, where it is exact for polynomials; Sobol' points beyond.
    """
    from scipy.special import ndtr, ndtri

    if dim > 5:
        from scipy.stats import qmc

        uniform = qmc.Sobol(dim, seed=0).random_base2(15) + 2.0**-31
        return uniform if levels else ndtri(uniform), np.ones(len(uniform))
    nodes, weights = np.polynomial.hermite_e.hermegauss(min(20, int(2 ** (15.01 / dim))))
    index = np.array(list(product(range(len(nodes)), repeat=dim)))
    return (ndtr(nodes) if levels else nodes)[index], weights[index].prod(1)
