"""The stationary Kalman filter, from the algebraic Riccati equation.

continuous:  F P + P Fᵀ + Q = P Hᵀ R⁻¹ H P,            gain K = P Hᵀ R⁻¹,              errors follow F - K H
discrete:    P = F (P - K H P) Fᵀ + Q, before a reading,  K = P Hᵀ (H P Hᵀ + R)⁻¹,  errors follow F (I - K H)
"""

import warnings
from typing import NamedTuple

import numpy as np

INSTANT = 36.0
"""e-folds in one step, past which nothing of the error is left in float64."""


class Steady(NamedTuple):
    covariance: np.ndarray  # of the filter: after a reading, if they are discrete
    gain: np.ndarray  # (states, readings)
    rate: float  # at which the mean forgets, per unit of time or per step


def steady(F: np.ndarray, Q: np.ndarray, H: np.ndarray, R: np.ndarray, discrete: bool) -> Steady | None:
    """The solution whose errors die away. None if some mode that does not decay is unseen, or neutral and noiseless."""
    from scipy import linalg

    def closed(P: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        K = np.linalg.solve(R + discrete * H @ P @ H.T, H @ P).T
        M = F - (F @ K if discrete else K) @ H
        modes = np.linalg.eigvals(M)
        if discrete:
            return K, M, min(-np.log(abs(modes).max()), INSTANT)
        return K, M, -modes.real.max() * (-modes.real.max() > 1e-12 * abs(modes).max())

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            # In units where the noise of the readings is white and that of the states is of size one.
            units, root = _units(F, Q, H.T @ np.linalg.solve(R, H)), np.linalg.cholesky(R)
            F, Q = F * units / units[:, None], (Q + Q.T) / 2 / units / units[:, None]
            H, R = np.linalg.solve(root, H * units), np.eye(len(R))
            P = (linalg.solve_discrete_are if discrete else linalg.solve_continuous_are)(F.T, H.T, Q, R)
            # Newton's method polishes a true solution, but keeps halving a rate that is only rounding.
            K, M, rate = closed(P)
            for _ in range(3):
                L, before = F @ K if discrete else K, rate
                if discrete:
                    P = linalg.solve_discrete_lyapunov(M, Q + L @ L.T)
                else:
                    P = linalg.solve_continuous_lyapunov(M, -Q - L @ L.T)
                K, M, rate = closed(P)
        except (np.linalg.LinAlgError, ValueError):
            return None
    if not (rate > 1e-12 * discrete and (abs(rate - before) < 1e-3 * rate or discrete and min(rate, before) > 1)):
        return None
    if discrete:
        kept = np.eye(len(P)) - K @ H
        P = kept @ P @ kept.T + K @ K.T
    return Steady((P + P.T) / 2 * units * units[:, None], units[:, None] * K @ np.linalg.inv(root), float(rate))


def _units(F: np.ndarray, Q: np.ndarray, information: np.ndarray) -> np.ndarray:
    """A scale for each state that balances the Hamiltonian matrix."""
    from scipy.linalg import matrix_balance

    sizes = abs(np.block([[F, Q], [information, F.T]]))
    np.fill_diagonal(sizes, 0)
    up, down = np.split(matrix_balance(sizes, permute=False, separate=True)[1][0], 2)
    return np.sqrt(up / down)
