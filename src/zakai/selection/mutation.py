"""The ways in which a user can say how types change, and the checks that make a `Mutation` of them."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from zakai.arguments import whole
from zakai.errors import InputError, ModelError
from zakai.laws import Law
from zakai.laws.paths import Weight
from zakai.model.model import Model, State
from zakai.model.system import System
from zakai.selection.fitness import arity, blaming, stamp
from zakai.selection.kernels import Flip, Leap, Matrix, Mutation, Step
from zakai.selection.laws import widened


@dataclass(frozen=True, eq=False)
class Diffusion:
    """dx = drift dt + diffusion dW. Each is a constant, f(x) or f(x, t), with the shapes that a `Model` takes."""

    drift: Any = 0.0
    diffusion: Any = 1.0


@dataclass(frozen=True)
class Jumps:
    """At this rate, a draw from `law` is added to x; or, if it is a function of x, x is drawn from the law it gives."""

    rate: float
    law: Any


@dataclass(frozen=True)
class Rates:
    """matrix[i, j] is the rate from type i to type j. `types` holds each type's x: by default 0, 1, 2, ..."""

    matrix: Any
    types: Any = None


@dataclass(frozen=True)
class Sequences:
    """x holds `length` letters 0, 1, ...; each changes at this rate, to any other letter alike."""

    length: int
    rate: float
    letters: int = 2


@dataclass(frozen=True)
class Generations:
    """In each unit of time, select by exp(fitness), then mutate by a stochastic matrix, or as `Jumps` does by a law."""

    kernel: Any
    types: Any = None


@dataclass
class Parts:
    """What the user gave, checked but for the dimension."""

    diffusion: Any = None  # a `Diffusion`, or c
    rate: float = 0.0
    kernel: Any = None
    generations: bool = False
    sizes: dict[str, int] = field(default_factory=dict)  # the dimension, by each thing that tells it

    @classmethod
    def of(cls, given: Any) -> "Parts":
        several = isinstance(given, list | tuple) and any(hasattr(part, "__dataclass_fields__") for part in given)
        found = cls()
        for part in given if several else [given]:
            jumps = isinstance(part, Jumps | Rates | Sequences | Generations)
            taken = found.kernel if jumps else found.diffusion
            if several and (taken is not None or jumps and not isinstance(part, Jumps)):
                raise ModelError("mutation: a list holds one diffusion and one Jumps, and nothing else.")
            found._jump(part) if jumps else found._diffuse(part)
        return found

    def _diffuse(self, part: Any) -> None:
        if not isinstance(part, Diffusion):
            part = _numbers("mutation", 0.0 if part is None else part, (0, 1))
            self.sizes |= {"mutation": part.size} if part.ndim else {}
        self.diffusion = part

    def _jump(self, part: Any) -> None:
        if isinstance(part, Jumps):
            self.rate, self.kernel = float(_numbers("the rate of Jumps", part.rate)), _kernel(part.law)
        elif isinstance(part, Sequences):
            self.kernel = Flip(whole("length", part.length), whole("letters", part.letters, 2))
            self.rate, self.sizes["mutation"] = part.length * float(_numbers("the rate", part.rate)), part.length
        elif isinstance(part, Rates):
            rates = _square(part.matrix, diagonal=False)
            self.rate = rates.sum(1).max() or 1.0
            self.kernel = _matrix((rates + np.diag(self.rate - rates.sum(1))) / self.rate, part.types)
        else:
            self.generations, self.kernel = True, _generation(part)
        if isinstance(self.kernel, Matrix):
            self.sizes["types"] = self.kernel.types.shape[1]
        elif isinstance(self.kernel, Step) and self.kernel.law.size > 1:
            self.sizes["the law of the jumps"] = self.kernel.law.size

    def mutation(self, dim: int, bounds: tuple[tuple[float, float], ...] | None) -> Mutation:
        diffusion, kernel = self.diffusion, self.kernel
        if bounds and kernel is not None:
            raise ModelError("bounds reflect a diffusion, and cannot hold jumps. Make the fitness -inf beyond them.")
        if isinstance(kernel, Step):
            kernel = Step(widened(kernel.law, dim))
        elif isinstance(kernel, Leap):
            with blaming("the law of the jumps"):
                kernel = Leap(kernel.function, stamp(kernel.draw, np.zeros(dim), jax.random.key(0)))
        free = Mutation(system=_system(dim, _STILL, None), generations=self.generations, rate=self.rate, kernel=kernel)
        if isinstance(diffusion, Diffusion):
            return replace(free, system=_system(dim, diffusion, bounds), diffuses=True)
        noise = np.broadcast_to(0.0 if diffusion is None else diffusion, dim)
        if bounds:
            return replace(free, system=_system(dim, Diffusion(0.0, noise), bounds), diffuses=True)
        return replace(free, noise=noise) if noise.any() else free


_STILL = Diffusion(0.0, 0.0)


@lru_cache(64)
def _system(dim: int, diffusion: Diffusion, bounds: tuple[tuple[float, float], ...] | None) -> System:
    def coefficient(name: str, given: Any) -> Any:
        count = arity(name, given, 2) if callable(given) else 0
        return (lambda x, t, _: given(*(x, t)[:count])) if count else given

    ranges = bounds or [(-np.inf, np.inf)] * dim
    return Model(
        {f"x{i}": State(*limits) for i, limits in enumerate(ranges)},
        prior=0.0,
        observations={"fitness": Weight(0.0)},
        source="mutation",
        **{name: coefficient(name, getattr(diffusion, name)) for name in ("drift", "diffusion")},
    ).system


def read_bounds(bounds: Any) -> np.ndarray:
    """(dim, 2), from pairs in which None is no bound, or from SciPy's `Bounds`."""
    try:
        pairs = np.column_stack([bounds.lb, bounds.ub]) if hasattr(bounds, "lb") else np.array(bounds, object, ndmin=2)
        found = np.where(np.equal(pairs, np.array(None)), [-np.inf, np.inf], pairs).astype(float)
    except (TypeError, ValueError):
        found = np.zeros(0)
    if found.shape[1:] != (2,) or np.shape(pairs) != found.shape or not (found[:, 0] < found[:, 1]).all():
        raise InputError(
            f"bounds is {bounds!r:.80}: it must be a pair (low, high) for each dimension, with low < high."
        )
    return found


def _numbers(name: str, given: Any, ranks: tuple[int, ...] = (0,)) -> np.ndarray:
    try:
        found = np.asarray(np.nan if isinstance(given, str | bool) else given, float)
    except (TypeError, ValueError):
        found = np.array(np.nan)
    if found.ndim not in ranks or not found.size or not ((found >= 0) & (found < np.inf)).all():
        kind = "a square matrix of numbers" if 2 in ranks else "a number" + ", or one for each dimension" * (1 in ranks)
        raise ModelError(f"{name} is {given!r:.60}: it must be {kind}, finite and not negative.")
    return found


def _square(given: Any, diagonal: bool) -> np.ndarray:
    try:
        matrix = np.array(given, float)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ModelError(f"mutation: {given!r:.60} is not a square matrix of numbers.")
    own = np.diag(matrix).copy()
    np.fill_diagonal(matrix, own if diagonal else 0)
    totals = _numbers("the matrix of mutation", matrix, (2,)).sum(1)
    wrong = abs(totals - 1) > 1e-9 if diagonal else (own != 0) & ~(abs(totals + own) <= 1e-9 * totals)
    if wrong.any():
        rule = "sum to 1" if diagonal else "sum to 0, or have 0 on the diagonal"
        raise ModelError(f"mutation: row {wrong.argmax()} of the matrix must {rule}. Rows are the types mutated from.")
    return matrix


def _matrix(chances: np.ndarray, types: Any) -> Matrix:
    return Matrix(chances, _types(np.arange(len(chances)) if types is None else types, len(chances)))


def _types(given: Any, count: int | None = None) -> np.ndarray:
    try:
        types = np.array(given, float).reshape(count or len(given), -1)
        if len(given) == len(np.unique(types, axis=0)) == len(types) and np.isfinite(types).all():
            return types
    except (TypeError, ValueError):
        pass
    raise ModelError("mutation: types must be distinct numbers or vectors, one for each row of the matrix.")


def _kernel(law: Any) -> Step | Leap:
    if not (isinstance(law, Law) or callable(law)):
        raise ModelError(f"mutation: {law!r:.60} is neither a law nor a function from x to a law.")
    return Step(law) if isinstance(law, Law) else Leap(law)


def _generation(part: Generations) -> Step | Leap | Matrix:
    if not (isinstance(part.kernel, Law) or callable(part.kernel)):
        return _matrix(_square(part.kernel, diagonal=True), part.types)
    kernel = _kernel(part.kernel)
    if part.types is None:
        return kernel
    types = _types(part.types)
    with blaming("the kernel of Generations"):
        chances = np.exp(jax.jit(jax.vmap(kernel.log_density, (0, None)))(types, types))
        if not (chances.sum(1) > 0).all():
            raise ModelError(f"it leads to none of the types from {types[np.argmin(chances.sum(1) > 0)]}")
    return Matrix(chances / chances.sum(1, keepdims=True), types)
