"""Carry a whole ensemble along dx = b dt + C dW in equal steps, at a cost and memory linear in the states.

Each step adds its noise between two halves of the drift's flow (Strang), and the flow is classical Runge–Kutta. So a
model without noise has order four, and any other has order two in the means and covariances, which are all that the
update reads. Noise that depends on the state takes Platen's correction along one random direction. Walls reflect.

Particles need the whole law to order two, which `schemes` gives at a cost quadratic in the states and with no
derivative. An ensemble has thousands of states, chaotic flows that need order four, and a likelihood to differentiate.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.methods.sampler import Sampler
from zakai.methods.schemes import kick
from zakai.model.system import Values
from zakai.model.table import Rows
from zakai.numerics.guarded import until
from zakai.numerics.matrices import EPS
from zakai.numerics.noise import fold, normal

MOST_STEPS = 2**15
FEWEST_TIMED = 8

_STAGES = np.array([[0, 0.5], [0.5, 0.5], [0.5, 1], [1, 1]])
"""Each stage's time, and how far it reaches from the step's start."""


class Progress(NamedTuple):
    """Part of the way across a gap, with each state's estimated error so far."""

    done: Array
    X: Array  # (members, states)
    slip: Array  # of the flow, in the state's units
    skew: Array  # of the sd, times the sd


@dataclass(frozen=True)
class Gap:
    """The dynamics on the way to one row."""

    sampler: Sampler
    params: Values
    row: Rows
    key: Array

    def cross(self, X: Array, count: int) -> Array:
        """The members after so many steps."""
        return lax.fori_loop(0, count + self._extra, lambda _, now: self._step(now, count, False), _start(X)).X

    def checked(self, X: Array, count: Array, most: int) -> tuple[Array, Array]:
        """Also the largest error of a mean or an sd, in sds. It is NaN if a member was lost on the way."""

        def arrived(now: Progress) -> Array:
            return (now.done >= count + self._extra) | ~jnp.isfinite(now.slip).all()

        end = until(arrived, lambda now: self._step(now, count, True), _start(X), most + 1)
        before, after, slip, skew = lax.stop_gradient((X, end.X, end.slip, end.skew))
        # A state on which the members agree has no sd to measure by.
        sd = after.std(0) + 1e-2 * _rms(after - before) + 1e3 * EPS * _rms(after)
        error = jnp.where(sd == 0, 0, (slip + skew / sd) / sd)
        return end.X, jnp.where(jnp.isfinite(error).all(), error.max(), jnp.nan)

    def controlled(self, X: Array, pace: Array, aim: Array) -> tuple[Array, Array, Array, Array]:
        """`checked`, with as many steps as the aim needs. Also their number, and the next gap's steps per unit time."""
        order = 1 if self.sampler.euler else 4 if self.sampler.structure.noiseless else 2
        fewest = FEWEST_TIMED if self.sampler.structure.timed else 1

        def attempt(last: tuple[Array, ...]) -> tuple[Array, ...]:
            count = jnp.clip(jnp.ceil(last[3]), fewest, MOST_STEPS)
            moved, error = self.checked(X, count, MOST_STEPS)
            factor = jnp.clip(jnp.nan_to_num(1.1 * (error / aim) ** (1 / order), nan=4), 0.25, 4)
            return moved, error, count, count * factor

        def missed(last: tuple[Array, ...]) -> Array:
            return ~(last[1] <= aim) & (last[2] < MOST_STEPS)

        first: tuple[Any, ...] = X, jnp.inf, 0.0, pace * self.row.gap
        moved, error, count, wanted = lax.while_loop(missed, attempt, first)
        return moved, error, count, jnp.where(count > fewest, wanted / self.row.gap, 0)

    @property
    def _extra(self) -> int:
        """Half steps of the flow stand at both ends."""
        return int(not (self.sampler.structure.noiseless or self.sampler.euler))

    def _drift(self, X: Array, elapsed: Any) -> Array:
        dynamics = self.sampler.dynamics(self.params, self.row)
        return jax.vmap(dynamics.b, (0, None))(X, self.row.inside(self.row.gap - elapsed))

    def _step(self, now: Progress, count: Any, measure: bool) -> Progress:
        k, h, lag = now.done, self.row.gap / count, self._extra / 2
        start, end = (h * jnp.clip(k + i - lag, 0, count) for i in (0, 1))
        X, last = self._flow(now.X, start, end - start)
        slip, skew = now.slip, now.skew
        if measure:
            velocity = self._drift(X, end)
            slip += lax.stop_gradient(_rms(velocity * (end - start) - last) / (2 if self.sampler.euler else 6))
        if self.sampler.structure.noiseless:
            return Progress(k + 1, self._reflect(X), slip, skew)

        def shake() -> tuple[Array, Array, Array]:
            push, bend = self._push(*((now.X, start) if self.sampler.euler else (X, end)), h, fold(self.key, k))
            if not measure:
                return X + push, slip, skew
            added, turned = (push**2).mean(0), ((self._drift(X + push, end) - velocity) ** 2).mean(0)
            kept = 1 - added / (2 * (X.var(0) + added) + 1e-300)  # fresh noise dilutes the earlier errors
            return X + push, *lax.stop_gradient((kept * slip, kept**2 * skew + h**2 * turned / 12 + added * bend**2))

        X, slip, skew = lax.cond(k < count, shake, lambda: (X, slip, skew))
        return Progress(k + 1, self._reflect(X), slip, skew)

    def _flow(self, X: Array, start: Array, h: Array) -> tuple[Array, Array]:
        """The members a time h later, and h times the last velocity that was read."""
        if self.sampler.euler:
            change = h * self._drift(X, start)
            return X + change, change

        # As a loop, each stage is computed once. Written out, a stencil's stages are fused into each other's reads.
        def stage(Y: Array, parts: Array) -> tuple[Array, Array]:
            return (X + h * parts[1] * self._drift(Y, start + h * parts[0]),) * 2

        a, b, c, d = lax.scan(stage, X, jnp.asarray(_STAGES))[1] - X
        return X + (a + 2 * b + c + d / 2) / 3, d

    def _push(self, X: Array, elapsed: Array, h: Array, key: Array) -> tuple[Array, Any]:
        """The change under dx = C dW over a time h, and the square of C's relative change on the way."""
        t = self.row.inside(self.row.gap - elapsed)
        loading = partial(self.sampler.dynamics(self.params, self.row).loading, t=t)
        if self.sampler.structure.constant_noise:
            C = jnp.sqrt(h) * loading(X[0])
            return jax.vmap(kick, (None, 0))(C, normal(key, (len(X), C.shape[-1]))), 0.0
        C, kicks = jax.vmap(loading)(X), jax.vmap(kick)
        z, other = normal(key, (2, len(X), C.shape[-1]))
        if self.sampler.euler:
            return jnp.sqrt(h) * kicks(C, z), 0.0
        sign = jnp.sign(other)
        plus, minus = jax.vmap(jax.vmap(loading))(X + np.array([1, -1])[:, None, None] * jnp.sqrt(h) * kicks(C, sign))
        change, size = ((a**2).sum((0, 2) if C.ndim == 3 else 0) for a in (plus - minus, plus + minus))
        push = kicks(C / 2 + (plus + minus) / 4, z) + kicks((plus - minus) / 4, sign * (z**2 - 1))
        return jnp.sqrt(h) * push, change / jnp.where(size > 0, size, 1)

    def _reflect(self, X: Array) -> Array:
        region = self.sampler.region
        return region.clamp(2 * region.clamp(X) - X) if region.bounded.any() else X


def _start(X: Array) -> Progress:
    return Progress(jnp.zeros((), int), X, jnp.zeros(X.shape[1]), jnp.zeros(X.shape[1]))


def _rms(X: Array) -> Array:
    return jnp.sqrt((X**2).mean(0))
