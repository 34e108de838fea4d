"""Closed forms, for two laws of one family."""

from typing import Any

import numpy as np

from zakai.laws.continuous import Beta, Exponential, Gamma, LogNormal, Normal
from zakai.laws.discrete import Poisson
from zakai.laws.divergences.kinds import Kind
from zakai.laws.law import Law
from zakai.laws.multivariate import MultiNormal

FLAT = 1e-13
"""A correlation matrix has no variance along an eigenvector whose eigenvalue is below this."""


def standardised(p: Law, q: Law) -> tuple[np.ndarray, np.ndarray] | bool:
    """The means and sds of p's independent components, in coordinates where q is standard normal.

    False unless both laws are Gaussian or both log-normal, and True if they are Gaussians on different subspaces.
    """
    if isinstance(p, LogNormal) and isinstance(q, LogNormal):
        p, q = Normal(p.log_mean, p.log_sd), Normal(q.log_mean, q.log_sd)
    if isinstance(p, Normal) and isinstance(q, Normal):
        shift, ratio = np.broadcast_arrays(np.ravel((p.loc - q.loc) / q.scale), np.ravel(p.scale / q.scale))
        return shift, ratio
    if not (isinstance(p, Normal | MultiNormal) and isinstance(q, Normal | MultiNormal)):
        return False
    (root, _), (_, inverse) = roots = [square_root(covariance(law)) for law in (p, q)]
    shift = np.ravel(p.loc - q.loc)
    if root.shape[1] < p.size or len(inverse) < p.size:
        both = np.column_stack([root, shift])
        outside = abs(both - roots[1][0] @ inverse @ both).max(1)
        if root.shape[1] != len(inverse) or (outside > 1e-6 * np.ravel(q.sd) + 1e-14 * abs(q.loc)).any():
            return True
    axes, ratio, _ = np.linalg.svd(inverse @ root)
    return axes.T @ inverse @ shift, ratio


def covariance(law: Normal | MultiNormal) -> np.ndarray:
    return law.cov if isinstance(law, MultiNormal) else np.diag(np.ravel(law.sd) ** 2)


def square_root(cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """C with CCᵀ = cov and a column for each direction that has variance, and a left inverse of C."""
    sd = np.sqrt(np.diag(cov))
    per_sd = np.divide(1, sd, out=np.zeros(len(sd)), where=sd > 0)
    variances, axes = np.linalg.eigh(per_sd[:, None] * cov * per_sd)
    axes, scales = axes[:, variances > FLAT], np.sqrt(variances[variances > FLAT])
    return sd[:, None] * axes * scales, (per_sd[:, None] * axes / scales).T


def gaussian(name: str, shift: np.ndarray, ratio: np.ndarray) -> float:
    """Between independent Normal(shift, ratio) and the standard normal law."""
    excess = (ratio - 1) * (ratio + 1)
    if name == "kl":
        return float((shift**2 + np.maximum(excess - 2 * np.log(ratio), 0)).sum() / 2)
    if name == "hellinger":
        return float(-2 * np.expm1(-(np.log1p((ratio - 1) ** 2 / (2 * ratio)) / 2 + shift**2 / (8 + 4 * excess)).sum()))
    if name == "chi2":
        if (excess > 1 - 1e-15).any():
            return np.inf
        width = np.where(ratio > 0.5, np.log1p(-(excess**2)), 2 * np.log(ratio) + np.log1p(-excess))
        return float(np.expm1((shift**2 / (1 - excess) - width / 2).sum()))
    differ = abs(ratio - 1) > 4e-16 * len(ratio) * (len(ratio) > 1)
    # The shift along the components of equal variance is a shift along one direction.
    level = np.linalg.norm(shift[~differ])
    if not differ.any():
        return _crossing(float(level), 1.0)
    if differ.sum() == 1 and not level:
        return _crossing(shift[differ][0], ratio[differ][0])
    return _fourier(np.append(shift[differ], level), np.append(ratio[differ], 1))


def _crossing(shift: float, ratio: float) -> float:
    """Total variation on the line: twice the difference in mass between the points where the densities cross."""
    from scipy.special import erf

    if ratio == 1:
        return float(2 * erf(abs(shift) / 8**0.5))
    if ratio > 1:
        shift, ratio = shift / ratio, 1 / ratio
    # In the narrower law's own sd z, they cross where (1 - r²) z² - 2 r m z - (m² - 2 log r) = 0.
    a, b, c = (1 - ratio) * (1 + ratio), ratio * abs(shift), shift**2 - 2 * np.log(ratio)
    top = b + np.sqrt(b * b + a * c)
    z = np.array([-c / top, top / a])
    return float(abs(np.diff(erf(z / 2**0.5) - erf((abs(shift) + ratio * z) / 2**0.5))[0]))


def _fourier(shift: np.ndarray, ratio: np.ndarray) -> float:
    """Total variation from M(s) = ∫ pˢ q¹⁻ˢ, since ∫ min(p, q) = ∫ M(½ + iu) / (¼ + u²) du / 2π. Here 2u = sinh τ."""
    tau = (np.arange(48 * 128) + 0.5) / 128
    s = (1 + 1j * np.sinh(tau)) / 2
    log = np.zeros(len(s), complex)
    for m, r in zip(shift, ratio, strict=True):
        z = (1 - s) * ((r - 1) * (r + 1))
        spread = s + (1 - s) * r**2
        # NumPy's complex log1p loses small real parts.
        size = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
        log += (1 - s) * np.log(r) - (size + 1j * np.angle(spread)) / 2 - s * (1 - s) * m**2 / (2 * spread)
    return float(-np.expm1(log).real @ (1 / np.cosh(tau)) / (32 * np.pi))


def exponential(kind: Kind, p: Law, q: Law) -> float | None:
    """Within the gamma, beta and Poisson families, from the log-normaliser A. None where that would cancel."""
    p, q = (Gamma(1, law.rate) if isinstance(law, Exponential) else law for law in (p, q))
    if type(p) is not type(q) or not isinstance(p, Gamma | Beta | Poisson) or kind.name in ("tv", "f"):
        return None
    from scipy.special import betaln, digamma, gammaln

    def normaliser(a: Any) -> tuple[float, Any]:
        """A and its gradient at the natural parameters a."""
        if isinstance(p, Poisson):
            return np.exp(a[0]), np.exp(a)
        if a.min() <= 0:
            return np.inf, None
        if isinstance(p, Beta):
            return betaln(*a), digamma(a) - digamma(a.sum())
        return gammaln(a[0]) - a[0] * np.log(a[1]), np.array([digamma(a[0]) - np.log(a[1]), -a[0] / a[1]])

    a, b = (np.array([value for _, value in law.arguments()], float) for law in (p, q))
    if isinstance(p, Poisson):
        a, b = np.log(a), np.log(b)
    (A, slope), (B, _) = normaliser(a), normaliser(b)
    if kind.name == "kl":
        log = found = B - A - (b - a) @ slope
    elif kind.name == "hellinger":
        found = -2 * np.expm1(log := normaliser((a + b) / 2)[0] - (A + B) / 2)
    else:
        found = np.expm1(log := normaliser(2 * a - b)[0] - 2 * A + B)
    return float(found) if np.isfinite([*a, *b]).all() and abs(log) > 1e-5 * (1 + abs(A)) else None
