"""Plans for the projection filter: one run on nodes that resolve the law or, given a tol, ever shorter steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai import laws
from zakai.core.failures import Undefined
from zakai.core.kernel import StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.solver import Form
from zakai.errors import InputError, ModelError
from zakai.numerics import cubature
from zakai.numerics.extrapolation import to_zero
from zakai.numerics.trees import join
from zakai.solvers.gaussian.solver import GaussianSolver
from zakai.solvers.projection.families import Exponential, Family, General, Polynomials
from zakai.solvers.projection.kernel import MOST_STEPS, ROUGH, Account, ProjectionFilter
from zakai.solvers.projection.window import Rule
from zakai.transitions.simulate import PathSimulator, Scheme

NODES = {1: (64, 128, 256, 512), 2: (32, 48, 72, 108)}
"""Along a free axis. One with a wall has half as many again."""

STRIDE = {1: 0.4, 2: 0.8}
"""Rate × step × degree."""


LIMITS = (31, 255, 4095, 2**20)
"""Steps and pieces in a gap. A gradient costs less under a lower limit."""

GRAIN = 2e-3
"""The likelihood has slight kinks where steps or windows change. A fit that is told of this error measures its
curvature across many of them, rather than at one."""

ORDERS, MOST_HALVINGS = 3, 6


class Found(NamedTuple):
    run: Run
    info: StepInfo
    account: Account

    @property
    def failed(self) -> np.ndarray:
        return ~np.isfinite(self.info.loglik)


@dataclass(frozen=True, kw_only=True)
class Projection(GaussianSolver):
    """Brigo, Hanzon and LeGland's (1999). On the Gaussian family it is a Gaussian filter with accurate quadrature."""

    degree: int | None = None  # of the polynomial in the exponent
    family: Any = None  # "gaussian", "polynomial", or a `laws.Statistics` or `laws.Parametric`
    scheme: str = "weak2"

    name = "projection"
    title = "projection filter"
    form = Form.DENSITY
    measures_residual = True

    def rule(self, dim: int, level: int) -> cubature.Rule:
        rules = cubature.ladder(dim)
        return rules[min(level, len(rules) - 1)]

    def solutions(self, problem: Problem) -> Iterator[Solution]:
        family = _family(self, problem)
        return super().solutions(problem) if family is None else _solutions(self, problem, family)


def _solutions(options: Projection, problem: Problem, family: Family) -> Iterator[Solution]:
    dim = problem.fk.dim
    _require_suitable(problem, family)
    degree, rows = options.degree or 4, options.controlled_steps(problem, 1e-6)
    walled, known = problem.fk.space.bounded | problem.fk.space.periodic, dict[tuple[int, int], Found]()

    def find(level: int, parts: int) -> Found:
        if (level, parts) not in known:
            kernel = ProjectionFilter(
                fk=problem.fk,
                scheme=Scheme(options.scheme, options.substeps),
                family=family,
                rule=Rule(problem.fk.space, tuple(NODES[dim][level] * (2 + int(wall)) // 2 for wall in walled)),
                branching=degree // 2 + 1 if isinstance(family, Polynomials) else 5,
                most=max(LIMITS[-1], 2 * (options.substeps or 0)),
                repeated=problem.likelihood_only,
                stride=np.float64(STRIDE[dim] / degree),
                parts=None if options.tol is None else np.float64(parts),
                error_floor=np.float64(GRAIN / len(rows.t) if problem.optimised and options.tol is None else 0),
                negligible=np.float64(options.tol or 1e-4),
            )
            known[level, parts] = _found(problem, problem.run(kernel, rows, 512))
        return known[level, parts]

    level, finest = 0, len(NODES[dim]) - 1
    while level < finest - 1 and _unresolved(find(level, 1)):
        level += 1
    if options.tol is None or find(level, 1).failed.any():
        yield _solution(problem, [find(level, 1)], [1.0], [])
        return

    stepped, count = not problem.fk.discrete_time and not options.substeps, 2
    while True:
        # The nodes' error is taken at the longest steps. The steps' is what the shortest of them changed.
        parts = 2 ** np.arange(count if stepped else 1)[::-1][: ORDERS + 2]
        runs = [*(find(level, int(k)) for k in parts), find(level + 1, 1), find(level, 1)]
        nodes = np.append(0 * parts, [1, -1])
        value, checks = np.append(_extrapolation(parts), [0, 0]), [nodes]
        if stepped:
            checks.append(value - np.r_[0, _extrapolation(parts[1:]), 0, 0])
        yield _solution(problem, runs, value + nodes, checks)
        misses = [problem.error_ratio(_solution(problem, runs, value, [check]).estimate) for check in checks]
        if misses[0] > 0.5 and level + 1 < finest and misses[0] < np.inf:
            level += 1
        elif stepped and misses[0] < 1 and misses[1] < 16.0 ** (MOST_HALVINGS + 1 - count):
            count += 1
        else:
            return


def _extrapolation(parts: np.ndarray) -> np.ndarray:
    """The weights that remove the first powers of the step's length, from as many of the finest runs as that takes."""
    used = parts[: ORDERS + 1]
    return np.pad(to_zero(used, 1), (0, len(parts) - len(used)))


def _family(options: Projection, problem: Problem) -> Family | None:
    """None for the Gaussian one, which holds the law of a linear Gaussian model too."""
    dim, space = problem.fk.dim, problem.fk.space
    if options.family == "gaussian" or options.degree == 2 or (dim > 2 and not (options.degree or options.family)):
        return None
    if isinstance(options.family, laws.Statistics | laws.Parametric):
        return Exponential(options.family) if isinstance(options.family, laws.Statistics) else General(options.family)
    if problem.fk.structure.linear_gaussian and not (space.bounded | space.periodic).any():
        return None
    return Polynomials(dim, options.degree or 4)


def _require_suitable(problem: Problem, family: Family) -> None:
    system = problem.fk.system
    if system.dim > 2:
        raise InputError(
            f"The model has {system.dim} states, and beyond two the only family is the Gaussian: degree 2."
        )
    if problem.smoothed:
        raise InputError(
            "A projected law holds too little of its tails for later rows to reweight it, so only the Gaussian family "
            "can smooth. Give degree 2, or use the grid."
        )
    x, found = np.ones(system.dim), problem.fk.law_shapes
    if any(law.discrete and not isinstance(law, laws.Point) for law in (*found.priors, *found.steps)):
        raise ModelError("A family of densities cannot hold states that are whole numbers. Use the grid, or degree 2.")
    PathSimulator(problem.fk).require_drawable()
    try:
        if isinstance(family, General):
            jax.eval_shape(lambda x: family.logs(jax.numpy.asarray(family.given.start(x, x)), x[:, None], None), x)
        elif isinstance(family, Exponential):
            jax.eval_shape(lambda x: family.scores(None, x[:, None], None)[0], x)
    except Exception as error:
        raise InputError(f"The family's functions raised {type(error).__name__}: {error}") from error


def _found(problem: Problem, run: Run) -> Found:
    chunks = list(run.chunks(problem.params, snapshots=True))
    return Found(run, *join([(chunk.info, chunk.snapshots.account) for chunk in chunks]))


def _unresolved(found: Found) -> bool:
    failed = found.failed
    roughness = found.account.roughness[: failed.argmax() + 1 if failed.any() else None]
    return bool((roughness > ROUGH).any() and found.account.steps.max() < MOST_STEPS)


def _solution(problem: Problem, runs: list[Found], value: Any, checks: Any) -> Solution:
    failure_reason = (
        "The time steps and the quadrature were refined as far as they go: a looser tol, or none, gives a result."
    )
    if broken := next((found for found in runs if found.failed.any()), None):
        runs, value, checks, failure_reason = [broken], [1.0], [], _failure_reason(problem, broken)
    limited = (_limited(found) if problem.likelihood_only else found.run for found in runs)
    plan = Plan(tuple(limited), value, checks, problem.fk.space.wrap)
    return Solution(plan, plan.combine([found.info for found in runs]), failure_reason)


def _limited(found: Found) -> Run:
    """The run under the lowest limit on steps that leaves the parameters room to move."""
    kernel: Any = found.run.kernel
    most = next((limit for limit in LIMITS if limit >= 3 * found.account.steps.max()), kernel.most)
    return replace(found.run, kernel=replace(kernel, most=most))


def _failure_reason(problem: Problem, found: Found) -> str:
    """Why a run failed. Raises `Undefined` if a formula is to blame."""
    step, kernel = int(found.failed.argmax()), found.run.kernel
    account = Account(*(field[step] for field in found.account))
    assert isinstance(kernel, ProjectionFilter)
    if account.steps >= MOST_STEPS and not kernel.scheme.substeps:
        return f"The SDE explodes, or is too fast to cross this gap in {MOST_STEPS:,} steps. Check the units of time."
    if account.lost > kernel.negligible:
        if abs(account.lost_at).max() > 1e10 * (1 + abs(found.info.mean[: max(step, 1)]).min()):
            return "The SDE explodes."
        raise Undefined(found.run.row_of(step), account.lost_at)
    if isinstance(kernel.family, Polynomials):
        return "The law does not exist, or no density of the family fits it. Use the grid."
    return "No density of the family fits the law. It must be finite on the states' whole range, and able to follow it."
