"""The audit of `engine.audit`, a row at a time: it tells a stream when its plan may be about to overlook something."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.audit import features, missed, modes
from zakai.engine.audit.findings import SEEN, mesh_of, spacing
from zakai.engine.live.programs import Packing, pack
from zakai.engine.live.stepper import Stepper
from zakai.engine.live.tally import Answer
from zakai.engine.plan import Hints
from zakai.engine.sweep import scan, take
from zakai.methods.anchors import Anchor, weighted
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.hypotheses import COUNT, SETTLED, Filtered, Hypotheses, Modes
from zakai.methods.particles import Particles
from zakai.model.cache import cached
from zakai.model.system import System
from zakai.model.table import Rows, Table

PATIENCE = 64
"""Rows for which modes are sought beyond the ends of a new mesh. If there is none by then, the search rests."""

EARLY = 4.0
"""A grid must follow a mode from when it is so many nats short of mattering."""

NEAR = 12.0
"""A narrow feature within so many sds of the law calls for a new plan, unless this one resolves it."""


class Lookout(NamedTuple):
    """What is carried from row to row."""

    modes: Any = None  # `Modes`, packed; None before the first row and while the search rests
    rows: int = 0  # that it has taken
    awake: int = PATIENCE  # rows left until it may rest
    vetted: float = 0.0  # the greatest depth that a planner has been asked for

    def after(self, stepper: Stepper, table: Callable[[], Table], answer: Answer) -> tuple["Lookout", Hints | None]:
        """With one more row, which is the last of the `table`. Gives hints if the plan does not follow some mode."""
        if not (self.awake and stepper.multimodal):
            return self._replace(modes=None), None
        problem, method, (rows, noise) = stepper.inner, stepper.methods[0], stepper.readings(table())
        mean, sd, count = np.nan_to_num(answer.mean), np.nan_to_num(answer.sd, nan=1), len(rows.t)
        floor = np.log(problem.tol) - (modes.SLIGHT if mesh_of(method) else np.log(self.rows + 1) + modes.DECISIVE)
        tracker = replace(modes.tracker(problem, floor), resumed=not rows.first[0], params=problem.params)
        state = self.modes
        for k in range(count):
            cue = Filtered(mean, sd, (answer.loglik + noise) * (k == count - 1), k == count - 1, self.rows + k)
            row = take(rows._replace(pivot=None, inserted=~rows.jumps), k)._replace(pivot=cue, first=state is None)
            if state is None and tracker.resumed:  # it starts from the law after the row
                row = row._replace(gap=0.0, y=np.nan * row.y, pivot=cue._replace(loglik=0.0))
            leaves, tree = jax.tree.flatten((tracker, row))
            step, shapes = _program(tracker.system, tree, tuple(map(np.shape, leaves)))
            state = np.asarray(step(np.zeros(shapes.size) if state is None else state, pack(leaves)))

        found, rivals = shapes.unpack(state), None
        settled = ~found.kept & ~found.ended & (self.rows + count - found.born > SETTLED)
        beyond = np.ones(COUNT, bool)
        if mesh := mesh_of(method):
            beyond = np.isinf(spacing(mesh, np.hstack([found.low, found.high]))).any(1)
        contested = (settled & beyond & (found.recent > -modes.LOSING)).any()
        onward = Lookout(state, self.rows + count, max(self.awake - 1, int(contested or not mesh)), self.vetted)

        leverage = modes.leverage(problem, found.mean, mean, sd)
        known = problem.structure.affine_transition | (found.source // COUNT == 0)
        trusted = (found.source // COUNT == 0) | (found.gain > np.log(problem.tol) - floor)
        level = np.maximum(
            np.where(known & ~found.kept & ~found.ended, found.weight + leverage, -np.inf),
            np.where(settled & trusted, found.credit, -np.inf),
        )
        depth = found.gain - np.minimum(np.maximum(found.weight, found.credit), 0) + 2
        early = 0 if isinstance(method, Particles) else EARLY
        rivals = (level > np.log(problem.tol) - early) & (beyond if mesh else depth > _depth(stepper, found))
        if not (rivals := rivals & (bool(mesh) or depth > self.vetted)).any():
            return onward, None
        return onward, modes.followed(take(found, rivals), depth[rivals].max() + np.log(problem.tol) + early)


def _depth(stepper: Stepper, found: Modes) -> Any:
    """How many nats down the plan keeps each of the modes."""
    method = stepper.methods[0]
    if isinstance(method, MovingGrid):
        return np.where((method.patches > 1) & (found.source // COUNT == 0), np.inf, float(method.depth))
    return np.log(method.count) if isinstance(method, Particles) else 0.0


def stored(anchor: Anchor, hints: Hints) -> bool:
    """Whether a stored law has any nodes where the hints ask for some."""
    x = weighted(anchor)[0][np.isfinite(anchor["logs"]).ravel()]
    return bool(((x >= hints.span[0]) & (x <= hints.span[1])).all(1).any())


def near_feature(stepper: Stepper, table: Callable[[], Table], answer: Answer) -> bool:
    """Whether the law after a row is near a narrow feature that the plan may not resolve."""
    if not (stepper.bumps or stepper.bumps_move):
        return False
    mean, sd, bumps = np.nan_to_num(answer.mean), np.nan_to_num(answer.sd, nan=1), stepper.bumps
    if stepper.bumps_move:
        rows = stepper.readings(latest := table())[0]
        problem = replace(stepper.inner, table=replace(latest, rows=rows, times=rows.t))
        found = features.features(problem, np.tile(mean, (len(rows.t), 1)), np.tile(sd, (len(rows.t), 1)))
        bumps = [feature.bump for feature in found]
    mesh = mesh_of(stepper.methods[0])
    for bump in bumps:
        width = np.linalg.norm(sd[:, None] * bump.root, axis=0)
        offset = np.asarray(stepper.inner.region.wrap(mean - bump.centre)) @ bump.root
        coarse = spacing(mesh, bump.centre)[0] * abs(bump.root[0, 0]) > SEEN if mesh else missed.WIDE * width.max() > 1
        if coarse and (abs(offset) < NEAR * np.hypot(width, 1)).all():
            return True
    return False


@cached
def _program(system: System, tree: Any, sizes: tuple[tuple[int, ...], ...]) -> tuple[Callable[..., Array], Packing]:
    """A step of the hypotheses, from their packed state and the packed tree of their method and a row."""
    floats = Packing(tree, tuple((shape, np.dtype(float)) for shape in sizes))

    def unpacked(vector: Any) -> tuple[Hypotheses, Rows]:
        method, row = floats.unpack(vector)
        flags = {name: getattr(row, name) > 0 for name in ("first", "opening", "real", "inserted")}
        cue = row.pivot._replace(known=row.pivot.known > 0, number=row.pivot.number.astype(int))
        return replace(method, resumed=method.resumed > 0), row._replace(pivot=cue, **flags)

    def step(state: Array, vector: Array) -> Array:
        method, row = unpacked(vector)
        return pack(scan(method, shapes.unpack(state), take(row, None), False)[0], jnp)

    method, row = unpacked(np.zeros(floats.size))
    shapes = Packing.of(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(method.init, row)))
    return jax.jit(step), shapes
