"""A rate and its error, from the log of a perturbation's size at each row."""

from typing import NamedTuple

import numpy as np

from zakai.diagnostics.stability.tangent import Decay

TRANSIENT = 4.0
"""The first e-folds show the prior and the faster modes. They are left out, with a fifth to a half of the time."""

BLOCKS = 8
"""For the standard error by batch means. They are few, so that each outlasts the filter's memory."""


class Measured(NamedTuple):
    """A rate of decay, per unit of time."""

    rate: float
    error: float  # infinite if the rate is only known to be at least this


def mean_rate(decay: Decay, t: np.ndarray, spans: list[slice], uneven: bool, several: bool) -> Measured | None:
    """The least-squares slope after the transient, over the series' `spans` of the times t. None if no time passes.

    The error is 2.5 standard errors from the spread between blocks, or the change from the first half to the second if
    that is more. Where the rows are `uneven` in their gaps or observations, it covers what was left out too. With
    `several` states it adds an e-fold over the time used, since modes that turn or take over late can hide so much.
    """
    dt = np.zeros(len(t))
    drop = np.zeros(len(t))
    late = np.zeros(len(t), bool)
    for span in spans:
        times = t[span] - t[span.start]
        dt[span] = np.diff(times, prepend=0)
        drop[span] = -np.diff(decay.log_size[span], prepend=0)
        late[span][_end_of_transient(times, decay.log_size[span]) + 1 :] = True
    if not dt[late].sum() > 0:
        return None
    if dt[late & decay.vanished].sum() > dt[late].sum() / 2:
        return Measured(float(drop[late].sum() / dt[late].sum()), np.inf)

    # The series are laid end to end.
    kept = late & ~decay.vanished
    times = np.cumsum(np.append(0, dt[kept]))
    fallen = np.cumsum(np.append(0, drop[kept]))
    duration = times[-1]
    even = np.linspace(0, duration, BLOCKS * min(len(times), 512) + 1)
    rate = np.polyfit(even / duration, np.interp(even, times, fallen), 1)[0] / duration
    blocks = min(BLOCKS, int(np.count_nonzero(dt[kept])))
    if blocks < 2:
        return Measured(float(rate), abs(float(rate)))

    def rates(pieces: int) -> np.ndarray:
        return np.diff(np.interp(np.linspace(0, duration, pieces + 1), times, fallen)) * pieces / duration

    error = max(2.5 * rates(blocks).std(ddof=1) / blocks**0.5, np.ptp(rates(2)))
    if several:
        error += 1 / duration
    if uneven or decay.vanished.any():
        error += abs(drop.sum() / dt.sum() - rate)
    return Measured(float(rate), float(error))


def _end_of_transient(times: np.ndarray, log_size: np.ndarray) -> int:
    """The last row of one series that is left out. Its times start at 0."""
    halfway = int(np.searchsorted(times, times[-1] / 2, "right")) - 1
    past = np.flatnonzero((times >= times[-1] / 5) & (log_size < -TRANSIENT))
    return min(int(past[0]), halfway) if past.size else halfway


def settled(values: np.ndarray, limit: float, spans: list[slice]) -> int | None:
    """The number of rows from which on the values stay within the limit, in every series. None if some never do."""
    counts = []
    for span in spans:
        above = np.flatnonzero(~(values[span] <= limit))
        if above.size and above[-1] == span.stop - span.start - 1:
            return None
        counts.append(int(above[-1]) + 2 if above.size else 1)
    return max(counts)
