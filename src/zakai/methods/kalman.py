"""The Kalman filter: exact for x' = A x + shift + N(0, Q) and y = H x + c + N(0, R).

Readings are made independent and absorbed one at a time, so a missing cell is a reading with h = 0. Covariances stay
factored (see `numerics.matrices`). The covariance does not depend on the values read: on a stretch of like steps it
converges, and from then on only the mean is computed. Series that begin with like steps share their covariances too.

Rounding is the only error. The filter estimates it by carrying, beside the mean and the variances, how far it may
have moved them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law, MultiNormal, Normal, Point
from zakai.methods import affine, hindsight
from zakai.methods.method import Method, Report, static
from zakai.model.structure import Structure
from zakai.model.table import Rows
from zakai.numerics.matrices import EPS, Factor, add, condition, factorise, product

CAUTION = 4.0
"""The doubt is this multiple of the first-order effect of one rounding in each quantity."""

FORGOTTEN = 1e-10
"""When the filter keeps only this fraction of a change in its mean, it keeps the square of a change in covariance."""


class Move(NamedTuple):
    """x' = A x + shift + N(0, Q)."""

    A: Array
    shift: Array
    Q: Factor
    loss: Array  # roundings in each entry


class Readings(NamedTuple):
    """Independent readings y = H x + N(0, r). One that is missing has y = 0, H = 0 and r = 1."""

    seen: Array
    y: Array
    H: Array
    r: Array
    r_blur: Array
    y_blur: Array


class Terms(NamedTuple):
    """All of a step that does not depend on the law."""

    move: Move
    readings: Readings
    kind: Array  # equal on steps that do the same to the covariance, where that is known
    after: tuple[Array, Array] | None  # `after_row`'s slope and intercept


class Spread(NamedTuple):
    """The covariance after a step's readings, and for each reading its gain and its predictive variance."""

    P: Factor
    gains: Array
    S: Array
    S_blur: Array


class Memory(NamedTuple):
    """How near a stretch of like steps has brought the covariance to its limit."""

    kind: Array
    kept: Array  # the derivative of the mean in the mean at the start of the stretch
    settled: Array


class State(NamedTuple):
    """N(mean, spread.P). Between `predict` and `update` only the mean has moved."""

    mean: Array
    mean_blur: Array  # a likely error of the mean, with signs, in units of EPS
    spread: Spread
    memory: Memory | None
    age: Array | None = None  # steps taken along `Kalman.track`, or its length once the series has left it


class Note(NamedTuple):
    """The law after a step, and its innovations."""

    mean: Array
    P: Factor
    innovation: Array
    innovation_blur: Array
    S: Array
    S_blur: Array
    later: Factor | None = None  # the smoother's: what the later rows say of this state, as in `hindsight`


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Kalman(Method):
    """For models that are `linear_gaussian`, with no bounds or periods."""

    structure: Structure = static()
    stages: int = static(default=affine.STAGES)
    settles: bool = static(default=False)  # look for stretches of like steps; needs `gaps` and a fixed H and R
    same_prior: bool = static(default=False)  # every series has the same prior, so compute it once
    gaps: Any = None  # every gap that occurs, ascending, if the transition depends on nothing else
    moves: Move | None = None  # across each of `gaps`
    start: State | None = None
    usual: Any = None  # the gaps with which most series begin; needs `gaps`, `same_prior` and a fixed H and R
    track: tuple[Array, Spread] | None = None  # each such step's kind, and what it leaves if no reading is missing

    def prepare(self, params: Mapping[str, Array]) -> Self:
        bound, nothing = replace(self, params=params), jnp.zeros(len(self.system.inputs))

        def step(gap: Array) -> Rows:
            return Rows(gap, gap, False, False, gap > 0, None, nothing, nothing)

        if self.same_prior:
            bound = replace(bound, start=bound.init(step(jnp.zeros(()))))
        if self.gaps is not None:
            gaps = jnp.asarray(self.gaps)
            bound = replace(bound, gaps=gaps, moves=jax.vmap(lambda gap: bound._move(step(gap)))(gaps))
        return bound if self.usual is None else replace(bound, track=bound._track())

    def terms(self, row: Rows) -> Terms:
        system, values = self.system, self.system.values(self.params or {}, row.inputs)
        readings = self._readings(row, values)
        if self.gaps is None:
            move, kind = self._move(row), jnp.zeros((), int)
        else:
            gap = row.gap if system.next is None else affine.chain_moves(row).astype(float)
            kind = jnp.searchsorted(self.gaps, gap, method="compare_all" if len(self.gaps) <= 16 else "scan_unrolled")
            move = jax.tree.map(lambda a: a.at[kind].get(mode="promise_in_bounds"), self.moves)
            move = move._replace(shift=jnp.where(self.gaps[kind] == gap, move.shift, jnp.nan))
        after = None
        if (jump := system.after_row) is not None:
            B, b = affine.linear_map(lambda x: jump(x, row.t, values), system.dim)
            after = jnp.where(row.jumps, B, jnp.eye(system.dim)), jnp.where(row.jumps, b, 0)
        return Terms(move, readings, jnp.where(readings.seen.all(), kind, -1), after)

    def init(self, row: Rows) -> State:
        if self.start is not None:
            return self.start
        d, m = self.system.dim, len(self.system.columns)
        B, mean, cov = affine.prior(self.system, self.structure, self.params or {}, row)
        spread = Spread(factorise(cov).map(B), jnp.zeros((m, d)), jnp.ones(m), jnp.zeros(m))
        memory = Memory(jnp.int32(-1), jnp.eye(d), jnp.bool_(False)) if self.settles else None
        age = None if self.usual is None else jnp.int32(0)
        return State(product(B, mean), lax.stop_gradient(product(abs(B), abs(mean))), spread, memory, age)

    def lanes(self, cpu: bool) -> int:
        return 1 if cpu else 4096

    def predict(self, state: State, terms: Terms) -> State:
        A, shift, _, loss = terms.move
        return _carry(state, A, shift, loss)

    def update(self, state: State, terms: Terms) -> tuple[State, Note]:
        if self.track is None or state.age is None:
            (spread, memory), age = _advance(state.spread, state.memory, terms), None
        else:
            kind, known = jax.tree.map(lambda a: a.at[state.age].get(mode="clip"), self.track)
            on = (terms.kind == kind) & (state.age < len(self.usual))
            spread, memory = _known(on, known, state.spread, state.memory, terms)
            age = jnp.where(on, state.age + 1, len(self.usual))

        def absorb(means: tuple[Array, Array], reading: tuple[Array, Array, Array]) -> tuple[tuple, tuple]:
            (mean, blur), (y, h, gain) = means, reading
            innovation, error = y - (h * mean).sum(), lax.stop_gradient((h * blur).sum())
            fresh = lax.stop_gradient(abs(h * mean).sum())
            return (mean + gain * innovation, lax.stop_gradient(blur - gain * error)), (innovation, abs(error) + fresh)

        readings = terms.readings.y, terms.readings.H, spread.gains
        count = len(spread.gains)
        if count == 1 and (self.settles or self.usual is not None):
            # XLA makes one kernel of the whole sweep, ten times faster, only if a loop is left outside the conds.
            readings = jax.tree.map(lambda a: jnp.concatenate([a, jnp.zeros_like(a)]), readings)
        (mean, blur), found = lax.scan(absorb, (state.mean, state.mean_blur), readings)
        innovation, slip = (a[:count] for a in found)
        return State(mean, blur, spread, memory, age), Note(mean, spread.P, innovation, slip, spread.S, spread.S_blur)

    def after_row(self, state: State, terms: Terms) -> State:
        assert terms.after is not None
        B, b = terms.after
        return _carry(state, B, b, 1.0)._replace(spread=state.spread._replace(P=state.spread.P.map(B)))

    def report(self, note: Note, terms: Terms) -> Report:
        seen, var = terms.readings.seen, note.P.var
        z2, log = note.innovation**2 / note.S, jnp.log(2 * np.pi * note.S)
        loglik = -jnp.where(seen, z2 + log, 0).sum() / 2
        slip2 = (EPS * (note.innovation_blur + terms.readings.y_blur)) ** 2 / note.S
        doubt = jnp.sqrt(z2 * slip2) + slip2 + EPS * (1 + z2) * (1 + note.S_blur / note.S)
        sd = jnp.where(var == 0, 0, jnp.sqrt(jnp.where(var == 0, 1, var)))
        return Report(loglik, note.mean, sd, lax.stop_gradient(CAUTION * jnp.where(seen, doubt, 0).sum()))

    def silence(self, state: State) -> Factor:
        return hindsight.silence(self.system.dim)

    def recall(self, later: Factor, notes: Note, memo: None, rows: Rows) -> tuple[Factor, Note]:
        def step(later: Factor, inputs: tuple[Array, Terms]) -> tuple[Factor, Factor]:
            first, terms = inputs
            if terms.after is not None:
                later = hindsight.through(later, *terms.after)
            both = hindsight.joined(later, terms.readings.H, terms.readings.y, terms.readings.r)
            earlier = hindsight.through(hindsight.blurred(both, terms.move.Q), terms.move.A, terms.move.shift)
            return earlier._replace(D=jnp.where(first, 0, earlier.D)), later

        earlier, laters = lax.scan(step, later, (rows.first, jax.vmap(self.terms)(rows)), reverse=True)
        mean, P = jax.vmap(hindsight.given)(laters, notes.mean, notes.P)
        return earlier, notes._replace(mean=mean, P=P, later=laters)

    def bridge(self, note: Note, row: Rows, x: Array, noise: Array) -> tuple[Array, Array]:
        """Draw a step of a path given all rows, from a smoothed note, the state before and standard normal noise.

        Returns the state, and the state once `after_row` has applied.
        """
        assert note.later is not None
        (A, shift, Q, _), readings, _, after = self.terms(row)
        both = hindsight.joined(note.later, readings.H, readings.y, readings.r)
        onward = hindsight.given(both, product(A, x) + shift, Q)
        mean, P = jax.tree.map(partial(jnp.where, row.first), (note.mean, note.P), onward)
        x = mean + (jnp.sqrt(P.D) * noise) @ P.T
        return x, x if after is None else product(after[0], x) + after[1]

    def law(self, note: Note) -> Law:
        if not note.P.D.any():
            return Point(note.mean.squeeze())
        if self.system.dim == 1:
            return Normal(note.mean[0], np.sqrt(note.P.var[0]))
        return MultiNormal(note.mean, note.P.cov)

    def quantiles(self, notes: Note, levels: np.ndarray) -> np.ndarray:
        return notes.mean[..., None] + np.sqrt(notes.P.var)[..., None] * np.vectorize(NormalDist().inv_cdf)(levels)

    def _track(self) -> tuple[Array, Spread]:
        assert self.start is not None
        y, inputs = jnp.zeros(len(self.system.columns)), jnp.zeros(len(self.system.inputs))
        terms = jax.vmap(lambda gap: self.terms(Rows(gap, gap, False, True, True, y, inputs, inputs)))(self.usual)
        P, terms = lax.stop_gradient((self.start.spread.P, terms))
        return terms.kind, lax.scan(lambda P, terms: ((spread := _spread(P, terms)).P, spread), P, terms)[1]

    def _move(self, row: Rows) -> Move:
        params = self.params or {}
        A, shift, Q = affine.transition(self.system, self.structure, params, row, self.stages)
        loss, factor = affine.roundings(self.system, self.structure, params, row), factorise(Q)
        return Move(A, shift, factor._replace(blur=loss * factor.blur), loss)

    def _readings(self, row: Rows, values: Mapping[str, Array]) -> Readings:
        H, c, R = affine.sensor(self.system, row.t, values)
        seen = ~jnp.isnan(row.y)
        y, H = jnp.where(seen, row.y - c, 0), jnp.where(seen[:, None], H, 0)
        y_blur = lax.stop_gradient(jnp.where(seen, abs(row.y) + abs(c), 0))
        if len(seen) == len(self.system.observations):
            r = jnp.where(seen, jnp.diag(R), 1)
            return Readings(seen, y, H, r, lax.stop_gradient(r), y_blur)

        def eliminate(rest: tuple[Array, Array, Array], step: tuple[Array, Array]) -> tuple[tuple, None]:
            (y, H, blur), (j, line) = rest, step
            return (y - line * y[j], H - line[:, None] * H[j], lax.stop_gradient(blur + abs(line) * blur[j])), None

        T, r, r_blur = factorise(jnp.where(seen[:, None] & seen, R, jnp.eye(len(seen))))
        y, H, y_blur = lax.scan(eliminate, (y, H, y_blur), (jnp.arange(len(seen)), jnp.triu(T, 1)))[0]
        return Readings(seen, y, H, r, r_blur, y_blur)


def _carry(state: State, A: Array, shift: Array, loss: Array | float) -> State:
    """Move the mean. Its error moves too, and gains a rounding that is independent of the earlier ones."""
    old, new = product(A, state.mean_blur), loss * (product(abs(A), abs(state.mean)) + abs(shift))
    blur = lax.stop_gradient(jnp.copysign(jnp.sqrt(old**2 + new**2), old))
    return state._replace(mean=product(A, state.mean) + shift, mean_blur=blur)


def _spread(P: Factor, terms: Terms) -> Spread:
    """The covariance's whole step."""

    def absorb(P: Factor, reading: tuple[Array, Array, Array]) -> tuple[Factor, list[Array]]:
        P, *found = condition(P, *reading)
        return P, found

    readings = terms.readings
    P, found = lax.scan(absorb, add(P.map(terms.move.A), terms.move.Q), (readings.H, readings.r, readings.r_blur))
    return Spread(P, *found)


# Recomputing a step is cheaper than storing its many small intermediates for the gradient.
@partial(jax.checkpoint, prevent_cse=False)
def _advance(spread: Spread, memory: Memory | None, terms: Terms) -> tuple[Spread, Memory | None]:
    """`_spread`, unless it would change nothing.

    It is not enough that the covariance has stopped moving, which it may do by coincidence while its derivatives
    still move. The filter must also have forgotten the start of the stretch.
    """
    if memory is None:
        return _spread(spread.P, terms), None
    alike = (terms.kind == memory.kind) & (terms.kind >= 0)

    def work() -> tuple[Spread, Memory]:
        new = _spread(spread.P, terms)

        def absorb(kept: Array, reading: tuple[Array, Array]) -> tuple[Array, None]:
            h, gain = reading
            return kept - gain[:, None] * product(kept.T, h), None

        A, H, gains, before, var = lax.stop_gradient(
            (terms.move.A, terms.readings.H, new.gains, spread.P.var, new.P.var)
        )
        kept = lax.scan(absorb, product(A, memory.kept), (H, gains))[0]
        kept = jnp.where(alike & (abs(var - before) <= 1e-6 * var).all(), kept, jnp.eye(len(kept)))
        return new, Memory(terms.kind, kept, (kept**2 * var < FORGOTTEN**2 * var[:, None]).all())

    return lax.cond(alike & memory.settled, lambda: (spread, memory), work)


@jax.custom_jvp
def _known(on: Array, known: Spread, *step: Any) -> tuple[Spread, Memory | None]:
    """`_advance`, whose result is `known` if the series is `on` the track."""
    return lax.cond(on, lambda _, memory, __: (known, memory), _advance, *step)


@_known.defjvp
def _(primals: Any, tangents: Any) -> Any:
    # Taking the step costs less than adding to the derivative of a whole track.
    return jax.jvp(_advance, primals[2:], tangents[2:])
