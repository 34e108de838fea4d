"""The flow ∂μ = L*μ + (σ - ⟨μ, σ⟩) μ: the filter's equation, with a fitness in place of a log-likelihood."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from zakai.arguments import one_of, whole
from zakai.core.solver import DEFAULT_TOL
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.laws import Law, Point
from zakai.laws.named import Named
from zakai.laws.on_grid.law import Atoms
from zakai.laws.states import log_density
from zakai.numerics.precision import float64
from zakai.selection import gridding, sampling
from zakai.selection.distant_peaks import distant_peaks
from zakai.selection.dynamics import Mutation
from zakai.selection.fitness import Fitness
from zakai.selection.flow import Flow
from zakai.selection.laws import Independent, widened
from zakai.selection.mutation import Diffusion, Parts, read_bounds
from zakai.selection.problem import FlowProblem, FlowSolution
from zakai.solvers.options import Options
from zakai.transitions.jumps import SiteFlip, TransitionMatrix, nearest

METHODS = "auto", "grid", "moran", "feynman-kac"

AIMS = {1: 1e-6, 2: 1e-6, 3: 1e-3}
"""What a lattice aims at, without a tol of the user's."""

FINITE_AIM, PARTICLE_AIM = 1e-6, 0.05
"""The same for finitely many types, and for particles."""

MOST_LISTED = 2**16
"""Beyond so many sequences, "auto" takes particles."""


@float64
def evolve(
    fitness: Any,
    initial: Any,
    times: ArrayLike,
    mutation: Any = 1.0,
    method: str = "auto",
    *,
    tol: float | None = None,
    dim: int | None = None,
    bounds: Any = None,
    interaction: Callable[..., ArrayLike] | None = None,
    potential: Callable[..., ArrayLike] | None = None,
    particles: int | None = None,
    runs: int = 16,
    exact: bool | None = None,
    seed: int = 0,
) -> Flow:
    """Follow a population of types x under mutation and selection.

    Args:
        fitness: A JAX function f(x), f(x, t) or f(x, t, population) that gives one number, for x of shape (dim,) and
            a `Population`. A value of -inf kills. For finitely many types it may be an array of one number each.
        initial: The law at `times[0]`: a law, a list of one for each dimension, a point, or each finite type's share.
        times: The times to report, in order, of shape (times,).
        mutation: c in the generator (c²/2)Δ, as a number or of shape (dim,). Or a `Diffusion`, `Jumps`, a list of a
            diffusion and `Jumps`, `Rates`, `Sequences` or `Generations`.
        method: "grid", for up to three dimensions or finitely many types; "moran" or "feynman-kac", which use
            particles; or "auto".
        tol: The error allowed in the log growth, in each mean and sd in units of that sd, and in the fitness's moments
            in units of its sd plus one over the span of time. With particles it bounds one standard error.
        dim: The dimension of x, if nothing else tells it. A law of one number is copied into each dimension.
        bounds: A pair (low, high) for each dimension, which reflect a diffusion. None is no bound.
        interaction: A JAX function k(x, y), whose mean over the population's y is added to the fitness.
        potential: A JAX function of a `Population`, whose derivative in the law is added to the fitness.
        particles: The size of each population. By default it grows until `tol` is met.
        runs: The number of independent populations, whose scatter gives the standard errors.
        exact: Whether "moran" goes event by event, with no time step. By default it does for up to 64 particles.
        seed: The seed of the particles.

    Returns:
        The population's statistics at each of the times, with their errors, and its whole laws.

    Raises:
        AccuracyError: If `tol` cannot be met. It carries the best result, if there is one.
    """
    one_of("method", method, METHODS)
    Options(tol=tol, seed=seed, particles=particles)
    parts = Parts.of(mutation)
    limits = None if bounds is None else read_bounds(bounds)
    initial = _read_initial(initial)
    dim = dimension(dim, _sizes(parts, limits, initial))
    dynamics = parts.mutation(dim, None if limits is None else tuple(map(tuple, limits.tolist())))
    if dynamics.finite and isinstance(fitness, list | tuple | np.ndarray | jnp.ndarray):
        fitness = _lookup(fitness, dynamics)
    if method == "auto":
        method = "grid" if particles is None and _fits_a_grid(dynamics) else "moran"
    problem = FlowProblem(
        fitness=Fitness.of(dim, fitness, interaction, potential),
        mutation=dynamics,
        initial=_initial(initial, dim, dynamics),
        times=_times(times, dynamics.generations),
        tol=tol or _default_aim(method, dynamics),
        strict=tol is not None,
    )

    if method == "grid":
        solution = _on_grid(problem, parts)
    else:
        options = sampling.Sampling(method == "moran", particles, whole("runs", runs, 2), exact, seed)
        solution = sampling.solve(problem, options)
    flow = Flow.of(problem, method, solution)
    allowed = tol or (1 if method == "grid" or particles is None else np.inf)
    if solution.error > allowed:
        raise AccuracyError(
            f"The flow's error is {solution.error:.2g}, against a tol of {problem.tol:g}. {solution.failure_reason}",
            flow,
        )
    return flow


def _sizes(parts: Parts, limits: np.ndarray | None, initial: Law | np.ndarray) -> dict[str, int]:
    """The dimension, by each argument that tells it."""
    sizes = dict(parts.sizes)
    if limits is not None:
        sizes["bounds"] = len(limits)
    if initial.size > 1 and isinstance(initial, Law):
        sizes["the initial law"] = initial.size
    elif initial.size > 1 and not isinstance(parts.kernel, SiteFlip | TransitionMatrix):
        sizes["the initial point"] = initial.size
    return sizes


def _fits_a_grid(mutation: Mutation) -> bool:
    if isinstance(mutation.kernel, SiteFlip):
        return mutation.kernel.letters**mutation.kernel.length <= MOST_LISTED
    return mutation.finite or mutation.fk.dim <= 3


def _default_aim(method: str, mutation: Mutation) -> float:
    if method != "grid":
        return PARTICLE_AIM
    return FINITE_AIM if mutation.finite else AIMS.get(mutation.fk.dim, 1)


def dimension(dim: int | None, sizes: dict[str, int]) -> int:
    """The dimension that `dim` and all the `sizes` agree on, or 1 if none is given."""
    sizes = sizes if dim is None else {"dim": whole("dim", dim)} | sizes
    if len(set(sizes.values())) > 1:
        raise InputError(f"The dimensions differ: {', '.join(f'{size} by {name}' for name, size in sizes.items())}.")
    return next(iter(sizes.values()), 1)


def _on_grid(problem: FlowProblem, parts: Parts) -> FlowSolution:
    """The lattice for smooth flows and for all that a filter cannot do; the filter's own grids for the rest."""
    mutation, fitness = problem.mutation, problem.fitness
    bounded = mutation.space.bounded.any()
    if problem.dim > 3 and not mutation.finite:
        raise InputError(f"The grid takes 1 to 3 dimensions, not {problem.dim}. Use method='moran'.")
    filters = (
        fitness.linear and mutation.kernel is None and isinstance(problem.initial, Named) and np.ptp(problem.times) > 0
    )
    if bounded and not filters:
        raise InputError("With bounds, a grid needs a named initial law and a fitness that is free of the population.")
    rough = filters and (bounded or fitness.kinked or problem.initial.heavy)
    if not filters or (rough and _led_from_afar(problem, parts)):
        return gridding.solve(problem)

    from zakai.selection import filtering

    if rough:
        return filtering.solve(problem if problem.strict else replace(problem, tol=DEFAULT_TOL[problem.dim]))
    try:
        on_lattice = gridding.solve(problem)
    except AccuracyError:
        return filtering.solve(problem)
    if on_lattice.error > (problem.tol if problem.strict else DEFAULT_TOL[problem.dim]):
        with suppress(AccuracyError):
            return min(on_lattice, filtering.solve(problem), key=lambda each: each.error)
    return on_lattice


def _led_from_afar(problem: FlowProblem, parts: Parts) -> bool:
    """Whether a far peak may take over, which only the lattice can follow. With bounds that is a refusal."""
    space = problem.mutation.space
    if problem.initial.heavy or (space.bounded.any() and isinstance(parts.continuous, Diffusion)):
        return False
    x = distant_peaks(replace(problem, mutation=parts.mutation(problem.dim, None)))
    x = x[((x >= space.low) & (x <= space.high)).all(1)]
    if len(x) and space.bounded.any():
        raise AccuracyError(
            f"A faint tail of the population may take over near x = {np.median(x, 0).round(3).tolist()}, and a grid "
            "with bounds cannot follow one. Leave the bounds out, or give an initial law that reaches there."
        )
    return bool(len(x))


def _times(times: Any, generations: bool) -> np.ndarray:
    try:
        found = np.array(times, float)
    except (TypeError, ValueError):
        found = np.zeros(0)
    if found.ndim != 1 or not found.size or not np.isfinite(found).all():
        raise InputError(f"times is {times!r:.60}: it must be a list of finite numbers, such as [0, 0.5, 1].")
    if (backwards := np.flatnonzero(np.diff(found) < 0)).size:
        i = backwards[0]
        raise InputError(f"times must increase, but {found[i + 1]:g} follows {found[i]:g}.")
    if generations and ((found != found.round()).any() or np.ptp(found) > 1e7):
        raise InputError("With Generations, times must be whole numbers, at most ten million apart.")
    return found


def _read_initial(given: Any) -> Law | np.ndarray:
    """A law, or numbers."""
    if isinstance(given, list | tuple) and any(isinstance(part, Law) for part in given):
        return Independent(given)
    try:
        return given if isinstance(given, Law) else np.array(given, float)
    except (TypeError, ValueError):
        raise ModelError(f"initial is {given!r:.60}: it must be a law, such as zk.laws.Normal(0, 1).") from None


def _initial(given: Law | np.ndarray, dim: int, mutation: Mutation) -> Law:
    """A law, from a law, a point, or each type's share."""
    if not isinstance(given, Law):
        point = not mutation.finite or given.size in (1, dim)
        if point and isinstance(mutation.kernel, TransitionMatrix) and given.size == len(mutation.types()):
            point = (mutation.types() == given.ravel()).all(1).any()
        if point:
            given = Point(given)
        elif given.shape == mutation.types().shape[:1] and (given >= 0).all() and 0 < given.sum() < np.inf:
            return Atoms(mutation.types() if dim > 1 else mutation.types()[:, 0], given / given.sum())
        else:
            raise ModelError(f"initial must be a law, or a share for each of the {len(mutation.types())} types.")
    law = widened(given, dim)
    if isinstance(mutation.kernel, SiteFlip):
        letters = np.arange(mutation.kernel.letters, dtype=float)[:, None] * np.ones(dim)
        fits = not isinstance(law, Named) or law.discrete and np.allclose(np.exp(law.logpdf(letters)).sum(0), 1)
    else:
        fits = not mutation.finite or law.discrete and np.isclose(np.exp(log_density(law, mutation.types())).sum(), 1)
    if not fits:
        raise ModelError(f"The initial law {law!r:.60} has mass on values that are not among the types.")
    return law


def _lookup(table: Any, mutation: Mutation) -> Callable[[jnp.ndarray], jnp.ndarray]:
    """A fitness from its value for each type."""
    types, values = mutation.types(), np.asarray(table)
    if values.shape != types.shape[:1] or values.dtype.kind not in "fiu":
        raise ModelError(f"fitness must be a function, or one number for each of the {len(types)} types.")
    if isinstance(mutation.kernel, SiteFlip):
        places = mutation.kernel.letters ** np.arange(types.shape[1])[::-1]
        return lambda x: jnp.asarray(values)[(x @ places).astype(int)]
    return lambda x: jnp.asarray(values)[nearest(types, x)]
