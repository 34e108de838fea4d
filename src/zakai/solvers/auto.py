"""From a model and the user's keywords to a solver and its problem."""

from dataclasses import fields, replace

from zakai.core.problem import Problem, Purpose
from zakai.core.solve import observed_at_rows
from zakai.core.solver import Solver
from zakai.errors import ModelError
from zakai.model import continuous_observation
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.model.validation import check
from zakai.solvers import solver_class
from zakai.solvers.options import Options


def configured(name: str, options: Options) -> Solver:
    """The named method, with those of the options that it has a use for."""
    kind = solver_class(name)
    own = {field.name for field in fields(kind) if field.init} & vars(options).keys()
    return kind(**{key: getattr(options, key) for key in own})


def choose(model: Model, options: Options, exacting: bool = False) -> Solver:
    """The solver to run. A `ModelError` says why the one asked for cannot. An `exacting` caller would rather a grid."""
    fk, solver = observed_at_rows(model).fk, options.method
    if not isinstance(solver, Solver):
        solver = configured(_best(fk, exacting or options.exacting) if solver == "auto" else solver, options)
    if reason := solver.refusal(fk):
        raise ModelError(f"{model.source}: {reason}")
    return solver


def _best(fk: FeynmanKac, exacting: bool) -> str:
    if fk.linear_gaussian:
        return "kalman"
    if fk.dim > 3:
        return "particle"
    from zakai.solvers.grid.traits import wants_particles

    return "particle" if wants_particles(fk, exacting) else "grid"


def pose(model: Model, table: Table, options: Options, purpose: Purpose = Purpose.FILTER) -> tuple[Solver, Problem]:
    """Choose the solver, check the data against the model, and state them as its problem."""
    repeated = purpose in (Purpose.LIKELIHOOD, Purpose.OPTIMISE)
    solver, fk = choose(model, options, exacting=repeated), model.fk
    check(model, table)
    free = options.method == "auto" and options.tol is None and not repeated
    if free and solver.name == "grid" and not continuous_observation.columns(model.system, model.values).any():
        solver = replace(solver, fallback=configured("particle", options))  # type: ignore[call-arg]
    tol = solver.default_tol(fk) if options.tol is None else float(options.tol)
    return solver, Problem(fk, table, tol, purpose, strict=options.tol is not None)
