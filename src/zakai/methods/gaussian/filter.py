"""One Gaussian, moved and weighted through affine stand-ins for the model, and Rauch, Tung and Striebel's smoother.

The three filters differ only in their `Rule`: the tangent, the unscented rule, or one that is accurate.
"""

from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai import laws
from zakai.methods import affine
from zakai.methods.gaussian.motion import Crossing, Motion
from zakai.methods.gaussian.regression import Normal, moments, regress
from zakai.methods.gaussian.sensors import Sensors, Weighted
from zakai.methods.gaussian.start import start
from zakai.methods.kalman import Kalman
from zakai.methods.method import Method, Report, static
from zakai.model.table import Rows
from zakai.numerics.cubature import TANGENT, cloud
from zakai.numerics.matrices import EPS, Factor, add, dense, parts, product, repair, root, substitute


class Link(NamedTuple):
    """The stand-in for all that has happened since the step before was read: x' - m' = A (x - m) + N(0, Q)."""

    A: Array
    Q: Array

    def then(self, A: Array, Q: Array) -> "Link":
        return Link(product(A, self.A), product(A, product(self.Q, A.T)) + Q)

    def reversed(self, P: Factor) -> tuple[Array, Factor]:
        """For an x of covariance P, the gain and the covariance in x - m = gain (x' - m') + noise.

        They come from factorising the joint law of x' and x, which inverts nothing that may be singular.
        """
        noise, d = repair(self.Q), len(P.D)
        T, D, _ = add(
            parts(jnp.concatenate([product(P.T, self.A.T), P.T], 1), P.D),
            parts(jnp.concatenate([noise.T, 0 * P.T], 1), noise.D),
        )
        return substitute(T[:d, :d], T[:d, d:]).T, parts(T[d:, d:], D[d:])


class State(NamedTuple):
    law: Normal
    stride: Array
    link: Link | None = None  # between rows, only that of `after_row`
    effort: tuple[Array, Array] | None = None  # between `predict` and `update`: steps, and the residual's integral


class Note(NamedTuple):
    """The law after a step. Given the next step's state x', a smoothed state is mean + gain (x' - mean') + rest."""

    mean: Array
    P: Factor
    predicted: Normal
    link: Link
    evidence: Weighted
    steps: Array
    bound: Array
    gain: Array | None = None
    rest: Factor | None = None


class Later(NamedTuple):
    """The next step's link, and its smoothed law with the mean measured from the predicted one."""

    link: Link
    law: Normal


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Gaussian(Method):
    motion: Motion = static()
    sensors: Sensors = static()
    accuracy: Any = 1e-6  # of each step, in sds

    @property
    def exact(self) -> bool:
        """Whether every gap has a transition in closed form."""
        structure, sde = self.motion.structure, self.system.next is None
        return sde and structure.affine_transition and not (structure.timed or self.motion.region.bounded.any())

    def lanes(self, cpu: bool) -> int:
        return 1 if cpu else 4096

    def terms(self, row: Rows) -> tuple[Rows, affine.Transition | None]:
        return row, affine.transition(self.system, self.motion.structure, self.params, row) if self.exact else None

    def init(self, row: Rows) -> State:
        law, d = start(self.motion, self.params, row), self.system.dim
        link = None if self.system.after_row is None else Link(jnp.eye(d), jnp.zeros((d, d)))
        return State(Normal(law.mean, parts(law.P.T, law.P.D)), jnp.array(np.inf, float), link)

    def predict(self, state: State, terms: tuple[Rows, Any]) -> State:
        (row, move), law = terms, state.law
        values = self.system.values(self.params, row.held)
        if (chain := self.system.next) is not None:
            found, slopes = self._push(
                law, lambda x: moments(chain(x, row.t - row.gap, values)), affine.chain_moves(row)
            )
        else:
            if self.exact:
                found = Crossing(product(move.A, law.mean) + move.shift, move.A, move.Q)
            else:
                found = self.motion.cross(law, row, values, self.accuracy, state.stride)
            slopes = product(law.P.T, found.A.T)
        link = Link(found.A, dense(found.Q))
        link = link if state.link is None else state.link.then(*link)
        effort = jnp.asarray(found.steps, int), jnp.asarray(found.bound, float)
        return State(self._moved(law, found, slopes), jnp.asarray(found.stride, float), link, effort)

    def update(self, state: State, terms: tuple[Rows, Any]) -> tuple[State, Note]:
        assert state.link is not None and state.effort is not None
        found = self.sensors.absorb(state.law, terms[0], self.params)
        mean, P = self._confined(state.law.mean + found.shift), found.P
        note = Note(mean, P, state.law, state.link, found._replace(P=None), *state.effort)
        return State(Normal(mean, P), state.stride), note

    def after_row(self, state: State, terms: tuple[Rows, Any]) -> State:
        row, jump, d = terms[0], self.system.after_row, self.system.dim
        assert jump is not None
        values, linear = self.system.values(self.params, row.inputs), self.motion.structure.affine_after_row
        method = replace(self, motion=replace(self.motion, rule=TANGENT)) if linear else self
        found, slopes = method._push(state.law, lambda x: (jump(x, row.t, values), jnp.zeros(d)), row.jumps)
        return State(self._moved(state.law, found, slopes), state.stride, Link(found.A, dense(found.Q)))

    def report(self, note: Note, terms: tuple[Rows, Any]) -> Report:
        gap, sd = terms[0].gap, root(note.P.var)
        loglik = jnp.where(jnp.isnan(terms[0].y).all(), 0, note.evidence.loglik)
        loglik = jnp.where(jnp.isfinite(note.mean + sd).all(), loglik, jnp.nan)
        extra = residuals(note.bound, gap) if self.motion.squares else ()
        return Report(loglik, note.mean, sd, lax.stop_gradient(16 * EPS * (1 + abs(loglik))), extra)

    def silence(self, state: State | None) -> Later:
        d = self.system.dim
        return Later(Link(jnp.zeros((d, d)), jnp.eye(d)), Normal(jnp.zeros(d), parts(jnp.eye(d), jnp.zeros(d))))

    def recall(self, later: Later, notes: Note, memo: None, rows: Rows) -> tuple[Later, Note]:
        silence = self.silence(None)

        def step(later: Later, inputs: tuple[Array, Note]) -> tuple[Later, Note]:
            (first, note), (link, (ahead, P)) = inputs, later
            gain, rest = link.reversed(note.P)
            shift, P = product(gain, ahead), add(P.map(gain), rest)
            earlier = Later(note.link, Normal(note.evidence.shift + shift, P))
            earlier = jax.tree.map(partial(jnp.where, first), silence, earlier)
            return earlier, note._replace(mean=self._confined(note.mean + shift), P=P, gain=gain, rest=rest)

        return lax.scan(step, later, (rows.first, notes), reverse=True)

    def law(self, note: Note) -> laws.Law:
        return Kalman.law(self, note)  # type: ignore[arg-type]

    def points(self, note: Note) -> tuple[np.ndarray, np.ndarray]:
        (z, weights), region = cloud(self.system.dim), self.motion.region
        x = note.mean + z @ (np.sqrt(note.P.D)[:, None] * note.P.T)
        return np.asarray(region.clamp(x)), weights

    def quantiles(self, notes: Note, levels: np.ndarray) -> np.ndarray:
        found = notes.mean[..., None] + np.sqrt(notes.P.var)[..., None] * np.vectorize(NormalDist().inv_cdf)(levels)
        return np.clip(found, np.array(self.motion.region.low)[:, None], np.array(self.motion.region.high)[:, None])

    def _push(self, law: Normal, f: Any, applies: Array) -> tuple[Crossing, Array]:
        """The stand-in for a random map where it applies, and its slopes along the parts of the law."""
        region = self.motion.region
        fit = regress(f, law, self.motion.rule, region, region.wrap)
        moved = fit.value, fit.A, fit.cov, fit.slopes
        kept: tuple[Any, ...] = law.mean, np.eye(len(law.mean)), 0, law.P.T
        mean, A, Q, slopes = (jnp.where(applies, a, b) for a, b in zip(moved, kept, strict=True))
        return Crossing(mean, A, Q), slopes

    def _moved(self, law: Normal, found: Crossing, slopes: Array) -> Normal:
        P = add(parts(slopes, law.P.D), repair(found.Q))
        return Normal(self._confined(found.mean), parts(P.T, P.D))

    def _confined(self, mean: Array) -> Array:
        region = self.motion.region
        return region.wrap(
            jnp.clip(mean, np.array(region.low), np.array(region.high)) if region.bounded.any() else mean
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Projected(Kalman):
    """The projection filter of a linear Gaussian model: the Kalman filter, which leaves no residual."""

    def report(self, note: Any, terms: Any) -> Report:
        return super().report(note, terms)._replace(extra=residuals(jnp.zeros(()), jnp.ones(())))


def residuals(integral: Array, gap: Array) -> dict[str, Array]:
    return {"residual": integral / jnp.where(gap > 0, gap, 1), "hellinger_bound": jnp.minimum(integral, 2**0.5)}
