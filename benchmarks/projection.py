"""The projection filter's error against the grid, and its time, on one core.

    python benchmarks/projection.py [CASE ...] [--rows N] [--sets N] [--degrees K ...]

The error of the mean is the RMS over rows and data sets, in the true sd. "eff" is the RMS difference from the next
degree, with half the step, over that error. The last column is the median and the least ratio of the Hellinger bound
to the distance that one gap truly adds, from the filter's own law at 55 rows.
"""

import argparse
import os
import time
from dataclasses import replace

os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from scipy.linalg import expm  # noqa: E402

import zakai as zk  # noqa: E402
from zakai.laws import Normal  # noqa: E402

GAP = 0.1

CASES = {
    # The drift is x (a - b x²), and a reading Normal(x^power, sd exp(c x)).
    "well05": dict(a=4, b=4, sd=0.5),
    "well15": dict(a=4, b=4, sd=1.5),
    "deep": dict(a=8, b=8, sd=1.5),
    "mild": dict(a=-1, b=0.3, sd=0.5),
    "logvol": dict(a=-0.5, b=0, sd=1, linear=0, c=0.5),
    "cubic": dict(a=-1, b=0, sd=0.5, linear=0, cubic=1),
}

LINE = zk.Model(
    "x",
    parameters=dict(a=0, b=0, sd=1, linear=1, cubic=0, c=0),
    drift=lambda x, t, p: x * (p.a - p.b * x**2),
    diffusion=1.0,
    prior=Normal(0, 1),
    observations={"y": lambda x, t, p: Normal(p.linear * x + p.cubic * x**3, p.sd * jnp.exp(p.c * x))},
)

PLANE = zk.Model(
    ["x", "v"],
    drift=lambda x, t, p: [4 * x[0] * (1 - x[0] ** 2) + x[1], -x[1] - x[0] / 2],
    diffusion=1.0,
    prior=Normal(0, 1),
    observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
)


def simulated(model, rows, seed):
    drawn = zk.simulate(model, until=GAP * (rows - 1), every=GAP, seed=seed)
    return {"t": GAP * np.arange(rows), "y": drawn.y[0, :, 0]}


def local_ratios(model, data, degree):
    """At some rows, the bound over the distance between the filter's prediction and the true one from the same law."""
    # An empty row before each reading shows the prediction.
    doubled = {"t": np.repeat(data["t"][:120], 2), "y": np.ravel([np.nan * data["y"], data["y"]], "F")[:240]}
    shown = zk.filter(model, doubled, method="projection", degree=degree)
    run, p = shown.laws.run, model.values
    bounds = run.infos(p, degree > 2).diagnostics["hellinger_bound"]
    # The true step, by Fourier differentiation on a ring so wide that the drift can be bent to fit it.
    x, dx = np.linspace(-5, 5, 384, endpoint=False, retstep=True)
    slope = np.fft.ifft(2j * np.pi * np.fft.fftfreq(len(x), dx)[:, None] * np.fft.fft(np.eye(len(x))), axis=0).real
    drift = x * (p["a"] - p["b"] * x**2) * np.exp(-((x / 4.2) ** 24))
    onward, ratios = expm(GAP * (slope @ slope / 2 - slope * drift)), []
    for row in range(21, 238, 4):
        true = np.maximum(onward @ shown.law(row).pdf(x), 0)
        ratios.append(bounds[row + 1] / np.sqrt(((true**0.5 - shown.law(row + 1).pdf(x) ** 0.5) ** 2).sum() * dx))
    return np.array(ratios)


def study(name, rows, sets, degrees):
    model = PLANE if name == "plane" else LINE.with_parameters(**CASES[name])
    tables = [simulated(model, rows, seed) for seed in range(sets)]
    truths = [zk.filter(model, data, method="grid", tol=1e-2 if name == "plane" else 1e-5) for data in tables]
    results = {k: [zk.filter(model, data, method="projection", degree=k) for data in tables] for k in degrees}

    def rms(these, those):
        return np.sqrt(np.mean([((a.mean - b.mean) / c.sd) ** 2 for a, b, c in zip(these, those, truths, strict=True)]))

    def again(result, stride):
        run = result.laws.run
        return replace(run, kernel=replace(run.kernel, rate_step=stride)).infos(model.values, True)

    for degree, found in results.items():
        error, worst = rms(found, truths), max(abs(a.loglik - b.loglik) for a, b in zip(found, truths, strict=True))
        line, finer = f"{name:<8}degree {degree}  mean {error:.1e}  loglik {worst:7.3f}", results.get(degree + 2)
        if degree > 2:
            start, stride = time.process_time(), found[0].laws.run.kernel.rate_step
            lowered = sum((again(result, stride).diagnostics["degree"] < degree).sum() for result in found)
            line += f"  {1000 * (time.process_time() - start) / rows / sets:.2f} ms a row  lowered {lowered}"
            finer = finer and name != "plane" and [again(result, stride / 2) for result in finer]
        if finer:
            line += f"  eff {rms(found, finer) / error:.2f}"
        if name != "plane" and CASES[name]["b"] and degree <= 4:
            ratios = local_ratios(model, tables[0], degree)
            line += f"  bound/true {np.median(ratios):.1f}, least {ratios.min():.1f}"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} and plane; by default all")
    parser.add_argument("--rows", type=int, help="by default 1000, or 300 in the plane")
    parser.add_argument("--sets", type=int, default=3)
    parser.add_argument("--degrees", type=int, nargs="+", default=(2, 4, 6, 8))
    given = parser.parse_args()
    for case in given.cases or [*CASES, "plane"]:
        study(case, given.rows or (300 if case == "plane" else 1000), given.sets, given.degrees)
