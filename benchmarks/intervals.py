"""How often the intervals of zk.fit cover the truth, over seeded replicates of a double well.

    python benchmarks/intervals.py [--replicates 200] [--rows 200] [--no-profile]

dx = a x (1 - x²) dt + s dW is read every 0.25 with sd r, and all three parameters are fitted.
"""

import argparse
from statistics import NormalDist

import numpy as np

import zakai as zk

WELL = zk.Model(
    "x",
    parameters={name: zk.Parameter(value, min=0) for name, value in {"a": 1.0, "s": 0.8, "r": 0.5}.items()},
    drift=lambda x, t, p: p.a * x * (1 - x**2),
    diffusion=lambda x, t, p: p.s,
    prior=zk.laws.Normal(0, 1),
    observations={"y": lambda x, t, p: zk.laws.Normal(x[0], p.r)},
)


def replicate(replicates, rows, level, seed=0, profile=True):
    """Replicates × parameters: the error in standard errors, and whether the profile interval covers."""
    drawn = zk.simulate(WELL, until=0.25 * (rows - 1), every=0.25, paths=replicates, seed=seed)
    errors, covered = np.zeros((2, replicates, len(WELL.values)))
    for k, y in enumerate(drawn.y[..., 0]):
        fit = zk.fit(WELL, {"t": drawn.times, "y": y}, profile=profile, level=level)
        for j, (name, truth) in enumerate(WELL.values.items()):
            found = fit.parameters[name]
            errors[k, j] = (found.value - truth) / (found.se or np.nan)
            covered[k, j] = found.interval[0] <= truth <= found.interval[1] if profile else np.nan
    return errors, covered


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--level", type=float, default=0.95)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-profile", action="store_true", help="profiles take most of the time")
    given = parser.parse_args()
    errors, covered = replicate(given.replicates, given.rows, given.level, given.seed, not given.no_profile)
    within = abs(errors) < NormalDist().inv_cdf((1 + given.level) / 2)
    print(f"nominal {given.level:.3f} ± {(given.level * (1 - given.level) / given.replicates) ** 0.5:.3f}")
    for name, wald, profile in zip(WELL.values, within.mean(0), covered.mean(0), strict=True):
        print(f"  {name}   by standard error {wald:.3f}   by profile {profile:.3f}")


if __name__ == "__main__":
    main()
