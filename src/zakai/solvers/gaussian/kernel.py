"""One Gaussian, moved and weighted through affine stand-ins for the model, and Rauch, Tung and Striebel's smoother.

The three filters differ only in their `Rule`: the tangent, the unscented rule, or one that is accurate.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint
from zakai.core.kernel import StepInfo
from zakai.laws.moments import mean_and_cov
from zakai.model.table import Steps
from zakai.numerics.cubature import TANGENT, cloud
from zakai.numerics.matrices import EPS, UDFactor, add, dense, modified_cholesky, parts, root, substitute
from zakai.numerics.trees import static
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.initial import start
from zakai.solvers.gaussian.linearise import Normal, regress
from zakai.solvers.gaussian.moment_ode import Crossing, MomentODE
from zakai.solvers.gaussian.update import MeasurementUpdate, Weighted
from zakai.solvers.kalman.gaussian_law import GaussianKernel
from zakai.solvers.kalman.kernel import KalmanFilter
from zakai.transitions import affine


class Link(NamedTuple):
    """The stand-in for all that has happened since the step before was read: x' - m' = A (x - m) + N(0, Q)."""

    A: Array
    Q: Array

    def then(self, A: Array, Q: Array) -> "Link":
        return Link(small_matmul(A, self.A), small_matmul(A, small_matmul(self.Q, A.T)) + Q)

    def reversed(self, P: UDFactor) -> tuple[Array, UDFactor]:
        """For an x of covariance P, the gain and the covariance in x - m = gain (x' - m') + noise.

        They come from factorising the joint law of x' and x, which inverts nothing that may be singular.
        """
        noise, d = modified_cholesky(self.Q), len(P.D)
        T, D, _ = add(
            parts(jnp.concatenate([small_matmul(P.T, self.A.T), P.T], 1), P.D),
            parts(jnp.concatenate([noise.T, 0 * P.T], 1), noise.D),
        )
        return substitute(T[:d, :d], T[:d, d:]).T, parts(T[d:, d:], D[d:])


class State(NamedTuple):
    law: Normal
    stride: Array
    link: Link | None = None  # between rows, only that of `after_row`
    effort: tuple[Array, Array] | None = None  # between `predict` and `update`: steps, and the residual's integral


class Snapshot(NamedTuple):
    """The law after a step. Given the next step's state x', a smoothed state is mean + gain (x' - mean') + rest."""

    mean: Array
    P: UDFactor
    predicted: Normal
    link: Link
    evidence: Weighted
    steps: Array
    bound: Array
    gain: Array | None = None
    rest: UDFactor | None = None


class Later(NamedTuple):
    """The next step's link, and its smoothed law with the mean measured from the predicted one."""

    link: Link
    law: Normal


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GaussianFilter(GaussianKernel[State, Snapshot]):
    motion: MomentODE = static()
    sensors: MeasurementUpdate = static()
    accuracy: Any = 1e-6  # of each step, in sds

    nudge = 1e-5

    @property
    def exact(self) -> bool:
        """Whether every gap has a transition in closed form."""
        structure, sde = self.motion.structure, not self.fk.discrete_time
        return sde and structure.affine_transition and not (structure.time_dependent or self.motion.space.bounded.any())

    def precompute(self, row: Steps) -> tuple[Steps, affine.LinearGaussian | None]:
        return row, affine.transition(self.fk, row) if self.exact else None

    def init(self, row: Steps) -> State:
        law, d = start(self.motion, self.params, row), self.fk.dim
        link = None if not self.fk.has_after_row else Link(jnp.eye(d), jnp.zeros((d, d)))
        return State(Normal(law.mean, parts(law.P.T, law.P.D)), jnp.array(np.inf, float), link)

    def predict(self, state: State, precomputed: tuple[Steps, Any]) -> State:
        (row, move), law = precomputed, state.law
        values = self.system.values(self.params, row.inputs_during)
        if (chain := self.system.next) is not None:
            found, slopes = self._push(law, lambda x: mean_and_cov(chain(x, row.start, values)), self.fk.moves(row))
        else:
            if self.exact:
                found = Crossing(small_matmul(move.A, law.mean) + move.shift, move.A, move.Q)
            else:
                found = self.motion.cross(law, row, values, self.accuracy, state.stride)
            slopes = small_matmul(law.P.T, found.A.T)
        link = Link(found.A, dense(found.Q))
        link = link if state.link is None else state.link.then(*link)
        effort = jnp.asarray(found.steps, int), jnp.asarray(found.bound, float)
        return State(self._moved(law, found, slopes), jnp.asarray(found.stride, float), link, effort)

    def update(self, state: State, precomputed: tuple[Steps, Any]) -> tuple[State, Snapshot]:
        assert state.link is not None and state.effort is not None
        found = self.sensors.absorb(state.law, precomputed[0], self.params)
        mean, P = self._confined(state.law.mean + found.shift), found.P
        snapshot = Snapshot(mean, P, state.law, state.link, found._replace(P=None), *state.effort)
        return State(Normal(mean, P), state.stride), snapshot

    def after_row(self, state: State, precomputed: tuple[Steps, Any]) -> State:
        row, jump, d = precomputed[0], self.system.after_row, self.fk.dim
        assert jump is not None
        values, linear = self.system.values(self.params, row.inputs), self.motion.structure.affine_after_row
        kernel = replace(self, motion=replace(self.motion, rule=TANGENT)) if linear else self
        found, slopes = kernel._push(state.law, lambda x: (jump(x, row.t, values), jnp.zeros(d)), row.applies_after_row)
        return State(self._moved(state.law, found, slopes), state.stride, Link(found.A, dense(found.Q)))

    def info(self, snapshot: Snapshot, precomputed: tuple[Steps, Any]) -> StepInfo:
        gap, sd = precomputed[0].dt, root(snapshot.P.var)
        loglik = jnp.where(jnp.isnan(precomputed[0].y).all(), 0, snapshot.evidence.loglik)
        loglik = jnp.where(jnp.isfinite(snapshot.mean + sd).all(), loglik, jnp.nan)
        extra = residuals(snapshot.bound, gap) if self.motion.squares else ()
        return StepInfo(loglik, snapshot.mean, sd, lax.stop_gradient(16 * EPS * (1 + abs(loglik))), extra)

    def backward_init(self, state: State | None) -> Later:
        d = self.fk.dim
        return Later(Link(jnp.zeros((d, d)), jnp.eye(d)), Normal(jnp.zeros(d), parts(jnp.eye(d), jnp.zeros(d))))

    def backward(self, later: Later, snapshots: Snapshot, memo: None, rows: Steps) -> tuple[Later, Snapshot]:
        backward_init = self.backward_init(None)

        def step(later: Later, inputs: tuple[Array, Snapshot]) -> tuple[Later, Snapshot]:
            (first, snapshot), (link, (ahead, P)) = inputs, later
            gain, rest = link.reversed(snapshot.P)
            shift, P = small_matmul(gain, ahead), add(P.map(gain), rest)
            earlier = Later(snapshot.link, Normal(snapshot.evidence.shift + shift, P))
            earlier = jax.tree.map(partial(jnp.where, first), backward_init, earlier)
            return earlier, snapshot._replace(mean=self._confined(snapshot.mean + shift), P=P, gain=gain, rest=rest)

        return lax.scan(step, later, (rows.starts_series, snapshots), reverse=True)

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        (z, weights), space = cloud(self.fk.dim), self.motion.space
        x = snapshot.mean + z @ (np.sqrt(snapshot.P.D)[:, None] * snapshot.P.T)
        return np.asarray(space.clamp(x)), weights

    def export(self, state: State) -> Checkpoint:
        return {"mean": state.law.mean, "axes": state.law.P.T, "variances": state.law.P.D}

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        return state._replace(law=Normal(checkpoint["mean"], parts(checkpoint["axes"], checkpoint["variances"])))

    def coordinates(self, state: State) -> Array:
        return jnp.vstack([state.law.mean, state.law.P.cov])

    def with_coordinates(self, state: State, coordinates: Array) -> State:
        P = modified_cholesky(coordinates[1:])
        return state._replace(law=Normal(coordinates[0], parts(P.T, P.D)))

    def _push(self, law: Normal, f: Any, applies: Array) -> tuple[Crossing, Array]:
        """The stand-in for a random map where it applies, and its slopes along the parts of the law."""
        space = self.motion.space
        fit = regress(f, law, self.motion.rule, space, space.wrap)
        moved = fit.value, fit.A, fit.cov, fit.slopes
        kept: tuple[Any, ...] = law.mean, np.eye(len(law.mean)), 0, law.P.T
        mean, A, Q, slopes = (jnp.where(applies, a, b) for a, b in zip(moved, kept, strict=True))
        return Crossing(mean, A, Q), slopes

    def _moved(self, law: Normal, found: Crossing, slopes: Array) -> Normal:
        P = add(parts(slopes, law.P.D), modified_cholesky(found.Q))
        return Normal(self._confined(found.mean), parts(P.T, P.D))

    def _confined(self, mean: Array) -> Array:
        space = self.motion.space
        return space.wrap(jnp.clip(mean, np.array(space.low), np.array(space.high)) if space.bounded.any() else mean)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ProjectedKalmanFilter(KalmanFilter):
    """The projection filter of a linear Gaussian model: the Kalman filter, which leaves no residual."""

    def info(self, snapshot: Any, precomputed: Any) -> StepInfo:
        return super().info(snapshot, precomputed)._replace(diagnostics=residuals(jnp.zeros(()), jnp.ones(())))


def residuals(integral: Array, gap: Array) -> dict[str, Array]:
    return {"residual": integral / jnp.where(gap > 0, gap, 1), "hellinger_bound": jnp.minimum(integral, 2**0.5)}
