"""Modes that a filter dropped while they were negligible, and that later rows favour.

No row need fit badly for that, so the kept law shows nothing. `GaussianSum` follows the other modes instead. One that
comes to matter must be found among the filter's own nodes or particles.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zakai.core.hints import Hints
from zakai.core.kernel import Kernel
from zakai.core.lost_modes import rises_again
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.laws import Custom, Mixture, VonMises
from zakai.laws.named import holds
from zakai.laws.wrapped import Wrapped
from zakai.model.terms import Diffusion
from zakai.numerics.chunking import CHUNKS
from zakai.numerics.elements import Mesh
from zakai.numerics.trees import join, take
from zakai.numerics.windows import Window
from zakai.solvers.audit.features import formulas
from zakai.solvers.audit.findings import (
    POINTS,
    SEEN,
    Audited,
    Finding,
    affordable,
    best_stretch,
    log_likelihoods,
    mesh_of,
    spacing,
)
from zakai.solvers.audit.gaussian_sum import DISCOUNT, SETTLED, GaussianSum, Modes
from zakai.solvers.grid.finite_state.kernel import FiniteStateFilter
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.grid.point_mass.patches import PatchedFilter
from zakai.solvers.grid.spectral.kernel import SpectralElementFilter
from zakai.solvers.particle.defensive import discrete_states
from zakai.solvers.particle.kernel import ParticleFilter

MOST_STATES = 32
"""Each hypothesis costs the cube of the number of states."""

MOST_PATCHES = 6
"""Each lattice costs a whole filter."""

SLIGHT = 3.0
"""Nats of gain that are let pass on a mesh, which can be widened for next to nothing."""

DECISIVE = 9.0
"""Nats beyond the log of the number of rows. Under a true model, chance gives as much once in e⁹ tables."""

LOSING = 1.0
"""A mode that falls behind by more nats a row than this is no contender."""

SHORT = 4.0
"""A mode is kept if the filter gives it at most so many nats less than its hypothesis does."""

FAILURE_REASON = "The rows up to here may favour a far mode that was negligible before, and it could not be followed."


class LostMode(NamedTuple):
    """A mode at the row where it matters most."""

    row: int
    mode: Modes
    weight: float  # the log of its share, or of the bound on that if it is not `known`
    known: bool
    leverage: float  # the log of its squared distance from the filter's mean, in the filter's sds
    depth: float  # the nats by which it may once have mattered less than it does
    start: Window | None  # if it was there at the first row of its series


class ModeSearch(NamedTuple):
    """What the hypotheses found beside one answer."""

    lost_modes: Sequence[LostMode] = ()  # the modes that come to matter and lie apart from the filter's mean, by row
    starts: Sequence[Window] = ()  # of all the modes that matter and were there at a first row
    contested: bool = False  # some mode lives apart and fits about as well as the filter
    floor: float = np.nan


def applies(problem: Problem, kernel: Kernel) -> bool:
    """Whether the model could have modes that this kernel lacks, of a kind that Gaussians can follow."""
    laws, found, dim = problem.fk.law_shapes, problem.fk.structure, problem.fk.dim
    if dim > MOST_STATES or isinstance(kernel, ParticleFilter) and len(kernel.discrete) == dim:
        return False
    if (mesh := mesh_of(kernel)) and not (mesh.open.any() or mesh.periodic):
        return False
    kinds = Mixture, Custom, VonMises, Wrapped
    multimodal = any(law.heavy or any(holds(law, kind) for kind in kinds) for group in laws for law in group)
    if multimodal or problem.fk.space.periodic.any():
        return True
    if not (found.affine_after_row and formulas(problem.fk, "observations").monotone):
        return True
    return not (found.affine_transition or (mesh and _confined(problem, mesh)))


def _confined(problem: Problem, mesh: Mesh) -> bool:
    """Whether an SDE's drift beyond the mesh points inwards, and ever more strongly beside the noise."""
    fk, x = problem.fk, _beyond(mesh)
    if [type(term) for term in fk.terms] != [Diffusion] or fk.has_after_row or fk.structure.inhomogeneous:
        return False
    rest = [np.zeros((x.size, *shape)) for shape in ((), (len(fk.inputs),), (len(fk.columns),))]
    coefficients = formulas(fk, "dynamics").results(x.reshape(-1, 1), rest, fk.params).low.reshape(*x.shape, -1)
    drift, noise = coefficients[..., 0], np.linalg.norm(coefficients[..., 1:], axis=-1)
    pull = np.array([[1], [-1]]) * drift / noise
    confines = (pull > 0) & (pull >= 0.999 * np.maximum.accumulate(pull, 1))
    inside = (x > fk.space.low) & (x < fk.space.high)
    return bool((~inside | confines)[mesh.open].all())


def _beyond(mesh: Mesh) -> np.ndarray:
    """Points (2, POINTS / 2) from each end outwards."""
    width = np.ptp(mesh.edges)
    outwards = np.append(0, np.geomspace(width / 200, max(300 * width, 8 * abs(mesh.edges).max()), POINTS // 2 - 1))
    return mesh.edges[[0, -1], None] + np.array([[-1], [1]]) * outwards


def could_gain(audited: Audited) -> bool:
    """Whether mass beyond either end of the mesh could gain on the filter, were it always where it fits best."""
    problem, mesh, count = audited.problem, audited.mesh, len(audited.problem.table)
    if mesh is None or mesh.periodic:
        return True
    x = _beyond(mesh)
    values = log_likelihoods(problem, np.arange(count), np.broadcast_to(x.reshape(-1, 1), (count, POINTS, 1)))
    values = values.reshape(count, 2, -1)[:, mesh.open]
    gains = best_stretch(values.max(-1) - audited.filtered.loglik[:, None], problem.table.rows.starts_series)
    # The top of a sharp peak may lie between the points.
    peaked = ((values[..., 1:-1] > values[..., :-2] + 1) & (values[..., 1:-1] > values[..., 2:] + 1)).any()
    return bool((gains[audited.filtered.known] > SLIGHT).any() or peaked or rises_again(values).any())


def floor(kernel: Kernel, problem: Problem) -> float:
    """The log of a share that the filter would have kept, less what chance may add to it."""
    chance = np.log(len(problem.table))
    if isinstance(kernel, ParticleFilter) or problem.resumed:
        return np.log(problem.tol) - chance - DECISIVE
    return np.log(problem.tol) - (SLIGHT if isinstance(kernel, SpectralElementFilter) else chance + 1)


def tracker(problem: Problem, floor: float) -> GaussianSum:
    """The kernel that follows the hypotheses."""
    laws = problem.fk.law_shapes
    held = discrete_states(laws.priors, laws.steps) if laws.mixed else ()
    return GaussianSum(fk=problem.fk, held=held, resumed=problem.resumed, floor=floor)


def leverage(problem: Problem, x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """The log of how many times its share a mode at each x moves the variance."""
    offsets = np.asarray(problem.fk.space.wrap(x - mean)) / np.where(sd > 0, sd, np.inf)
    return np.log(np.fmax((offsets**2).max(1), 1))


def followed(modes: Modes, depth: float) -> Hints:
    """For a plan that follows these modes."""
    reach = 6 * np.sqrt(np.diagonal(modes.cov, 0, 1, 2))
    return Hints(span=((modes.low - reach).min(0), (modes.high + reach).max(0)), depth=max(float(depth), 0))


def search(audited: Audited) -> ModeSearch:
    """Follow the hypotheses through all rows, and pick those that come to matter."""
    problem, filtered = audited.problem, audited.filtered
    least, aim = floor(audited.kernel, problem), np.log(problem.tol)
    steps, modes, contested = _hypotheses(audited, least)
    births = {modes.name[k]: k for k in np.flatnonzero(problem.table.rows.starts_series[steps])}
    levers = leverage(problem, modes.mean, filtered.mean[steps], filtered.sd[steps])
    settled = (steps - modes.born >= SETTLED) & ~np.isin(modes.name, modes.name[modes.joined])
    counts = filtered.known[steps] & ~modes.ended

    lost_modes, starts = [], []
    by_weight, by_bound = modes.weight + levers + 1, np.where(settled, modes.weight_bound, -np.inf)
    for known, weights in ((True, by_weight), (False, by_bound)):
        for k in _peaks(modes.name, np.where(counts, weights, -np.inf), aim):
            mode = take(modes, k)
            start, gain = None, mode.gain
            if mode.source in births:
                birth = take(modes, births[mode.source])
                start, gain = _window(birth), -birth.weight_bound / DISCOUNT
                starts.append(start)
            # Under dynamics that are linearised, a weight is trusted only if the prior gave it.
            trusted = start or (problem.fk.structure.affine_transition if known else gain > aim - least)
            tells_more = known or not start or mode.weight_bound > mode.weight + 1
            if trusted and tells_more and not mode.kept:
                weight = min(mode.weight if known else mode.weight_bound, 0)
                lost_modes.append(LostMode(int(steps[k]), mode, weight, known, levers[k], gain + levers[k], start))
    return ModeSearch(sorted(lost_modes, key=lambda lost: lost.row), _distinct(starts), contested, least)


def _hypotheses(audited: Audited, floor: float) -> tuple[np.ndarray, Modes, bool]:
    """Rows, and at each a hypothesis that is heavy or has just started; and whether any is `ModeSearch.contested`."""
    problem, rows = audited.problem, audited.problem.table.rows
    run = Run(tracker(problem, floor), rows._replace(solver_data=audited.filtered), CHUNKS[1])
    found, contested = [], False
    for chunk in run.chunks(problem.params):
        modes, steps = chunk.info.diagnostics, np.r_[chunk.steps]
        lasting = (steps[:, None] - modes.born >= min(2 * SETTLED, len(rows.t) - 1)) & ~modes.ended
        contested |= (lasting & ~modes.kept & (modes.recent > -LOSING)).any()
        heavy = np.maximum(modes.weight, modes.weight_bound) > np.log(problem.tol) - 20
        step, slot = np.nonzero((heavy & (modes.joined | ~modes.ended)) | rows.starts_series[steps, None])
        found.append((steps[step], take(modes, (step, slot))))
    rows_found, hypotheses = join(found)
    return rows_found, hypotheses, contested


def findings(audited: Audited, found: ModeSearch) -> Iterator[Finding]:
    """For each mode that the filter has not kept."""
    problem = audited.problem
    splits = 1 < len(found.starts) <= MOST_PATCHES and not (problem.hints.windows or problem.resumed)
    for lost, kept in zip(found.lost_modes, _kept(audited, found.lost_modes), strict=True):
        if kept:
            continue
        hints = followed(take(lost.mode, None), lost.depth)
        error_floor = np.zeros(len(problem.table))
        error_floor[lost.row] = np.exp(min(lost.weight + lost.known * lost.leverage + 1, 3))
        if isinstance(audited.kernel, ParticleFilter):
            hints = Hints(particles=affordable(problem, np.exp(min(lost.depth, 50))))
        elif splits and lost.start:
            # A mode that takes rows to form draws on mass that is faint even within its own patch.
            formed = any(other.known and other.mode.source == lost.mode.source for other in found.lost_modes)
            hints = replace(hints, windows=tuple(found.starts), depth=0 if formed else (1 - DISCOUNT) * lost.depth)
        yield Finding(error_floor, hints, FAILURE_REASON)


def _kept(audited: Audited, lost_modes: Sequence[LostMode]) -> Iterator[bool]:
    """For each mode, whether the filter has it after all."""
    kernel, problem = audited.kernel, audited.problem
    if audited.mesh:  # its ripples stand for any faint mode, and would show in its check
        for mode in (lost.mode for lost in lost_modes):
            apart = spacing(audited.mesh, np.concatenate([mode.low, mode.mean, mode.high]))
            yield apart.max() < np.inf and apart[1] < SEEN * np.sqrt(mode.cov[0, 0])
    elif isinstance(kernel, FiniteStateFilter):
        for mode in (lost.mode for lost in lost_modes):
            yield ((mode.low > kernel.x.min(0) - 1) & (mode.high < kernel.x.max(0) + 1)).all()
    elif isinstance(kernel, ParticleFilter) and all(_within_reach(lost, kernel.count) for lost in lost_modes):
        yield from (True for _ in lost_modes)
    elif lost_modes:
        for lost, (x, weights) in zip(
            lost_modes, audited.nodes(np.array([lost.row for lost in lost_modes])), strict=True
        ):
            offsets = np.asarray(problem.fk.space.wrap(x - lost.mode.mean)) @ _window(lost.mode).root
            mass = weights[np.linalg.norm(offsets, axis=1) < 3 + np.sqrt(problem.fk.dim)].sum()
            deep = isinstance(kernel, PointMassFilter) and kernel.log_tail_cutoff > lost.depth - np.log(problem.tol)
            patched = isinstance(kernel, PatchedFilter) and lost.start is not None
            # A bound on a weight may be far too high. Then it is enough that the lattice would have kept the mode.
            yield mass > np.exp(lost.weight - SHORT) or (patched and mass > 0) or (deep and not lost.known)


def _within_reach(lost: LostMode, count: int) -> bool:
    """Whether so many particles would hold the mode, and their variance has room for it. That saves a second run."""
    heavy = lost.weight > SHORT - np.log(count) and lost.depth < np.log(count) - SHORT + lost.leverage
    return (heavy and lost.weight + lost.leverage < SHORT / 2) or (lost.leverage < SHORT / 2 and not lost.known)


def _peaks(names: np.ndarray, weights: np.ndarray, least: float) -> np.ndarray:
    """For each name whose weight passes `least`, the index of its greatest."""
    order = np.lexsort((-weights, names))
    tops = order[np.unique(names[order], return_index=True)[1]]
    return tops[weights[tops] > least]


def _window(mode: Modes) -> Window:
    """The weight of a mode that was just born, times its density."""
    sd = np.sqrt(np.diag(mode.cov))
    per_sd = np.divide(1, sd, where=sd > 0, out=np.zeros_like(sd))
    variances, axes = np.linalg.eigh(per_sd[:, None] * mode.cov * per_sd)
    per_root = np.where(variances > 1e-14, variances, np.inf) ** -0.5
    height = mode.weight_bound / DISCOUNT + np.log(per_sd[sd > 0]).sum() + np.log(per_root[per_root > 0]).sum()
    return Window(height, mode.mean, per_sd[:, None] * axes * per_root)


def _distinct(windows: list[Window]) -> list[Window]:
    """Many series start from the same modes."""
    found: list[Window] = []
    for window in windows:
        if len(found) <= MOST_PATCHES and all(np.linalg.norm((window.centre - w.centre) @ w.root) > 4 for w in found):
            found.append(window)
    return found
