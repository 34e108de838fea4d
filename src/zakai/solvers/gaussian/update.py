"""Bayes' rule for a Gaussian law.

Readings with Gaussian noise of a fixed size are linearised and absorbed as in the Kalman filter. For all others the
new law has the posterior's own mean and covariance. They are integrated over the few states that a column reads, and
the other states follow by regression.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai import laws
from zakai.laws.combined import independent
from zakai.laws.moments import mean_and_cov
from zakai.laws.state_space import StateSpace
from zakai.laws.wrapped import periods, shortest, unwrapped
from zakai.model.structure import Structure, linear_reading
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.autodiff import where_defined
from zakai.numerics.cubature import TANGENT, UNSCENTED, Rule
from zakai.numerics.jaxprs import AFFINE, CONSTANT, degrees
from zakai.numerics.matrices import add, condition, factorise, inverse, modified_cholesky, parts, substitute
from zakai.numerics.peaks import orthonormal, posterior_rule
from zakai.numerics.precision import namespace
from zakai.numerics.xla import small_matmul
from zakai.solvers.gaussian.linearise import NEGLIGIBLE, Normal, regress
from zakai.solvers.grid.common import corners_at

GAUSSIAN = laws.Normal, laws.MultiNormal

MOST_STATES = 3
"""A column that reads more is integrated along the two directions in which it changes most."""


class Block(NamedTuple):
    """Columns that are matched together, and the states that they read."""

    columns: tuple[int, ...]
    states: tuple[int, ...]


class Weighted(NamedTuple):
    """What some readings did: the mean moves by `shift`. The evidence is log_mass - ½ Σ (e² / S + log 2π S)."""

    shift: Array
    P: Any
    e: Array
    S: Array
    log_mass: Array

    @property
    def loglik(self) -> Array:
        return self.log_mass - (self.e**2 / self.S + jnp.log(2 * np.pi * self.S)).sum() / 2


@dataclass(frozen=True)
class MeasurementUpdate:
    """How each observation is absorbed. Hashable, so that it can be part of a compiled program."""

    system: System
    space: StateSpace
    linearised: tuple[int, ...]  # observations
    rule: Rule  # that linearises them
    blocks: tuple[Block, ...] = ()
    curved: bool = False  # some linearised reading is not linear
    points: int = 8  # in each panel of the quadrature

    @classmethod
    def of(
        cls, system: System, structure: Structure, space: StateSpace, params: Values, rule: Rule
    ) -> "MeasurementUpdate":
        """The projection filter, whose rule is neither of the Kalman filters', linearises only what is linear."""
        count, x = len(system.observations), np.zeros(system.dim)
        if structure.gaussian_observations:
            return cls(system, space, tuple(range(count)), TANGENT)
        rest = np.zeros(()), params, np.zeros(len(system.inputs))

        def read(x: Array, t: Array, params: Values, inputs: Array) -> list[Any]:
            return [law(x, t, system.values(params, inputs)) for _, law in system.observations]

        found, linearised, curved = unwrapped(degrees(read, x, *rest)), [], False
        for index, law in enumerate(found):
            if linear_reading(law, np.inf if rule in (TANGENT, UNSCENTED) else AFFINE):
                linearised.append(index)
                curved |= not linear_reading(law)
        sensors = cls(system, space, tuple(linearised), rule if curved else TANGENT, curved=curved)
        return sensors if len(linearised) == count else replace(sensors, blocks=sensors._blocks(read, rest))

    def absorb(self, law: Normal, row: Steps, params: Values) -> Weighted:
        found = Weighted(jnp.zeros_like(law.mean), law.P, jnp.zeros(0), jnp.zeros(0), jnp.zeros(()))
        if self.linearised:
            found = self._linearly(law, row, self.system.values(params, row.inputs))
        for width in sorted({len(block.states) for block in self.blocks}):
            blocks = [block for block in self.blocks if len(block.states) == width]
            masks = np.array([np.isin(np.arange(len(row.y)), block.columns) for block in blocks])

            def one(found: Weighted, block: tuple[Array, Array]) -> tuple[Weighted, None]:
                own = row._replace(y=jnp.where(block[0], row.y, jnp.nan))
                before = Normal(law.mean + found.shift, found.P)

                def matched() -> Weighted:
                    shift, P, log_mass = self._match(before, own, params, block[1])
                    return found._replace(shift=found.shift + shift, P=P, log_mass=found.log_mass + log_mass)

                return lax.cond(jnp.isnan(own.y).all(), lambda: found, matched), None

            found = lax.scan(one, found, (jnp.asarray(masks), jnp.array([block.states for block in blocks])))[0]
        return found

    def log_likelihood(self, x: Array, t: Array, values: Values, y: Array) -> Array:
        """The model's, at the nearest state in the region."""
        return self.system.log_likelihood(self.space.clamp(x), t, values, y)

    @property
    def counted(self) -> np.ndarray:
        """The linearised columns."""
        return self._columns(self.linearised)

    def _columns(self, observations: Any) -> np.ndarray:
        sizes = [len(columns) for columns, _ in self.system.observations]
        return np.flatnonzero(np.isin(np.repeat(np.arange(len(sizes)), sizes), observations))

    def _blocks(self, read: Callable[..., list[Any]], rest: tuple) -> tuple[Block, ...]:
        """A block for each column or joint law, but one for all the columns that read the same single state."""
        d, x = self.system.dim, np.zeros(self.system.dim)
        kinds = jax.eval_shape(read, x, *rest)
        apart = list(map(independent, kinds))

        def cells(own: Array, others: list[Array], j: int, y: Array, *rest: Any) -> Array:
            found = []
            for index, law in enumerate(read(jnp.stack([*others[:j], own, *others[j + 1 :]]), *rest)):
                part = y[self._columns([index])]
                own = law.logpdf(part.reshape(law.shape)) if apart[index] else law.log_likelihood(part)
                found.append(jnp.broadcast_to(jnp.ravel(own), part.shape))
            return jnp.concatenate(found)

        y = np.zeros(len(self.system.columns))
        reads = np.ones((len(y), 1), bool)
        if d > 1:
            each = (degrees(lambda a, b, *c, j=j: cells(a, b, j, *c), x[j], list(x), y, *rest) for j in range(d))
            reads = np.stack(list(each), 1) > CONSTANT
        blocks: dict[Any, Block] = {}
        for index in sorted(set(range(len(kinds))) - set(self.linearised)):
            columns = self._columns([index]).tolist()
            for group in [[column] for column in columns] if apart[index] else [columns]:
                states = tuple(np.flatnonzero(reads[group].any(0)).tolist()) or (0,)
                key = states if len(states) == 1 else group[0]
                before = blocks[key].columns if key in blocks else ()
                blocks[key] = Block((*before, *group), states if len(states) <= MOST_STATES else tuple(range(d)))
        return tuple(blocks.values())

    def _linearly(self, law: Normal, row: Steps, values: Values) -> Weighted:
        observations = [self.system.observations[i] for i in self.linearised]
        period = [periods(each(law.mean, row.t, values)).reshape(-1) for _, each in observations]

        def wrap(change: Array) -> Array:
            return shortest(change, namespace(period).concatenate(period))

        def read(x: Array) -> tuple[Array, Array]:
            return mean_and_cov([unwrapped(law(x, row.t, values)) for _, law in observations])

        y = row.y[self.counted] if self.blocks else row.y
        seen = ~jnp.isnan(y)

        def present(x: Array) -> tuple[Array, Array]:
            return jnp.where(seen, read(x)[0], 0), jnp.zeros(())

        fit = regress(present, law, self.rule, self.space, wrap)
        e, H = wrap(jnp.where(seen, y, 0) - fit.value), fit.A
        R = fit._replace(noise=read(self.space.clamp(law.mean))[1]).cov
        if R.ndim == 1:
            r = jnp.where(seen, R, 1)
        else:
            T, r, _ = factorise(jnp.where(seen[:, None] & seen, R, np.eye(len(y))))
            both = substitute(T, jnp.column_stack([e, H]), transposed=True)
            e, H = both[:, 0], both[:, 1:]

        def absorb(so_far: tuple[Array, Any], reading: tuple[Array, ...]) -> tuple[tuple[Array, Any], tuple]:
            (shift, P), (e, h, r) = so_far, reading
            P, gain, S, _ = condition(P, h, r, jnp.zeros(()))
            e = e - (h * shift).sum()
            return (shift + gain * e, parts(P.T, P.D)), (e, S)

        (shift, P), (e, S) = lax.scan(absorb, (jnp.zeros_like(law.mean), law.P), (e, H, r))
        return Weighted(shift, P, e, jnp.where(seen, S, 0.5 / np.pi), jnp.zeros(()))

    def _match(self, law: Normal, row: Steps, params: Values, states: Array) -> tuple[Array, Any, Array]:
        """The shift of the mean, the covariance and the log of the evidence."""
        values, S, d = self.system.values(params, row.inputs), law.spread, len(law.mean)

        def log_likelihood(x: Array) -> Array:
            return self.log_likelihood(x, row.t, values, row.y)

        if len(states) <= MOST_STATES:
            wanted = S.T[states]
            wanted, k = wanted * lax.rsqrt((wanted**2).sum(1, keepdims=True) + 1e-300), len(states)
        else:
            z = UNSCENTED.nodes(d)[0] * (3 / d) ** 0.5
            wanted, k = jnp.nan_to_num(small_matmul(where_defined(jax.grad(log_likelihood), law.mean + z @ S), S.T)), 2
        E = orthonormal(wanted, k)
        V, corners = small_matmul(E, S), corners_at(self.system, params, row, spikes=True)

        def place(u: Array) -> Array:
            return law.mean + (u[:, None] * V).sum(0)

        def log_g(u: Array) -> Array:
            return log_likelihood(place(u))

        u, w, peaks = posterior_rule(log_g, lambda u: corners(self.space.clamp(place(u))), k, self.points)
        prior, logs = -(u * u).sum(1) / 2 - k * np.log(2 * np.pi) / 2, where_defined(log_g, u)
        undefined = jnp.isnan(logs)
        lost = lax.stop_gradient(jnp.where(undefined, w * jnp.exp(prior), 0).sum())
        logs = jnp.where(undefined | (w <= 0), -jnp.inf, logs) + prior
        if self.space.periodic.any():
            logs += self._one_turn(small_matmul(u, V), small_matmul(peaks, V), law.P.var, states)
        top = lax.stop_gradient(logs.max())
        w = w * jnp.exp(logs - top)
        mass = w.sum()
        if (self.space.bounded | self.space.periodic).any() and len(states) <= MOST_STATES:
            # Mass beyond a wall was read at the wall, and is counted there. Angles are counted near the mode.
            x, own = jax.vmap(place)(u), V[:, states]
            moves = self.space.wrap(self.space.clamp(x), x[w.argmax()]) - x
            u += small_matmul(
                small_matmul(moves[:, states], inverse(modified_cholesky(small_matmul(own.T, own)))), own.T
            )
        mean = (w[:, None] * u).sum(0) / mass
        cov = (w[:, None, None] * (u - mean)[:, :, None] * (u - mean)[:, None]).sum(0) / mass
        P = add(parts(S - small_matmul(E.T, V), jnp.ones(d)), modified_cholesky(cov).map(V.T))
        possible = top > -jnp.inf
        log_mass = jnp.where(lost > NEGLIGIBLE, jnp.nan, jnp.where(possible, top + jnp.log(mass), -jnp.inf))
        P = jax.tree.map(lambda new, old: jnp.where(possible, new, old), P, law.P)
        return jnp.where(possible, small_matmul(V.T, mean), 0), P, log_mass

    def _one_turn(self, offsets: Array, peaks: Array, var: Array, states: Array) -> Array:
        """Log weights that keep one turn of each circle that is read, about a peak, with the wrapped normal law."""
        read = self.space.periodic & (states[:, None] == np.arange(len(var))).any(0) & (var > 0)
        period, var = np.where(self.space.periodic, self.space.period, 1), jnp.where(read, var, 1)
        images = self.space.wrap(offsets) + np.arange(-6, 7)[:, None, None] * period
        folded = jax.nn.logsumexp((offsets - images) * (offsets + images) / (2 * var), 0)
        within = abs(offsets - peaks) <= period / 2
        return jnp.where(read, jnp.where(within, folded, -jnp.inf), 0).sum(1)
