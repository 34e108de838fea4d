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

MOST_PATCHES = 6

SLIGHT = 3.0
"""Nats of gain that are let pass on a mesh, which can be widened for next to nothing."""

DECISIVE = 9.0
"""Nats beyond the log of the number of rows. Under a true model, chance gives as much once in e⁹ tables."""

LOSING = 1.0
"""A mode that falls behind by more nats a row than this is no contender."""

SHORT = 4.0
"""A mode is kept if the filter gives it at most so many nats less than its hypothesis does."""

TROUBLE = "The rows up to here may favour a far mode that was negligible before, and it could not be followed."


class Rival(NamedTuple):
    """A mode at the row where it matters most."""

    row: int
    mode: Modes
    weight: float  # the log of its share, or of its credit if it is not `known`
    known: bool
    leverage: float  # the log of its squared distance from the filter's mean, in the filter's sds
    depth: float  # the nats by which it may once have mattered less than it does
    start: Window | None  # if it was there at the first row of its series


class Survey(NamedTuple):
    """What the hypotheses found beside one answer."""

    rivals: Sequence[Rival] = ()  # the modes that come to matter and lie apart from the filter's mean, by row
    starts: Sequence[Window] = ()  # of all the modes that matter and were there at a first row
    contested: bool = False  # some mode lives apart and fits about as well as the filter
    floor: float = np.nan


def applies(problem: Problem, kernel: Kernel) -> bool:
    """Whether the model could have modes that this method lacks, of a kind that Gaussians can follow."""
    laws, found, dim = problem.fk.law_shapes, problem.fk.structure, problem.fk.dim
    if dim > MOST_STATES or isinstance(kernel, ParticleFilter) and len(kernel.discrete) == dim:
        return False
    if (mesh := mesh_of(kernel)) and not (mesh.open.any() or mesh.circle):
        return False
    kinds = Mixture, Custom, VonMises, Wrapped
    lumpy = any(law.heavy or any(holds(law, kind) for kind in kinds) for group in laws for law in group)
    if (
        lumpy
        or problem.fk.space.periodic.any()
        or not (found.affine_after_row and formulas(problem, "observations").monotone)
    ):
        return True
    return not (found.affine_transition or mesh and _confined(problem, mesh))


def _confined(problem: Problem, mesh: Mesh) -> bool:
    """Whether an SDE's drift beyond the mesh points inwards, and ever more strongly beside the noise."""
    system, x = problem.fk.system, _beyond(mesh)
    if system.discrete_time or system.after_row or problem.fk.structure.inhomogeneous:
        return False
    rest = [np.zeros((x.size, *shape)) for shape in ((), (len(system.inputs),), (len(system.columns),))]
    found = (
        formulas(problem, "dynamics").results(x.reshape(-1, 1), rest, problem.params).low.reshape(2, POINTS // 2, -1)
    )
    pull = np.array([[1], [-1]]) * found[..., 0] / np.linalg.norm(found[..., 1:], axis=-1)
    inside = (x > problem.fk.space.low) & (x < problem.fk.space.high)
    return bool((~inside | (pull > 0) & (pull >= 0.999 * np.maximum.accumulate(pull, 1)))[mesh.open].all())


def _beyond(mesh: Mesh) -> np.ndarray:
    """Points (2, POINTS / 2) from each end outwards."""
    width = np.ptp(mesh.edges)
    outwards = np.append(0, np.geomspace(width / 200, max(300 * width, 8 * abs(mesh.edges).max()), POINTS // 2 - 1))
    return mesh.edges[[0, -1], None] + np.array([[-1], [1]]) * outwards


def could_gain(audited: Audited) -> bool:
    """Whether mass beyond either end of the mesh could gain on the filter, were it always where it fits best."""
    problem, mesh, count = audited.problem, audited.mesh, len(audited.problem.table)
    if mesh is None or mesh.circle:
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


def survey(audited: Audited) -> Survey:
    problem, filtered, rows = audited.problem, audited.filtered, audited.problem.table.rows
    least, aim, contested, found = floor(audited.kernel, problem), np.log(problem.tol), False, []
    for chunk in Run(tracker(problem, least), rows._replace(solver_data=filtered), 64).chunks(problem.params):
        modes, steps = chunk.info.diagnostics, np.r_[chunk.steps]
        lasting = (steps[:, None] - modes.born >= min(2 * SETTLED, len(rows.t) - 1)) & ~modes.ended
        contested |= (lasting & ~modes.kept & (modes.recent > -LOSING)).any()
        heavy = np.maximum(modes.weight, modes.credit) > aim - 20
        step, slot = np.nonzero(heavy & (modes.joined | ~modes.ended) | rows.starts_series[steps, None])
        found.append((steps[step], take(modes, (step, slot))))
    steps, modes = join(found)

    births = {modes.name[k]: k for k in np.flatnonzero(rows.starts_series[steps])}
    levers = leverage(problem, modes.mean, filtered.mean[steps], filtered.sd[steps])
    settled = (steps - modes.born >= SETTLED) & ~np.isin(modes.name, modes.name[modes.joined])
    rivals, starts = [], []
    for known, weights in ((True, modes.weight + levers + 1), (False, np.where(settled, modes.credit, -np.inf))):
        for k in _peaks(modes.name, np.where(filtered.known[steps] & ~modes.ended, weights, -np.inf), aim):
            mode, start, gain = take(modes, k), None, modes.gain[k]
            if mode.source in births:
                birth = take(modes, births[mode.source])
                starts.append(start := _window(birth))
                gain = -birth.credit / DISCOUNT
            # Under dynamics that are linearised, a weight is trusted only if the prior gave it.
            trusted = start or (problem.fk.structure.affine_transition if known else gain > aim - least)
            if trusted and not mode.kept and (known or not start or mode.credit > mode.weight + 1):
                weight = min(mode.weight if known else mode.credit, 0)
                rivals.append(Rival(int(steps[k]), mode, weight, known, levers[k], gain + levers[k], start))
    return Survey(sorted(rivals, key=lambda rival: rival.row), _distinct(starts), contested, least)


def findings(audited: Audited, found: Survey) -> Iterator[Finding]:
    """For each rival that the filter has not kept."""
    problem = audited.problem
    splits = 1 < len(found.starts) <= MOST_PATCHES and not (problem.hints.windows or problem.resumed)
    for rival, kept in zip(found.rivals, _kept(audited, found.rivals), strict=True):
        if kept:
            continue
        error_floor, hints = np.zeros(len(problem.table)), followed(take(rival.mode, None), rival.depth)
        error_floor[rival.row] = np.exp(min(rival.weight + rival.known * rival.leverage + 1, 3))
        if isinstance(audited.kernel, ParticleFilter):
            hints = Hints(particles=affordable(problem, np.exp(min(rival.depth, 50))))
        elif splits and rival.start:
            # A mode that takes rows to form draws on mass that is faint even within its own patch.
            formed = any(other.known and other.mode.source == rival.mode.source for other in found.rivals)
            hints = replace(hints, windows=tuple(found.starts), depth=0 if formed else (1 - DISCOUNT) * rival.depth)
        yield Finding(error_floor, hints, TROUBLE)


def _kept(audited: Audited, rivals: Sequence[Rival]) -> Iterator[bool]:
    kernel, problem = audited.kernel, audited.problem
    if audited.mesh:  # its ripples stand for any faint mode, and would show in its check
        for mode in (rival.mode for rival in rivals):
            apart = spacing(audited.mesh, np.concatenate([mode.low, mode.mean, mode.high]))
            yield apart.max() < np.inf and apart[1] < SEEN * np.sqrt(mode.cov[0, 0])
    elif isinstance(kernel, FiniteStateFilter):
        for mode in (rival.mode for rival in rivals):
            yield ((mode.low > kernel.x.min(0) - 1) & (mode.high < kernel.x.max(0) + 1)).all()
    elif isinstance(kernel, ParticleFilter) and all(_within_reach(rival, kernel.count) for rival in rivals):
        yield from (True for _ in rivals)
    elif rivals:
        for rival, (x, weights) in zip(rivals, audited.nodes(np.array([rival.row for rival in rivals])), strict=True):
            offsets = np.asarray(problem.fk.space.wrap(x - rival.mode.mean)) @ _window(rival.mode).root
            mass = weights[np.linalg.norm(offsets, axis=1) < 3 + np.sqrt(problem.fk.dim)].sum()
            deep = isinstance(kernel, PointMassFilter) and kernel.depth > rival.depth - np.log(problem.tol)
            patched = isinstance(kernel, PatchedFilter) and rival.start is not None
            # A credit may be far too high. Then it is enough that the lattice would have kept the mode.
            yield mass > np.exp(rival.weight - SHORT) or patched and mass > 0 or deep and not rival.known


def _within_reach(rival: Rival, count: int) -> bool:
    """Whether so many particles would hold the mode, and their variance has room for it. That saves a second run."""
    heavy = rival.weight > SHORT - np.log(count) and rival.depth < np.log(count) - SHORT + rival.leverage
    return heavy and rival.weight + rival.leverage < SHORT / 2 or rival.leverage < SHORT / 2 and not rival.known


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
    height = mode.credit / DISCOUNT + np.log(per_sd[sd > 0]).sum() + np.log(per_root[per_root > 0]).sum()
    return Window(height, mode.mean, per_sd[:, None] * axes * per_root)


def _distinct(windows: list[Window]) -> list[Window]:
    """Many series start from the same modes."""
    found: list[Window] = []
    for window in windows:
        if len(found) <= MOST_PATCHES and all(np.linalg.norm((window.centre - w.centre) @ w.root) > 4 for w in found):
            found.append(window)
    return found
