"""The stationary Kalman filter, from the algebraic Riccati equation (Anderson and Moore, 1979, chapter 4).

continuous:  F P + P Fᵀ + Q = P Hᵀ R⁻¹ H P,             gain K = P Hᵀ R⁻¹,              errors follow F - K H
discrete:    P = F (P - K H P) Fᵀ + Q, before an update,  K = P Hᵀ (H P Hᵀ + R)⁻¹,  errors follow F (I - K H)
"""

import warnings
from typing import NamedTuple

import numpy as np

INSTANT = 36.0
"""e-folds in one step, past which nothing of the error is left in float64."""

NEUTRAL = 1e-12
"""A rate is only rounding below this: per step, or as a fraction of the fastest mode's."""


class Steady(NamedTuple):
    covariance: np.ndarray  # (states, states) of the filter: after an update, in discrete time
    gain: np.ndarray  # (states, observations)
    rate: float  # at which the mean forgets, per unit of time or per step


def steady(F: np.ndarray, Q: np.ndarray, H: np.ndarray, R: np.ndarray, discrete: bool) -> Steady | None:
    """The solution whose errors die away. None if some mode that does not decay is unseen, or neutral and noiseless."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            # In units where the noise of the observations is white and that of the states is of size one.
            units = _units(F, Q, H.T @ np.linalg.solve(R, H))
            R_chol = np.linalg.cholesky(R)
            F = F * units / units[:, None]
            Q = (Q + Q.T) / 2 / units / units[:, None]
            H = np.linalg.solve(R_chol, H * units)
            found = _solve_whitened(F, Q, H, discrete)
        except (np.linalg.LinAlgError, ValueError):
            return None
    if found is None:
        return None
    P, K, rate = found
    return Steady((P + P.T) / 2 * units * units[:, None], units[:, None] * K @ np.linalg.inv(R_chol), float(rate))


def _solve_whitened(F: np.ndarray, Q: np.ndarray, H: np.ndarray, discrete: bool) -> Steady | None:
    """`steady` for R = I."""
    from scipy import linalg

    R = np.eye(len(H))

    def closed_loop(P: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The gain, the matrix that errors follow, and the rate at which they die."""
        K = np.linalg.solve(R + H @ P @ H.T if discrete else R, H @ P).T
        M = F - (F @ K if discrete else K) @ H
        modes = np.linalg.eigvals(M)
        if discrete:
            return K, M, min(-np.log(abs(modes).max()), INSTANT)
        rate = -modes.real.max()
        return K, M, rate if rate > NEUTRAL * abs(modes).max() else 0.0

    P = (linalg.solve_discrete_are if discrete else linalg.solve_continuous_are)(F.T, H.T, Q, R)
    K, M, rate = closed_loop(P)
    # Newton's method (Kleinman, 1968) polishes a true solution, but keeps halving a rate that is only rounding.
    for _ in range(3):
        last_rate = rate
        if discrete:
            L = F @ K
            P = linalg.solve_discrete_lyapunov(M, Q + L @ L.T)
        else:
            P = linalg.solve_continuous_lyapunov(M, -Q - K @ K.T)
        K, M, rate = closed_loop(P)
    decays = rate > (NEUTRAL if discrete else 0)
    converged = abs(rate - last_rate) < 1e-3 * rate or (discrete and min(rate, last_rate) > 1)
    if not (decays and converged):
        return None
    if discrete:
        kept = np.eye(len(P)) - K @ H
        P = kept @ P @ kept.T + K @ K.T
    return Steady(P, K, rate)


def _units(F: np.ndarray, Q: np.ndarray, information: np.ndarray) -> np.ndarray:
    """A scale for each state that balances the Hamiltonian matrix."""
    from scipy.linalg import matrix_balance

    sizes = abs(np.block([[F, Q], [information, F.T]]))
    np.fill_diagonal(sizes, 0)
    up, down = np.split(matrix_balance(sizes, permute=False, separate=True)[1][0], 2)
    return np.sqrt(up / down)
