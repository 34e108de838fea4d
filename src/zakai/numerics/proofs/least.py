"""A proven lower bound on the least eigenvalue of a symmetric matrix of expressions, over its variables' ranges.

Branch and bound. On a bounded box the matrix is also enclosed by its mean-value form, whose least eigenvalue is
concave and so lowest at a corner: that makes the gap fall as the square of the box's width.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import product
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from zakai.numerics.proofs.algebra import Call, Expr, Unprovable, Variable
from zakai.numerics.proofs.enclosure import Boxes
from zakai.numerics.proofs.intervals import Interval

TOL = 1e-9
ROUNDS, PATIENCE = 48, 14
"""Splits along each variable: in all, and while the bound is still infinite."""

WORK = 6e7
"""Boxes times factors, about 2 s. When it is spent, the bound stands as it is."""


class Least(NamedTuple):
    bound: float  # proven
    seen: float  # the lowest value at any point that was tried


def least(matrix: Any, enough: float = math.inf) -> Least:
    """The search stops early if the bound reaches `enough`."""
    matrix = np.atleast_2d(np.asarray(matrix, object))
    linked = np.linalg.matrix_power(matrix.astype(bool) | np.eye(len(matrix), dtype=bool), len(matrix))
    found = []
    with np.errstate(all="ignore"):
        for block in np.unique(linked, axis=0):
            part = _straightened(matrix[np.ix_(block, block)])
            found.append(_by_directions(part, enough) or _search(part, enough, WORK))
    return Least(*np.min(found, 0).tolist())


def each(f: Callable[[Expr], Any], matrix: np.ndarray) -> np.ndarray:
    return np.frompyfunc(f, 1, 1)(matrix)


def _variables(matrix: np.ndarray) -> list[Variable]:
    return sorted({v for u in matrix.flat for v in u.variables}, key=lambda v: v.name)


def _free(v: Variable) -> bool:
    return v.low == -math.inf and v.high == math.inf


def _straightened(matrix: np.ndarray) -> np.ndarray:
    """In variables that suit boxes. A function of x + y varies on every unbounded box, so x + y gets an axis."""

    def substitute(values: dict[Variable, Any], argument: Callable[[Expr], Expr] = lambda u: u) -> np.ndarray:
        return each(lambda u: u.substitute(values, argument), matrix)

    def calls() -> list[Call]:
        found = {atom for u in matrix.flat for atom in u.atoms() if isinstance(atom, Call)}
        return sorted(found, key=lambda atom: (len(atom.argument.variables), repr(atom)))

    def linear(u: Expr, v: Variable) -> bool:
        return bool(u.slope(v)) and v not in (u - Expr.of(v) * u.slope(v)).variables

    matrix = substitute({v: v._replace(hides=frozenset()) for v in _variables(matrix)})
    taken: set[Any] = set()
    matrix = each(Expr.gathered, matrix)
    while shift := next(
        ((u, v) for _, u in calls() for v in sorted(u.variables - taken) if _free(v) and linear(u, v)), None
    ):
        u, v = shift
        taken.add(v)
        matrix = substitute({v: (Expr.of(v) - u) / u.slope(v) + Expr.of(v)})

    def loosened(u: Expr) -> Expr:
        """A further combination is let vary on its own, which can only lower the bound."""
        if sum(_free(v) and linear(u, v) for v in u.variables) < 2:
            return u
        return Expr.of(Variable(repr(u / u.lead))) * u.lead

    matrix = substitute({}, loosened)

    def turns(u: Expr, v: Variable) -> Iterator[float]:
        """The frequency of each wave in v, and NaN for any other way in which it occurs."""
        for atom in {atom for monomial in u.terms for atom, _ in monomial}:
            if isinstance(atom, Variable):
                yield from [math.nan] * (atom == v)
            elif atom.kind in ("sin", "cos") and linear(atom.argument, v):
                yield abs(float(atom.argument.slope(v)))
            else:
                yield from turns(atom.argument, v)

    for v in _variables(matrix):
        found = np.array([turn for u in matrix.flat for turn in turns(u, v)])
        ratios, period = found / found.min(), 6.3 / found.min()
        if (abs(ratios - ratios.round()) < 1e-14).all() and v.high - v.low > period:
            matrix = substitute({v: Variable(v.name, 0, period)})
    return matrix


def _by_directions(matrix: np.ndarray, enough: float) -> Least | None:
    """For algebraic growth in several variables: a cube, and beyond it x = r w with w on each of the cube's faces."""
    free = list(filter(_free, _variables(matrix)))
    kinds = {atom.kind for u in matrix.flat for atom in u.atoms() if isinstance(atom, Call)}
    if not 1 < len(free) < 4 or kinds - {"sum", "exp"}:
        return None
    cube, radius = {v: Expr.of(Variable(v.name, -1, 1)) for v in free}, Variable("radius", 1, math.inf)
    found = _search(each(methodcaller("substitute", cube), matrix), enough, WORK / 3)
    for v, side in product(free, (-1, 1)):
        chart = {other: Expr.of(radius) * (side if other == v else cube[other]) for other in free}
        beyond = _search(each(methodcaller("substitute", chart), matrix), found.bound, WORK / 5, radius)
        found = Least(*np.min([found, beyond], 0))
        if found.bound == -math.inf:
            return None
    return found


class _Judge:
    """Bounds a matrix on boxes, whose ends are arrays (boxes, variables), and counts the work."""

    def __init__(self, matrix: np.ndarray, radius: Variable | None) -> None:
        self.matrix, self.variables, self.work = matrix, _variables(matrix), 0.0
        try:
            self.slopes = [each(methodcaller("derivative", v), matrix) for v in self.variables[:6]]
        except Unprovable:
            self.slopes = []
        powers = [power for u in matrix.flat for m in u.terms for atom, power in m if atom == radius]
        self.radius, self.order = radius, max([0, *powers])
        self.shrunk = [matrix * Expr.of(radius) ** -self.order] if self.order else []

    def lower(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, float]:
        """A lower bound on each box, and the lowest value at a point in any."""
        centre, bounded, found = _middle(low, high), np.isfinite(high - low).all(1), np.full(len(low), -np.inf)
        (at,) = self._enclose([self.matrix], centre, centre)
        for part in (part for part in (bounded, ~bounded) if part.any()):
            slopes = self.slopes if part is bounded and len(self.slopes) == len(self.variables) else []
            whole, *more = self._enclose([self.matrix, *slopes, *self.shrunk], low[part], high[part])
            found[part] = _eigenvalue(whole)
            if slopes:
                steps = Interval.around(low[part] - centre[part], high[part] - centre[part])
                found[part] = np.fmax(
                    found[part], _at_corners(Interval(at.low[part], at.high[part]), more[: len(slopes)], steps)
                )
            if self.shrunk and self.radius:
                leading = _eigenvalue(more[-1]) * low[part, self.variables.index(self.radius)] ** float(self.order)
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


def _search(matrix: np.ndarray, enough: float, most: float, radius: Variable | None = None) -> Least:
    """Halve the worst boxes, along each variable in turn."""
    judge = _Judge(matrix, radius)
    low, high = (np.array([[v[end] for v in judge.variables]], float) for end in (1, 2))
    (lower, seen), depth, dim = judge.lower(low, high), np.zeros(1, int), len(judge.variables)
    lower, scale, settled = np.maximum(lower, _by_terms(matrix)), abs(seen) if seen < np.inf else 0.0, np.inf
    for count in range(ROUNDS * dim):
        done = lower >= np.fmin(enough, seen - TOL * (abs(seen) + 1e-3 * scale) - 1e-250)
        settled = min(settled, lower[done].min(initial=np.inf))
        low, high, lower, depth = (a[~done] for a in (low, high, lower, depth))
        if not len(lower) or judge.work > most or lower.min() == -np.inf and count > PATIENCE * dim:
            break
        worst, rest = np.split(np.argsort(lower, kind="stable"), [1024])
        along, cut = depth[worst, None] % dim == np.arange(dim), _middle(low[worst], high[worst])
        lows = np.concatenate([low[worst], np.where(along, cut, low[worst])])
        highs = np.concatenate([np.where(along, cut, high[worst]), high[worst]])
        found, value = judge.lower(lows, highs)
        low, high = np.concatenate([low[rest], lows]), np.concatenate([high[rest], highs])
        lower = np.concatenate([lower[rest], np.maximum(found, np.tile(lower[worst], 2))])
        depth, seen = np.concatenate([depth[rest], np.tile(depth[worst] + 1, 2)]), min(seen, value)
    return Least(float(lower.min(initial=settled)), float(seen))


def _by_terms(matrix: np.ndarray) -> float:
    """Where every term is positive semidefinite, though singular, the sum is least with each monomial at one end."""
    boxes = Boxes({v: Interval(np.array([v.low]), np.array([v.high])) for v in _variables(matrix)})
    total, growing = np.zeros(matrix.shape), True
    for monomial in {monomial for u in matrix.flat for monomial in u.terms}:
        factors = each(lambda u, monomial=monomial: u.terms.get(monomial, 0), matrix).astype(float)  # type: ignore[misc]
        least, most = np.linalg.eigvalsh(factors)[[0, -1]]
        span, slack = boxes(Expr([(monomial, Fraction(1))])), 1e-14 * abs(factors).max()
        end = np.min(span.low) if least > -slack else np.max(span.high) if most < slack else np.nan
        growing &= end >= 0 if least > -slack else end <= 0
        total += factors * (end if monomial else 1)
    if not np.isfinite(total).all():
        return -np.inf
    return max(_eigenvalue(Interval.around(total[None], total[None]))[0], 0.0) if growing else -np.inf


def _middle(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Where to cut: at 0, and otherwise by ratios where the ends are far apart."""
    near, far = np.minimum(abs(low), abs(high)), np.maximum(abs(low), abs(high))
    outwards = np.where(near == 0, 1, np.minimum(np.maximum(4 * near, near**1.5), 1e300))
    size = np.where(
        np.isinf(far), outwards, np.where((near > 0) & (far > 16 * near), near**0.5 * far**0.5, near / 2 + far / 2)
    )
    return np.where((low < 0) & (high > 0), 0, np.clip(np.where(high > 0, size, -size), low, high))


def _eigenvalue(matrices: Interval) -> np.ndarray:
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
    return np.min([_eigenvalue(corner) for corner in corners], 0)
