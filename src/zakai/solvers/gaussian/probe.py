"""The error of a Gaussian filter q, from its residuals along paths that run backwards in time.

Put p = r q in the Fokker–Planck equation. Then by Feynman and Kac, r(x) is proportional to E[w | the path ends at x],
where log w = ∫ R dt + Σ J and the path follows the reversed dynamics. Those are split into the smoother's kernel, which
is exact for the filter's linear stand-in, and the flow of what that leaves out of the drift. End points share their
noise, so the distant past cancels, and the noise of w shrinks with the error. The probe sees only where q has mass.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.hermite_e import hermegauss

from zakai.core.progress import progress
from zakai.model.cache import compiled
from zakai.numerics.matrices import modified_cholesky
from zakai.numerics.trees import take
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.kernel import GaussianFilter
from zakai.solvers.gaussian.linearise import Gaussian, LinearisedTransition
from zakai.solvers.gaussian.moment_ode import LinearisedSDE
from zakai.solvers.gaussian.residuals import Node, Trace, by_law, defect, linearised, residual

FORGOTTEN, REMEMBERED = 0.05, 0.3
"""What the lag aims to leave of the distance between two paths with one noise; and what spoils a probe."""

LONGEST = 1024
"""Nodes in the lag."""

FAR = 12.0
"""Sds. The reversed drift may explode, so a path beyond this has no weight."""

WORK = 6e4
"""Probes × lag × states^1.5, by default."""


class Step(NamedTuple):
    """From a node to the one before: x = previous + gain (x - node.before.mean) + z spread."""

    node: Node
    sde: LinearisedSDE | None
    previous: Array
    gain: Array
    spread: Array


class Probed(NamedTuple):
    rows: np.ndarray
    shift: np.ndarray  # (rows, states) the optimal mean less the trace's
    hellinger: np.ndarray
    effective: np.ndarray  # the share of the paths that count; 0 if the probe does not hold
    loglik: float  # the optimal less the trace's; NaN unless sound probes cover every row
    loglik_se: float


def applies(trace: Trace) -> bool:
    structure, chain = trace.kernel.fk.structure, trace.kernel.fk.discrete_time
    return structure.affine_after_row and (chain or structure.constant_noise) and not trace.hurried


def probe(trace: Trace, most: int | None, seed: int) -> Probed:
    """At up to `most` rows, evenly spread."""
    nodes, dim, total = trace.nodes, trace.kernel.fk.dim, len(trace.picked)
    steps = trace.each(_step, nodes, take(nodes.after, np.maximum(np.arange(len(nodes.span)) - 1, 0)))
    sample = trace.picked[spread_out(total, 48)]
    lag = next((n for n, left in _memory(steps, sample) if np.quantile(left, 0.9) < FORGOTTEN), LONGEST)
    rows = spread_out(total, max(int(WORK / (lag * dim**1.5)), 24) if most is None else most)
    ends = trace.picked[rows]
    # Carried on to where the probe before it stopped, each also tells what the rows between lose of the likelihood.
    further = np.diff(ends, prepend=-1)
    onward = _round_length(further.max()) if further.max() <= 4 * max(lag, 16) else 0
    found, rng = [], np.random.default_rng(seed)
    for end, more in zip(ends, further, strict=True):
        back = end - np.arange(lag + onward)
        live = (back >= 0) & (back > end - lag - more)
        logs, slopes = _paths(
            trace.kernel, lag, take(steps, back.clip(0)), live, z := _ends(dim, rng), rng.integers(2**62)
        )
        found.append(_read(take(nodes.after, end), z, np.asarray(logs), np.asarray(slopes)))
        if tell := progress.get():
            tell(len(found), len(ends))
    shift, hellinger, effective, totals = map(np.array, zip(*found, strict=True))
    flawed = np.convolve(~trace.smooth, np.ones(lag))[ends] > 0
    left = next(left for n, left in _memory(steps, ends) if n == lag)
    effective = np.where(flawed | (left > REMEMBERED) | ~np.isfinite(shift).all(1), 0, np.nan_to_num(effective))
    # Each probe's longer paths over its shorter ones, and the last one's whole weight.
    top, bottom = totals[:, 1], np.concatenate([totals[:-1, 0], np.ones_like(totals[-1:, 0])])
    loglik = np.log(top.mean(1) / bottom.mean(1)).sum()
    parts = top / top.mean(1, keepdims=True) - bottom / bottom.mean(1, keepdims=True)
    sound = onward and (effective >= 0.5).mean() > 0.9 and np.isfinite(loglik)
    se = np.sqrt(parts.var(1, ddof=1).sum() / parts.shape[1])
    return Probed(rows, shift, hellinger, effective, float(loglik) if sound else np.nan, float(se))


def spread_out(total: int, most: int) -> np.ndarray:
    """Up to `most` of so many rows, among them the last."""
    count = min(total, most)
    return np.arange(1, count + 1) * total // max(count, 1) - 1


def _round_length(count: float) -> int:
    """Lengths come from a short ladder, so that programs are reused."""
    return int(np.ceil(2 ** (np.ceil(2 * np.log2(max(count, 2))) / 2)))


def _memory(steps: Step, ends: np.ndarray) -> Any:
    """For each lag of the ladder, what is left at each end of a change in it, in sds."""
    law, lag = steps.node.after, 0
    kept = (np.sqrt(law.P.D[ends])[..., None] * law.P.T[ends]).mT
    while lag < LONGEST:
        kept = np.where((ends > lag)[:, None, None], steps.gain[np.maximum(ends - lag, 0)] @ kept, 0)
        if (lag := lag + 1) == _round_length(lag) or lag == LONGEST:
            T, D, _ = take(law.P, np.maximum(ends - lag, 0))
            white = np.linalg.solve(T.mT, kept) / np.sqrt(np.where(D > 0, D, np.inf))[..., None]
            yield lag, np.linalg.norm(np.nan_to_num(white), 2, (1, 2))


def _step(kernel: GaussianFilter, node: Node, previous: Gaussian) -> Step:
    # Before a series lies another, of which it says nothing.
    transition = LinearisedTransition(jnp.where(node.step.starts_series, 0, node.transition.A), node.transition.Q)
    gain, rest = transition.reversed(previous.P)
    sde = linearised(kernel, node) if not kernel.fk.discrete_time else None
    return Step(node, sde, previous.mean, gain, Gaussian(previous.mean, rest).sqrt)


def _ends(dim: int, rng: np.random.Generator) -> np.ndarray:
    """Groups × end points × states, in sds: Hermite's nodes on a line, and otherwise ±z₁ and ±z₂."""
    if dim == 1:
        return np.tile(hermegauss(12)[0][:, None], (16, 1, 1))
    z = rng.standard_normal((2 * max(64 if dim <= 4 else 32, dim), dim))
    z = np.linalg.solve(np.linalg.cholesky(z.T @ z / len(z)), z.T).T.reshape(-1, 2, dim)
    return np.concatenate([z, -z], 1)


def _read(law: Gaussian, z: np.ndarray, logs: np.ndarray, slopes: np.ndarray) -> tuple[Any, ...]:
    """From log weights (lags, groups, ends, ±noise₁ ±noise₂): shift, distance, effective share, each group's weight."""
    dim = z.shape[2]
    mass = hermegauss(12)[1] / np.sqrt(2 * np.pi) if dim == 1 else np.full(4, 0.25)
    w = np.exp(logs)
    totals = w.mean(3) @ mass
    w = w[0] / totals[0].mean()
    if dim == 1:
        r = w.mean((0, 2))
        white, squared = (mass * r) @ z[0], mass @ (np.sqrt(r) - 1) ** 2
    else:
        # By Gaussian integration by parts, E[w z] = E[w ∇ log w].
        white = np.where(w[..., None] > 0, w[..., None] * slopes, 0).mean((0, 1, 2))
        pairs = (w[..., :2] + w[..., 2:]) / 2
        chi2 = ((pairs[:, 0::2] - pairs[:, 1::2]).prod(2)).mean() / 2
        squared = np.log1p(max(chi2, 0)) / 4
    return (
        white @ (np.sqrt(law.P.D)[:, None] * law.P.T),
        min(squared, 2) ** 0.5,
        1 / ((w**2).mean((0, 2)) @ mass),
        totals,
    )


@compiled(static_argnums=1)
def _paths(kernel: GaussianFilter, lag: int, steps: Step, live: Array, z: Array, seed: Array) -> tuple[Array, Array]:
    """Each path's log weight at the lag and at its very end, and the first one's gradient in z."""
    (groups, ends, dim), key = z.shape, jax.random.key(seed)
    last = take(steps.node.after, 0)
    noises = jax.random.normal(key, (len(live), dim, groups, 1, 2), jnp.float32).astype(float)

    @jax.checkpoint
    def back(paths: tuple[Array, Array], inputs: tuple[Step, Array, Array]) -> tuple[tuple[Array, Array], None]:
        (x, logs), (step, live, noise) = paths, inputs
        noise = jnp.broadcast_to(jnp.concatenate([noise, -noise], -1), (dim, groups, ends, 4)).reshape(dim, -1)
        x, gained = jax.vmap(partial(_back, kernel, step), 1, (1, 0))(x, noise)
        return (x, logs + jnp.where(live, gained, 0)), None

    def walk(z: Array) -> tuple[Array, tuple[Array, Array]]:
        start = last.mean[:, None] + last.sqrt.T @ z, jnp.zeros(z.shape[1])
        paths = lax.scan(back, start, take((steps, live, noises), slice(lag)))[0]
        return paths[1].sum(), paths

    z = jnp.repeat(z.reshape(-1, dim), 4, 0).T
    slopes, paths = (z, walk(z)[1]) if dim == 1 else jax.grad(walk, has_aux=True)(z)
    further = lax.scan(back, paths, take((steps, live, noises), slice(lag, None)))[0]
    return jnp.stack([paths[1], further[1]]).reshape(2, groups, ends, 4), slopes.T.reshape(groups, ends, 4, dim)


def _back(kernel: GaussianFilter, step: Step, x: Array, noise: Array) -> tuple[Array, Array]:
    """One path's state at the node before, and what its log weight gains."""
    fk, node = kernel.fk, step.node
    mean = node.before.mean
    after = node.after._replace(mean=fk.space.wrap(node.after.mean, mean))
    x += after.mean - node.after.mean
    gained = defect(kernel, node._replace(after=after), x)
    if (sde := step.sde) is not None and not kernel.exact:

        def u(x: Array) -> Array:
            return kernel.ode(node.step).local_moments(x, node.step.t)[0] - sde.f - small_matmul(sde.A, x - mean)

        middle = x - node.span / 2 * u(x)
        x, gained = x - node.span * u(middle), gained + node.span * residual(kernel, node, sde, middle)
    sound = (((x - mean) ** 2 <= FAR**2 * node.before.P.var) | node.step.is_row | (node.before.P.var == 0)).all()
    earlier = step.previous + small_matmul(step.gain, x - mean) + small_matmul(step.spread.T, noise)
    if fk.discrete_time and not fk.structure.affine_transition:
        true = sum(law.log_likelihood(own) for law, own in by_law(fk.transition(node.step).laws(earlier), x))
        A, Q = node.transition
        standing = Gaussian(mean + small_matmul(A, earlier - step.previous), modified_cholesky(Q))
        gained += jnp.where(fk.moves(node.step), true - standing.logpdf(x), 0)
    sound &= jnp.isfinite(gained) & jnp.isfinite(earlier).all()
    return jnp.where(sound, earlier, step.previous), jnp.where(sound, gained, -jnp.inf)
