"""Plans for the Gaussian filters. Only time steps and quadrature are refined, and only if the user gave a tol."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zakai.engine import exact
from zakai.engine.paths import controlled_steps
from zakai.engine.plan import Attempt, Plan, Problem, Undefined
from zakai.engine.sweep import CHUNKS, Run, join, take
from zakai.engine.traits import Laws
from zakai.errors import ModelError
from zakai.laws import Censored, Custom, Stationary
from zakai.laws.named import holds
from zakai.methods.gaussian.filter import Gaussian, Projected
from zakai.methods.gaussian.motion import Motion
from zakai.methods.gaussian.regression import moments
from zakai.methods.gaussian.sensors import Sensors
from zakai.methods.grid.common import Region
from zakai.model.cache import cached, compiled
from zakai.model.structure import Structure
from zakai.model.system import System, Values
from zakai.numerics import cubature
from zakai.numerics.jaxprs import switches

ACCURACY, ROUGH = 1e-6, 1e-3
"""Of each step in sds, without a tol; and where that takes too many steps and the drift has a jump."""

FINEST = 1e-14

POINTS = (5, 8, 12, 18, 28)
"""In each panel of a matched update, from a rule that only checks to the finest."""

LIMITS = (32, 256, 2048, 2**20)
"""Steps in a gap. A gradient costs less to compile under a lower limit."""


def attempts(problem: Problem) -> Iterator[Attempt]:
    """For "ekf", "ukf", and "projection" on the Gaussian family."""
    name, region, params = problem.options.method, problem.region, problem.params
    if problem.structure.linear_gaussian and not (region.bounded | region.circles).any():
        yield from _as_kalman(problem)
        return
    _require_moments(problem)
    rows = controlled_steps(problem, 1e-7)

    def run(level: int, accuracy: float, checks: bool = False) -> Run:
        method = replace(_method(problem, level, checks), accuracy=np.float64(accuracy))
        size = max(problem.system.dim, len(problem.system.columns))
        longest = max((n for n in CHUNKS[:-1] if n * size**2 <= exact.CHUNK_ENTRIES), default=CHUNKS[0])
        return problem.run(method, rows, longest)

    def attempt(*runs: Run) -> Attempt:
        runs = tuple(_limited(run, params) for run in runs) if problem.repeated else runs
        plan = Plan(name, runs, (1.0, 0.0)[: len(runs)], [(1.0, -1.0)] * (len(runs) - 1), region.wrap)
        estimate = plan.estimate(params)
        return Attempt(plan, estimate, _trouble(problem, runs[0], estimate.loglik))

    if problem.options.tol is None:
        yield attempt(run(1, ROUGH if _may_slide(problem) else ACCURACY))
        return
    accuracy, level, before = min(problem.tol / 10, 1e-4), 1, np.inf
    for _ in range(6):
        yield (found := attempt(run(level, accuracy), run(level - 1, 10 * accuracy, checks=True)))
        miss, finer = problem.miss(found.estimate), _method(problem, level + 1) != _method(problem, level)
        if miss == np.inf or not (finer or (accuracy > FINEST and miss < before / 2)):
            return
        accuracy, level, before = max(accuracy / np.clip(3 * miss, 10, 1000), FINEST), level + 1, miss


def gaussian(problem: Problem) -> Gaussian:
    """The default filter, even for a linear model."""
    return _method(problem, 1)


def _method(problem: Problem, level: int, checks: bool = False) -> Gaussian:
    system, structure, region, name = problem.system, problem.structure, problem.region, problem.options.method
    rules = cubature.ladder(system.dim)
    rule = {"ekf": cubature.TANGENT, "ukf": cubature.UNSCENTED}.get(name, rules[min(level, len(rules) - 1)])
    wanted = name == "projection" and system.next is None and not (problem.repeated or checks)
    squares = cubature.positive(system.dim, rule) if wanted else None
    shapes = tuple((name, np.shape(value)) for name, value in problem.params.items())
    sensors = _sensors(system, structure, region, rule, shapes)
    sensors = replace(sensors, points=POINTS[min(level, len(POINTS) - 1)]) if sensors.blocks else sensors
    if structure.affine_transition and structure.affine_after_row and not region.bounded.any():
        rule = cubature.TANGENT
    motion = Motion(system, structure, region, rule, problem.options.substeps, LIMITS[-1], squares)
    return Gaussian(system=system, motion=motion, sensors=sensors)


def _as_kalman(problem: Problem) -> Iterator[Attempt]:
    """On a linear Gaussian model each of these filters is the Kalman filter, whose steps are exact."""
    name = problem.options.method
    for plan, estimate, trouble in exact.attempts(problem):
        first, *others = plan.runs
        if name == "projection" and not problem.repeated:
            first = replace(
                first, method=Projected(**{f.name: getattr(first.method, f.name) for f in fields(Projected)})
            )
        yield Attempt(replace(plan, name=name, runs=(first, *others)), estimate, trouble)


def _may_slide(problem: Problem) -> bool:
    """Whether the drift may jump in the state. A node that slides along a jump takes steps as short as their error."""
    if problem.system.next is not None or problem.structure.affine_drift:
        return False
    return _switches.eval_shape(problem.system, problem.params).size > 0


@compiled(static_argnums=0)
def _switches(system: System, params: Values) -> Any:
    values = dict(system.values(params, jnp.zeros(len(system.inputs))))
    return switches(system.drift)(jnp.zeros(system.dim), jnp.zeros(()), values)


@cached
def _sensors(system: System, structure: Structure, region: Region, rule: cubature.Rule, shapes: Any) -> Sensors:
    """Reading the observations' form takes longer than a pass over thousands of rows, and only shapes matter to it."""
    return Sensors.of(system, structure, region, {name: np.zeros(shape) for name, shape in shapes}, rule)


def _require_moments(problem: Problem) -> None:
    system, name, laws = problem.system, problem.options.method, Laws.of(problem.system, problem.params)

    def refuse(cause: str) -> ModelError:
        other = "the grid" if system.dim <= 3 else "particle"
        return ModelError(f"{name} needs the mean and covariance of {cause}. Use {other}, or another law.")

    if system.next is not None and not problem.structure.gaussian_steps:
        for law in laws.steps:
            if holds(law, Custom) or holds(law, Censored):
                raise refuse("the next state, and cannot find those of a Custom or Censored law")
    if problem.structure.gaussian_prior and not problem.region.bounded.any():
        return
    for law in laws.priors:
        if holds(law, Censored) or (holds(law, Custom) and (law.size > 1 or not isinstance(law, Custom))):
            raise refuse("the prior, and cannot find those of a Censored law, or of a joint or mixed Custom one")
        linear = problem.structure.affine_transition and not problem.region.bounded.any()
        if isinstance(law, Stationary) and system.dim > 1 and not linear:
            raise ModelError('With several states, prior = "stationary" needs linear dynamics without bounds.')


def _limited(run: Run, params: Any) -> Run:
    """The run under the lowest limit on steps that leaves the parameters room to move."""
    method: Any = run.method
    if method.exact or method.motion.substeps or method.system.next is not None:
        return run
    steps = max(chunk.notes.steps.max() for chunk in run.chunks(params, notes=True))
    most = next((limit for limit in LIMITS if limit >= 4 * steps), LIMITS[-1])
    return replace(run, method=replace(method, motion=replace(method.motion, most=most)))


def _trouble(problem: Problem, run: Run, loglik: np.ndarray) -> str:
    """Why the filter broke down, or else what limits its accuracy. Raises `Undefined` if a formula is to blame."""
    if not np.isnan(loglik).any():
        return "The time steps and the quadrature were refined as far as they go; the filter may be unstable here."
    system, method = problem.system, run.method
    assert isinstance(method, Gaussian)
    chunks = list(replace(run, smoothed=False).chunks(problem.params, notes=True))
    step = int(np.isnan(join([chunk.report.loglik for chunk in chunks])).argmax())
    notes, row = join([chunk.notes for chunk in chunks]), take(run.rows, step)
    note = take(notes, step)
    if note.steps >= method.motion.most:
        return f"The dynamics are too fast: this gap takes over {note.steps:,} steps. Check the units, or use the grid."
    moved = np.isfinite(note.predicted.mean).all() and np.isfinite(note.predicted.P.D).all()
    first = replace(method, params=problem.params).init(row).law if row.first else take(notes, step - 1)
    if not np.isfinite(first.mean).all():
        return "The prior has no mean and covariance, or the dynamics settle to none."
    law = note.predicted if moved else first
    spread = np.sqrt(law.P.D)[:, None] * law.P.T
    values = system.values(problem.params, row.inputs if moved else row.held)

    def sound(x: Any) -> Any:
        if moved:
            return ~jnp.isnan(system.log_likelihood(x, row.t, values, row.y))
        if system.next is not None:
            return ~sum(law._invalid().any() for law in system.next(x, row.t - row.gap, values)).astype(bool)  # type: ignore
        return ~jnp.isnan(sum(a.sum() for a in method.motion.coefficients(x, row.t - row.gap, values)))

    reach = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4])[:, None, None] * spread
    x = np.asarray(problem.region.clamp(law.mean + reach.reshape(-1, system.dim)))
    if not (defined := np.asarray(jax.jit(jax.vmap(sound))(x))).all():
        raise Undefined(run.row_of(step), x[defined.argmin()])
    if system.next is not None and not np.isfinite(moments(system.next(x[0], row.t, values))[1]).all():
        return "The law of the next state has no mean and covariance."
    fixed = "Take more substeps, or leave them to step control." if method.motion.substeps else ""
    return f"Its mean or covariance grew without bound, or reached states where a formula is undefined. {fixed}".strip()
