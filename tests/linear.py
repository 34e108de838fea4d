"""Linear Gaussian models for tests, and their exact answers in 120 digits."""

import jax.numpy as jnp
import mpmath
import numpy as np

from zakai.laws import MultiNormal, Normal
from zakai.model.system import Observation, System
from zakai.model.table import Steps, Table

mp = mpmath.mp.clone()
mp.dps = 120


def system(dim=1, **parts):
    """A model with the given parts; by default a standard normal state at rest, read with sd 1."""
    defaults = dict(
        states=tuple(f"x{i}" for i in range(dim)),
        inputs=(),
        drift=lambda x, t, p: jnp.zeros(dim),
        diffusion=lambda x, t, p: jnp.zeros((dim, 1)),
        prior=lambda x, t, p: (Normal(0.0, 1.0),) * dim,
        next=None,
        after_row=None,
        observations=(Observation(("y",), lambda x, t, p: Normal(x[0], 1.0)),),
        limits=lambda p: (np.full(dim, -np.inf), np.full(dim, np.inf), np.full(dim, np.inf)),
    )
    return System(**defaults | parts)


def general(dim, columns):
    """dx = (F x + u) dt + C dW from N(m, P), and y = H x + c + N(0, R); all of these are parameters."""
    names = tuple(f"y{i}" for i in range(columns))
    return system(
        dim,
        drift=lambda x, t, p: p["F"] @ x + p["u"],
        diffusion=lambda x, t, p: p["C"],
        prior=lambda x, t, p: (MultiNormal(p["m"], p["P"]),),
        observations=(Observation(names, lambda x, t, p: MultiNormal(p["H"] @ x + p["c"], p["R"])),),
    )


def table(t, y=None, start=None, inputs=None, first=(0,)):
    t, n = np.asarray(t, float), len(t)
    y = np.full((n, 1), np.nan) if y is None else np.asarray(y, float).reshape(n, -1)
    inputs = np.zeros((n, 0)) if inputs is None else np.asarray(inputs, float).reshape(n, -1)
    opens = np.isin(np.arange(n), first)
    gap = np.where(opens, 0 if start is None else t - start, np.diff(t, prepend=0))
    rows = Steps(t, gap, opens, opens.copy(), np.ones(n, bool), y, inputs, inputs[np.arange(n) - ~opens])
    return Table("data", rows, "t", t, np.arange(1, n + 1))


def exact(a):
    return mp.matrix(np.asarray(a, float).tolist())


def rounded(a):
    return np.array(a.tolist(), float)


def exact_transition(F, u, C, gap):
    """Van Loan's block exponential over a short time, then doubled."""
    d, halvings = len(u), max(0, int(np.log2(np.abs(F).sum() * gap + 1e-300)) + 1)
    block = mp.zeros(2 * d + 1)
    block[:d, :d], block[:d, 2 * d] = exact(F), exact(u)
    block[:d, d : 2 * d], block[d : 2 * d, d : 2 * d] = exact(C) * exact(C).T, -exact(F).T
    M = mp.expm(block * gap / 2**halvings)
    A, shift, Q = M[:d, :d], M[:d, 2 * d], M[:d, d : 2 * d] * M[:d, :d].T
    for _ in range(halvings):
        A, shift, Q = A * A, A * shift + shift, A * Q * A.T + Q
    return A, shift, Q


def exact_filter(p, rows):
    """The textbook Kalman filter for `general`: the log-likelihood, and each row's mean and sd."""
    moves = {gap: exact_transition(p["F"], p["u"], p["C"], gap) for gap in set(rows.dt.tolist())}
    m, P, loglik, means, sds = exact(p["m"]), exact(p["P"]), 0, [], []
    for gap, y in zip(rows.dt, rows.y, strict=True):
        A, shift, Q = moves[gap]
        m, P = A * m + shift, A * P * A.T + Q
        if (seen := ~np.isnan(y)).any():
            H = exact(p["H"][seen])
            S, e = H * P * H.T + exact(p["R"][seen][:, seen]), exact(y[seen]) - exact(p["c"][seen]) - H * m
            inverse = S**-1
            loglik -= ((e.T * inverse * e)[0] + mp.log(mp.det(S)) + int(seen.sum()) * mp.log(2 * mp.pi)) / 2
            m, P = m + P * H.T * inverse * e, P - P * H.T * inverse * H * P
        means.append(rounded(m)[:, 0])
        sds.append(np.sqrt(np.diag(rounded(P))))
    return float(loglik), np.array(means), np.array(sds)
