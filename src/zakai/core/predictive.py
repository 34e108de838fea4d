"""The law of each observed column, given a run's law of the state: the column's own law, averaged over the state."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.laws import RunLaws
from zakai.laws import Custom, Law, Normal
from zakai.laws.blend import Blend
from zakai.laws.moments import mean_and_cov
from zakai.laws.named import holds
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.structure import linear_reading
from zakai.model.table import Steps
from zakai.numerics.jaxprs import degrees
from zakai.numerics.matrices import UDFactor
from zakai.numerics.precision import float64
from zakai.numerics.trees import Numbers, take

Question = Callable[[Law, Array], Array]
"""From the law of a column and some numbers, to numbers. It is traced, so it should be one object on every call."""


class Linear(NamedTuple):
    """A Gaussian law, for the columns that are linear with Gaussian noise: exact however sharp or many they are."""

    mean: Array
    P: UDFactor

    def columns(self, fk: FeynmanKac, row: Steps) -> list[Law | None]:
        """Each column's law, or None if it is not of that kind."""

        def moments(index: int, x: Array) -> tuple[Array, Array]:
            return mean_and_cov([fk.observation_law(index, row, x)], full=True)

        kinds = degrees(lambda x, fk, row: fk.observation_laws(row, x), self.mean, fk, row)
        found: list[Law | None] = []
        for index, (names, kind) in enumerate(zip(fk.column_groups, kinds, strict=True)):
            if not linear_reading(kind):
                found += [None] * len(names)
                continue
            H, _ = jax.jacfwd(partial(moments, index), has_aux=True)(self.mean)
            means, R = moments(index, self.mean)
            found += map(Normal, means, jnp.sqrt(self.P.map(H).var + jnp.diag(R)))
        return found


class Points(NamedTuple):
    """A quadrature rule for a law."""

    x: Numbers  # (n, states)
    weights: Numbers  # (n,)

    def columns(self, fk: FeynmanKac, row: Steps) -> list[Law | None]:
        """Each column's law, or None for one that is known only by its density."""

        def laws(x: Array) -> list[Law | None]:
            joint = fk.observation_laws(row, x)
            return [None if holds(law, Custom) else law.marginal(i) for law in joint for i in range(law.size)]

        return [None if parts is None else Blend.of(self.weights, parts) for parts in jax.vmap(laws)(self.x)]


@float64
def ask(laws: RunLaws, question: Question, numbers: Numbers, observed: bool = False) -> np.ndarray:
    """Put the question to each column at each row. `numbers` broadcasts to rows × columns × any length.

    If they are the values `observed`, the run has had to resolve their likelihood, and fewer points may do.
    The answers are rows × columns × their length, and NaN for a column whose law has no distribution function.
    """
    fk, answers = laws.run.kernel.fk.with_params(laws.params), []
    numbers = np.broadcast_to(numbers, (len(laws.steps), len(fk.columns), np.shape(numbers)[-1]))
    for rows, count, states in _batches(laws, observed):
        found = _answer(fk, question, states, take(laws.run.rows, laws.steps[rows]), numbers[rows])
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


@compiled(static_argnums=1)
def _answer(fk: FeynmanKac, question: Question, states: list[Linear | Points], rows: Steps, numbers: Array) -> Array:
    def at(forms: list[Linear | Points], row: Steps, numbers: Array) -> Array:
        each = zip(*(form.columns(fk, row) for form in forms), strict=True)
        laws = [next(filter(None, known), Normal(np.nan, 1.0)) for known in each]
        return jnp.stack([question(law, numbers[i]) for i, law in enumerate(laws)])

    return jax.vmap(at)(states, rows, numbers)


def chances(law: Any, y: Array) -> Array:
    """The logs of P(Y < y), P(Y ≤ y), P(Y > y) and P(Y ≥ y), for y of shape (1,)."""
    (below, above), (at_most, beyond) = law.tails(just_below(y[0])), law.tails(y[0])
    return jnp.stack([below, at_most, beyond, above])


def met(law: Law, y: Array) -> Array:
    """`chances` of an observed value. One past the end of a censored law stands for that end."""
    return chances(law, law.placed(y))


def just_below(y: Any) -> Any:
    return y - 1e-15 * abs(y) - 1e-300


def quantiles(law: Law, levels: Array) -> Array:
    return jax.vmap(law.quantile)(levels)


def moments(law: Law, _: Array) -> Array:
    return jnp.stack([law.mean, law.sd])
