"""Plans that between them serve a whole posterior.

Traced code cannot plan, and a sampler that meets NaN turns back, which would cut the posterior short. So it falls back
from one plan to the next, and the host adds a plan wherever there is real density that none of them serves.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.estimation.likelihood import checked
from zakai.estimation.objective import LogLikelihood, Planned
from zakai.laws import Law
from zakai.numerics.trees import Numbers
from zakai.numerics.trust_region import UNDEFINED, Evaluation

FIRST_STEP, SHORTEST_STEP = 1.5, 0.2
"""Along a line that is to be served, in posterior sds. Short steps keep planning away from absurd values."""


class LogPosterior:
    """The log density of the coordinates u, up to a constant: an `Objective`. `priors` are on the user's scale."""

    def __init__(self, likelihood: LogLikelihood, priors: list[Law]) -> None:
        self.likelihood = likelihood
        self.priors = priors
        self.logarithmic = likelihood.logarithmic
        self._prior_and_grad = jax.jit(jax.value_and_grad(self.log_prior))

    @property
    def noisy_grad(self) -> bool:
        return self.likelihood.noisy_grad

    def log_prior(self, u: Numbers) -> Array:
        coordinates = self.likelihood.coordinates
        x = coordinates.constrain(u)
        densities = (law.logpdf(x[i]).sum() for i, law in enumerate(self.priors))
        return sum(densities, coordinates.log_jacobian(u).sum())

    def evaluate(self, u: np.ndarray, floor: float = -np.inf) -> Evaluation:
        prior = float(self._prior_and_grad(u)[0])
        if not np.isfinite(prior):
            return UNDEFINED
        loglik, error = self.likelihood.evaluate(u, floor - prior)
        return Evaluation(loglik + prior, error)

    def grad(self, u: np.ndarray) -> np.ndarray:
        return self.likelihood.grad(u) + np.asarray(self._prior_and_grad(u)[1])


@dataclass
class PlanSet:
    """It works in whitened coordinates z, where u = centre + root z."""

    posterior: LogPosterior
    centre: np.ndarray  # (n,)
    root: np.ndarray  # (n, n)
    plans: list[Planned] = field(default_factory=list)

    def cover(self, start: np.ndarray, end: np.ndarray, floor: float) -> bool:
        """Add plans along the line from z = `start` to `end`, for as long as the log density stays above `floor`.

        False if it was still above that where no plan could be made.
        """
        likelihood = self.posterior.likelihood
        length = float(np.linalg.norm(end - start))
        done = 0.0
        step = FIRST_STEP
        while step > SHORTEST_STEP:
            ahead = min(done + step, length)
            u = self.centre + self.root @ (start + (end - start) * (ahead / length if length else 0))
            value = self.posterior.evaluate(u, floor).value
            if value == -np.inf and likelihood.out_of_reach:
                step /= 3
                continue
            if value >= floor and not any(own.accepts(likelihood.evaluate_with(own.plan, u)) for own in self.plans):
                self.plans.append(likelihood.planned)
            if value < floor or ahead == length:
                return True
            done = ahead
            step *= 1.2
        return False

    def potential(self, unserved: Callable[[np.ndarray], None]) -> Callable[[Array], Array]:
        """Minus the log density of z, traced. Where no plan holds it is NaN, and `unserved(z)` is called."""
        likelihood = self.posterior.likelihood
        values = likelihood.model.values
        fitted = np.array([list(values).index(name) for name in likelihood.names])
        first, *fallbacks = map(checked, self.plans)

        def value_and_grad(loglik: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
            return jax.value_and_grad(lambda x: loglik(jnp.array(list(values.values())).at[fitted].set(x))[0])(x)

        @jax.jit
        def first_that_holds(x: Array) -> tuple[Array, Array]:
            found = value_and_grad(first, x)
            for fallback in fallbacks:
                found = lax.cond(jnp.isnan(found[0]), partial(value_and_grad, fallback, x), lambda found=found: found)
            return found

        def potential(z: Array) -> Array:
            u = self.centre + self.root @ z
            x = likelihood.coordinates.constrain(u)
            # Differentiating through the fallback would store what every plan needs, used or not.
            held = lax.stop_gradient(x)
            loglik, grad = first_that_holds(held)
            lax.cond(
                jnp.isnan(loglik + grad.sum()),
                partial(jax.debug.callback, unserved),
                lambda _: None,
                lax.stop_gradient(z),
            )
            return -(loglik + grad @ (x - held) + self.posterior.log_prior(u))

        return potential
