"""The ensemble Kalman filter: members follow the model, and each row moves them by a linear regression.

The smoother is Rauch, Tung and Striebel's, with each step's members regressed on the next step's (Raanes, 2016).
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.methods import affine
from zakai.methods.ensemble import pacing
from zakai.methods.ensemble.analysis import Reach, at_once, average, in_turn
from zakai.methods.ensemble.law import Members, quantiles
from zakai.methods.ensemble.readings import Kind, read
from zakai.methods.grid.common import Region, moments, observed
from zakai.methods.method import Method, Report, static
from zakai.methods.sampler import Sampler
from zakai.methods.swarm import Swarm
from zakai.model.table import Rows
from zakai.numerics.noise import fold

PRIOR, MOTION, READINGS = range(3)


class Steps(NamedTuple):
    """How the last gap was crossed."""

    count: Any
    error: Any  # in sds


class State(NamedTuple):
    X: Array  # (members, states)
    draws: Array  # keys used so far by the prior, the motion and the readings, so that an idle step changes no draw
    pace: Array  # steps per unit of time for the next gap to try
    steps: Steps


class Note(NamedTuple):
    X: Any
    forecast: Array
    inflation: Array  # (states,)
    report: Report


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Ensemble(Method):
    sampler: Sampler = static()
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
    def region(self) -> Region:
        return self.sampler.region

    def init(self, row: Rows) -> State:
        zero = jnp.zeros(())
        return self._started(State(zero, jnp.array(self.drawn, int), zero, Steps(zero, zero)), row)

    def restart(self, state: State, row: Rows) -> State:
        return lax.cond(row.first, self._started, lambda state, _: state, state, row)

    def after(self, before: Rows) -> "Ensemble":
        uses = before.first, self._moves(before), ~np.isnan(before.y).all(1)
        return replace(self, drawn=tuple(drawn + int(used.sum()) for drawn, used in zip(self.drawn, uses, strict=True)))

    def predict(self, state: State, row: Rows) -> State:
        swarm, zero = Swarm(self.sampler, self.params, row), jnp.zeros(())
        state = state._replace(steps=Steps(zero, zero))

        def move() -> State:
            key, moved = self._draw(state, MOTION)
            if self.exact:
                return moved._replace(X=swarm.move(state.X.T, key, 1).x.T)
            if self.counts is not None:
                count = jnp.asarray(self.counts)[state.draws[MOTION]]
                X, error = pacing.checked(swarm, state.X, key, count, self.substeps or 1)
                return moved._replace(X=X, steps=Steps(count, error))
            if self.substeps:
                return moved._replace(X=pacing.fixed(swarm, state.X, key, self.substeps))
            X, error, count, pace = pacing.controlled(swarm, state.X, key, state.pace, self.aim)
            return moved._replace(X=jnp.where(error <= self.aim, X, jnp.nan), pace=pace, steps=Steps(count, error))

        # Once the members are lost, later gaps would only try ever more steps.
        return lax.cond(self._moves(row) & ~jnp.isnan(state.X[0, 0]), move, lambda: state)

    def update(self, state: State, row: Rows) -> tuple[State, Note]:
        forecast = self._gathered(state.X)

        def absorb() -> tuple[State, Array, Array]:
            key, after = self._draw(state, READINGS)
            values, noise = self.system.values(self.params, row.inputs), key if self.stochastic else None
            groups = [read(self.system, kind, forecast, row.t, values, row.y) for kind in self.kinds]
            if self.together:
                X, loglik = at_once(forecast, groups[0], noise)
            else:
                X, loglik = in_turn(forecast, self.kinds, groups, self.reach, noise)
            factor = jnp.where(row.jumps, self._inflation(forecast, X), jnp.ones(X.shape[1]))
            return after._replace(X=self.region.clamp(X + (factor - 1) * (X - average(X)))), factor, loglik

        idle = state._replace(X=forecast), jnp.ones(self.system.dim), jnp.zeros(())
        state, factor, loglik = lax.cond(observed(row), absorb, lambda: idle) if self.kinds else idle
        mean, sd = self._moments(state.X)
        loglik = jnp.where((jnp.isnan(sd) | ~(jnp.isfinite(sd) | self.region.circles)).any(), jnp.nan, loglik)
        if self.rough:
            loglik += sum(jnp.sqrt(0 * value) for value in self.params.values())  # zero, with a derivative of NaN
        doubt = jnp.where(state.steps.error <= self.aim, 0.0, jnp.inf)
        return state, Note(state.X, forecast, factor, Report(loglik, mean, sd, doubt, state.steps))

    def after_row(self, state: State, row: Rows) -> State:
        return state._replace(X=jax.vmap(lambda x: self.sampler.after_row(self.params, row, x))(state.X))

    def report(self, note: Note, row: Rows) -> Report:
        return note.report

    def silence(self, state: State) -> tuple[Array, Array]:
        return jnp.zeros_like(state.X), jnp.zeros_like(state.X)

    def recall(self, later: tuple[Array, Array], notes: Note, memo: None, rows: Rows) -> tuple[Any, Note]:
        """The message is the next step's forecast, and how far all the rows move each of its members."""

        def step(later: tuple[Array, Array], inputs: tuple[Array, Note]) -> tuple[Any, Note]:
            (ahead, pull), (first, note) = later, inputs
            B, A = ahead - ahead.mean(0), note.X - note.X.mean(0)
            size = jnp.sqrt((B**2).sum(0))
            B, pull = (a / jnp.where(size > 1e-13 * abs(ahead).max(0), size, jnp.inf) for a in (B, pull))
            # The states are in units of their spread, and a direction in which the members agree is left alone.
            change = pull @ jnp.linalg.solve(B.T @ B + 1e-11 * jnp.eye(len(size)), B.T @ A)
            X = self.region.clamp(note.X + change)
            # Inflation is undone like any other step of the dynamics.
            pull = note.X - A - note.forecast + (X - note.X + A) / note.inflation
            mean, sd = self._moments(X)
            smoothed = note._replace(X=X, report=note.report._replace(mean=mean, sd=sd))
            return (note.forecast, jnp.where(first, 0, pull)), smoothed

        return lax.scan(step, later, (rows.first, notes), reverse=True)

    def law(self, note: Note) -> Law:
        return Members.of(note.X)

    def points(self, note: Note) -> tuple[np.ndarray, np.ndarray]:
        return note.X, np.full(self.size, 1 / self.size)

    def quantiles(self, notes: Note, levels: np.ndarray) -> np.ndarray:
        return np.moveaxis(quantiles(notes.X, levels, 1), 0, -1)

    def _moves(self, rows: Rows) -> Any:
        return affine.chain_moves(rows) if self.system.next else rows.gap > 0

    def _draw(self, state: State, use: int) -> tuple[Array, State]:
        key = fold(fold(jax.random.key(self.seed), use), state.draws[use])
        return key, state._replace(draws=state.draws + (np.arange(3) == use))

    def _started(self, state: State, row: Rows) -> State:
        key, state = self._draw(state, PRIOR)
        return state._replace(X=Swarm(self.sampler, self.params, row).prior(self.size, key).x.T, pace=jnp.zeros(()))

    def _gathered(self, X: Array) -> Array:
        """Angles on the turn that is centred on their mean, where a regression makes sense."""
        if not self.region.circles.any():
            return X
        return self.region.wrap(X, jnp.nan_to_num(lax.stop_gradient(self._moments(X)[0]), posinf=0))

    def _moments(self, X: Array) -> tuple[Array, Array]:
        if not self.region.circles.any():
            mean = average(X)
            return mean, jnp.sqrt(average((X - mean) ** 2) * (self.size / (self.size - 1)))
        mean, sd = moments(X, jnp.full(self.size, 1 / self.size), self.region)
        return mean, sd * (self.size / (self.size - 1)) ** 0.5

    def _inflation(self, forecast: Array, X: Array) -> Array:
        """By default a state is inflated only as far as the row shrank it, since sampling errs in proportion."""
        if self.inflation is not None:
            return self.inflation
        before, after = forecast.var(0), X.var(0)
        shrunk = (after < before) & (after > 0)
        return 1 + self.relaxation * (1 - jnp.sqrt(jnp.where(shrunk, after, 1) / jnp.where(shrunk, before, 1)))
