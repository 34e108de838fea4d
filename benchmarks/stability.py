"""Check every proven bound of `zk.stability` on random models, or time whole proofs.

python benchmarks/stability.py [CASES_IN_EACH_FAMILY] [FAMILY ...]
python benchmarks/stability.py proofs
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

KALMAN = ("seasons", "oscillator")
"""These families are cheap, and get three times the cases."""

PROOFS = {
    "one state, tanh": {"x": "-tanh(x)"},
    "one state, moving with time": {"x": "-x - tanh(x - sin(t))"},
    "two states, coupled tanh": {"x": "-tanh(x) - tanh(x - y) / 2", "y": "-tanh(y) + tanh(x - y) / 2"},
    "two states, quartic": {"x": "-x * (1 + x^2 + y^2)", "y": "-y * (1 + x^2 + y^2)"},
    "two states, cone": {"x": "-x / sqrt(1 + x^2 + y^2)", "y": "-y / sqrt(1 + x^2 + y^2)"},
}


def proofs():
    """The command as a whole process, with an empty compilation cache."""
    for name, drifts in PROOFS.items():
        with tempfile.TemporaryDirectory() as folder:
            states = "".join(f'[states.{x}]\ndrift = "{b}"\ndiffusion = 1\nprior = 0\n' for x, b in drifts.items())
            records = "".join(f'seen_{x} = "Integrated(3 * {x}, 1)"\n' for x in drifts)
            (path := Path(folder, "model.toml")).write_text(f"{states}[observations]\n{records}")
            before, env = (
                resource.getrusage(resource.RUSAGE_CHILDREN),
                os.environ | {"JAX_COMPILATION_CACHE_DIR": folder},
            )
            said = subprocess.check_output([sys.executable, "-m", "zakai", "stability", path], text=True, env=env)
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
        print(f"{name:30}{seconds:5.1f} s   {said.splitlines()[0][:60]}", flush=True)


def bounds(count, names):
    from forgetful import FAMILIES, judge

    print("The greatest share of each bound that was used, and in how many cases there was one.")
    worst = 0
    for name in names or FAMILIES:
        found = [judge(name, seed) for seed in range(100, 100 + count * (3 if name in KALMAN else 1))]
        uses = {key: np.array([case[key] for case in found]) for key in found[0]}
        cells = (f"{key} {np.fmax.reduce(a):8.5f} ({np.isfinite(a).sum():2})" for key, a in uses.items())
        print(f"{name:12}", *cells, sep="   ", flush=True)
        worst = max(worst, np.nanmax([0, *np.ravel(list(uses.values()))]))
    return worst


if __name__ == "__main__":
    if sys.argv[1:] == ["proofs"]:
        proofs()
    else:
        sys.exit(bool(bounds(int((sys.argv[1:] or [17])[0]), sys.argv[2:]) > 1))
