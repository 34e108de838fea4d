"""Probability laws: of priors, of observations, and of a chain's next state."""

from zakai.laws.combined import Censored, Mixture
from zakai.laws.continuous import (
    Beta,
    Cauchy,
    Exponential,
    Gamma,
    Laplace,
    LogNormal,
    Normal,
    StudentT,
    Uniform,
    VonMises,
)
from zakai.laws.discrete import Bernoulli, Binomial, NegativeBinomial, Point, Poisson
from zakai.laws.families import Parametric, Statistics
from zakai.laws.implicit import Custom, Stationary
from zakai.laws.law import Law
from zakai.laws.multivariate import MultiNormal, MultiStudentT
from zakai.laws.paths import Increments, Integrated

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Cauchy",
    "Censored",
    "Custom",
    "Exponential",
    "Gamma",
    "Increments",
    "Integrated",
    "Laplace",
    "Law",
    "LogNormal",
    "Mixture",
    "MultiNormal",
    "MultiStudentT",
    "NegativeBinomial",
    "Normal",
    "Parametric",
    "Point",
    "Poisson",
    "Stationary",
    "Statistics",
    "StudentT",
    "Uniform",
    "VonMises",
]
