"""The ensemble Kalman filter (Evensen, 1994): members follow the model, and each row moves them by a linear regression.

The smoother is Rauch, Tung and Striebel's, with each step's members regressed on the next step's (Raanes, 2016).
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes, resampled, weighted
from zakai.core.kernel import Resumable, Smoother, StepInfo
from zakai.laws import Law
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.numerics.noise import fold
from zakai.numerics.trees import Numbers, static
from zakai.solvers.enkf import step_size
from zakai.solvers.enkf.analysis import Localisation, average, batch_update, serial_update
from zakai.solvers.enkf.law import Members, quantiles
from zakai.solvers.enkf.observations import Family, evaluate
from zakai.solvers.enkf.splitting import Splitting
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator, Scheme

PRIOR, FORECAST, ANALYSIS = range(3)
"""The uses of random numbers. Each counts its own keys, so that an idle step changes no draw."""


class Diagnostics(NamedTuple):
    """How the last gap was crossed."""

    count: Numbers  # of steps
    error: Numbers  # in sds


class State(NamedTuple):
    X: Array  # (members, states)
    draws: Array  # (3,) keys taken so far for each use
    step_rate: Array  # steps per unit of time for the next gap to try
    diagnostics: Diagnostics


class Snapshot(NamedTuple):
    X: Numbers  # (members, states)
    forecast: Array  # the members before the row
    inflation: Array  # (states,)
    info: StepInfo


class Message(NamedTuple):
    """What the smoother carries back from the next step, each (members, states)."""

    forecast: Array
    correction: Array  # how far all the rows move each member of that forecast


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class EnsembleFilter(Smoother[State, Snapshot], Resumable[State, Snapshot]):
    """For so many members. `EnsembleKalman` chooses its fields."""

    scheme: Scheme = static(default=Scheme())
    families: tuple[Family, ...] = static()
    size: int = static()
    stochastic: bool = static()  # the update perturbs the observations, rather than take a square root
    batch: bool = static()  # the observations are Gaussian and not localised, and are assimilated at once
    exact: bool = static()  # gaps are crossed in one exact step
    substeps: int | None = static()  # in every gap or, beside `counts`, the most in any
    rough: bool = static()  # some draws jump as the parameters move, so that the likelihood has no derivative
    seed: Numbers
    drawn: tuple[Numbers, ...] = (0, 0, 0)  # keys taken before the first step
    step_tol: Numbers  # for the error of a gap's steps, in sds
    counts: Numbers = None  # the steps in each gap that is not empty, which make the likelihood smooth if given
    localisation: Localisation | None = None
    inflation: Numbers = None  # the factor on the spread after each row
    relaxation: Numbers = None  # without `inflation`, a state's spread grows by this times the part that the row took

    @property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.fk, self.scheme)

    def init(self, step: Steps) -> State:
        zero = jnp.zeros(())
        return self._from_prior(State(zero, jnp.array(self.drawn, int), zero, Diagnostics(zero, zero)), step)

    def predict(self, state: State, step: Steps) -> State:
        state = state._replace(diagnostics=Diagnostics(jnp.zeros(()), jnp.zeros(())))
        # Once the members are lost, later gaps would only try ever more steps.
        moves = self.fk.moves(step) & ~jnp.isnan(state.X[0, 0])
        return lax.cond(moves, lambda: self._forecast(state, step), lambda: state)

    def update(self, state: State, step: Steps) -> tuple[State, Snapshot]:
        forecast = self._unwrapped(state.X)
        before = state._replace(X=forecast)
        idle = before, jnp.ones(self.fk.dim), jnp.zeros(())
        state, inflation, loglik = (
            lax.cond(step.observed, lambda: self._analysis(before, step), lambda: idle) if self.families else idle
        )
        mean, sd = self._moments(state.X)
        lost = jnp.isnan(sd) | ~(jnp.isfinite(sd) | self.fk.space.periodic)
        loglik = jnp.where(lost.any(), jnp.nan, loglik)
        if self.rough:
            loglik += sum(jnp.sqrt(0 * value) for value in self.fk.params.values())  # zero, with a derivative of NaN
        error_floor = jnp.where(state.diagnostics.error <= self.step_tol, 0.0, jnp.inf)
        return state, Snapshot(state.X, forecast, inflation, StepInfo(loglik, mean, sd, error_floor, state.diagnostics))

    def after_row(self, state: State, step: Steps) -> State:
        return state._replace(X=jax.vmap(partial(self.simulator.after_row, step))(state.X))

    def info(self, snapshot: Snapshot, step: Steps) -> StepInfo:
        return snapshot.info

    def law(self, snapshot: Snapshot) -> Law:
        return Members.of(snapshot.X)

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        return snapshot.X, np.full(self.size, 1 / self.size)

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        return np.moveaxis(quantiles(snapshots.X, levels, 1), 0, -1)

    # For tables of many series.

    def restart(self, state: State, step: Steps) -> State:
        return lax.cond(step.starts_series, self._from_prior, lambda state, _: state, state, step)

    def after(self, before: Steps) -> "EnsembleFilter":
        uses = before.starts_series, self.fk.moves(before), before.observed
        return replace(self, drawn=tuple(drawn + int(used.sum()) for drawn, used in zip(self.drawn, uses, strict=True)))

    # The smoother.

    def backward_init(self, state: State) -> Message:
        return Message(jnp.zeros_like(state.X), jnp.zeros_like(state.X))

    def backward(self, message: Message, snapshots: Snapshot, stored: None, steps: Steps) -> tuple[Message, Snapshot]:
        def step_back(message: Message, inputs: tuple[Array, Snapshot]) -> tuple[Message, Snapshot]:
            starts_series, snapshot = inputs
            A = snapshot.X - snapshot.X.mean(0)
            X = self.fk.space.clamp(snapshot.X + _regressed(A, message))
            # Inflation is undone like any other step of the dynamics.
            correction = snapshot.X - A - snapshot.forecast + (X - snapshot.X + A) / snapshot.inflation
            mean, sd = self._moments(X)
            smoothed = snapshot._replace(X=X, info=snapshot.info._replace(mean=mean, sd=sd))
            return Message(snapshot.forecast, jnp.where(starts_series, 0, correction)), smoothed

        return lax.scan(step_back, message, (steps.starts_series, snapshots), reverse=True)

    # For streams.

    def export(self, state: State) -> Checkpoint:
        return on_nodes(np.asarray(state.X), 1.0)

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        x, weights = weighted(checkpoint)
        return state._replace(X=jnp.asarray(x[resampled(weights, self.size)]))

    # The parts of a step.

    def _from_prior(self, state: State, step: Steps) -> State:
        key, state = self._next_key(state, PRIOR)
        X = ParticlePropagator(self.simulator, step).prior(self.size, key).x.T
        return state._replace(X=X, step_rate=jnp.zeros(()))

    def _forecast(self, state: State, step: Steps) -> State:
        """Across a gap that is not empty."""
        gaps_before = state.draws[FORECAST]
        key, state = self._next_key(state, FORECAST)
        if self.exact:
            return state._replace(X=ParticlePropagator(self.simulator, step).move(state.X.T, key, 1).x.T)
        splitting = Splitting(self.simulator, step)
        if self.counts is not None:
            count = jnp.asarray(self.counts)[gaps_before]
            X, error = step_size.checked(splitting, state.X, key, count, self.substeps or 1)
            return state._replace(X=X, diagnostics=Diagnostics(count, error))
        if self.substeps:
            return state._replace(X=step_size.fixed(splitting, state.X, key, self.substeps))
        X, error, count, rate = step_size.controlled(splitting, state.X, key, state.step_rate, self.step_tol)
        X = jnp.where(error <= self.step_tol, X, jnp.nan)
        return state._replace(X=X, step_rate=rate, diagnostics=Diagnostics(count, error))

    def _analysis(self, state: State, step: Steps) -> tuple[State, Array, Array]:
        """The state after a row that has observations, its inflation (states,) and its log-likelihood."""
        key, state = self._next_key(state, ANALYSIS)
        perturbation_key = key if self.stochastic else None
        groups = [evaluate(self.fk, family, step, state.X) for family in self.families]
        if self.batch:
            X, loglik = batch_update(state.X, groups[0], perturbation_key)
        else:
            X, loglik = serial_update(state.X, self.families, groups, self.localisation, perturbation_key)
        inflation = jnp.where(step.applies_after_row, self._inflation(state.X, X), jnp.ones(X.shape[1]))
        return state._replace(X=self.fk.space.clamp(X + (inflation - 1) * (X - average(X)))), inflation, loglik

    def _inflation(self, forecast: Array, X: Array) -> Array:
        """By default a state is inflated only as far as the row shrank it, since sampling errs in proportion."""
        if self.inflation is not None:
            return self.inflation
        before, after = forecast.var(0), X.var(0)
        shrunk = (after < before) & (after > 0)
        return 1 + self.relaxation * (1 - jnp.sqrt(jnp.where(shrunk, after, 1) / jnp.where(shrunk, before, 1)))

    def _next_key(self, state: State, use: int) -> tuple[Array, State]:
        key = fold(fold(jax.random.key(self.seed), use), state.draws[use])
        return key, state._replace(draws=state.draws + np.eye(3, dtype=int)[use])

    def _unwrapped(self, X: Array) -> Array:
        """With periodic states on the turn that is centred on their mean, where a regression makes sense."""
        if not self.fk.space.periodic.any():
            return X
        return self.fk.space.wrap(X, jnp.nan_to_num(lax.stop_gradient(self._moments(X)[0]), posinf=0))

    def _moments(self, X: Array) -> tuple[Array, Array]:
        if not self.fk.space.periodic.any():
            mean = average(X)
            return mean, jnp.sqrt(average((X - mean) ** 2) * (self.size / (self.size - 1)))
        mean, sd = moments(X, jnp.full(self.size, 1 / self.size), self.fk.space)
        return mean, sd * (self.size / (self.size - 1)) ** 0.5


def _regressed(A: Array, message: Message) -> Array:
    """The next step's correction, carried to members with anomalies A by their regression on its forecast."""
    B = message.forecast - message.forecast.mean(0)
    spread = jnp.sqrt((B**2).sum(0))
    # The states are in units of their spread, and a direction in which the members agree is left alone.
    unit = jnp.where(spread > 1e-13 * abs(message.forecast).max(0), spread, jnp.inf)
    B = B / unit
    return message.correction / unit @ jnp.linalg.solve(B.T @ B + 1e-11 * jnp.eye(len(unit)), B.T @ A)
