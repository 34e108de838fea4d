"""One Gaussian, moved and weighted through linearisations of the model, and Rauch, Tung and Striebel's (1965) smoother.

The three filters differ only in their `Rule`: the tangent, the unscented rule, or one that is accurate.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint
from zakai.core.kernel import StepInfo
from zakai.model.table import Steps
from zakai.numerics.cubature import TANGENT, Rule
from zakai.numerics.matrices import EPS, UDFactor, add, dense, modified_cholesky, parts, root
from zakai.numerics.trees import Numbers, PyTree, static
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.initial import initial_law
from zakai.solvers.gaussian.integrate import Integrator, Prediction
from zakai.solvers.gaussian.linearise import ConditionalMoments, Gaussian, LinearisedTransition, linearise
from zakai.solvers.gaussian.moment_ode import MomentODE
from zakai.solvers.gaussian.update import Correction, MeasurementUpdate
from zakai.solvers.kalman.gaussian_law import GaussianKernel
from zakai.solvers.kalman.kernel import KalmanFilter
from zakai.transitions import affine


class Precomputed(NamedTuple):
    step: Steps
    exact: affine.LinearGaussian | None  # the transition, if it has a closed form


class State(NamedTuple):
    law: Gaussian
    step_size: Array  # to try first in the next gap
    transition: LinearisedTransition | None = None  # since the last update: between rows, only that of `after_row`
    effort: tuple[Array, Array] | None = None  # between `predict` and `update`: the snapshot's `steps` and `residual`


class Snapshot(NamedTuple):
    """The law after a step. Given the next step's state x', a smoothed state is mean + gain (x' - mean') + noise."""

    mean: Array
    P: UDFactor
    predicted: Gaussian
    transition: LinearisedTransition  # from the step before
    correction: Correction
    steps: Array  # of the integrator
    residual: Array  # the integral of its norm over the gap
    gain: Array | None = None
    noise: UDFactor | None = None


class Message(NamedTuple):
    """The next step's transition, and its smoothed law with the mean measured from the predicted one."""

    transition: LinearisedTransition
    law: Gaussian


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GaussianFilter(GaussianKernel[State, Snapshot]):
    """The extended, the unscented or the Gaussian projection filter, with its smoother."""

    rule: Rule = static()  # that linearises the dynamics
    measurement: MeasurementUpdate = static()
    substeps: int | None = static()  # equal steps in each gap, in place of step control
    most_steps: int = static()  # in a gap
    residual_rule: Rule | None = static()  # for the residual's norm, if that is wanted
    accuracy: Numbers = 1e-6  # of each step, in sds

    nudge = 1e-5

    @property
    def exact(self) -> bool:
        """Whether every gap has a transition in closed form."""
        fk = self.fk
        linear = fk.structure.affine_transition and not fk.space.bounded.any()
        return linear and not (fk.discrete_time or fk.structure.time_dependent)

    def ode(self, step: Steps) -> MomentODE:
        """The moment equations during a step, in continuous time."""
        return MomentODE(self.fk, self.fk.transition(step), self.rule)

    def precompute(self, step: Steps) -> Precomputed:
        return Precomputed(step, affine.transition(self.fk, step) if self.exact else None)

    def init(self, step: Steps) -> State:
        d = self.fk.dim
        mean, P = initial_law(self.fk, step)
        transition = LinearisedTransition(jnp.eye(d), jnp.zeros((d, d))) if self.fk.has_after_row else None
        return State(Gaussian(mean, parts(P.T, P.D)), jnp.array(np.inf, float), transition)

    def predict(self, state: State, precomputed: Precomputed) -> State:
        step, law = precomputed.step, state.law
        if self.fk.discrete_time:
            moments = partial(self.fk.transition(step).local_moments, t=step.start)
            found, slopes = self._map(law, moments, self.rule, self.fk.moves(step))
        else:
            found = self._flow(state, precomputed)
            slopes = small_matmul(law.P.T, found.transition.A.T)
        transition = found.transition._replace(Q=dense(found.transition.Q))
        return State(
            law=self._predicted(law, found, slopes),
            step_size=jnp.asarray(found.step_size, float),
            transition=transition if state.transition is None else state.transition.then(transition),
            effort=(jnp.asarray(found.steps, int), jnp.asarray(found.residual, float)),
        )

    def update(self, state: State, precomputed: Precomputed) -> tuple[State, Snapshot]:
        assert state.transition is not None and state.effort is not None
        correction, P = self.measurement.absorb(self.fk, state.law, precomputed.step)
        mean = self._confined(state.law.mean + correction.shift)
        snapshot = Snapshot(mean, P, state.law, state.transition, correction, *state.effort)
        return State(Gaussian(mean, P), state.step_size), snapshot

    def after_row(self, state: State, precomputed: Precomputed) -> State:
        step = precomputed.step

        def moments(x: Array) -> tuple[Array, Array]:
            return self.fk.after_row(step, x), jnp.zeros(self.fk.dim)

        rule = TANGENT if self.fk.structure.affine_after_row else self.rule
        found, slopes = self._map(state.law, moments, rule, step.applies_after_row)
        transition = found.transition._replace(Q=dense(found.transition.Q))
        return State(self._predicted(state.law, found, slopes), state.step_size, transition)

    def info(self, snapshot: Snapshot, precomputed: Precomputed) -> StepInfo:
        step = precomputed.step
        sd = root(snapshot.P.var)
        loglik = jnp.where(jnp.isnan(step.y).all(), 0, snapshot.correction.loglik)
        loglik = jnp.where(jnp.isfinite(snapshot.mean + sd).all(), loglik, jnp.nan)
        diagnostics = residual_diagnostics(snapshot.residual, step.dt) if self.residual_rule else ()
        return StepInfo(loglik, snapshot.mean, sd, lax.stop_gradient(16 * EPS * (1 + abs(loglik))), diagnostics)

    def backward_init(self, state: State | None) -> Message:
        d = self.fk.dim
        forgets = LinearisedTransition(jnp.zeros((d, d)), jnp.eye(d))
        return Message(forgets, Gaussian(jnp.zeros(d), parts(jnp.eye(d), jnp.zeros(d))))

    def backward(self, message: Message, snapshots: Snapshot, stored: None, steps: Steps) -> tuple[Message, Snapshot]:
        no_later_rows = self.backward_init(None)

        def back(message: Message, inputs: tuple[Array, Snapshot]) -> tuple[Message, Snapshot]:
            starts_series, filtered = inputs
            gain, noise = message.transition.reversed(filtered.P)
            shift = small_matmul(gain, message.law.mean)
            P = add(message.law.P.map(gain), noise)
            earlier = Message(filtered.transition, Gaussian(filtered.correction.shift + shift, P))
            earlier = jax.tree.map(partial(jnp.where, starts_series), no_later_rows, earlier)
            return earlier, filtered._replace(mean=self._confined(filtered.mean + shift), P=P, gain=gain, noise=noise)

        return lax.scan(back, message, (steps.starts_series, snapshots), reverse=True)

    def export(self, state: State) -> Checkpoint:
        return {"mean": state.law.mean, "axes": state.law.P.T, "variances": state.law.P.D}

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        return state._replace(law=Gaussian(checkpoint["mean"], parts(checkpoint["axes"], checkpoint["variances"])))

    def coordinates(self, state: State) -> Array:
        return jnp.vstack([state.law.mean, state.law.P.cov])

    def with_coordinates(self, state: State, coordinates: Array) -> State:
        P = modified_cholesky(coordinates[1:])
        return state._replace(law=Gaussian(coordinates[0], parts(P.T, P.D)))

    def _flow(self, state: State, precomputed: Precomputed) -> Prediction:
        """Across a gap in continuous time."""
        if precomputed.exact is not None:
            A, shift, Q = precomputed.exact
            return Prediction(small_matmul(A, state.law.mean) + shift, LinearisedTransition(A, Q))
        integrator = Integrator(self.ode(precomputed.step), state.law, self.residual_rule)
        if self.substeps:
            return integrator.fixed(self.substeps)
        return integrator.adaptive(self.accuracy, state.step_size, self.most_steps)

    def _map(self, law: Gaussian, f: ConditionalMoments, rule: Rule, applies: Array) -> tuple[Prediction, Array]:
        """Through a random map, where it applies. Also returns its slopes along the parts of the law's covariance.

        The transition's Q may be given as its diagonal.
        """
        fit = linearise(f, law, rule, self.fk.space, self.fk.space.wrap)
        mean = jnp.where(applies, fit.value, law.mean)
        A = jnp.where(applies, fit.A, np.eye(self.fk.dim))
        Q = jnp.where(applies, fit.cov, 0)
        return Prediction(mean, LinearisedTransition(A, Q)), jnp.where(applies, fit.slopes, law.P.T)

    def _predicted(self, law: Gaussian, found: Prediction, slopes: Array) -> Gaussian:
        P = add(parts(slopes, law.P.D), modified_cholesky(found.transition.Q))
        return Gaussian(self._confined(found.mean), parts(P.T, P.D))

    def _confined(self, mean: Array) -> Array:
        space = self.fk.space
        return space.wrap(jnp.clip(mean, np.array(space.low), np.array(space.high)) if space.bounded.any() else mean)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ProjectedKalmanFilter(KalmanFilter):
    """The projection filter of a linear Gaussian model: the Kalman filter, which leaves no residual."""

    def info(self, snapshot: PyTree, precomputed: PyTree) -> StepInfo:
        diagnostics = residual_diagnostics(jnp.zeros(()), jnp.ones(()))
        return super().info(snapshot, precomputed)._replace(diagnostics=diagnostics)


def residual_diagnostics(integral: Array, gap: Array) -> dict[str, Array]:
    """What a projection filter tells users of a gap, from the integral of its residual's norm."""
    return {"residual": integral / jnp.where(gap > 0, gap, 1), "hellinger_bound": jnp.minimum(integral, 2**0.5)}
