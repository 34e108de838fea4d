"""The ensemble Kalman method: its size, inflation and localisation, and the steps in each gap."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import ErrorKind, Form, Solver
from zakai.errors import InputError, ModelError
from zakai.laws import Custom, Law, Mixture, Point, VonMises
from zakai.laws.named import holds
from zakai.model.cache import once_per_model
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.model.terms import Diffusion, MarkovChain, Values
from zakai.numerics.chunking import chunk_within
from zakai.numerics.jaxprs import CONSTANT, degrees
from zakai.solvers.enkf.analysis import Localisation
from zakai.solvers.enkf.failures import failure_reason
from zakai.solvers.enkf.kernel import EnsembleFilter
from zakai.solvers.enkf.localisation import Geometry, coupling, localise
from zakai.solvers.enkf.observations import Family, families_of
from zakai.solvers.enkf.step_size import MOST_STEPS
from zakai.transitions.simulate import PathSimulator, Scheme

SMALL = 32
"""Up to so many states, work in matrices of states by states is cheap."""

DEFAULT_ENTRIES, DEFAULT_MEMBERS = 4000, (40, 1000)
"""Members × states by default, with the members in this range: a small model can afford less sampling error."""

MOST_DEFAULT_MEMBERS = 4000
"""An update of more takes so long that the user should ask for it."""

CHUNK_ENTRIES, MOST_ENTRIES = 2**21, 2**27
"""Of members × states, for the sake of memory: in a chunk of steps, and in one step."""

DEFAULT_RADIUS = 0.75
"""Of localisation, in states for each member. The taper then leaves each observation fewer states than members."""

PERTURB_ABOVE = 3
"""Members for each state that an observation moves, above which the default update is stochastic. Under nonlinear
dynamics, a large ensemble that is never shuffled by noise leaves its spread to a few outliers."""

RELAXATION = {"sqrt": 0.2, "stochastic": 0.5}
"""The default inflation where an observation moves as many states as there are members. It falls with their ratio."""

BATCH_ABOVE = 4
"""Up to so many columns are assimilated faster one at a time than by a factorisation."""

STEP_SHARE = 0.1
"""By default, the error of a gap's steps as a share of the sampling error of a mean."""

SLACK = 4
"""A plan for many likelihoods holds until the error of its steps has grown so many times."""

FROZEN_BOUNDS = 31, 255, MOST_STEPS
"""Bounds on a frozen plan's steps in a gap. A derivative's program grows with its bound."""


class LawTraits(NamedTuple):
    """What the traced laws show."""

    families: tuple[Family, ...]
    whole_numbers: bool  # a chain's states are
    rough: bool  # as in `EnsembleFilter`


@dataclass(frozen=True, kw_only=True)
class EnsembleKalman(Solver):
    """Evensen's (1994). It runs once, at the size that is asked for."""

    tol: float | None = None  # of its time steps
    particles: int | None = None  # members
    scheme: str = "weak2"
    update: str | None = None  # "sqrt" or "stochastic"
    inflation: float | None = None
    localisation: float | None = None  # a radius, by the `Geometry` of the next three
    coordinates: ArrayLike | None = None
    periods: ArrayLike | None = None
    distance: Callable[[int, np.ndarray], ArrayLike] | None = None

    name = "enkf"
    title = "ensemble Kalman filter"
    terms = Diffusion, MarkovChain
    error_kind = ErrorKind.UNCONTROLLED
    form = Form.SAMPLE

    @property
    def fixed_size(self) -> bool:
        return self.particles is not None

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        kernel = self.kernel(problem)
        steps = problem.table.rows
        if problem.fk.dim <= SMALL and not self.substeps:  # step control could pass over a pulse in time
            steps = kernel.simulator.with_smooth_steps(steps, 1e-4)
        run = problem.run(kernel, steps, chunk_within(CHUNK_ENTRIES, problem.fk.dim * kernel.size))
        info = run.infos(problem.params)
        if kernel.batch and np.isnan(info.loglik).any():
            # Beside observations far sharper than the law, their joint covariance may be singular to rounding.
            run = replace(run, kernel=replace(kernel, batch=False))
            info = run.infos(problem.params)

        failed = np.isnan(info.loglik).any()
        if not failed and problem.likelihood_only and info.diagnostics.count.any():
            run = self._frozen(problem, run, info)
        plan = Plan((run,))
        yield Solution(plan, plan.combine([info]), failure_reason(problem, run, info) if failed else "")

    def kernel(self, problem: Problem) -> EnsembleFilter:
        """With a default for each option that was not given. Raises if the model or the options do not suit."""
        fk = problem.fk
        traits = once_per_model(fk, (_law_traits, jax.tree.structure(fk)), lambda: _law_traits(fk))
        _require_suitable(problem, traits)
        localisation = self._localisation(problem, traits.families)
        size = self._size(problem, localised=localisation is not None)
        moved = fk.dim if localisation is None else localisation.states_moved(fk.dim)
        large = size > PERTURB_ABOVE * moved and not fk.structure.affine_transition
        update = self.update or ("stochastic" if large else "sqrt")
        gaussian = all(family.gaussian for family in traits.families)
        simulator = PathSimulator(fk, Scheme(self.scheme, self.substeps))
        return EnsembleFilter(
            fk=fk,
            scheme=simulator.scheme,
            families=traits.families,
            size=size,
            stochastic=update == "stochastic",
            batch=gaussian and localisation is None and len(fk.columns) > BATCH_ABOVE,
            exact=simulator.stepless and (fk.discrete_time or fk.dim <= SMALL),
            substeps=self.substeps,
            rough=traits.rough,
            seed=np.int64(self.seed),
            step_tol=np.float64(STEP_SHARE / size**0.5 if self.tol is None else self.tol / SLACK),
            localisation=localisation,
            inflation=None if self.inflation is None else np.float64(self.inflation),
            relaxation=np.float64(RELAXATION[update] * min(moved / size, 1)),
        )

    def _usual_size(self, dim: int) -> int:
        return self.particles or int(np.clip(DEFAULT_ENTRIES // dim, *DEFAULT_MEMBERS))

    def _localisation(self, problem: Problem, families: tuple[Family, ...]) -> Localisation | None:
        """As asked; or by default, if there are more states than members and each moves only its neighbours."""
        if not families:
            return None
        geometry = Geometry(self.coordinates, self.periods, self.distance)
        if self.localisation is not None:
            return (
                localise(geometry, problem, families, float(self.localisation)) if self.localisation < np.inf else None
            )
        size = self._usual_size(problem.fk.dim)
        if problem.fk.dim > size and not problem.smoothed and 4 * coupling(problem).reach <= size:
            with suppress(InputError):
                return localise(geometry, problem, families, DEFAULT_RADIUS * size)
        return None

    def _size(self, problem: Problem, localised: bool) -> int:
        """Fewer members than states lose track unless they are localised, so by default that never happens."""
        dim = problem.fk.dim
        size = self._usual_size(dim)
        if not self.particles and self.localisation is None and not localised:
            size = max(size, (4 if problem.smoothed else 2) * dim)
        if size * dim > MOST_ENTRIES or (not self.particles and size > MOST_DEFAULT_MEMBERS):
            raise InputError(
                f"An ensemble of {size:,} members and {dim:,} states is too large. Give fewer particles, and a radius "
                "of localisation with the states' coordinates if they are not in order along a line."
            )
        if problem.smoothed and (localised or size < 2 * dim):
            raise InputError(
                f"The ensemble smoother regresses on all {dim} states at once, so it needs at least {2 * dim} "
                "particles and no localisation. Give those, or use filter."
            )
        return size

    def _frozen(self, problem: Problem, run: Run, info: StepInfo) -> Run:
        """The same steps at every parameter value. A change in their number would change the noise."""
        assert isinstance(run.kernel, EnsembleFilter)
        counts = info.diagnostics.count[run.rows.dt > 0]
        step_tol = run.kernel.step_tol * (SLACK**2 if problem.optimised and self.tol is None else SLACK)
        most = next(bound for bound in FROZEN_BOUNDS if bound >= counts.max())
        return replace(run, kernel=replace(run.kernel, counts=counts, substeps=most, step_tol=step_tol))


def _law_traits(fk: FeynmanKac) -> LawTraits:
    def laws(arguments: tuple[Array, Array, Array, Values]) -> tuple[tuple[Law, ...], tuple[Law, ...]]:
        x, t, inputs, params = arguments
        model, step = fk.with_params(params), Steps.at(t, inputs)
        return model.initial(step, x), model.transition(step).laws(x) if fk.discrete_time else ()

    priors, steps = degrees(laws, (np.zeros(fk.dim), np.zeros(()), np.zeros(len(fk.inputs)), fk.params))

    def whole(law: Law) -> bool:
        return law.discrete and not isinstance(law, Point)

    # Their draws choose between alternatives.
    choosing = [
        law for law in (*priors, *steps) if whole(law) or any(holds(law, k) for k in (Mixture, VonMises, Custom))
    ]
    rough = any(np.max(degree) > CONSTANT for degree in jax.tree.leaves(choosing))
    return LawTraits(families_of(fk), any(map(whole, steps)), rough)


def _require_suitable(problem: Problem, traits: LawTraits) -> None:
    if traits.whole_numbers:
        raise ModelError("The ensemble Kalman filter cannot keep states that are whole numbers. Use grid or particle.")
    PathSimulator(problem.fk).require_drawable()
    if traits.rough and problem.optimised:
        raise ModelError(
            "The ensemble's draws from a mixture, an angle or a count jump as the parameters move, so its likelihood "
            "has no derivative to fit by. Use another method."
        )
