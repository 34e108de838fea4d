"""How far one law is from another, and one result from another at each row."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import zakai.laws.on_grid.density  # noqa: F401 (it registers the grids' laws)
from zakai.errors import AccuracyError, InputError
from zakai.inference.result import Result
from zakai.laws import Law, MultiNormal
from zakai.laws.divergences import Found, between, read_kind
from zakai.laws.on_grid.law import Atoms
from zakai.numerics.precision import float64

UNRESOLVED = (
    "depends on tails or features that cannot be resolved, such as mass of one law beyond the other's grid. "
    'The "hellinger" and "tv" distances ask less of the tails, and a smaller tol makes a grid reach further.'
)


@float64
def divergence(p: Law | Result, q: Law | Result, kind: str | Callable[[Any], Any] = "kl") -> Any:
    """The divergence of p from q.

    Args:
        p: A law, or a result.
        q: Another law of the same size, or another result at the same times.
        kind: "kl" for ∫ p log(p/q), "tv" for ∫ |p - q| in [0, 2], "hellinger" for ‖√p - √q‖ in [0, √2], "chi2" for
            ∫ p²/q - 1, or a convex function f for ∫ q f(p/q).

    Returns:
        A float for two laws, and an array (rows,) for two results.

    Raises:
        AccuracyError: If a value cannot be resolved.
    """
    if isinstance(p, Result) and isinstance(q, Result):
        values, errors = by_row(p, q, kind)
        if not (good := resolved(values, errors, kind)).all():
            raise AccuracyError(
                f"{p.table.where(int(np.argmin(good)))}: at {np.count_nonzero(~good)} of {len(good)} rows, first here, "
                f"the divergence {UNRESOLVED}",
                np.where(good, values, np.nan),
            )
        return values
    if not (isinstance(p, Law) and isinstance(q, Law)):
        raise InputError(
            f"divergence takes two laws or two results, not a {type(p).__name__} and a {type(q).__name__}. "
            "result.law(row) is the law at one row."
        )
    for law in (p, q):
        _require_valid(law)
    value, error = between(_plain(p), _plain(q), kind)
    if not resolved(value, error, kind):
        raise AccuracyError(f"The divergence {UNRESOLVED} Each density must also integrate to 1.")
    return value


@float64
def by_row(p: Result, q: Result, kind: Any, rows: Iterable[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The divergence at these rows, in increasing order, and an estimate of its error. No value is refused."""
    if len(p.table) != len(q.table) or not np.array_equal(p.times, q.times):
        raise InputError("The two results are not at the same times: filter the same data with both.")
    if len(p.states) != len(q.states) or (p.states != q.states and set(p.states) == set(q.states)):
        raise InputError(f"The results' states are {p.states} and {q.states}: they must match, in order.")
    if p.solver.monte_carlo or q.solver.monte_carlo:
        raise InputError("Particles have no density, so no divergence. Compare the results' means or quantiles.")
    kind, periods = read_kind(kind), p.model.system.space(p.model.values).period
    picked = range(len(p.table)) if rows is None else rows
    found: list[Found] = [between(_plain(p.law(row)), _plain(q.law(row)), kind, periods) for row in picked]
    values, errors = np.reshape(found, (-1, 2)).T
    return values, errors


def resolved(value: Any, error: Any, kind: Any) -> Any:
    """Whether the estimated error is within 2% of the value, or negligible on the divergence's own scale."""
    negligible = {"hellinger": 0.02, "tv": 0.01}.get(kind if isinstance(kind, str) else "", 1e-4)
    return np.isfinite(error) & (error <= 0.02 * abs(value) + negligible)


def _plain(law: Law) -> Law:
    """An ensemble's density is the Gaussian of its members."""
    if not isinstance(law, Atoms) or law.discrete:
        return law
    # Measured from one member, so that equal members have no spread at all, not even by rounding.
    offsets = law.nodes - law.nodes[0]
    if law.size >= len(law.nodes) and offsets.any():
        raise InputError("An ensemble has no density unless it has more members than states.")
    return MultiNormal(np.ravel(law.nodes[0] + offsets.mean(0)), np.atleast_2d(np.cov(offsets.T)))


def _require_valid(law: Law) -> None:
    for name, value in law.arguments():
        if np.isnan(value).any():
            raise InputError(f"{name} is NaN")
    for text, found in law.faults():
        # A Gaussian on a subspace is a law, though it has no density.
        if np.any(found) and not (text.endswith("MultiNormal is not positive definite") and _semidefinite(law)):
            raise InputError(text)


def _semidefinite(law: Any) -> bool:
    scales = np.sqrt(abs(np.diag(law.cov))) + 1e-150
    return bool(np.linalg.eigvalsh(law.cov / scales / scales[:, None])[0] > -1e-9)
