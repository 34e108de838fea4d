"""Seeded series that zakai and its peers both filter. Needs only NumPy, of any version."""

import numpy as np


def volatility(rows=1000):
    """Returns whose log-variance is a stationary AR(1) with mean -1, correlation 0.95 and innovation sd 0.25."""
    rng = np.random.default_rng(1)
    deviation, returns = 0.25 / np.sqrt(1 - 0.95**2) * rng.standard_normal(), np.empty(rows)
    for k, (innovation, shock) in enumerate(rng.standard_normal((rows, 2))):
        deviation = 0.95 * deviation + 0.25 * innovation
        returns[k] = np.exp((deviation - 1) / 2) * shock
    return returns


def well_drift(x):
    return 4 * x * (1 - x * x)


def double_well(rows=1000):
    """dx = 4x(1 - x²) dt + dW from N(0, 1) at t = 0, read with sd 0.5 at t = 0.1, 0.2, …"""
    rng = np.random.default_rng(2)
    x, readings = rng.standard_normal(), np.empty(rows)
    for k, (*kicks, error) in enumerate(rng.standard_normal((rows, 101)).tolist()):
        for kick in kicks:
            x += 0.001 * well_drift(x) + 0.001**0.5 * kick
        readings[k] = x + 0.5 * error
    return readings


def lorenz_drift(x):
    return np.array([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]])


LORENZ_START = np.array([1.5, -1.5, 25.0])


def lorenz(rows=100):
    """Lorenz-63 with unit noise from N(LORENZ_START, 2 I), every state read with sd 2 at t = 0, 0.05, …"""
    rng, h = np.random.default_rng(3), 0.005
    path = [LORENZ_START + 2**0.5 * rng.standard_normal(3)]
    for kick in rng.standard_normal((10_000, 3)):
        x, slopes = path[-1], [lorenz_drift(path[-1])]
        for reach in (h / 2, h / 2, h):
            slopes.append(lorenz_drift(x + reach * slopes[-1]))
        path.append(x + h / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) + h**0.5 * kick)
    return np.array(path[: 10 * rows : 10]) + 2 * rng.standard_normal((rows, 3))


def duffing_drift(x):
    return np.array([x[1], x[0] - x[0] * x[0] * x[0] - 0.5 * x[1]])


def duffing(rows=200):
    """Duffing's oscillator, 0.7 dW on its velocity, from N(0, I); its position read with sd 0.5 at t = 0, 0.2, …"""
    rng = np.random.default_rng(7)
    x, readings = rng.standard_normal(2), np.empty(rows)
    for k, (error, *kicks) in enumerate(rng.standard_normal((rows, 101))):
        readings[k] = x[0] + 0.5 * error
        for kick in kicks:
            x = x + 0.002 * duffing_drift(x) + [0, 0.7 * 0.002**0.5 * kick]
    return readings


def autoregression_law(dim):
    """A, and the stationary covariance, of x' = A x + N(0, 0.1 I)."""
    A = 0.9 * np.eye(dim) + 0.05 * np.eye(dim, k=1)
    return A, np.linalg.solve(np.eye(dim**2) - np.kron(A, A), 0.1 * np.eye(dim).ravel()).reshape(dim, dim)


def autoregression(dim, rows=100_000):
    """That chain, every state read with sd 0.5."""
    rng, (A, cov) = np.random.default_rng(5), autoregression_law(dim)
    path = [np.linalg.cholesky(cov) @ rng.standard_normal(dim)]
    for kick in rng.standard_normal((rows, dim)):
        path.append(A @ path[-1] + 0.1**0.5 * kick)
    return np.array(path[1:]) + 0.5 * rng.standard_normal((rows, dim))


def tracking(rows=200):
    """dx = v dt, dv = dW from N(0, I), x read with sd 1 at t = 1, 2, …; with the exact filter's means and sds."""
    rng, A, Q = np.random.default_rng(6), np.array([[1.0, 1], [0, 1]]), np.array([[1 / 3, 1 / 2], [1 / 2, 1]])
    x, mean, cov = rng.standard_normal(2), np.zeros(2), np.eye(2)
    readings, means, sds = np.empty(rows), np.empty((rows, 2)), np.empty((rows, 2))
    for k, draws in enumerate(rng.standard_normal((rows, 3))):
        x, mean, cov = A @ x + np.linalg.cholesky(Q) @ draws[:2], A @ mean, A @ cov @ A.T + Q
        readings[k], gain = x[0] + draws[2], cov[0] / (cov[0, 0] + 1)
        mean, cov = mean + gain * (readings[k] - mean[0]), cov - np.outer(gain, cov[0])
        means[k], sds[k] = mean, np.sqrt(cov.diagonal())
    return readings, means, sds


def wave(rows):
    """Times with three different gaps, and a slow wave with a rough pattern on it."""
    k = np.arange(rows)
    return k / 8 + k % 3 / 32, np.sin(k / 50) + (37 * k % 101 - 50) / 100


SENSOR_GAP, SENSOR_SD = 1e-3, 0.5


def sensor(rows):
    """Increments of dY = x dt + 0.5 dV on a double well, every 0.001."""
    x, path = 0.5, np.random.default_rng(6).standard_normal(rows)
    for k, z in enumerate(path):
        path[k] = x = x + SENSOR_GAP * well_drift(x) + SENSOR_GAP**0.5 * z
    return path * SENSOR_GAP + SENSOR_SD * SENSOR_GAP**0.5 * np.random.default_rng(7).standard_normal(rows)
