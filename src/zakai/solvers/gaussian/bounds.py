"""What can be proven of a filter's error without solving the exact problem. docs/checking.md has the proofs."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.paths import PathUndefined, draw_paths
from zakai.errors import ModelError
from zakai.numerics import cubature
from zakai.numerics.trees import join, take
from zakai.solvers.gaussian.kernel import GaussianFilter
from zakai.solvers.gaussian.residuals import Node, Trace, defect, has_prior_density, linear, residual
from zakai.solvers.gaussian.update import MeasurementUpdate
from zakai.transitions.simulate import PathSimulator, Scheme

BLOCK, BATCHES = 8, 32
"""Paths that are drawn at once; and parts of them all, whose spread gives the standard error."""


class Budget(NamedTuple):
    """Bounds on averages over data drawn from the model. Each is a Monte Carlo mean plus three standard errors."""

    kl: float | None  # on KL(optimal ‖ filter), averaged over time with the weights κ; None where κ is zero
    loglik_loss: float  # on the log-likelihood that is lost on a row
    relative_se: float  # of that mean
    rows: int  # the average is over so many of the table's first rows
    paths: int


def local(trace: Trace) -> np.ndarray:
    """For each row, the integral of the residual's norm over the gap before it."""
    if trace.kernel.exact:
        return np.zeros(len(trace.picked))
    return trace.by_row(trace.nodes.span * trace.each(_norm, trace.nodes))


def _norm(kernel: GaussianFilter, node: Node) -> Array:
    dim, values = kernel.fk.dim, kernel.system.values(kernel.params, node.row.inputs_during)
    motion = replace(kernel.motion, squares=cubature.positive(dim, cubature.ladder(dim)[1]))
    return motion.norm(node.before, node.row.t, values)


def evidence(trace: Trace) -> np.ndarray:
    """For each row, log ∫ g q⁻, which is the filter's own log-likelihood unless that linearised a curved reading."""
    real, loglik = trace.nodes.row.is_row, trace.nodes.loglik.copy()
    if trace.kernel.sensors.curved:
        loglik[real] = trace.each(_evidence, take(trace.nodes, real))
    return trace.by_row(loglik)


def _evidence(kernel: GaussianFilter, node: Node) -> Array:
    system, motion, names = kernel.system, kernel.motion, dict.fromkeys(kernel.params, np.zeros(()))
    sensors = MeasurementUpdate.of(system, motion.structure, motion.space, names, cubature.ladder(system.dim)[1])
    return sensors.absorb(node.before, node.row, kernel.params).loglik


def obstacle(trace: Trace) -> str | None:
    """Which condition of the budget fails."""
    kernel, structure = trace.kernel, trace.kernel.motion.structure
    faults = {
        "the model is a Markov chain": kernel.fk.discrete_time,
        "the law comes near a wall or fills a circle": not trace.clear.all(),
        "the drift or the noise jumps, or the law has no density": not trace.smooth.all(),
        "after_row is not linear": not structure.affine_after_row,
        "the prior's density is unknown": not (structure.gaussian_prior or has_prior_density(kernel)),
        "a gap is too long beside the dynamics": trace.hurried,
    }
    return next((words for words, holds in faults.items() if holds), None)


def budget(trace: Trace, simulated: int, seed: int) -> Budget | str:
    """From about `simulated` rows, drawn at the table's times and with its empty cells; or why there is none.

    The optimal filter is the law of the true state, so an average under it is one along simulated paths.
    """
    if reason := obstacle(trace):
        return reason
    kernel, paths = trace.kernel, BLOCK * int(np.clip(simulated // (BLOCK * len(trace.picked)), 1, 8))
    count = int(np.clip(simulated // paths, 1, len(trace.picked)))
    rows = take(trace.run.rows, slice(trace.picked[count - 1] + 1))
    simulator = PathSimulator(kernel.fk, Scheme(substeps=2))
    every, seeds = (
        rows._replace(is_row=rows.is_row | True, inserted=~rows.applies_after_row),
        np.random.SeedSequence([seed, 2]),
    )
    try:
        drawn = join([draw_paths(simulator, every, BLOCK, int(s)) for s in seeds.generate_state(paths // BLOCK)])
    except (PathUndefined, ModelError):
        return "the model could not be simulated"
    sums, weight = [], 0.0
    edges = np.linspace(0, count, min(-(-BATCHES // paths), count) + 1).astype(int)[:-1]
    for x, y in zip(*drawn, strict=True):
        run = replace(trace.run, rows=rows._replace(y=np.where(np.isnan(rows.y), np.nan, y)))
        twin = replace(trace, run=run, picked=trace.picked[:count])
        beta, noise = twin.each(_charge, twin.nodes, x)
        if not (np.isfinite(beta).all() and np.isfinite(noise).all()):
            return "the filter broke down on data drawn from the model"
        sums.append(np.add.reduceat(twin.by_row(beta), edges))
        kappa = np.linalg.eigvalsh(noise)
        weight += twin.nodes.span @ np.where(kappa[:, 0] > 1e-12 * kappa[:, -1], kappa[:, 0], 0)
    # Batches of one place in the table share a mean, which others need not.
    total, se = np.sum(sums), np.sqrt(paths * np.var(sums, 0, ddof=1).sum())
    bound = float(max(total, 0) + 3 * se)
    kl = bound / float(weight) if weight > 0 and kernel.motion.structure.constant_noise else None
    return Budget(kl, bound / (paths * count), float(se / max(total, se, 1e-300)), count, paths)


def _charge(kernel: GaussianFilter, node: Node, x: Array) -> tuple[Array, Array]:
    """A node's part of ∫ R dt + J at the true state, and the noise in coordinates that whiten the law."""
    x, standin = kernel.motion.space.wrap(x, node.before.mean), linear(kernel, node)
    whiten = jax.vmap(node.before._replace(mean=0 * x).whiten)
    R = jnp.zeros(()) if kernel.exact else residual(kernel, node, standin, x)
    return node.span * R + defect(kernel, node, x), whiten(whiten(standin.a).T)


def apart(trace: Trace, mean: np.ndarray, sd: np.ndarray) -> Any:
    """How far a filter's means and sds are from those of the trace, in its sds: the error of its time steps."""
    law = take(trace.nodes.after, trace.picked)
    own = np.sqrt(law.P.var)
    change = np.maximum(abs(trace.kernel.motion.space.wrap(mean - law.mean)), abs(sd - own))
    return (change / np.where(own > 0, own, np.inf)).max(1)
