"""Which grid to try, and in what order.

One state has two. The fixed mesh is the faster, and exact in time however stiff the model or whatever its walls. The
moving lattice follows a law that travels or narrows, keeps far tails, and integrates across a likelihood's corners.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from zakai.engine import counting, glance, lattices
from zakai.engine.lean import economise
from zakai.engine.meshing import Round, refine
from zakai.engine.outset import Outset
from zakai.engine.pilot import telling
from zakai.engine.plan import Attempt, Problem, Undefined, Unlike
from zakai.engine.rivals import along, needed_depth, rises_again
from zakai.engine.sweep import take
from zakai.engine.traits import counts
from zakai.model.table import Rows
from zakai.numerics.elements import Mesh

SMALL = 336
"""Past so many nodes the mesh gives way to the lattice, if that suits the model."""

CONTENT = 1e3
"""Without a tol of the user's, a mesh that comes within this factor of the aim is the last try."""

RIPPLES = 35.0
"""A mode that was once so many nats fainter than the tolerance is lost in a mesh's rounding."""

PILOT, LONG = 2048, 16384
"""A table of more than LONG rows is first planned on PILOT of them."""


def attempts(problem: Problem) -> Iterator[Attempt]:
    if counts(problem):
        yield from counting.attempts(problem)
        return
    ladder = lattices.Ladder.of(problem)
    if problem.system.dim > 1:
        yield from ladder.attempts()
        return
    moving = ladder.attempts() if ladder.applies else iter(())
    awkward = ladder.template.corners or problem.structure.noiseless and problem.system.next is None
    hints = problem.hints
    faint = ladder.applies and (hints.windows or hints.depth > RIPPLES or problem.resumed and problem.origin.windows)
    if not hints.bumps and (awkward or faint or ladder.suits and problem.structure.varies):
        yield from moving
    rounds = _rounds(problem, ladder.template.corners > 0)
    nearest = np.inf
    for coming, attempt in rounds:
        if attempt:
            nearest = min(nearest, problem.miss(attempt.estimate))
            yield attempt
        if coming > SMALL and ladder.suits and not hints.bumps:
            yield from moving
        if coming > SMALL and problem.unlike:
            raise Unlike
    # Where the lattice does not suit, it takes minutes and seldom gains much.
    if ladder.suits or problem.insist or nearest > CONTENT:
        yield from moving


def _rounds(problem: Problem, corners: bool) -> Iterator[tuple[float, Attempt | None]]:
    """The mesh's attempts, each with the size of the mesh that would follow it."""
    rows, start = problem.table.rows, None

    def meshes(problem: Problem, rows: Rows, start: Mesh | None = None) -> Iterator[Round]:
        outset = Outset.of(problem)
        smooth = not corners and glance.applies(problem, outset)
        if smooth and (found := glance.glance(problem, rows, outset.core)) and not _blind(problem, found):
            yield found
        yield from refine(problem, rows, outset, start, hard=smooth)

    if len(rows.t) > LONG and not problem.structure.varies:
        order = telling(rows, PILOT)
        sample = replace(problem, table=replace(problem.table, rows=take(rows, order)))
        pilot = replace(sample, tol=problem.tol * (PILOT / len(rows.t)) ** 0.75)
        try:
            for found in meshes(pilot, take(sample.table.rows, slice(PILOT))):
                start = None if found.survey.mesh.stretch else found.survey.mesh
                if found.attempt and pilot.miss(found.attempt.estimate) <= 1:
                    if not _blind(problem, found):
                        yield 0, economise(sample, found, rows, 0.5 * PILOT / len(rows.t))
                    break
                yield found.coming, None
        except Undefined as error:
            raise Undefined(int(np.arange(len(rows.t))[order][error.row]), error.x) from None
    for found in meshes(problem, rows, start):
        if (attempt := found.attempt) and _blind(problem, found):
            yield np.inf, Attempt(attempt.plan, attempt.estimate._replace(loglik_error=np.inf), _BLIND)
            return
        if attempt and problem.repeated and problem.miss(attempt.estimate) <= 1:
            attempt = economise(problem, found, rows, 0.4)
        yield found.coming, attempt


_BLIND = "Later rows may favour a far mode that was negligible before, and it could not be followed."


def _blind(problem: Problem, found: Round) -> bool:
    """Whether rows fit badly on the mesh and their likelihood has another mode beyond its ends."""
    assert found.attempt is not None
    report, mesh = found.survey.report, found.survey.mesh
    if not mesh.open.any() or needed_depth(report, problem.system) < 8:
        return False
    steps = np.resize(np.argsort(-np.nan_to_num(report.extra.surprise)), 16)
    centres, lines = np.nan_to_num(report.mean[steps]), np.resize([-1, 1], (len(steps), 2, 1)) * np.ptp(mesh.edges)
    reach = np.geomspace(1e-4, 1e6, 2048)
    values, _ = along(problem, take(found.attempt.plan.runs[0].rows, steps), centres, lines, reach)
    x = np.clip(centres[..., None] + lines * reach, problem.region.low, problem.region.high)
    return bool((((x < mesh.edges[0]) | (x > mesh.edges[-1])) & rises_again(values)).any())
