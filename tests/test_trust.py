"""A stream, and a likelihood away from where it was planned, own a large particle error as `filter` does."""

from contextlib import suppress

import numpy as np
import pytest
from scipy import stats

import zakai as zk
from zakai.laws import Normal

# The state hardly moves, and the rows draw it into the prior's tail one by one, so that none of them collapses.
MODEL = zk.Model(
    "x",
    parameters={"m": 0.0},
    diffusion=1.0,
    prior=Normal(0, 1),
    observations={"y": lambda x, t, p: Normal(x[0] + p.m, 1)},
)
T = np.arange(20) * 1e-5
FEW = {"method": "particle", "particles": 2048, "proposal": "bootstrap"}


def exact(y):
    """The log-likelihood of so many equal readings, and the mean and sd after each."""
    cov = 1 + np.minimum.outer(T, T)
    gains = [np.linalg.solve(cov[:k, :k] + np.eye(k), cov[k - 1, :k]) for k in range(1, 21)]
    sd = np.sqrt([cov[len(gain) - 1, len(gain) - 1] - gain @ cov[len(gain) - 1, : len(gain)] for gain in gains])
    return (
        stats.multivariate_normal.logpdf(np.full(20, y), cov=cov + np.eye(20)),
        y * np.array(list(map(sum, gains))),
        sd,
    )


@pytest.mark.parametrize("y, fewest", [(3.3, 15), (3.6, 0)])
def test_a_stream_that_rests_on_a_few_lineages_is_honest_or_refused(y, fewest):
    (loglik, mean, sd), ratios = exact(y), []
    for seed in range(30):
        with suppress(zk.AccuracyError):
            stream = zk.Stream(MODEL, seed=seed, **FEW)
            updates = [stream.update(t=t, y=y) for t in T]
            moved = abs((np.ravel([update.mean for update in updates]) - mean) / sd).max()
            ratios.append([(stream.loglik - loglik) / stream.loglik_error, moved / updates[-1].moment_error])
    squares = np.square(ratios).sum(0)
    assert len(ratios) >= fewest and np.all(squares <= stats.chi2.isf(1e-3, max(len(ratios), 1)))


@pytest.mark.slow
def test_a_likelihood_measures_an_error_that_has_grown_large_as_a_fresh_plan_does():
    data = {"t": T, "y": np.full(20, 3.0)}
    errors = []
    for seed in range(6):
        moved, fresh = (zk.likelihood(MODEL.with_parameters(m=m), data, tol=1, seed=seed, **FEW) for m in (0.6, 0.0))
        errors.append((moved.error, fresh.error))
        assert (moved({"m": 0.0}), moved.error) == pytest.approx((fresh(), fresh.error))
        assert abs(fresh() - exact(3.0)[0]) < 3 * fresh.error
    assert any(before < 0.1**0.5 < after for before, after in errors)
