"""The projection filter as a solver: the choice of its family, and what it cannot take."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from zakai import laws
from zakai.core.adapt import adapt
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.core.solver import Form
from zakai.errors import InputError, ModelError
from zakai.numerics import cubature
from zakai.solvers.gaussian.solver import GaussianSolver
from zakai.solvers.projection.families import Exponential, Family, General, Polynomials
from zakai.solvers.projection.refine import ProjectionRefinement
from zakai.transitions.simulate import PathSimulator

DEFAULT_DEGREE = 4
"""The lowest at which a polynomial family can have two modes."""


@dataclass(frozen=True, kw_only=True)
class Projection(GaussianSolver):
    """Brigo, Hanzon and LeGland's (1999). On the Gaussian family it is a Gaussian filter with accurate quadrature."""

    degree: int | None = None  # of the polynomial in the exponent
    family: str | laws.Statistics | laws.Parametric | None = None  # "gaussian", "polynomial", or the user's own

    name = "projection"
    title = "projection filter"
    form = Form.DENSITY
    measures_residual = True

    def rule(self, dim: int, level: int) -> cubature.Rule:
        rules = cubature.ladder(dim)
        return rules[min(level, len(rules) - 1)]

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        family = _family(self, problem)
        if family is None:
            return super().solutions(problem)
        _require_suitable(problem, family)
        steps = self.controlled_steps(problem, 1e-6)
        degree = self.degree or DEFAULT_DEGREE
        return adapt(ProjectionRefinement(problem, steps, family, degree, self.substeps, self.tol))


def _family(options: Projection, problem: Problem) -> Family | None:
    """None for the Gaussian one, which holds the law of a linear Gaussian model too."""
    dim = problem.fk.dim
    if options.family == "gaussian" or options.degree == 2 or (dim > 2 and not (options.degree or options.family)):
        return None
    if isinstance(options.family, laws.Statistics | laws.Parametric):
        return Exponential(options.family) if isinstance(options.family, laws.Statistics) else General(options.family)
    if problem.fk.linear_gaussian:
        return None
    return Polynomials(dim, options.degree or DEFAULT_DEGREE)


def _require_suitable(problem: Problem, family: Family) -> None:
    dim = problem.fk.dim
    if dim > 2:
        raise InputError(f"The model has {dim} states, and beyond two the only family is the Gaussian: degree 2.")
    if problem.smoothed:
        raise InputError(
            "A projected law holds too little of its tails for later rows to reweight it, so only the Gaussian family "
            "can smooth. Give degree 2, or use the grid."
        )
    shapes = problem.fk.law_shapes
    if any(law.discrete and not isinstance(law, laws.Point) for law in (*shapes.priors, *shapes.steps)):
        raise ModelError("A family of densities cannot hold states that are whole numbers. Use the grid, or degree 2.")
    PathSimulator(problem.fk).require_drawable()
    x = np.ones(dim)
    try:
        if isinstance(family, General):
            jax.eval_shape(lambda x: family.logs(jax.numpy.asarray(family.given.start(x, x)), x[:, None], None), x)
        elif isinstance(family, Exponential):
            jax.eval_shape(lambda x: family.scores(None, x[:, None], None)[0], x)
    except Exception as error:
        raise InputError(f"The family's functions raised {type(error).__name__}: {error}") from error
