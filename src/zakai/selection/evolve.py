"""The flow ∂μ = L*μ + (σ - ⟨μ, σ⟩) μ: the filter's equation, with a fitness in place of a log-likelihood."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from zakai.arguments import one_of, whole
from zakai.core.solver import DEFAULT_TOL
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.laws import Law, Point
from zakai.laws.named import Named
from zakai.laws.on_grid.law import Atoms
from zakai.numerics.precision import float64
from zakai.selection import gridding, sampling
from zakai.selection.fitness import Fitness
from zakai.selection.flow import Flow
from zakai.selection.kernels import Flip, Matrix, Mutation, index
from zakai.selection.laws import Independent, log_density, widened
from zakai.selection.mutation import Diffusion, Parts, read_bounds
from zakai.selection.refuges import far_peaks
from zakai.selection.task import Found, Task
from zakai.solvers.options import Options

METHODS = "auto", "grid", "moran", "feynman-kac"

AIMS = {1: 1e-6, 2: 1e-6, 3: 1e-3}
"""What a lattice aims at, without a tol of the user's."""


@float64
def evolve(
    fitness: Any,
    initial: Any,
    times: Any,
    mutation: Any = 1.0,
    method: str = "auto",
    *,
    tol: float | None = None,
    dim: int | None = None,
    bounds: Any = None,
    interaction: Any = None,
    potential: Any = None,
    particles: int | None = None,
    runs: int = 16,
    exact: bool | None = None,
    seed: int = 0,
) -> Flow:
    """Follow a population, whose law is `initial` at times[0], under mutation and selection.

    `fitness` is a JAX function f(x), f(x, t) or f(x, t, population) of a type x of shape (dim,). To that are added the
    mean of `interaction(x, y)` over the population, and the derivative of `potential(population)`. `mutation` is c in
    the generator (c²/2)Δ, or a `Diffusion`, `Jumps`, a list of the two, `Rates`, `Sequences` or `Generations`.

    `method` is "grid" (up to three dimensions, or finitely many types), "moran" or "feynman-kac". The last two follow
    `runs` independent populations of so many `particles`. `tol` is met, or an `AccuracyError` carries the best result.
    """
    one_of("method", method, METHODS)
    Options(tol=tol, seed=seed, particles=particles)
    parts, limits = Parts.of(mutation), None if bounds is None else read_bounds(bounds)
    sizes = parts.sizes | ({} if limits is None else {"bounds": len(limits)})
    initial = _read_initial(initial)
    if isinstance(initial, Law) and initial.size > 1:
        sizes["the initial law"] = initial.size
    elif not isinstance(initial, Law) and initial.size > 1 and not isinstance(parts.kernel, Flip | Matrix):
        sizes["the initial point"] = initial.size
    dim = dimension(dim, sizes)
    change = parts.mutation(dim, None if limits is None else tuple(map(tuple, limits.tolist())))
    if change.finite and isinstance(fitness, list | tuple | np.ndarray | jnp.ndarray):
        fitness = _lookup(fitness, change)
    rates, law = Fitness.of(dim, fitness, interaction, potential), _initial(initial, dim, change)

    listed = change.finite and (not isinstance(change.kernel, Flip) or change.kernel.letters**dim <= 2**16)
    if method == "auto":
        method = "grid" if particles is None and (listed or dim <= 3 and not change.finite) else "moran"
    aim = tol or (0.05 if method != "grid" else 1e-6 if change.finite else AIMS.get(dim, 1))
    task = Task(rates, change, law, _times(times, change.generations), aim, tol is not None)
    if method == "grid":
        found = _on_grid(task, parts)
    else:
        how = sampling.Sampling(method == "moran", particles, whole("runs", runs, 2), exact, seed)
        found = sampling.solve(task, how)
    flow = Flow.of(task, method, found)
    if found.error > (tol or (1 if method == "grid" or particles is None else np.inf)):
        raise AccuracyError(
            f"The flow's error is {found.error:.2g}, against a tol of {aim:g}. {found.failure_reason}", flow
        )
    return flow


def dimension(dim: int | None, sizes: dict[str, int]) -> int:
    """The one that all things agree on."""
    sizes = sizes if dim is None else {"dim": whole("dim", dim)} | sizes
    if len(set(sizes.values())) > 1:
        raise InputError(f"The dimensions differ: {', '.join(f'{size} by {name}' for name, size in sizes.items())}.")
    return next(iter(sizes.values()), 1)


def _on_grid(task: Task, parts: Parts) -> Found:
    """The lattice for smooth flows and for all that a filter cannot do; the filter's own grids for the rest."""
    mutation, fitness, bounded = task.mutation, task.fitness, task.mutation.space.bounded.any()
    if task.dim > 3 and not mutation.finite:
        raise InputError(f"The grid takes 1 to 3 dimensions, not {task.dim}. Use method='moran'.")
    filters = fitness.linear and mutation.kernel is None and isinstance(task.initial, Named) and np.ptp(task.times) > 0
    if bounded and not filters:
        raise InputError("With bounds, a grid needs a named initial law and a fitness that is free of the population.")
    rough = filters and (bounded or fitness.kinked or task.initial.heavy)
    if not filters or (rough and _led_from_afar(task, parts)):
        return gridding.solve(task)

    from zakai.selection import filtering

    if rough:
        return filtering.solve(task if task.strict else replace(task, tol=DEFAULT_TOL[task.dim]))
    try:
        found = gridding.solve(task)
    except AccuracyError:
        return filtering.solve(task)
    if found.error > (task.tol if task.strict else DEFAULT_TOL[task.dim]):
        with suppress(AccuracyError):
            return min(found, filtering.solve(task), key=lambda each: each.error)
    return found


def _led_from_afar(task: Task, parts: Parts) -> bool:
    """Whether a far peak may take over, which only the lattice can follow. With bounds that is a refusal."""
    walls = task.mutation.space
    if task.initial.heavy or (walls.bounded.any() and isinstance(parts.diffusion, Diffusion)):
        return False
    x = far_peaks(replace(task, mutation=parts.mutation(task.dim, None)))
    x = x[((x >= walls.low) & (x <= walls.high)).all(1)]
    if len(x) and walls.bounded.any():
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
    for i in np.flatnonzero(np.diff(found) < 0)[:1]:
        raise InputError(f"times must increase, but {found[i + 1]:g} follows {found[i]:g}.")
    if generations and ((found != found.round()).any() or np.ptp(found) > 1e7):
        raise InputError("With Generations, times must be whole numbers, at most ten million apart.")
    return found


def _read_initial(given: Any) -> Any:
    """A law, or numbers."""
    if isinstance(given, list | tuple) and any(isinstance(part, Law) for part in given):
        return Independent(given)
    try:
        return given if isinstance(given, Law) else np.array(given, float)
    except (TypeError, ValueError):
        raise ModelError(f"initial is {given!r:.60}: it must be a law, such as zk.laws.Normal(0, 1).") from None


def _initial(given: Any, dim: int, mutation: Mutation) -> Law:
    """A law, from a law, a point, or each type's share."""
    if not isinstance(given, Law):
        point = not mutation.finite or given.size in (1, dim)
        if point and isinstance(mutation.kernel, Matrix) and given.size == len(mutation.types()):
            point = (mutation.types() == given.ravel()).all(1).any()
        if point:
            given = Point(given)
        elif given.shape == mutation.types().shape[:1] and (given >= 0).all() and 0 < given.sum() < np.inf:
            return Atoms(mutation.types() if dim > 1 else mutation.types()[:, 0], given / given.sum())
        else:
            raise ModelError(f"initial must be a law, or a share for each of the {len(mutation.types())} types.")
    law = widened(given, dim)
    if isinstance(mutation.kernel, Flip):
        letters = np.arange(mutation.kernel.letters, dtype=float)[:, None] * np.ones(dim)
        fits = not isinstance(law, Named) or law.discrete and np.allclose(np.exp(law.logpdf(letters)).sum(0), 1)
    else:
        fits = not mutation.finite or law.discrete and np.isclose(np.exp(log_density(law, mutation.types())).sum(), 1)
    if not fits:
        raise ModelError(f"The initial law {law!r:.60} has mass on values that are not among the types.")
    return law


def _lookup(table: Any, mutation: Mutation) -> Any:
    """A fitness from its value for each type."""
    types, values = mutation.types(), np.asarray(table)
    if values.shape != types.shape[:1] or values.dtype.kind not in "fiu":
        raise ModelError(f"fitness must be a function, or one number for each of the {len(types)} types.")
    if isinstance(mutation.kernel, Flip):
        places = mutation.kernel.letters ** np.arange(types.shape[1])[::-1]
        return lambda x: jnp.asarray(values)[(x @ places).astype(int)]
    return lambda x: jnp.asarray(values)[index(types, x)]
