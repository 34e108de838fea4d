"""A flow on given nodes: the first lattice, the kernel on any lattice, and what a step of that costs."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.laws.states import log_density
from zakai.selection.dynamics import Diffusing, Mutation
from zakai.selection.fitness import Fitness, Population, number
from zakai.selection.landscape import heights
from zakai.selection.lattice import Lattice, Shifts
from zakai.selection.laws import bumps, independent
from zakai.selection.masses import Masses
from zakai.selection.problem import FlowProblem
from zakai.transitions.jumps import AdditiveJump, JumpKernel, TransitionMatrix

MOST_NODES = 3e6

DENSE = 6200
"""The most nodes for work on all pairs of them."""

CELLS_IN_SD = {1: 6, 2: 2.8, 3: 2.2}
"""Of the first lattice, by dimension, for the narrowest component that it must hold. On a line, nodes are cheap."""

FEWEST_CELLS = 34
"""Along an axis of the first lattice, so that the stencils have room."""


class TooLarge(Exception):
    """The next run would pass a limit."""


def first_lattice(problem: FlowProblem) -> Lattice:
    """It holds the initial law and one jump, with room for the first mutation."""
    kernel = problem.mutation.kernel
    centres, widths = bumps(problem.initial, problem.dim)
    widths = np.maximum(widths, _early_spread(problem, centres[0]))
    if isinstance(kernel, AdditiveJump):
        jumps, spreads = bumps(kernel.law, problem.dim)
        centres = np.concatenate([centres, jumps + centres[0]])
        widths = np.concatenate([widths, spreads + 1e-9 * abs(jumps)])
    elif isinstance(kernel, JumpKernel):
        ends, spreads = bumps(kernel.law_from(jnp.asarray(centres[0])), problem.dim)
        centres, widths = np.concatenate([centres, ends]), np.concatenate([widths, spreads])

    reach = (np.sqrt(2 * np.log(100 / problem.tol)) + 1) * widths
    low, high = (centres - reach).min(0), (centres + reach).max(0)
    extent = np.where(high > low, high - low, np.where(low != 0, abs(low), 1))
    # A point has no width to resolve.
    spacing = np.where(widths > 1e-6 * extent, widths, extent / 20).min(0) / CELLS_IN_SD[problem.dim]
    middle, half = (low + high) / 2, np.maximum(extent, FEWEST_CELLS * spacing) / 2
    return Lattice.between(middle - half, middle + half, spacing)


def _early_spread(problem: FlowProblem, x: np.ndarray) -> np.ndarray:
    """(dim,): how far noise spreads a point x until the first report, or until selection holds it."""
    mutation, start = problem.mutation, problem.times[0]
    noise = mutation.noise
    if mutation.diffusing is Diffusing.GENERAL:
        noise = np.linalg.norm(mutation.fk.transition(mutation.fk.blank_step).C(jnp.asarray(x), start), axis=1)
    first_gap = np.append(problem.times[problem.times > start] - start, 0)[0]
    radii = np.geomspace(1e-6, 0.5, 60)[:, None] * noise * np.sqrt(first_gap)
    probes = x + np.multiply.outer([0, -1, 1], radii[:, None] * np.eye(problem.dim))
    values = heights(problem.fitness, probes, start, Population(np.stack([x, x]), np.full(2, 0.5)))
    with np.errstate(invalid="ignore"):
        free = abs(values - values[0]).max(0) * radii**2 < noise**2 / 8
    return np.where(free, radii, 0).max(0)


def padded_shape(lattice: Lattice) -> tuple[int, ...]:
    """`lattice.shape`, or `TooLarge`."""
    if lattice.shape is None or np.prod(lattice.shape) > MOST_NODES:
        cells = " × ".join(map(str, lattice.count))
        raise TooLarge(f"The population spreads too far for its finest features: it needs {cells} nodes or more.")
    return lattice.shape


def on_types(problem: FlowProblem) -> Masses:
    """The kernel for finitely many types."""
    x = problem.mutation.types()
    return _masses(problem, problem.mutation, x, np.ones(len(x), bool), _shares(problem.initial, x))


def on_lattice(problem: FlowProblem, lattice: Lattice, shape: tuple[int, ...]) -> Masses:
    """The kernel on a lattice that is padded to this shape. Kernels of one shape share their compiled code."""
    mutation, jumps = problem.mutation, problem.mutation.kernel
    x, used = lattice.nodes(shape)
    spectrum = _spectrum(problem.fitness, lattice, shape)
    along_axes = independent(jumps.law, problem.dim) if isinstance(jumps, AdditiveJump) else None
    if len(x) > DENSE and (jumps and not along_axes or _pairwise(problem.fitness, spectrum)):
        raise TooLarge(f"The jumps or the fitness work on all pairs of nodes, and {len(x):,} are too many for that.")
    if along_axes:
        mutation = mutation.with_kernel(Shifts.of(along_axes, lattice, shape))
    elif jumps:
        mutation = mutation.with_kernel(TransitionMatrix(_densities(jumps, x) * lattice.spacing.prod(), x))
    kernel = _masses(problem, mutation, x, used, lattice.masses(problem.initial, shape))
    return replace(kernel, shape=shape, lattice=lattice, spectrum=spectrum)


def step_cost(problem: FlowProblem, kernel: Masses) -> float:
    """Of one step, in units of about 20 ns."""
    nodes = len(kernel.x)
    mutation = 1.0
    if problem.mutation.kernel is not None:
        mutation += 8
    if kernel.diffusing is Diffusing.GENERAL:
        mutation += 50
    selection = 0.0 if problem.fitness.linear else 10.0
    if _pairwise(problem.fitness, kernel.spectrum):
        selection += nodes / 3
    return 500 + nodes * ((1 + sum(kernel.shape) / 200) * mutation + selection)


def _masses(problem: FlowProblem, mutation: Mutation, x: np.ndarray, used: np.ndarray, start: np.ndarray) -> Masses:
    return Masses(
        fk=mutation.fk,
        fitness=problem.fitness,
        diffusing=mutation.diffusing,
        generations=mutation.generations,
        x=x,
        used=used,
        start=start,
    )


def _shares(law: Law, types: np.ndarray) -> np.ndarray:
    if isinstance(law, Atoms) and np.array_equal(law.nodes.ravel(), types.ravel()):
        return law.weights
    return np.exp(log_density(law, types))


@jax.jit
def _densities(kernel: AdditiveJump | JumpKernel, x: Array) -> Array:
    return jnp.exp(jax.vmap(kernel.log_density, (0, None))(x, x))


def _pairwise(fitness: Fitness, spectrum: np.ndarray | None) -> bool:
    """Whether the fitness works on all pairs of nodes."""
    return bool(fitness.interaction and spectrum is None) or not fitness.linear and fitness.pairwise


def _spectrum(fitness: Fitness, lattice: Lattice, shape: tuple[int, ...]) -> np.ndarray | None:
    """The interaction's Fourier transform, if moving both x and y across the lattice leaves it as it is."""
    if fitness.interaction is None:
        return None
    offsets = np.meshgrid(*(np.fft.fftfreq(2 * size, 1 / (2 * size)) for size in shape), indexing="ij")
    offsets = np.clip(np.stack(offsets, -1).reshape(-1, len(shape)), 1 - lattice.count, lattice.count - 1)
    places = np.random.default_rng(0).uniform(lattice.low, lattice.high, offsets.shape)
    here, there = (np.asarray(_interaction(fitness, y + offsets * lattice.spacing, y)) for y in (0 * places, places))
    same = np.isfinite(here).all() and abs(here - there).max() <= 1e-12 * abs(here).max()
    return np.fft.rfftn(here.reshape([2 * size for size in shape])) if same else None


@partial(jax.jit, static_argnums=0)
def _interaction(fitness: Fitness, x: Array, y: Array) -> Array:
    assert fitness.interaction is not None
    interaction = fitness.interaction
    return jax.vmap(lambda x, y: number(interaction(x, y)))(x, y)
