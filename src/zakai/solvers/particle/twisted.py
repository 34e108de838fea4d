"""The twisted particle filter (Guarniero, Johansen and Lee, 2017; Vihola, Helske and Franks, 2020).

Laplace's approximation of the whole path gives ψ = exp(-V), roughly the likelihood of the later rows. The particles
follow the filter times ψ, which is nearly the smoother, and draw their noise from the Gaussian that goes with it. Their
weights correct for both, so the likelihood is unbiased however poor the twist. Draws come in antithetic pairs.

A Gaussian misses other modes and heavy tails. So ψ is mixed with a constant, and a share of the particles thereby
follows the filter itself and moves by the model's own law (Hesterberg, 1995).
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp

from zakai.model.table import Steps
from zakai.numerics import noise
from zakai.numerics.precision import namespace
from zakai.numerics.trees import Numbers
from zakai.solvers.laplace.newton import Control, CostToGo, Expansion, Line
from zakai.solvers.particle import importance
from zakai.solvers.particle.importance import Weighted
from zakai.solvers.particle.kernel import ParticleFilter
from zakai.solvers.particle.state import Particles
from zakai.transitions.noise_form import Affine, NoiseForm
from zakai.transitions.sde import diffusion_increment as times

SAMPLE = 64
"""The particles from which the usual range of ψ is read."""

REACH = 2.0
"""With this, ψ is cut off over three sds above its mean if its log is Gaussian."""


class Twist(NamedTuple):
    """What a stage of the twisted filter needs, as `Steps.solver_data`."""

    linear: Affine | None
    line: Line
    control: Control
    later: CostToGo  # from the stage's end, about `Line.after`


def with_twist(stages: Steps, linear: Affine | None, line: Line, expansion: Expansion, later: CostToGo) -> Steps:
    """Consecutive stages, with what was found for them. `later` is the cost-to-go after the last."""

    def shifted(own: Numbers, last: Numbers) -> Numbers:
        return namespace(own).concatenate([own[1:], last[None]])

    onward = jax.tree.map(shifted, expansion.cost_to_go, later)
    return stages._replace(solver_data=Twist(linear, line, expansion.control, onward))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class TwistedFilter(ParticleFilter):
    """Its steps are the stages of `NoiseForm`. A particle that passes a boundary is lost, and counts as undefined."""

    defence: Numbers = 0.0  # the share of the weight that ignores the twist

    @property
    def twists(self) -> bool:
        return True

    def _proposed(self, before: Particles, step: Steps, twisted: Array, keys: list[Array]) -> tuple[Weighted, Weighted]:
        form, twist = NoiseForm(self.fk), step.solver_data
        half = noise.normal(keys[0], (form.noises, (self.count + 1) // 2))
        z = jnp.stack([half, -half], 2).reshape(form.noises, -1)[:, : self.count]
        unguided = jnp.minimum(self.defence * jnp.exp(-before.log_twist), 1)  # each particle's chance to be
        follows = noise.uniform(keys[1], (self.count,)) >= unguided

        def move(x: Array, z: Array, follows: Array, unguided: Array) -> tuple[Array, Array]:
            line, control = twist.line, twist.control
            offset = jnp.where(step.starts_series, 0, self.fk.space.wrap(x - line.start))
            centre = line.u + control.step + times(control.gain, offset)
            u = jnp.where(follows, centre + times(control.root, z), z)
            log_guide = (u * u - times(control.inverse_root, u - centre) ** 2).sum() / 2
            log_guide += jnp.log(jnp.diag(control.inverse_root)).sum()
            log_proposal = jnp.logaddexp(jnp.log1p(-unguided) + log_guide, jnp.log(unguided))
            y, log_ratio, reflected = form.draw(step, twist.linear, x, u)
            return jnp.where(reflected, jnp.nan, y), log_ratio - log_proposal

        x, log_ratio = jax.vmap(move, (1, 1, 0, 0), (1, 0))(before.x, z, follows, unguided)
        after = importance.weigh(self.fk, step, before, x, log_ratio, partial(self._log_twist, step), jnp.ones((), int))
        return after, after

    def _log_twist(self, step: Steps, x: Array, log_weights: Array) -> Array:
        """The mixture of ψ and a constant, (n,). Its mean is one under these weights, which are the filter's."""
        twist = step.solver_data

        def log_psi(x: Array) -> Array:
            offset = self.fk.space.wrap(NoiseForm(self.fk).after_row(step, x) - twist.line.after)
            return -(offset * (twist.later.slope + times(twist.later.curvature, offset) / 2)).sum()

        own = jnp.nan_to_num(jax.vmap(log_psi, 1)(x), nan=0, posinf=0)
        own = jnp.minimum(own, _ceiling(own))
        own -= jnp.nan_to_num(logsumexp(log_weights + own) - logsumexp(log_weights))
        return jnp.logaddexp(jnp.log1p(-self.defence) + own, jnp.log(self.defence))


def _ceiling(log_psi: Array) -> Array:
    """Well above the values (n,) of the particles that follow the twist.

    Far from the mode V may fall without limit, and one particle there would take all the weight.
    """
    some = jnp.sort(log_psi[:: max(len(log_psi) // SAMPLE, 1)])
    quartile, high = some[3 * len(some) // 4], some[15 * len(some) // 16]
    return high + REACH * (high - quartile + 1)
