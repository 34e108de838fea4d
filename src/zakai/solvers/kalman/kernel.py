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
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint
from zakai.core.kernel import StepInfo
from zakai.model.table import Steps
from zakai.numerics.matrices import EPS, UDFactor, add, condition, factorise
from zakai.numerics.trees import static
from zakai.numerics.xla import at_least_two, small_matmul
from zakai.solvers.kalman import information
from zakai.solvers.kalman.gaussian_law import GaussianKernel
from zakai.transitions import affine

CAUTION = 4.0
"""The doubt is this multiple of the first-order effect of one rounding in each quantity."""

FORGOTTEN = 1e-10
"""When the filter keeps only this fraction of a change in its mean, it keeps the square of a change in covariance."""


class Move(NamedTuple):
    """x' = A x + shift + N(0, Q)."""

    A: Array
    shift: Array
    Q: UDFactor
    loss: Array  # roundings in each entry


class Readings(NamedTuple):
    """Independent readings y = H x + N(0, r). One that is missing has y = 0, H = 0 and r = 1."""

    seen: Array
    y: Array
    H: Array
    r: Array
    r_blur: Array
    y_blur: Array


class Precomputed(NamedTuple):
    """All of a step that does not depend on the law."""

    move: Move
    readings: Readings
    kind: Array  # equal on steps that do the same to the covariance, where that is known
    after: tuple[Array, Array] | None  # `after_row`'s slope and intercept


class Spread(NamedTuple):
    """The covariance after a step's readings, and for each reading its gain and its predictive variance."""

    P: UDFactor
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
    age: Array | None = None  # steps taken along `KalmanFilter.track`, or its length once the series has left it


class Snapshot(NamedTuple):
    """The law after a step, and its innovations."""

    mean: Array
    P: UDFactor
    innovation: Array
    innovation_blur: Array
    S: Array
    S_blur: Array
    later: UDFactor | None = None  # the smoother's: what the later rows say of this state, as in `hindsight`


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class KalmanFilter(GaussianKernel[State, Snapshot]):
    """For models that are `linear_gaussian`, with no bounds or periods."""

    stages: int = static(default=affine.STAGES)
    settles: bool = static(default=False)  # look for stretches of like steps; needs `gaps` and a fixed H and R
    same_prior: bool = static(default=False)  # every series has the same prior, so compute it once
    gaps: Any = None  # every gap that occurs, ascending, if the transition depends on nothing else
    moves: Move | None = None  # across each of `gaps`
    start: State | None = None
    usual: Any = None  # the gaps with which most series begin; needs `gaps`, `same_prior` and a fixed H and R
    track: tuple[Array, Spread] | None = None  # each such step's kind, and what it leaves if no reading is missing

    nudge = 1.0  # a step is linear in the mean

    def prepare(self, params: Mapping[str, Array]) -> Self:
        bound, nothing = replace(self, fk=self.fk.with_params(params)), jnp.zeros(len(self.fk.inputs))

        def step(gap: Array) -> Steps:
            return Steps(gap, gap, False, False, gap > 0, None, nothing, nothing)

        if self.same_prior:
            bound = replace(bound, start=bound.init(step(jnp.zeros(()))))
        if self.gaps is not None:
            gaps = jnp.asarray(self.gaps)
            bound = replace(bound, gaps=gaps, moves=jax.vmap(lambda gap: bound._move(step(gap)))(gaps))
        return bound if self.usual is None else replace(bound, track=bound._track())

    def precompute(self, row: Steps) -> Precomputed:
        readings = self._readings(row)
        if self.gaps is None:
            move, kind = self._move(row), jnp.zeros((), int)
        else:
            gap = row.dt if not self.fk.discrete_time else self.fk.moves(row).astype(float)
            kind = jnp.searchsorted(self.gaps, gap, method="compare_all" if len(self.gaps) <= 16 else "scan_unrolled")
            move = jax.tree.map(lambda a: a.at[kind].get(mode="promise_in_bounds"), self.moves)
            move = move._replace(shift=jnp.where(self.gaps[kind] == gap, move.shift, jnp.nan))
        after = None
        if self.fk.has_after_row:
            B, b = affine.linear_map(partial(self.fk.after_row, row), self.fk.dim)
            after = jnp.where(row.applies_after_row, B, jnp.eye(self.fk.dim)), jnp.where(row.applies_after_row, b, 0)
        return Precomputed(move, readings, jnp.where(readings.seen.all(), kind, -1), after)

    def init(self, row: Steps) -> State:
        if self.start is not None:
            return self.start
        d, m = self.fk.dim, len(self.fk.columns)
        B, mean, cov = affine.prior(self.fk, row)
        spread = Spread(factorise(cov).map(B), jnp.zeros((m, d)), jnp.ones(m), jnp.zeros(m))
        memory = Memory(jnp.int32(-1), jnp.eye(d), jnp.bool_(False)) if self.settles else None
        age = None if self.usual is None else jnp.int32(0)
        return State(small_matmul(B, mean), lax.stop_gradient(small_matmul(abs(B), abs(mean))), spread, memory, age)

    def predict(self, state: State, precomputed: Precomputed) -> State:
        A, shift, _, loss = precomputed.move
        return _carry(state, A, shift, loss)

    def update(self, state: State, precomputed: Precomputed) -> tuple[State, Snapshot]:
        if self.track is None or state.age is None:
            (spread, memory), age = _advance(state.spread, state.memory, precomputed), None
        else:
            kind, known = jax.tree.map(lambda a: a.at[state.age].get(mode="clip"), self.track)
            on = (precomputed.kind == kind) & (state.age < len(self.usual))
            spread, memory = _known(on, known, state.spread, state.memory, precomputed)
            age = jnp.where(on, state.age + 1, len(self.usual))

        def absorb(means: tuple[Array, Array], reading: tuple[Array, Array, Array]) -> tuple[tuple, tuple]:
            (mean, blur), (y, h, gain) = means, reading
            innovation, error = y - (h * mean).sum(), lax.stop_gradient((h * blur).sum())
            fresh = lax.stop_gradient(abs(h * mean).sum())
            return (mean + gain * innovation, lax.stop_gradient(blur - gain * error)), (innovation, abs(error) + fresh)

        readings = precomputed.readings.y, precomputed.readings.H, spread.gains
        count = len(spread.gains)
        if count == 1 and (self.settles or self.usual is not None):
            readings = at_least_two(readings)
        (mean, blur), found = lax.scan(absorb, (state.mean, state.mean_blur), readings)
        innovation, slip = (a[:count] for a in found)
        return State(mean, blur, spread, memory, age), Snapshot(
            mean, spread.P, innovation, slip, spread.S, spread.S_blur
        )

    def after_row(self, state: State, precomputed: Precomputed) -> State:
        assert precomputed.after is not None
        B, b = precomputed.after
        return _carry(state, B, b, 1.0)._replace(spread=state.spread._replace(P=state.spread.P.map(B)))

    def info(self, snapshot: Snapshot, precomputed: Precomputed) -> StepInfo:
        seen, var = precomputed.readings.seen, snapshot.P.var
        z2, log = snapshot.innovation**2 / snapshot.S, jnp.log(2 * np.pi * snapshot.S)
        loglik = -jnp.where(seen, z2 + log, 0).sum() / 2
        slip2 = (EPS * (snapshot.innovation_blur + precomputed.readings.y_blur)) ** 2 / snapshot.S
        error_floor = jnp.sqrt(z2 * slip2) + slip2 + EPS * (1 + z2) * (1 + snapshot.S_blur / snapshot.S)
        sd = jnp.where(var == 0, 0, jnp.sqrt(jnp.where(var == 0, 1, var)))
        return StepInfo(loglik, snapshot.mean, sd, lax.stop_gradient(CAUTION * jnp.where(seen, error_floor, 0).sum()))

    def backward_init(self, state: State) -> UDFactor:
        return information.backward_init(self.fk.dim)

    def backward(self, later: UDFactor, snapshots: Snapshot, memo: None, rows: Steps) -> tuple[UDFactor, Snapshot]:
        def step(later: UDFactor, inputs: tuple[Array, Precomputed]) -> tuple[UDFactor, UDFactor]:
            first, precomputed = inputs
            if precomputed.after is not None:
                later = information.through(later, *precomputed.after)
            both = information.joined(later, precomputed.readings.H, precomputed.readings.y, precomputed.readings.r)
            earlier = information.through(
                information.blurred(both, precomputed.move.Q), precomputed.move.A, precomputed.move.shift
            )
            return earlier._replace(D=jnp.where(first, 0, earlier.D)), later

        earlier, laters = lax.scan(step, later, (rows.starts_series, jax.vmap(self.precompute)(rows)), reverse=True)
        mean, P = jax.vmap(information.given)(laters, snapshots.mean, snapshots.P)
        return earlier, snapshots._replace(mean=mean, P=P, later=laters)

    def bridge(self, snapshot: Snapshot, row: Steps, x: Array, noise: Array) -> tuple[Array, Array]:
        """Draw a step of a path given all rows, from a smoothed note, the state before and standard normal noise.

        Returns the state, and the state once `after_row` has applied.
        """
        assert snapshot.later is not None
        (A, shift, Q, _), readings, _, after = self.precompute(row)
        both = information.joined(snapshot.later, readings.H, readings.y, readings.r)
        onward = information.given(both, small_matmul(A, x) + shift, Q)
        mean, P = jax.tree.map(partial(jnp.where, row.starts_series), (snapshot.mean, snapshot.P), onward)
        x = mean + (jnp.sqrt(P.D) * noise) @ P.T
        return x, x if after is None else small_matmul(after[0], x) + after[1]

    def export(self, state: State) -> Checkpoint:
        return {"mean": state.mean, "axes": state.spread.P.T, "variances": state.spread.P.D}

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        mean, variances = checkpoint["mean"], checkpoint["variances"]
        P = UDFactor(checkpoint["axes"], variances, variances)
        return state._replace(mean=mean, mean_blur=abs(mean), spread=state.spread._replace(P=P))

    def for_stream(self, state: State) -> tuple[Self, State]:
        return replace(self, gaps=None, moves=None, settles=False), state._replace(memory=None)

    def coordinates(self, state: State) -> Array:
        return state.mean[None]

    def with_coordinates(self, state: State, coordinates: Array) -> State:
        return state._replace(mean=coordinates[0])

    def _track(self) -> tuple[Array, Spread]:
        assert self.start is not None
        y, inputs = jnp.zeros(len(self.fk.columns)), jnp.zeros(len(self.fk.inputs))
        precomputed = jax.vmap(lambda gap: self.precompute(Steps(gap, gap, False, True, True, y, inputs, inputs)))(
            self.usual
        )
        P, precomputed = lax.stop_gradient((self.start.spread.P, precomputed))
        return precomputed.kind, lax.scan(
            lambda P, precomputed: ((spread := _spread(P, precomputed)).P, spread), P, precomputed
        )[1]

    def _move(self, row: Steps) -> Move:
        A, shift, Q = affine.transition(self.fk, row, self.stages)
        loss, factor = affine.roundings(self.fk, row), factorise(Q)
        return Move(A, shift, factor._replace(blur=loss * factor.blur), loss)

    def _readings(self, row: Steps) -> Readings:
        H, c, R = affine.observation_model(self.fk, row)
        seen = ~jnp.isnan(row.y)
        y, H = jnp.where(seen, row.y - c, 0), jnp.where(seen[:, None], H, 0)
        y_blur = lax.stop_gradient(jnp.where(seen, abs(row.y) + abs(c), 0))
        if len(seen) == len(self.fk.column_groups):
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
    old, new = small_matmul(A, state.mean_blur), loss * (small_matmul(abs(A), abs(state.mean)) + abs(shift))
    blur = lax.stop_gradient(jnp.copysign(jnp.sqrt(old**2 + new**2), old))
    return state._replace(mean=small_matmul(A, state.mean) + shift, mean_blur=blur)


def _spread(P: UDFactor, precomputed: Precomputed) -> Spread:
    """The covariance's whole step."""

    def absorb(P: UDFactor, reading: tuple[Array, Array, Array]) -> tuple[UDFactor, list[Array]]:
        P, *found = condition(P, *reading)
        return P, found

    readings = precomputed.readings
    P, found = lax.scan(
        absorb, add(P.map(precomputed.move.A), precomputed.move.Q), (readings.H, readings.r, readings.r_blur)
    )
    return Spread(P, *found)


# Recomputing a step is cheaper than storing its many small intermediates for the gradient.
@partial(jax.checkpoint, prevent_cse=False)
def _advance(spread: Spread, memory: Memory | None, precomputed: Precomputed) -> tuple[Spread, Memory | None]:
    """`_spread`, unless it would change nothing.

    It is not enough that the covariance has stopped moving, which it may do by coincidence while its derivatives
    still move. The filter must also have forgotten the start of the stretch.
    """
    if memory is None:
        return _spread(spread.P, precomputed), None
    alike = (precomputed.kind == memory.kind) & (precomputed.kind >= 0)

    def work() -> tuple[Spread, Memory]:
        new = _spread(spread.P, precomputed)

        def absorb(kept: Array, reading: tuple[Array, Array]) -> tuple[Array, None]:
            h, gain = reading
            return kept - gain[:, None] * small_matmul(kept.T, h), None

        A, H, gains, before, var = lax.stop_gradient(
            (precomputed.move.A, precomputed.readings.H, new.gains, spread.P.var, new.P.var)
        )
        kept = lax.scan(absorb, small_matmul(A, memory.kept), (H, gains))[0]
        kept = jnp.where(alike & (abs(var - before) <= 1e-6 * var).all(), kept, jnp.eye(len(kept)))
        return new, Memory(precomputed.kind, kept, (kept**2 * var < FORGOTTEN**2 * var[:, None]).all())

    return lax.cond(alike & memory.settled, lambda: (spread, memory), work)


@jax.custom_jvp
def _known(on: Array, known: Spread, *step: Any) -> tuple[Spread, Memory | None]:
    """`_advance`, whose result is `known` if the series is `on` the track."""
    return lax.cond(on, lambda _, memory, __: (known, memory), _advance, *step)


@_known.defjvp
def _(primals: Any, tangents: Any) -> Any:
    # Taking the step costs less than adding to the derivative of a whole track.
    return jax.jvp(_advance, primals[2:], tangents[2:])
