"""Expressions in a normal form, with exact derivatives: sums of rational multiples of products of powers of atoms.

An atom is a variable or a function of an expression. Like terms cancel, which intervals alone could never show. A
model's constants are floats, so terms that agree to 14 digits are taken to cancel exactly.

SymPy 1.14 took 0.04 to 0.24 s to expand the Hessians of three proofs, and 0.13 s to import, against at most 0.012 s
here. It also writes sech² as 1 - tanh², whose tails intervals cannot bound, and sets no limit on an expression's size.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zakai.numerics.proofs.intervals import FUNCTIONS, Interval

MOST_TERMS = 3000
"""In one sum. Past any of these limits a proof gives up, where it would otherwise run for minutes."""

MOST_SYMBOLS = 20_000
"""In an expression written out in full, which definitions that each use the last twice would double at every line."""

POSITIVE = ("exp", "sech2", "softplus")


class Unprovable(Exception):
    """The message says what stands in the way."""


class Variable(NamedTuple):
    """A number within a range. It may stand for some function of the variables that it `hides`."""

    name: str
    low: float = -math.inf
    high: float = math.inf
    hides: frozenset["Variable"] = frozenset()

    @property
    def unbounded(self) -> bool:
        """Whether it ranges over the whole line."""
        return self.low == -math.inf and self.high == math.inf


class Call(NamedTuple):
    """A function of an expression. The kind "sum" is the identity, and keeps a sum from being multiplied out."""

    kind: str  # one of `intervals.FUNCTIONS`
    argument: "Expr"


Atom = Variable | Call
Monomial = frozenset[tuple[Atom, Any]]
"""Atoms with their exponents. It has at most one `exp`, whose exponent is 1."""

ONE: Monomial = frozenset()


class Expr:
    """Immutable. It mixes with numbers, and works in NumPy arrays of objects."""

    def __init__(self, terms: Iterable[tuple[Monomial, Fraction]] = ()) -> None:
        self.terms: dict[Monomial, Fraction] = {}
        for monomial, factor in terms:
            total = self.terms.pop(monomial, 0) + factor
            if abs(total) * 10**14 > abs(factor):
                self.terms[monomial] = total
        inner = [atom.argument for monomial in self.terms for atom, _ in monomial if isinstance(atom, Call)]
        self._symbols: int = len(self.terms) + sum(u._symbols for u in inner)
        self._depth: int = 1 + max((u._depth for u in inner), default=0)
        self._require_small()

    def _require_small(self) -> None:
        if len(self.terms) > MOST_TERMS:
            raise Unprovable(f"its formulas expand to more than {MOST_TERMS} terms")
        if self._symbols > MOST_SYMBOLS or self._depth > 40:
            raise Unprovable("its formulas, written out in full, are too long")
        for factor in self.terms.values():
            top, bottom = factor.numerator.bit_length(), factor.denominator.bit_length()
            if bottom > 50_000 or top - bottom > 1020:
                raise Unprovable("its formulas expand to numbers with too many digits")

    @staticmethod
    def of(value: Any) -> "Expr":
        """From a number, a `Variable` or a `Call`."""
        if isinstance(value, Expr):
            return value
        if isinstance(value, Variable | Call):
            return Expr([(frozenset({(value, 1)}), Fraction(1))])
        if not isinstance(value, Fraction) and not math.isfinite(value):
            return Expr.of(Variable("a number that is not finite"))
        return Expr([(ONE, value if isinstance(value, Fraction) else Fraction(float(value)))])

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return " + ".join(f"{float(self.terms[m])!r}{_spelt(m)}" for m in sorted(self.terms, key=_spelt)) or "0"

    def __add__(self, other: Any) -> "Expr":
        return Expr([*self.terms.items(), *Expr.of(other).terms.items()])

    def __mul__(self, other: Any) -> "Expr":
        others = Expr.of(other).terms.items()
        if len(self.terms) * len(others) > 20 * MOST_TERMS:
            raise Unprovable(f"its formulas expand to more than {MOST_TERMS} terms")
        return Expr(_times(m, n, a * b) for m, a in self.terms.items() for n, b in others)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Expr":
        return self * -1

    def __sub__(self, other: Any) -> "Expr":
        return self + -Expr.of(other)

    def __rsub__(self, other: Any) -> "Expr":
        return -self + other

    def __truediv__(self, other: Any) -> "Expr":
        return self * Expr.of(other) ** -1

    def __pow__(self, exponent: Any) -> "Expr":
        power: Any = int(exponent) if exponent % 1 == 0 else Fraction(exponent)
        if isinstance(power, int) and 0 <= power <= 64:
            return math.prod([self] * power, start=Expr.of(1))
        if not self:
            return self if power > 0 else Expr.of(math.inf)
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            safe = all(_positive(atom) or own % 1 or len(monomial) == own == 1 for atom, own in monomial)
            if isinstance(power, int) or factor > 0 and safe:
                found = Expr.of(factor**power if abs(power) <= 64 else np.float64(factor) ** float(power))
                for atom, own in monomial:
                    found *= _raised(atom, own * power)
                return found
        if isinstance(power, int) and (pair := _two_exponentials(self)):
            return (pair[0] ** -1 * call("logistic", -pair[1])) ** -power if power < 0 else self.whole**power
        return _raised(Call("sum", self), power)

    @property
    def whole(self) -> "Expr":
        """As a single term, so that it cancels against its own reciprocal."""
        return self if len(self.terms) < 2 else Expr.of(Call("sum", self))

    @property
    def constant(self) -> Fraction | None:
        """Its value, if it is a number."""
        return self.terms.get(ONE, Fraction(0)) if self.terms.keys() <= {ONE} else None

    @property
    def affine(self) -> bool:
        return all(len(m) == 1 and isinstance(atom, Variable) and power == 1 for m in self.terms for atom, power in m)

    def expanded(self) -> "Expr":
        """With each sum that is raised to a whole power multiplied out."""
        return self._rebuilt(lambda atom: atom.argument if _is(atom, "sum") and atom.argument.affine else Expr.of(atom))

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset(atom for atom in self.atoms() if isinstance(atom, Variable))

    @property
    def lead(self) -> Fraction:
        """The factor of one term, which is the same term in every multiple of the expression."""
        return self.terms[max(self.terms, key=_spelt)]

    def atoms(self) -> Iterator[Atom]:
        """At every depth."""
        for atom in {atom for monomial in self.terms for atom, _ in monomial}:
            yield atom
            if isinstance(atom, Call):
                yield from atom.argument.atoms()

    def depends(self, on: Iterable[Variable]) -> bool:
        """Whether it has any of these variables, or one that hides any."""
        return not self.variables.union(*(v.hides for v in self.variables)).isdisjoint(on)

    def slope(self, variable: Variable) -> Fraction:
        """The factor of the variable's own term."""
        return self.terms.get(frozenset({(variable, 1)}), Fraction(0))

    def over(self, other: "Expr") -> Fraction | None:
        """The number c with self = c · other, if there is one."""
        ratio = self.lead / other.lead if self else Fraction(0)
        return None if self - other * ratio else ratio

    def gathered(self) -> "Expr":
        """Over a common power of each sum, where that is shorter: 1/P - x²/P² is 1/P² if P = 1 + x²."""
        found = self
        sums: set[Any] = {atom for monomial in self.terms for atom, _ in monomial if _is(atom, "sum")}
        for atom in sorted(sums, key=repr):
            powers = [dict(monomial).get(atom, 0) for monomial in found.terms]
            if not powers or (lowest := min(powers)) >= 0 or max(powers) - lowest > 4:
                continue
            total = Expr()
            for (monomial, factor), power in zip(found.terms.items(), powers, strict=True):
                steps = int(power - lowest)
                rest = _raised(atom, -steps) * atom.argument**steps if steps else 1
                total += Expr([(monomial, factor)]) * rest
            found = min(found, total, key=lambda u: len(u.terms))
        return found

    def derivative(self, variable: Variable) -> "Expr":
        """Raises `Unprovable` if the expression may not be smooth in the variable."""
        inner = {atom: _derivative(atom, variable) for atom in {atom for m in self.terms for atom, _ in m}}
        return Expr(
            _times(_times(m, frozenset({(atom, -1)}), a, merge=False)[0], n, a * power * b)
            for m, a in self.terms.items()
            for atom, power in m
            for n, b in inner[atom].terms.items()
        )

    def substitute(self, values: Mapping[Variable, Any], argument: Callable[["Expr"], "Expr"] = lambda u: u) -> "Expr":
        """With other expressions for some variables, and `argument` applied within every function."""

        def changed(atom: Atom) -> Expr:
            if isinstance(atom, Variable):
                return Expr.of(values.get(atom, atom))
            return call(atom.kind, argument(atom.argument.substitute(values, argument)))

        return self._rebuilt(changed)

    def _rebuilt(self, changed: Callable[[Any], "Expr"]) -> "Expr":
        new = {atom: changed(atom) for atom in {atom for m in self.terms for atom, _ in m}}
        parts = (math.prod((new[atom] ** power for atom, power in m), start=Expr.of(a)) for m, a in self.terms.items())
        return Expr(term for part in parts for term in part.terms.items())


def _spelt(monomial: Monomial) -> str:
    return "".join(sorted(f" {a.name if isinstance(a, Variable) else tuple(a)}^{power}" for a, power in monomial))


def _positive(atom: Atom) -> bool:
    return atom.kind in POSITIVE if isinstance(atom, Call) else atom.low >= 0


def _is(atom: Atom, kind: str) -> bool:
    return isinstance(atom, Call) and atom.kind == kind


def _raised(atom: Any, power: Any) -> Expr:
    return call("exp", atom.argument * power) if _is(atom, "exp") else Expr([(frozenset({(atom, power)}), Fraction(1))])


def _times(a: Monomial, b: Monomial, factor: Fraction, merge: bool = True) -> tuple[Monomial, Fraction]:
    """The term factor · a · b. With `merge`, its exponentials become one."""
    if not (a and b):
        return a or b, factor
    powers: dict[Any, Any] = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + power
    exponentials = [atom for atom in powers if _is(atom, "exp")]
    if merge and (len(exponentials) > 1 or any(powers[atom] != 1 for atom in exponentials)):
        joined = call("exp", sum((atom.argument * powers.pop(atom) for atom in exponentials), Expr()))
        monomial, scale = next(iter(joined.terms.items()), (ONE, Fraction(0)))
        powers |= dict(monomial)
        factor *= scale
    return frozenset(item for item in powers.items() if item[1]), factor


def _two_exponentials(u: Expr) -> tuple[Expr, Expr] | None:
    """(a, v) such that u = a (1 + exp v), where a is a multiple of an exponential."""
    if len(u.terms) != 2 or not all(_is(atom, "exp") for monomial in u.terms for atom, _ in monomial):
        return None
    first, second = (Expr([(monomial, u.terms[monomial])]) for monomial in sorted(u.terms, key=_spelt))
    return (first, call("log", second / first)) if first.lead * second.lead > 0 else None


def _saturating(u: Expr) -> tuple[Fraction, Expr] | None:
    """(c, v) such that u = c logistic(v)."""
    if len(u.terms) != 2:
        return None
    level = u.terms.get(ONE, Fraction())
    for monomial, factor in u.terms.items():
        atom: Any = next((atom for atom, _ in monomial), None)
        if monomial == {(atom, 1)} and _is(atom, "tanh") and abs(factor) == abs(level):
            return 2 * level, atom.argument * (2 * factor / level)
    return None


def never_zero(u: Expr, variables: Iterable[Variable]) -> bool:
    """Whether its form alone shows that no values of these variables make u vanish."""
    if _two_exponentials(u) or _saturating(u):
        return True
    moving = [atom for monomial in u.terms for atom, _ in monomial if Expr.of(atom).depends(variables)]
    return not moving or len(u.terms) == 1 and all(isinstance(a, Call) and a.kind in POSITIVE for a in moving)


def call(kind: str, u: Expr) -> Expr:
    """A function of u. Logs of exponentials and of logistic functions are opened, so that their tails stay tame."""
    if kind == "logistic":
        return (1 + call("tanh", u / 2)) / 2
    if kind == "sum":
        return u.whole
    if u.constant is not None:
        with np.errstate(all="ignore"):
            found = FUNCTIONS[kind](Interval(*[np.float64(u.constant)] * 2))
        return Expr.of(_EXACT[kind](float(u.constant)) if np.isfinite(found.size) else math.inf)
    if kind == "log":
        if pair := _two_exponentials(u):
            return call("log", pair[0]) + call("softplus", pair[1])
        if scaled := _saturating(u):
            return call("log", Expr.of(scaled[0])) - call("softplus", -scaled[1])
        for atom, _ in next(iter(u.terms)) if len(u.terms) == 1 else ():
            if isinstance(atom, Call) and atom.kind == "exp":
                return atom.argument + call("log", u / Expr.of(atom))
    if kind in _PARITY and u.lead < 0:
        return _PARITY[kind] * Expr.of(Call(kind, -u))
    return Expr.of(Call(kind, u))


_PARITY = {"abs": 1, "atan": -1, "cos": 1, "erf": -1, "sech2": 1, "sin": -1, "tanh": -1}
_EXACT: dict[str, Callable[[float], float]] = {
    "abs": abs,
    "sech2": lambda u: math.cosh(min(abs(u), 700)) ** -2,
    "softplus": lambda u: np.logaddexp(u, 0),
    **{kind: getattr(math, kind) for kind in ("atan", "cos", "erf", "exp", "log", "sin", "tanh")},
}
_DERIVATIVES: dict[str, Callable[[Expr], Expr]] = {
    "atan": lambda u: (1 + u * u) ** -1,
    "cos": lambda u: -call("sin", u),
    "erf": lambda u: call("exp", -u * u) * (2 / math.sqrt(math.pi)),
    "exp": lambda u: call("exp", u),
    "log": lambda u: u**-1,
    "sech2": lambda u: -2 * call("tanh", u) * call("sech2", u),
    "sin": lambda u: call("cos", u),
    "softplus": lambda u: call("logistic", u),
    "sum": lambda u: Expr.of(1),
    "tanh": lambda u: call("sech2", u),
}


def _derivative(atom: Atom, variable: Variable) -> Expr:
    if isinstance(atom, Variable):
        if variable in atom.hides:
            raise Unprovable(f"it uses {atom.name.split('#')[0]}, which may not be smooth in {variable.name}")
        return Expr.of(atom == variable)
    inner = atom.argument.derivative(variable)
    if inner and atom.kind == "abs":
        raise Unprovable(f"it has a kink in {variable.name}")
    return inner and inner * _DERIVATIVES[atom.kind](atom.argument)
