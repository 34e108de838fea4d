"""The audit of `solvers.audit`, a row at a time: it tells a stream when its plan may be about to overlook something."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.hints import Hints, Lookout
from zakai.core.kernel import Kernel
from zakai.core.problem import Problem
from zakai.core.running_error import Answer
from zakai.core.scan import scan
from zakai.model.cache import cached
from zakai.model.system import System
from zakai.model.table import Steps, Table
from zakai.numerics.bumps import Bump
from zakai.numerics.elements import Mesh
from zakai.numerics.packing import Packing, pack
from zakai.numerics.trees import take
from zakai.solvers.audit import features, missed, modes
from zakai.solvers.audit.findings import SEEN, mesh_of, spacing
from zakai.solvers.audit.gaussian_sum import COUNT, SETTLED, Filtered, GaussianSum, Modes
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.particle.kernel import ParticleFilter

EARLY = 4.0
"""A grid must follow a mode from when it is so many nats short of mattering."""

NEAR = 12.0
"""A narrow feature within so many sds of the law calls for a new plan, unless this one resolves it."""


@dataclass(frozen=True)
class OnlineAudit:
    """What a stream's plan may come to overlook."""

    problem: Problem  # as the kernel sees it
    kernel: Kernel
    readings: Callable[[Table], tuple[Steps, float]]  # its rows that lead to a table's last, and their pure noise
    mesh: Mesh | None
    multimodal: bool
    bumps: list[Bump]
    bumps_move: bool

    @classmethod
    def of(cls, auditor: Any, kernel: Kernel, readings: Callable[[Table], tuple[Steps, float]]) -> "OnlineAudit | None":
        """From the `Auditor` of the plan. None if there is nothing to watch for."""
        problem, bumps = auditor.problem, [feature.bump for feature in auditor.features]
        with np.errstate(all="ignore"):
            multimodal, bumps_move = modes.applies(problem, kernel), features.applies(problem, moving=True)
        watch = cls(problem, kernel, readings, mesh_of(kernel), multimodal, bumps, bumps_move)
        return watch if multimodal or bumps or bumps_move else None

    def after(self, lookout: Lookout, table: Callable[[], Table], answer: Answer) -> tuple[Lookout, Hints | None]:
        """With one more row, which is the last of the `table`. Gives hints if the plan does not follow some mode."""
        if not (lookout.awake and self.multimodal):
            return lookout if lookout.modes is None else lookout._replace(modes=None), None
        (rows, noise), mesh = self.readings(table()), self.mesh
        chance = modes.SLIGHT if mesh else np.log(lookout.rows + 1) + modes.DECISIVE
        tracker = modes.tracker(self.problem, np.log(self.problem.tol) - chance)
        tracker = replace(tracker, resumed=not rows.starts_series[0])
        mean, sd = _moments(answer)
        state, found = _advanced(
            tracker, lookout.modes, rows, Filtered(mean, sd, answer.loglik + noise, True, lookout.rows)
        )

        count = lookout.rows + len(rows.t)
        settled = ~found.kept & ~found.ended & (count - found.born > SETTLED)
        outside = np.isinf(spacing(mesh, np.hstack([found.low, found.high]))).any(1) if mesh else True
        contested = not mesh or (settled & outside & (found.recent > -modes.LOSING)).any()
        onward = Lookout(state, count, max(lookout.awake - 1, int(contested)), lookout.vetted)

        # How much each mode matters, by the rules of `modes.survey`, and how many nats down it has been.
        initial = found.source // COUNT == 0
        known = (self.problem.fk.structure.affine_transition | initial) & ~found.kept & ~found.ended
        weight = np.where(known, found.weight + modes.leverage(self.problem, found.mean, mean, sd), -np.inf)
        credit = np.where(settled & (initial | (found.gain > chance)), found.credit, -np.inf)
        depth = found.gain + 2 - np.minimum(np.maximum(found.weight, found.credit), 0)
        least = np.log(self.problem.tol) - (0 if isinstance(self.kernel, ParticleFilter) else EARLY)
        lost = outside if mesh else depth > np.maximum(_depth(self.kernel, initial), lookout.vetted)
        if not (rivals := lost & (np.maximum(weight, credit) > least)).any():
            return onward, None
        return onward, modes.followed(take(found, rivals), depth[rivals].max() + least + 2 * EARLY)

    def near_feature(self, table: Callable[[], Table], answer: Answer) -> bool:
        """Whether the law after a row is near a narrow feature that the plan may not resolve."""
        if not (self.bumps or self.bumps_move):
            return False
        (mean, sd), bumps, mesh = _moments(answer), self.bumps, self.mesh
        if self.bumps_move:
            rows = self.readings(latest := table())[0]
            problem = replace(self.problem, table=replace(latest, rows=rows, times=rows.t))
            with np.errstate(all="ignore"):
                found = features.features(problem, np.tile(mean, (len(rows.t), 1)), np.tile(sd, (len(rows.t), 1)))
            bumps = [feature.bump for feature in found]
        for bump in bumps:
            width = np.linalg.norm(sd[:, None] * bump.root, axis=0)
            offset = np.asarray(self.problem.fk.space.wrap(mean - bump.centre)) @ bump.root
            coarse = (
                spacing(mesh, bump.centre)[0] * abs(bump.root[0, 0]) > SEEN if mesh else missed.WIDE * width.max() > 1
            )
            if coarse and (abs(offset) < NEAR * np.hypot(width, 1)).all():
                return True
        return False


def _moments(answer: Answer) -> tuple[np.ndarray, np.ndarray]:
    return np.nan_to_num(answer.mean), np.nan_to_num(answer.sd, nan=1)


def _advanced(tracker: GaussianSum, state: Any, rows: Steps, last: Filtered) -> tuple[np.ndarray, Modes]:
    """The hypotheses after these rows, packed and not. If there are none yet, they start at the first."""
    for k in range(count := len(rows.t)):
        cue = last._replace(loglik=last.loglik * (k == count - 1), known=k == count - 1, number=last.number + k)
        row = take(rows._replace(solver_data=None, inserted=~rows.applies_after_row), k)._replace(
            solver_data=cue, starts_series=state is None
        )
        if state is None and tracker.resumed:  # from the law after the row
            row = row._replace(dt=0.0, y=np.nan * row.y, solver_data=cue._replace(loglik=0.0))
        leaves, tree = jax.tree.flatten((tracker, row))
        step, shapes = _program(tracker.system, tree, tuple(map(np.shape, leaves)))
        state = np.asarray(step(np.zeros(shapes.size) if state is None else state, pack(leaves)))
    return state, shapes.unpack(state)


def _depth(kernel: Kernel, initial: np.ndarray) -> Any:
    """How many nats down the method keeps each mode. One that was there at the first row may have its own patch."""
    if isinstance(kernel, PointMassFilter):
        return np.where(initial & (kernel.patches > 1), np.inf, float(kernel.depth))
    return np.log(kernel.count) if isinstance(kernel, ParticleFilter) else 0.0


@cached
def _program(system: System, tree: Any, sizes: tuple[tuple[int, ...], ...]) -> tuple[Callable[..., Array], Packing]:
    """A step of the hypotheses, from their packed state and the packed tree of their method and a row."""
    floats = Packing(tree, tuple((shape, np.dtype(float)) for shape in sizes))

    def unpacked(vector: Any) -> tuple[GaussianSum, Steps]:
        kernel, row = floats.unpack(vector)
        flags = {name: getattr(row, name) > 0 for name in ("starts_series", "is_lead_in", "is_row", "inserted")}
        cue = row.solver_data._replace(known=row.solver_data.known > 0, number=row.solver_data.number.astype(int))
        return replace(kernel, resumed=kernel.resumed > 0), row._replace(solver_data=cue, **flags)

    def step(state: Array, vector: Array) -> Array:
        kernel, row = unpacked(vector)
        return pack(scan(kernel, shapes.unpack(state), take(row, None), False)[0], jnp)

    kernel, row = unpacked(np.zeros(floats.size))
    shapes = Packing.of(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(kernel.init, row)))
    return jax.jit(step), shapes
