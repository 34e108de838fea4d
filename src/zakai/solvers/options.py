"""The keywords that choose a method and tune it. A method ignores those that it has no use for."""

from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from zakai.arguments import one_of, whole
from zakai.core.problem import SMALLEST_TOL
from zakai.core.solver import Solver
from zakai.errors import InputError
from zakai.laws.families import Family
from zakai.model.names import suggest
from zakai.solvers import SOLVERS


@dataclass(frozen=True)
class Options:
    """Checked on construction. None leaves the choice to the method."""

    method: Any = "auto"  # a name, or a `Solver`
    tol: float | None = None
    substeps: int | None = None  # equal steps in each gap, with no step control and no estimate of their error
    seed: int = 0
    particles: int | None = None  # or members of an ensemble
    proposal: str = "auto"
    scheme: str = "weak2"
    resample: float = 0.5  # when the effective number of particles falls below this share
    degree: int | None = None
    family: Any = None  # "gaussian", "polynomial", or a `laws.Statistics` or `laws.Parametric`
    update: str | None = None
    inflation: float | None = None
    localisation: float | None = None  # the distance at which a reading's effect falls to zero; inf for no limit
    coordinates: Any = None  # (states,) or (states, axes): where each state lies, in place of its index
    periods: Any = None  # of the coordinates, inf for an axis that has none
    distance: Any = None  # f(i, j), from a state's index and an array of them, in place of coordinates

    @classmethod
    def of(cls, **keywords: Any) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            raise InputError(f"Unknown option {name!r}. {suggest(name, known)}")
        return cls(**keywords)

    @property
    def exacting(self) -> bool:
        """Whether `tol` is beyond the usual reach of particles."""
        return self.tol is not None and self.tol < 0.02

    def __post_init__(self) -> None:
        if not isinstance(self.method, Solver):
            one_of("method", self.method, ("auto", *SOLVERS))
        one_of("proposal", self.proposal, ("auto", "twisted", "guided", "bootstrap"))
        one_of("scheme", self.scheme, ("weak2", "euler"))
        if self.tol is not None and not (isinstance(self.tol, Real) and SMALLEST_TOL <= float(self.tol) <= 1):
            raise InputError(f"tol is {self.tol!r}: it must be a number from {SMALLEST_TOL:g} to 1.")
        whole("seed", self.seed, 0)
        for name, least in (("substeps", 1), ("particles", 2), ("degree", 2)):
            if getattr(self, name) is not None:
                whole(name, getattr(self, name), least)
        if not (_number(self.resample) and 0 <= self.resample <= 1):
            raise InputError(f"resample is {self.resample!r}: it must be a share from 0 (never) to 1 (always).")
        self._check_projection()
        self._check_ensemble()

    def _check_projection(self) -> None:
        if self.degree not in (None, 2, 4, 6, 8):
            raise InputError(f"degree is {self.degree!r}: it must be 2, 4, 6 or 8.")
        if self.family is None:
            return
        if not isinstance(self.family, Family):
            one_of("family", self.family, ("gaussian", "polynomial"))
        if self.degree is not None and self.family != "polynomial" and (self.family, self.degree) != ("gaussian", 2):
            raise InputError("degree picks a polynomial family: give either degree or family.")

    def _check_ensemble(self) -> None:
        if self.update is not None:
            one_of("update", self.update, ("sqrt", "stochastic"))
        if self.inflation is not None and not (_number(self.inflation) and 1 <= self.inflation <= 10):
            raise InputError(f"inflation is {self.inflation!r}: it must be a factor from 1 to 10, such as 1.02.")
        if self.localisation is not None and not (_number(self.localisation) and self.localisation > 0):
            raise InputError(f"localisation is {self.localisation!r}: it must be a positive distance, or inf for none.")
        if self.distance is not None and not (callable(self.distance) and self.coordinates is None):
            raise InputError("distance must be a function f(i, j) of states' indices, given in place of coordinates.")
        if self.periods is not None and self.coordinates is None:
            raise InputError("periods belong to coordinates: give both.")
        if self.localisation is None and not (self.coordinates is None and self.distance is None):
            raise InputError("coordinates and distance only measure the radius of localisation: give that too.")


class Exacting(Options):
    """For a caller that needs densities, so that `auto` keeps to the grid whatever the tol."""

    exacting = True


def _number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
