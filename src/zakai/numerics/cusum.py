"""The cumulative sum of Page (1954), Sₖ = max(Sₖ₋₁ + xₖ, 0): the greatest sum of any stretch that ends at k, or 0."""

import numpy as np


def cusum(increments: np.ndarray, restarts: np.ndarray | None = None) -> np.ndarray:
    """S along the first axis of the increments (n, ...), which must be finite if there are restarts.

    Where `restarts` (n,) is true, a stretch may begin but not continue.
    """
    if restarts is None:
        total, start = np.cumsum(increments, 0), np.zeros(())
    else:
        restarts = restarts.reshape(-1, *[1] * (increments.ndim - 1))
        more_than_any_stretch = 1 + np.maximum(increments, 0).sum(0).max()
        total = np.cumsum(increments - restarts * more_than_any_stretch, 0)
        start = np.where(restarts, total - increments, 0)
    return total - np.minimum.accumulate(np.minimum(total, start), 0)
