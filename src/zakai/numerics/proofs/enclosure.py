"""The range of an expression over boxes, which may be unbounded.

Far out, x⁴ - x² is ∞ - ∞ and x exp(-x) is ∞ · 0 to intervals. So on a box that is unbounded in v, values are also held
as rᵏ times an interval, with r = |v| or r = exp|v|, and the orders k are compared before anything is added.
"""

from collections.abc import Mapping
from functools import reduce
from operator import add, mul
from typing import Any

import numpy as np

from zakai.numerics.proofs.algebra import Atom, Call, Expr, Monomial, Variable
from zakai.numerics.proofs.intervals import FUNCTIONS, Interval

DECAY = 16
"""A function that dies away exponentially is bounded by a multiple of this negative power."""

Asymptotic = tuple[Any, Interval]
"""The order k on each box, and the interval that multiplies rᵏ."""


class Boxes:
    """Boxes with these `ranges`, each of arrays (boxes,). Results are kept, for expressions that share atoms."""

    def __init__(self, ranges: Mapping[Variable, Interval]) -> None:
        self.ranges = ranges
        self._known: dict[Any, Interval] = {}
        self._tails = {
            v: [_Tail(self, v, exponential) for exponential in (False, True)]
            for v, span in ranges.items()
            if (np.isinf(span.size) & (abs(span).low > 0)).any()
        }

    def __call__(self, u: Expr) -> Interval:
        """Bounds on the expression over each box."""
        if u not in self._known:
            groups: dict[Variable | None, list[Any]] = {}
            for term in u.terms.items():
                groups.setdefault(self._grows_with(term[0]), []).append(term)
            parts = (self._group(Expr(terms), variable) for variable, terms in groups.items())
            self._known[u] = reduce(add, parts, Interval(0.0, 0.0))
        return self._known[u]

    def atom(self, atom: Atom, power: Any = 1) -> Interval:
        if (atom, power) not in self._known:
            if power != 1:
                found = self.atom(atom) ** power
            else:
                found = self.ranges[atom] if isinstance(atom, Variable) else FUNCTIONS[atom.kind](self(atom.argument))
            self._known[atom, power] = found
        return self._known[atom, power]

    def _grows_with(self, monomial: Monomial) -> Variable | None:
        growing = [
            atom for atom, _ in monomial if isinstance(atom, Variable) or atom.kind in ("exp", "sum", "softplus")
        ]
        return next((v for v in self._tails if any(v in Expr.of(atom).variables for atom in growing)), None)

    def _group(self, u: Expr, variable: Variable | None) -> Interval:
        found = reduce(add, (reduce(mul, (self.atom(*f) for f in m), _number(a)) for m, a in u.terms.items()))
        for tail in self._tails[variable] if variable else ():
            if not tail.exponential or any(isinstance(atom, Call) and atom.kind == "exp" for atom in u.atoms()):
                found = (found & tail.interval(tail.asymptotic(u))).where(tail.applies, found)
        return found


def _number(value: Any) -> Interval:
    return Interval.around(*[np.float64(max(-1e308, min(value, 1e308)))] * 2)


class _Tail:
    """Bounds on the boxes that reach infinity in one variable v, with r = |v| or, if `exponential`, r = exp|v|."""

    def __init__(self, boxes: Boxes, variable: Variable, exponential: bool) -> None:
        self.boxes, self.variable, self.exponential = boxes, variable, exponential
        span = boxes.ranges[variable]
        self.applies = np.isinf(span.size) & (abs(span).low > 0)
        self.side = np.where(span.low > 0, 1.0, -1.0)
        near = np.where(self.applies, abs(span).low, 1)
        self.log_r = Interval(near, np.inf) if exponential else FUNCTIONS["log"](Interval(near, np.inf))

    def interval(self, value: Asymptotic) -> Interval:
        order, factor = value
        return (factor * FUNCTIONS["exp"](self.log_r * Interval.around(order, order))).where(order != 0, factor)

    def asymptotic(self, u: Expr) -> Asymptotic:
        terms = []
        for monomial, number in u.terms.items():
            parts = [(self._atom(atom), power) for atom, power in monomial]
            order = sum((k * float(power) for (k, _), power in parts), 0 * self.side)
            terms.append((order, reduce(mul, (factor**power for (_, factor), power in parts), _number(number))))
        least: Any = -np.inf if terms else 0.0
        top = reduce(np.maximum, (order for order, _ in terms), least)
        return top, reduce(add, (self.interval((order - top, factor)) for order, factor in terms), Interval(0.0, 0.0))

    def _atom(self, atom: Atom) -> Asymptotic:
        level = 0.0, self.boxes.atom(atom)
        if isinstance(atom, Variable):
            return (1.0, Interval(self.side, self.side)) if atom == self.variable and not self.exponential else level
        if atom.kind == "sum":
            return self.asymptotic(atom.argument)
        if self.exponential:
            slope = atom.argument.slope(self.variable) if atom.kind == "exp" else 0
            rest = atom.argument - Expr.of(self.variable) * slope
            return (float(slope) * self.side, FUNCTIONS["exp"](self.boxes(rest))) if slope else level
        if atom.kind not in ("exp", "sech2"):
            return level
        # exp(-c rᵏ) ≤ exp(-c r) for r ≥ 1, and rⁿ exp(-c r) falls from r = n/c on. sech² u ≤ 4 exp(-2|u|).
        order, factor = self.asymptotic(atom.argument)
        rate = -factor.high if atom.kind == "exp" else 2 * abs(factor).low
        near = np.exp(self.log_r.low)
        dies = (order >= 1) & ((near >= 1) | (order == 1)) & (rate * near > DECAY)
        bound = Interval(0.0, 5 * np.exp(DECAY * self.log_r.low - rate * near) + 1e-300)
        return np.where(dies, -DECAY, 0.0), bound.where(dies, level[1])
