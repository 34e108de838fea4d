"""Compiled programs, and whatever else is worked out once for a model, kept only for as long as the model is.

JAX keeps a function's programs and their static arguments until the function dies. So each model gets its own copy of
every compiled function. A `System` is such an argument, and must not keep those copies alive: it refers to them weakly,
and its `Model` holds them.
"""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, update_wrapper, wraps
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


class Cache:
    """One model's copies of the functions. It is pickled empty."""

    def __init__(self, link: "CacheLink") -> None:
        self.entries: dict[Any, Any] = {}
        self._link = link
        link.target = weakref.ref(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._link,)


class CacheLink:
    """A system's weak reference to its model's cache. Systems that are derived from one another share it."""

    _unowned: deque[Cache] = deque(maxlen=32)
    """The latest caches of systems that have no model, as on a worker."""

    def __init__(self) -> None:
        self.target: Callable[[], Cache | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheLink, ()

    def get(self) -> Cache:
        if (cache := self.target()) is None:
            self._unowned.append(cache := Cache(self))
        return cache


def _own(first: Any, key: Any, make: Callable[[], T]) -> T:
    """The model's entry under this key, made if it has none. `first` has the `system`, or its `fk` has."""
    first = getattr(first, "fk", first)
    entries = getattr(first, "system", first).cache.get().entries
    return entries.get(key) or entries.setdefault(key, make())


def cached(function: Callable[..., T]) -> Callable[..., T]:
    """`functools.lru_cache`, for a function whose first argument is a system or has one."""

    @wraps(function)
    def call(*args: Any) -> T:
        return _own(args[0], function, lambda: lru_cache(64)(function))(*args)

    return call


def once_per_model(owner: Any, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave for this key. Unlike for `cached`, the owner may be an `fk` or a kernel, which have no hash."""
    return _own(owner, key, make)


def compiled(
    static_argnums: int | tuple[int, ...] = (), static_argnames: str | tuple[str, ...] = ()
) -> Callable[[Callable[..., Any]], "Compiled"]:
    """`jax.jit`, for a function whose first argument is a system or has one."""

    def decorate(function: Callable[..., Any]) -> Compiled:
        numbers, names = np.atleast_1d(static_argnums), np.atleast_1d(static_argnames)
        parameters = enumerate(inspect.signature(function).parameters)
        return Compiled(function, {key for i, name in parameters if i in numbers or name in names for key in (i, name)})

    return decorate


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any


class Compiled:
    """A function that is compiled for each model. `static` has the positions and names of its static arguments.

    JAX is given only lists of arrays, since it remembers thousands of other trees, with any system in them.
    """

    def __init__(self, function: Callable[..., Any], static: set[int | str]) -> None:
        update_wrapper(self, function)
        self._function, self._static = function, static

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(lambda program: program, args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The results' shapes and types, from a trace that a call will reuse."""
        return self._run(lambda program: program.eval_shape, args, kwargs)

    def _run(self, action: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        marked = (
            [_Static(a) if i in self._static else a for i, a in enumerate(args)],
            {name: _Static(a) if name in self._static else a for name, a in kwargs.items()},
        )
        leaves, tree = jax.tree.flatten(marked)
        program, result_trees = _own(args[0], (self, tree), lambda: self._program(tree))
        results, index = action(program)(*leaves)
        return jax.tree.unflatten(result_trees[index.value], results)

    def _program(self, tree: Any) -> tuple[Any, list[Any]]:
        """The function of this tree's leaves, and the list in which each trace puts the tree of its results."""
        result_trees: list[Any] = []

        def flat(*leaves: Any) -> tuple[list[Any], _Static]:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            args = [a.value if i in self._static else a for i, a in enumerate(args)]
            kwargs = {name: a.value if name in self._static else a for name, a in kwargs.items()}
            results, result_tree = jax.tree.flatten(self._function(*args, **kwargs))
            result_trees.append(result_tree)
            return results, _Static(result_trees.index(result_tree))

        flat.__name__ = self._function.__name__
        return jax.jit(flat), result_trees
