"""The highest point of a rugged function in a box, by annealed selection and a local polish."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.arguments import whole
from zakai.core.progress import progress
from zakai.display.presented import Summarised
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.numerics.precision import float64
from zakai.selection.annealing import Blending, Tempering
from zakai.selection.fitness import Traced, blaming
from zakai.selection.flow import listing
from zakai.selection.mutation import read_bounds

SLOWNESS = 0, 1, 0, 0, 2, 0, 0, 4, 0, 0
"""The populations in turn: 0 blends, and any other tempers so many times more slowly than the first that does."""

AGREED = 3
"""The search stops when so many have ended at the best height."""


@dataclass(frozen=True, repr=False, eq=False)
class Maximum(Summarised):
    """As in SciPy, `result["x"]` is `result.x`."""

    x: np.ndarray
    value: float
    success: bool  # the target was reached, several populations agreed, or the schedule was completed
    message: str
    nfev: int  # evaluations
    nit: int  # generations
    names: tuple[str, ...] = ()

    @property
    def fun(self) -> float:
        return self.value

    def __getitem__(self, name: str) -> Any:
        return (vars(self) | {"fun": self.value})[name]

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        facts = {name: fact for name, fact in vars(self).items() if name != "names"}
        return facts | {"x": dict(zip(self._names, self.x.tolist(), strict=True))}

    @property
    def _names(self) -> list[str]:
        return list(self.names) or [f"x{i + 1}" for i in range(len(self.x))]

    def __repr__(self) -> str:
        lines = {"highest value": f"{self.value:.10g}"} | {
            f"at {n}": f"{x:.8g}" for n, x in zip(self._names, self.x, strict=True)
        }
        return listing(lines | {"evaluations": f"{self.nfev:,}", "stopped because": self.message})


class Best(NamedTuple):
    z: Any  # in the unit box
    value: Any
    generations: Any


@float64
def maximize(
    fitness: Callable[..., Any],
    bounds: Any,
    args: tuple[Any, ...] = (),
    *,
    seed: int = 0,
    schedule: Any = None,
    particles: int | None = None,
    target: float | None = None,
    max_evaluations: int | None = None,
    polish: bool = True,
) -> Maximum:
    """Search for the maximum of fitness(x, *args) within `bounds`, a pair (low, high) for each dimension.

    A function that JAX can trace is compiled, once for all `args` of one shape; any other is called point by point.
    `schedule` gives β for each generation of a single population, in place of the search's own choices. It stops
    early at a value of `target` or more. NaN counts as -inf. No search can prove that a maximum is global.
    """
    box = read_bounds(bounds)
    if not np.isfinite(np.diff(box)).all():
        raise InputError("bounds must be finite: the search fills the box.")
    if not callable(fitness):
        raise ModelError(f"fitness must be a function, not {fitness!r:.60}.")
    if target is not None and not (isinstance(target, Real) and np.isfinite(target)):
        raise InputError(f"target is {target!r}: it must be a finite number.")
    search = Search(fitness, box, args if isinstance(args, tuple) else (args,), whole("seed", seed, 0), target)
    if max_evaluations is not None:
        search.budget = whole("max_evaluations", max_evaluations, 100)
    size = None if particles is None else whole("particles", particles, 8)
    stages = search.stages(size) if schedule is None else [_scheduled(schedule, size or 256, len(box))]
    success, message = True, "the schedule was completed"
    for count, stage in enumerate(stages):
        search.heights.append(search.anneal(stage, polish))
        if tell := progress.get():
            tell(count + 1, len(SLOWNESS) + 1)
        top, agreed = search.best.value, search.agreed
        if top >= search.target:
            success, message = True, "the target was reached"
        elif search.left <= 0:
            success, message = False, "the evaluations were spent"
        elif schedule is None:
            success, message = (
                agreed > 1 and target is None,
                f"{agreed} of {count + 1} populations ended at this height",
            )
            if agreed < AGREED or target is not None:
                continue
        break
    if not np.isfinite(search.best.value):
        cause = (
            f"+inf at x = {search.place(search.best.z)}"
            if search.best.value > 0
            else "NaN or -inf wherever it was tried"
        )
        raise AccuracyError(f"There is no maximum: the fitness is {cause}.")
    x, value = search.place(search.best.z), float(search.best.value)
    return Maximum(x, value, success, message, search.evaluations, search.generations)


def _scheduled(schedule: Any, size: int, dim: int) -> Tempering:
    try:
        betas = np.array(schedule, float)
    except (TypeError, ValueError):
        betas = np.zeros(0)
    if betas.ndim != 1 or not betas.size or not np.isfinite(betas).all() or (np.diff(betas, prepend=0) < 0).any():
        raise InputError(
            "schedule must be a list of β, one for each generation, that starts at 0 or more and never falls."
        )
    return Tempering(size=size, dim=dim, generations=len(betas), schedule=betas)


class Search:
    """Runs populations, and keeps the count and the best point."""

    def __init__(self, fitness: Any, box: np.ndarray, args: tuple[Any, ...], seed: int, target: float | None) -> None:
        self.fitness, self.box, self.args, self.dim = fitness, box, args, len(box)
        self.rng, self.target = np.random.default_rng(seed), np.inf if target is None else float(target)
        self.best, self.evaluations, self.generations, self.scale = Best(np.zeros(self.dim), -np.inf, 0), 0, 0, 0.0
        self.heights: list[float] = []  # at which the populations ended
        self.objective = self._compiled()
        self.budget = np.inf if self.objective else 10_000 * (self.dim + 2)

    @property
    def left(self) -> float:
        return self.budget - self.evaluations

    def place(self, z: Any) -> np.ndarray:
        return np.clip(self.box[:, 0] + np.asarray(z) * np.diff(self.box)[:, 0], *self.box.T)

    @property
    def agreed(self) -> int:
        least = self.best.value - 1e-12 * abs(self.best.value) - 1e-7 * self.scale
        return int((np.array(self.heights) >= least).sum())

    def stages(self, size: int | None) -> Iterator[Blending | Tempering]:
        """A small blending population, which settles an easy function at once, and then large ones of both kinds."""
        dim, thrifty = self.dim, self.objective is None
        large, members = size or min(60 * dim + 100, 4000) // (1 + 2 * thrifty), size or (64 if thrifty else 192)
        for count, slowness in enumerate(SLOWNESS):
            if slowness:
                yield Tempering(size=members, dim=dim, generations=(80 + 12 * dim) * slowness, slowness=slowness)
            else:
                mean, root = self.rng.uniform(0.3, 0.7, dim), 0.25 * np.eye(dim)
                yield Blending(size=large if count else self._small, mean=mean, root=root, narrowest=3e-5)

    @property
    def _small(self) -> int:
        return 16 + 2 * min(self.dim, 50)

    def anneal(self, stage: Blending | Tempering, polish: bool) -> float:
        """Run one population, and polish the best point that it met. Returns the height reached."""
        state, best = self._run(stage)
        if polish and best.value > -np.inf:
            blended = isinstance(stage, Blending) and np.isfinite(state.root).all()
            root = state.root / abs(state.root).max() if blended else np.eye(self.dim)
            local = Blending(size=self._small, mean=best.z, root=1e-4 * root, narrowest=1e-11)
            best = max(best, self._run(local)[1], key=lambda each: each.value)
        return float(best.value)

    def _run(self, stage: Blending | Tempering) -> tuple[Any, Best]:
        most = int(min(self.left / stage.size, 1000 + 200 * self.dim if isinstance(stage, Blending) else 1e9))
        if most < 1 and not self.evaluations:
            raise InputError(f"max_evaluations is below the {stage.size} of one generation.")
        seed, none = self.rng.integers(2**32), Best(self.best.z, np.float64(-np.inf), np.int64(0))
        if self.best.value >= self.target or most < 1:
            self.budget = self.evaluations if most < 1 else self.budget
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
        self.evaluations, finite = len(values), values[np.isfinite(values)]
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


def _told(stage: Any, state: Any, best: Best, points: Array, values: Array) -> tuple[Any, Best]:
    values = jnp.where(jnp.isnan(values), -jnp.inf, values)
    k = jnp.argmax(values)
    better = values[k] > best.value
    best = Best(jnp.where(better, points[:, k], best.z), jnp.maximum(values[k], best.value), best.generations + 1)
    return stage.tell(state, points, values), best


_start = jax.jit(lambda stage, seed: stage.start(jax.random.key(seed)))
_ask = jax.jit(lambda stage, state: stage.ask(state))
_tell = jax.jit(_told)


@partial(jax.jit, static_argnums=0)
def _anneal(objective: Traced, stage: Any, seed: Any, best: Best, most: Any, target: Any, box: Any, args: Any) -> Any:
    def generation(carried: tuple[Any, Best]) -> tuple[Any, Best]:
        state, z = stage.ask(carried[0])
        x = jnp.clip(box[:, :1] + z * jnp.diff(box), box[:, :1], box[:, 1:])
        return _told(stage, state, carried[1], z, jax.vmap(lambda x: objective(x, *args), 1)(x))

    def going(carried: tuple[Any, Best]) -> Array:
        return ~carried[0].done & (carried[1].generations < most) & (carried[1].value < target)

    state, best = lax.while_loop(going, generation, (_start(stage, seed), best))
    return state._replace(key=None), best
