"""Laws given all rows, found with no recursion in the style of the package's: by brute force."""

import numpy as np
from linear import exact, exact_transition, mp, rounded

import zakai as zk
from zakai.laws import MultiNormal


def linear_model(F, C, H, R, m, P, u=None, **more):
    """dx = (F x + u) dt + C dW from N(m, P), and y = H x + N(0, R); with its matrices."""
    p = {name: np.array(a, float) for name, a in dict(F=F, C=C, H=H, R=R, m=m, P=P, u=u or [0] * len(m)).items()}
    blocks = MultiNormal(p["m"], p["P"]) if p["P"].any() else list(m)
    columns = tuple(f"y{i}" for i in range(len(H)))
    model = zk.Model(
        len(m),
        drift=lambda x, t, _: p["F"] @ x + p["u"],
        diffusion=lambda x, t, _: p["C"],
        prior=blocks,
        observations={columns: lambda x, t, _: MultiNormal(p["H"] @ x, p["R"])},
        **more,
    )
    return model, p


def joint_gaussian(p, t, y):
    """Mean (rows, states) and covariance (rows · states)² of the whole path given y, in 120 digits."""
    n, d = len(t), len(p["m"])
    mean, cov = mp.zeros(n * d, 1), mp.zeros(n * d)
    mean[:d, 0], cov[:d, :d] = exact(p["m"]), exact(p["P"])
    for k, gap in enumerate(np.diff(t), 1):
        A, shift, Q = exact_transition(p["F"], p["u"], p["C"], gap)
        old, new, past = slice(k * d - d, k * d), slice(k * d, k * d + d), slice(0, k * d)
        mean[new, 0], cov[new, new] = A * mean[old, 0] + shift, A * cov[old, old] * A.T + Q
        cov[new, past] = A * cov[old, past]
        cov[past, new] = cov[new, past].T
    seen = ~np.isnan(np.ravel(y))
    H, R = exact(np.kron(np.eye(n), p["H"])[seen]), exact(np.kron(np.eye(n), p["R"])[seen][:, seen])
    gain = cov * H.T * (H * cov * H.T + R) ** -1
    mean, cov = mean + gain * (exact(np.ravel(y)[seen]) - H * mean), cov - gain * H * cov
    return rounded(mean).reshape(n, d), rounded(cov)


def forward_backward(prior, step, likelihoods):
    """For a chain on finitely many states: each row's predicted and smoothed masses."""
    predicted, later = [prior / prior.sum()], [np.ones(len(prior))]
    for g, h in zip(likelihoods[:-1], likelihoods[:0:-1], strict=True):
        ahead, behind = (predicted[-1] * g) @ step, step @ (h * later[-1])
        predicted.append(ahead / ahead.sum())
        later.append(behind / behind.max())
    smoothed = np.array(predicted) * likelihoods * later[::-1]
    return np.array(predicted), smoothed / smoothed.sum(1, keepdims=True)


def double_well(gap, size=241):
    """Nodes, and the transition of dx = 4x(1 - x²) dt + dW between them, from Fourier derivatives."""
    from scipy.linalg import expm

    x, k = np.linspace(-2.6, 2.6, size, endpoint=False), 2 * np.pi * np.fft.fftfreq(size, 5.2 / size)
    drift, slope = 4 * x * (1 - x**2), 4 - 12 * x**2
    second = np.fft.ifft(-(k**2)[:, None] * np.fft.fft(np.eye(size), axis=0), axis=0).real
    potential = 2 * x**2 - x**4
    # The generator is similar to a symmetric operator, which needs no first derivative.
    symmetric = expm(gap * (second - np.diag(drift**2 + slope)) / 2)
    return x, np.maximum(symmetric * np.exp(potential - potential[:, None]), 0) * (abs(x) < 2.3)[:, None]
