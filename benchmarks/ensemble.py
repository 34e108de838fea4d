"""The ensemble Kalman filter on Lorenz-96, on one core.

    python benchmarks/ensemble.py [race] [accuracy] [large]

Times are CPU seconds of whole `zk.filter` calls. The peer runs in an environment of its own, which needs `uv`.
"""

import json
import os
import resource
import subprocess
import sys
import time

# Before NumPy and JAX start their threads. Child processes inherit both settings.
os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu", JAX_ENABLE_X64="1")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from timing import measure  # noqa: E402

CUTHBERT, GAP, MEMBERS, INFLATION, PRIOR_SD = "cuthbert==0.1.1", 0.05, 40, 1.06, 0.1


def drift(x, xp=jnp):
    return (xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x + 8


def advance(x, xp):
    a = drift(x, xp)
    b = drift(x + GAP / 2 * a, xp)
    c = drift(x + GAP / 2 * b, xp)
    return x + GAP / 6 * (a + 2 * b + 2 * c + drift(x + GAP * c, xp))


def truth(dim=40, rows=1000):
    """No noise in the dynamics, and every state read with sd 1. The states start one step before the readings."""
    rng = np.random.default_rng(4)
    states = [8 + rng.standard_normal(dim)]
    for _ in range(200 + rows):
        states.append(advance(states[-1], np))
    states = np.array(states[200:])
    return states, states[1:] + rng.standard_normal((rows, dim))


def problem(states, readings):
    import zakai as zk

    columns = tuple(f"y{i}" for i in range(states.shape[1]))
    model = zk.Model(
        len(columns),
        drift=lambda x, t, p: drift(x),
        prior=zk.laws.Normal(states[0], PRIOR_SD),
        observations={columns: lambda x, t, p: zk.laws.Normal(x, 1.0)},
        data=zk.Layout(start=0.0),
    )
    return model, {"t": GAP * np.arange(1, len(states)), **dict(zip(columns, readings.T, strict=True))}


def rmse(means, states):
    return np.sqrt(np.mean((np.asarray(means) - states[1:]) ** 2))


def ours(repeats, **options):
    from zakai import filter

    states, readings = truth()
    given = problem(states, readings)
    return measure(lambda seed: rmse(filter(*given, method="enkf", seed=seed, **options).mean, states), repeats)


def cuthbert():
    import cuthbert
    from cuthbert.ensemble_kalman.ensemble_kalman_filter import build_filter

    states, readings = truth()
    enkf = build_filter(
        lambda key: states[0] + PRIOR_SD * jax.random.normal(key, (40,)),
        lambda y: lambda x, key: advance(x, jnp),
        lambda y: (lambda x: x, jnp.eye(40), y),
        MEMBERS,
        inflation=INFLATION - 1,
    )

    @jax.jit
    def means(key, readings):
        first, rest = jax.random.split(key)
        return cuthbert.filter(enkf, readings, enkf.init_prepare(key=first), key=rest).ensemble[1:].mean(1)

    print(json.dumps(measure(lambda seed: rmse(means(jax.random.key(seed), readings), states), 19)))


def show(label, timing):
    errors = timing["values"]
    note = f"RMSE {np.mean(errors):.4f} ± {np.std(errors, ddof=1) / len(errors) ** 0.5:.4f}"
    print(f"  {label:<44}{1000 * timing['seconds']:8.1f} ms   (first {timing['first']:5.2f} s)   {note}", flush=True)


def race():
    """40 states, 40 members, 1000 rows: perturbed readings, inflation 1.06, one Runge-Kutta step a row"""
    uv = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable, "--with", CUTHBERT]
    found = subprocess.run([*uv, "python", __file__, "cuthbert"], check=True, stdout=subprocess.PIPE)
    theirs = json.loads(found.stdout.splitlines()[-1])
    mine = ours(19, particles=MEMBERS, update="stochastic", inflation=INFLATION, substeps=1)
    show(CUTHBERT, theirs)
    show("zakai", mine)
    print(f"  {theirs['seconds'] / mine['seconds']:.2f}× the peer's speed")


def accuracy():
    """The same data under other settings"""
    show("40 members, inflation 1.01, one step", ours(9, particles=40, inflation=1.01, substeps=1))
    show("40 members, all else by default", ours(4, particles=40))
    show("40 members, stochastic", ours(4, particles=40, update="stochastic"))
    show("20 members, and so localised", ours(4, particles=20))
    show("every default: 100 members", ours(2))


def large():
    """10,000 states, all read, 100 rows, 40 members; from building the model to the quantiles"""
    import zakai as zk

    states, readings = truth(10_000, 100)
    start = time.process_time()
    result = zk.filter(*problem(states, readings), method="enkf", localisation=20)
    seconds, _ = time.process_time() - start, result.quantiles([0.05, 0.95])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"  filter {seconds:.1f} s, peak memory {peak:.0f} MB, RMSE {rmse(result.mean, states):.3f}")


if __name__ == "__main__":
    named = {f.__name__: f for f in (large, race, accuracy, cuthbert)}
    for name in sys.argv[1:] or list(named)[:-1]:
        print(f"{name}: {named[name].__doc__}", flush=True)
        named[name]()
