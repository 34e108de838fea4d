"""Laplace's approximation and the twisted filter on Lorenz-96, at ten times the rows and at four times the states.

    python benchmarks/many_states.py

Each line is a new process. Its times are CPU seconds of `zk.filter`, first with compilation and then without.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import run  # noqa: F401  isort: skip (it pins the process to one core)
import jax.numpy as jnp
import numpy as np

import zakai as zk
from zakai.laws import Normal


def lorenz_96(dim, rows):
    """Every state is read, with an sd of 1."""
    onto = {shift: np.roll(np.eye(dim), shift, 0) for shift in (-1, 1, 2)}
    model = zk.Model(
        dim,
        drift=lambda x, t, p: (onto[-1] - onto[2]) @ x * (onto[1] @ x) - x + 8,
        diffusion=1,
        prior=[Normal(2, 1)] * dim,
        observations={tuple(f"y{i}" for i in range(dim)): lambda x, t, p: Normal(x, jnp.ones(dim))},
    )
    t = 0.05 * np.arange(rows)
    return model, {"t": t, **dict(zip(model.system.columns, zk.simulate(model, {"t": t}).y[0].T, strict=True))}


def line(method, dim, rows):
    problem, seconds = lorenz_96(dim, rows), []
    for _ in range(2):
        start = time.process_time()
        result = zk.filter(*problem, method=method)
        seconds.append(f"{time.process_time() - start:.2g}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    errors = (f"{error:.2g}" if error else "" for error in (result.loglik_error, result.moment_error))
    return "| " + " | ".join([f"`{method}`", str(dim), str(rows), *seconds, f"{peak:.0f}", *errors]) + " |"


if __name__ == "__main__":
    context = get_context("forkserver")  # a spawned process would inherit this one's peak memory
    context.set_forkserver_preload([])
    for method in ("laplace", "particle"):
        for size in ((5, 100), (5, 1000), (20, 100)):
            with ProcessPoolExecutor(1, context) as fresh:
                print(fresh.submit(line, method, *size).result(), flush=True)
