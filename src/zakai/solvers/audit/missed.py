"""The mass that a filter's nodes or particles may have missed on the model's narrow features.

The mass on a feature is that of a Gaussian like the predicted law, times the most that the rows could have multiplied
it by. It counts as missed unless the nodes are close enough, or the particles many enough, to see the feature.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.hints import Hints
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.bumps import Bump
from zakai.numerics.trees import take
from zakai.numerics.windows import Window
from zakai.solvers.audit.features import PARTS, Feature
from zakai.solvers.audit.findings import SEEN, Audited, Finding, affordable, best_stretch, log_likelihoods, spacing
from zakai.solvers.audit.gaussian_sum import prior_gaussian
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.grid.point_mass.patches import PatchedFilter
from zakai.solvers.particle.kernel import ParticleFilter

MOST_PINNED = 12
"""A mesh has room for so many features."""

HITS = 30
"""A feature is seen by so many particles."""

WIDE = 0.2
"""A feature of the dynamics that is wider than this share of the law's sd is seen by any method's steps."""

WINDOW = 32.0
"""Nats by which a feature's window outweighs the rest of the prior at its centre, so that it reaches 8 sds."""

RESOLVABLE = {1: 400, 2: 20, 3: 6}
"""For each number of states, how many times narrower than the law a feature may be for a lattice to resolve both."""

_ACROSS = np.array([0, -0.7, 0.7, -1.5, 1.5, -2.5, 2.5, -6, 6])
"""The sds from a feature at which the likelihood is read. The last two are its flanks."""


class Gaussians(NamedTuple):
    """Gaussians like a filter's laws. Each field is (rows, patches, ...)."""

    share: np.ndarray
    mean: np.ndarray
    cov: np.ndarray


class Pairs(NamedTuple):
    """Each feature with each row at which it holds."""

    feature: np.ndarray  # (pairs,)
    row: np.ndarray  # (pairs,)
    centre: np.ndarray  # (pairs, states)
    root: np.ndarray  # (pairs, states, states), as in `Bump`


def findings(audited: Audited, found: list[Feature]) -> Iterator[Finding]:
    """For each part of the model whose features may hold mass that the filter missed."""
    for part in PARTS:
        if own := [feature for feature in found if feature.part == part]:
            yield from Missed(audited, part, own).findings()


@dataclass(frozen=True)
class Missed:
    """The features of one part of the model. Arrays have a line for each pair of a feature and a row."""

    audited: Audited
    part: str
    features: list[Feature]

    def findings(self) -> Iterator[Finding]:
        audited, problem, kernel = self.audited, self.audited.problem, self.audited.kernel
        which, rows = self._pairs.feature, self._pairs.row
        mass = self._masses[0]
        unseen = self._coarseness > 1
        missed = np.where(unseen, self._missed(), 0).sum(1)
        if isinstance(kernel, ParticleFilter):  # they are unbiased, and their own variance shows all that is small
            missed *= missed > problem.tol / 10
        totals = np.bincount(which, missed, len(self.features))
        matters = totals > 0.01 * problem.tol / len(self.features)
        # A mesh serves other parameter values too, and later rows of a stream.
        within = (self._coarseness[:, 0] < np.inf) | (mass[:, 0] > 1e-50)
        pinned = np.bincount(which, unseen[:, 0] & within) > 0 if audited.mesh else matters
        pinned = matters | pinned if np.count_nonzero(matters | pinned) <= MOST_PINNED else matters
        if not pinned.any():
            return

        bumps, hits = [self.features[k].bump for k in np.flatnonzero(pinned)], np.inf
        if not self._stepped:
            hits = np.min(mass.sum(1), where=missed > problem.tol / 10, initial=np.inf)
        hints = Hints(
            bumps=tuple(bumps) if problem.fk.dim == 1 and len(bumps) <= MOST_PINNED else (),
            windows=self._windows(missed),
            particles=affordable(problem, 1.5 * HITS / hits),
        )
        ratio = np.max(self._widths, where=(missed > 0.01 * problem.tol)[:, None] & unseen, initial=0)
        refinable = isinstance(kernel, PointMassFilter) and ratio < RESOLVABLE[problem.fk.dim]
        error_floor = np.bincount(rows, missed, len(problem.table))
        yield Finding(error_floor, hints, self._failure_reason(self.features[totals.argmax()].bump), refinable)

    def _failure_reason(self, bump: Bump) -> str:
        place = zip(self.audited.problem.fk.states, bump.centre, bump.across, strict=True)
        where = ", ".join(f"{name} = {x:.6g}" for name, x, step in place if step)
        kernel = "particles" if isinstance(self.audited.kernel, ParticleFilter) else "grid"
        return (
            f"There is a feature about {np.linalg.norm(bump.across):.2g} wide in the model's {self.part}, near "
            f"{where}. Beside the law there, it is too narrow for the {kernel}."
        )

    @property
    def _stepped(self) -> bool:
        """Whether the features are an SDE's, which a step in time may pass over."""
        return self.part == "dynamics" and not self.audited.problem.fk.discrete_time

    @cached_property
    def _pairs(self) -> Pairs:
        dim, bumps = self.audited.problem.fk.dim, [feature.bump for feature in self.features]
        which = np.repeat(np.arange(len(bumps)), [len(feature.rows) for feature in self.features])
        roots = np.array([np.pad(bump.root, ((0, 0), (dim - bump.root.shape[1], 0))) for bump in bumps])
        rows = np.concatenate([feature.rows for feature in self.features])
        return Pairs(which, rows, np.array([bump.centre for bump in bumps])[which], roots[which])

    @cached_property
    def _filtered(self) -> tuple[Gaussians, np.ndarray]:
        """Of each patch; and for each pair, how far apart the nodes lie across the feature, in its sds."""
        audited, kernel = self.audited, self.audited.kernel
        _, rows, centres, roots = self._pairs
        mean, sd, *_ = audited.filtered
        if not isinstance(kernel, PointMassFilter):
            fit = Gaussians(np.ones((len(mean), 1)), mean[:, None], (sd[..., None] ** 2 * np.eye(sd.shape[1]))[:, None])
            return fit, spacing(audited.mesh, centres) * abs(roots[:, 0]) if audited.mesh else np.zeros((len(rows), 1))
        fits, apart, order = [], np.zeros((len(rows), kernel.patches)), np.argsort(rows, kind="stable")
        pairs = np.split(order, np.cumsum(np.bincount(rows, minlength=len(mean)))[:-1])
        for own, middle, (x, weights) in zip(pairs, mean, audited.nodes(np.arange(len(mean))), strict=True):
            x = np.asarray(audited.problem.fk.space.wrap(x, middle)).reshape(kernel.patches, -1, x.shape[1])
            weights = abs(weights).reshape(kernel.patches, -1)
            share = weights.sum(1)
            weights = np.nan_to_num(weights / share[:, None])[..., None]
            centre = (weights * x).sum(1, keepdims=True)
            fits.append(Gaussians(share, centre[:, 0], (weights * (x - centre)).mT @ (x - centre)))
            across = (np.where(weights > 0, x, centre) - centres[own, None, None]) @ roots[own, None]
            inside = ((across.min(2) <= 0) & (across.max(2) >= 0)).all(-1)
            apart[own] = np.where(inside, np.ptp(across, axis=2).max(-1) / kernel.count, np.inf)
        return Gaussians(*map(np.array, zip(*fits, strict=True))), apart

    @cached_property
    def _predicted(self) -> Gaussians:
        """Roughly, and rather too wide: from the filter's laws on both sides of each gap, and how far they move."""
        problem = self.audited.problem
        share, mean, cov = self._filtered[0]
        rows, before = problem.table.rows, np.maximum(np.arange(len(mean)) - 1, 0)
        moves = (mean - mean[before])[..., None] * ((share > 0) & ~rows.starts_series[:, None])[..., None, None]
        squares = moves @ moves.mT
        spread = 0.7 * (cov + cov[before]) + squares.mean(0) + squares * self._stepped
        found = Gaussians(share[before], mean.copy(), spread)
        if not problem.resumed:
            first = rows.starts_series
            firsts, moments = take((rows._replace(solver_data=None, inserted=None), self.audited.filtered[:2]), first)
            centre, spread = jax.device_get(_priors(problem.fk, firsts, *moments))
            moved = (firsts.dt > 0)[:, None, None, None] * (self.part != "prior")
            found.share[first], found.mean[first] = 1, centre[:, None]
            found.cov[first] = spread[:, None] + moved * cov[first]
        return found

    @cached_property
    def _law(self) -> Gaussians:
        """For each pair, the law that meets the feature."""
        return take(self._filtered[0] if self.part == "after_row" else self._predicted, self._pairs.row)

    @cached_property
    def _masses(self) -> tuple[np.ndarray, np.ndarray]:
        """(pairs, patches): the mass on the feature, and the likeliest state there."""
        problem = self.audited.problem
        centres, roots = self._pairs.centre, self._pairs.root[:, None]
        share, mean, cov = self._law
        offsets = np.asarray(problem.fk.space.wrap(centres[:, None] - mean))[..., None]
        spread = np.eye(problem.fk.dim) + roots.mT @ cov @ roots
        pull = np.linalg.solve(spread, roots.mT @ offsets)
        squares = (pull * (roots.mT @ offsets)).sum((-2, -1))
        laws = problem.fk.law_shapes
        if any(law.heavy for law in laws.priors + laws.steps):
            squares = np.minimum(squares, 2 * np.log1p(squares))
        log_mass = np.log(share) - (squares + np.linalg.slogdet(spread)[1]) / 2
        nearest = mean + (cov @ roots @ pull)[..., 0]
        return np.exp(np.nan_to_num(log_mass, nan=-np.inf)), nearest

    @cached_property
    def _widths(self) -> np.ndarray:
        """(pairs, patches): the law's sd across the feature, in the feature's."""
        roots = self._pairs.root[:, None]
        return np.sqrt(np.diagonal(roots.mT @ self._law.cov @ roots, 0, -2, -1).max(-1))

    @cached_property
    def _coarseness(self) -> np.ndarray:
        """(pairs, patches): how many times too coarse the filter is to see the feature."""
        kernel, apart = self.audited.kernel, self._filtered[1] / SEEN
        if self.audited.mesh:
            return apart
        if isinstance(kernel, ParticleFilter):
            return np.minimum(WIDE * self._widths, np.inf if self._stepped else HITS / (kernel.count * self._masses[0]))
        return np.minimum(WIDE * self._widths, apart)

    def _missed(self) -> np.ndarray:
        """(pairs, patches): the share of the law that would be wrong, if the feature were not seen."""
        problem, mass, loglik = self.audited.problem, self._masses[0], self.audited.filtered.loglik
        if self._stepped:
            # All the mass that crosses it feels it.
            return np.minimum(mass * np.hypot(self._widths, 1), 1) * self._barrier()[:, None]
        if self.part in ("dynamics", "after_row"):
            # Nothing says where that mass goes, so it may gain whatever the rows fit worse than they usually do.
            gain = best_stretch(np.median(loglik) - loglik - 0.5, problem.table.rows.starts_series).max() + 4
            return mass * np.exp(min(gain, 600))
        missed = mass * self._multiplied() if self.part == "observations" else np.ones_like(mass)
        if not isinstance(kernel := self.audited.kernel, PatchedFilter):
            return missed
        # A window takes a feature out of the other patches, and leaves a hole in them.
        rows, nearest = self._pairs.row, self._masses[1]
        own = np.stack([kernel.windows.log_shares(nearest[:, k], np)[k] for k in range(kernel.patches)], 1)
        hole = np.sqrt(2 * WINDOW) * mass * self._filtered[0].share[rows]
        return np.where(
            problem.table.rows.starts_series[rows, None], missed * np.exp(own) - hole * np.expm1(own), missed
        )

    @cached_property
    def _gains(self) -> np.ndarray:
        """(pairs, 2, points) gains on the row's log-likelihood, across the feature at two places."""
        which, rows, centres, _ = self._pairs
        steps = np.array([feature.bump.across for feature in self.features])[which, None] * _ACROSS[:, None]
        nearest = self._masses[1][np.arange(len(rows)), self._masses[0].argmax(1)]
        x = np.concatenate([np.nan_to_num(place)[:, None] + steps for place in (nearest, centres)], 1)
        gains = log_likelihoods(self.audited.problem, rows, x) - self.audited.filtered.loglik[rows, None]
        return gains.reshape(len(rows), 2, -1).clip(-1e300, 500)

    def _multiplied(self) -> np.ndarray:
        """By how much more than its flanks the feature multiplies mass, on this row and on the best stretch after."""
        problem, gains = self.audited.problem, self._gains
        which, rows = self._pairs.feature, self._pairs.row
        change = abs(np.exp(gains[..., :-2]) - np.exp(gains[..., -2:]).mean(-1, keepdims=True))

        # A feature that moves from row to row is known by the step of the formula that makes it.
        moving = len({feature.bump.row for feature in self.features}) > 1
        tracks = np.unique([f.bump.result for f in self.features], return_inverse=True)[1][which] if moving else which
        table = np.full((len(problem.table), tracks.max() + 1, *gains.shape[1:]), -np.inf)
        np.maximum.at(table, (rows, tracks), gains)
        table[np.isnan(problem.table.rows.y).all(1)] = 0
        ends_series = np.roll(problem.table.rows.starts_series, -1)
        later = best_stretch(table[:0:-1], ends_series[:0:-1])[::-1]  # backwards from the last row to the second
        later = np.concatenate([later, np.zeros_like(table[:1])])[rows, tracks]
        later *= ~ends_series[rows, None, None]
        return (change * np.exp(later[..., :-2].clip(max=100))).max((1, 2))[:, None]

    def _barrier(self) -> np.ndarray:
        """Roughly, the nats by which a feature of an SDE changes the odds of being on either side of it; at most 1."""
        problem, which, found = self.audited.problem, self._pairs.feature, []
        for feature in self.features:
            x, normal = feature.bump.centre + _ACROSS[:, None] * feature.bump.across, feature.bump.root[:, -1]
            row = take(problem.table.rows._replace(solver_data=None, inserted=None), feature.rows[-1])
            drift, noise = jax.device_get(_coefficients(problem.fk, row, x))
            variance = ((normal @ noise) ** 2).sum(1)
            push = np.linalg.norm((drift - drift[-2:].mean(0)) * np.linalg.norm(normal), axis=1)
            found.append((5 * (push / variance).max(), abs(variance[-2:].mean() / variance - 1).max()))
        push, squeeze = np.array(found)[which].T
        return np.fmin(push + 2.5 * squeeze / self._widths.max(1), 1)

    def _windows(self, missed: np.ndarray) -> tuple[Window, ...]:
        """To give a lattice of its own to the part of the prior that starts on a feature."""
        problem = self.audited.problem
        which, rows, centres, roots = self._pairs
        if self.part not in ("observations", "prior"):
            return ()
        starts = problem.table.rows.starts_series[rows] & (missed > 0.01 * problem.tol)
        if self.part == "observations":  # the first row must all but rule out the patch that has the hole
            starts &= self._gains[:, 0].max(1) - self._gains[:, 0, -2:].max(1) > np.log(1 / problem.tol)
        windows = [
            Window(WINDOW, centres[k], roots[k]) for k in np.flatnonzero(starts)[np.unique(which[starts], True)[1]]
        ]
        return (Window(0.0, 0 * centres[0], 0 * roots[0]), *windows) if 0 < len(windows) < 4 else ()


@compiled()
def _priors(fk: FeynmanKac, rows: Steps, mean: Array, sd: Array) -> tuple[Array, Array]:
    """The mean and covariance of each series' prior, were the parts of any mixture equally likely."""

    def whole(row: Steps, mean: Array, sd: Array) -> tuple[Array, Array]:
        means, covs = jax.vmap(partial(prior_gaussian, fk, row, mean, sd))(np.arange(12))
        return means.mean(0), covs.mean(0) + jnp.atleast_2d(jnp.cov(means.T))

    return jax.vmap(whole)(rows, mean, sd)


@compiled()
def _coefficients(fk: FeynmanKac, row: Steps, x: Array) -> tuple[Array, Array]:
    transition = fk.transition(row)
    return jax.vmap(lambda x: (transition.b(x, row.start), transition.C(x, row.start)))(x)
