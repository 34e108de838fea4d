"""Time zakai beside other libraries, on one core.

    python benchmarks/run.py [NAME ...] [--model MODEL --data DATA]

Times are CPU seconds of warm calls, each at a new parameter value, unless a line says otherwise. Each peer runs in an
environment of its own, which needs `uv`.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

# Before NumPy and JAX start their threads. Child processes inherit both settings.
os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import data  # noqa: E402
import jax  # noqa: E402
import models  # noqa: E402
import numpy as np  # noqa: E402
from timing import measure  # noqa: E402

import zakai as zk  # noqa: E402

PARTICLES, STATSMODELS, STONE_SOUP = "particles==0.4", "statsmodels==0.15.0", "stonesoup==1.9.1"


def peer(requirement, *workload):
    uv = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable, "--with", requirement]
    script = ["python", "-W", "ignore", Path(__file__).with_name("peers.py"), *map(str, workload)]
    return json.loads(subprocess.run(uv + script, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def ours(problem, tol=1e-6, gradient=False, **options):
    """Time the likelihood. Its first call is at the true parameter, and includes planning."""
    start = time.process_time()
    loglik = zk.likelihood(*problem, tol=tol, **options)
    planning, both = time.process_time() - start, jax.jit(jax.value_and_grad(loglik))

    def call(k):
        values = {"k": 1 + k / 1000}
        return both(values)[1]["k"] if gradient else loglik(values)

    timing = measure(call, 9)
    if np.isnan(timing["values"]).any():
        raise RuntimeError("the plan did not hold at every parameter value")
    return timing | {"first": timing["first"] + planning}


def show(label, timing, note=""):
    print(f"  {label:<28}{1000 * timing['seconds']:10.2f} ms   (first {timing['first']:5.2f} s)   {note}", flush=True)


def race(problem, tol, requirement, *workload):
    theirs, mine = peer(requirement, *workload), ours(problem, tol)
    show(requirement, theirs, f"loglik {np.mean(theirs['values']):.6f}, sd {np.std(theirs['values'], ddof=1):.2f}")
    ratio = theirs["seconds"] / mine["seconds"]
    show(f"zakai, tol {tol:g}", mine, f"loglik {mine['values'][0]:.6f}; {ratio:.4g}× the peer's speed")


def volatility():
    """Stochastic volatility, 1000 rows, against 10,000 particles"""
    race(models.volatility(), 1e-6, PARTICLES, "volatility")


def well():
    """The double well, 1000 rows, against 10,000 particles"""
    race(models.double_well(), 1e-6, PARTICLES, "double_well")


def kalman():
    """Linear Gaussian chains of 1 and 4 states, 100,000 rows"""
    for dim in (1, 4):
        race(models.autoregression(dim), 1e-6, STATSMODELS, "autoregression", dim)


def duffing():
    """Duffing's oscillator, 2 states, 200 rows, against 10,000 particles"""
    race(models.duffing(), 1e-3, PARTICLES, "duffing")


def lorenz():
    """Lorenz-63, 3 states, 100 rows, against 10,000 particles"""
    race(models.lorenz(), 1e-2, PARTICLES, "lorenz")


def tracking():
    """A linear model on a grid, 2 states, 200 rows, against a point-mass filter"""
    theirs, problem, (_, means, sds) = peer(STONE_SOUP, "tracking"), models.tracking(), data.tracking()
    show(STONE_SOUP, theirs, f"RMS error of the means {theirs['values'][0]:.1e} sd")
    for tol in (1e-1, 1e-2, 1e-3):
        error = np.sqrt(np.mean(((zk.filter(*problem, method="grid", tol=tol).mean - means) / sds) ** 2))
        if error <= theirs["values"][0]:
            break
    mine = ours(problem, tol, method="grid")
    ratio = theirs["seconds"] / mine["seconds"]
    show(f"zakai, tol {tol:g}", mine, f"RMS error of the means {error:.1e} sd; {ratio:.4g}× the peer's speed")


def costs(problem):
    """The cost of irregular gaps and of a gradient, beside a value on regular gaps."""
    regular = ours(problem("regular"))
    show("regular gaps", regular)
    for label, spacing, gradient in (
        ("three different gaps", "few", False),
        ("all gaps different", "distinct", False),
        ("value and gradient", "regular", True),
    ):
        timing = ours(problem(spacing), gradient=gradient)
        show(label, timing, f"{timing['seconds'] / regular['seconds']:.2f}× the time")


def well_costs():
    """Irregular gaps and gradients on the double well"""
    costs(models.double_well)


def kalman_costs():
    """Irregular gaps and gradients on linear SDEs of 1 and 4 states, 100,000 rows"""
    for dim in (1, 4):
        costs(partial(models.linear_sde, dim))


def long_run(method, rows):
    """One cold `zk.filter`: its time, its log-likelihood, and the process's peak memory in MB."""
    problem, start = models.wave(rows), time.process_time()
    loglik = zk.filter(*problem, method=method).loglik
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.process_time() - start, loglik, peak


def million(method):
    context = get_context("forkserver")  # a spawned process would inherit this one's peak memory
    context.set_forkserver_preload([])
    for rows, truth in ((10_000, -7797.74798929), (100_000, None), (1_000_000, -779659.855221)):
        with ProcessPoolExecutor(1, context) as fresh:
            seconds, loglik, peak = fresh.submit(long_run, method, rows).result()
        error = f", off by {abs(loglik - truth):.0e}" if truth else ""
        print(f"  {rows:>9,} rows {seconds:7.2f} s {peak:6.0f} MB   loglik {loglik:.6f}{error}", flush=True)


def million_kalman():
    """Up to a million rows by the Kalman filter, each in a new process, compilation included"""
    million("kalman")


def million_grid():
    """Up to a million rows by the grid, each in a new process, compilation included"""
    million("grid")


def command(model, table):
    """The command as a whole process, in wall-clock seconds (needs --model and --data)"""
    filtering = ["-m", "zakai", "filter", model, table, "--json"]
    runs = {"import jax": ["-c", "import jax"], "--help": ["-m", "zakai", "--help"]}
    with tempfile.TemporaryDirectory() as cache:
        for label, arguments in (runs | {"first run": filtering, "second run": filtering}).items():
            start, environment = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, env=environment)
            print(f"  {label:<28}{time.perf_counter() - start:10.2f} s", flush=True)


def main():
    every = [volatility, well, well_costs, kalman, kalman_costs, duffing, lorenz, tracking]
    named = {f.__name__.replace("_", "-"): f for f in (*every, million_kalman, million_grid, command)}
    listing = "\n".join(f"  {name:<16}{f.__doc__}" for name, f in named.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all of those below")
    parser.add_argument("--model", help="a model file for `command`")
    parser.add_argument("--data", help="a table for `command`")
    given = parser.parse_args()
    files = given.model and given.data
    if unknown := set(given.names) - set(named):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    if "command" in given.names and not files:
        parser.error("command needs --model and --data")
    for name in given.names or [name for name in named if files or name != "command"]:
        print(f"{name}: {named[name].__doc__}", flush=True)
        named[name](*((given.model, given.data) if name == "command" else ()))


if __name__ == "__main__":
    main()
