"""Laplace's approximation as a solver. Only the length of its time steps is refined."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zakai.core.adapt import adapt, best_of
from zakai.core.laws import RunLaws
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.solver import ErrorKind, Form, Solver
from zakai.errors import InputError
from zakai.model.continuous_observation import BRANCH
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.solvers.laplace.gaussian import draw_paths
from zakai.solvers.laplace.halving import Halving
from zakai.solvers.laplace.run import LaplaceRun
from zakai.transitions.noise_form import NoiseForm

DEFAULT_TOL = 0.01
"""For the time steps. The approximation itself is seldom nearer than that to the optimal filter."""


@dataclass(frozen=True, kw_only=True)
class Laplace(Solver):
    """The mode of the whole path given the rows, and the Gaussian there (Durbin and Koopman, 1997)."""

    name = "laplace"
    title = "Laplace approximation"
    terms = Diffusion, MarkovChain
    error_kind = ErrorKind.UNCONTROLLED
    form = Form.GAUSSIAN
    alternative = "particle"
    path_kind = "gaussian"

    def refusal(self, fk: FeynmanKac) -> str | None:
        reason = super().refusal(fk)
        if reason is None and (lacking := NoiseForm(fk).refusal()):
            return f"the {self.title} cannot take this model: {lacking}. Use the method particle."
        return reason

    def default_tol(self, fk: FeynmanKac) -> float:
        return DEFAULT_TOL

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        if problem.streaming:
            raise InputError("The method laplace needs earlier rows, which a stream does not keep. Use ekf or ukf.")
        if BRANCH in problem.fk.inputs:
            raise InputError("The method laplace cannot take empty cells in a continuous record. Use ekf or ukf.")
        halving = Halving(problem, self.substeps)
        if not halving.fits(halving.first()):
            raise InputError(
                "The method laplace would need over 2 GB for this path: the table is too long, or the dynamics too "
                "fast for its gaps. Use ekf or ukf, or check the units of time."
            )
        if problem.likelihood_only:
            yield from adapt(halving)
            return
        # The filter costs many times the mode, so it is run only at the level that the mode calls for.
        modes = best_of(problem, adapt(halving))
        run = modes.plan.runs[0]
        assert isinstance(run, LaplaceRun)
        plan = Plan((run.filtering(problem.smoothed),))
        errors = {name: getattr(modes.estimate, name) for name in ("loglik_error", "moment_error", "local_error")}
        yield modes._replace(plan=plan, estimate=plan.estimate(problem.params)._replace(**errors))

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, None]:
        assert isinstance(laws.run, LaplaceRun)
        return draw_paths(laws.run.solved(laws.params).path, count, rng), None
