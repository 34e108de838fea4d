"""CPU seconds of `zk.filter` and `zk.smooth`: the first call, which compiles, and a later one.

usage: python benchmarks/smoothing.py [CASE...]
"""

import sys

import jax.numpy as jnp
from timing import measure

import zakai as zk
from zakai.laws import Normal


def model(states, drift, diffusion):
    read = {"y": lambda x, t, p: Normal(x[0], 0.5)}
    return zk.Model(states, drift=drift, diffusion=diffusion, prior=[Normal(0, 0.5)] * states, observations=read)


CASES = {
    "linear": (lambda: model(1, lambda x, t, p: -x, 1.0), 100_000),
    "oscillator": (lambda: model(2, lambda x, t, p: jnp.array([x[1], -x[0] - x[1]]), [0, 0.5]), 100_000),
    "well": (lambda: model(1, lambda x, t, p: 4 * x * (1 - x**2), 1.0), 10_000),
    "pendulum": (lambda: model(2, lambda x, t, p: jnp.array([x[1], -jnp.sin(x[0]) - x[1]]), [0, 0.5]), 100),
}


def compare(name):
    build, rows = CASES[name]
    drawn = zk.simulate(build(), until=(rows - 1) / 8, every=1 / 8)
    data = {"t": drawn.times, "y": drawn.y[0, :, 0]}
    # A model of its own for each, so that they share no compiled code.
    filtering, smoothing = (
        measure(lambda _, job=job, own=own: job(own, data).loglik, 3)
        for job, own in ((zk.filter, build()), (zk.smooth, build()))
    )
    parts = (
        f"{label} {filtering[key]:.3f} and {smoothing[key]:.3f} s, {smoothing[key] / filtering[key]:.1f}×"
        for label, key in (("first", "first"), ("later", "seconds"))
    )
    print(f"{name}, {rows:,} rows:", "; ".join(parts), flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        compare(name)
