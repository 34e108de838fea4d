"""Modes that a filter dropped while they were negligible, and that later rows favour.

No row need fit badly for that, so the kept law shows nothing. `Hypotheses` follows the other modes instead. One that
comes to matter must be found among the filter's own nodes or particles.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zakai.engine.audit.features import formulas
from zakai.engine.audit.findings import POINTS, SEEN, Audited, Finding, affordable, best_stretch, log_likelihoods
from zakai.engine.plan import Hints, Problem
from zakai.engine.rivals import rises_again
from zakai.engine.sweep import Run, join, take
from zakai.engine.traits import Laws
from zakai.laws import Custom, Mixture, VonMises
from zakai.laws.named import holds
from zakai.methods.grid.counts import Counts
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.grid.patches import Window
from zakai.methods.hypotheses import DISCOUNT, SETTLED, Hypotheses, Modes
from zakai.methods.particles import Particles
from zakai.methods.sampler import Sampler

MOST_STATES = 32

MOST_PATCHES = 6

SLIGHT = 3.0
"""Nats of gain that are let pass on a mesh, which can be widened for next to nothing."""

DECISIVE = 9.0
"""Nats beyond the log of the number of rows. Under a true model, chance gives as much once in e⁹ tables."""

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


def applies(problem: Problem, particles: bool) -> bool:
    """Whether the model could have several modes, of a kind that Gaussians can follow."""
    laws, found = Laws.of(problem.system, problem.params), problem.structure
    if problem.system.dim > MOST_STATES or particles and True in laws.discrete:
        return False
    kinds = Mixture, Custom, VonMises
    lumpy = any(law.heavy or any(holds(law, kind) for kind in kinds) for group in laws for law in group)
    linear = found.affine_transition and found.affine_after_row and not problem.region.circles.any()
    return lumpy or not linear or not formulas(problem, "observations").monotone


def could_gain(audited: Audited) -> bool:
    """Whether mass beyond either end of the mesh could gain on the filter, even if it were always where it fits best."""
    problem, mesh = audited.problem, audited.mesh
    if mesh is None:
        return True
    outwards = np.ptp(mesh.edges) * np.append(0, np.geomspace(1e-3, 1e3, POINTS // 2 - 1))
    x, count = mesh.edges[[0, -1], None] + np.array([[-1], [1]]) * outwards, len(problem.table)
    values = log_likelihoods(problem, np.arange(count), np.broadcast_to(x.reshape(-1, 1), (count, POINTS, 1)))
    values = values.reshape(count, 2, -1)[:, mesh.open]
    gains = best_stretch(values.max(-1) - audited.filtered.loglik[:, None], problem.table.rows.first)
    # The top of a sharp peak may lie between the points.
    peaked = ((values[..., 1:-1] > values[..., :-2] + 1) & (values[..., 1:-1] > values[..., 2:] + 1)).any()
    return bool((gains[audited.filtered.known] > SLIGHT).any() or peaked or rises_again(values).any())


def floor(audited: Audited) -> float:
    """The log of a share that the filter would have kept, less what chance may add to it."""
    problem, chance = audited.problem, np.log(len(audited.problem.table))
    if isinstance(audited.method, Particles) or _resumed(problem):
        return np.log(problem.tol) - chance - DECISIVE
    return np.log(problem.tol) - (SLIGHT if audited.mesh else chance + 1)


def tracker(problem: Problem, floor: float) -> Hypotheses:
    sampler = Sampler(problem.system, problem.structure, problem.region)
    return Hypotheses(system=problem.system, sampler=sampler, resumed=_resumed(problem), floor=floor)


def rivals(audited: Audited) -> tuple[list[Rival], list[Window]]:
    """The modes that come to matter and lie apart from the filter's mean; and the start of each mode that matters."""
    problem, filtered, rows = audited.problem, audited.filtered, audited.problem.table.rows
    least, found = np.log(problem.tol) - 20, []
    for chunk in Run(tracker(problem, floor(audited)), rows._replace(pivot=filtered), 64).chunks(problem.params):
        modes, steps = chunk.report.extra, np.r_[chunk.steps]
        heavy = np.maximum(modes.weight, modes.credit) > least
        step, slot = np.nonzero(heavy & (modes.joined | ~modes.ended) | rows.first[steps, None])
        found.append((steps[step], take(modes, (step, slot))))
    steps, modes = join(found)
    names, births = modes.name, {modes.name[k]: k for k in np.flatnonzero(rows.first[steps])}

    offsets = np.asarray(problem.region.wrap(modes.mean - filtered.mean[steps])) / filtered.sd[steps]
    leverage = np.log(np.clip(np.nan_to_num(offsets**2, posinf=0).max(1), 1, None))
    settled = (steps - modes.born >= SETTLED) & ~np.isin(names, names[modes.joined])
    apart, starts, decisive = [], [], np.log(problem.tol) - floor(audited)
    for known, weights in ((True, modes.weight + leverage + 1), (False, np.where(settled, modes.credit, -np.inf))):
        for k in _peaks(names, np.where(filtered.known[steps] & ~modes.ended, weights, -np.inf), np.log(problem.tol)):
            mode, start, gain = take(modes, k), None, modes.gain[k]
            if mode.source in births:
                birth = take(modes, births[mode.source])
                starts.append(start := _window(birth))
                gain = -birth.credit / DISCOUNT
            # Under dynamics that are linearised, a weight is trusted only if the prior gave it.
            trusted = start or (problem.structure.affine_transition if known else gain > decisive)
            if trusted and not mode.kept and (known or not start or mode.credit > mode.weight + 1):
                weight = min(mode.weight if known else mode.credit, 0)
                apart.append(Rival(int(steps[k]), mode, weight, known, leverage[k], gain + leverage[k], start))
    return sorted(apart, key=lambda rival: rival.row), _distinct(starts)


def findings(audited: Audited, found: list[Rival], starts: list[Window]) -> Iterator[Finding]:
    """For each rival that the filter has not kept."""
    problem = audited.problem
    splits = 1 < len(starts) <= MOST_PATCHES and not (
        problem.hints.windows or problem.origin and problem.system.dim == 1 or _resumed(problem)
    )
    for rival, kept in zip(found, _kept(audited, found), strict=True):
        if not kept:
            mode, doubt = rival.mode, np.zeros(len(problem.table))
            doubt[rival.row] = np.exp(min(rival.weight + rival.known * rival.leverage, 3))
            reach = 6 * np.sqrt(np.diag(mode.cov))
            hints = Hints(span=(mode.low - reach, mode.high + reach), depth=rival.depth)
            if splits and rival.start:
                # A mode that takes rows to form draws on mass that is faint even within its own patch.
                formed = any(other.known and other.mode.source == mode.source for other in found)
                hints = replace(hints, windows=tuple(starts), depth=0 if formed else (1 - DISCOUNT) * rival.depth)
            if isinstance(audited.method, Particles):
                hints = Hints(particles=affordable(problem, np.exp(min(rival.depth, 50))))
            yield Finding(doubt, hints, TROUBLE)


def _kept(audited: Audited, found: list[Rival]) -> Iterator[bool]:
    method, problem = audited.method, audited.problem
    if audited.mesh and not _resumed(problem):
        for rival in found:
            spacing = audited.spacing(np.concatenate([rival.mode.low, rival.mode.mean, rival.mode.high]))
            yield spacing.max() < np.inf and spacing[1] < SEEN * np.sqrt(rival.mode.cov[0, 0])
    elif isinstance(method, Counts):
        yield from (((r.mode.low >= method.x.min(0)) & (r.mode.high <= method.x.max(0))).all() for r in found)
    elif found:
        for rival, (x, weights) in zip(found, audited.nodes(np.array([rival.row for rival in found])), strict=True):
            near = np.asarray(problem.region.wrap(x - rival.mode.mean)) @ _window(rival.mode).root
            mass = weights[(near**2).sum(1) < (3 + np.sqrt(len(rival.mode.mean))) ** 2].sum()
            deep = isinstance(method, MovingGrid) and method.depth > rival.depth - np.log(problem.tol)
            # A stream's stored law has lost for good whatever it was not deep enough for.
            followed = (
                deep and (mass > 0 or not _resumed(problem)) or rival.start and problem.hints.windows and mass > 0
            )
            yield bool(mass > np.exp(rival.weight - SHORT) or not rival.known and followed)


def _resumed(problem: Problem) -> bool:
    return bool(problem.origin and problem.origin.anchor is not None)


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
