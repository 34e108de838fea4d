"""A rate and its error, from the log of a perturbation's size at each row."""

from typing import NamedTuple

import numpy as np

from zakai.diagnostics.stability.tangent import Decay

TRANSIENT = 4.0
"""The first e-folds show the prior and the faster modes. They are left out, with a fifth to a half of the time."""

BLOCKS = 8


class Measured(NamedTuple):
    rate: float
    error: float  # infinite if the rate is only known to be at least this


def mean_rate(decay: Decay, t: np.ndarray, spans: list[slice], uneven: bool, several: bool) -> Measured | None:
    """The least-squares slope after the transient, over all series. None if no time passes.

    The error is 2.5 standard errors from the spread between blocks, or the change from the first half to the second if
    that is more. Where the rows are `uneven` in their gaps or readings, it covers what was left out too. With `several`
    states it adds an e-fold over the time used, since modes that turn or take over late can hide so much.
    """
    gap, drop, late = np.zeros(len(t)), np.zeros(len(t)), np.zeros(len(t), bool)
    for span in spans:
        times, logs = t[span] - t[span.start], decay.log_size[span]
        gap[span], drop[span] = np.diff(times, prepend=0), -np.diff(logs, prepend=0)
        begun = np.maximum.accumulate((times >= times[-1] / 5) & (logs < -TRANSIENT))
        start = min(
            int(np.argmax(begun)) if begun.any() else len(times),
            int(np.searchsorted(times, times[-1] / 2, "right")) - 1,
        )
        late[span][start + 1 :] = True
    if not gap[late].sum() > 0:
        return None
    if gap[late & decay.vanished].sum() > gap[late].sum() / 2:
        return Measured(float(drop[late].sum() / gap[late].sum()), np.inf)
    kept = late & ~decay.vanished
    times, logs = np.cumsum(np.append(0, gap[kept])), np.cumsum(np.append(0, drop[kept]))
    even = np.linspace(0, times[-1], BLOCKS * min(len(times), 512) + 1)
    rate = np.polyfit(even / times[-1], np.interp(even, times, logs), 1)[0] / times[-1]
    if (count := min(BLOCKS, int(np.count_nonzero(gap[kept])))) < 2:
        return Measured(float(rate), abs(float(rate)))

    def rates(pieces: int) -> np.ndarray:
        return np.diff(np.interp(np.linspace(0, times[-1], pieces + 1), times, logs)) * pieces / times[-1]

    error = max(2.5 * rates(count).std(ddof=1) / count**0.5, np.ptp(rates(2))) + several / times[-1]
    if uneven or decay.vanished.any():
        error += abs(drop.sum() / gap.sum() - rate)
    return Measured(float(rate), float(error))


def settled(values: np.ndarray, limit: float, spans: list[slice]) -> int | None:
    """The number of rows from which on the values stay within the limit, in every series. None if some never do."""
    counts = []
    for span in spans:
        above = np.flatnonzero(~(values[span] <= limit))
        if above.size and above[-1] == span.stop - span.start - 1:
            return None
        counts.append(int(above[-1]) + 2 if above.size else 1)
    return max(counts)
