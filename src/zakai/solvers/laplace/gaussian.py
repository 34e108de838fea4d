"""The Gaussian laws that the expansion of a path implies, on the host. There are d states."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from zakai.solvers.laplace.horizon import Horizon
from zakai.solvers.laplace.newton import CostToGo
from zakai.solvers.laplace.path import Path, Window

STALE = 0.5
"""A saved law is out of date once the mean of a state is so many sds from the line that it was expanded about."""


class Twisted(NamedTuple):
    """The filter before a stage, times its evidence and times exp(-V), is exp(log_mass) N(mean, cov)."""

    log_mass: float
    mean: np.ndarray  # (d,)
    cov: np.ndarray  # (d, d)
    V: CostToGo
    centre: np.ndarray  # (d,) of V
    end_mean: np.ndarray  # the mean and the covariance at the end of the stage before, where no `after_row` has acted
    end_cov: np.ndarray


def before_prior(path: Path, window: Window) -> Twisted:
    """At the start of a window that begins with the prior."""
    V = path.cost_to_go(window.low, window.high)
    zero, zeros = 0 * V.slope, 0 * V.curvature
    return Twisted(-float(V.value), zero, zeros, V, zero, zero, zeros)


def carried(path: Path, law: Twisted, stages: range, window: Window) -> Twisted:
    """After these stages of the window, under their controls."""
    line, (_, control, _, slopes, jumps), wrap = path.line, path.expansion, path.form.fk.space.wrap
    d = len(law.mean)
    offset, cov = wrap(law.mean - line.start[stages.start]), law.cov
    for k in stages:
        B = slopes[k, :, d:]
        A, root = slopes[k, :, :d] + B @ control.gain[k], B @ control.root[k]
        offset = end_offset = A @ offset + B @ control.step[k]
        cov = end_cov = A @ cov @ A.T + root @ root.T
        if jumps is not None:
            offset, cov = jumps[k] @ offset, jumps[k] @ cov @ jumps[k].T
    centre = line.after[k].copy()
    V = path.cost_to_go(stages.stop, window.high)
    return Twisted(law.log_mass, centre + offset, cov, V, centre, line.end[k] + end_offset, end_cov)


def retwisted(path: Path, law: Twisted, V: CostToGo, centre: np.ndarray) -> Twisted | None:
    """With another twist in place of its own, or None if that leaves no Gaussian."""

    def about_mean(V: CostToGo, centre: np.ndarray) -> CostToGo:
        offset = path.form.fk.space.wrap(law.mean - centre)
        slope = V.slope + V.curvature @ offset
        return CostToGo(V.value + (V.slope + slope) @ offset / 2, slope, V.curvature)

    value, slope, curvature = map(np.subtract, about_mean(V, centre), about_mean(law.V, law.centre))
    spread = np.eye(len(slope)) + law.cov @ curvature
    with suppress(np.linalg.LinAlgError):
        sign, log_det = np.linalg.slogdet(spread)
        cov = np.linalg.solve(spread, law.cov)
        if sign > 0 and (np.diag(cov) >= -1e-9 * np.diag(law.cov)).all():
            log_mass = law.log_mass - value + (slope @ cov @ slope - log_det) / 2
            return law._replace(
                log_mass=log_mass, mean=law.mean - cov @ slope, cov=(cov + cov.T) / 2, V=V, centre=centre
            )
    return None


def smoother(path: Path) -> Iterator[Twisted]:
    """After each row, of a path whose series have been climbed whole."""
    for edges, window in zip(path.series, path.wholes, strict=True):
        law = before_prior(path, window)
        for low, high in zip(edges, edges[1:], strict=False):
            yield (law := carried(path, law, range(low, high), window))


def draw_paths(path: Path, count: int, rng: np.random.Generator) -> np.ndarray:
    """So many draws (paths, rows, states) from the Gaussian of a path whose series have been climbed whole."""
    line, (_, control, _, slopes, jumps), space = path.line, path.expansion, path.form.fk.space
    offset, found = np.zeros((count, path.form.fk.dim)), []
    for k, is_row in enumerate(path.stages.is_row):
        z = rng.normal(size=(count, line.u.shape[1]))
        change = control.step[k] + offset @ control.gain[k].T + z @ control.root[k].T
        offset = np.hstack([offset, change]) @ slopes[k].T
        if is_row:
            found.append(line.end[k] + offset)
        if jumps is not None:
            offset = offset @ jumps[k].T
    return np.clip(space.wrap(np.stack(found, 1)), space.low, space.high)


class GaussianFilter(Horizon[Twisted]):
    """At each row, the Gaussian at the mode of the path given the rows so far."""

    decrement = 1e-3  # the means add the step that is left, so they are much nearer than that

    def begin(self, saved: Twisted | None, window: Window) -> Twisted | None:
        path = self.path
        if saved is None:
            return before_prior(path, window)
        centre = path.line.start[window.low].copy()
        law = retwisted(path, saved, path.cost_to_go(window.low, window.high), centre)
        if law is None:
            return None
        offset = abs(path.form.fk.space.wrap(law.mean - centre)) - 1e-9 * abs(centre)
        return law if (offset <= STALE * np.sqrt(abs(np.diag(law.cov)))).all() else None

    def carry(self, law: Twisted, stages: range, window: Window) -> Twisted:
        return carried(self.path, law, stages, window)
