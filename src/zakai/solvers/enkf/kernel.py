"""The ensemble Kalman filter: members follow the model, and each row moves them by a linear regression.

The smoother is Rauch, Tung and Striebel's, with each step's members regressed on the next step's (Raanes, 2016).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from zakai.numerics.trees import static
from zakai.solvers.enkf import step_size
from zakai.solvers.enkf.analysis import Reach, at_once, average, in_turn
from zakai.solvers.enkf.law import Members, quantiles
from zakai.solvers.enkf.observations import Kind, read
from zakai.transitions.particles import ParticlePropagator
from zakai.transitions.simulate import PathSimulator, Scheme

PRIOR, MOTION, READINGS = range(3)


class Crossing(NamedTuple):
    """How the last gap was crossed."""

    count: Any
    error: Any  # in sds


class State(NamedTuple):
    X: Array  # (members, states)
    draws: Array  # keys used so far by the prior, the motion and the readings, so that an idle step changes no draw
    pace: Array  # steps per unit of time for the next gap to try
    steps: Crossing


class Snapshot(NamedTuple):
    X: Any
    forecast: Array
    inflation: Array  # (states,)
    info: StepInfo


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class EnsembleFilter(Smoother[State, Snapshot], Resumable[State, Snapshot]):
    scheme: Scheme = static(default=Scheme())
    kinds: tuple[Kind, ...] = static()
    size: int = static()
    stochastic: bool = static()
    together: bool = static()  # the readings are Gaussian and not localised, and are absorbed at once
    exact: bool = static()  # gaps are crossed in one exact step
    substeps: int | None = static()  # in every gap or, beside `counts`, the most in any
    rough: bool = static()  # some draws jump as the parameters move, so that the likelihood has no derivative
    seed: Any
    drawn: Any = (0, 0, 0)  # keys used before the first step
    aim: Any  # for the error of a gap's steps
    counts: Any = None  # the steps in each gap that is not empty, which make the likelihood smooth if they are given
    reach: Reach | None = None
    inflation: Any = None
    relaxation: Any = None  # without `inflation`, a state's spread grows by this times the part that the row took

    @property
    def simulator(self) -> PathSimulator:
        return PathSimulator(self.fk, self.scheme)

    def init(self, row: Steps) -> State:
        zero = jnp.zeros(())
        return self._started(State(zero, jnp.array(self.drawn, int), zero, Crossing(zero, zero)), row)

    def restart(self, state: State, row: Steps) -> State:
        return lax.cond(row.starts_series, self._started, lambda state, _: state, state, row)

    def after(self, before: Steps) -> "EnsembleFilter":
        uses = before.starts_series, self.fk.moves(before), ~np.isnan(before.y).all(1)
        return replace(self, drawn=tuple(drawn + int(used.sum()) for drawn, used in zip(self.drawn, uses, strict=True)))

    def predict(self, state: State, row: Steps) -> State:
        propagator, zero = ParticlePropagator(self.simulator, row), jnp.zeros(())
        state = state._replace(steps=Crossing(zero, zero))

        def move() -> State:
            key, moved = self._draw(state, MOTION)
            if self.exact:
                return moved._replace(X=propagator.move(state.X.T, key, 1).x.T)
            if self.counts is not None:
                count = jnp.asarray(self.counts)[state.draws[MOTION]]
                X, error = step_size.checked(propagator, state.X, key, count, self.substeps or 1)
                return moved._replace(X=X, steps=Crossing(count, error))
            if self.substeps:
                return moved._replace(X=step_size.fixed(propagator, state.X, key, self.substeps))
            X, error, count, pace = step_size.controlled(propagator, state.X, key, state.pace, self.aim)
            return moved._replace(X=jnp.where(error <= self.aim, X, jnp.nan), pace=pace, steps=Crossing(count, error))

        # Once the members are lost, later gaps would only try ever more steps.
        return lax.cond(self.fk.moves(row) & ~jnp.isnan(state.X[0, 0]), move, lambda: state)

    def update(self, state: State, row: Steps) -> tuple[State, Snapshot]:
        forecast = self._gathered(state.X)

        def absorb() -> tuple[State, Array, Array]:
            key, after = self._draw(state, READINGS)
            values, noise = self.system.values(self.params, row.inputs), key if self.stochastic else None
            groups = [read(self.system, kind, forecast, row.t, values, row.y) for kind in self.kinds]
            if self.together:
                X, loglik = at_once(forecast, groups[0], noise)
            else:
                X, loglik = in_turn(forecast, self.kinds, groups, self.reach, noise)
            factor = jnp.where(row.applies_after_row, self._inflation(forecast, X), jnp.ones(X.shape[1]))
            return after._replace(X=self.fk.space.clamp(X + (factor - 1) * (X - average(X)))), factor, loglik

        idle = state._replace(X=forecast), jnp.ones(self.fk.dim), jnp.zeros(())
        state, factor, loglik = lax.cond(row.observed, absorb, lambda: idle) if self.kinds else idle
        mean, sd = self._moments(state.X)
        loglik = jnp.where((jnp.isnan(sd) | ~(jnp.isfinite(sd) | self.fk.space.periodic)).any(), jnp.nan, loglik)
        if self.rough:
            loglik += sum(jnp.sqrt(0 * value) for value in self.params.values())  # zero, with a derivative of NaN
        error_floor = jnp.where(state.steps.error <= self.aim, 0.0, jnp.inf)
        return state, Snapshot(state.X, forecast, factor, StepInfo(loglik, mean, sd, error_floor, state.steps))

    def after_row(self, state: State, row: Steps) -> State:
        return state._replace(X=jax.vmap(lambda x: self.simulator.after_row(row, x))(state.X))

    def info(self, snapshot: Snapshot, row: Steps) -> StepInfo:
        return snapshot.info

    def backward_init(self, state: State) -> tuple[Array, Array]:
        return jnp.zeros_like(state.X), jnp.zeros_like(state.X)

    def backward(
        self, later: tuple[Array, Array], snapshots: Snapshot, memo: None, rows: Steps
    ) -> tuple[Any, Snapshot]:
        """The message is the next step's forecast, and how far all the rows move each of its members."""

        def step(later: tuple[Array, Array], inputs: tuple[Array, Snapshot]) -> tuple[Any, Snapshot]:
            (ahead, pull), (first, snapshot) = later, inputs
            B, A = ahead - ahead.mean(0), snapshot.X - snapshot.X.mean(0)
            size = jnp.sqrt((B**2).sum(0))
            B, pull = (a / jnp.where(size > 1e-13 * abs(ahead).max(0), size, jnp.inf) for a in (B, pull))
            # The states are in units of their spread, and a direction in which the members agree is left alone.
            change = pull @ jnp.linalg.solve(B.T @ B + 1e-11 * jnp.eye(len(size)), B.T @ A)
            X = self.fk.space.clamp(snapshot.X + change)
            # Inflation is undone like any other step of the dynamics.
            pull = snapshot.X - A - snapshot.forecast + (X - snapshot.X + A) / snapshot.inflation
            mean, sd = self._moments(X)
            smoothed = snapshot._replace(X=X, info=snapshot.info._replace(mean=mean, sd=sd))
            return (snapshot.forecast, jnp.where(first, 0, pull)), smoothed

        return lax.scan(step, later, (rows.starts_series, snapshots), reverse=True)

    def law(self, snapshot: Snapshot) -> Law:
        return Members.of(snapshot.X)

    def points(self, snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
        return snapshot.X, np.full(self.size, 1 / self.size)

    def quantiles(self, snapshots: Snapshot, levels: np.ndarray) -> np.ndarray:
        return np.moveaxis(quantiles(snapshots.X, levels, 1), 0, -1)

    def export(self, state: State) -> Checkpoint:
        return on_nodes(np.asarray(state.X), 1.0)

    def restore(self, state: State, checkpoint: Checkpoint) -> State:
        x, weights = weighted(checkpoint)
        return state._replace(X=jnp.asarray(x[resampled(weights, self.size)]))

    def _draw(self, state: State, use: int) -> tuple[Array, State]:
        key = fold(fold(jax.random.key(self.seed), use), state.draws[use])
        return key, state._replace(draws=state.draws + (np.arange(3) == use))

    def _started(self, state: State, row: Steps) -> State:
        key, state = self._draw(state, PRIOR)
        return state._replace(X=ParticlePropagator(self.simulator, row).prior(self.size, key).x.T, pace=jnp.zeros(()))

    def _gathered(self, X: Array) -> Array:
        """Angles on the turn that is centred on their mean, where a regression makes sense."""
        if not self.fk.space.periodic.any():
            return X
        return self.fk.space.wrap(X, jnp.nan_to_num(lax.stop_gradient(self._moments(X)[0]), posinf=0))

    def _moments(self, X: Array) -> tuple[Array, Array]:
        if not self.fk.space.periodic.any():
            mean = average(X)
            return mean, jnp.sqrt(average((X - mean) ** 2) * (self.size / (self.size - 1)))
        mean, sd = moments(X, jnp.full(self.size, 1 / self.size), self.fk.space)
        return mean, sd * (self.size / (self.size - 1)) ** 0.5

    def _inflation(self, forecast: Array, X: Array) -> Array:
        """By default a state is inflated only as far as the row shrank it, since sampling errs in proportion."""
        if self.inflation is not None:
            return self.inflation
        before, after = forecast.var(0), X.var(0)
        shrunk = (after < before) & (after > 0)
        return 1 + self.relaxation * (1 - jnp.sqrt(jnp.where(shrunk, after, 1) / jnp.where(shrunk, before, 1)))
