"""The parts of an equation that its user writes: as numbers, formulas or functions."""

from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.errors import InputError, ModelError
from zakai.model.formulas import Formula, Vocabulary
from zakai.model.model import located
from zakai.model.signatures import required
from zakai.spde.space import Grid


@dataclass(frozen=True)
class Term:
    """A map from fields to fields. Equal formulas make equal terms, and so share their compiled programs."""

    name: str
    species: tuple[str, ...]
    parts: tuple[Any, ...]  # one for all the species, or one for each
    owner: object  # a function may read a global that has changed, so each equation traces it afresh

    @classmethod
    def of(cls, name: str, given: Any, species: tuple[str, ...]) -> "Term | None":
        if given is None:
            return None
        parts = tuple(by_species(name, given, species)) if isinstance(given, list | tuple | dict) else (given,)
        for part in parts:
            if isinstance(part, str):
                formula(name, part, species)
            elif not callable(part):
                number(name, part, -np.inf)
        return cls(name, species, parts, object() if any(map(callable, parts)) else None)

    @property
    def timed(self) -> bool:
        """Whether it may read the time."""
        formulas = [formula(self.name, part, self.species) for part in self.parts if isinstance(part, str)]
        return any("t" in f.names for f in formulas) or any(required(part) > 1 for part in self.parts if callable(part))

    def __call__(self, u: Array, t: Array, grid: Grid) -> Array:
        """`u` and the result have shape (species, *grid)."""

        def evaluate(part: Any) -> Any:
            if isinstance(part, str):
                f = formula(self.name, part, self.species)
                return f(u, t, {axis: getattr(grid, axis) for axis in f.names & {"x", "y"}})
            return part(*(u if len(u) > 1 else u[0], t, grid)[: required(part)]) if callable(part) else part

        def filled(value: Any, shape: tuple[int, ...]) -> Array:
            if isinstance(value, list | tuple) and len(value) == len(u) and shape == u.shape:
                return jnp.stack([filled(entry, shape[1:]) for entry in value])
            value = jnp.asarray(value)
            fits = value.ndim <= len(shape) and all(a in (1, b) for a, b in zip(value.shape[::-1], shape[::-1]))  # noqa: B905
            if not fits or jnp.iscomplexobj(value):
                raise ModelError(
                    f"it gives {value.dtype} of shape {value.shape}, but must give real numbers that broadcast to "
                    f"{u.shape[len(u) == 1 :]}. It is evaluated on a finer grid than that of the initial values: take "
                    "positions from its third argument, as grid.x"
                )
            return jnp.broadcast_to(value.astype(float), shape)

        found = [evaluate(part) for part in self.parts]
        return filled(found if len(found) > 1 else found[0], u.shape)


@lru_cache(256)
def formula(name: str, text: str, species: tuple[str, ...], values: tuple[str, ...] = ("x", "y")) -> Formula:
    with located(name):
        compiled = Vocabulary(species, values).compile(text)
        if compiled.kind != "number":
            raise ModelError(f"a number is needed, not a {compiled.kind}")
    return compiled


def amplitudes(name: str, given: Any, k: np.ndarray) -> np.ndarray:
    """q(|k|) from a number, a formula in k or a NumPy function. The constant mode gets 0 if q has a pole there."""
    if isinstance(given, str):
        found = formula(name, given, (), ("k",))
        if "t" in found.names:
            raise ModelError(f"{name} is a function of k alone. Put what depends on t in the multiplier")
        q = np.broadcast_to(found((), 0.0, {"k": k}), k.shape)
    elif callable(given):
        try:
            with np.errstate(all="ignore"):
                q = np.broadcast_to(np.asarray(given(k), float), k.shape)
        except Exception as error:
            raise ModelError(f"{name}: calling it on an array of |k| raised {type(error).__name__}: {error}") from error
    else:
        q = np.asarray(number(name, given))
    return np.where((k == 0) & ~np.isfinite(q), 0.0, np.abs(q))


def varies(given: Any) -> bool:
    """Whether an amplitude may depend on k."""
    return callable(given) or (isinstance(given, str) and bool(formula("noise", given, (), ("k",)).names))


def by_species(name: str, given: Any, species: tuple[str, ...]) -> list[Any]:
    """One value for each species: from a list, a dict by name (0 for any left out), or one value for all."""
    if isinstance(given, dict):
        for key in given.keys() - set(species):
            raise ModelError(f"{name}: there is no species {key!r}, only {', '.join(species)}.")
        return [given.get(key, 0.0) for key in species]
    if not (isinstance(given, list | tuple) or np.ndim(given)):
        return [given] * len(species)
    if len(given) != len(species):
        raise ModelError(f"{name} has {len(given)} entries, but there are {len(species)} species.")
    return list(given)


def number(name: str, value: Any, least: float = 0.0, strictly: bool = False) -> float:
    """Refuse anything but a finite number of at least this size."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        found = float(value)
        if np.isfinite(found) and (found > least if strictly else found >= least):
            return found
    bound = "" if least == -np.inf else f" above {least:g}" if strictly else f", {least:g} or more"
    raise InputError(f"{name} is {value!r:.60}: it must be a finite number{bound}.")
