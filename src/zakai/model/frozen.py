"""A user's function as it was when its model was made.

A Python function reads globals, closures and arrays, all of which may change. So it is traced once, with a copy of its
constants, and from then on only the trace is run. That is again a plain function, which JAX can trace and transform.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from zakai.errors import ModelError
from zakai.laws import Custom
from zakai.model.float32 import as_typed, uncertainty
from zakai.model.terms import Values
from zakai.numerics.precision import float64, real, traced
from zakai.numerics.rewriting import Change, bind_or_fold, constants, rewritten, run

Function = Callable[[Array, Array, Values], Any]

_KEYS = "threefry2x32"
"""The kind of key with which a `Custom` law's sampler is traced."""


class Recorder(dict[str, Any]):
    """Values that remember which of them were read."""

    def __init__(self, values: Any, read: set[str]) -> None:
        super().__init__(values)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)


class Frozen:
    """function(x, t, values), for `dim` states and values of these names. It gives arrays or laws.

    `programs` has the trace of the function, and then those of the log-density and sampler of each `Custom` law.
    """

    def __init__(self, function: Function, dim: int, names: Sequence[str]) -> None:
        self._source, self._names, self._read = (function, dim, names), names, set[str]()
        self._change: Change = np.asarray
        number = jax.ShapeDtypeStruct((), float)
        shapes = jax.ShapeDtypeStruct((dim,), float), *[number] * (1 + len(names))
        customs: list[Custom] = []

        def call(x: Array, t: Array, *values: Array) -> Any:
            return function(x, t, Recorder(zip(names, values, strict=True), self._read))

        def arrays(*args: Array) -> list[Any]:
            leaves, self._tree = jax.tree.flatten(result := call(*args))
            self._others = [None if _numeric(leaf) else leaf for leaf in leaves]
            customs.extend(_customs(result))
            return list(filter(_numeric, leaves))

        def trace(i: int, member: str, argument: Any) -> ClosedJaxpr:
            return jax.make_jaxpr(lambda a, *args: getattr(_customs(call(*args))[i], member)(a))(argument, *shapes)

        traces = [jax.make_jaxpr(arrays)(*shapes)]
        for i, law in enumerate(customs):
            traces.append(trace(i, "function", jax.ShapeDtypeStruct(law.shape, float)))
            if law.sampler:
                traces.append(trace(i, "sampler", jax.eval_shape(lambda: jax.random.key(0, impl=_KEYS))))

        self.lost: list[float] = []  # numbers whose later digits may have been lost to float32
        self.programs = [rewritten(program, self._as_typed) for program in traces]
        self._nudged = [rewritten(program, _nudge) for program in traces] if self.lost else self.programs

    def __call__(self, x: ArrayLike, t: ArrayLike, values: Values) -> Any:
        args = [real(a) for a in (x, t, *(values[name] if name in self._read else 0.0 for name in self._names))]
        arrays = iter(self._run(0, args))
        result = jax.tree.unflatten(self._tree, [next(arrays) if leaf is None else leaf for leaf in self._others])
        functions = (partial(self._apply, i, args) for i in count(1))
        return jax.tree.map(partial(_with_functions, functions), result, is_leaf=_is_custom)

    def __reduce__(self) -> tuple[Any, ...]:
        """A trace cannot be pickled. The function is traced again where it arrives, and given these constants."""
        return _thawed, (self._source, self._form(), self.constants())

    @float64
    def constants(self) -> list[np.ndarray]:
        return [constant for program in self.programs for constant in constants(program)]

    def nudged(self) -> Self:
        """With each of the `lost` numbers moved by as much as it may be wrong."""
        return self._with(programs=self._nudged)

    def changing(self, change: Change) -> Self:
        """With `change` of each constant that is not within a call, branch or loop. It may give traced values."""
        return self._with(_change=change)

    def _with(self, **attributes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def _as_typed(self, constant: np.ndarray) -> np.ndarray:
        self.lost += constant[uncertainty(constant) > 0][:1].tolist()
        return as_typed(constant)

    def _run(self, program: int, args: Sequence[Any]) -> list[Any]:
        with jax.enable_x64(True):
            results = run(self.programs[program], args, bind_or_fold, self._change)
        return [a if traced(a) else np.asarray(a)[()] for a in results]

    def _apply(self, program: int, args: Sequence[Any], argument: Any) -> Any:
        return self._run(program, [argument, *args])[0]

    @float64
    def _form(self) -> list[str]:
        """The programs without their constants, or the address of any function that they name."""
        return [re.sub(r"0x[0-9a-fA-F]+", "", str(rewritten(program, np.zeros_like))) for program in self.programs]


@float64
def _thawed(source: tuple[Any, ...], form: list[str], constants: list[np.ndarray]) -> Frozen:
    frozen, given = Frozen(*source), iter(constants)
    if frozen._form() != form:
        raise ModelError(
            "A function of the model no longer does what it did when the model was made, in more than its numbers, so "
            "other processes cannot run it. Bind what it reads, as in `lambda x, t, p, k=k: ...`."
        )
    frozen.programs = [rewritten(program, lambda _: next(given)) for program in frozen.programs]
    return frozen


def _nudge(constant: np.ndarray) -> np.ndarray:
    if not (size := uncertainty(constant)).any():
        return as_typed(constant)
    # By a part that looks random, so that the moves of two numbers do not cancel.
    return as_typed(constant) + size * np.cos(np.frexp(constant.astype(float))[0] * 2**24) * 2**0.5


def _numeric(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic)


def _is_custom(part: Any) -> bool:
    return isinstance(part, Custom)


def _customs(result: Any) -> list[Custom]:
    return list(filter(_is_custom, jax.tree.leaves(result, _is_custom)))


def _with_functions(functions: Iterator[Callable[[Any], Any]], part: Any) -> Any:
    if not isinstance(part, Custom):
        return part
    logpdf, sampler = next(functions), part.sampler and next(functions)
    return Custom(
        lambda y: logpdf(real(y)),
        size=part.size,
        support=part.support,
        loc=part.loc,
        scale=part.scale,
        discrete=part.discrete,
        heavy=part.heavy,
        sample=sampler and (lambda key: sampler(_as_traced(key))),
    )


def _as_traced(key: Array) -> Array:
    if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and jax.random.key_impl(key) == _KEYS:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32), impl=_KEYS)
