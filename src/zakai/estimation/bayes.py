"""The posterior of the parameters, by NumPyro's NUTS (Hoffman and Gelman, 2014) on the exact likelihood.

The sampler starts from the posterior's mode and works in coordinates that its curvature whitens, so a short warm-up
is enough. Proposals that no plan served are checked afterwards; if any had real density, it runs again with more plans.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState

from zakai.core.progress import announce
from zakai.core.threads import thread_map
from zakai.errors import AccuracyError, ModelError
from zakai.estimation.mle import require_maximum
from zakai.estimation.multistart import maximise
from zakai.estimation.objective import LogLikelihood, Ranges, fitted_names
from zakai.estimation.plan_set import LogPosterior, PlanSet
from zakai.estimation.posterior import Posterior
from zakai.laws import Law, Uniform
from zakai.laws.on_grid.measure import extent
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.trees import PyTree
from zakai.numerics.trust_region import scales
from zakai.solvers.options import Options

MAX_RUNS = 5
"""Of the sampler. Each after the first has more plans, and compiles anew."""

BLOCK = 50
"""Draws between two reports of progress."""

MARGIN = 3.0
"""A log density is real if it is less than this below that of every draw."""

RECHECKS = 3
"""The draws at which the likelihood is planned afresh, as a check that does not rest on the sampler's plans."""


REACH, DEPTH = 30.0, 12.0
"""The first plans go up to so many sds along each axis, or until the log density is about so far below the mode's."""


class Sampling(NamedTuple):
    """The arguments of `fit` that set the sampler's work."""

    draws: int
    warmup: int
    chains: int
    seed: int


class Chains(NamedTuple):
    """One run of the sampler."""

    z: np.ndarray  # (chains, draws, n) in the whitened coordinates
    stats: dict[str, np.ndarray]  # each (chains, draws), by ArviZ's names
    unserved: list[np.ndarray]  # the proposals after the warm-up at which no plan held

    @property
    def pooled(self) -> np.ndarray:
        """(chains · draws, n)."""
        return self.z.reshape(-1, self.z.shape[-1])


def posterior(model: Model, table: Table, options: Options, sampling: Sampling, level: float) -> Posterior:
    """Sample, with intervals at `level`. An `AccuracyError` carries the draws if they cannot be trusted."""
    priors, ranges, notes = _priors(model)
    likelihood = LogLikelihood(model, table, options, ranges)
    plan_set = _first_plans(LogPosterior(likelihood, priors))
    for _ in range(MAX_RUNS):
        count = len(plan_set.plans)
        chains = _sample(plan_set, sampling)
        served = _cover_unserved(plan_set, chains)
        complete = len(plan_set.plans) == count
        if complete:
            break

    u = plan_set.centre + chains.z @ plan_set.root.T
    error = _recheck(plan_set.posterior, chains, u)
    x = likelihood.coordinates.constrain(u)
    mean = likelihood.coordinates.start(x.mean((0, 1)))
    loglik = likelihood.final_value(mean)
    found = Posterior.of(
        likelihood.model_at(mean), likelihood, loglik, x, chains.stats, level, notes, len(plan_set.plans), error
    )
    if not complete:
        raise AccuracyError(
            f"After {MAX_RUNS} runs the posterior still reaches past every plan. Try tighter priors.", found
        )
    if not served:
        raise AccuracyError(
            f"The posterior reaches values where the likelihood is out of reach. {likelihood.failure_reason}", found
        )
    if not error <= max(planned.tol for planned in plan_set.plans):
        raise AccuracyError(f"At one of the draws the log-likelihood was off by {error:.2g}. Try a tighter tol.", found)
    return found


def _priors(model: Model) -> tuple[list[Law], Ranges, list[str]]:
    """Each fitted parameter's prior, the range that it leaves, and notes on those that were not given."""
    priors, ranges, notes = [], {}, []
    for name in fitted_names(model):
        parameter = model.parameters[name]
        where = f"{model.source}, parameters.{name}"
        prior = parameter.prior
        if prior is None and np.isfinite(parameter.max - parameter.min):
            prior = Uniform(parameter.min, parameter.max)
            notes.append(f"{name} has no prior, and was given a uniform one between its min and max.")
        if prior is None:
            raise ModelError(
                f'{where}: a Bayesian fit needs a prior, such as prior = "Normal(0, 10)", or fixed = true.'
            )
        problems = [text for text, found in prior.faults() if np.any(found)]
        if prior.discrete:
            problems.append("it is discrete")
        if problems:
            raise ModelError(f"{where}: its prior cannot be used, as {problems[0]}.")
        least, greatest = (np.asarray(end).item() for end in extent(prior))
        low, high = max(parameter.min, least), min(parameter.max, greatest)
        if not (low <= parameter.value <= high and low < high):
            raise ModelError(f"{where}: its value {parameter.value:g} is outside its prior, [{least:g}, {greatest:g}].")
        priors.append(prior)
        ranges[name] = low, high
    return priors, ranges, notes


def _first_plans(density: LogPosterior) -> PlanSet:
    """Plans for the mode, and for as far along each of its axes as a long run would go."""
    likelihood = density.likelihood
    mode = require_maximum(likelihood, maximise(density, likelihood.start, "log posterior"), "posterior").point
    n = len(mode.u)
    scale = scales(density, mode)
    # The second term bounds the width of a mode that is flat.
    precisions, axes = np.linalg.eigh(mode.positive_curvature() * scale * scale[:, None] + 1e-4 * np.eye(n))
    plan_set = PlanSet(density, mode.u, scale[:, None] * axes / np.sqrt(precisions))
    announce("planning across the posterior")
    origin = np.zeros(n)
    for end in (origin, *(REACH * np.eye(n)), *(-REACH * np.eye(n))):
        plan_set.cover(origin, end, floor=mode.value - DEPTH - n)
    likelihood.failures = 0
    return plan_set


def _sample(plan_set: PlanSet, sampling: Sampling) -> Chains:
    """Run the chains side by side, a block at a time."""
    unserved: list[np.ndarray] = []
    potential = plan_set.potential(lambda z: unserved.append(np.array(z)))
    nuts = NUTS(potential_fn=potential, dense_mass=True, target_accept_prob=0.85)

    @jax.jit
    def block(state: HMCState) -> tuple[HMCState, PyTree]:
        def draw(state: HMCState, _: None) -> tuple[HMCState, PyTree]:
            state = nuts.sample(state, (), {})
            stats = {"lp": -state.potential_energy, "energy": state.energy, "diverging": state.diverging}
            return state, (state.z, stats | {"n_steps": state.num_steps, "acceptance_rate": state.accept_prob})

        return lax.scan(draw, state, length=BLOCK)

    warmup = math.ceil(sampling.warmup / BLOCK) * BLOCK
    states = _first_states(nuts, len(plan_set.centre), warmup, sampling)
    kept = []
    for done in range(-warmup, sampling.draws, BLOCK):
        announce("warming up" if done < 0 else f"{done} draws in each chain")
        results = thread_map(lambda state: jax.block_until_ready(block(state)), states)
        jax.effects_barrier()
        states = [state for state, _ in results]
        if done < 0:
            unserved.clear()
        else:
            kept.append(jax.tree.map(lambda *chains: np.stack(chains), *(draws for _, draws in results)))
    z, stats = jax.tree.map(lambda *blocks: np.concatenate(blocks, 1)[:, : sampling.draws], *kept)
    # In an order that does not depend on the threads' timing.
    return Chains(z, stats, sorted((proposal for proposal in unserved if np.isfinite(proposal).all()), key=tuple))


def _first_states(nuts: NUTS, n: int, warmup: int, sampling: Sampling) -> list[HMCState]:
    """Chains start apart, so that R-hat means something, but where there is a density."""
    rng = np.random.default_rng(sampling.seed)
    begin = jax.jit(lambda key, z: nuts.init(key, warmup, z, (), {}))

    def first(key: Array) -> HMCState:
        z = 1.5 * rng.normal(size=n)
        for shrink in (1, 0.5, 0.2, 0):
            state = begin(key, shrink * z)
            if np.isfinite(state.potential_energy):
                return state
        raise AccuracyError("The sampler could not start: the likelihood has no gradient at the posterior's mode.")

    return [first(key) for key in jax.random.split(jax.random.key(sampling.seed), sampling.chains)]


def _cover_unserved(plan_set: PlanSet, chains: Chains) -> bool:
    """Add plans on the way from the nearest draw to each proposal that had none. False if some cannot be made."""
    announce("checking proposals that left the plan")
    floor = chains.stats["lp"].min() - MARGIN
    served = True
    for proposal in chains.unserved:
        nearest = chains.pooled[np.linalg.norm(chains.pooled - proposal, axis=1).argmin()]
        served &= plan_set.cover(nearest, proposal, floor)
    return served


def _recheck(density: LogPosterior, chains: Chains, u: np.ndarray) -> float:
    """By how much the sampler's log-likelihood differs from a fresh one at the furthest draws, beyond that's error."""
    u = u.reshape(chains.pooled.shape)
    lp = chains.stats["lp"].ravel()
    errors = []
    for i in np.argsort(-np.linalg.norm(chains.pooled, axis=1))[:RECHECKS]:
        fresh = density.likelihood.final_value(u[i])
        errors.append(max(abs(lp[i] - float(density.log_prior(u[i])) - fresh.value) - fresh.error, 0))
    return max(errors)
