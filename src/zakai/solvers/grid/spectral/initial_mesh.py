"""What is known of a model with one state before any mesh has run: where its priors lie, and where it is not smooth."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.checkpoint import weighted
from zakai.core.problem import Problem
from zakai.errors import ModelError
from zakai.laws import Point, Stationary
from zakai.laws.on_grid.measure import extent
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.elements import Mesh
from zakai.numerics.jaxprs import switches
from zakai.numerics.quadrature import crossings
from zakai.numerics.trees import take
from zakai.transitions.prior_chart import prior_law, scalar_moments

PROBES = 512
"""Points of a mesh between which the coefficients' breakpoints are sought."""

MOST_PINS = 4
"""If the priors' supports have more ends than this, as many series' may, none is made an edge."""

_FLANKS = 10 * 5.0 ** np.arange(20)
"""The sds from a narrow feature at which the elements beyond it end."""


class InitialMesh(NamedTuple):
    core: np.ndarray  # the ends of where the priors lie
    kept: np.ndarray  # points that must stay on the mesh
    pins: np.ndarray  # points where the priors are not smooth
    kinked: bool  # the coefficients may jump or kink

    @classmethod
    def of(cls, problem: Problem) -> "InitialMesh":
        """Wide enough for any far mode or narrow feature that an audit has found."""
        core, kept, pins, kinked = cls._from_priors(problem)
        hints = problem.hints
        far = np.hstack([*hints.span, *(bump.centre + np.array([-12, 12]) * bump.across for bump in hints.bumps)])
        far = np.clip(far[np.isfinite(far)], problem.fk.space.low, problem.fk.space.high)
        if far.size and not problem.fk.space.periodic[0]:
            core = np.array([min(core[0], far.min()), max(core[1], far.max())])
        return cls(core, np.append(kept, far), pins, kinked)

    @classmethod
    def _from_priors(cls, problem: Problem) -> "InitialMesh":
        fk, space, rows = problem.fk, problem.fk.space, problem.table.rows
        none = np.zeros(0)
        kinked = _roots.eval_shape(fk, take(rows, 0), np.zeros(PROBES)) is not None
        if (span := _stored_span(problem)) is not None:
            return cls(span, none, none, kinked)
        centres, scales, ends = jax.device_get(_priors(fk, take(rows, np.flatnonzero(rows.starts_series))))
        if not np.isfinite(centres + scales).all():
            raise ModelError("The state has no stationary law at these parameter values: give it another prior.")
        centres = np.clip(centres, space.low, space.high)
        reach = np.sqrt(2 * np.log(1e3 / problem.tol)) + 1
        core = np.clip([(centres - reach * scales).min(), (centres + reach * scales).max()], space.low, space.high)
        if space.periodic[0]:
            core = np.array([-0.5, 0.5]) * space.period
        pins = np.unique(ends[np.isfinite(ends)])
        mixture, known = centres.shape[1] > 1, (ends[:, 0] == ends[:, 1]).all()
        kept = np.unique(centres) if mixture or known else none
        return cls(core, kept, pins if len(pins) <= MOST_PINS else none, kinked)


def _stored_span(problem: Problem) -> np.ndarray | None:
    """Where a stream's stored law lies, unless the prior's mesh will do."""
    if problem.checkpoint is None or problem.fk.space.periodic.any():
        return None
    x, weights = weighted(problem.checkpoint)
    held = x[weights > 1e-10 * weights.max(), 0]
    return np.array([held.min(), held.max()]) if np.ptp(held) else None


def around_bumps(problem: Problem, extent: float, halvings: int) -> np.ndarray:
    """Edges that cross each narrow feature in even steps, and then widen towards a mesh of this extent."""
    pins = np.zeros(0)
    for bump in sorted(problem.hints.bumps, key=lambda bump: abs(bump.across[0])):
        sd, step = abs(bump.across[0]), 1.5 / 2**halvings
        outwards = np.append(np.arange(step, 4.6, step), _FLANKS[sd * _FLANKS < extent / 30])
        offsets = sd * np.concatenate([-outwards, [0], outwards])
        x = np.asarray(problem.fk.space.wrap(bump.centre + offsets[:, None]))[:, 0]
        # A narrower feature may have put an edge there already.
        clearance = 0.3 * step * np.maximum(sd, abs(offsets) / 4.5)
        pins = np.append(pins, x[(abs(x[:, None] - pins) > clearance[:, None]).all(1)])
    return pins


def kinks(problem: Problem, mesh: Mesh) -> np.ndarray:
    """Where on the mesh the coefficients jump or kink."""
    x = mesh.nodes
    probes = np.interp(np.linspace(0, len(x) - 1, PROBES), np.arange(len(x)), x)
    roots = np.asarray(_roots(problem.fk, take(problem.table.rows, 0), probes))
    return roots[roots > probes[0]]


@compiled()
def _priors(fk: FeynmanKac, firsts: Steps) -> tuple[Array, Array, Array]:
    """The centres and widths of each series' prior, and the ends of its support."""

    def one(row: Steps) -> tuple[Array, Array, Array]:
        law = prior_law(fk, row)
        if isinstance(law, Stationary):
            return jnp.zeros(1), jnp.ones(1), jnp.array([-jnp.inf, jnp.inf])
        if isinstance(law, Point):
            x = jnp.reshape(law.value, 1)
            drift, variance = scalar_moments(fk.transition(row), x[0], row.t)
            scale = jnp.sqrt(variance) + abs(drift) + 0.1 * abs(x)
            return x, jnp.where(scale > 0, scale, 1) / 8, jnp.tile(x, 2)
        return *law.landmarks(), jnp.stack(extent(law)).ravel()

    return jax.vmap(one)(firsts)


@compiled()
def _roots(fk: FeynmanKac, row: Steps, probes: Array) -> Array | None:
    signs = switches(lambda x: scalar_moments(fk.transition(row), x, row.t))
    return crossings(jax.vmap(jax.vmap(signs)), probes[None], 16)[0] if signs(probes[0]).size else None
