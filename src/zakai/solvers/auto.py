"""From a model and the user's keywords to a solver and its problem."""

from dataclasses import fields
from typing import Any

from zakai.core.problem import Problem, Purpose
from zakai.core.solver import Solver
from zakai.errors import ModelError
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.model.validation import check
from zakai.solvers import solver_class
from zakai.solvers.options import Options


def configured(name: str, options: Options, **more: Any) -> Solver:
    """The named method, with those of the options that it has a use for, and any `more` of its fields."""
    kind = solver_class(name)
    own = {field.name for field in fields(kind) if field.init} & vars(options).keys()
    return kind(**{key: getattr(options, key) for key in own} | more)


def choose(model: Model, options: Options, exacting: bool = False) -> Solver:
    """The solver to run. A `ModelError` says why the one asked for cannot. An `exacting` caller would rather a grid."""
    fk, solver = model.observed_at_rows().fk, options.method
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
    solver = choose(model, options, exacting=purpose in (Purpose.LIKELIHOOD, Purpose.OPTIMISE))
    check(model, table)
    tol = solver.default_tol(model.fk) if options.tol is None else float(options.tol)
    problem = Problem(model.fk, table, tol, purpose, strict=options.tol is not None)
    if options.method == "auto" and solver.name == "grid" and not (problem.likelihood_only or problem.continuous):
        fallback = None if problem.strict else configured("particle", options)
        slow = model.fk.dim == 3 and not options.exacting
        quicker = configured("particle", options, twisted_only=True) if slow else None
        solver = configured("grid", options, fallback=fallback, quicker=quicker)
    return solver, problem
