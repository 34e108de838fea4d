"""The Kalman (1960) filter: exact for x' = A x + shift + N(0, Q) and y = H x + c + N(0, R).

Observations are made independent and absorbed one at a time (Durbin and Koopman, 2012, section 6.4), so a missing cell
is an observation with h = 0. The covariance does not depend on the observed values, and `covariance` steps it apart:
series that begin with like steps share that work.

Rounding is the only error. The filter estimates it by carrying, beside the mean and the variances, how far it may
have moved them.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint
from zakai.core.kernel import StepInfo
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.matrices import EPS, UDFactor, factorise, root, substitute
from zakai.numerics.trees import Numbers, static
from zakai.numerics.xla import small_matmul
from zakai.solvers.kalman import information
from zakai.solvers.kalman.covariance import (
    Convergence,
    CovarianceUpdate,
    FactoredTransition,
    Observations,
    Precomputed,
    covariance_step,
    step_unless_known,
    step_unless_steady,
)
from zakai.solvers.kalman.gaussian_law import GaussianKernel
from zakai.transitions import affine

ROUNDOFF_MARGIN = 4.0
"""The error floor is this multiple of the first-order effect of one rounding in each quantity."""


class State(NamedTuple):
    """N(mean, covariance.P). Between `predict` and `update` only the mean has moved."""

    mean: Array
    mean_roundoff: Array  # a likely error of the mean, with signs, in units of EPS
    covariance: CovarianceUpdate
    convergence: Convergence | None
    position: Array | None = None  # in `KalmanFilter.shared`, or its length once the series has taken another step


class Snapshot(NamedTuple):
    """The law after a step, and its innovations."""

    mean: Array
    P: UDFactor
    innovation: Array  # (columns,)
    innovation_roundoff: Array
    S: Array  # (columns,) their variances
    S_roundoff: Array
    message: UDFactor | None = None  # the smoother's: what the later rows say of this state, as in `information`


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class KalmanFilter(GaussianKernel[State, Snapshot]):
    """For models that are `linear_gaussian`, with no bounds or periods. All its options but `stages` only save work."""

    stages: int = static(default=affine.STAGES)  # of collocation, if the coefficients vary in time
    settles: bool = static(default=False)  # look for a steady state; needs `gaps` and a fixed H and R
    same_prior: bool = static(default=False)  # every series has the same prior, so compute it once
    gaps: Numbers = None  # every `effective_gap` that occurs, ascending, if the transition depends on nothing else
    usual_gaps: Numbers = None  # with which most series begin; needs `gaps`, `same_prior` and a fixed H and R

    # `prepare` fills these in.
    transitions: FactoredTransition | None = None  # across each of `gaps`
    start: State | None = None  # if `same_prior`
    shared: tuple[Array, CovarianceUpdate] | None = None  # each usual step's kind, and its result with no cell missing

    nudge = 1.0  # a step is linear in the mean

    def prepare(self, params: Values) -> Self:
        kernel = replace(self, fk=self.fk.with_params(params))
        inputs = jnp.zeros(len(self.fk.inputs))

        def across(gap: Array) -> Steps:
            return Steps.at(gap, inputs, dt=gap)._replace(is_row=gap > 0)

        if self.same_prior:
            kernel = replace(kernel, start=kernel.init(across(jnp.zeros(()))))
        if self.gaps is not None:
            gaps = jnp.asarray(self.gaps)
            transitions = jax.vmap(lambda gap: kernel._transition(across(gap)))(gaps)
            kernel = replace(kernel, gaps=gaps, transitions=transitions)
        if self.usual_gaps is not None:
            kernel = replace(kernel, shared=kernel._usual_steps())
        return kernel

    def precompute(self, step: Steps) -> Precomputed:
        observations = _decorrelated(self.fk, step)
        if self.gaps is None:
            transition, kind = self._transition(step), jnp.zeros((), int)
        else:
            transition, kind = self._look_up(effective_gap(self.fk, step))
        after_row = None
        if self.fk.has_after_row:
            B, b = affine.linear_map(partial(self.fk.after_row, step), self.fk.dim)
            applies = step.applies_after_row
            after_row = jnp.where(applies, B, jnp.eye(self.fk.dim)), jnp.where(applies, b, 0)
        return Precomputed(transition, observations, jnp.where(observations.seen.all(), kind, -1), after_row)

    def init(self, step: Steps) -> State:
        if self.start is not None:
            return self.start
        d, m = self.fk.dim, len(self.fk.columns)
        B, mean, cov = affine.prior(self.fk, step)
        covariance = CovarianceUpdate(factorise(cov).map(B), jnp.zeros((m, d)), jnp.ones(m), jnp.zeros(m))
        return State(
            mean=small_matmul(B, mean),
            mean_roundoff=lax.stop_gradient(small_matmul(abs(B), abs(mean))),
            covariance=covariance,
            convergence=Convergence(jnp.int32(-1), jnp.eye(d), jnp.bool_(False)) if self.settles else None,
            position=None if self.usual_gaps is None else jnp.int32(0),
        )

    def predict(self, state: State, precomputed: Precomputed) -> State:
        A, shift, _, roundings = precomputed.transition
        return _move_mean(state, A, shift, roundings)

    def update(self, state: State, precomputed: Precomputed) -> tuple[State, Snapshot]:
        state = self._step_covariance(state, precomputed)
        P, gains, S, S_roundoff = state.covariance
        observations = precomputed.observations.y, precomputed.observations.H, gains
        (mean, roundoff), found = lax.scan(_update_mean, (state.mean, state.mean_roundoff), observations)
        innovation, innovation_roundoff = found
        snapshot = Snapshot(mean, P, innovation, innovation_roundoff, S, S_roundoff)
        return state._replace(mean=mean, mean_roundoff=roundoff), snapshot

    def after_row(self, state: State, precomputed: Precomputed) -> State:
        assert precomputed.after_row is not None
        B, b = precomputed.after_row
        state = _move_mean(state, B, b, 1.0)
        return state._replace(covariance=state.covariance._replace(P=state.covariance.P.map(B)))

    def info(self, snapshot: Snapshot, precomputed: Precomputed) -> StepInfo:
        seen, S = precomputed.observations.seen, snapshot.S
        z2 = snapshot.innovation**2 / S
        loglik = -jnp.where(seen, z2 + jnp.log(2 * np.pi * S), 0).sum() / 2
        z_error2 = (EPS * (snapshot.innovation_roundoff + precomputed.observations.y_roundoff)) ** 2 / S
        errors = jnp.sqrt(z2 * z_error2) + z_error2 + EPS * (1 + z2) * (1 + snapshot.S_roundoff / S)
        error_floor = lax.stop_gradient(ROUNDOFF_MARGIN * jnp.where(seen, errors, 0).sum())
        return StepInfo(loglik, snapshot.mean, root(snapshot.P.var), error_floor)

    def backward_init(self, state: State) -> UDFactor:
        return information.uninformative(self.fk.dim)

    def backward(self, message: UDFactor, snapshots: Snapshot, stored: None, steps: Steps) -> tuple[UDFactor, Snapshot]:
        def back(message: UDFactor, inputs: tuple[Array, Precomputed]) -> tuple[UDFactor, UDFactor]:
            starts_series, (transition, observations, _, after_row) = inputs
            if after_row is not None:
                message = information.through_map(message, *after_row)
            earlier = information.with_observations(message, observations)
            earlier = information.through_noise(earlier, transition.Q)
            earlier = information.through_map(earlier, transition.A, transition.shift)
            return earlier._replace(D=jnp.where(starts_series, 0, earlier.D)), message

        precomputed = jax.vmap(self.precompute)(steps)
        earliest, messages = lax.scan(back, message, (steps.starts_series, precomputed), reverse=True)
        mean, P = jax.vmap(information.posterior)(messages, snapshots.mean, snapshots.P)
        return earliest, snapshots._replace(mean=mean, P=P, message=messages)

    def export(self, state: State) -> Checkpoint:
        return {"mean": state.mean, "axes": state.covariance.P.T, "variances": state.covariance.P.D}

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        mean, variances = checkpoint["mean"], checkpoint["variances"]
        P = UDFactor(checkpoint["axes"], variances, roundoff=variances)
        return state._replace(mean=mean, mean_roundoff=abs(mean), covariance=state.covariance._replace(P=P))

    def for_stream(self, state: State) -> tuple[Self, State]:
        return replace(self, gaps=None, transitions=None, settles=False), state._replace(convergence=None)

    def coordinates(self, state: State) -> Array:
        return state.mean[None]

    def with_coordinates(self, state: State, coordinates: Array) -> State:
        return state._replace(mean=coordinates[0])

    def _transition(self, step: Steps) -> FactoredTransition:
        A, shift, Q = affine.transition(self.fk, step, self.stages)
        roundings = affine.roundings(self.fk, step)
        factor = factorise(Q)
        return FactoredTransition(A, shift, factor._replace(roundoff=roundings * factor.roundoff), roundings)

    def _look_up(self, gap: Array) -> tuple[FactoredTransition, Array]:
        """The transition across a gap, and its place in `gaps`. One that is not there makes the mean NaN."""
        kind = jnp.searchsorted(self.gaps, gap, method="compare_all" if len(self.gaps) <= 16 else "scan_unrolled")
        transition = jax.tree.map(lambda a: a.at[kind].get(mode="promise_in_bounds"), self.transitions)
        return transition._replace(shift=jnp.where(self.gaps[kind] == gap, transition.shift, jnp.nan)), kind

    def _usual_steps(self) -> tuple[Array, CovarianceUpdate]:
        """The value of `shared`."""
        assert self.start is not None
        y, inputs = jnp.zeros(len(self.fk.columns)), jnp.zeros(len(self.fk.inputs))

        def precompute(gap: Array) -> Precomputed:
            # As a lead-in, so that a chain stays where it is across a gap of 0.
            return self.precompute(Steps.at(gap, inputs, y, gap)._replace(is_lead_in=True))

        def advance(P: UDFactor, precomputed: Precomputed) -> tuple[UDFactor, CovarianceUpdate]:
            update = covariance_step(P, precomputed)
            return update.P, update

        P, precomputed = lax.stop_gradient((self.start.covariance.P, jax.vmap(precompute)(self.usual_gaps)))
        return precomputed.kind, lax.scan(advance, P, precomputed)[1]

    def _step_covariance(self, state: State, precomputed: Precomputed) -> State:
        if self.shared is None or state.position is None:
            covariance, convergence = step_unless_steady(state.covariance, state.convergence, precomputed)
            return state._replace(covariance=covariance, convergence=convergence, position=None)
        kind, known = jax.tree.map(lambda a: a.at[state.position].get(mode="clip"), self.shared)
        usual = (precomputed.kind == kind) & (state.position < len(self.usual_gaps))
        covariance, convergence = step_unless_known(usual, known, state.covariance, state.convergence, precomputed)
        position = jnp.where(usual, state.position + 1, len(self.usual_gaps))
        return state._replace(covariance=covariance, convergence=convergence, position=position)


def effective_gap(fk: FeynmanKac, steps: Steps) -> Numbers:
    """The time that the state moves through in each step. For a chain it is 1 or 0."""
    return fk.moves(steps).astype(float) if fk.discrete_time else steps.dt


def _decorrelated(fk: FeynmanKac, step: Steps) -> Observations:
    """The step's observations, each less its regression on the noise of those before it."""
    H, c, R = affine.observation_model(fk, step)
    seen = ~jnp.isnan(step.y)
    y = jnp.where(seen, step.y - c, 0)
    H = jnp.where(seen[:, None], H, 0)
    y_roundoff = lax.stop_gradient(jnp.where(seen, abs(step.y) + abs(c), 0))
    if len(seen) == len(fk.column_groups):
        r = jnp.where(seen, jnp.diag(R), 1)
        return Observations(seen, y, H, r, lax.stop_gradient(r), y_roundoff)
    T, r, r_roundoff = factorise(jnp.where(seen[:, None] & seen, R, jnp.eye(len(seen))))
    both = substitute(T, jnp.column_stack([y, H]), transposed=True)
    # Errors add where the values may cancel.
    y_roundoff = substitute(-abs(lax.stop_gradient(T)), y_roundoff[:, None], transposed=True)[:, 0]
    return Observations(seen, both[:, 0], both[:, 1:], r, r_roundoff, y_roundoff)


def _move_mean(state: State, A: Array, shift: Array, roundings: Array | float) -> State:
    """The mean's error moves with it, and gains a rounding that is independent of the earlier ones."""
    old = small_matmul(A, state.mean_roundoff)
    new = roundings * (small_matmul(abs(A), abs(state.mean)) + abs(shift))
    roundoff = lax.stop_gradient(jnp.copysign(jnp.sqrt(old**2 + new**2), old))
    return state._replace(mean=small_matmul(A, state.mean) + shift, mean_roundoff=roundoff)


def _update_mean(
    before: tuple[Array, Array], observation: tuple[Array, Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Absorb one observation. Returns the mean and the innovation, each with its roundoff."""
    mean, roundoff = before
    y, h, gain = observation
    innovation = y - (h * mean).sum()
    inherited = lax.stop_gradient((h * roundoff).sum())
    fresh = lax.stop_gradient(abs(h * mean).sum())
    after = mean + gain * innovation, lax.stop_gradient(roundoff - gain * inherited)
    return after, (innovation, abs(inherited) + fresh)
