"""Plans for the ensemble Kalman filter: its size, inflation and localisation, and the steps in each gap."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from zakai.engine.localising import coupling, localise
from zakai.engine.paths import controlled_steps, sampler_for
from zakai.engine.plan import Attempt, Plan, Problem, Undefined
from zakai.engine.sweep import CHUNKS, Run, take
from zakai.engine.traits import require_drawable
from zakai.errors import InputError, ModelError
from zakai.laws import Custom, Mixture, Point, VonMises
from zakai.laws.named import holds
from zakai.methods.ensemble.analysis import Reach
from zakai.methods.ensemble.filter import Ensemble
from zakai.methods.ensemble.pacing import MOST_STEPS
from zakai.methods.ensemble.readings import Kind, kinds_of
from zakai.methods.method import Report
from zakai.model.cache import compiled
from zakai.model.equations import compact
from zakai.model.system import System, Values
from zakai.model.table import Rows
from zakai.numerics.jaxprs import CONSTANT, degrees

SMALL = 32
"""Up to so many states, work in matrices of states by states is cheap."""

CHUNK_ENTRIES, MOST_ENTRIES = 2**21, 2**27
"""Of members times states: in a chunk of steps, and in one step."""

RELAXATION = {"sqrt": 0.2, "stochastic": 0.5}
"""The default inflation where a reading reaches as many states as there are members. It falls with their ratio."""

SLACK = 4
"""A plan for many likelihoods holds until the error of its steps has grown so many times."""


class Form(NamedTuple):
    """What the traced laws show."""

    kinds: tuple[Kind, ...]
    counts: bool  # a chain's states are whole numbers
    rough: bool


_forms: WeakKeyDictionary[System, Form] = WeakKeyDictionary()


def attempts(problem: Problem) -> Iterator[Attempt]:
    system, params, method = problem.system, problem.params, _method(problem)
    rows = controlled_steps(problem, 1e-4) if system.dim <= SMALL else problem.table.rows
    longest = max((n for n in CHUNKS[:-1] if n * system.dim * method.size <= CHUNK_ENTRIES), default=CHUNKS[0])
    run = problem.run(method, rows, longest)
    report = run.reports(params)
    if method.together and np.isnan(report.loglik).any():
        # Beside readings far sharper than the law, their joint covariance may be singular to rounding.
        run = replace(run, method=replace(method, together=False))
        report = run.reports(params)
    if np.isnan(report.loglik).any():
        yield Attempt(plan := Plan("enkf", (run,)), plan.combine([report]), _trouble(problem, run, report))
        return
    if problem.repeated and report.extra.count.any():
        run = _frozen(problem, run, report)
    yield Attempt(plan := Plan("enkf", (run,)), plan.combine([report]))


def _method(problem: Problem) -> Ensemble:
    system, options, structure = problem.system, problem.options, problem.structure
    form, dim = _form(problem), system.dim
    _require_suitable(problem, form)
    size, reach = _size_and_reach(problem, form.kinds)
    if problem.smoothed and (reach is not None or size < 2 * dim):
        raise InputError(
            f"The ensemble smoother regresses on all {dim} states at once, so it needs at least {2 * dim} particles "
            "and no localisation. Give those, or use filter."
        )
    reached = dim if reach is None else float((reach.taper * (reach.lines < dim)).sum(1).mean())
    # Under nonlinear dynamics, a large ensemble that is never shuffled by noise leaves its spread to a few outliers.
    update = options.update or ("stochastic" if size > 3 * reached and not structure.affine_transition else "sqrt")
    sampler = sampler_for(problem)
    return Ensemble(
        system=system,
        sampler=sampler,
        kinds=form.kinds,
        size=size,
        stochastic=update == "stochastic",
        together=reach is None and len(system.columns) > 4 and all(kind.gaussian for kind in form.kinds),
        exact=sampler.stepless and (system.next is not None or dim <= SMALL),
        substeps=options.substeps,
        rough=form.rough,
        seed=np.int64(options.seed),
        aim=np.float64(0.1 / size**0.5 if options.tol is None else options.tol / SLACK),
        reach=reach,
        inflation=None if options.inflation is None else np.float64(options.inflation),
        relaxation=np.float64(RELAXATION[update] * min(reached / size, 1)),
    )


def _size_and_reach(problem: Problem, kinds: tuple[Kind, ...]) -> tuple[int, Reach | None]:
    """Fewer members than states lose track unless they are localised, so by default that never happens."""
    options, dim = problem.options, problem.system.dim
    size, radius, reach = options.particles or int(np.clip(4000 // dim, 40, 1000)), options.localisation, None
    if problem.smoothed and not options.particles and radius is None:
        size = max(size, 4 * dim)
    if radius is not None and radius < np.inf and kinds:
        reach = localise(problem, kinds, float(radius))
    elif radius is None and dim > size and kinds and not problem.smoothed and 4 * coupling(problem)[0] <= size:
        with suppress(InputError):
            reach = localise(problem, kinds, 0.75 * size)
    if reach is None and radius is None and not options.particles:
        size = max(size, 2 * dim)
    if size * dim > MOST_ENTRIES or (not options.particles and size > 4000):
        raise InputError(
            f"An ensemble of {size:,} members and {dim:,} states is too large. Give fewer particles, and a radius of "
            "localisation with the states' coordinates if they are not in order along a line."
        )
    return size, reach


def _form(problem: Problem) -> Form:
    system = problem.system

    def draws(x: Any, t: Any, inputs: Any, params: Values) -> list[Any]:
        return [f(x, t, system.values(params, inputs)) if f else () for f in (system.prior, system.next)]

    if system not in _forms:
        args = np.zeros(system.dim), np.zeros(()), np.zeros(len(system.inputs)), problem.params
        priors, steps = degrees(lambda args: draws(*args), args)
        whole = [law for law in (*priors, *steps) if law.discrete and not isinstance(law, Point)]
        # Their draws choose between alternatives.
        chosen = [law for law in (*priors, *steps) if any(holds(law, kind) for kind in (Mixture, VonMises, Custom))]
        _forms[system] = Form(
            kinds_of(system, problem.params),
            counts=any(law is step for law in whole for step in steps),
            rough=any(np.max(leaf) > CONSTANT for leaf in jax.tree.leaves([whole, chosen])),
        )
    return _forms[system]


def _require_suitable(problem: Problem, form: Form) -> None:
    if form.counts:
        raise ModelError("The ensemble Kalman filter cannot keep states that are whole numbers. Use grid or particle.")
    require_drawable(problem)
    if form.rough and problem.roomy:
        raise ModelError(
            "The ensemble's draws from a mixture, an angle or a count jump as the parameters move, so its likelihood "
            "has no derivative to fit by. Use another method."
        )


def _frozen(problem: Problem, run: Run, report: Report) -> Run:
    """The same steps at every parameter value. A change in their number would change the noise."""
    assert isinstance(run.method, Ensemble)
    counts = report.extra.count[run.rows.gap > 0]
    aim = run.method.aim * (SLACK**2 if problem.roomy and problem.options.tol is None else SLACK)
    most = next(most for most in (31, 255, MOST_STEPS) if most >= counts.max())
    return replace(run, method=replace(run.method, counts=counts, substeps=most, aim=aim))


def _trouble(problem: Problem, run: Run, report: Report) -> str:
    """Why the members were lost. Raises `Undefined` if a formula is so at one of them, or on its way."""
    step = int(np.isnan(report.loglik).argmax())
    run, row = replace(run, smoothed=False), take(run.rows, step)

    def note(step: int) -> Any:
        chunk = next(run.in_order(problem.params, step))
        return take(chunk.notes, step - chunk.steps.start)

    X = note(step).forecast
    if arrived := np.isfinite(X).all():
        places = X
    elif row.first:
        X = np.asarray(run.method.prepare(problem.params).init(row).X)
        if np.isnan(X).any():
            return "The prior cannot be drawn: it does not exist, or has no mass in the states' range."
    else:
        X = note(step - 1).X
    if not arrived:
        places = np.concatenate([X.mean(0) + reach * (X - X.mean(0)) for reach in (1, 2, 8)])
    places = np.clip(places, problem.region.low, problem.region.high)
    if (undefined := np.asarray(_undefined(problem.system, arrived, problem.params, row, places))).any():
        raise Undefined(run.row_of(step), places[undefined.argmax()])
    if arrived:
        return "The update overflowed. Check the scale of this row, or use method particle."
    steps = "these substeps" if problem.options.substeps else f"{MOST_STEPS:,} steps"
    return f"A member explodes, or the dynamics are too fast to cross this gap accurately in {steps}."


@compiled(static_argnums=(0, 1))
def _undefined(system: System, reading: bool, params: Values, row: Rows, places: Any) -> Any:
    def at(x: Any) -> Any:
        if reading:
            return jnp.isnan(system.log_likelihood(x, row.t, system.values(params, row.inputs), row.y))
        args = x, row.t - row.gap, system.values(params, row.held)
        if system.next is not None:
            return jnp.stack([jnp.isnan(law.quantile(0.5)).any() for law in system.next(*args)]).any()
        return jnp.isnan(system.drift(*args)).any() | jnp.isnan(compact(system.diffusion)(*args)).any()

    return jax.vmap(at)(places)
