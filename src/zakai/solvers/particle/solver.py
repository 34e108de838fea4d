"""The particle method. `tuner` sizes it, `trials` runs it, and `kernel` is the filter itself."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zakai.core.laws import RunLaws
from zakai.core.plan import Solution
from zakai.core.problem import Problem
from zakai.core.solver import DEFAULT_TOL, ErrorKind, Form
from zakai.errors import InputError
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Table
from zakai.model.terms import Diffusion, MarkovChain
from zakai.solvers.audit import audited
from zakai.solvers.particle.options import ParticleOptions
from zakai.solvers.particle.paths import draw_ancestors
from zakai.solvers.particle.trials import ENTRIES
from zakai.solvers.particle.tuner import Tuner
from zakai.transitions.simulate import PathSimulator

MOST_ASKED = 8 * ENTRIES
"""The most particles × states that a user may ask for. A step holds several arrays of that size."""


@dataclass(frozen=True, kw_only=True)
class Particle(ParticleOptions):
    """Sequential Monte Carlo (Chopin and Papaspiliopoulos, 2020), with as many particles as the tolerance needs."""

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
        PathSimulator(problem.fk).require_drawable()
        limit = MOST_ASKED // problem.fk.dim
        if self.particles and self.particles > limit:
            raise InputError(f"particles is {self.particles:,}: for this many states the limit is {limit:,}.")
        yield Tuner(self, problem).solution()
