"""Whole paths given all rows, by backward filtering and forward sampling.

Given the state before it and the backward message, each step's state is Gaussian in closed form.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.laws import RunLaws
from zakai.model.cache import compiled
from zakai.model.table import Steps, pad
from zakai.numerics.trees import take
from zakai.numerics.xla import small_matmul
from zakai.solvers.kalman import information
from zakai.solvers.kalman.kernel import KalmanFilter, Snapshot

BATCH = 64
"""Steps in a call."""


def draw_forwards(laws: RunLaws, count: int, rng: np.random.Generator) -> np.ndarray:
    """So many paths (paths, rows, states), from the laws of a Kalman smoother."""
    found = []
    x = np.zeros((count, laws.run.kernel.fk.dim))
    for span, kernel, _, snapshots, _ in laws.run.in_order(laws.params):
        for start in range(span.start, span.stop, BATCH):
            steps = take(laws.run.rows, slice(start, min(start + BATCH, span.stop)))
            size = len(steps.t)
            padded = take(snapshots, start - span.start + np.minimum(np.arange(BATCH), size - 1))
            noise = rng.standard_normal((BATCH, *x.shape))
            x, states = _draw_steps(kernel, padded, pad(steps, BATCH), x, noise)
            found.append(np.asarray(states)[:size][steps.is_row])
    return np.concatenate(found).swapaxes(0, 1)


@compiled()
def _draw_steps(kernel: KalmanFilter, snapshots: Snapshot, steps: Steps, x: Array, noise: Array) -> tuple[Array, Array]:
    def advance(x: Array, inputs: tuple[Snapshot, Steps, Array]) -> tuple[Array, Array]:
        snapshot, step, noise = inputs
        return jax.vmap(partial(_draw_step, kernel, snapshot, step))(x, noise)

    return lax.scan(advance, x, (snapshots, steps, noise))


def _draw_step(kernel: KalmanFilter, smoothed: Snapshot, step: Steps, x: Array, noise: Array) -> tuple[Array, Array]:
    """From the state before and standard normal noise: the state once `after_row` has applied, and that at the row."""
    assert smoothed.message is not None
    (A, shift, Q, _), observations, _, after_row = kernel.precompute(step)
    message = information.with_observations(smoothed.message, observations)
    onward = information.posterior(message, small_matmul(A, x) + shift, Q)
    mean, P = jax.tree.map(partial(jnp.where, step.starts_series), (smoothed.mean, smoothed.P), onward)
    x = mean + (jnp.sqrt(P.D) * noise) @ P.T
    if after_row is None:
        return x, x
    B, b = after_row
    return small_matmul(B, x) + b, x
