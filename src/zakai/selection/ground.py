"""The ground state h* of H = -(c²/2)Δ - σ. The flow settles on h* / ∫h*, at the rate of the spectral gap."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from zakai.arguments import one_of, whole
from zakai.core.adapt import adapt
from zakai.display.presented import Summarised
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.laws import Law
from zakai.numerics.precision import float64
from zakai.numerics.trees import Numbers
from zakai.selection.evolve import dimension
from zakai.selection.fitness import Fitness
from zakai.selection.flow import listing, measured
from zakai.selection.growth import GrowthRefinement
from zakai.selection.landscape import Landscape, Peaks
from zakai.selection.laws import widened
from zakai.selection.mutation import Parts, read_bounds
from zakai.solvers.options import Options

if TYPE_CHECKING:
    from zakai.selection.mesh_solution import MeshSolution

AIMS = 1e-9, 1e-6, 1e-5
"""In one to three dimensions, without a tol of the user's."""

PATIENCE = 4
"""So many meshes in a row that hardly lessen the error end the search."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GroundState(Summarised):
    """The lowest level of H = -(c²/2)Δ - σ, and its state h*.

    Attributes:
        method: "grid" or "moran".
        energy: The lowest level λ₀. The stationary population's mean fitness is its negative.
        energy_error: Its error: a cautious estimate on a grid, and one standard error with particles.
        gap: The distance to the next level, which is the rate at which a flow settles. None with particles.
        gap_error: Its error.
        error: The largest error, in the units in which `tol` bounds it.
    """

    method: str
    energy: float
    energy_error: float
    gap: float | None = None
    gap_error: float | None = None
    error: float
    landscape: Landscape
    solved: "MeshSolution | None" = None
    population: Callable[[], Law]

    @cached_property
    def law(self) -> Law:
        """The stationary population, h* / ∫h*."""
        return self.population()

    def minimiser(self, x: ArrayLike) -> Numbers:
        """h* at types (..., dim), or at numbers in one dimension. It is positive, and ∫h*² = 1."""
        if self.solved is None:
            raise InputError("Particles give no minimiser: use method='grid', in up to three dimensions.")
        return self.solved.minimiser(x)

    @cached_property
    @float64
    def gap_bound(self) -> float | None:
        """c√k, where -∇²σ ≥ k > 0 has been proven everywhere; else None. The gap is at least that (Brascamp–Lieb)."""
        from zakai.numerics.proofs.algebra import Unprovable, Variable
        from zakai.numerics.proofs.least import least
        from zakai.numerics.proofs.tracing import Reader, lift

        fitness, reader = self.landscape.fitness, Reader()
        scales = np.linalg.norm(self.landscape.axes, axis=1)
        x = [Variable(f"x{i}", -np.inf, np.inf) for i in range(fitness.dim)]
        # A boundary that reflects breaks the theorem: between close ones the gap is set by them.
        if fitness.kinked or np.isfinite(self.landscape.bounds).any() or len(x) > 12:
            return None
        try:
            value = reader(fitness.__call__, x).item()
            if not all(least(u).bound > 0 or least(-u).bound > 0 for u in reader.divisors):
                return None
            bend = np.array([[-value.derivative(a).derivative(b) for a in x] for b in x], object)
            k = least(lift(bend * np.outer(scales, scales))).bound
        except Unprovable:
            return None
        return float(np.sqrt(k)) if k > 0 else None

    @float64
    def distance_bound(self, initial: Law, t: ArrayLike) -> Numbers:
        """A bound on ‖h_t - h*‖₂ for the flow from `initial`, with h_t = μ_t / ‖μ_t‖₂.

        It is exp(-gap t) √(1 - s²) / s, where s is the overlap of h_0 and h*.

        Args:
            initial: The law at time 0. It must have a density.
            t: A time from 0 on, or an array of them.

        Returns:
            The bound, in the shape of `t`.
        """
        dim, t = self.landscape.fitness.dim, np.asarray(t, float)
        law = widened(initial, dim)
        if self.solved is None or law.discrete or not (t >= 0).all():
            raise InputError("The bound needs a ground state from the grid, a law with a density, and times from 0 on.")
        overlap = min(self.solved.overlap(law), 1.0)
        with np.errstate(divide="ignore"):
            return np.exp(-self.solved.states.gap * t) * np.sqrt(1 - overlap**2) / np.float64(max(overlap, 0))

    def __repr__(self) -> str:
        lines = {"method": f"{self.method}  (estimated error {self.error:.1e})"}
        lines["energy"] = measured(self.energy, self.energy_error)
        return listing(lines | ({} if self.gap is None else {"gap": measured(self.gap, self.gap_error or 0)}))


@float64
def ground_state(
    fitness: Callable[..., ArrayLike],
    dim: int | None = None,
    mutation: ArrayLike = 1.0,
    *,
    tol: float | None = None,
    bounds: Any = None,
    method: str = "auto",
    particles: int | None = None,
    runs: int = 16,
    seed: int = 0,
) -> GroundState:
    """Find where a population settles: the least energy (c²/2) ∫|∇h|² - ∫σh² over ∫h² = 1, and the gap above it.

    Args:
        fitness: σ, a JAX function that gives one number for x of shape (dim,). A value of -inf kills.
        dim: The dimension of x, if neither `mutation` nor `bounds` tells it. By default 1.
        mutation: c in the generator (c²/2)Δ: a positive number, or of shape (dim,).
        tol: The error allowed in the gap as a share of itself, in the law's moments in sds, and in the energy in units
            of the zero-point energy.
        bounds: A pair (low, high) for each dimension, which reflect. None is no bound.
        method: "grid", for up to three dimensions; "moran", which gives no gap and no minimiser; or "auto".
        particles: The size of each of Moran's populations. By default it grows until `tol` is met.
        runs: The number of independent populations, whose scatter gives the standard error.
        seed: The seed of the particles.

    Returns:
        The energy and the gap with their errors, the minimiser, and the stationary population.

    Raises:
        AccuracyError: If there is no ground state, or if `tol` cannot be met.
    """
    one_of("method", method, ("auto", "grid", "moran"))
    Options(tol=tol, seed=seed, particles=particles)
    parts = Parts.of(mutation)
    limits = None if bounds is None else read_bounds(bounds)
    c = parts.continuous
    if parts.kernel is not None or not isinstance(c, np.ndarray) or not c.all():
        raise ModelError(f"mutation is {mutation!r:.60}: a ground state needs a positive c, or one for each dimension.")
    dim = dimension(dim, parts.sizes | ({} if limits is None else {"bounds": len(limits)}))
    checked = Fitness.of(dim, fitness)
    if checked.arity > 1:
        raise ModelError("A ground state needs a fitness of x alone, free of the time and the population.")
    if method == "grid" and dim > 3:
        raise InputError(f"The grid takes 1 to 3 dimensions, not {dim}. Use method='moran'.")
    limits = np.tile([-np.inf, np.inf], (dim, 1)) if limits is None else limits
    landscape = Landscape(checked, limits, np.zeros(dim), c * np.eye(dim))
    with np.errstate(all="ignore"):
        peaks = landscape.peaks()
        if method == "moran" or dim > 3 or method == "auto" and particles:
            state = _sampled(GrowthRefinement(landscape, peaks, tol, particles, whole("runs", runs, 2), seed))
            failure_reason = "Use more particles."
        else:
            state, failure_reason = _meshed(landscape, peaks, tol)
    if state.error > (tol or 1):
        raise AccuracyError(
            f"The ground state's error is {state.error:.2g}, against a tol of {tol or 1:g}. {failure_reason}", state
        )
    return state


def _meshed(landscape: Landscape, peaks: Peaks, tol: float | None) -> tuple[GroundState, str]:
    """The best state on any mesh, and what limits it."""
    from zakai.selection.domain import MeshRefinement  # it needs SciPy, which is slow to import

    aim = tol or AIMS[landscape.fitness.dim - 1]
    best, idle = None, 0
    for solved, errors, _ in adapt(MeshRefinement(landscape, peaks, aim, tol is not None)):
        if errors is None:
            continue
        idle = idle + 1 if best and errors.worst > 0.7 * best[1].worst else 0
        if best is None or errors.worst <= best[1].worst:
            best = solved, errors
        if errors.worst <= aim or idle == PATIENCE or solved.states.gap < solved.states.roundoff:
            break
    assert best is not None
    solved, errors = best
    state = GroundState(
        method="grid",
        energy=float(solved.states.energy),
        energy_error=float(errors.energy),
        gap=float(min(solved.states.gap, landscape.threshold() - solved.states.energy)),
        gap_error=float(errors.gap),
        error=errors.worst,
        landscape=landscape,
        solved=solved,
        population=solved.law,
    )
    tiny_gap = solved.states.gap < 1e-7 * peaks.energy
    return state, "The gap is too small to resolve." if tiny_gap else "The fitness is too rough for the mesh."


def _sampled(refinement: GrowthRefinement) -> GroundState:
    *_, growth = adapt(refinement)
    return GroundState(
        method="moran",
        energy=growth.energy,
        energy_error=growth.error,
        error=float(growth.error / refinement.peaks.energy),
        landscape=refinement.landscape,
        population=partial(growth.flow.law, -1),
    )
