"""The Laplace functional of super-Brownian motion: E exp(−⟨η_t, f⟩) = exp(−⟨η_0, u_t⟩), ∂u/∂t = νΔu − γu², u_0 = f."""

import math

import numpy as np
from numpy.typing import ArrayLike

from zakai.errors import InputError
from zakai.spde.branching import require_branching, require_density
from zakai.spde.equations import ReactionDiffusion, SuperBrownian
from zakai.spde.problem import Problem, finite
from zakai.spde.solving import solve
from zakai.spde.terms import number


def laplace_functional(
    equation: SuperBrownian, f: ArrayLike, initial: ArrayLike, t: float, *, tol: float = 1e-8
) -> float:
    """E exp(−∫ f η_t) for super-Brownian motion, from the dual equation and with no sampling.

    Args:
        equation: A `SuperBrownian`.
        f: A number, or values on the grid of `initial`. They must be 0 or more.
        initial: The density at time 0, of shape (points,) or (x, y). A point mass m is the density m / (cell volume).
        t: The time.
        tol: The error allowed in the result.

    Returns:
        The expectation, between 0 and 1.
    """
    require_branching(equation)
    tol = number("tol", tol, strictly=True)
    f, initial = finite("f", f), finite("initial", initial)
    require_density("f", f)
    problem = Problem.of(equation, initial, [0.0, number("t", t)])
    require_density("initial", initial)
    if f.shape not in ((), initial.shape):
        raise InputError(f"f has shape {f.shape} and initial has {initial.shape}: they must share one grid.")
    masses, gamma = initial * problem.space.cells(), equation.branching
    if not masses.any():
        return 1.0
    # γu solves the equation with γ = 1, so that every γ shares one program.
    dual = ReactionDiffusion(equation.viscosity[0], "-u * u", length=equation.lengths, boundary=equation.boundary)
    start, accuracy = np.broadcast_to(gamma * f, initial.shape), gamma * tol / masses.sum()
    u = solve(dual, start, problem.times, tol=max(accuracy, 1e-12 * start.max())).values[-1] / gamma
    return math.exp(-(masses * u).sum())
