"""Time `zakai fit` as a whole process on one core, with nothing cached; and pypomp's iterated filtering beside it.

    python benchmarks/fit.py MODEL DATA [--set NAME=VALUE ...] [--peer volatility|well]

The peer, which needs `uv`, runs the model of that name in iterated.py, so MODEL must be the same one with the same
parameters. Its iterations are doubled, each time in a new process, until it ends within 0.5 of the maximum.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import zakai as zk
from zakai.cli.options import parse_settings

UV = ["uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable, "--with", "pypomp==1.2.0"]


def timed(command, stdin=None):
    """The JSON that a process prints, and its CPU seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    output = subprocess.run(command, input=stdin, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout
    return json.loads(output.splitlines()[-1]), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def race(name, model, data, best, ours):
    loglik = zk.likelihood(model, data, tol=1e-3)
    rows = loglik.table.rows
    problem = json.dumps({"t": rows.t.tolist(), "y": rows.y[:, 0].tolist(), "start": model.values})
    subprocess.run([*UV, "python", "-c", "import pypomp"], check=True)  # installing is not timed
    for iterations in (5, 10, 20, 40, 80, 160, 320):
        script = ["python", "-W", "ignore", Path(__file__).with_name("iterated.py"), name, str(iterations)]
        values, seconds = timed(UV + script, problem)
        short = best - loglik(values)
        print(
            f"pypomp {seconds:6.1f} s   {iterations} iterations, {short:.2f} short; {seconds / ours:.1f}×", flush=True
        )
        if short <= 0.5:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a starting value")
    parser.add_argument("--peer", choices=["volatility", "well"])
    given = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    settings = [f"--set={setting}" for setting in given.set]
    fit, seconds = timed([sys.executable, "-m", "zakai", "fit", given.model, given.data, "--json", *settings])
    print(f"zakai  {seconds:6.1f} s   maximum {fit['loglik']:.6f}, with standard errors", flush=True)
    if given.peer:
        model = zk.load_model(given.model).with_parameters(**parse_settings(given.set))
        race(given.peer, model, given.data, fit["loglik"], seconds)


if __name__ == "__main__":
    main()
