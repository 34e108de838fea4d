"""The population as masses on fixed nodes: a lattice, or a finite set of types.

A step selects for half its time, mutates, and selects again. That is symmetric, so its error is a series in the square
of the step. Each half of selection follows the population's effect on its fitness by a Runge–Kutta step in the logs.

The filter's grids cannot serve here. They take a likelihood that is free of the law, and a diffusion; a population acts
on its own fitness, jumps, or has finitely many types. They also drop or round off the faint tails that selection
magnifies. So only flows with walls, kinks or heavy tails go to them, through `filtering`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.kernel import Kernel, StepInfo
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.laws.state_space import moments
from zakai.model.table import Steps
from zakai.numerics.lattice import SignedLog
from zakai.numerics.runge_kutta import RK4_TIMES, rk4
from zakai.numerics.trees import static
from zakai.selection.fitness import Fitness, Population
from zakai.selection.kernels import Mutation
from zakai.selection.lattice import Lattice, convolved, differences, smoothing
from zakai.selection.task import fitness_moments

Operator = Callable[[Array], Array]


class Signs(NamedTuple):
    """What a step tells the planner."""

    pace: Any  # half the step × the sd of the fitness
    lost: Any  # mass that mutated off the nodes
    undefined: Any  # mass where the fitness is
    undefined_at: Any  # the heaviest such node


class State(NamedTuple):
    masses: Array
    growth: Array  # its log, in this step
    signs: Signs


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Masses(Kernel):
    fitness: Fitness = static()
    shape: tuple[int, ...] = static(default=())  # of the lattice, if there is one
    mutation: Mutation  # whose kernel is a function of masses
    lattice: Lattice | None = None
    x: Any  # (n, dim)
    used: Any  # (n,)
    start: Any
    floor: float = 0.0  # smaller masses are dropped, so that a check can show whether underflow matters
    spectrum: Any = None  # the Fourier transform of an interaction that depends only on x - y

    def init(self, row: Steps) -> State:
        return _fresh(self.start / self.start.sum())

    def predict(self, state: State, row: Steps) -> State:
        def generation(state: State) -> State:
            state = self._weighted(state, self._rates(state.masses, row.t - 1))
            return self._kept(state, self.mutation.kernel(state.masses))

        def half(k: Array, state: State) -> State:
            state = self._selected(state, row.t - row.dt * (0.75 - k / 2), row.dt / 2)
            return lax.cond(k == 0, lambda: self._kept(state, self._mutated(state.masses, row)), lambda: state)

        step = generation if self.mutation.generations else lambda state: lax.fori_loop(0, 2, half, state)
        return lax.cond(row.dt > 0, step, lambda same: same, state)

    def update(self, state: State, row: Steps) -> tuple[State, Any]:
        masses = state.masses

        def figures() -> tuple[Array, ...]:
            values = self._rates(masses, row.t)
            counted = jnp.where(values < jnp.inf, masses, 0)
            found = *fitness_moments(values, counted), self._energy(masses, values)
            return *moments(self.x, masses, self.mutation.space), *found

        nothing = (jnp.zeros(self.fk.dim),) * 2 + (jnp.zeros(()),) * 3
        mean, sd, *rest = lax.cond(row.is_row, figures, lambda: nothing)
        info = StepInfo(state.growth, mean, sd, jnp.zeros(()), (rest, state.signs, self._rims(masses)))
        return _fresh(masses), (info, masses)

    def info(self, snapshot: Any, row: Steps) -> StepInfo:
        return snapshot[0]

    def law(self, snapshot: Any) -> Law:
        """The bare masses, for the planner to combine."""
        return Atoms(np.asarray(self.x), snapshot[1])

    def _rates(self, masses: Array, t: Array) -> Array:
        pull = None
        if self.spectrum is not None:
            padded = [2 * size for size in self.shape]
            pull = jnp.fft.irfftn(jnp.fft.rfftn(masses.reshape(self.shape), padded) * self.spectrum, padded)
            pull = pull[tuple(map(slice, self.shape))].ravel()
        return self.fitness.on(Population(self.x, masses), t, pull)

    def _selected(self, state: State, t: Array, h: Array) -> State:
        if self.fitness.linear:
            return self._weighted(state, h * self._rates(state.masses, t))

        def rates(logs: Array, _: Array) -> Array:
            return self._rates(_tilted(state.masses, logs)[0], t)

        return self._weighted(state, rk4(rates, jnp.zeros(len(self.x)), RK4_TIMES, h, looped=True)[0])

    def _weighted(self, state: State, logs: Array) -> State:
        (masses, growth), size, signs = _tilted(state.masses, logs), abs(state.masses), state.signs
        pace = jnp.sqrt(size @ jnp.where(jnp.isfinite(logs), jnp.minimum((logs - growth) ** 2, 16), 0))
        undefined = jnp.where(logs < jnp.inf, 0, size)
        at = lax.cond(undefined.sum() > signs.undefined, lambda: jnp.argmax(undefined), lambda: signs.undefined_at)
        signs = Signs(jnp.maximum(signs.pace, pace), signs.lost, jnp.maximum(signs.undefined, undefined.sum()), at)
        return State(masses, state.growth + growth, signs)

    def _kept(self, state: State, moved: Array) -> State:
        moved = jnp.where(self.used & (abs(moved) >= self.floor), moved, 0)
        total = moved.sum()
        return State(moved / total, state.growth + jnp.log(total), state.signs._replace(lost=abs(1 - total)))

    def _mutated(self, masses: Array, row: Steps) -> Array:
        mutation, lattice = self.mutation, self.lattice
        rest = self._generator(row.t - row.dt / 2) if mutation.diffuses or mutation.kernel is not None else None
        if mutation.noise is None or lattice is None:
            return _exponential(*rest, row.dt, masses) if rest else masses
        masses = (_exponential(*rest, row.dt / 2, masses) if rest else masses).reshape(self.shape)
        for axis, size in enumerate(self.shape):
            masses = convolved(axis, smoothing(row.dt * (mutation.noise / lattice.spacing)[axis] ** 2, size), masses)
        return _exponential(*rest, row.dt / 2, masses.ravel()) if rest else masses.ravel()

    def _generator(self, t: Array) -> tuple[Operator, Array]:
        """L* on masses for all but `noise`, and a bound on half the size of its eigenvalues."""
        mutation, system, shape = self.mutation, self.system, self.shape

        def jumps(masses: Array) -> Any:
            return 0 if mutation.kernel is None else mutation.rate * (self.used * mutation.kernel(masses) - masses)

        if not mutation.diffuses or self.lattice is None:
            return jumps, mutation.rate
        b = jax.vmap(lambda x: system.drift(x, t, {}))(self.x) / self.lattice.spacing
        C = jax.vmap(lambda x: system.diffusion(x, t, {}))(self.x) / self.lattice.spacing[:, None]
        a = (C[:, :, None] * C[:, None]).sum(-1)
        first, second = zip(*map(differences, shape), strict=True)

        def generator(masses: Array) -> Array:
            def times(factor: Array) -> Array:
                return (factor * masses).reshape(shape)

            total = jnp.zeros(shape)
            for i in range(len(shape)):
                flux = sum((convolved(j, first[j], times(a[:, i, j])) for j in range(i)), -times(b[:, i]))
                total += convolved(i, first[i], flux) + convolved(i, second[i], times(a[:, i, i] / 2))
            return self.used * total.ravel() + jumps(masses)

        return generator, mutation.rate + (np.pi * abs(b).sum(1) + np.pi**2 / 4 * abs(a).sum((1, 2))).max()

    def _energy(self, masses: Array, values: Array) -> Array:
        """-⟨h, (L* + σ) h⟩ for h = μ / ‖μ‖₂."""
        mutation = self.mutation
        if mutation.generations or mutation.diffuses:
            return jnp.full((), jnp.nan)
        change = self._generator(jnp.zeros(()))[0](masses) + jnp.where(masses == 0, 0, values * masses)
        if mutation.noise is not None and self.lattice is not None:
            for axis, (size, c) in enumerate(zip(self.shape, mutation.noise / self.lattice.spacing, strict=True)):
                change += c**2 / 2 * convolved(axis, differences(size)[1], masses.reshape(self.shape)).ravel()
        return -(masses @ change) / (masses @ masses)

    def _rims(self, masses: Array) -> Array:
        """The mass near each end of each axis, (2, dim)."""
        if self.lattice is None:
            return jnp.zeros(0)
        found, table = [], masses.reshape(self.shape)
        for axis, (count, rim) in enumerate(zip(self.lattice.count, self.lattice.rim, strict=True)):
            line = abs(reduce(jnp.sum, [a for a in range(table.ndim) if a != axis][::-1], table))
            found.append(jnp.stack([jnp.arange(len(line)) < rim, jnp.arange(len(line)) >= count - rim]) @ line)
        return jnp.stack(found, 1)


def _fresh(masses: Array) -> State:
    zero = jnp.zeros(())
    return State(masses, zero, Signs(zero, zero, zero, jnp.zeros((), int)))


def _tilted(masses: Array, logs: Array) -> tuple[Array, Array]:
    """masses × exp(logs) with a total of one, and the log of the total that they had. Undefined counts as lethal."""
    joint, top = SignedLog(masses, logs).where((masses != 0) & (logs < jnp.inf)).plain()
    total = joint.sum()
    return joint * (1 / total), top + jnp.log(total)


def _exponential(generator: Operator, rate: Any, time: Array, masses: Array) -> Array:
    """exp(time L*) masses, as Poisson's mixture of the powers of I + L* / rate. For jumps, every term is positive."""
    pieces = jnp.minimum(jnp.ceil(rate * time / 20), 1e4).astype(int)
    mean = rate * time / pieces

    def term(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, chance, power, total = state
        chance, power = chance * mean / k, power + generator(power) / rate
        return k + 1, chance, power, total + chance * power

    def piece(_: Any, masses: Array) -> Array:
        start = 1.0, jnp.exp(-mean), masses, jnp.exp(-mean) * masses
        return lax.while_loop(lambda state: state[1] > 1e-16, term, start)[3]

    return jnp.where(mean > 21, jnp.nan, lax.fori_loop(0, pieces, piece, masses))
