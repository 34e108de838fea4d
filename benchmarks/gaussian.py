"""The EKF and the UKF beside dynamax's, on 1000 rows of Lorenz-63 and one core.

    python benchmarks/gaussian.py

dynamax filters a chain: five Runge-Kutta steps, then noise. zakai filters the same chain, and also the SDE, whose noise
enters along the way. Times are CPU seconds. Each line runs in a new process, and its first call includes compilation.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import run  # noqa: F401  # first, since it pins the process to one core

# isort: split
import data
import numpy as np
from gaussian_peer import GAP, ROWS, SD, SUBSTEPS, drift, flow
from timing import measure

import zakai as zk
from zakai.laws import Normal

DYNAMAX = "dynamax==1.0.3"

FORMS = {
    "the same chain": (dict(next=lambda x, t, p: Normal(flow(x), GAP**0.5)), {}),
    "the SDE, 5 substeps": (dict(drift=lambda x, t, p: drift(x), diffusion=1.0), {"substeps": SUBSTEPS}),
    "the SDE, step control": (dict(drift=lambda x, t, p: drift(x), diffusion=1.0), {}),
}


def ours(method, form):
    """The pass that gives every row's moments, as the peer's call does; and all of `zk.filter`, checks included."""
    dynamics, options = FORMS[form]
    sensor = {("a", "b", "c"): lambda x, t, p: Normal(x, SD)}
    model = zk.Model(3, prior=Normal(data.LORENZ_START, 2**0.5), observations=sensor, **dynamics)
    table = {"t": GAP * np.arange(ROWS), **dict(zip("abc", data.lorenz(ROWS).T, strict=True))}
    for module in ("inference.filter", "solvers.gaussian.solver"):
        import_module(f"zakai.{module}")  # the peer's import is not timed either
    whole = measure(lambda _: zk.filter(model, table, method=method, **options).loglik, 11)
    laws = zk.filter(model, table, method=method, **options).laws
    sweep = measure(lambda _: laws.run.infos(laws.params).loglik.sum(), 21)
    loglik = zk.likelihood(model, table, method=method, **options)
    alone = measure(lambda _: loglik(), 21)
    return sweep | {"first": whole["first"], "whole": whole["seconds"], "alone": alone["seconds"]}


def timed(*command):
    cold = {name: value for name, value in os.environ.items() if "CACHE" not in name or "JAX" not in name}
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=cold).stdout.splitlines()[-1])


def main():
    uv = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable, "--with", DYNAMAX]
    uv += ["--with", "scipy"]
    for method in ("ekf", "ukf"):
        theirs = timed(*uv, "python", "-W", "ignore", Path(__file__).with_name("gaussian_peer.py"), method)
        print(method)
        run.show(DYNAMAX, theirs, f"loglik {theirs['values'][0]:.6f}")
        for form in FORMS:
            mine = timed(sys.executable, __file__, method, form)
            ratio = theirs["seconds"] / mine["seconds"]
            whole = f"zk.filter {1000 * mine['whole']:.1f} ms, zk.likelihood {1000 * mine['alone']:.1f} ms"
            run.show(form, mine, f"loglik {mine['values'][0]:.6f}; {ratio:.3g}× the peer's speed; {whole}")


if __name__ == "__main__":
    print(json.dumps(ours(*sys.argv[1:]))) if sys.argv[1:] else main()
