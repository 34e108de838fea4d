"""The ground state h* of H = -(c²/2)Δ - σ. The flow settles on h* / ∫h*, at the rate of the spectral gap."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.arguments import one_of, whole
from zakai.display.presented import Summarised
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.laws import Law, Normal
from zakai.numerics.precision import float64
from zakai.selection.evolve import dimension, evolve
from zakai.selection.fitness import Fitness
from zakai.selection.flow import listing, measured
from zakai.selection.landscape import Landscape, Peaks, no_ground_state
from zakai.selection.laws import widened
from zakai.selection.mutation import Parts, read_bounds
from zakai.solvers.options import Options

if TYPE_CHECKING:
    from zakai.selection.solved import Solved

AIMS = 1e-9, 1e-6, 1e-5
"""In one to three dimensions, without a tol of the user's."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GroundState(Summarised):
    """Particles give no gap and no minimiser, and their `energy_error` is one standard error."""

    method: str
    energy: float  # λ₀; the stationary population's mean fitness is its negative
    energy_error: float
    gap: float | None = None
    gap_error: float | None = None
    error: float  # in the units in which `tol` bounds it
    landscape: Landscape
    solved: "Solved | None" = None
    population: Callable[[], Law]

    @cached_property
    def law(self) -> Law:
        """The stationary population, h* / ∫h*."""
        return self.population()

    def minimiser(self, x: Any) -> Any:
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

        fitness, reader, scales = self.landscape.fitness, Reader(), np.linalg.norm(self.landscape.axes, axis=1)
        x = [Variable(f"x{i}", -np.inf, np.inf) for i in range(fitness.dim)]
        # A wall that reflects breaks the theorem: between close walls the gap is set by them.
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
    def distance_bound(self, initial: Law, t: Any) -> Any:
        """A bound on ‖h_t - h*‖₂ for the flow from `initial`, with h_t = μ_t / ‖μ_t‖₂.

        It is exp(-gap t) √(1 - s²) / s, where s is the overlap of h_0 and h*.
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
    fitness: Any,
    dim: int | None = None,
    mutation: Any = 1.0,
    *,
    tol: float | None = None,
    bounds: Any = None,
    method: str = "auto",
    particles: int | None = None,
    runs: int = 16,
    seed: int = 0,
) -> GroundState:
    """The least energy (c²/2) ∫|∇h|² - ∫σh² with ∫h² = 1, the gap above it, and the stationary population.

    `fitness` is σ, a JAX function of x of shape (dim,). `mutation` is c, or one for each dimension. `bounds` reflect.
    `method` is "grid", up to three dimensions, or "moran". An `AccuracyError` says if there is no ground state.
    """
    one_of("method", method, ("auto", "grid", "moran"))
    Options(tol=tol, seed=seed, particles=particles)
    parts, limits = Parts.of(mutation), None if bounds is None else read_bounds(bounds)
    if parts.kernel is not None or not isinstance(parts.diffusion, np.ndarray) or not parts.diffusion.all():
        raise ModelError(f"mutation is {mutation!r:.60}: a ground state needs a positive c, or one for each dimension.")
    dim = dimension(dim, parts.sizes | ({} if limits is None else {"bounds": len(limits)}))
    rates = Fitness.of(dim, fitness)
    if rates.arity > 1:
        raise ModelError("A ground state needs a fitness of x alone, free of the time and the population.")
    if method == "grid" and dim > 3:
        raise InputError(f"The grid takes 1 to 3 dimensions, not {dim}. Use method='moran'.")
    limits = np.tile([-np.inf, np.inf], (dim, 1)) if limits is None else limits
    landscape = Landscape(rates, limits, np.zeros(dim), parts.diffusion * np.eye(dim))
    with np.errstate(all="ignore"):
        peaks = landscape.peaks()
        if method == "moran" or dim > 3 or method == "auto" and particles:
            state = _sampled(landscape, peaks, tol, particles, whole("runs", runs, 2), seed)
            failure_reason = "Use more particles."
        else:
            state, failure_reason = _meshed(landscape, peaks, tol)
    if state.error > (tol or 1):
        raise AccuracyError(
            f"The ground state's error is {state.error:.2g}, against a tol of {tol or 1:g}. {failure_reason}", state
        )
    return state


def _meshed(landscape: Landscape, peaks: Peaks, tol: float | None) -> tuple[GroundState, str]:
    from zakai.selection.domain import attempts

    aim, best, idle = tol or AIMS[landscape.fitness.dim - 1], None, 0
    for solved, errors in attempts(landscape, peaks, aim, tol is not None):
        idle = idle + 1 if best and errors.worst > 0.7 * best[1].worst else 0
        best = (solved, errors) if best is None or errors.worst <= best[1].worst else best
        if errors.worst <= aim or idle == 4 or solved.states.gap < solved.states.noise:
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
    blurred = solved.states.gap < 1e-7 * peaks.energy
    return state, "The gap is too small to resolve." if blurred else "The fitness is too rough for the mesh."


def _sampled(
    landscape: Landscape, peaks: Peaks, tol: float | None, count: int | None, runs: int, seed: int
) -> GroundState:
    """The rate of growth of Moran populations, once that and their spread have settled."""
    c, bounded = np.diag(landscape.axes), np.isfinite(landscape.bounds).any()
    start, span = Normal(landscape.place(peaks.x[0]), c * peaks.widths[0]), 12 * peaks.widths[0].max() ** 2
    particles, doublings = count or 2000, 0
    while True:
        options: Any = dict(bounds=landscape.bounds if bounded else None, particles=particles, runs=runs, seed=seed)
        flow = evolve(landscape.fitness.function, start, np.linspace(0, span, 4), c, "moran", **options)
        assert flow.run_log_growth is not None
        early, late = -np.diff(flow.run_log_growth[1:], axis=0) / (span / 3)
        # The log of an unbiased growth is low by half its variance, which is the bias of a finite population.
        rates = (early + late) / 2
        energy, error = rates.mean() - rates.var(ddof=1) * span / 3, rates.std(ddof=1) / np.sqrt(runs)
        error = max(error, flow.errors.log_growth[-1] / span)  # which holds any bias at a lethal wall
        settled = abs((late - early).mean()) < 4 * (late - early).std(ddof=1) / np.sqrt(runs) + 1e-12 * abs(energy)
        if not settled or (flow.sd[3] - 1.1 * flow.sd[2] > 4 * flow.errors.sd[3]).any():
            if (doublings := doublings + 1) > 5:
                raise no_ground_state("however long the time, the population keeps changing")
            span *= 2
        elif not count and tol and particles < 1e5 and 1 < error / peaks.energy / tol < 2 * np.sqrt(128e3 / particles):
            particles *= 4
        else:
            figures = dict(energy=float(energy), energy_error=float(error), error=float(error / peaks.energy))
            return GroundState(method="moran", **figures, landscape=landscape, population=partial(flow.law, -1))  # type: ignore[arg-type]
