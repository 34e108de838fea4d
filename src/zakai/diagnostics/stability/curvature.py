"""The hypotheses of the convexity theorem, proven from the model's own functions (see docs/stability.md).

Let z have noise of constant covariance a, and the drift b = a ∇U. By Girsanov's theorem the law of its path is Wiener's
times exp(U at the end - ∫ V dt), where V = ½ (bᵀa⁻¹b + div b) + ∂U/∂t. The theorem needs lower bounds on the curvatures
of V, of -U and of minus each row's log-likelihood.
"""

import math
from itertools import accumulate

import numpy as np
from jax import Array

from zakai.diagnostics.stability import likelihoods
from zakai.diagnostics.stability.comparison_model import ComparisonModel
from zakai.diagnostics.stability.symbolic import SymbolicModel
from zakai.model.table import Steps
from zakai.numerics.proofs.algebra import Unprovable, Variable
from zakai.numerics.proofs.exact import each, factorise, inverse
from zakai.numerics.proofs.least import least

CUBES = (1e1, 1e4, 1e12)
"""Half-widths of the cubes in which a zero of the drift is sought."""


def diffusion_curvatures(model: SymbolicModel, continuous: list[bool]) -> tuple[ComparisonModel, bool]:
    """Lower bounds over all of space and the schedule's times and inputs; and whether U is shown to have a maximum.

    `continuous` says of each observation law whether it is of a continuous record.
    """
    b = model.b
    with model.checking("gradient drift"):
        jacobian = model.jacobian(b)
        hessian_of_U = model.precision @ jacobian
        pairs = zip(hessian_of_U.flat, hessian_of_U.T.flat, strict=True)
        if any(u - v and u.expanded() - v.expanded() for u, v in pairs):
            raise Unprovable("the drift is not the noise's covariance times a gradient")
    with model.checking("smooth potential"):
        hessian = model.hessian((b @ model.precision @ b + np.trace(jacobian)) / 2)
        hessian = hessian + each(lambda u: u.derivative(model.t), hessian_of_U)
    if any(continuous):
        with model.checking("linear continuous observation"):
            hessian = hessian + _continuous_information(model, continuous)
    model.time_dependent |= any(u.depends([model.t]) for u in (*b, *hessian.flat))

    potential = model.curvature(hessian)
    terminal = model.curvature(-hessian_of_U, enough=0.0)
    bounded = terminal >= 0 and not model.time_dependent and _drift_has_zero(model)
    if bounded:
        model.checks["A.1"] = "holds"
    elif terminal >= 0:
        model.checks["A.1"] = "log φ is concave, but φ is not shown to be bounded and constant in time"
    else:
        model.checks["A.1"] = f"not shown: the curvature of -log φ is only above {terminal:.6g}"
    model.checks["A.2"] = f"{'holds' if potential > 0 else 'not shown'}: κ² ≥ {2 * potential:.9g}"
    return ComparisonModel(potential, terminal), bounded


def chain_curvatures(model: SymbolicModel, continuous: list[bool]) -> ComparisonModel:
    """For a linear chain x' = A x + noise: bounds on the singular values of A, in units of the noise."""
    if any(continuous):
        raise Unprovable("a chain is observed continuously")
    A = model.jacobian(model.b)
    square = A.T @ model.precision @ A
    smallest = max(model.curvature(square), 0) ** 0.5
    largest = max(-model.curvature(-square), 0) ** 0.5
    return ComparisonModel(0.0, 0.0, (smallest, largest))


def information(model: SymbolicModel, continuous: list[bool]) -> np.ndarray:
    """J (rows,): a lower bound on the curvature of minus the log-likelihood of each row's discrete observations."""
    cells = _cells_by_law(model)
    total = np.zeros(len(cells[0]) if cells else 1)
    hessians = []
    all_observed = np.ones(len(total), bool)
    for index, y in enumerate(cells):
        if continuous[index] or np.isnan(y).all():
            continue
        hessian, J = _observation_curvature(model, index, y)
        observed = ~np.isnan(y).any(1)
        total += J * observed
        all_observed &= observed
        hessians.append(hessian)
    if len(hessians) > 1:  # together they may see directions that none sees alone
        total = np.where(all_observed, np.maximum(total, model.curvature(np.sum(hessians, 0))), total)
    return total


def _observation_curvature(model: SymbolicModel, index: int, y: np.ndarray) -> tuple[np.ndarray, float]:
    """For one observation law, whose cells are y (rows, columns): a bound on its Hessian, and that one's curvature."""
    name = f"likelihood of {', '.join(model.fk.column_groups[index])}"
    missing = np.isnan(y)
    partly_missing = bool((missing.any(1) & ~missing.all(1)).any())
    with model.checking(name):
        # A bound for all possible observations is the better result. Failing that, for those in the table's range.
        for within in (None, y) if model.schedule.given else (None,):
            hessian = likelihoods.hessian(model, index, within, partly_missing)
            J = model.curvature(hessian)
            if -math.inf < J:
                break
        if -math.inf == J or J < 0 and model.fk.discrete_time:
            raise Unprovable(f"the {name} is not shown to be log-concave")
    verdict = "log-concave" if J >= 0 else "not shown to be log-concave"
    caveat = "" if within is None else " for readings within the table's range"
    model.checks[name] = f"{verdict}: curvature ≥ {J:.6g}{caveat}"
    return hessian, J


def _continuous_information(model: SymbolicModel, continuous: list[bool]) -> np.ndarray:
    """Σ Gᵀ R⁻¹ G over the records dy = G z dt + R^½ dV that have no holes."""
    rows = model.schedule.rows
    total = np.zeros((model.fk.dim, model.fk.dim), object)
    for index, y in enumerate(_cells_by_law(model)):
        if not continuous[index]:
            continue

        def rate_and_cov(step: Steps, x: Array, index: int = index) -> tuple[Array, Array]:
            law = model.fk.observation_law(index, step, x)
            return law.rate, law.cov  # type: ignore[attr-defined]

        h, R = model.read(rate_and_cov)
        G = model.jacobian(h)
        if any(u.depends(model.z) for u in (*G.flat, *R.flat)):
            raise Unprovable("a continuous observation is not linear in the state")
        if not np.isnan(y if rows is None else y[~rows.starts_series]).any():
            total = total + G.T @ inverse(*factorise(R)) @ G
    return total


def _drift_has_zero(model: SymbolicModel) -> bool:
    """At the origin, as a linear map, or within a cube that it points into (the Poincaré–Miranda theorem)."""
    origin = dict.fromkeys(model.z, 0)
    intercept = each(lambda u: u.substitute(origin), model.b)
    if not any(intercept):
        return True
    augmented = np.column_stack([model.jacobian(model.b), intercept])
    if all(u.constant is not None for u in augmented.flat):
        numbers = each(lambda u: u.constant, augmented).astype(float)
        return np.linalg.matrix_rank(numbers[:, :-1]) == np.linalg.matrix_rank(numbers)
    for radius in CUBES:
        cube = {z: Variable(z.name, -radius, radius) for z in model.z}
        inward_on_faces = (
            (-side * u).substitute(cube | {z: side * radius})
            for u, z in zip(model.b, model.z, strict=True)
            for side in (-1, 1)
        )
        if all(least(inward).bound >= 0 for inward in inward_on_faces):
            return True
    return False


def _cells_by_law(model: SymbolicModel) -> list[np.ndarray]:
    """Each observation law's columns of the schedule, (rows, columns)."""
    rows = model.schedule.rows
    y = np.ones((1, len(model.fk.columns))) if rows is None else rows.y
    return np.split(y, list(accumulate(map(len, model.fk.column_groups))), 1)[:-1]
