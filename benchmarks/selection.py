"""Time `zk.selection` beside SciPy and pycma, in CPU seconds on one core.

    python benchmarks/selection.py ground [--finest N]
    python benchmarks/selection.py maximize [--cap SECONDS] [--peers FILE]

The peers of `maximize` take up to 960 times the cap, in an environment of their own, which needs `uv`. Their results
are kept in the file that --peers names, so a run can be resumed or repeated.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from scipy import sparse  # noqa: E402
from scipy.sparse.linalg import eigsh  # noqa: E402
from selection_peer import DIMS, EDGES, SEEDS, TARGET, instance  # noqa: E402
from timing import measure  # noqa: E402

import zakai as zk  # noqa: E402

PEERS = "cma==4.6.0", "scipy==1.18.1"


def wells(x):
    return -((x[0] ** 2 - 1) ** 2) - x[1] ** 2 * (1 + x[0] ** 2) / 2


def differences(count, c):
    """The energy and the gap by five-point differences and shift-invert, on a box that is cut to fit 1e-6."""
    lines = [np.linspace(-edge, edge, count + 2)[1:-1] for edge in (2.3, 3.1)]
    kinetic = [
        sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(count, count)) * c**2 / 2 / (u[1] - u[0]) ** 2
        for u in lines
    ]
    matrix = sparse.kronsum(*kinetic) - sparse.diags_array(wells(np.meshgrid(*lines)).ravel())
    low, high = np.sort(eigsh(matrix.tocsc(), 2, sigma=0, tol=1e-9, return_eigenvectors=False))
    return np.array([low, high - low])


def ground(finest):
    def figures(tol):
        state = zk.selection.ground_state(wells, dim=2, mutation=0.5, tol=tol)
        return np.array([state.energy, state.gap])

    ours, truth = measure(lambda _: figures(1e-6)[0], 5), figures(1e-9)
    error = abs(figures(1e-6) - truth).max()
    print(f"zakai, tol 1e-6     {ours['seconds']:7.3f} s (first {ours['first']:.2f} s)  error {error:.1e}")
    count, before = 63, None
    while count <= finest:
        start = time.process_time()
        found = differences(count, 0.5)
        seconds = time.process_time() - start
        line = f"eigsh, {count:4}² nodes  {seconds:7.3f} s  error {abs(found - truth).max():.1e}"
        more = "" if before is None else f"; extrapolated {abs((4 * found - before) / 3 - truth).max():.1e}"
        print(f"{line}  {seconds / ours['seconds']:.1f}× the time{more}", flush=True)
        count, before = 2 * count + 1, found


def peers(cap, kept):
    """By case and solver, each seed's least value, time and evaluations. Seeds that the file lacks are run."""

    def read():
        return {(seed, case): found for seed, case, found in map(json.loads, kept.read_text().splitlines())}

    with kept.open("a") as file:
        if (done := len(read()) // (len(EDGES) * len(DIMS))) < SEEDS:
            uv = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable]
            script = ["python", "-W", "ignore", Path(__file__).with_name("selection_peer.py"), str(cap), str(done)]
            subprocess.run(uv + [f"--with={name}" for name in PEERS] + script, check=True, stdout=file)
    runs = read()
    return {
        case: {name: [runs[seed, case][name] for seed in range(SEEDS)] for name in runs[0, case]} for _, case in runs
    }


def searches(function, dim):
    """Each seed's least value, time and evaluations, when told to stop at the target as the peers are."""

    def fitness(x, rotation, shift):
        return -function(rotation @ (x - shift), jnp)

    def search(seed, target=-TARGET):
        start, box = time.process_time(), [(-EDGES[function], EDGES[function])] * dim
        best = zk.selection.maximize(fitness, box, instance(function, dim, seed), seed=seed, target=target)
        return -best.value, time.process_time() - start, best.nfev

    search(SEEDS, None)  # compiles every kind of population
    return [search(seed) for seed in range(SEEDS)]


def summary(runs):
    least, seconds, evaluations = np.transpose(runs)
    return (least < TARGET).sum(), 1e3 * seconds.mean(), evaluations.mean() / 1e3, np.median(least)


def maximize(cap, kept):
    theirs = peers(cap, kept)
    print("successes in 20, mean milliseconds, mean thousands of evaluations, median least value")
    for function in EDGES:
        for dim in DIMS:
            name, ours = f"{function.__name__} {dim}", summary(searches(function, dim))
            found = {solver: summary(runs) for solver, runs in theirs[name].items()}
            best = min(found, key=lambda solver: (-found[solver][0], found[solver][1]))
            cells = ("{}: {}, {:.0f}, {:.1f}, {:.2g}".format(s, *row) for s, row in ({"zakai": ours} | found).items())
            print(f"{name:<13}{' | '.join(cells)} | {found[best][1] / ours[1]:.1f}× {best}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=["ground", "maximize"])
    parser.add_argument("--finest", type=int, default=511, help="the most nodes along an axis for eigsh")
    parser.add_argument("--cap", type=float, default=1.0, help="the most CPU seconds of one run of a peer")
    parser.add_argument("--peers", type=Path, default=Path(tempfile.mkdtemp(), "peers.jsonl"))
    given = parser.parse_args()
    ground(given.finest) if given.name == "ground" else maximize(given.cap, given.peers)
