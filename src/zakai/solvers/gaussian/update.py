"""Bayes' rule for a Gaussian law.

Observations with Gaussian noise of a fixed size are linearised and absorbed as in the Kalman filter. All others are
absorbed by `moment_matching`, in blocks of columns that read the same few states.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.laws.combined import independent
from zakai.laws.moments import mean_and_cov
from zakai.laws.wrapped import periods, shortest, unwrapped
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.structure import linear_reading
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.cubature import TANGENT, UNSCENTED, Rule
from zakai.numerics.jaxprs import AFFINE, CONSTANT, degrees
from zakai.numerics.matrices import UDFactor, condition, factorise, parts, substitute
from zakai.numerics.precision import namespace
from zakai.solvers.gaussian.linearise import Gaussian, linearise
from zakai.solvers.gaussian.moment_matching import MOST_STATES, match_moments


class Block(NamedTuple):
    """Columns that are matched together, and the states that they read."""

    columns: tuple[int, ...]
    states: tuple[int, ...]


class Correction(NamedTuple):
    """What a row's observations did to the mean, and how likely they were."""

    shift: Array  # (states,)
    innovations: Array  # of the linearised columns
    S: Array  # their variances
    log_evidence: Array  # of the matched columns

    @property
    def loglik(self) -> Array:
        return self.log_evidence - (self.innovations**2 / self.S + jnp.log(2 * np.pi * self.S)).sum() / 2


@jax.tree_util.register_static
@dataclass(frozen=True)
class MeasurementUpdate:
    """How each of a model's observations is absorbed. It is part of the compiled program."""

    linearised: tuple[int, ...]  # indices of `fk.observation_laws`
    rule: Rule  # that linearises them
    blocks: tuple[Block, ...] = ()  # of all the other columns
    curved: bool = False  # some linearised observation is not linear
    points: int = 8  # in each panel of the blocks' quadrature

    @staticmethod
    def of(fk: FeynmanKac, rule: Rule) -> "MeasurementUpdate":
        """For a filter with this rule. The projection filter, unlike the EKF or UKF, linearises nothing curved."""
        if fk.structure.gaussian_observations:
            return MeasurementUpdate(tuple(range(len(fk.column_groups))), TANGENT)
        return _classify.eval_shape(fk, rule)

    def absorb(self, fk: FeynmanKac, law: Gaussian, step: Steps) -> tuple[Correction, UDFactor]:
        """Condition the law on the step's row. Returns the correction and the new covariance."""
        found = Correction(jnp.zeros_like(law.mean), jnp.zeros(0), jnp.zeros(0), jnp.zeros(())), law.P
        if self.linearised:
            found = self._absorb_linearised(fk, law, step)
        # Blocks that read as many states as each other share one loop.
        for width in sorted({len(block.states) for block in self.blocks}):
            blocks = [block for block in self.blocks if len(block.states) == width]
            masks = jnp.asarray(np.array([np.isin(np.arange(len(step.y)), block.columns) for block in blocks]))
            states = jnp.array([block.states for block in blocks])
            found, _ = lax.scan(partial(self._absorb_block, fk, law.mean, step), found, (masks, states))
        return found

    def _absorb_linearised(self, fk: FeynmanKac, law: Gaussian, step: Steps) -> tuple[Correction, UDFactor]:
        def laws(x: Array) -> list[Law]:
            return [fk.observation_law(index, step, x) for index in self.linearised]

        period = [periods(each).reshape(-1) for each in laws(law.mean)]
        y = step.y[_columns(fk, self.linearised)] if self.blocks else step.y
        seen = ~jnp.isnan(y)

        def wrap(change: Array) -> Array:
            return shortest(change, namespace(period).concatenate(period))

        def moments(x: Array) -> tuple[Array, Array]:
            return mean_and_cov([unwrapped(each) for each in laws(x)])

        def seen_means(x: Array) -> tuple[Array, Array]:
            return jnp.where(seen, moments(x)[0], 0), jnp.zeros(())

        fit = linearise(seen_means, law, self.rule, fk.space, wrap)
        innovations = wrap(jnp.where(seen, y, 0) - fit.value)
        R = fit._replace(noise=moments(fk.space.clamp(law.mean))[1]).cov
        return _kalman_update(law.P, innovations, fit.A, R, seen)

    def _absorb_block(
        self, fk: FeynmanKac, mean: Array, step: Steps, so_far: tuple[Correction, UDFactor], block: tuple[Array, Array]
    ) -> tuple[tuple[Correction, UDFactor], None]:
        correction, P = so_far
        columns, states = block
        step = step._replace(y=jnp.where(columns, step.y, jnp.nan))
        law = Gaussian(mean + correction.shift, P)

        def matched() -> tuple[Correction, UDFactor]:
            shift, P, log_evidence = match_moments(fk, law, step, states, self.points)
            log_evidence = correction.log_evidence + log_evidence
            return correction._replace(shift=correction.shift + shift, log_evidence=log_evidence), P

        return lax.cond(jnp.isnan(step.y).all(), lambda: so_far, matched), None


def _kalman_update(P: UDFactor, e: Array, H: Array, R: Array, seen: Array) -> tuple[Correction, UDFactor]:
    """Absorb the innovations e = H (x - m) + N(0, R) one at a time. R may be given as its diagonal."""
    if R.ndim == 1:
        r = jnp.where(seen, R, 1)
    else:
        T, r, _ = factorise(jnp.where(seen[:, None] & seen, R, np.eye(len(e))))
        both = substitute(T, jnp.column_stack([e, H]), transposed=True)
        e, H = both[:, 0], both[:, 1:]

    def absorb(
        so_far: tuple[Array, UDFactor], observation: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, UDFactor], tuple[Array, Array]]:
        shift, P = so_far
        e, h, r = observation
        P, gain, S, _ = condition(P, h, r, jnp.zeros(()))
        e = e - (h * shift).sum()
        return (shift + gain * e, parts(P.T, P.D)), (e, S)

    (shift, P), (e, S) = lax.scan(absorb, (jnp.zeros(len(P.D)), P), (e, H, r))
    # With this variance, a missing cell adds nothing to the log-likelihood.
    return Correction(shift, e, jnp.where(seen, S, 0.5 / np.pi), jnp.zeros(())), P


@compiled(static_argnums=1)
def _classify(fk: FeynmanKac, rule: Rule) -> MeasurementUpdate:
    """It is traced only to be remembered, since it takes longer than a pass over thousands of rows."""

    def laws(x: Array, step: Steps, params: Values) -> list[Law]:
        return fk.with_params(params).observation_laws(step, x)

    found = unwrapped(degrees(laws, np.zeros(fk.dim), fk.blank_step, fk.params))
    highest = np.inf if rule in (TANGENT, UNSCENTED) else AFFINE
    linearised = tuple(index for index, law in enumerate(found) if linear_reading(law, highest))
    curved = not all(linear_reading(found[index]) for index in linearised)
    matched = [index for index in range(len(found)) if index not in linearised]
    return MeasurementUpdate(linearised, rule if curved else TANGENT, _blocks(fk, matched) if matched else (), curved)


def _blocks(fk: FeynmanKac, observations: list[int]) -> tuple[Block, ...]:
    """A block for each column or joint law, but one for all the columns that read the same single state."""
    separable = [independent(law) for law in fk.law_shapes.observations]
    reads = _states_read(fk, separable)
    blocks: dict[tuple[int, ...] | int, Block] = {}
    for index in observations:
        columns = _columns(fk, [index]).tolist()
        for group in [[column] for column in columns] if separable[index] else [columns]:
            states = tuple(np.flatnonzero(reads[group].any(0)).tolist()) or (0,)
            key = states if len(states) == 1 else group[0]
            earlier = blocks[key].columns if key in blocks else ()
            blocks[key] = Block((*earlier, *group), states if len(states) <= MOST_STATES else tuple(range(fk.dim)))
    return tuple(blocks.values())


def _states_read(fk: FeynmanKac, separable: list[bool]) -> np.ndarray:
    """(columns, states): whether each column's log-likelihood may depend on each state."""
    if fk.dim == 1:
        return np.ones((len(fk.columns), 1), bool)

    def log_likelihoods(j: int, own: Array, others: list[Array], step: Steps, params: Values) -> Array:
        x = jnp.stack([*others[:j], own, *others[j + 1 :]])
        found = []
        for index, law in enumerate(fk.with_params(params).observation_laws(step, x)):
            y = step.y[_columns(fk, [index])]
            logs = law.logpdf(y.reshape(law.shape)) if separable[index] else law.log_likelihood(y)
            found.append(jnp.broadcast_to(jnp.ravel(logs), y.shape))
        return jnp.concatenate(found)

    x = np.zeros(fk.dim)
    each = [degrees(partial(log_likelihoods, j), x[j], list(x), fk.blank_step, fk.params) for j in range(fk.dim)]
    return np.stack(each, 1) > CONSTANT


def _columns(fk: FeynmanKac, observations: Iterable[int]) -> np.ndarray:
    """The indices of the columns that these observations cover."""
    sizes = [len(columns) for columns in fk.column_groups]
    return np.flatnonzero(np.isin(np.repeat(np.arange(len(sizes)), sizes), list(observations)))
