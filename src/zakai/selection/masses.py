"""The population as masses on fixed nodes: a lattice, or a finite set of types.

A step selects for half its time, mutates, and selects again. That is symmetric, so its error is a series in the square
of the step. Each half of selection follows the population's effect on its fitness by a Runge–Kutta step in the logs.

The filter's grids cannot serve here. They take a likelihood that is free of the law, and a diffusion; a population acts
on its own fitness, jumps, or has finitely many types. They also drop or round off the faint tails that selection
magnifies. So only flows with bounds, kinks or heavy tails go to them, through `filtering`.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.kernel import StepInfo
from zakai.laws import Law
from zakai.laws.on_grid.law import Atoms
from zakai.laws.state_space import moments
from zakai.model.feynman_kac import Transition
from zakai.model.table import Steps
from zakai.numerics.lattice import SignedLog
from zakai.numerics.runge_kutta import RK4_TIMES, rk4
from zakai.numerics.trees import Numbers, static
from zakai.selection.dynamics import Diffusing, FlowKernel
from zakai.selection.fitness import Population, fitness_moments
from zakai.selection.lattice import Lattice, convolved, differences, smoothing
from zakai.transitions.jumps import Operator, uniformised


class Indicators(NamedTuple):
    """What shows whether a step's length and the nodes suit the flow."""

    selection: Numbers  # its strength: half the step × the sd of the fitness
    lost: Numbers  # mass that mutated off the nodes
    undefined: Numbers  # mass where the fitness is
    undefined_at: Numbers  # the heaviest such node


class Diagnostics(NamedTuple):
    """Of one step. The first three are worked out only at rows."""

    mean_fitness: Numbers
    fitness_variance: Numbers
    energy: Numbers
    indicators: Indicators
    rims: Numbers  # (2, dim): the mass near each end of each axis


class State(NamedTuple):
    masses: Array  # (n,), which sum to one
    log_growth: Array  # in this step
    indicators: Indicators


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Masses(FlowKernel[State]):
    """The kernel of any jumps in its `fk` must have `push`, for masses on these nodes."""

    shape: tuple[int, ...] = static(default=())  # of the lattice, if there is one
    lattice: Lattice | None = None
    x: Numbers  # (n, dim) the nodes
    used: Numbers  # (n,) False for those that only pad the lattice
    start: Numbers  # (n,) the initial masses
    floor: float = 0.0  # smaller masses are dropped, so that a check can show whether underflow matters
    spectrum: Numbers = None  # the Fourier transform of an interaction that depends only on x - y

    def init(self, step: Steps) -> State:
        return _fresh(self.start / self.start.sum())

    def predict(self, state: State, step: Steps) -> State:
        transition = self.fk.transition(step)

        def generation(state: State) -> State:
            state = _weighted(state, self._evaluate(state.masses, step.t - 1))
            return self._normalised(state, _jump_operator(transition)[1](state.masses))

        def half(k: Array, state: State) -> State:
            state = self._select(state, step.t - step.dt * (0.75 - k / 2), step.dt / 2)
            return lax.cond(
                k == 0, lambda: self._normalised(state, self._mutate(state.masses, transition)), lambda: state
            )

        def split(state: State) -> State:
            return lax.fori_loop(0, 2, half, state)

        return lax.cond(step.dt > 0, generation if self.generations else split, lambda same: same, state)

    def update(self, state: State, step: Steps) -> tuple[State, tuple[StepInfo, Array]]:
        masses = state.masses

        def statistics() -> tuple[Array, ...]:
            values = self._evaluate(masses, step.t)
            mean_fitness, variance = fitness_moments(values, jnp.where(values < jnp.inf, masses, 0))
            energy = self._energy(masses, values, self.fk.transition(step))
            return *moments(self.x, masses, self.fk.space), mean_fitness, variance, energy

        nothing = (jnp.zeros(self.fk.dim),) * 2 + (jnp.zeros(()),) * 3
        mean, sd, mean_fitness, variance, energy = lax.cond(step.is_row, statistics, lambda: nothing)
        diagnostics = Diagnostics(mean_fitness, variance, energy, state.indicators, self._rims(masses))
        return _fresh(masses), (StepInfo(state.log_growth, mean, sd, jnp.zeros(()), diagnostics), masses)

    def law(self, snapshot: tuple[StepInfo, Numbers]) -> Law:
        """The bare masses, for the refinement to combine."""
        return Atoms(np.asarray(self.x), snapshot[1])

    # Selection.

    def _evaluate(self, masses: Array, t: Array) -> Array:
        """The fitness at each node."""
        pull = None
        if self.spectrum is not None:
            padded = [2 * size for size in self.shape]
            pull = jnp.fft.irfftn(jnp.fft.rfftn(masses.reshape(self.shape), padded) * self.spectrum, padded)
            pull = pull[tuple(map(slice, self.shape))].ravel()
        return self.fitness.on(Population(self.x, masses), t, pull)

    def _select(self, state: State, t: Array, h: Array) -> State:
        if self.fitness.linear:
            return _weighted(state, h * self._evaluate(state.masses, t))

        def slope(logs: Array, _: Array) -> Array:
            return self._evaluate(_tilted(state.masses, logs)[0], t)

        return _weighted(state, rk4(slope, jnp.zeros(len(self.x)), RK4_TIMES, h, looped=True)[0])

    # Mutation.

    def _mutate(self, masses: Array, transition: Transition) -> Array:
        """Brownian noise is a convolution, which comes between two halves of any jumps."""
        t, dt = transition.step.t, transition.step.dt
        has_more = self.diffusing is Diffusing.GENERAL or transition.jumps() is not None
        generator = self._generator(transition, t - dt / 2) if has_more else None

        def carry(masses: Array, time: Array) -> Array:
            return uniformised(*generator, time, masses) if generator else masses

        if self.diffusing is not Diffusing.BROWNIAN:
            return carry(masses, dt)
        masses = carry(masses, dt / 2).reshape(self.shape)
        for axis, size in enumerate(self.shape):
            masses = convolved(axis, smoothing(dt * self._noise(transition)[axis] ** 2, size), masses)
        return carry(masses.ravel(), dt / 2)

    def _noise(self, transition: Transition) -> Array:
        """Brownian motion's c along each axis, in cells."""
        assert self.lattice is not None
        return transition.C_or_diagonal(self.x[0], transition.step.t) / self.lattice.spacing

    def _generator(self, transition: Transition, t: Array) -> tuple[Operator, Numbers]:
        """L* on masses for all but Brownian noise, and a bound on half the size of its eigenvalues."""
        shape = self.shape
        rate, push = _jump_operator(transition)

        def jumps(masses: Array) -> Numbers:
            return 0 if transition.jumps() is None else rate * (self.used * push(masses) - masses)

        if self.diffusing is not Diffusing.GENERAL:
            return jumps, rate
        assert self.lattice is not None
        b = jax.vmap(lambda x: transition.b(x, t))(self.x) / self.lattice.spacing
        C = jax.vmap(lambda x: transition.C(x, t))(self.x) / self.lattice.spacing[:, None]
        a = (C[:, :, None] * C[:, None]).sum(-1)
        first, second = zip(*map(differences, shape), strict=True)

        def fokker_planck(masses: Array) -> Array:
            def times(factor: Array) -> Array:
                return (factor * masses).reshape(shape)

            total = jnp.zeros(shape)
            for i in range(len(shape)):
                flux = sum((convolved(j, first[j], times(a[:, i, j])) for j in range(i)), -times(b[:, i]))
                total += convolved(i, first[i], flux) + convolved(i, second[i], times(a[:, i, i] / 2))
            return self.used * total.ravel() + jumps(masses)

        return fokker_planck, rate + (np.pi * abs(b).sum(1) + np.pi**2 / 4 * abs(a).sum((1, 2))).max()

    def _normalised(self, state: State, moved: Array) -> State:
        """The state whose masses are those that stayed on the nodes."""
        moved = jnp.where(self.used & (abs(moved) >= self.floor), moved, 0)
        total = moved.sum()
        return State(moved / total, state.log_growth + jnp.log(total), state.indicators._replace(lost=abs(1 - total)))

    # Diagnostics.

    def _energy(self, masses: Array, values: Array, transition: Transition) -> Array:
        """-⟨h, (L* + σ) h⟩ for h = μ / ‖μ‖₂."""
        if self.generations or self.diffusing is Diffusing.GENERAL:
            return jnp.full((), jnp.nan)
        jumps, _ = self._generator(transition, transition.step.t)
        change = jumps(masses) + jnp.where(masses == 0, 0, values * masses)
        if self.diffusing is Diffusing.BROWNIAN:
            for axis, (size, c) in enumerate(zip(self.shape, self._noise(transition), strict=True)):
                change += c**2 / 2 * convolved(axis, differences(size)[1], masses.reshape(self.shape)).ravel()
        return -(masses @ change) / (masses @ masses)

    def _rims(self, masses: Array) -> Array:
        if self.lattice is None:
            return jnp.zeros(0)
        table, rims = masses.reshape(self.shape), []
        for axis, (count, rim) in enumerate(zip(self.lattice.count, self.lattice.rim, strict=True)):
            other_axes = [other for other in reversed(range(table.ndim)) if other != axis]
            marginal = abs(reduce(jnp.sum, other_axes, table))
            nodes = jnp.arange(len(marginal))
            rims.append(jnp.stack([nodes < rim, nodes >= count - rim]) @ marginal)
        return jnp.stack(rims, 1)


def _jump_operator(transition: Transition) -> tuple[Numbers, Operator]:
    """The rate of the jumps, and what one does to masses."""
    jumps = transition.jumps()
    return (0.0, lambda same: same) if jumps is None else (jumps[0], jumps[1].push)  # type: ignore[attr-defined]


def _fresh(masses: Array) -> State:
    zero = jnp.zeros(())
    return State(masses, zero, Indicators(zero, zero, zero, jnp.zeros((), int)))


def _weighted(state: State, logs: Array) -> State:
    """After selection by exp(logs)."""
    masses, growth = _tilted(state.masses, logs)
    size, before = abs(state.masses), state.indicators
    strength = jnp.sqrt(size @ jnp.where(jnp.isfinite(logs), jnp.minimum((logs - growth) ** 2, 16), 0))
    undefined = jnp.where(logs < jnp.inf, 0, size)
    at = lax.cond(undefined.sum() > before.undefined, lambda: jnp.argmax(undefined), lambda: before.undefined_at)
    indicators = before._replace(
        selection=jnp.maximum(before.selection, strength),
        undefined=jnp.maximum(before.undefined, undefined.sum()),
        undefined_at=at,
    )
    return State(masses, state.log_growth + growth, indicators)


def _tilted(masses: Array, logs: Array) -> tuple[Array, Array]:
    """masses × exp(logs) with a total of one, and the log of the total that they had. Undefined counts as lethal."""
    joint, top = SignedLog(masses, logs).where((masses != 0) & (logs < jnp.inf)).plain()
    total = joint.sum()
    return joint * (1 / total), top + jnp.log(total)
