"""A proven lower bound on the least eigenvalue of a symmetric matrix of expressions, over its variables' ranges.

Interval branch and bound (Hansen and Walster, 2004). On a bounded box the matrix is also enclosed by its mean-value
form, whose least eigenvalue is concave and so lowest at a corner: that makes the gap fall as the square of the width.
"""

import math
from fractions import Fraction
from itertools import product
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from zakai.numerics.proofs.algebra import Call, Expr, Unprovable, Variable
from zakai.numerics.proofs.enclosure import Boxes
from zakai.numerics.proofs.exact import each, variables_of
from zakai.numerics.proofs.intervals import Interval
from zakai.numerics.proofs.straighten import straightened

TOL = 1e-9
"""A box is done with once its bound is so near, in relative terms, to a value that is attained."""

SPLITS, SPLITS_WHILE_INFINITE = 48, 14
"""Splits along each variable: in all, and while the bound is still infinite."""

WORK = 6e7
"""Boxes times factors, about 2 s. When it is spent, the bound stands as it is."""

BATCH = 1024
"""The boxes that are halved at once, which spreads the cost of walking the expressions."""

MOST_SLOPES = 6
"""The mean-value form has a corner for each choice of ends, so it is not used with more variables."""


class Least(NamedTuple):
    """The least eigenvalue lies between these."""

    bound: float  # proven
    attained: float  # the lowest value at any point that was tried


def least(matrix: Any, enough: float = math.inf) -> Least:
    """For an expression, or a symmetric array (d, d) of them. The search stops early if the bound reaches `enough`."""
    matrix = np.atleast_2d(np.asarray(matrix, object))
    # Blocks that no entry links have eigenvalues of their own.
    linked = np.linalg.matrix_power(matrix.astype(bool) | np.eye(len(matrix), dtype=bool), len(matrix))
    found = []
    with np.errstate(all="ignore"):
        for block in np.unique(linked, axis=0):
            part = straightened(matrix[np.ix_(block, block)])
            found.append(_by_directions(part, enough) or _branch_and_bound(part, enough, WORK))
    return Least(*np.min(found, 0).tolist())


def _by_directions(matrix: np.ndarray, enough: float) -> Least | None:
    """For algebraic growth in several variables: a cube, and beyond it x = r w with w on each of the cube's faces."""
    free = [v for v in variables_of(matrix) if v.unbounded]
    kinds = {atom.kind for u in matrix.flat for atom in u.atoms() if isinstance(atom, Call)}
    if not 1 < len(free) < 4 or kinds - {"sum", "exp"}:
        return None
    cube = {v: Expr.of(Variable(v.name, -1, 1)) for v in free}
    radius = Variable("radius", 1, math.inf)
    found = _branch_and_bound(each(methodcaller("substitute", cube), matrix), enough, WORK / 3)
    for v, side in product(free, (-1, 1)):
        chart = {other: Expr.of(radius) * (side if other == v else cube[other]) for other in free}
        beyond = _branch_and_bound(each(methodcaller("substitute", chart), matrix), found.bound, WORK / 5, radius)
        found = Least(*np.min([found, beyond], 0))
        if found.bound == -math.inf:
            return None
    return found


class _BoxBounds:
    """Bounds a matrix on boxes, whose ends are arrays (boxes, variables), and counts the work."""

    def __init__(self, matrix: np.ndarray, radius: Variable | None) -> None:
        self.matrix = matrix
        self.variables = variables_of(matrix)
        self.work = 0.0
        try:
            self.slopes = [each(methodcaller("derivative", v), matrix) for v in self.variables[:MOST_SLOPES]]
        except Unprovable:
            self.slopes = []
        powers = [power for u in matrix.flat for m in u.terms for atom, power in m if atom == radius]
        self.radius = radius
        self.order = max([0, *powers])
        # The matrix over the highest power of the radius, which stays bounded far out.
        self.shrunk = [matrix * Expr.of(radius) ** -self.order] if self.order else []

    def lower(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, float]:
        """A lower bound on each box, and the lowest value at a point in any."""
        centre = _cut_points(low, high)
        bounded = np.isfinite(high - low).all(1)
        found = np.full(len(low), -np.inf)
        (at,) = self._enclose([self.matrix], centre, centre)
        for part in (part for part in (bounded, ~bounded) if part.any()):
            slopes = self.slopes if part is bounded and len(self.slopes) == len(self.variables) else []
            whole, *more = self._enclose([self.matrix, *slopes, *self.shrunk], low[part], high[part])
            found[part] = _least_eigenvalue(whole)
            if slopes:
                steps = Interval.around(low[part] - centre[part], high[part] - centre[part])
                mean_value = _at_corners(Interval(at.low[part], at.high[part]), more[: len(slopes)], steps)
                found[part] = np.fmax(found[part], mean_value)
            if self.shrunk and self.radius:
                nearest = low[part, self.variables.index(self.radius)]
                leading = _least_eigenvalue(more[-1]) * nearest ** float(self.order)
                found[part] = np.where(leading > 0, np.fmax(found[part], leading * (1 - 1e-12)), found[part])
        finite = np.isfinite(at.size).all((1, 2))
        values = np.linalg.eigvalsh(at.high[finite])[:, 0] + (at.high - at.low)[finite].sum((1, 2))
        return found, values.min(initial=np.inf)

    def _enclose(self, matrices: list[np.ndarray], low: np.ndarray, high: np.ndarray) -> list[Interval]:
        boxes = Boxes({v: Interval(*ends) for v, *ends in zip(self.variables, low.T, high.T, strict=True)})
        found = np.empty((2, len(matrices), len(low), *self.matrix.shape))
        for (k, i, j), u in np.ndenumerate(np.array(matrices)):
            found[0, k, :, i, j], found[1, k, :, i, j] = boxes(u).low, boxes(u).high
        factors = sum(len(monomial) + 1 for u in set(np.array(matrices).flat) for monomial in u.terms)
        self.work += (len(low) + 800) * (factors * (3 if np.isinf(high - low).any() else 1) + 5 * found[0, :, 0].size)
        return [Interval(*ends) for ends in found.swapaxes(0, 1)]


def _branch_and_bound(matrix: np.ndarray, enough: float, budget: float, radius: Variable | None = None) -> Least:
    """Halve the worst boxes, along each variable in turn."""
    bounds = _BoxBounds(matrix, radius)
    dim = len(bounds.variables)
    # The boxes that are still open, with a lower bound on each and the number of cuts that made it.
    low = np.array([[v.low for v in bounds.variables]], float)
    high = np.array([[v.high for v in bounds.variables]], float)
    depth = np.zeros(1, int)
    lower, attained = bounds.lower(low, high)
    lower = np.maximum(lower, _by_terms(matrix))
    scale = abs(attained) if attained < np.inf else 0.0
    lowest_closed = np.inf
    for count in range(SPLITS * dim):
        closed = lower >= np.fmin(enough, attained - TOL * (abs(attained) + 1e-3 * scale) - 1e-250)
        lowest_closed = min(lowest_closed, lower[closed].min(initial=np.inf))
        low, high, lower, depth = (a[~closed] for a in (low, high, lower, depth))
        if not len(lower) or bounds.work > budget or (lower.min() == -np.inf and count > SPLITS_WHILE_INFINITE * dim):
            break
        worst, rest = np.split(np.argsort(lower, kind="stable"), [BATCH])
        along = depth[worst, None] % dim == np.arange(dim)
        cut = _cut_points(low[worst], high[worst])
        halves_low = np.concatenate([low[worst], np.where(along, cut, low[worst])])
        halves_high = np.concatenate([np.where(along, cut, high[worst]), high[worst]])
        halves_lower, value = bounds.lower(halves_low, halves_high)
        low = np.concatenate([low[rest], halves_low])
        high = np.concatenate([high[rest], halves_high])
        lower = np.concatenate([lower[rest], np.maximum(halves_lower, np.tile(lower[worst], 2))])
        depth = np.concatenate([depth[rest], np.tile(depth[worst] + 1, 2)])
        attained = min(attained, value)
    return Least(float(lower.min(initial=lowest_closed)), float(attained))


def _by_terms(matrix: np.ndarray) -> float:
    """Where every term is positive semidefinite, though singular, the sum is least with each monomial at one end."""
    boxes = Boxes({v: Interval(np.array([v.low]), np.array([v.high])) for v in variables_of(matrix)})
    total = np.zeros(matrix.shape)
    growing = True
    for monomial in {monomial for u in matrix.flat for monomial in u.terms}:
        factors = each(lambda u, monomial=monomial: u.terms.get(monomial, 0), matrix).astype(float)  # type: ignore[misc]
        eigenvalues = np.linalg.eigvalsh(factors)
        span = boxes(Expr([(monomial, Fraction(1))]))
        slack = 1e-14 * abs(factors).max()
        if eigenvalues[0] > -slack:
            end = np.min(span.low)
            growing &= end >= 0
        else:
            end = np.max(span.high) if eigenvalues[-1] < slack else np.nan
            growing &= end <= 0
        total += factors * (end if monomial else 1)
    if not np.isfinite(total).all():
        return -np.inf
    return max(_least_eigenvalue(Interval.around(total[None], total[None]))[0], 0.0) if growing else -np.inf


def _cut_points(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Where to cut: at 0, and otherwise by ratios where the ends are far apart."""
    near, far = np.minimum(abs(low), abs(high)), np.maximum(abs(low), abs(high))
    outwards = np.where(near == 0, 1, np.minimum(np.maximum(4 * near, near**1.5), 1e300))
    size = np.where(
        np.isinf(far), outwards, np.where((near > 0) & (far > 16 * near), near**0.5 * far**0.5, near / 2 + far / 2)
    )
    return np.where((low < 0) & (high > 0), 0, np.clip(np.where(high > 0, size, -size), low, high))


def _least_eigenvalue(matrices: Interval) -> np.ndarray:
    """A lower bound for each (n, d, d) interval matrix, by Weyl's inequality or by Gershgorin's discs."""
    eye = np.eye(matrices.low.shape[-1], dtype=bool)
    diagonal = matrices.low[:, eye]
    if len(eye) == 1:
        return diagonal[:, 0]
    reach = np.where(eye, 0, matrices.size).sum(2)
    discs = (Interval(diagonal, diagonal) + Interval.around(-reach, -reach)).low.min(1)
    finite = np.isfinite(discs)
    # A diagonal entry may be lowered, which keeps a huge one from drowning the others in rounding.
    diagonal = np.minimum(diagonal, 1e4 * (abs(discs) + reach.max(1))[:, None])
    middle = np.where(eye, diagonal[..., None], matrices.low / 2 + matrices.high / 2)[finite]
    radius = np.where(eye, 0, matrices.high / 2 - matrices.low / 2)[finite].sum(2).max(1)
    weyl = np.linalg.eigvalsh(middle)[:, 0] - radius * (1 + 1e-13) - 1e-14 * len(eye) * abs(middle).sum(2).max(1)
    discs[finite] = np.fmax(discs[finite], weyl)
    return discs


def _at_corners(centre: Interval, slopes: list[Interval], steps: Interval) -> np.ndarray:
    """M(c + s) lies in M(c) + Σ mid(∂M) s, which is affine in s, plus Σ (∂M - mid(∂M)) s."""
    corners = [centre]
    for k, slope in enumerate(slopes):
        middle = np.nan_to_num(slope.low / 2 + slope.high / 2, posinf=0, neginf=0)
        a, b = steps.low[:, k, None, None], steps.high[:, k, None, None]
        rest = (slope + Interval(-middle, -middle)) * Interval(a, b)
        moves = [Interval(middle, middle) * Interval(end, end) + rest for end in (a, b)]
        corners = [corner + move for corner in corners for move in moves]
    return np.min([_least_eigenvalue(corner) for corner in corners], 0)
