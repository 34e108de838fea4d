"""The methods, a folder each. Only code in this package names one."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command's help reads the names below, and must not wait for JAX
    from zakai.core.solver import Solver

SOLVERS = {
    "kalman": "kalman.solver:Kalman",
    "grid": "grid.solver:Grid",
    "projection": "projection.solver:Projection",
    "ekf": "gaussian.solver:ExtendedKalman",
    "ukf": "gaussian.solver:UnscentedKalman",
    "laplace": "laplace.solver:Laplace",
    "particle": "particle.solver:Particle",
    "enkf": "enkf.solver:EnsembleKalman",
}
"""Where each method's class is. It is imported on first use, so that a user waits only for their own."""


SURROGATE = "ukf"
"""The quick, smooth approximation that stands in for a method that is slow, or has no derivative."""

STATIONARY = "grid"
"""The method that finds a stationary law which has no closed form."""

FLOWS = "grid"
"""The method that follows a mutation–selection flow as a filter. It has a field `audits`."""

PERTURBABLE = "grid, kalman, ekf or ukf"
"""The methods through which `stability` can follow a small change, as its advice lists them."""

CHEAPEST = "ekf"
"""The approximation that a report compares with the optimal filter, unless it is given another."""


def solver_class(name: str) -> "type[Solver]":
    """The class of the method that has this name."""
    return resolve_name(f"{__name__}.{SOLVERS[name]}")
