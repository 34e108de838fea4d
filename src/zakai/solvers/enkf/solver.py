"""Plans for the ensemble Kalman filter: its size, inflation and localisation, and the steps in each gap."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from zakai.core.failures import Undefined
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import ErrorKind, Form, Solver
from zakai.errors import InputError, ModelError
from zakai.laws import Custom, Mixture, Point, VonMises
from zakai.laws.named import holds
from zakai.model.cache import compiled
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Diffusion, MarkovChain, Values, compact
from zakai.numerics.chunking import chunk_within
from zakai.numerics.jaxprs import CONSTANT, degrees
from zakai.numerics.trees import take
from zakai.solvers.enkf.analysis import Reach
from zakai.solvers.enkf.kernel import EnsembleFilter
from zakai.solvers.enkf.localisation import coupling, localise
from zakai.solvers.enkf.observations import Kind, kinds_of
from zakai.solvers.enkf.step_size import MOST_STEPS
from zakai.transitions.simulate import PathSimulator, Scheme

SMALL = 32
"""Up to so many states, work in matrices of states by states is cheap."""

CHUNK_ENTRIES, MOST_ENTRIES = 2**21, 2**27
"""Of members times states: in a chunk of steps, and in one step."""

RELAXATION = {"sqrt": 0.2, "stochastic": 0.5}
"""The default inflation where a reading reaches as many states as there are members. It falls with their ratio."""

SLACK = 4
"""A plan for many likelihoods holds until the error of its steps has grown so many times."""


class LawKinds(NamedTuple):
    """What the traced laws show."""

    kinds: tuple[Kind, ...]
    counts: bool  # a chain's states are whole numbers
    rough: bool


_forms: WeakKeyDictionary[System, LawKinds] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class EnsembleKalman(Solver):
    """Evensen's (1994). It runs once, at the size that is asked for."""

    tol: float | None = None  # of its time steps
    particles: int | None = None  # members
    scheme: str = "weak2"
    update: str | None = None
    inflation: float | None = None
    localisation: float | None = None
    coordinates: Any = None
    periods: Any = None
    distance: Any = None

    name = "enkf"
    title = "ensemble Kalman filter"
    terms = Diffusion, MarkovChain
    error_kind = ErrorKind.UNCONTROLLED
    form = Form.SAMPLE

    @property
    def fixed_size(self) -> bool:
        return self.particles is not None

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        return _solutions(self, problem)


def _solutions(options: EnsembleKalman, problem: Problem) -> Iterator[Solution]:
    system, params, kernel = problem.fk.system, problem.params, _kernel(options, problem)
    rows = problem.table.rows
    if system.dim <= SMALL and not options.substeps:  # step control could pass over a pulse in time
        rows = kernel.simulator.with_smooth_steps(rows, 1e-4)
    longest = chunk_within(CHUNK_ENTRIES, system.dim * kernel.size)
    run = problem.run(kernel, rows, longest)
    info = run.infos(params)
    if kernel.together and np.isnan(info.loglik).any():
        # Beside readings far sharper than the law, their joint covariance may be singular to rounding.
        run = replace(run, kernel=replace(kernel, together=False))
        info = run.infos(params)
    if np.isnan(info.loglik).any():
        yield Solution(plan := Plan((run,)), plan.combine([info]), _failure_reason(problem, run, info))
        return
    if problem.likelihood_only and info.diagnostics.count.any():
        run = _frozen(options, problem, run, info)
    yield Solution(plan := Plan((run,)), plan.combine([info]))


def _kernel(options: EnsembleKalman, problem: Problem) -> EnsembleFilter:
    system, structure = problem.fk.system, problem.fk.structure
    form, dim = _form(problem), system.dim
    _require_suitable(problem, form)
    size, reach = _size_and_reach(options, problem, form.kinds)
    if problem.smoothed and (reach is not None or size < 2 * dim):
        raise InputError(
            f"The ensemble smoother regresses on all {dim} states at once, so it needs at least {2 * dim} particles "
            "and no localisation. Give those, or use filter."
        )
    reached = dim if reach is None else float((reach.taper * (reach.lines < dim)).sum(1).mean())
    # Under nonlinear dynamics, a large ensemble that is never shuffled by noise leaves its spread to a few outliers.
    update = options.update or ("stochastic" if size > 3 * reached and not structure.affine_transition else "sqrt")
    simulator = PathSimulator(problem.fk, Scheme(options.scheme, options.substeps))
    return EnsembleFilter(
        fk=problem.fk,
        scheme=simulator.scheme,
        kinds=form.kinds,
        size=size,
        stochastic=update == "stochastic",
        together=reach is None and len(system.columns) > 4 and all(kind.gaussian for kind in form.kinds),
        exact=simulator.stepless and (system.discrete_time or dim <= SMALL),
        substeps=options.substeps,
        rough=form.rough,
        seed=np.int64(options.seed),
        aim=np.float64(0.1 / size**0.5 if options.tol is None else options.tol / SLACK),
        reach=reach,
        inflation=None if options.inflation is None else np.float64(options.inflation),
        relaxation=np.float64(RELAXATION[update] * min(reached / size, 1)),
    )


def _size_and_reach(options: EnsembleKalman, problem: Problem, kinds: tuple[Kind, ...]) -> tuple[int, Reach | None]:
    """Fewer members than states lose track unless they are localised, so by default that never happens."""
    dim = problem.fk.dim
    size, radius, reach = options.particles or int(np.clip(4000 // dim, 40, 1000)), options.localisation, None
    if problem.smoothed and not options.particles and radius is None:
        size = max(size, 4 * dim)
    if radius is not None and radius < np.inf and kinds:
        reach = localise(options, problem, kinds, float(radius))
    elif radius is None and dim > size and kinds and not problem.smoothed and 4 * coupling(problem)[0] <= size:
        with suppress(InputError):
            reach = localise(options, problem, kinds, 0.75 * size)
    if reach is None and radius is None and not options.particles:
        size = max(size, 2 * dim)
    if size * dim > MOST_ENTRIES or (not options.particles and size > 4000):
        raise InputError(
            f"An ensemble of {size:,} members and {dim:,} states is too large. Give fewer particles, and a radius of "
            "localisation with the states' coordinates if they are not in order along a line."
        )
    return size, reach


def _form(problem: Problem) -> LawKinds:
    system = problem.fk.system

    def draws(x: Any, t: Any, inputs: Any, params: Values) -> list[Any]:
        return [f(x, t, system.values(params, inputs)) if f else () for f in (system.prior, system.next)]

    if system not in _forms:
        args = np.zeros(system.dim), np.zeros(()), np.zeros(len(system.inputs)), problem.params
        priors, steps = degrees(lambda args: draws(*args), args)
        whole = [law for law in (*priors, *steps) if law.discrete and not isinstance(law, Point)]
        # Their draws choose between alternatives.
        chosen = [law for law in (*priors, *steps) if any(holds(law, kind) for kind in (Mixture, VonMises, Custom))]
        _forms[system] = LawKinds(
            kinds_of(system, problem.params),
            counts=any(law is step for law in whole for step in steps),
            rough=any(np.max(leaf) > CONSTANT for leaf in jax.tree.leaves([whole, chosen])),
        )
    return _forms[system]


def _require_suitable(problem: Problem, form: LawKinds) -> None:
    if form.counts:
        raise ModelError("The ensemble Kalman filter cannot keep states that are whole numbers. Use grid or particle.")
    PathSimulator(problem.fk).require_drawable()
    if form.rough and problem.optimised:
        raise ModelError(
            "The ensemble's draws from a mixture, an angle or a count jump as the parameters move, so its likelihood "
            "has no derivative to fit by. Use another method."
        )


def _frozen(options: EnsembleKalman, problem: Problem, run: Run, info: StepInfo) -> Run:
    """The same steps at every parameter value. A change in their number would change the noise."""
    assert isinstance(run.kernel, EnsembleFilter)
    counts = info.diagnostics.count[run.rows.dt > 0]
    aim = run.kernel.aim * (SLACK**2 if problem.optimised and options.tol is None else SLACK)
    most = next(most for most in (31, 255, MOST_STEPS) if most >= counts.max())
    return replace(run, kernel=replace(run.kernel, counts=counts, substeps=most, aim=aim))


def _failure_reason(problem: Problem, run: Run, info: StepInfo) -> str:
    """Why the members were lost. Raises `Undefined` if a formula is so at one of them, or on its way."""
    step = int(np.isnan(info.loglik).argmax())
    run, row = replace(run, smoothed=False), take(run.rows, step)

    def snapshot(step: int) -> Any:
        chunk = next(run.in_order(problem.params, step))
        return take(chunk.snapshots, step - chunk.steps.start)

    X = snapshot(step).forecast
    if arrived := np.isfinite(X).all():
        places = X
    elif row.starts_series:
        X = np.asarray(run.kernel.prepare(problem.params).init(row).X)
        if np.isnan(X).any():
            return "The prior cannot be drawn: it does not exist, or has no mass in the states' range."
    else:
        X = snapshot(step - 1).X
    if not arrived:
        places = np.concatenate([X.mean(0) + reach * (X - X.mean(0)) for reach in (1, 2, 8)])
    places = np.clip(places, problem.fk.space.low, problem.fk.space.high)
    if (undefined := np.asarray(_undefined(problem.fk.system, arrived, problem.params, row, places))).any():
        raise Undefined(run.row_of(step), places[undefined.argmax()])
    if arrived:
        return "The update overflowed. Check the scale of this row, or use method particle."
    assert isinstance(run.kernel, EnsembleFilter)
    steps = "these substeps" if run.kernel.scheme.substeps else f"{MOST_STEPS:,} steps"
    return f"A member explodes, or the dynamics are too fast to cross this gap accurately in {steps}."


@compiled(static_argnums=(0, 1))
def _undefined(system: System, reading: bool, params: Values, row: Steps, places: Any) -> Any:
    def at(x: Any) -> Any:
        if reading:
            return jnp.isnan(system.log_likelihood(x, row.t, system.values(params, row.inputs), row.y))
        args = x, row.start, system.values(params, row.inputs_during)
        if system.next is not None:
            return jnp.stack([jnp.isnan(law.quantile(0.5)).any() for law in system.next(*args)]).any()
        return jnp.isnan(system.drift(*args)).any() | jnp.isnan(compact(system.diffusion)(*args)).any()

    return jax.vmap(at)(places)
