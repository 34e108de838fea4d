"""The law of each observed column, given a run's law of the state: the column's own law, averaged over the state."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.laws import RunLaws
from zakai.laws import Custom, Law, Normal
from zakai.laws.blend import Angles, Blend
from zakai.laws.moments import mean_and_cov
from zakai.laws.named import holds
from zakai.model.cache import compiled
from zakai.model.structure import linear_reading
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.jaxprs import degrees
from zakai.numerics.matrices import UDFactor
from zakai.numerics.precision import float64
from zakai.numerics.trees import take

Question = Callable[[Law, Array], Array]
"""From the law of a column and some numbers, to numbers. It is traced, so it should be one object on every call."""


class Linear(NamedTuple):
    """A Gaussian law, for the columns that are linear with Gaussian noise: exact however sharp or many they are."""

    mean: Array
    P: UDFactor

    def columns(self, system: System, t: Array, values: Values) -> list[Law | None]:
        def read(x: Array, t: Array, values: Values) -> list[Law]:
            return [law(x, t, values) for _, law in system.observations]

        found: list[Law | None] = []
        for (names, law), degree in zip(system.observations, degrees(read, self.mean, t, dict(values)), strict=True):
            if not linear_reading(degree):
                found += [None] * len(names)
                continue
            H = jax.jacfwd(lambda x, law=law: mean_and_cov([law(x, t, values)], full=True)[0])(self.mean)
            means, R = mean_and_cov([law(self.mean, t, values)], full=True)
            found += map(Normal, means, jnp.sqrt(self.P.map(H).var + jnp.diag(R)))
        return found


class Points(NamedTuple):
    x: Any
    weights: Any

    def columns(self, system: System, t: Array, values: Values) -> list[Law | None]:
        """None for a law that is known only by its density."""

        def laws(x: Array) -> list[Law | None]:
            joint = [law(x, t, values) for _, law in system.observations]
            return [None if holds(law, Custom) else law.marginal(i) for law in joint for i in range(law.size)]

        return [None if parts is None else Blend.of(self.weights, parts) for parts in jax.vmap(laws)(self.x)]


@float64
def ask(laws: RunLaws, question: Question, numbers: Any, observed: bool = False) -> np.ndarray:
    """Put the question to each column at each row. `numbers` broadcasts to rows × columns × any length.

    If they are the values `observed`, the run has had to resolve their likelihood, and fewer points may do.
    The answers are rows × columns × their length, and NaN for a column whose law has no distribution function.
    """
    system, answers = laws.run.kernel.system, []
    numbers = np.broadcast_to(numbers, (len(laws.steps), len(system.columns), np.shape(numbers)[-1]))
    for rows, count, states in _batches(laws, observed):
        found = _answer(system, question, laws.params, states, take(laws.run.rows, laws.steps[rows]), numbers[rows])
        answers.append(np.asarray(found)[:count])
    return np.concatenate(answers)


def _batches(laws: RunLaws, observed: bool) -> Iterator[tuple[np.ndarray, int, list[Linear | Points]]]:
    """Rows padded to a fixed number, how many of them count, and the forms of the state's law at each, best first."""
    fk = laws.run.kernel.fk
    for steps, kernel, _, snapshots, _ in laws.run.in_order(laws.params, laws.steps[0]):
        first, end = np.searchsorted(laws.steps, (steps.start, steps.stop))
        gaussian = None if fk.space.periodic.any() else kernel.gaussian(snapshots)
        enough = gaussian and fk.structure.gaussian_observations
        own = kernel.own_points(snapshots) if observed else None
        size = 512 if enough else 32 if own else 4
        for start in range(first, end, size):
            rows = np.minimum(start + np.arange(size), end - 1)
            held, count = laws.steps[rows] - steps.start, min(size, end - start)
            forms: list[Linear | Points] = [Linear(*take(gaussian, held))] if gaussian else []
            if own:
                forms.append(Points(*take(own, held)))
            elif not enough:
                found = (kernel.points(take(snapshots, step)) for step in held)
                forms.append(Points(*map(np.stack, zip(*found, strict=True))))
            yield rows, count, forms


@compiled(static_argnums=(0, 1))
def _answer(system: System, question: Question, params: Values, states: Any, rows: Steps, numbers: Array) -> Array:
    def at(forms: list[Linear | Points], row: Steps, numbers: Array) -> Array:
        each = zip(*(form.columns(system, row.t, system.values(params, row.inputs)) for form in forms), strict=True)
        laws = [next(filter(None, known), Normal(np.nan, 1.0)) for known in each]
        return jnp.stack([question(law, numbers[i]) for i, law in enumerate(laws)])

    return jax.vmap(at)(states, rows, numbers)


def chances(law: Any, y: Array) -> Array:
    """The logs of P(Y < y), P(Y ≤ y), P(Y > y) and P(Y ≥ y), for y of shape (1,)."""
    (below, above), (at_most, beyond) = law.tails(just_below(y[0])), law.tails(y[0])
    return jnp.stack([below, at_most, beyond, above])


def met(law: Law, y: Array) -> Array:
    """`chances` of an observed value. One past the end of a censored law stands for that end."""
    return chances(law, law.turned(y) if isinstance(law, Angles) else jnp.clip(y, *law.support))


def just_below(y: Any) -> Any:
    return y - 1e-15 * abs(y) - 1e-300


def quantiles(law: Law, levels: Array) -> Array:
    return jax.vmap(law.quantile)(levels)


def moments(law: Law, _: Array) -> Array:
    return jnp.stack([law.mean, law.sd])
