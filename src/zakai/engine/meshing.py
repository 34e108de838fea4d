"""Plans for one state on a fixed mesh.

Each round runs the filter at two degrees, the lower one without the mesh's outermost elements, so that their
difference shows both a lack of resolution and mass that matters beyond the ends. The next mesh then spreads the
roughness of the laws evenly over its elements, and reaches as far as they have mass.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.knots import resolve_time, subdivide
from zakai.engine.plan import Attempt, Plan, Problem
from zakai.engine.signs import require_defined
from zakai.engine.sweep import Run, join, take
from zakai.errors import ModelError
from zakai.laws import Point, Stationary
from zakai.methods.grid.common import Region
from zakai.methods.grid.fixed import FixedGrid, coefficients, prior_law
from zakai.methods.method import Report
from zakai.model.structure import structure
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.elements import Mesh, lobatto
from zakai.numerics.jaxprs import switches
from zakai.numerics.quadrature import crossings
from zakai.numerics.semigroup import choose_digits

FINE, COARSE = 16, 12
CHECK = (-2.0, 2.0)
"""Twice the difference covers the finer result's error even if that falls only as degree^-1.5."""

SIZES = (144, 208, 304, 432, 624, 880, 1264)
"""Meshes are padded to these numbers of nodes."""

ROUNDS = 40


class Survey(NamedTuple):
    """What a run shows of its mesh. Both arrays have the worst row's value for each element."""

    report: Report
    mass: np.ndarray  # probability, or the share of the variance
    roughness: np.ndarray  # the same, of the density's highest Legendre terms
    nodes: np.ndarray  # each node's mass, summed over the rows


@dataclass(frozen=True)
class Meshing:
    """A problem, with what it takes to run any mesh on it."""

    problem: Problem
    rows: Rows
    region: Region

    def run(self, mesh: Mesh, size: int, lean: bool = False, spacing: float = 1.0) -> Run:
        system, params = self.problem.system, self.problem.params
        found, operators = structure(system, params), mesh.operators(size, max(mesh.degree, FINE) * (not lean))
        digits = None
        if not (found.timed or found.driven or system.next):
            slack = min(1e-9, 1e-3 * self.problem.tol)
            digits = choose_digits(self.rows.gap, slack, lambda: self.rate(operators))
        method = FixedGrid(
            system=system, structure=found, region=self.region, lean=lean, mesh=operators, digits=digits, spacing=spacing
        )
        return Run(method, self.rows, longest=max(64, 4096 * 144 // max(size, 144)))

    def rate(self, operators: Any) -> float:
        """The norm of the generator."""
        drift, variance = _coefficients(self.problem.system, self.problem.params, take(self.rows, 0), operators.x)
        sizes = abs(drift) * abs(operators.first).sum(1) + variance / 2 * abs(operators.second).sum(1)
        return float(np.nanmax(sizes, initial=0))

    def plan(self, mesh: Mesh, size: int) -> Plan:
        inner = mesh.edges[(not (mesh.walls[0] or mesh.circle)) : len(mesh.edges) - (not (mesh.walls[1] or mesh.circle))]
        coarse = self.run(replace(mesh, edges=inner, degree=COARSE), size, spacing=1.3)
        fine = self.run(mesh, size)
        if not structure(self.problem.system, self.problem.params).timed or self.problem.system.next:
            return Plan("grid", (fine, coarse), (1, 0), [CHECK], self.region.wrap)
        halved = replace(fine, rows=subdivide(self.rows, 2))
        return Plan("grid", (halved, fine, coarse), (1, 0, 0), [(0, *CHECK), (-1, 1, 0)], self.region.wrap)

    def survey(self, mesh: Mesh, run: Run) -> Survey:
        reports, mass, roughness, nodes = [], 0.0, 0.0, 0.0
        x, widths, top = run.method.mesh.x, np.diff(mesh.edges), lobatto(mesh.degree)[3][-3:].T
        start = 0
        for _, report, notes in run.chunks(self.problem.params, notes=True):
            rows = take(run.rows, slice(start, start := start + len(report.loglik)))
            moving = np.ones(len(rows.t), bool) if notes.atom is None else np.isnan(notes.atom)
            spread = np.nan_to_num(((x - report.mean) / report.sd) ** 2, posinf=0) * (not mesh.circle)
            needed = notes.predicted[moving & ~(rows.first & (rows.gap == 0))]
            for masses, weight in ((needed, 1), (notes.posterior[moving], 1 + spread[moving])):
                density = mesh.densities(masses)
                weight = np.minimum(weight, 1e30) if np.isscalar(weight) else np.median(weight[:, mesh.index[:, :: mesh.degree // 2]], -1)
                mass = np.maximum(mass, (abs(masses[:, mesh.index]).sum(-1) * weight).max(0, initial=0))
                roughness = np.maximum(roughness, (abs(density @ top).sum(-1) * widths * weight).max(0, initial=0))
                nodes = nodes + masses[:, : mesh.size].sum(0)
            reports.append(report)
        return Survey(join(reports), mass, roughness, nodes)


class Settled(NamedTuple):
    """An attempt, and the mesh behind it."""

    attempt: Attempt
    meshing: Meshing
    mesh: Mesh
    survey: Survey


def refine(problem: Problem, most: int, start: Mesh | None = None) -> Iterator[Settled]:
    """Ever better meshes of at most `most` nodes."""
    system, params, tol = problem.system, problem.params, problem.tol
    region, rows = Region.of(system, params), problem.table.rows
    core, kept, pins = _start(problem, region)
    mesh = start or _mesh(np.linspace(*core, 7), region, pins)
    if structure(system, params).timed and not system.next:
        rows = resolve_time(system, params, rows, mesh.edges[1:-1, None], 1e-3 * tol)
    meshing = Meshing(problem, rows, region)
    rough, faint = min(1e-3, 0.3 * tol**0.5), min(1e-9, 1e-3 * tol) / np.sqrt(len(rows.t))
    size, waited = SIZES[0], 0

    for round_ in range(ROUNDS):
        size = max(size, next(size for size in SIZES if size >= mesh.size))
        plan = meshing.plan(mesh, size)
        survey = meshing.survey(mesh, plan.runs[0])
        signs, errors = survey.report.extra, None
        if not np.isfinite(survey.mass + survey.roughness).all():
            survey = survey._replace(mass=np.ones(len(mesh.edges) - 1), roughness=np.ones(len(mesh.edges) - 1))
        guards = survey.mass[[0, -1]] * np.logical_not(mesh.walls) * (not mesh.circle)
        # A density may be infinite at a wall: its element is fine once it is narrow.
        inner = np.delete(survey.roughness, _narrow_walls(mesh, survey.report))
        ready = inner.max() < 30 * rough and guards.max() < max(1e3 * faint, 0.1 * tol)
        if ready or signs.undefined.max() > tol or (waited := waited + 1) > 8:
            others = [run.reports(params, notes=True) for run in plan.runs[1:]]
            require_defined(plan.runs, [survey.report, *others], tol)
            estimate = plan.combine([survey.report, *others])
            trouble = f"The grid has reached {mesh.size} nodes."
            yield Settled(Attempt(plan, estimate, trouble), meshing, mesh, survey)
            errors = [replace(plan, checks=[check]).combine([survey.report, *others]) for check in plan.checks]
            if len(errors) == 2 and (late := problem.miss(errors[1])) > 0.5:
                pieces = int(np.clip(np.ceil((3 * late) ** 0.25), 2, 4))
                meshing = replace(meshing, rows=subdivide(meshing.rows, pieces))
            if ready and problem.miss(errors[0]) > 0.5:
                rough, faint = rough / 30, faint / 30
            hopeless = round_ > 10 and signs.lost.max() > 0.01 or np.isneginf(estimate.loglik).any()
            if hopeless or rough < 1e-14 or _work(meshing, size) > (2e12 if problem.insist else 3e11):
                return
        pins = np.union1d(pins, _kinks(problem, mesh, plan.runs[0].method.mesh.x[: mesh.size]))
        following = _mesh(_next_edges(mesh, survey, rough, faint, kept), region, pins)
        if following.size > most:
            if errors is None:
                others = [run.reports(params, notes=True) for run in plan.runs[1:]]
                attempt = Attempt(plan, plan.combine([survey.report, *others]), f"The grid would need over {most} nodes.")
                yield Settled(attempt, meshing, mesh, survey)
            return
        mesh = following


def _work(meshing: Meshing, size: int) -> float:
    """Roughly the floating-point operations of a round."""
    found = structure(meshing.problem.system, meshing.problem.params)
    return len(meshing.rows.t) * size**2 * (300 * size if found.timed or found.driven else 4)


def _narrow_walls(mesh: Mesh, report: Report) -> list[int]:
    scale = np.nanmin(report.sd, where=report.sd > 0, initial=np.inf)
    widths = np.diff(mesh.edges)
    return [end % len(widths) for end, wall in zip((0, -1), mesh.walls, strict=True) if wall and widths[end] < 0.03 * scale]


def _next_edges(mesh: Mesh, survey: Survey, rough: float, faint: float, kept: tuple[float, float]) -> np.ndarray:
    """Edges that aim at this roughness in every element, and end one element beyond mass above `faint`."""
    edges, widths = mesh.edges, np.diff(mesh.edges)
    shares = np.clip((survey.roughness / rough) ** (1 / 9), 0.7, 4)
    for end, wall in zip((0, -1), mesh.walls, strict=True):
        if wall and end % len(widths) in _narrow_walls(mesh, survey.report):
            shares[end] = min(shares[end], 1.0 if rough > 1e-6 else 2.0)
    if not mesh.circle:
        (needed,) = np.nonzero((survey.mass > faint) | ((edges[1:] > kept[0]) & (edges[:-1] < kept[1])))
        first, last = (needed[0], needed[-1]) if needed.size else (0, len(widths) - 1)
        edges, shares = edges[first : last + 2], shares[first : last + 1]
    count = np.append(0, np.cumsum(shares))
    placed = np.interp(np.linspace(0, count[-1], max(3, int(np.ceil(count[-1] - 0.1))) + 1), count, edges)
    if mesh.circle:
        return placed
    sides = []
    for sign, end, at_end in ((-1, 0, first == 0), (1, -1, last == len(widths) - 1)):
        width = abs(placed[end] - placed[end - sign])
        # Mass in the outermost element means an unknown amount beyond it: the more there is, the further we look.
        more = 2 if at_end and survey.mass[end] > 1e3 * faint else 1
        step = max(width, np.ptp(placed) / 4) if at_end and survey.mass[end] > 1e-3 else width
        sides.append(placed[end] + sign * step * np.array([1.0, 3.0])[:more])
    return np.sort(np.concatenate([placed, *sides]))


def _mesh(edges: np.ndarray, region: Region, pins: np.ndarray) -> Mesh:
    """The mesh with these edges, cut to the region, with an edge on each of `pins`."""
    (low,), (high,), (period,) = region
    edges = np.unique(np.clip(edges, low, high))
    for end, wall in ((0, low), (-1, high)):
        # Rather than stop just short of a wall, or leave a sliver beside it, reach it.
        inner = 1 + 3 * end
        if abs(edges[end] - wall) < 0.3 * abs(edges[inner] - edges[end]):
            edges[end] = wall
    free = np.ones(len(edges), bool)
    for pin in pins[(pins > edges[0]) & (pins < edges[-1])]:
        nearest = 1 + np.argmin(abs(edges[1:-1] - pin))
        if free[nearest]:
            edges[nearest], free[nearest] = pin, False
        elif abs(edges[nearest] - pin) > 1e-9 * np.ptp(edges):
            place = np.searchsorted(edges, pin)
            edges, free = np.insert(edges, place, pin), np.insert(free, place, False)
    return Mesh(np.unique(edges), FINE, (bool(edges[0] == low), bool(edges[-1] == high)), bool(np.isfinite(period)))


def _start(problem: Problem, region: Region) -> tuple[tuple[float, float], tuple[float, float], np.ndarray]:
    """Where the priors lie; the part of that which must stay on the mesh; and the points where they are not smooth."""
    rows = problem.table.rows
    firsts = take(rows, np.flatnonzero(rows.first))
    centres, scales, corners, heavy = jax.device_get(_priors(problem.system, region, problem.params, firsts))
    if not np.isfinite(centres + scales).all():
        raise ModelError("The state has no stationary law, or its prior is undefined at these parameter values.")
    reach = np.sqrt(2 * np.log(1e3 / problem.tol)) + 1
    low, high = np.clip([(centres - reach * scales).min(), (centres + reach * scales).max()], *region.low, *region.high)
    if not low < high:
        low, high = np.clip([low - scales.max() * reach, high + scales.max() * reach], *region.low, *region.high)
    if region.circles[0]:
        low, high = -region.period[0] / 2, region.period[0] / 2
    kept = (np.inf, -np.inf)
    if firsts.gap.any() or problem.table.rows.gap.size and heavy < 0:
        kept = (centres - scales).min(), (centres + scales).max()
    pins = np.unique(corners[np.isfinite(corners)])
    return (low, high), kept, pins if len(pins) <= 4 else pins[:0]


@partial(jax.jit, static_argnums=(0, 1))
def _priors(system: System, region: Region, params: Values, firsts: Rows) -> Any:
    def one(row: Rows) -> tuple[Array, Array, Array, Any]:
        law = prior_law(system, structure(system, params), region, params, row)
        if isinstance(law, Stationary):
            return jnp.clip(jnp.zeros(1), *region.low, *region.high), jnp.ones(1), jnp.zeros(0), 0
        if isinstance(law, Point):
            x = jnp.reshape(law.value, 1) + 0.0
            drift, variance = coefficients(system, x[0], row.t, system.values(params, row.held))
            scale = jnp.sqrt(variance) + abs(drift) + 0.1 * abs(x)
            return x, jnp.where(scale > 0, scale, 1) / 8, x, -1
        return *law.landmarks(), jnp.stack(law.support).ravel(), 0

    centres, scales, corners, known = jax.vmap(one)(firsts)
    return centres, scales, corners, known.min()


@partial(jax.jit, static_argnums=0)
def _coefficients(system: System, params: Values, row: Rows, x: Array) -> tuple[Array, Array]:
    return jax.vmap(lambda x: coefficients(system, x, row.t, system.values(params, row.held)))(x)


def _kinks(problem: Problem, mesh: Mesh, x: np.ndarray) -> np.ndarray:
    """Where the coefficients jump or kink."""
    system, row = problem.system, take(problem.table.rows, 0)

    def corners(x: Array) -> Array:
        return switches(lambda x: coefficients(system, x, row.t, system.values(problem.params, row.held)))(x)

    if not jax.eval_shape(corners, 0.0).size:
        return np.zeros(0)
    probes = np.interp(np.linspace(0, len(x) - 1, 256), np.arange(len(x)), x)
    roots = np.asarray(_roots(system, problem.params, row, probes))
    return roots[roots > probes[0]]


@partial(jax.jit, static_argnums=0)
def _roots(system: System, params: Values, row: Rows, probes: Array) -> Array:
    corners = switches(lambda x: coefficients(system, x, row.t, system.values(params, row.held)))
    return crossings(jax.vmap(jax.vmap(corners)), probes[None], 16)[0]
