"""The particle method. `tuner` sizes it, `trials` runs it, and `kernel` is the filter itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zakai.core.laws import RunLaws
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.core.solver import DEFAULT_TOL, ErrorKind, Form
from zakai.errors import InputError
from zakai.model.continuous_observation import BRANCH
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.solvers.audit import audited
from zakai.solvers.particle.defensive import has_rare_values
from zakai.solvers.particle.options import ParticleOptions
from zakai.solvers.particle.paths import draw_ancestors
from zakai.solvers.particle.trials import ENTRIES
from zakai.solvers.particle.tuner import Tuner
from zakai.transitions.noise_form import NoiseForm
from zakai.transitions.simulate import PathSimulator

MOST_ASKED = 8 * ENTRIES
"""The most particles × states that a user may ask for. A step holds several arrays of that size."""

WORTH_TWISTING = 4e8
"""The bootstrap filter's work that takes as long as compiling the twisted one, in the units of `trials.WORK`."""


@dataclass(frozen=True, kw_only=True)
class Particle(ParticleOptions):
    """Sequential Monte Carlo (Chopin and Papaspiliopoulos, 2020), with as many particles as the tolerance needs."""

    twisted_only: bool = False  # it gives no solution where the twist does not serve, as another method will follow

    name = "particle"
    title = "particle filter"
    terms = Diffusion, MarkovChain
    error_kind = ErrorKind.MONTE_CARLO
    form = Form.SAMPLE
    drops_modes = True
    path_kind = "lineages"

    @property
    def fixed_size(self) -> bool:
        return self.particles is not None

    def default_tol(self, fk: FeynmanKac) -> float:
        return DEFAULT_TOL[3]

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        return audited(self, self._tuned, problem)

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, None]:
        return draw_ancestors(laws, count, rng), None

    def _tuned(self, problem: Problem) -> Iterator[Solution]:
        limit = MOST_ASKED // problem.fk.dim
        if self.particles and self.particles > limit:
            raise InputError(f"particles is {self.particles:,}: for this many states the limit is {limit:,}.")
        tuner = Tuner(self, problem)
        if twisted := self._twisted(problem, tuner):
            yield twisted
            if problem.accepts(twisted.estimate):
                return
        if not self.twisted_only:
            PathSimulator(problem.fk).require_drawable()
            yield tuner.solution()

    def _twisted(self, problem: Problem, tuner: Tuner) -> Solution | None:
        """The twisted filter's solution, if it is asked for or worth compiling, and if it serves."""
        wanted = self.proposal == "twisted" or (self.proposal == "auto" and problem.fk.dim > 1)
        if not wanted or problem.hints.particles or not self._can_twist(problem):
            return None
        if self.proposal == "auto" and not self._worth_twisting(problem, tuner):
            return None
        from zakai.solvers.particle.twisted_tuner import TwistedTuner  # most runs do not need it

        return TwistedTuner(self, problem).solution()

    def _can_twist(self, problem: Problem) -> bool:
        """Whether the model has a smooth noise form, and the whole table is at hand."""
        fk, laws = problem.fk, problem.fk.law_shapes
        if problem.streaming or problem.resumed or BRANCH in fk.inputs or self.scheme != "weak2":
            return False
        form = NoiseForm(fk)
        return not (has_rare_values(laws.priors + laws.steps) or form.refusal()) and form.differentiable()

    def _worth_twisting(self, problem: Problem, tuner: Tuner) -> bool:
        """From three states on it mostly is, unless noise takes them to a boundary. Otherwise a bootstrap run shows."""
        fk = problem.fk
        if self.fixed_size:  # the user has set the cost, which the twist would multiply
            return tuner.bootstrap_work() == np.inf
        likely = fk.dim > 2 and (fk.structure.affine_noise or not fk.space.bounded.any())
        return likely or tuner.bootstrap_work() > WORTH_TWISTING
