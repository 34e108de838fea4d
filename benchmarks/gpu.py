"""The same jobs on the CPU and on a GPU, in wall-clock seconds: python benchmarks/gpu.py [JOB ...]

Each runs in a process of its own. The last column is the difference between the two results.
"""

import json
import os
import subprocess
import sys
import time

import data
import models
import numpy as np

import zakai as zk


def likelihood(model, table, **options):
    loglik = zk.likelihood(model, table, **options)
    return lambda: loglik({"k": 1.0})


def series(count=10_000):
    """Double wells of 20 to 180 rows."""
    lengths = np.random.default_rng(0).integers(20, 181, count)
    row = np.concatenate([np.arange(n) for n in lengths])
    name = np.repeat(np.arange(count), lengths)
    table = {"t": 0.1 * row, "name": name, "y": data.double_well()[(row + 37 * name) % 1000]}
    model = zk.Model(
        1,
        drift=lambda x, t, p: data.well_drift(x),
        diffusion=lambda x, t, p: p.k,
        prior=zk.laws.Normal(0, 1),
        observations={"y": models.read(0, 0.5)},
        parameters=models.K,
        data=zk.Layout(series="name"),
    )
    return likelihood(model, table, tol=1e-4)


def navier_stokes(points=512):
    x, y = np.indices((points, points)) * 2 * np.pi / points
    start = 4 * (np.sin(2 * x) * np.cos(3 * y) + np.cos(x + 1) + np.sin(2 * y + x))
    flow = zk.spde.NavierStokes(viscosity=0.005)
    return lambda: (zk.spde.solve(flow, start, [0, 0.2], step=1e-3).values[-1] ** 2).mean()


JOBS = {
    "three-states": lambda: likelihood(*models.lorenz(), tol=1e-2),
    "two-states": lambda: likelihood(*models.duffing(), tol=1e-3),
    "particles": lambda: likelihood(*models.lorenz(), method="particle", particles=10**6, substeps=2),
    "series": series,
    "navier-stokes": navier_stokes,
    "one-state": lambda: likelihood(*models.double_well()),
    "kalman": lambda: likelihood(*models.autoregression(4)),
}


def timed(job):
    start = time.perf_counter()
    call = JOBS[job]()
    call()
    warm = time.perf_counter()
    value = float(call())
    return {"first": warm - start, "warm": time.perf_counter() - warm, "value": value}


def elsewhere(job, platforms):
    command, settings = [sys.executable, __file__, "--here", job], os.environ | {"JAX_PLATFORMS": platforms}
    return json.loads(subprocess.run(command, env=settings, stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        sys.exit(print(json.dumps(timed(sys.argv[2]))))
    print(f"{'':15}{'CPU first':>10}{'warm':>10}{'GPU first':>10}{'warm':>10}{'ratio':>8}{'difference':>12}")
    for job in sys.argv[1:] or JOBS:
        cpu, gpu = elsewhere(job, "cpu"), elsewhere(job, "cuda,cpu")
        seconds = "".join(f"{found[key]:10.3g}" for found in (cpu, gpu) for key in ("first", "warm"))
        print(f"{job:15}{seconds}{cpu['warm'] / gpu['warm']:8.1f}{gpu['value'] - cpu['value']:12.1e}", flush=True)
