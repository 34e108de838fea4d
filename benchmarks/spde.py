"""Time `zk.spde` on one core: python benchmarks/spde.py [burgers] [allen-cahn] [transforms] [memory]

Times are CPU seconds. A first call is made in a new process, with no cache of compiled programs, and leaves out the
imports. py-pde runs in an environment of its own, which needs `uv`.
"""

import json
import os
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1", JAX_ENABLE_COMPILATION_CACHE="0")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax  # noqa: E402
import numpy as np  # noqa: E402
from spde_peer import END, NOISE, SIDE, UNTIL, VISCOSITY, cole_hopf  # noqa: E402
from timing import measure  # noqa: E402

from zakai import spde  # noqa: E402

BACKENDS = os.environ.get("BACKENDS", "numba jax numpy").split()
ALLEN_CAHN = spde.ReactionDiffusion(1, "u - u^3", noise=NOISE, length=SIDE)


def peer(workload, backend):
    uv = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable, "--with", "py-pde==0.60"]
    uv += ["--with", f"jax=={jax.__version__}"] * (backend == "jax")
    script = ["python", "-W", "ignore", Path(__file__).with_name("spde_peer.py"), workload, backend]
    return json.loads(subprocess.run(uv + script, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def fresh(function, *arguments):
    context = get_context("forkserver")  # a spawned process would inherit this one's peak memory
    context.set_forkserver_preload([])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def show(label, timing, note, rival=None):
    ratios = (
        f"; {rival['seconds'] / timing['seconds']:.3g}×, first {rival['first'] / timing['first']:.2g}×" if rival else ""
    )
    print(
        f"  {label:<30}{1000 * timing['seconds']:9.2f} ms  (first {timing['first']:5.2f} s)  {note}{ratios}", flush=True
    )


def fastest(workload, note):
    timings = {backend: peer(workload, backend) for backend in BACKENDS}
    for backend, timing in timings.items():
        show(f"py-pde, {backend}", timing, note(timing["values"]))
    return min(timings.values(), key=lambda timing: timing["seconds"])


def circle(n):
    return 2 * np.pi * np.arange(n) / n


def our_burgers(points, tol):
    start, exact = np.sin(circle(points)), cole_hopf(circle(points))
    return measure(
        lambda _: abs(spde.solve(spde.Burgers(VISCOSITY), start, [0, END], tol=tol).values[1] - exact).max(), 41
    )


def burgers():
    """From sin x with viscosity 0.1 to t = 2, against 1024 cells"""
    theirs = fastest("burgers", lambda errors: f"error {errors[0]:.1e}")
    for points, tol in ((64, 1e-2), (64, 1e-4), (128, 1e-6)):
        ours = fresh(our_burgers, points, tol)
        show(f"zakai, {points} points, tol {tol:g}", ours, f"error {ours['values'][0]:.1e}", theirs)


def phases(level, times, step, seed=0):
    return spde.solve(ALLEN_CAHN, np.full((SIDE, SIDE), level), times, step=step, seed=seed, truncated=True).values


def our_allen_cahn(step):
    return measure(lambda seed: np.mean(phases(0.0, [0, UNTIL], step, seed)[1] ** 2), 5)


def allen_cahn():
    """Noisy Allen–Cahn on 128² to t = 50. Each error is from the time step, in the variance within one phase"""

    def mean_square(values):
        return f"mean square {np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f}"

    theirs, allowed = fastest("allen_cahn", mean_square), peer("variance_error", "numpy")
    print(f"  py-pde's error {allowed:+.1%}")
    limit = phases(1.0, np.arange(0, 30.1, 0.5), 0.01)[4:].var()
    for step in (None, 0.25, 0.125):
        ours, error = fresh(our_allen_cahn, step), phases(1.0, np.arange(101.0), step)[2:].var() / limit - 1
        show(f"zakai, step {step or 'by default'}", ours, f"{mean_square(ours['values'])}, error {error:+.1%}", theirs)


def swirl(points):
    x, y = np.ix_(circle(points), circle(points))
    return np.cos(x) + 4 * np.cos(2 * y) + np.sin(3 * x + y)


def transforms():
    """Navier–Stokes on 256²: the time of its transforms alone, as a share of the whole call's"""
    fine, there_and_back = np.tile(swirl(128), (3, 3)), lambda _, u: jax.numpy.fft.irfft2(jax.numpy.fft.rfft2(u))
    pairs = jax.jit(lambda u: jax.lax.fori_loop(0, 100, there_and_back, u))
    for label, noise, step, evaluations in (
        ("noise", "k < 4", None, 2),
        ("fixed steps", 0, 0.004, 4),
        ("tol", 0, None, 10),
    ):
        flow = spde.NavierStokes(1e-3, noise=noise)
        ours = measure(lambda _, f=flow, h=step: spde.solve(f, swirl(256), [0, 0.2], step=h).steps, 3)
        alone = measure(lambda _: pairs(fine)[0, 0], 3)["seconds"] / 100 * 2 * evaluations * ours["values"][0]
        show(label, ours, f"{ours['values'][0]:.0f} steps, {alone / ours['seconds']:.0%} in transforms")


def peak_memory(steps):
    spde.solve(spde.NavierStokes(0.1, noise="k < 4"), swirl(32), [0, steps / 100], step=0.01, truncated=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def memory():
    """Noisy Navier–Stokes on 32²: the peak memory of a process"""
    for steps in (100, 100_000):
        print(f"  {steps:>7,} steps {fresh(peak_memory, steps):5.0f} MB", flush=True)


if __name__ == "__main__":
    named = {f.__name__.replace("_", "-"): f for f in (burgers, allen_cahn, transforms, memory)}
    if set(sys.argv[1:]) - set(named):
        sys.exit(__doc__)
    for name in sys.argv[1:] or named:
        print(f"{name}: {named[name].__doc__}", flush=True)
        named[name]()
