"""Stochastic PDEs in one and two dimensions: du = (ν Δu + F(u)) dt + C(u) dW."""

from zakai.spde.branching import Population, particles
from zakai.spde.budgets import budget, spectrum, tendency
from zakai.spde.duality import laplace_functional
from zakai.spde.equations import Burgers, Equation, Euler, NavierStokes, ReactionDiffusion, SuperBrownian
from zakai.spde.field import Field
from zakai.spde.sensing import SensorModel
from zakai.spde.solving import solve
from zakai.spde.statistics import Approach, Estimate, approach, average, holder_exponent

__all__ = [
    "Approach",
    "Burgers",
    "Equation",
    "Estimate",
    "Euler",
    "Field",
    "NavierStokes",
    "Population",
    "ReactionDiffusion",
    "SensorModel",
    "SuperBrownian",
    "approach",
    "average",
    "budget",
    "holder_exponent",
    "laplace_functional",
    "particles",
    "solve",
    "spectrum",
    "tendency",
]
