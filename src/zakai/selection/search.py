"""A search for a maximum: annealed populations one after another, compiled if JAX can trace the function."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.errors import InputError, ModelError
from zakai.numerics.trees import Numbers, PyTree
from zakai.selection.annealing import CovarianceAdaptation, Tempering
from zakai.selection.fitness import Traced, blaming

SLOWNESS = 0, 1, 0, 0, 2, 0, 0, 4, 0, 0
"""The populations in turn: 0 adapts a Gaussian, and any other tempers so many times more slowly than the first."""

NARROWEST, POLISH_FROM, POLISH_TO = 3e-5, 1e-4, 1e-11
"""Sds in the unit box: at which a Gaussian population stops, and at which the polish starts and stops."""

CALLS = 10_000
"""The default budget of a function that JAX cannot trace, for each dimension and two more."""

Stage = CovarianceAdaptation | Tempering


class Best(NamedTuple):
    """The highest point that a population has met."""

    z: Numbers  # (dim,) in the unit box
    value: Numbers
    generations: Numbers


class Search:
    """Runs populations, and keeps the count and the best point."""

    def __init__(self, fitness: Any, box: np.ndarray, args: tuple[Any, ...], seed: int, target: float | None) -> None:
        self.fitness, self.args = fitness, args
        self.box, self.dim = box, len(box)
        self.target = np.inf if target is None else float(target)
        self.rng = np.random.default_rng(seed)
        self.best = Best(np.zeros(self.dim), -np.inf, 0)
        self.evaluations = self.generations = 0
        self.scale = 0.0  # of the fitness's variation
        self.heights: list[float] = []  # at which the populations ended
        self.objective = self._compiled()
        self.budget = np.inf if self.objective else CALLS * (self.dim + 2)

    @property
    def left(self) -> float:
        """Of the evaluations."""
        return self.budget - self.evaluations

    def place(self, z: Numbers) -> np.ndarray:
        """From the unit box to the user's."""
        return np.clip(self.box[:, 0] + np.asarray(z) * np.diff(self.box)[:, 0], *self.box.T)

    @property
    def agreed(self) -> int:
        """How many populations have ended at the best height."""
        least = self.best.value - 1e-12 * abs(self.best.value) - 1e-7 * self.scale
        return int((np.array(self.heights) >= least).sum())

    def stages(self, size: int | None) -> Iterator[Stage]:
        """A small Gaussian population, which settles an easy function at once, and then large ones of both kinds."""
        dim = self.dim
        thrift = 1 if self.objective else 3  # calls from Python are costly
        large = size or min(60 * dim + 100, 4000) // thrift
        members = size or 192 // thrift
        for count, slowness in enumerate(SLOWNESS):
            if slowness:
                yield Tempering(size=members, dim=dim, generations=(80 + 12 * dim) * slowness, slowness=slowness)
            else:
                mean, root = self.rng.uniform(0.3, 0.7, dim), 0.25 * np.eye(dim)
                yield CovarianceAdaptation(
                    size=large if count else self._small, mean=mean, root=root, narrowest=NARROWEST
                )

    @property
    def _small(self) -> int:
        return 16 + 2 * min(self.dim, 50)

    def anneal(self, stage: Stage, polish: bool) -> float:
        """Run one population, and polish the best point that it met. Returns the height reached."""
        state, best = self._run(stage)
        if polish and best.value > -np.inf:
            shaped = isinstance(stage, CovarianceAdaptation) and np.isfinite(state.root).all()
            root = state.root / abs(state.root).max() if shaped else np.eye(self.dim)
            local = CovarianceAdaptation(size=self._small, mean=best.z, root=POLISH_FROM * root, narrowest=POLISH_TO)
            best = max(best, self._run(local)[1], key=lambda each: each.value)
        return float(best.value)

    def _run(self, stage: Stage) -> tuple[PyTree, Best]:
        """The population's last state, and the best point that it met."""
        # Tempering has its own count of generations.
        longest = 1000 + 200 * self.dim if isinstance(stage, CovarianceAdaptation) else 1e9
        most = int(min(self.left / stage.size, longest))
        if most < 1 and not self.evaluations:
            raise InputError(f"max_evaluations is below the {stage.size} of one generation.")
        seed = self.rng.integers(2**32)
        none = Best(self.best.z, np.float64(-np.inf), np.int64(0))
        if most < 1:
            self.budget = self.evaluations
        if most < 1 or self.best.value >= self.target:
            return None, none
        if self.objective:
            state, best = jax.device_get(
                _anneal(self.objective, stage, seed, none, most, self.target, self.box, self.args)
            )
        else:
            state, best = _start(stage, seed), none
            while not state.done and best.generations < most and best.value < self.target:
                state, points = _ask(stage, state)
                values = np.array([self._call(x) for x in self.place(np.asarray(points).T)])
                state, best = _tell(stage, state, best, points, values)
            state, best = jax.device_get((state._replace(key=None), best))
        self.generations += int(best.generations)
        self.evaluations += int(best.generations) * stage.size
        self.best = max(self.best, best, key=lambda each: each.value)
        return state, best

    def _call(self, x: Any) -> float:
        value = self.fitness(x, *self.args)
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise ModelError(f"fitness: it must give one real number, not {value!r:.60}.") from None

    def _compiled(self) -> Traced | None:
        """None if JAX cannot trace the function. Its values at a few points set the scale of agreement."""
        points = self.place(np.random.default_rng(0).random((3, self.dim)))
        with blaming("fitness"), np.errstate(all="ignore"):
            values: np.ndarray
            try:
                values = np.array([self._call(x.copy()) for x in points])
            except (AttributeError, TypeError):  # it needs JAX's own arrays
                values = np.array([self._call(jnp.asarray(x)) for x in points])
        self.evaluations = len(values)
        finite = values[np.isfinite(values)]
        self.scale = float(abs(np.diff(finite)).min()) if len(finite) > 1 else 0.0
        try:
            objective = Traced.of(self.fitness, points[0], *self.args)
            compiled = _probe(objective, points, self.args)
        except Exception:
            return None
        # A function that draws random numbers, or counts its calls, is not what its trace says.
        return objective if np.allclose(compiled, values, 1e-11, 0, equal_nan=True) else None


@partial(jax.jit, static_argnums=0)
def _probe(objective: Traced, points: Array, args: tuple[Any, ...]) -> Array:
    return jax.vmap(lambda x: objective(x, *args))(points)


def _told(stage: Stage, state: PyTree, best: Best, points: Array, values: Array) -> tuple[PyTree, Best]:
    values = jnp.where(jnp.isnan(values), -jnp.inf, values)
    k = jnp.argmax(values)
    better = values[k] > best.value
    best = Best(jnp.where(better, points[:, k], best.z), jnp.maximum(values[k], best.value), best.generations + 1)
    return stage.tell(state, points, values), best


_start = jax.jit(lambda stage, seed: stage.start(jax.random.key(seed)))
_ask = jax.jit(lambda stage, state: stage.ask(state))
_tell = jax.jit(_told)


@partial(jax.jit, static_argnums=0)
def _anneal(
    objective: Traced,
    stage: Stage,
    seed: Numbers,
    best: Best,
    most: Numbers,
    target: Numbers,
    box: Numbers,
    args: PyTree,
) -> tuple[PyTree, Best]:
    """One population's whole run, for at most so many generations."""

    def generation(carried: tuple[Any, Best]) -> tuple[Any, Best]:
        state, z = stage.ask(carried[0])
        x = jnp.clip(box[:, :1] + z * jnp.diff(box), box[:, :1], box[:, 1:])
        return _told(stage, state, carried[1], z, jax.vmap(lambda x: objective(x, *args), 1)(x))

    def going(carried: tuple[Any, Best]) -> Array:
        return ~carried[0].done & (carried[1].generations < most) & (carried[1].value < target)

    state, best = lax.while_loop(going, generation, (_start(stage, seed), best))
    return state._replace(key=None), best
