"""Do smoothed and predicted 95% intervals cover, and are PIT values uniform, on data simulated from a double well?

usage: python benchmarks/calibration.py [REPLICATES]
"""

import sys

import numpy as np
from scipy.stats import kstest

import zakai as zk
from zakai.laws import Normal, Poisson

ROWS, AHEAD, GAP, LEVELS = 20, 2, 0.25, [0.025, 0.975]

MODEL = zk.Model(
    ["x"],
    drift=lambda x, t, p: 4 * x * (1 - x**2),
    diffusion=1.0,
    prior=Normal(0, 0.7),
    observations={"y": lambda x, t, p: Normal(x[0], 0.7), "n": lambda x, t, p: Poisson(1 + (x[0] + 1) ** 2)},
    data=zk.Layout(series="replicate"),
)


def calibrate(replicates, seed=0):
    """Each interval's coverage with its standard error, and the p-value of each column's PIT values.

    The replicates are the series of one table. Standard errors treat only them as independent.
    """
    truth = zk.simulate(MODEL, until=(ROWS + AHEAD - 1) * GAP, every=GAP, paths=replicates, seed=seed)
    data = {
        "t": np.tile(truth.times[:ROWS], replicates),
        "replicate": np.repeat(np.arange(replicates), ROWS),
        **{name: truth.y[:, :ROWS, j].ravel() for j, name in enumerate("yn")},
    }
    forecast = zk.forecast(MODEL, data, until=truth.times[-1], tol=1e-3)
    intervals = {
        "smoothed state": (zk.smooth(MODEL, data, tol=1e-3).quantiles(LEVELS), truth.x[:, :ROWS, 0]),
        "predicted state": (forecast.quantiles(LEVELS), truth.x[:, ROWS:, 0]),
        "predicted observation": (forecast.observation_quantiles(LEVELS), truth.y[:, ROWS:, 0]),
    }
    coverage = {}
    for name, (ends, values) in intervals.items():
        low, high = ends[:, 0].T.reshape(2, *values.shape)
        shares = ((low <= values) & (values <= high)).mean(1)
        coverage[name] = shares.mean(), shares.std(ddof=1) / np.sqrt(replicates)
    pit = zk.diagnose(MODEL, data, tol=1e-3, seed=seed).pit
    return coverage, {name: kstest(values, "uniform").pvalue for name, values in zip("yn", pit.T, strict=True)}


if __name__ == "__main__":
    coverage, uniformity = calibrate(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
    for name, (share, se) in coverage.items():
        print(f"{name:24}covers {100 * share:.1f}% ± {100 * se:.1f}")
    for name, p in uniformity.items():
        print(f"PIT of {name:17}p = {p:.2f}")
