"""Which of the probe and the scout to believe at each row."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from zakai.results.check import COARSE, MISSING, SHARP, UNPROBED, UNRESOLVED, Errors
from zakai.solvers.references import SCOUT_RUNS, Probed, Scouted

LOST = 0.02
"""So much of the optimal law outside the filter's is a lost mode."""

GAP = 0.2
"""Sds by which the scout must differ from the probe to overrule it."""

FALSE_ALARMS = 0.01
"""The chance of any, over all rows and states."""


def combine(probed: Probed | None, scout: Callable[[bool], Scouted], varies: np.ndarray) -> Errors:
    """`scout(True)` has more particles, and confirms an alarm. `varies` marks the rows and states that have an sd.

    The probe's shifts are in the filter's sds here, and its loglik is the optimal filter's.
    """
    count = len(varies)
    guess, hellinger, sharp = np.zeros(varies.shape), np.full(count, np.nan), np.zeros(count, bool)
    trusted, slack = np.zeros(count, bool), np.zeros(count)
    if probed is not None:
        # Among probes whose weights are uneven, one with even weights has only been lucky.
        good = probed.effective >= 0.5
        good &= np.convolve(np.pad(good, 10, "symmetric"), np.ones(21), "valid") >= 16
        sharp[probed.rows], hellinger[probed.rows] = good, probed.hellinger
        guess[sharp] = probed.shift[good]
        # A row between two probes may err as much as those that were probed.
        trusted, slack = good[np.searchsorted(probed.rows, np.arange(count))], ~sharp * abs(guess).max()

    def alarms(found: Scouted) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # Few particles are biased towards the prediction, and may agree by chance.
        few = 1 / np.maximum(found.effective, 1)[:, None]
        se = np.maximum(_steadied(found.shift_se), np.sqrt(few / SCOUT_RUNS))
        limit = max(4, -NormalDist().inv_cdf(FALSE_ALARMS / (2 * varies.size))) * se + 2 * few
        differs = (abs(found.shift - guess) > np.maximum(GAP, limit) + slack[:, None]).any(1)
        lost = found.sound & (found.outside > np.maximum(LOST, 2.5 * found.outside_se) + 2 * few[:, 0])
        return lost, lost | (found.sound & trusted & differs), (abs(found.shift) > limit / 2).any(1)

    found = scout(False)
    _, alarm, _ = alarms(found)
    if alarm.any() or found.sound.mean() < 0.9:
        found = scout(True)
    lost, alarm, resolved = alarms(found)
    rules = [alarm, trusted & found.sound & sharp, trusted & found.sound, found.sound & resolved]
    status = np.select(rules, [MISSING, SHARP, UNPROBED, COARSE], UNRESOLVED).astype(object)
    kept, scouted = trusted & ~alarm, (alarm | ~trusted) & found.sound

    def mean_square(values: np.ndarray, rows: np.ndarray) -> float:
        return float(values[rows][varies[rows]].mean()) if varies[rows].any() else 0.0

    # The scout's own noise is taken out of its squares, and the probed rows stand for those between them.
    shares = np.array([kept.sum(), scouted.sum()]) / max(kept.sum() + scouted.sum(), 1)
    squares = mean_square(guess**2, kept & sharp), mean_square(found.shift**2 - found.shift_se**2, scouted)
    noise = (shares[1] * mean_square(found.shift_se**2, scouted)) ** 0.5 / 2
    totals = found.loglik.sum(1)
    loglik, se = np.logaddexp.reduce(totals) - np.log(SCOUT_RUNS), totals.std(ddof=1) / SCOUT_RUNS**0.5
    se = np.hypot(se, se**2) if found.sound.all() else np.inf
    if probed is not None and np.isfinite(probed.loglik) and not alarm.any() and probed.loglik_se < se:
        loglik, se = probed.loglik, probed.loglik_se
    own = kept & sharp
    return Errors(
        np.select([own[:, None], (scouted & (alarm | resolved))[:, None]], [guess, found.shift], np.nan),
        np.select([own, scouted], [hellinger, found.hellinger], np.nan),
        np.where(found.sound, found.outside, np.nan),
        lost,
        status,
        np.full(count, np.nan),
        float(loglik) if np.isfinite(se) else np.nan,
        float(se),
        max(shares @ squares, 0) ** 0.5 if shares.any() else np.nan,
        noise,
    )


def _steadied(se: np.ndarray) -> np.ndarray:
    """A few runs may agree by chance, so no error is put below the typical one of its row and of those beside it."""
    rows = np.pad((se**2).mean(1), 2, "edge")
    return np.maximum(se, np.sqrt(np.convolve(rows, np.full(5, 0.2), "valid"))[:, None])
