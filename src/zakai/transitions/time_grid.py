"""Steps between the rows of the data: equal ones, or as many as it takes for the dynamics to be smooth in time.

Sampling alone cannot find a narrow pulse. But a pulse is built from smooth parts, as exp(-((t - T) / w)²) is from
t - T, and lies at a root or an extremum of one of them. So steps are first cut at those. Then a step is halved until
a polynomial matches the coefficients on it, also at points that crowd geometrically towards its ends.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from zakai.errors import AccuracyError
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.jaxprs import landmarks
from zakai.numerics.matrices import EPS
from zakai.numerics.trees import PyTree

DEGREE = 7

MOST_STEPS, MOST_STEPS_A_ROW = 200_000, 16
BATCH = 2048

_NODES = (1 + chebyshev.chebpts1(DEGREE + 1)) / 2
_NEAR = 0.13 ** np.arange(1, 19)
# Irregular, so that neither a round number nor a period that divides the step can hide among them.
_FRACTIONS = np.sort([*_NODES, *_NEAR, *(1 - _NEAR), 0.31, 0.47, 0.67])
_AT_NODES = np.searchsorted(_FRACTIONS, _NODES)
_INTERPOLATE = chebyshev.chebvander(2 * _FRACTIONS - 1, DEGREE) @ np.linalg.inv(
    chebyshev.chebvander(2 * _NODES - 1, DEGREE)
)

OverTimes = Callable[[np.ndarray, np.ndarray], Array]
"""From times (n,) and the inputs that hold at them (n, inputs), to numbers (n, any)."""

Sampler = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From times and the steps that they lie in, of one shape, to values along a last axis."""


def most_steps(rows: Steps) -> int:
    """The limit on the steps that following time may take through these rows."""
    return MOST_STEPS + MOST_STEPS_A_ROW * len(rows.t)


def subdivide(rows: Steps, counts: np.ndarray | int) -> Steps:
    """Split each step into that many equal ones. A step with no gap stays whole."""
    pieces = np.where(rows.dt > 0, np.maximum(counts, 1), 1).astype(int)
    parent = np.repeat(np.arange(len(pieces)), pieces)
    gap = (rows.dt / pieces)[parent]
    later = np.cumsum(pieces)[parent] - 1 - np.arange(len(parent))
    return _pieces(rows, parent, rows.t[parent] - later * gap, gap)


def resolve_time(fk: FeynmanKac, rows: Steps, points: np.ndarray, accuracy: float) -> Steps:
    """Insert steps so that on each, drift and diffusion at the states `points` (k × states) are smooth in t.

    Smooth means that a polynomial of degree DEGREE misses a coefficient's integral by no more than `accuracy` times
    the integral of its variation over the original step. Jumps fall exactly on the ends of steps, so a method must
    not sample the coefficients at the very ends. Raises `AccuracyError` beyond `most_steps`.
    """
    points = np.asarray(points, float)
    return cut_where_rough(partial(_landmarks, fk, points[0]), partial(_coefficients, fk, points), rows, accuracy)


def cut_where_rough(landmark_signs: OverTimes, values: OverTimes, rows: Steps, accuracy: float) -> Steps:
    """`resolve_time` for any function of time, given its `values` and its `landmark_signs`."""
    signs, coefficients = _sampler(landmark_signs, rows), _sampler(values, rows)
    parent = np.flatnonzero(rows.dt > 0)
    found = [(np.arange(len(rows.t)), rows.t)]
    room = most_steps(rows) - len(rows.t)

    for start in range(0, len(parent), BATCH):
        steps = parent[start : start + BATCH]
        pieces: tuple[np.ndarray, ...] = steps, rows.t[steps] - rows.dt[steps], rows.t[steps]
        for find_cuts in (partial(_roots, signs), partial(_rough, coefficients, accuracy)):
            done = []
            while len(pieces[0]):
                which, cuts = find_cuts(*pieces)
                found.append((pieces[0][which], cuts))
                if (room := room - len(cuts)) < 0:
                    raise AccuracyError(
                        f"The dynamics vary too fast in time near t = {cuts[0]:.6g}: following them would take more "
                        f"than {most_steps(rows):,} steps. Check the units of time."
                    )
                done.append([np.delete(part, which) for part in pieces])
                pieces = _cut(pieces, which, cuts)
            pieces = tuple(np.concatenate(parts) for parts in zip(*done, strict=True))

    parent, t = (np.concatenate(parts) for parts in zip(*found, strict=True))
    order = np.lexsort((t, parent))
    parent, t = parent[order], t[order]
    opens = np.diff(parent, prepend=-1) > 0
    return _pieces(rows, parent, t, np.where(opens, rows.dt[parent] - (rows.t[parent] - t), np.diff(t, prepend=0)))


def _pieces(rows: Steps, parent: np.ndarray, t: np.ndarray, gap: np.ndarray) -> Steps:
    """Steps that split those of `rows`. The last piece of each stands for it."""
    opens, closes = np.diff(parent, prepend=-1) > 0, np.diff(parent, append=len(rows.t)) > 0
    return Steps(
        t=t,
        dt=gap,
        starts_series=rows.starts_series[parent] & opens,
        is_lead_in=rows.is_lead_in[parent],
        is_row=rows.is_row[parent] & closes,
        y=np.where(closes[:, None], rows.y[parent], np.nan),
        inputs=np.where(closes[:, None], rows.inputs[parent], rows.inputs_during[parent]),
        inputs_during=rows.inputs_during[parent],
        inserted=None if rows.inserted is None else rows.inserted[parent],
    )


def _cut(pieces: tuple[np.ndarray, ...], which: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, ...]:
    """The parts of the pieces `which`, a sorted index with repeats, between their ascending `cuts`."""
    parent, low, high = pieces
    opens, closes = np.diff(which, prepend=-1) > 0, np.diff(which, append=len(parent)) > 0
    before, last = np.where(opens, low[which], np.roll(cuts, 1)), which[closes]
    return np.append(parent[which], parent[last]), np.append(before, cuts[closes]), np.append(cuts, high[last])


def _samples(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Times in each piece, a few roundings clear of its ends, and the size of such a rounding."""
    grain = EPS * np.maximum(abs(low), abs(high))
    inset = np.minimum(4 * grain, (high - low) / 2)
    return (low + inset)[:, None] + (high - low - 2 * inset)[:, None] * _FRACTIONS, grain


def _roots(signs: Sampler, parent: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Between each two samples, the root of one landmark that changes sign there, to the last bit."""
    t, _ = _samples(low, high)
    sign = signs(t, parent[:, None])
    changes = sign[:, :-1] * sign[:, 1:] < 0
    which, cell = np.nonzero(changes.any(2))
    if not len(which):
        return which, np.zeros(0)
    landmark = changes[which, cell].argmax(1)
    left, right, before = t[which, cell], t[which, cell + 1], sign[which, cell, landmark]
    for _ in range(64):
        middle = (left + right) / 2
        same = signs(middle, parent[which])[np.arange(len(which)), landmark] == before
        left, right = np.where(same, middle, left), np.where(same, right, middle)
    return which, right


def _rough(
    coefficients: Sampler, accuracy: float, parent: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The pieces on which the coefficients are not yet polynomials, and their middles."""
    t, grain = _samples(low, high)
    f, length, step = coefficients(t, parent[:, None]), (high - low)[:, None], np.unique_inverse(parent)[1]
    with np.errstate(invalid="ignore", over="ignore"):
        error, variation = abs(f - _INTERPOLATE @ f[:, _AT_NODES]).max(1), np.ptp(f, axis=1)
        # What the nodes see, since a spike at an end would swell the scale by its height times the whole length.
        scale = np.zeros_like(error)
        np.add.at(scale, step, np.nan_to_num(np.ptp(f[:, _AT_NODES], axis=1) * length))
        rounding = 64 * (EPS * abs(f).max(1) * length + grain[:, None] * variation) + np.finfo(float).tiny / EPS
        which = np.flatnonzero((error * length > accuracy * scale[step] + rounding).any(1))
    return which, (low[which] + high[which]) / 2


def _sampler(f: OverTimes, rows: Steps) -> Sampler:
    """Call f(times, held inputs) on batches of one size, so that it compiles once."""

    def sample(t: np.ndarray, steps: np.ndarray) -> np.ndarray:
        times, held = t.ravel(), rows.inputs_during[np.broadcast_to(steps, t.shape).ravel()]
        batches = np.minimum(np.arange(-(-t.size // BATCH) * BATCH), t.size - 1).reshape(-1, BATCH)
        values = np.concatenate([f(times[batch], held[batch]) for batch in batches])
        return values[: t.size].reshape(*t.shape, values.shape[1])

    return sample


def _dynamics(fk: FeynmanKac, t: Array, x: Array, params: Values, inputs: Array) -> Array:
    coefficients = fk.with_params(params).transition(Steps.at(t, inputs)).coefficients(x, t)
    return jnp.concatenate([jnp.ravel(part) for part in coefficients])


@compiled()
def _coefficients(fk: FeynmanKac, points: Array, times: Array, inputs: Array) -> Array:
    def at(t: Array, inputs: Array) -> Array:
        return jax.vmap(lambda x: _dynamics(fk, t, x, fk.params, inputs))(points).ravel()

    return jax.vmap(at)(times, inputs)


@compiled()
def _landmarks(fk: FeynmanKac, x: Array, times: Array, inputs: Array) -> Array:
    return jax.vmap(lambda t, inputs: landmark_signs(partial(_dynamics, fk), t, x, fk.params, inputs))(times, inputs)


def landmark_signs(f: Callable[..., Array], t: Array, *others: PyTree) -> Array:
    """The signs of the landmarks of f(t, *others) in t, and of their slopes."""
    return jnp.sign(jnp.concatenate(jax.jvp(lambda t: landmarks(f)(t, *others), (t,), (jnp.ones_like(t),))))
