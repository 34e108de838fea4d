"""The ways in which a user can say how types change, and the checks that make a `Mutation` of them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zakai.arguments import whole
from zakai.errors import InputError, ModelError
from zakai.laws import Law
from zakai.laws.paths import Weight
from zakai.model.feynman_kac import bind
from zakai.model.model import Model, State
from zakai.model.system import System
from zakai.model.terms import MarkovKernel
from zakai.selection.dynamics import Diffusing, Mutation
from zakai.selection.fitness import arity, blaming, stamp
from zakai.selection.laws import widened
from zakai.transitions.jumps import AdditiveJump, JumpKernel, SiteFlip, TransitionMatrix


@dataclass(frozen=True, eq=False)
class Diffusion:
    """Mutation by dx = drift dt + diffusion dW. Each coefficient is a constant, or a JAX function f(x) or f(x, t).

    Attributes:
        drift: A number, or of shape (dim,).
        diffusion: A number, a diagonal of shape (dim,), or a matrix of shape (dim, noises).
    """

    drift: Any = 0.0
    diffusion: Any = 1.0


@dataclass(frozen=True)
class Jumps:
    """Mutation by jumps at random times.

    Attributes:
        rate: The mean number of jumps in a unit of time.
        law: A law of one number or of dim, whose draws are added to x. Or a JAX function from x (dim,) to the law of
            the new type.
    """

    rate: float
    law: Law | Callable[[Array], Law]


@dataclass(frozen=True)
class Rates:
    """Mutation among n types, in continuous time.

    Attributes:
        matrix: Of shape (n, n). Its entry [i, j] is the rate from type i to type j. Its diagonal is zero, or makes each
            row sum to zero.
        types: Each type's x, of shape (n,) or (n, dim). By default 0, 1, 2, ...
    """

    matrix: ArrayLike
    types: ArrayLike | None = None


@dataclass(frozen=True)
class Sequences:
    """Mutation of a sequence x of the letters 0, 1, ..., each of which changes to any other alike.

    Attributes:
        length: The number of sites, which is the dimension of x.
        rate: The rate at which each site changes.
        letters: The size of the alphabet.
    """

    length: int
    rate: float
    letters: int = 2


@dataclass(frozen=True)
class Generations:
    """Discrete generations: in each unit of time, select by exp(fitness) and then mutate once.

    Attributes:
        kernel: A matrix of shape (n, n) whose rows sum to one, or a law or a function as in `Jumps`.
        types: Each of n types' x, of shape (n,) or (n, dim). For a matrix they are by default 0, 1, 2, ... For a law
            they confine mutation to these types, and by default it is not confined.
    """

    kernel: Any
    types: ArrayLike | None = None


Bounds = tuple[tuple[float, float], ...]


@dataclass
class Parts:
    """What the user gave as `mutation`, checked but for the dimension."""

    continuous: Diffusion | np.ndarray | None = None  # an array is c in the generator (c²/2)Δ
    rate: float = 1.0
    kernel: MarkovKernel | None = None
    generations: bool = False
    sizes: dict[str, int] = field(default_factory=dict)  # the dimension, by each thing that tells it

    @classmethod
    def of(cls, given: Any) -> "Parts":
        several = isinstance(given, list | tuple) and any(hasattr(part, "__dataclass_fields__") for part in given)
        parts = cls()
        for part in given if several else [given]:
            jumps = isinstance(part, Jumps | Rates | Sequences | Generations)
            taken = parts.kernel if jumps else parts.continuous
            if several and (taken is not None or jumps and not isinstance(part, Jumps)):
                raise ModelError("mutation: a list holds one diffusion and one Jumps, and nothing else.")
            if jumps:
                parts._read_jumps(part)
            else:
                parts._read_diffusion(part)
        return parts

    def _read_diffusion(self, part: Any) -> None:
        if not isinstance(part, Diffusion):
            part = _numbers("mutation", 0.0 if part is None else part, (0, 1))
            if part.ndim:
                self.sizes["mutation"] = part.size
        self.continuous = part

    def _read_jumps(self, part: Jumps | Rates | Sequences | Generations) -> None:
        if isinstance(part, Jumps):
            self.rate = float(_numbers("the rate of Jumps", part.rate))
            self.kernel = _kernel(part.law)
        elif isinstance(part, Sequences):
            self.kernel = SiteFlip(whole("length", part.length), whole("letters", part.letters, 2))
            self.rate = part.length * float(_numbers("the rate", part.rate))
            self.sizes["mutation"] = part.length
        elif isinstance(part, Rates):
            # One clock runs at the highest rate, and a slower type stays as it is at some of its ticks.
            rates = _square(part.matrix, diagonal=False)
            self.rate = rates.sum(1).max() or 1.0
            self.kernel = _matrix((rates + np.diag(self.rate - rates.sum(1))) / self.rate, part.types)
        else:
            self.generations = True
            self.kernel = _generation(part)
        if isinstance(self.kernel, TransitionMatrix):
            self.sizes["types"] = self.kernel.nodes.shape[1]
        elif isinstance(self.kernel, AdditiveJump) and self.kernel.law.size > 1:
            self.sizes["the law of the jumps"] = self.kernel.law.size

    def mutation(self, dim: int, bounds: Bounds | None) -> Mutation:
        """In this dimension, and with these reflecting boundaries."""
        if self.kernel is None:
            return self._diffusion(dim, bounds)
        if bounds:
            raise ModelError("bounds reflect a diffusion, and cannot hold jumps. Make the fitness -inf beyond them.")
        kernel = self.kernel
        if isinstance(kernel, AdditiveJump):
            kernel = AdditiveJump(widened(kernel.law, dim))
        elif isinstance(kernel, JumpKernel):
            with blaming("the law of the jumps"):
                kernel = replace(kernel, stamp=stamp(kernel.draw, np.zeros(dim), jax.random.key(0)))
        return replace(self._diffusion(dim, None).with_jumps(self.rate, kernel), generations=self.generations)

    def _diffusion(self, dim: int, bounds: Bounds | None) -> Mutation:
        if isinstance(self.continuous, Diffusion):
            return Mutation(bind(_system(dim, self.continuous, bounds), {}), Diffusing.GENERAL)
        noise = np.broadcast_to(0.0 if self.continuous is None else self.continuous, dim)
        if bounds:
            return Mutation(bind(_system(dim, Diffusion(0.0, noise), bounds), {}), Diffusing.GENERAL)
        still = Mutation(bind(_system(dim, _STILL, None), {}))
        return still.with_noise(noise) if noise.any() else still


_STILL = Diffusion(0.0, 0.0)


@lru_cache(64)
def _system(dim: int, diffusion: Diffusion, bounds: Bounds | None) -> System:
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
        kind = ("a number", "a number, or one for each dimension", "a square matrix of numbers")[max(ranks)]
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


def _matrix(chances: np.ndarray, types: Any) -> TransitionMatrix:
    return TransitionMatrix(chances, _types(np.arange(len(chances)) if types is None else types, len(chances)))


def _types(given: Any, count: int | None = None) -> np.ndarray:
    try:
        types = np.array(given, float).reshape(count or len(given), -1)
        if len(given) == len(np.unique(types, axis=0)) == len(types) and np.isfinite(types).all():
            return types
    except (TypeError, ValueError):
        pass
    raise ModelError("mutation: types must be distinct numbers or vectors, one for each row of the matrix.")


def _kernel(law: Any) -> AdditiveJump | JumpKernel:
    if not (isinstance(law, Law) or callable(law)):
        raise ModelError(f"mutation: {law!r:.60} is neither a law nor a function from x to a law.")
    return AdditiveJump(law) if isinstance(law, Law) else JumpKernel(law)


def _generation(part: Generations) -> AdditiveJump | JumpKernel | TransitionMatrix:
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
    return TransitionMatrix(chances / chances.sum(1, keepdims=True), types)
