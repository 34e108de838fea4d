"""A million samples of a continuous record, beside `particles` on a stretch of it.

python benchmarks/continuous.py likelihood
python benchmarks/continuous.py filter [TOL]
"""

import resource
import sys
import time

import run  # isort: skip (it pins the process to one core)
import data
import numpy as np
from timing import measure

import zakai as zk
from zakai.laws import Increments, Normal

ROWS, STRETCH = 1_000_000, 5000

MODEL = zk.Model(
    1,
    drift=lambda x, t, p: data.well_drift(x),
    diffusion=lambda x, t, p: p.k,
    prior=Normal(0, 1),
    observations={"y": lambda x, t, p: Increments(x[0], data.SENSOR_SD)},
    parameters={"k": 1.0},
    data=zk.Layout(start=0),
)


def record(rows):
    return {"t": data.SENSOR_GAP * np.arange(1, rows + 1), "y": data.sensor(rows)}


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"


def likelihood():
    theirs, scale = run.peer(run.PARTICLES, "sensor", STRETCH), ROWS / STRETCH
    seconds, error = theirs["seconds"] * scale, np.std(theirs["values"], ddof=1) * scale**0.5
    print(f"particles, scaled up from {STRETCH} samples: {seconds:.0f} s, sd {error:.2f}", flush=True)
    start = time.process_time()
    loglik = zk.likelihood(MODEL, record(ROWS), tol=0.3)
    planning, mine = time.process_time() - start, measure(lambda k: loglik({"k": 1 + k / 1e4}), 3)
    print(
        f"zakai: {mine['seconds']:.2f} s ({seconds / mine['seconds']:.0f}×), first {planning + mine['first']:.0f} s, "
        f"{peak()}; loglik {mine['values'][0]:.6f}, estimated error {loglik.error:.2g}"
    )


def filter(tol=None):
    table, start = record(ROWS), time.process_time()
    result = zk.filter(MODEL, table, tol=tol and float(tol))
    print(f"{time.process_time() - start:.1f} s, {peak()}; loglik {result.loglik:.6f}, error {result.loglik_error:.2g}")


if __name__ == "__main__":
    {"likelihood": likelihood, "filter": filter}[sys.argv[1]](*sys.argv[2:])
