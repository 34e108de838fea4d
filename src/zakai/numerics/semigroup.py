"""exp(t L) for a generator L, whose rows sum to zero, at many times t for little more than the price of one.

A gap is written in digits, t = unit · Σ dᵢ radixⁱ + rest. Tables hold exp(d radixⁱ unit L) for every digit, and a few
terms of Taylor's series cover the rest. Regular gaps have one digit and no rest. The first exponential comes from
scaling and squaring (Moler and Van Loan, 2003).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve
from numpy.polynomial import chebyshev

from zakai.numerics.trees import Numbers, static
from zakai.numerics.xla import row_times_slice


def _product(a: Array, b: Array) -> Array:
    # Rounding would otherwise make or lose mass, at a rate that doubles with each squaring.
    product = a @ b
    return product * (1 / (product @ np.ones(len(product))))[:, None]


def exponential(generator: Array, most: int, reach: float) -> Array:
    """exp(generator) by halving it until its norm is within `reach`, up to 3, but at most `most` times.

    Six Taylor terms suffice: they are stable for the fastest modes, which die out, and the modes that a mesh resolves
    are hundreds of times slower.
    """
    norm = lax.stop_gradient(abs(generator).sum(1).max())
    halvings = jnp.clip(jnp.ceil(jnp.log2(norm / reach)), 0, most)
    a = generator * 0.5**halvings
    eye = jnp.eye(len(generator))
    square = a @ a
    cube = square @ a
    start = eye + a + square / 2 + cube @ (eye / 6 + a / 24 + square / 120 + cube / 720)

    def step(power: Array, k: Array) -> tuple[Array, None]:
        return lax.cond(k < halvings, lambda: _product(power, power), lambda: power), None

    return lax.scan(step, start, jnp.arange(most))[0]


_POLE, _TERMS = 0.06, 26
_NODES = chebyshev.chebpts1(_TERMS + 1)
_RESOLVENT_SERIES = chebyshev.chebfit(_NODES, np.exp((1 - 2 / (_NODES + 1)) / _POLE), _TERMS)


def act(masses: Array, generator: Array) -> Array:
    """masses @ exp(generator) for one use: a Chebyshev series in (I - γ L)⁻¹, which holds however stiff L is.

    It is right to about 1e-10 for real eigenvalues, and loses accuracy if the law moves by many of its widths.
    """
    factors = lu_factor((jnp.eye(len(masses)) - _POLE * generator).T)

    def shifted(m: Array) -> Array:
        return 2 * lu_solve(factors, m) - m

    def clenshaw(later: tuple[Array, Array], term: Any) -> tuple[tuple[Array, Array], None]:
        return (term * masses + 2 * shifted(later[0]) - later[1], later[0]), None

    series = _RESOLVENT_SERIES / _RESOLVENT_SERIES.sum()
    (first, second), _ = lax.scan(clenshaw, (0 * masses, 0 * masses), series[:0:-1])
    return series[0] * masses + shifted(first) - second


class Matrices(NamedTuple):
    """What an `ExponentialTable` multiplies by, or the cotangent carriers of those: see `times`."""

    generator: Numbers
    tables: Numbers


def _times(masses: Array, carrier: Array, table: Array, index: tuple[Any, ...]) -> tuple[Array, Array]:
    if not index or len(masses) > 80:
        return masses @ table[index], carrier
    return row_times_slice(masses, table, index), carrier


def _times_forward(masses: Array, carrier: Array, table: Array, index: tuple[Any, ...]) -> Any:
    return _times(masses, carrier, table, index), (masses, table, index)


def _times_backward(saved: Any, cotangents: tuple[Array, Array]) -> Any:
    masses, table, index = saved
    pull, carrier = cotangents
    part = masses[:, None] * pull
    if not index:
        return table[index] @ pull, carrier + part, None, None
    start = (*index, 0, 0)
    entry = lax.dynamic_slice(carrier, start, (1, 1, *part.shape))
    carrier = lax.dynamic_update_slice(carrier, entry + part, start)
    return table[index] @ pull, carrier, None, None


_times_in_place = jax.custom_vjp(_times)
_times_in_place.defvjp(_times_forward, _times_backward)


def times(masses: Array, carrier: Array | None, table: Array, index: tuple[Any, ...]) -> tuple[Array, Any]:
    """masses @ table[index], and the `carrier`: a copy of the table that a long loop passes from step to step.

    The table's cotangent goes to the carrier, where each step adds its part in place. Left to itself, reverse mode
    would make and add a whole table of zeros at every step. Under `vmap` there must be no carrier, as each member of
    the batch would have its own.
    """
    return (masses @ table[index], None) if carrier is None else _times_in_place(masses, carrier, table, index)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExponentialTable:
    """The layout of a table of exponentials: how gaps are written in digits. Its matrices are made by `tables`."""

    unit: float
    radix: int = static()
    places: int = static()
    order: int = static()  # Taylor terms for the rest
    reach: float = 1.5  # see `exponential`
    halvings: int = static(default=72)  # the most that exp(unit L) may need

    @property
    def regular(self) -> bool:
        """Whether every gap is one unit, or none."""
        return (self.radix, self.places) == (2, 1)

    def tables(self, generator: Array) -> Array:
        """Places × radix transition matrices or, for regular gaps, the only one."""
        eye = jnp.eye(len(generator))
        base = exponential(self.unit * generator, self.halvings, self.reach)
        if self.regular:
            return base

        def place(base: Array, _: None) -> tuple[Array, Array]:
            return lax.scan(lambda power, _: (_product(power, base), power), eye, length=self.radix)

        return lax.scan(place, base, length=self.places)[1]

    def digits(self, gap: Array) -> tuple[Array, Array]:
        """The digits of a gap, lowest first, and its rest."""
        whole = jnp.round(gap / self.unit)
        shifted = jnp.floor(whole / float(self.radix) ** np.arange(self.places))
        return (shifted % self.radix).astype(int), gap - whole * self.unit

    def roundoff(self, gaps: np.ndarray) -> float:
        """The likely effect on a row's log-likelihood of rests that are too small to be carried."""
        gaps = gaps[gaps > 0]
        rests = 1 - np.round(gaps / self.unit) * self.unit / gaps
        return 0.0 if self.order else 3 * float(np.linalg.norm(rests)) / max(len(gaps), 1)

    def apply(
        self, masses: Array, carrier: Matrices, matrices: Matrices, digits: Array, rest: Array
    ) -> tuple[Array, Matrices]:
        """masses @ exp(gap L), and the carrier to pass to the next call."""
        generator, tables = carrier
        if matrices.tables.ndim == 2:
            moved, tables = times(masses, tables, matrices.tables, ())
            masses = jnp.where(digits[0], moved, masses)
        else:
            for place in range(self.places):
                masses, tables = times(masses, tables, matrices.tables, (jnp.array(place), digits[place]))
        series = masses
        for k in range(self.order, 0, -1):
            change, generator = times(series, generator, matrices.generator, ())
            series = masses + rest / k * change
        return series, Matrices(generator, tables)


def common_unit(gaps: np.ndarray, slack: float) -> float | None:
    """A length of which every gap is a whole multiple, to within the fraction `slack`, and at most 4096 times."""
    distinct = np.unique(gaps[gaps > 0])
    if not distinct.size:
        return 1.0
    unit = distinct[0]
    while unit * 4096 >= distinct[-1]:
        rests = abs(distinct - unit * np.round(distinct / unit))
        off = rests > slack * distinct
        if not off.any():
            return float(gaps.sum() / np.round(gaps / unit).sum())
        # Euclid's step, kept a divisor of the longest gap where it nearly is one, lest rounding errors grow.
        unit = rests[off][0]
        whole = distinct[-1] / round(distinct[-1] / unit)
        unit = whole if abs(whole / unit - 1) < 1e-7 else unit
    return None


def choose_table(gaps: np.ndarray, tol: float, rate: Callable[[], float], coarse: bool) -> ExponentialTable:
    """The cheapest table for these gaps that should move a log-likelihood by well under `tol`.

    `rate` gives the norm of the generator. A `coarse` run makes larger errors in time, so that a check shows them.
    """
    # The series' error is the same on every row, so a long table needs it smaller.
    reach = (3.0 if coarse else 1.5) * min(1, 2000 / len(gaps)) ** (1 / 4)
    if unit := common_unit(gaps, min(1e-9, 1e-3 * tol)):
        count = round(gaps.max() / unit) + 1
        places = max(1, math.ceil(math.log(count, 24)))
        return ExponentialTable(unit, max(2, math.ceil(count ** (1 / places))), places, 0, reach)
    # The rest acts last, on the modes that have outlived the gap, and on rounding errors in all the others.
    norm, moving = rate(), gaps[gaps > 0]
    rates = np.minimum(1 / moving, norm)
    for radix, places, order in ((28, 2, 2), (16, 3, 2), *((16, places, 3) for places in range(4, 20))):
        step = float(gaps.max()) / (radix**places - 1)
        if 3 * np.linalg.norm((step / 2 * rates) ** (order + 1)) < 0.3 * tol and (step * norm) ** order < 1e11 * tol:
            break
    return ExponentialTable(step * (1.07 if coarse else 1), radix, places, order, reach)
