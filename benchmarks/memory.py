"""Peak memory of a whole process that differentiates or smooths 100,000 rows of one state.

usage: python benchmarks/memory.py
"""

import resource
import subprocess
import sys

ROWS = 100_000


def measure(job, method):
    import jax
    import numpy as np

    import zakai as zk
    from zakai.laws import Normal

    model = zk.Model(
        1,
        parameters={"k": 1.0, "s": 1.0, "r": 0.5},
        drift=lambda x, t, p: -p.k * x if method == "kalman" else 4 * p.k * x * (1 - x**2),
        diffusion=lambda x, t, p: p.s,
        prior=Normal(0, 0.5),
        observations={"y": lambda x, t, p: Normal(x[0], p.r)},
    )
    drawn = zk.simulate(model, until=(ROWS - 1) / 8, every=1 / 8)
    data = {"t": drawn.times, "y": drawn.y[0, :, 0]}
    if job == "gradient":
        with jax.enable_x64(True):
            found = list(jax.grad(zk.likelihood(model, data))(model.values).values())
    else:
        found = zk.smooth(model, data).mean
    assert np.isfinite(found).all()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{job:10}{method:8}{peak / 1e6:6.0f} MB {usage.ru_utime + usage.ru_stime:6.1f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        for job in ("gradient", "smooth"):
            for method in ("kalman", "grid"):
                subprocess.run([sys.executable, __file__, job, method], check=True)
