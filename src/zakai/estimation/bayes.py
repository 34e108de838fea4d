"""The posterior of the parameters, by NumPyro's NUTS on the exact likelihood.

The sampler starts from the posterior's mode and works in coordinates that its curvature whitens, so a short warm-up
is enough. Proposals that no plan served are checked afterwards; if any had real density, it runs again with more plans.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from numpyro.infer import NUTS

from zakai.core.progress import announce
from zakai.core.threads import thread_map
from zakai.errors import AccuracyError, ModelError
from zakai.estimation.mle import require_summit
from zakai.estimation.multistart import climb
from zakai.estimation.objective import LogLikelihood, fitted_names
from zakai.estimation.plan_set import Density, PlanSet
from zakai.estimation.posterior import Posterior
from zakai.laws import Law, Uniform
from zakai.laws.on_grid.measure import extent
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.trust_region import convex, scales
from zakai.solvers.options import Options

RUNS = 5
BLOCK = 50
"""Draws between two reports of progress."""

MARGIN = 3.0
"""A log density is real if it is less than this below that of every draw."""

RECHECKS = 3
"""The draws at which the likelihood is planned afresh, as a check that does not rest on the sampler's plans."""


class Effort(NamedTuple):
    draws: int
    warmup: int
    chains: int
    seed: int


def posterior(model: Model, table: Table, options: Options, effort: Effort, level: float) -> Posterior:
    priors, ranges, notes = _priors(model)
    surface = LogLikelihood(model, table, options, ranges)
    atlas = _first_atlas(Density(surface, priors))
    for _ in range(RUNS):
        planned = len(atlas.plans)
        z, stats, escapes = _sample(atlas, effort)
        flat, floor = z.reshape(-1, len(priors)), stats["lp"].min() - MARGIN
        announce("checking proposals that left the plan")
        served = [atlas.cover(flat[np.linalg.norm(flat - end, axis=1).argmin()], end, floor) for end in escapes]
        if len(atlas.plans) == planned:
            break

    u = atlas.centre + z @ atlas.root.T
    furthest = np.argsort(-np.linalg.norm(flat, axis=1))[:RECHECKS]
    error = max(_recheck(atlas, u.reshape(flat.shape)[i], stats["lp"].ravel()[i]) for i in furthest)
    x = surface.coordinates.numbers(u)
    loglik = surface.answer(mean := surface.coordinates.start(x.mean((0, 1))))
    found = Posterior.of(surface.at(mean), surface, loglik, x, stats, level, notes, len(atlas.plans), error)
    if len(atlas.plans) > planned:
        raise AccuracyError(
            f"After {RUNS} runs the posterior still reaches past every plan. Try tighter priors.", found
        )
    if not all(served):
        raise AccuracyError(
            f"The posterior reaches values where the likelihood is out of reach. {surface.obstacle}", found
        )
    if not error <= max(tol for _, tol in atlas.plans):
        raise AccuracyError(f"At one of the draws the log-likelihood was off by {error:.2g}. Try a tighter tol.", found)
    return found


def _priors(model: Model) -> tuple[list[Law], dict[str, tuple[float, float]], list[str]]:
    """Each fitted parameter's prior, the range that it leaves, and notes on those that were not given."""
    priors, ranges, notes = [], {}, []
    for name in fitted_names(model):
        parameter, where = model.parameters[name], f"{model.source}, parameters.{name}"
        prior = parameter.prior
        if prior is None and np.isfinite(parameter.max - parameter.min):
            prior = Uniform(parameter.min, parameter.max)
            notes.append(f"{name} has no prior, and was given a uniform one between its min and max.")
        if prior is None:
            raise ModelError(
                f'{where}: a Bayesian fit needs a prior, such as prior = "Normal(0, 10)", or fixed = true.'
            )
        if fault := next(
            (text for text, found in prior.faults() if np.any(found)), prior.discrete and "it is discrete"
        ):
            raise ModelError(f"{where}: its prior cannot be used, as {fault}.")
        least, greatest = (np.asarray(end).item() for end in extent(prior))
        low, high = max(parameter.min, least), min(parameter.max, greatest)
        if not (low <= parameter.value <= high and low < high):
            raise ModelError(f"{where}: its value {parameter.value:g} is outside its prior, [{least:g}, {greatest:g}].")
        priors.append(prior)
        ranges[name] = low, high
    return priors, ranges, notes


def _first_atlas(density: Density) -> PlanSet:
    """Plans for the mode, and for as far along each of its axes as a long run would go."""
    surface = density.surface
    mode = require_summit(surface, climb(density, surface.start, "log posterior"), "posterior").point
    # The second term bounds the width of a mode that is flat.
    values, vectors = np.linalg.eigh((convex(mode) * (s := scales(density, mode)) * s[:, None]) + 1e-4 * np.eye(len(s)))
    atlas, floor = PlanSet(density, mode.u, s[:, None] * vectors / np.sqrt(values)), mode.height.value - 12 - len(s)
    announce("planning across the posterior")
    for end in (0 * s, *(30 * np.eye(len(s))), *(-30 * np.eye(len(s)))):
        atlas.cover(0 * s, end, floor)
    surface.failures = 0
    return atlas


def _sample(atlas: PlanSet, effort: Effort) -> tuple[np.ndarray, dict[str, np.ndarray], list[np.ndarray]]:
    """Chains × draws × coordinates, ArviZ's statistics of each draw, and the later proposals that no plan served."""
    escapes: list[np.ndarray] = []
    kernel = NUTS(
        potential_fn=atlas.potential(lambda z: escapes.append(np.array(z))), dense_mass=True, target_accept_prob=0.85
    )

    @jax.jit
    def block(state: Any) -> tuple[Any, Any]:
        def draw(state: Any, _: None) -> tuple[Any, Any]:
            state = kernel.sample(state, (), {})
            stats = {"lp": -state.potential_energy, "energy": state.energy, "diverging": state.diverging}
            return state, (state.z, stats | {"n_steps": state.num_steps, "acceptance_rate": state.accept_prob})

        return lax.scan(draw, state, length=BLOCK)

    warmup, rng = -(-effort.warmup // BLOCK) * BLOCK, np.random.default_rng(effort.seed)
    begin = jax.jit(lambda key, z: kernel.init(key, warmup, z, (), {}))

    def first(key: Any) -> Any:
        """Chains start apart, so that R-hat means something, but where there is a density."""
        z = 1.5 * rng.normal(size=len(atlas.centre))
        for shrink in (1, 0.5, 0.2, 0):
            if np.isfinite((state := begin(key, shrink * z)).potential_energy):
                return state
        raise AccuracyError("The sampler could not start: the likelihood has no gradient at the posterior's mode.")

    states: Any
    states, kept = list(map(first, jax.random.split(jax.random.key(effort.seed), effort.chains))), []
    for done in range(-warmup, effort.draws, BLOCK):
        announce("warming up" if done < 0 else f"{done} draws in each chain")
        states, found = zip(*thread_map(lambda state: jax.block_until_ready(block(state)), states), strict=True)
        jax.effects_barrier()
        if done < 0:
            escapes.clear()
        else:
            kept.append(jax.tree.map(lambda *chains: np.stack(chains), *found))
    draws, stats = jax.tree.map(lambda *parts: np.concatenate(parts, 1)[:, : effort.draws], *kept)
    # In an order that does not depend on the threads' timing.
    return draws, stats, sorted((z for z in escapes if np.isfinite(z).all()), key=tuple)


def _recheck(atlas: PlanSet, u: np.ndarray, lp: float) -> float:
    """By how much the sampler's log-likelihood at a draw differs from a fresh one, beyond the fresh one's error."""
    fresh = atlas.density.surface.answer(u)
    return max(abs(lp - float(atlas.density.log_prior(u)) - fresh.value) - fresh.error, 0)
