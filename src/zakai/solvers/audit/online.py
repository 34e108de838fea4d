"""The audit of `solvers.audit`, a row at a time: it tells a stream when its plan may be about to overlook something."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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
from zakai.model.cache import once_per_model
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
    rows_to_last: Callable[[Table], tuple[Steps, float]]  # its rows that lead to a table's last, and their pure noise
    mesh: Mesh | None
    multimodal: bool
    bumps: list[Bump]
    bumps_move: bool

    @classmethod
    def of(
        cls, auditor: Any, kernel: Kernel, rows_to_last: Callable[[Table], tuple[Steps, float]]
    ) -> "OnlineAudit | None":
        """From the `Auditor` of the plan. None if there is nothing to watch for."""
        problem, bumps = auditor.problem, [feature.bump for feature in auditor.features]
        with np.errstate(all="ignore"):
            multimodal = modes.applies(problem, kernel)
            bumps_move = features.applies(problem.fk, moving=True)
        if not (multimodal or bumps or bumps_move):
            return None
        return cls(problem, kernel, rows_to_last, mesh_of(kernel), multimodal, bumps, bumps_move)

    def after(self, lookout: Lookout, table: Callable[[], Table], answer: Answer) -> tuple[Lookout, Hints | None]:
        """With one more row, which is the last of the `table`. Gives hints if the plan does not follow some mode."""
        if not (lookout.awake and self.multimodal):
            return lookout if lookout.modes is None else lookout._replace(modes=None), None
        rows, noise = self.rows_to_last(table())
        mesh = self.mesh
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

        # How much each mode matters, by the rules of `modes.search`, and how many nats down it has been.
        initial = found.source // COUNT == 0
        known = (self.problem.fk.structure.affine_transition | initial) & ~found.kept & ~found.ended
        weight = np.where(known, found.weight + modes.leverage(self.problem, found.mean, mean, sd), -np.inf)
        weight_bound = np.where(settled & (initial | (found.gain > chance)), found.weight_bound, -np.inf)
        depth = found.gain + 2 - np.minimum(np.maximum(found.weight, found.weight_bound), 0)
        least = np.log(self.problem.tol) - (0 if isinstance(self.kernel, ParticleFilter) else EARLY)
        lost = outside if mesh else depth > np.maximum(_depth(self.kernel, initial), lookout.vetted)
        wanted = lost & (np.maximum(weight, weight_bound) > least)
        if not wanted.any():
            return onward, None
        return onward, modes.followed(take(found, wanted), depth[wanted].max() + least + 2 * EARLY)

    def near_feature(self, table: Callable[[], Table], answer: Answer) -> bool:
        """Whether the law after a row is near a narrow feature that the plan may not resolve."""
        if not (self.bumps or self.bumps_move):
            return False
        mean, sd = _moments(answer)
        bumps, mesh = self.bumps, self.mesh
        if self.bumps_move:
            latest = table()
            rows = self.rows_to_last(latest)[0]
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
    count = len(rows.t)
    for k in range(count):
        filtered = last._replace(loglik=last.loglik * (k == count - 1), known=k == count - 1, number=last.number + k)
        row = take(rows._replace(solver_data=None, inserted=~rows.applies_after_row), k)._replace(
            solver_data=filtered, starts_series=state is None
        )
        if state is None and tracker.resumed:  # from the law after the row
            row = row._replace(dt=0.0, y=np.nan * row.y, solver_data=filtered._replace(loglik=0.0))
        leaves, tree = jax.tree.flatten((tracker, row))
        layout = tree, tuple(map(np.shape, leaves))
        step, shapes = once_per_model(tracker, (_program, layout), partial(_program, *layout))
        state = np.asarray(step(np.zeros(shapes.size) if state is None else state, pack(leaves)))
    return state, shapes.unpack(state)


def _depth(kernel: Kernel, initial: np.ndarray) -> Any:
    """How many nats down the kernel keeps each mode. One that was there at the first row may have its own patch."""
    if isinstance(kernel, PointMassFilter):
        return np.where(initial & (kernel.patches > 1), np.inf, float(kernel.log_tail_cutoff))
    return np.log(kernel.count) if isinstance(kernel, ParticleFilter) else 0.0


def _program(tree: Any, sizes: tuple[tuple[int, ...], ...]) -> tuple[Callable[..., Array], Packing]:
    """A step of the hypotheses, from their packed state and the packed tree of their kernel and a row."""
    floats = Packing(tree, tuple((shape, np.dtype(float)) for shape in sizes))

    def unpacked(vector: Any) -> tuple[GaussianSum, Steps]:
        kernel, row = floats.unpack(vector)
        flags = {name: getattr(row, name) > 0 for name in ("starts_series", "is_lead_in", "is_row", "inserted")}
        filtered = row.solver_data._replace(known=row.solver_data.known > 0, number=row.solver_data.number.astype(int))
        return replace(kernel, resumed=kernel.resumed > 0), row._replace(solver_data=filtered, **flags)

    def step(state: Array, vector: Array) -> Array:
        kernel, row = unpacked(vector)
        return pack(scan(kernel, shapes.unpack(state), take(row, None), False)[0], jnp)

    kernel, row = unpacked(np.zeros(floats.size))
    shapes = Packing.of(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(kernel.init, row)))
    return jax.jit(step), shapes
