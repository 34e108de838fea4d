"""Where a field's energy lies, and what changes it: spectra, the right-hand side, and Itô's formula for ½ Σ w |c|².

The energy is ½∫u². For a vorticity Q it is ½∫ψQ, and ½∫Q² is the enstrophy. Norms are integrals, not averages.
Between Dirichlet boundaries, u is measured from the straight line that joins their values.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from zakai.errors import InputError
from zakai.numerics.precision import float64
from zakai.spde.dynamics import Dynamics, explicit, loading
from zakai.spde.equations import Equation
from zakai.spde.field import Field
from zakai.spde.problem import Problem

if TYPE_CHECKING:
    import xarray as xr


@float64
def tendency(equation: Equation, values: ArrayLike, t: float = 0.0) -> np.ndarray:
    """The right-hand side of an equation without its noise, on the modes that a grid holds.

    Args:
        equation: An `Equation`.
        values: The field, of shape `([species,] *grid)`.
        t: The time at which the terms are read.

    Returns:
        ∂u/∂t, in the shape of `values`.
    """
    problem = Problem.of(equation, values, [t])
    dynamics, c = problem.dynamics(), problem.space.analyse(problem.initial - problem.base)
    change = np.asarray(explicit(dynamics, c, problem.times[0])) - dynamics.decay * c
    return problem.space.sample(change).reshape(np.shape(values))


@float64
def spectrum(field: Field) -> "xr.Dataset":
    """The energy in each shell of |k|, at each time.

    Args:
        field: A result of `solve`.

    Returns:
        Over [path,] time and k: `energy`, and `enstrophy` for a vorticity. A system has such as `u_energy` for each
            species. Their sums over k are the totals.
    """
    space = field.problem.space
    width = max(k.ravel()[1] for k in space.wavenumbers)
    shells = np.rint(np.sqrt(space.squares) / width).astype(int).ravel()
    order, (found, counts) = shells.argsort(), np.unique(shells, return_counts=True)
    power = space.weights / 2 * abs(space.transform(field.frames - field.problem.base)) ** 2

    def binned(power: np.ndarray) -> np.ndarray:
        return np.add.reduceat(power.reshape(*power.shape[:2], -1)[..., order], counts.cumsum() - counts, -1)

    quantities = _quantities(field.equation, field.problem.dynamics())
    return field.labelled({name: binned(w * power[:, :, i]) for name, (i, w) in quantities.items()}, k=width * found)


@float64
def budget(field: Field) -> "xr.Dataset":
    """The terms of d(mean energy)/dt = energy_input + energy_work − energy_dissipation, at each time.

    Args:
        field: A result of `solve`.

    Returns:
        Over [path,] time: `energy`, `energy_input` from the noise, `energy_work` from the drift and the flux, and
            `energy_dissipation` from viscosity and damping. Any enstrophy has the same four.
    """
    problem, space = field.problem, field.problem.space
    dynamics, rows = problem.dynamics(), []
    if dynamics.multiplier is not None and space.bounded:
        raise InputError("A budget with multiplicative noise needs a periodic domain.")
    quantities = _quantities(field.equation, dynamics)
    q = np.zeros_like(dynamics.decay) if dynamics.noise is None else dynamics.noise
    for t, u in zip(field.times, field.frames.swapaxes(0, 1), strict=True):
        c, row = space.analyse(u - problem.base), {}
        power = space.weights * abs(c) ** 2
        work = space.weights * (c.conj() * np.asarray(explicit(dynamics, c, t))).real
        for name, (i, w) in quantities.items():
            row[name] = (w * power[:, i]).sum(space.axes) / 2
            row[f"{name}_dissipation"] = (w * dynamics.decay[i] * power[:, i]).sum(space.axes)
            row[f"{name}_work"] = (w * work[:, i]).sum(space.axes)
            if dynamics.multiplier is None:
                row[f"{name}_input"] = np.full(len(c), (space.counts * w * q[i] ** 2).sum() / 2)
            else:
                row[f"{name}_input"] = _input(problem, w * dynamics.writes, q[i], loading(dynamics, c, t)[:, i])
        rows.append(row)
    return field.labelled({name: np.stack([row[name] for row in rows], 1) for name in rows[0]})


def _input(problem: Problem, w: np.ndarray, q: np.ndarray, C: Any) -> np.ndarray:
    """½ Σ w_j q_k² |Ĉ(j − k)|² over all j and k, as a convolution."""
    space, C = problem.space, np.asarray(C)
    if not np.isfinite(C).all():  # a non-negative field's interpolant may dip below 0
        raise InputError("The multiplier is undefined between the points of this field, so it has no budget.")
    kernel = space.transform(space.to_fine(w) * space.to_fine(q**2)).real
    return (problem.widened().weights / space.volume * kernel * abs(space.transform(C)) ** 2).sum(space.axes) / 2


def _quantities(equation: Equation, dynamics: Dynamics) -> dict[str, tuple[int, Any]]:
    """The species and the weights w of each."""
    if dynamics.stream is not None:
        return {"energy": (0, dynamics.stream), "enstrophy": (0, 1.0)}
    several = len(equation.species) > 1
    return {f"{name}_" * several + "energy": (i, 1.0) for i, name in enumerate(equation.species)}
