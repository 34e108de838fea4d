"""Plans that between them serve a whole posterior.

Traced code cannot plan, and a sampler that meets NaN turns back, which would cut the posterior short. So it falls back
from one plan to the next, and the host adds a plan wherever there is real density that none of them serves.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.plan import Plan
from zakai.estimation.likelihood import checked
from zakai.estimation.objective import LogLikelihood
from zakai.laws import Law
from zakai.numerics.trust_region import Value


class Density:
    """The log posterior of the coordinates, up to a constant: a `Terrain`."""

    def __init__(self, surface: LogLikelihood, priors: list[Law]) -> None:
        self.surface, self.priors, self.logarithmic = surface, priors, surface.logarithmic
        self._prior = jax.jit(jax.value_and_grad(self.log_prior))

    @property
    def rough(self) -> bool:
        return self.surface.rough

    def log_prior(self, u: Any) -> Array:
        x = self.surface.coordinates.numbers(u)
        densities = (law.logpdf(x[i]).sum() for i, law in enumerate(self.priors))
        return sum(densities, self.surface.coordinates.log_slopes(u).sum())

    def height(self, u: np.ndarray, floor: float = -np.inf) -> Value:
        if not np.isfinite(prior := float(self._prior(u)[0])):
            return Value(-np.inf, 0)
        value, error = self.surface.height(u, floor - prior)
        return Value(value + prior, error)

    def slope(self, u: np.ndarray) -> np.ndarray:
        return self.surface.slope(u) + np.asarray(self._prior(u)[1])


@dataclass
class PlanSet:
    """It works in whitened coordinates z, where u = centre + root z."""

    density: Density
    centre: np.ndarray
    root: np.ndarray
    plans: list[tuple[Plan, float]] = field(default_factory=list)  # each with the tolerance that it must hold

    def cover(self, start: np.ndarray, end: np.ndarray, floor: float) -> bool:
        """Serve the way from `start` to `end` for as long as the log density stays above `floor`.

        False if it was still above that where no plan could be made. Short steps keep planning away from absurd values.
        """
        surface, length = self.density.surface, float(np.linalg.norm(end - start))
        done, step = 0.0, 1.5
        while step > 0.2:
            ahead = min(done + step, length)
            u = self.centre + self.root @ (start + (end - start) * (ahead / length if length else 0))
            value = self.density.height(u, floor).value
            if value == -np.inf and surface.unreached:
                step /= 3
                continue
            if value >= floor and not any(surface.holds(surface.glance(u, plan), tol) for plan, tol in self.plans):
                self.plans.append((surface.plan, surface.tol))
            if value < floor or ahead == length:
                return True
            done, step = ahead, step * 1.2
        return False

    def potential(self, escaped: Callable[[np.ndarray], None]) -> Callable[[Array], Array]:
        """Minus the log density of z, traced. Where no plan holds it is NaN, and `escaped(z)` is called."""
        surface, values = self.density.surface, self.density.surface.model.values
        places = np.array([list(values).index(name) for name in surface.names])
        pages = [checked(surface.model, surface.solver, plan, tol) for plan, tol in self.plans]

        def read(page: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
            return jax.value_and_grad(lambda x: page(jnp.array(list(values.values())).at[places].set(x))[0])(x)

        @jax.jit
        def first_that_holds(x: Array) -> tuple[Array, Array]:
            found = read(pages[0], x)
            for page in pages[1:]:
                found = lax.cond(jnp.isnan(found[0]), partial(read, page, x), lambda found=found: found)
            return found

        def potential(z: Array) -> Array:
            u = self.centre + self.root @ z
            x = surface.coordinates.numbers(u)
            # Differentiating through the fallback would store what every plan needs, used or not.
            loglik, slope = first_that_holds(held := lax.stop_gradient(x))
            lax.cond(
                jnp.isnan(loglik + slope.sum()),
                partial(jax.debug.callback, escaped),
                lambda _: None,
                lax.stop_gradient(z),
            )
            return -(loglik + slope @ (x - held) + self.density.log_prior(u))

        return potential
