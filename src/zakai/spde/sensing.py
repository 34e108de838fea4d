"""An SPDE with sensors, as a model that the filters take.

Its states are the field's coefficients on the real orthonormal eigenfunctions of Δ. In those the linear part and
additive noise are diagonal, and a sensor anywhere in the domain reads a linear combination of them.
"""

from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zakai.arguments import one_of, whole
from zakai.errors import InputError, ModelError
from zakai.laws import Normal
from zakai.model.model import Model, Parameter
from zakai.numerics.precision import float64, namespace
from zakai.numerics.trees import Numbers
from zakai.spde.dynamics import scaled
from zakai.spde.equations import Equation, SuperBrownian
from zakai.spde.field import Field
from zakai.spde.problem import Problem, finite, require_room
from zakai.spde.space import Space
from zakai.spde.terms import amplitudes, by_species, number

MOST_STATES = 4096


class Basis:
    """Products of one sine or cosine along each axis. The constant is left out of a vorticity's."""

    def __init__(self, space: Space, constant: bool) -> None:
        self.space = space
        self.skip = 0 if constant else 1
        self.waves = []  # along each axis: the wavenumbers, phases and heights
        for n, length in zip(space.period, space.lengths, strict=True):
            j = np.arange(1, (n + 1) // 2)
            cosines = j[:0] if space.boundary == "dirichlet" else np.append(0, j)
            sines = j[:0] if space.boundary == "neumann" else j
            k = np.append(cosines, sines) * (np.pi if space.bounded else 2 * np.pi) / length
            self.waves.append((k, np.pi / 2 * (np.arange(len(k)) >= len(cosines)), np.sqrt((1 + (k > 0)) / length)))
        self.squares = reduce(np.add.outer, [k**2 for k, *_ in self.waves]).ravel()[self.skip :]
        self.matrices = [self.along(axis, x) for axis, x in enumerate(space.coordinates())]

    def along(self, axis: int, x: np.ndarray, order: int = 0) -> np.ndarray:
        """One axis's functions or their derivatives, as points × functions."""
        k, phase, height = self.waves[axis]
        return height * k**order * np.cos(np.outer(x, k) - phase + order * np.pi / 2)

    def at(self, points: np.ndarray, derivative: int | None = None) -> np.ndarray:
        """Each function, or its derivative along an axis, as points × functions."""
        sides = [self.along(axis, x, int(axis == derivative)) for axis, x in enumerate(points.T)]
        return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), sides)[:, self.skip :]

    def values(self, a: Numbers, space: Space | None = None) -> Numbers:
        """From (..., functions) to (..., *points), on its own grid or another."""
        matrices = self.matrices if space is None else [self.along(*side) for side in enumerate(space.coordinates())]
        a = namespace(a).pad(a, [(0, 0)] * (a.ndim - 1) + [(self.skip, 0)])
        a = a.reshape(*a.shape[:-1], *(B.shape[1] for B in matrices)) @ matrices[-1].T
        return a if self.space.dim == 1 else matrices[0] @ a

    def coefficients(self, u: Numbers) -> Numbers:
        """From (..., *points) to (..., functions)."""
        a = (u * self.space.cells()) @ self.matrices[-1]
        return (a if self.space.dim == 1 else (self.matrices[0].T @ a).reshape(*u.shape[:-2], -1))[..., self.skip :]


class SensorModel(Model):
    """An SPDE observed by sensors at fixed places, as a `Model` whose states are the field's modes.

    Its parameters are `sd`, and the factors `viscosity_factor` and `noise_factor` on the equation's own.

    Args:
        equation: An `Equation`, other than `SuperBrownian`.
        initial: The prior's mean, of shape `([species,] *grid)`. Its grid sets the modes.
        sensors: Their places, of shape (sensors,) or (sensors, 2), or a dict of such by species.
        sd: The sd of each sensor's independent Gaussian errors.
        spread: The prior's sd in each mode: a number, a formula in k or a function of |k|.
        reads: "field" or, for a vorticity, "velocity", which gives each sensor two columns.
        truncated: As for `solve`.
    """

    problem: Problem
    basis: Basis
    columns: tuple[str, ...]
    _placing: tuple[Any, str]  # `sensors` and `reads`

    @float64
    def __init__(
        self,
        equation: Equation,
        initial: ArrayLike,
        sensors: Any,
        *,
        sd: float,
        spread: Any,
        reads: str = "field",
        truncated: bool = False,
    ) -> None:
        problem = Problem.of(equation, initial, [0.0], None, truncated)
        if isinstance(equation, SuperBrownian):
            raise ModelError("Super-Brownian motion cannot be filtered by its modes: they do not keep it non-negative.")
        problem.require_well_posed()
        space, species = problem.space, equation.species
        if (count := problem.initial.size) > MOST_STATES:
            raise InputError(f"initial has {count:,} values, and a model may have {MOST_STATES:,}. Give fewer points.")
        basis, dynamics = Basis(space, constant=equation.alpha is None), problem.dynamics()
        k, shape = np.sqrt(basis.squares), (len(species), len(basis.squares))
        spreads = np.concatenate([amplitudes("spread", s, k) for s in by_species("spread", spread, species)])
        viscous, damped = np.outer(equation.viscosity, basis.squares).ravel(), np.repeat(equation.damping, shape[1])
        q = equation.amplitudes(k).ravel()
        columns, gains, offsets = _sensors(problem, basis, sensors, one_of("reads", reads, ("field", "velocity")))

        def modes(x: Array) -> Array:
            return space.transform(basis.values(x.reshape(1, *shape)))

        def states(c: Array) -> Array:
            return basis.coefficients(space.values(c)).ravel()

        def drift(x: Array, t: Array, p: Any) -> Array:
            linear = -(p.viscosity_factor * viscous + damped) * x
            return linear if dynamics.linear else linear + states(dynamics.explicit(modes(x), t))

        def diffusion(x: Array, t: Array, p: Any) -> Array:
            if dynamics.multiplier is None:
                return p.noise_factor * q
            C, noises = dynamics.loading(modes(x), t), jnp.asarray(np.diag(q)[q > 0])
            pushed = jax.vmap(lambda e: states(scaled(dynamics.writes, space.from_fine(C * space.to_fine(modes(e))))))
            return p.noise_factor * pushed(noises).T

        mean = basis.coefficients(problem.initial[0] - problem.base).ravel()
        # A Gaussian law needs some spread, so a mode that is given none gets one at the level of rounding.
        spreads = np.maximum(finite("spread", spreads), 1e-12 * max(spreads.max(), abs(mean).max()))
        super().__init__(
            len(mean),
            parameters={
                "sd": Parameter(number("sd", sd, strictly=True), min=0),
                "viscosity_factor": Parameter(1.0, min=0, fixed=not viscous.any()),
                "noise_factor": Parameter(1.0, min=0, fixed=not q.any()),
            },
            drift=drift,
            diffusion=diffusion if q.any() else None,
            prior=Normal(mean, spreads) if spreads.any() else lambda x, t, p: mean,
            observations={columns: lambda x, t, p: Normal(gains @ x + offsets, p.sd)},
            source=equation.name,
        )
        vars(self).update(problem=problem, basis=basis, columns=columns, _placing=(sensors, reads))

    def __repr__(self) -> str:
        return f"<{self.problem.equation}: {self.system.dim} modes, {len(self.columns)} columns>"

    def read(self, field: Field, seed: int = 0) -> dict[str, np.ndarray]:
        """Simulate the sensors in the first path of a field, errors included.

        Args:
            field: A result of `solve` on the model's domain. On a finer grid, the sensors see its finer modes too.
            seed: The seed of the errors.

        Returns:
            A table to filter: "time" and each of the model's columns, each of shape (times,).
        """
        space, own = field.problem.space, self.problem.space
        if (space.lengths, space.boundary, field.equation.species) != (own.lengths, own.boundary, self._species):
            raise InputError("The field must have the domain and the species of the model.")
        basis = Basis(space, constant=not self.basis.skip)
        _, gains, offsets = _sensors(field.problem, basis, *self._placing)
        exact = basis.coefficients(field.frames[0] - field.problem.base).reshape(len(field.times), -1) @ gains.T
        errors = self.values["sd"] * np.random.default_rng(whole("seed", seed, 0)).standard_normal(exact.shape)
        return {"time": field.times} | dict(zip(self.columns, (exact + offsets + errors).T, strict=True))

    def field(self, result: Any, points: int | None = None) -> Field:
        """The mean field at each row of a result.

        Args:
            result: From `filter` or `smooth` with this model.
            points: Along each axis, no fewer than the model's. By default the model's own grid.

        Returns:
            A field at the result's times.
        """
        problem, space = self.problem, self.problem.space
        mean = np.asarray(result.mean)
        if points is not None:
            space = replace(space, points=(whole("points", points, max(space.points)),) * space.dim)
            require_room(space, len(self._species), len(mean))
        if mean.shape[1:] != (self.system.dim,):
            raise InputError(f"This result has {mean.shape[-1]} states, and the model {self.system.dim}.")
        problem = replace(problem, space=space, times=np.asarray(result.times))
        frames = self.basis.values(mean.reshape(1, len(mean), len(self._species), -1), space) + problem.base
        return Field(replace(problem, initial=frames[:, 0]), frames, steps=0)

    @property
    def _species(self) -> tuple[str, ...]:
        return self.problem.equation.species


def _sensors(
    problem: Problem, basis: Basis, sensors: Any, reads: str
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The columns' names, and the matrix and the vector that give their means from the states."""
    equation, space = problem.equation, problem.space
    if reads == "velocity" and equation.alpha is None:
        raise InputError('reads="velocity" is for Navier-Stokes and Euler, whose field is a vorticity.')
    names, rows, offsets = [], [], []
    for name, given in (sensors if isinstance(sensors, dict) else {equation.species[0]: sensors}).items():
        i, points = equation.species.index(one_of("species", name, equation.species)), finite("sensors", given)
        points = points[:, None] if points.ndim == 1 else points
        if points.shape[1:] != (space.dim,) or not len(points):
            raise InputError(
                f"sensors has shape {np.shape(given)}: it must be (sensors{', 2' * (space.dim - 1) or ','})."
            )
        if ((points < 0) | (points > space.lengths)).any():
            raise InputError("sensors must lie in the domain, from 0 to its length.")
        gains = {name: basis.at(points)}
        if reads == "velocity":
            stream = 1 / (basis.squares * (1 + (equation.alpha or 0) ** 2 * basis.squares))
            gains = {"u": stream * basis.at(points, 1), "v": -stream * basis.at(points, 0)}
        for label, gain in gains.items():
            names += [f"{label}_{j}" for j in range(len(points))]
            rows.append(np.kron(np.eye(len(equation.species))[i], gain))
            offsets.append(np.interp(points[:, 0], [0, space.lengths[0]], equation.ends[i]))
    if not names:
        raise InputError("sensors is empty: give at least one place.")
    return tuple(names), np.concatenate(rows), np.concatenate(offsets)
