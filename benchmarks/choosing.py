"""Every method's error and time on the same problems: python benchmarks/choosing.py [NAME ...]

The truth is the grid. Times are those of a warm `zk.filter`, its planning included.
"""

import sys

import run  # noqa: F401, isort: skip (it pins the process to one core)
import models
import numpy as np
from timing import measure

import zakai as zk

METHODS = {
    "grid": {},
    "projection": {},
    "projection, degree 2": {"degree": 2},
    "ukf": {},
    "ekf": {},
    "enkf": {},
    "particle": {"particles": 10_000},
}


def compare(name):
    problem, results = getattr(models, name)(), []
    print(f"{name}\n| method | error of the mean, sds | of the log-likelihood | warm | first |")
    for label, options in METHODS.items():

        def call(_, method=label.split(",")[0], options=options):  # noqa: B008
            results.append(zk.filter(*problem, method=method, **options))
            return 0

        timing, truth, found = measure(call, 1), results[0], results[-1]
        error = np.sqrt(np.mean(((found.mean - truth.mean) / truth.sd) ** 2))
        cells = f"{error:.2g}", f"{abs(found.loglik - truth.loglik):.2g}", f"{1000 * timing['seconds']:.0f} ms"
        print(f"| {label} | {' | '.join(cells)} | {timing['first']:.0f} s |", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("double_well", "volatility", "duffing"):
        compare(name)
