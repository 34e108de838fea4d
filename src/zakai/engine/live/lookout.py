"""The audit of `engine.audit`, a row at a time: it tells a stream when its plan may be about to overlook something."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.audit import features, missed, modes
from zakai.engine.audit.findings import SEEN, spacing
from zakai.engine.live.programs import Packing, pack
from zakai.engine.live.stepper import Stepper
from zakai.engine.live.tally import Answer
from zakai.engine.plan import Hints
from zakai.engine.sweep import scan, take
from zakai.methods.anchors import Anchor, weighted
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.hypotheses import COUNT, SETTLED, Filtered, Hypotheses, Modes
from zakai.methods.method import Method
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
            return self if self.modes is None else self._replace(modes=None), None
        (rows, noise), mesh = stepper.readings(table()), stepper.mesh
        chance = modes.SLIGHT if mesh else np.log(self.rows + 1) + modes.DECISIVE
        tracker = modes.tracker(stepper.inner, np.log(stepper.inner.tol) - chance)
        tracker = replace(tracker, resumed=not rows.first[0], params=stepper.inner.params)
        mean, sd = _moments(answer)
        state, found = _advanced(tracker, self.modes, rows, Filtered(mean, sd, answer.loglik + noise, True, self.rows))

        count = self.rows + len(rows.t)
        settled = ~found.kept & ~found.ended & (count - found.born > SETTLED)
        outside = np.isinf(spacing(mesh, np.hstack([found.low, found.high]))).any(1) if mesh else True
        contested = not mesh or (settled & outside & (found.recent > -modes.LOSING)).any()
        onward = Lookout(state, count, max(self.awake - 1, int(contested)), self.vetted)

        # How much each mode matters, by the rules of `modes.survey`, and how many nats down it has been.
        initial = found.source // COUNT == 0
        known = (stepper.inner.structure.affine_transition | initial) & ~found.kept & ~found.ended
        weight = np.where(known, found.weight + modes.leverage(stepper.inner, found.mean, mean, sd), -np.inf)
        credit = np.where(settled & (initial | (found.gain > chance)), found.credit, -np.inf)
        depth = found.gain + 2 - np.minimum(np.maximum(found.weight, found.credit), 0)
        least = np.log(stepper.inner.tol) - (0 if stepper.name == "particle" else EARLY)
        lost = outside if mesh else depth > np.maximum(_depth(stepper.methods[0], initial), self.vetted)
        if not (rivals := lost & (np.maximum(weight, credit) > least)).any():
            return onward, None
        return onward, modes.followed(take(found, rivals), depth[rivals].max() + least + 2 * EARLY)


def _moments(answer: Answer) -> tuple[np.ndarray, np.ndarray]:
    return np.nan_to_num(answer.mean), np.nan_to_num(answer.sd, nan=1)


def _advanced(tracker: Hypotheses, state: Any, rows: Rows, last: Filtered) -> tuple[np.ndarray, Modes]:
    """The hypotheses after these rows, packed and not. If there are none yet, they start at the first."""
    for k in range(count := len(rows.t)):
        cue = last._replace(loglik=last.loglik * (k == count - 1), known=k == count - 1, number=last.number + k)
        row = take(rows._replace(pivot=None, inserted=~rows.jumps), k)._replace(pivot=cue, first=state is None)
        if state is None and tracker.resumed:  # from the law after the row
            row = row._replace(gap=0.0, y=np.nan * row.y, pivot=cue._replace(loglik=0.0))
        leaves, tree = jax.tree.flatten((tracker, row))
        step, shapes = _program(tracker.system, tree, tuple(map(np.shape, leaves)))
        state = np.asarray(step(np.zeros(shapes.size) if state is None else state, pack(leaves)))
    return state, shapes.unpack(state)


def _depth(method: Method, initial: np.ndarray) -> Any:
    """How many nats down the method keeps each mode. One that was there at the first row may have its own patch."""
    if isinstance(method, MovingGrid):
        return np.where(initial & (method.patches > 1), np.inf, float(method.depth))
    return np.log(method.count) if isinstance(method, Particles) else 0.0


def stored(anchor: Anchor, hints: Hints) -> bool:
    """Whether a stored law has any nodes where the hints ask for some."""
    x = weighted(anchor)[0][np.isfinite(anchor["logs"]).ravel()]
    return bool(((x >= hints.span[0]) & (x <= hints.span[1])).all(1).any())


def near_feature(stepper: Stepper, table: Callable[[], Table], answer: Answer) -> bool:
    """Whether the law after a row is near a narrow feature that the plan may not resolve."""
    if not (stepper.bumps or stepper.bumps_move):
        return False
    (mean, sd), bumps, mesh = _moments(answer), stepper.bumps, stepper.mesh
    if stepper.bumps_move:
        rows = stepper.readings(latest := table())[0]
        problem = replace(stepper.inner, table=replace(latest, rows=rows, times=rows.t))
        found = features.features(problem, np.tile(mean, (len(rows.t), 1)), np.tile(sd, (len(rows.t), 1)))
        bumps = [feature.bump for feature in found]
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
