"""Divergences between two laws: ∫ q f(p/q) for a convex f, with f'(∞) times the mass of p where q has none."""

from typing import Any

import numpy as np

from zakai.errors import InputError
from zakai.laws.continuous import Normal
from zakai.laws.discrete import Point
from zakai.laws.divergences import closed, sums
from zakai.laws.divergences.kinds import Kind, read_kind
from zakai.laws.divergences.sums import Found
from zakai.laws.divergences.views import Wrapped, view
from zakai.laws.law import Law
from zakai.laws.multivariate import MultiNormal
from zakai.laws.named import Scalar

__all__ = ["Found", "between", "read_kind"]


def between(p: Law, q: Law, kind: Any, periods: Any = np.inf) -> Found:
    """The divergence of p from q, and an estimate of its error. States with a finite period are angles."""
    kind = read_kind(kind)
    if p.size != q.size:
        raise InputError(f"The laws are of {p.size} and {q.size} numbers: a divergence needs two laws of one size.")
    with np.errstate(all="ignore"):
        value, error = _between(kind, p, q, np.broadcast_to(periods, p.size))
    if kind.name == "hellinger":
        distance = min(value, 2) ** 0.5
        return Found(distance, min(value + error, 2 + error) ** 0.5 - distance)
    return Found((min(value, 2.0) if kind.name == "tv" else value) + kind.offset, error)


def _between(kind: Kind, p: Law, q: Law, periods: np.ndarray) -> Found:
    circles = bool(np.isfinite(periods).any())
    p, q = _point_if_known(p), _point_if_known(q)
    if isinstance(p, Point) and isinstance(q, Point):
        same = np.allclose(p.value, q.value, rtol=1e-12, atol=0)  # two filters may round a known state differently
        return Found(0.0 if same else kind.apart(), 0.0)
    if not circles and (standard := closed.standardised(p, q)):
        if standard is True:
            return Found(kind.apart(), 0.0)
        if kind.name != "f" or not len(standard[0]):
            return Found(closed.gaussian(kind.name, *standard), 0.0)
        p, q = Normal(*standard), Normal(0 * standard[0], 1.0)
    if p.size == 1:
        p, q = (law.marginal(0) if law.shape else law for law in (p, q))
        if (value := closed.exponential(kind, p, q)) is not None:
            return Found(value, 0.0)
    elif isinstance(p, Scalar) and isinstance(q, Scalar) and kind.name not in ("tv", "f"):
        parts = [_between(kind, p.marginal(i), q.marginal(i), periods[i : i + 1]) for i in range(p.size)]
        return _independent(kind.name, *np.array(parts).T)
    views = [view(p), view(q)]
    if any(isinstance(seen.law, Point) or seen.flat for seen in views) and not (views[0].law.discrete and q.discrete):
        if all(seen.flat for seen in views):
            return Found(0.0, np.inf)
        if not all(isinstance(seen.law, Point) for seen in views):
            return Found(kind.apart(), 0.0)
    if views[0].law.discrete != views[1].law.discrete:
        raise InputError(
            "One law has a density and the other is discrete, as counts and particles are. No set has mass under "
            "both, so a divergence says nothing: compare their moments or quantiles."
        )
    if views[0].law.discrete:
        return sums.on_counts(kind, *views)
    if circles:
        views = [Wrapped(seen.law, seen, periods) if seen.period == np.inf else seen for seen in views]
    return (sums.on_line if p.size == 1 else sums.in_space)(kind, *views)


def _point_if_known(law: Law) -> Law:
    """A Gaussian of no spread is a point."""
    return Point(law.loc) if isinstance(law, Normal | MultiNormal) and not np.any(law.sd) else law


def _independent(name: str, values: np.ndarray, errors: np.ndarray) -> Found:
    """KL adds over independent components, and 1 + χ² and 1 - H²/2 multiply."""
    scale = {"kl": 0.0, "chi2": 1.0, "hellinger": -0.5}[name]
    value = np.expm1(np.log1p(np.maximum(scale * values, -1)).sum()) / scale if scale else values.sum()
    return Found(float(value), float(errors.sum() * (1 + value if scale > 0 and value < np.inf else 1)))
