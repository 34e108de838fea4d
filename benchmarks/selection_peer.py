"""Rugged functions to minimise, and the peers' runs on them. `selection.py` runs this in an environment with pycma."""

import json
import sys
import time
from contextlib import suppress
from itertools import product

import numpy as np

TARGET = 1e-4
"""Each function's least value is 0. A run succeeds if it gets below this."""

DIMS, SEEDS = (2, 5, 10, 20), 20


def rastrigin(z, xp):
    return (z**2 + 10 - 10 * xp.cos(2 * np.pi * z)).sum()


def ackley(z, xp):
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt(z @ z / len(z))) - xp.exp(xp.cos(2 * np.pi * z).sum() / len(z))


def schwefel(z, xp):
    """Beyond ±500, where a rotation can lead, it is folded back and penalised."""
    z = z + 420.9687462275036
    beyond = xp.maximum(abs(z) - 500, 0)
    z = xp.where(beyond > 0, xp.sign(z) * (500 - beyond % 500), z)
    return (418.9828872724338 - z * xp.sin(xp.sqrt(abs(z))) + beyond**2 / (1e4 * len(z))).sum()


def griewank(z, xp):
    return 1 + z @ z / 4000 - xp.cos(z / np.sqrt(np.arange(1, len(z) + 1))).prod()


EDGES = {rastrigin: 5.12, ackley: 32.768, schwefel: 500.0, griewank: 600.0}


def instance(function, dim, seed):
    """A rotation, and a shift within the middle four fifths of the box."""
    rng = np.random.default_rng([seed, dim, *function.__name__.encode()])
    q, r = np.linalg.qr(rng.normal(size=(dim, dim)))
    return q * np.sign(np.diag(r)), rng.uniform(-0.8, 0.8, dim) * EDGES[function]


class Stop(Exception):
    """The target is reached, or the time is up."""


def race(solver, function, dim, seed, cap):
    """The least value that the solver meets, its CPU seconds and its evaluations."""
    (rotation, shift), count, best, start = instance(function, dim, seed), 0, np.inf, time.process_time()

    def cost(x):
        nonlocal count, best
        value = float(function(rotation @ (x - shift), np))
        count, best = count + 1, min(best, value)
        if best < TARGET or count % 50 == 0 and time.process_time() - start > cap:
            raise Stop
        return value

    with suppress(Stop):
        solver(cost, dim, EDGES[function], seed + 1)
    return best, time.process_time() - start, count


def solvers():
    import cma
    from scipy import optimize

    def pycma(cost, dim, edge, seed):
        rng, options = np.random.default_rng(seed), {"bounds": [-edge, edge], "seed": seed, "verbose": -9}
        cma.fmin2(cost, lambda: rng.uniform(-0.8, 0.8, dim) * edge, edge / 2, options, restarts=9)

    def of_scipy(solver):
        return lambda cost, dim, edge, seed: solver(cost, [(-edge, edge)] * dim, seed=seed)

    names = "dual_annealing", "differential_evolution"
    return {name: of_scipy(getattr(optimize, name)) for name in names} | {"pycma": pycma}


if __name__ == "__main__":
    for seed, function, dim in product(range(int(sys.argv[2]), SEEDS), EDGES, DIMS):
        found = {name: race(solver, function, dim, seed, float(sys.argv[1])) for name, solver in solvers().items()}
        print(json.dumps([seed, f"{function.__name__} {dim}", found]), flush=True)
