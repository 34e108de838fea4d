"""A solver: a method with its options. It is all that the rest of zakai knows of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

import numpy as np

from zakai.core.laws import RunLaws
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.errors import InputError
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Table
from zakai.model.terms import Term

DEFAULT_TOL = {1: 1e-6, 2: 1e-3, 3: 0.05}
"""What most solvers aim at if the user sets no tol, by the number of states. The last serves for more."""


class ErrorKind(Enum):
    """What a solver knows of its distance from the optimal filter."""

    ROUNDING = auto()  # it is exact but for that
    DETERMINISTIC = auto()  # it estimates a bound
    MONTE_CARLO = auto()  # it estimates a standard error
    UNCONTROLLED = auto()  # it is an approximation, and tol governs only its time steps and quadrature


class Form(Enum):
    """What a solver's laws are."""

    GAUSSIAN = auto()
    DENSITY = auto()  # of any shape
    SAMPLE = auto()  # random points


@dataclass(frozen=True, kw_only=True)
class Solver(ABC):
    """Subclasses are frozen dataclasses. Their fields are their options, under the names that users give them.

    A subclass must set `name`, `title` and `terms`, and write `solutions`. All else has a default.
    """

    seed: int = 0
    substeps: int | None = None  # equal steps in each gap, with no step control and no estimate of their error

    name: ClassVar[str]  # as in `method="grid"`
    title: ClassVar[str]  # as in "the grid filter"
    terms: ClassVar[tuple[type[Term], ...]] = ()  # the kinds of dynamics that it takes
    error_kind: ClassVar[ErrorKind] = ErrorKind.DETERMINISTIC
    form: ClassVar[Form] = Form.DENSITY
    drops_modes: ClassVar[bool] = False  # it leaves out faint mass that later rows could favour
    measures_residual: ClassVar[bool] = False  # its steps' diagnostics say how far each gap takes it from the truth
    alternative: ClassVar[str] = "auto"  # the method to advise if this one finds no state that gives a row
    path_kind: ClassVar[str] = ""  # a word for how `draw_paths` draws

    @abstractmethod
    def solutions(self, problem: Problem) -> Iterator[Solution]:
        """Ever better solutions, for as long as the caller asks and the budget lasts: see `core.adapt`."""

    def refusal(self, fk: FeynmanKac) -> str | None:
        """Why it cannot take this model, if it cannot. By default that is any term that it does not list."""
        for term in fk.terms:
            if type(term) not in self.terms:
                return f"the {self.title} cannot take a model that has {term.title}."
        return None

    def default_tol(self, fk: FeynmanKac) -> float:
        """What it aims at if the user sets no tol."""
        return DEFAULT_TOL[min(fk.dim, 3)]

    @property
    def approximate(self) -> bool:
        return self.error_kind is ErrorKind.UNCONTROLLED

    @property
    def exact(self) -> bool:
        return self.error_kind is ErrorKind.ROUNDING

    @property
    def monte_carlo(self) -> bool:
        return self.error_kind is ErrorKind.MONTE_CARLO

    @property
    def random(self) -> bool:
        """Whether its results depend on `seed`."""
        return self.form is Form.SAMPLE

    @property
    def fixed_size(self) -> bool:
        """Whether the user has set the size of its sample, so that it cannot refine."""
        return False

    # For fits.

    def frozen_parameters(self, fk: FeynmanKac) -> list[str]:
        """The parameters that set where the dynamics jump, if its plans have those places built in."""
        return []

    def rough_likelihood(self, plan: Plan) -> bool:
        """Whether the plan's log-likelihood has slight jumps as the parameters move, and a costly gradient."""
        return False

    # For tables of many series.

    def shares_nodes(self, fk: FeynmanKac) -> bool:
        """Whether all series lie on the same nodes, so that series at unlike levels are better solved apart."""
        return False

    # For streams.

    def gains_by_settling(self, fk: FeynmanKac) -> bool:
        """Whether a stream should ask again once it has some rows, for `Purpose.OPTIMISE` and so for quick steps."""
        return False

    def for_stream(self, runs: tuple[Run, ...]) -> tuple[Run, ...]:
        """A plan's runs, sized for many more rows than they were made for."""
        return runs

    # For smoothers.

    def draw_paths(
        self, laws: RunLaws, table: Table, count: int, rng: np.random.Generator, most: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """So many whole paths given all rows, (paths, rows, states).

        If it draws candidates for each step, it tries `most` for a path, and also marks the rows that none reached.
        """
        raise InputError(
            "This smoother gives the law at each row but not whole paths. Draw them with the method kalman, grid, "
            "particle, ekf or ukf."
        )
