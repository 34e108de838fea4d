"""The particle filter: its speed beside `particles`, and whether its standard error is honest.

    python benchmarks/sampling.py speed | steps | default
    python benchmarks/sampling.py honesty [MODEL DATA LOGLIK ...]

`steps` times one step of one particle under several kinds of dynamics, and `default` a whole run on six states.
`honesty` gives the RMS of the true error over the reported one, across 100 seeds: on a rotated product of six states,
whose truth is six grid filters, or on the given files with their known log-likelihoods.
"""

import sys
import time

import run  # isort: skip (it pins the process to one core)
import jax.numpy as jnp
import models
import numpy as np
from timing import measure

import zakai as zk
from zakai.laws import Normal

GUIDED = dict(method="particle", proposal="guided")
PLAIN = dict(method="particle", particles=10_000, proposal="bootstrap", scheme="euler", substeps=10)


def speed():
    for name in ("volatility", "double_well"):
        theirs, (model, table) = run.peer(run.PARTICLES, name), getattr(models, name)()
        run.show(f"{name}: particles", theirs, f"sd {np.std(theirs['values'], ddof=1):.2f}")
        for label, resample in (("adaptive", 0.5), ("at every row", 1.0)):
            mine = run.ours((model, table), None, **PLAIN, resample=resample)
            note = (
                f"sd {np.std(mine['values'], ddof=1):.2f}; {theirs['seconds'] / mine['seconds']:.2f}× the peer's speed"
            )
            run.show(f"resampling {label}", mine, note)


def steps():
    def food_chain(x):
        return jnp.array([x[0] * (1 - x[1]), x[1] * (x[0] - x[2]), x[2] * (x[1] - 1)])

    def heston(x):
        return jnp.sqrt(x[1]) * jnp.array([[1, 0], [-0.3, 0.4]])

    free, positive = zk.State(), zk.State(min=0)
    kinds = {
        "one state": ([free], lambda x: x - x**3, lambda x: 1),
        "one state, a reflecting wall": ([positive], lambda x: -x, lambda x: 1),
        "one state, square-root noise": ([positive], lambda x: 1 - x, jnp.sqrt),
        "Heston": ([free, positive], lambda x: jnp.array([-x[1] / 2, 1 - x[1]]), heston),
        "three positive states, proportional noise": ([positive] * 3, food_chain, lambda x: x / 5),
        "six states": ([free] * 6, lambda x: x - x**3, lambda x: 1),
        "six states, noise that depends on them": ([free] * 6, lambda x: x - x**3, lambda x: jnp.sqrt(1 + x**2)),
    }
    for name, (states, drift, diffusion) in kinds.items():
        model = zk.Model(
            dict(zip("abcdef", states, strict=False)),
            drift=lambda x, t, p, f=drift: f(x),
            diffusion=lambda x, t, p, f=diffusion: f(x),
            prior=[1.0] * len(states),
            observations={"y": models.read(0, 1.0)},
        )
        table, options = {"t": [0, 1], "y": [1, 1]}, dict(GUIDED, particles=10_000, substeps=100)
        call = zk.likelihood(model, table, **options)
        print(f"{name:<44}{1000 * measure(lambda _, call=call: call(), 2)['seconds']:6.0f} ns", flush=True)


def default():
    (model, table, truth), start = rotated_product(), time.process_time()
    result = zk.filter(model, table, **GUIDED)
    print(f"{time.process_time() - start:.0f} s, error {result.loglik - truth:.3f}, claimed {result.loglik_error:.3f}")


def rotated_product(dim=6, rows=50):
    """Independent wells of random depth, seen in a rotated frame; and the exact log-likelihood."""
    rng = np.random.default_rng(0)
    Q, depths = np.linalg.qr(rng.normal(size=(dim, dim)))[0], rng.uniform(0.5, 2, dim)
    common = dict(diffusion=1, prior=Normal(0, 0.7))
    well = zk.Model(
        1,
        drift=lambda x, t, p: p.a * x * (1 - x**2),
        observations={"y": models.read(0, 1.0)},
        parameters={"a": 1},
        **common,
    )
    names = tuple(f"y{i}" for i in range(dim))
    model = zk.Model(
        dim,
        drift=lambda x, t, p: Q.T @ (depths * (Q @ x) * (1 - (Q @ x) ** 2)),
        observations={names: lambda x, t, p: Normal(Q @ x, jnp.ones(dim))},
        **common,
    )
    table = zk.simulate(model, until=0.2 * (rows - 1), every=0.2).to_frame()
    each = ({"t": table["time"], "y": table[name]} for name in names)
    return model, table, sum(zk.filter(well.with_parameters(a=a), y).loglik for a, y in zip(depths, each, strict=True))


def honesty(*cases):
    triples = zip(cases[::3], cases[1::3], cases[2::3], strict=True)
    problems = [(zk.load_model(model), table, float(truth)) for model, table, truth in triples] or [rotated_product()]
    for model, table, truth in problems:
        found = []
        for seed in range(100):
            try:
                result = zk.filter(model, table, **GUIDED, particles=2048 * (1 + (not cases)), seed=seed)
                found.append((result.loglik - truth, result.loglik_error))
            except zk.AccuracyError:
                pass
        errors, claimed = np.transpose(found)
        print(
            f"{model.source}: RMS ratio {np.sqrt(np.mean((errors / claimed) ** 2)):.2f}, "
            f"mean error {errors.mean():.3f}, mean claim {claimed.mean():.3f}, {100 - len(found)} refused",
            flush=True,
        )


if __name__ == "__main__":
    {"speed": speed, "steps": steps, "default": default, "honesty": honesty}[sys.argv[1]](*sys.argv[2:])
