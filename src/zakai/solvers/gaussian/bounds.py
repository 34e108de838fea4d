"""What can be proven of a filter's error without solving the exact problem. docs/checking.md has the proofs."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.paths import PathUndefined, draw_paths
from zakai.errors import ModelError
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics import cubature
from zakai.numerics.trees import join, take
from zakai.solvers.gaussian.kernel import GaussianFilter
from zakai.solvers.gaussian.residuals import Node, Trace, defect, has_prior_density, linearised, residual
from zakai.solvers.gaussian.update import MeasurementUpdate
from zakai.transitions.simulate import PathSimulator, Scheme

BLOCK, MOST_BLOCKS = 8, 8
"""Paths that are drawn at once, and how often at most."""

BATCHES = 32
"""Parts of all the paths, whose spread gives the standard error."""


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
    rule = cubature.positive(kernel.fk.dim, cubature.ladder(kernel.fk.dim)[1])
    return kernel.ode(node.step).residual_norm(node.before, node.step.t, rule)


def evidence(trace: Trace) -> np.ndarray:
    """For each row, log ∫ g q⁻: the filter's own log-likelihood, unless that linearised a curved observation."""
    loglik = trace.nodes.loglik.copy()
    if trace.kernel.measurement.curved:
        is_row = trace.nodes.step.is_row
        loglik[is_row] = trace.each(_evidence, take(trace.nodes, is_row))
    return trace.by_row(loglik)


def _evidence(kernel: GaussianFilter, node: Node) -> Array:
    accurate = MeasurementUpdate.of(kernel.fk, cubature.ladder(kernel.fk.dim)[1])
    correction, _ = accurate.absorb(kernel.fk, node.before, node.step)
    return correction.loglik


def obstacle(trace: Trace) -> str | None:
    """Which condition of the budget fails."""
    kernel, structure = trace.kernel, trace.kernel.fk.structure
    faults = {
        "the model is a Markov chain": kernel.fk.discrete_time,
        "the law comes near a wall or fills a circle": not trace.clear.all(),
        "the drift or the noise jumps, or the law has no density": not trace.smooth.all(),
        "after_row is not linear": not structure.affine_after_row,
        "the prior's density is unknown": not (structure.gaussian_prior or has_prior_density(kernel.fk)),
        "a gap is too long beside the dynamics": trace.hurried,
    }
    return next((words for words, holds in faults.items() if holds), None)


def budget(trace: Trace, simulated: int, seed: int) -> Budget | str:
    """From about `simulated` rows, drawn at the table's times and with its empty cells; or why there is none.

    The optimal filter is the law of the true state, so an average under it is one along simulated paths.
    """
    if reason := obstacle(trace):
        return reason
    paths = BLOCK * int(np.clip(simulated // (BLOCK * len(trace.picked)), 1, MOST_BLOCKS))
    count = int(np.clip(simulated // paths, 1, len(trace.picked)))
    steps = take(trace.run.rows, slice(trace.picked[count - 1] + 1))
    try:
        states, observations = _simulate(trace.kernel.fk, steps, paths, seed)
    except (PathUndefined, ModelError):
        return "the model could not be simulated"
    sums, weight = [], 0.0
    edges = np.linspace(0, count, min(math.ceil(BATCHES / paths), count) + 1).astype(int)[:-1]
    for x, y in zip(states, observations, strict=True):
        run = replace(trace.run, rows=steps._replace(y=np.where(np.isnan(steps.y), np.nan, y)))
        refiltered = replace(trace, run=run, picked=trace.picked[:count])
        beta, noise = refiltered.each(_at_true_state, refiltered.nodes, x)
        if not (np.isfinite(beta).all() and np.isfinite(noise).all()):
            return "the filter broke down on data drawn from the model"
        sums.append(np.add.reduceat(refiltered.by_row(beta), edges))
        kappa = np.linalg.eigvalsh(noise)
        weight += refiltered.nodes.span @ np.where(kappa[:, 0] > 1e-12 * kappa[:, -1], kappa[:, 0], 0)
    total = np.sum(sums)
    # Batches of one place in the table share a mean, which others need not.
    se = np.sqrt(paths * np.var(sums, 0, ddof=1).sum())
    bound = float(max(total, 0) + 3 * se)
    kl = bound / float(weight) if weight > 0 and trace.kernel.fk.structure.constant_noise else None
    return Budget(kl, bound / (paths * count), float(se / max(total, se, 1e-300)), count, paths)


def _simulate(fk: FeynmanKac, steps: Steps, paths: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """States (paths, steps, states) and observations (paths, steps, columns), at every node."""
    simulator = PathSimulator(fk, Scheme(substeps=2))
    every = steps._replace(is_row=np.ones_like(steps.is_row), inserted=~steps.applies_after_row)
    seeds = np.random.SeedSequence([seed, 2]).generate_state(paths // BLOCK)
    return join([draw_paths(simulator, every, BLOCK, int(own)) for own in seeds])


def _at_true_state(kernel: GaussianFilter, node: Node, x: Array) -> tuple[Array, Array]:
    """A node's part of ∫ R dt + J, and the noise in coordinates that whiten the law."""
    x = kernel.fk.space.wrap(x, node.before.mean)
    sde = linearised(kernel, node)
    whiten = jax.vmap(node.before._replace(mean=0 * x).whiten)
    R = jnp.zeros(()) if kernel.exact else residual(kernel, node, sde, x)
    return node.span * R + defect(kernel, node, x), whiten(whiten(sde.a).T)


def apart(trace: Trace, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """For each row, how far a filter's means and sds are from the trace's, in its sds: the error of its time steps."""
    law = take(trace.nodes.after, trace.picked)
    own = np.sqrt(law.P.var)
    change = np.maximum(abs(trace.kernel.fk.space.wrap(mean - law.mean)), abs(sd - own))
    return (change / np.where(own > 0, own, np.inf)).max(1)
