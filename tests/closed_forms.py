"""Filters that are known exactly. Each returns the log-likelihood, and every row's mean and sd."""

import numpy as np
from scipy import linalg, special, stats


def kalman(F, C, H, R, mean, cov, gaps, y):
    """dx = F x dt + C dW, y = H x + N(0, R). Gives every row's mean and covariance."""
    F, C, H, R, cov = map(np.atleast_2d, (F, C, H, R, cov))
    mean, d, loglik, means, covs = np.atleast_1d(mean), len(F), 0.0, [], []
    for gap, reading in zip(gaps, np.reshape(y, (len(gaps), -1)), strict=True):
        block = linalg.expm(gap * np.block([[F, C @ C.T], [0 * F, -F.T]]))
        A = block[:d, :d]
        mean, cov = A @ mean, A @ cov @ A.T + block[:d, d:] @ A.T
        if not np.isnan(reading).any():
            S = H @ cov @ H.T + R
            gain = np.linalg.solve(S, H @ cov).T
            loglik += stats.multivariate_normal.logpdf(reading, H @ mean, S)
            keep = np.eye(d) - gain @ H
            mean, cov = mean + gain @ (reading - H @ mean), keep @ cov @ keep.T + gain @ R @ gain.T
        means.append(mean)
        covs.append(cov)
    return loglik, np.array(means), np.array(covs)


def benes(s, a, r, gaps, y):
    """dx = s² a tanh(a x) dt + s dW from a density ∝ cosh(a x) N(0, 1), y ~ N(x, r²)."""
    m, P, loglik, rows = 0.0, 1.0, 0.0, []
    for gap, reading in zip(gaps, y, strict=True):
        m0, P0 = m, P + s**2 * gap
        m, P = m0 + P0 / (P0 + r**2) * (reading - m0), P0 * r**2 / (P0 + r**2)
        loglik += stats.norm.logpdf(reading, m0, np.sqrt(P0 + r**2)) + a**2 * (P - P0) / 2
        loglik += np.logaddexp(a * m, -a * m) - np.logaddexp(a * m0, -a * m0)
        rows.append((m + a * P * np.tanh(a * m), np.sqrt(P + (a * P / np.cosh(a * m)) ** 2)))
    return loglik, *np.transpose(rows)


def cir_poisson(k, theta, s, rate, gaps, y):
    """A stationary Cox–Ingersoll–Ross state under Poisson(rate x): the filter is a mixture of Gamma(α + j, r)."""
    alpha, beta = 2 * k * theta / s**2, 2 * k / s**2
    weights, r, loglik, rows = np.ones(1), beta, 0.0, []
    for gap, count in zip(gaps, np.asarray(y, int), strict=True):
        decay, j = np.exp(-k * gap), np.arange(len(weights))
        later = beta * r / (r * (1 - decay) + beta * decay)
        weights = stats.binom.pmf(j[:, None], j, min(decay * later / r, 1)) @ weights
        weights = weights * stats.nbinom.pmf(count, alpha + j, later / (later + rate))
        loglik += np.log(weights.sum())
        weights, r = np.pad(weights / weights.sum(), (count, 0)), later + rate
        shape = alpha + np.arange(len(weights))
        mean = weights @ shape / r
        rows.append((mean, np.sqrt(weights @ (shape * (shape + 1)) / r**2 - mean**2)))
    return loglik, *np.transpose(rows)


def by_quadrature(x, dx, prior, kernel, likelihoods):
    """Any filter whose transition density is known: kernel(k)[i, j] is that from x[i] to x[j] before row k."""
    masses, loglik, rows = prior * dx / (prior * dx).sum(), 0.0, []
    for k, likelihood in enumerate(likelihoods):
        masses = (masses @ kernel(k) * dx if k else masses) * likelihood
        loglik += np.log(masses.sum())
        masses = masses / masses.sum()
        rows.append((masses @ x, np.sqrt(masses @ (x - masses @ x) ** 2)))
    return loglik, *np.transpose(rows)


def gauss_panels(edges, points=60):
    nodes, weights = special.roots_legendre(points)
    edges = np.sort(edges)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


def assert_within(result, truth, tol, slack=0.0):
    """The promise: the estimate covers the true error and meets tol, as do all the moments."""
    loglik, mean, sd = truth
    mean, sd = np.reshape(mean, result.mean.shape), np.reshape(sd, result.mean.shape)
    rounding = 1e-12 * abs(loglik)
    assert abs(result.loglik - loglik) <= result.loglik_error + rounding + slack
    assert result.loglik_error <= tol + rounding
    assert (abs(result.mean - mean) <= (tol + slack) * sd + 1e-12 * abs(mean)).all()
    assert (abs(result.sd - sd) <= (tol + slack) * sd + 1e-12 * abs(mean)).all()
