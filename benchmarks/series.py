"""The cost of a row in many short series, against its cost in one long one.

python benchmarks/series.py [CASE ...] [--calls filter,smooth,likelihood,fit,command] [--series 10000] [--wall]

Series have 5 to 35 rows. Each figure is a whole warm call, from columns in memory or, for the command, from file to
file. It is CPU time, or with --wall, as a GPU needs, time on the clock.
"""

import argparse
import contextlib
import io
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import zakai as zk
from zakai.cli.process import run

HEAD = '[data]\nseries = "id"\n[parameters]\na = { value = 1.0, min = 0 }\ns = { value = 1.0, min = 0 }\n'
STATE = '[states.{}]\ndrift = "{}"\ndiffusion = "{}"\nprior = "Normal(0, 1)"\n'.format
SENSOR = '[observations]\ny = "Normal(x, 0.5)"\n'
LINE, WELL = STATE("x", "-a * x", "s"), STATE("x", "a * x * (1 - x^2)", "s")
SPRING, PENDULUM = (STATE("x", "v", "0") + STATE("v", f"-a * {pull} - v", "s") for pull in ("x", "sin(x)"))

CASES = {
    # name: states, regular gaps, the share of --series that it takes, options
    "kalman": (LINE, True, 1, {}),
    "kalman-2": (SPRING, True, 1, {}),
    "kalman-irregular": (SPRING, False, 1, {}),
    "mesh": (WELL, True, 1, {"tol": 1e-3}),
    "mesh-irregular": (WELL, False, 1, {"tol": 1e-3}),
    "ukf": (PENDULUM, True, 1, {"method": "ukf"}),
    "lattice": (PENDULUM, True, 0.01, {"tol": 0.05}),
    "projection": (WELL, True, 0.01, {"method": "projection", "degree": 4}),
    "enkf": (PENDULUM, True, 0.05, {"method": "enkf", "particles": 100}),
    "particle": (LINE, True, 0.02, {"method": "particle", "particles": 8192}),
}


def tables(count, regular):
    """The same readings of an autoregression, as many series and as one."""
    from scipy.signal import lfilter

    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(count), rng.integers(5, 36, count))
    gaps = np.full(len(labels), 0.25) if regular else rng.uniform(0.1, 0.4, len(labels))
    y = lfilter([0.4], [1, -0.8], rng.normal(size=len(labels))) + 0.5 * rng.normal(size=len(labels))
    return [{"t": np.cumsum(gaps), "id": own, "y": y} for own in (labels, 0 * labels)]


def prepared(call, model, data, options):
    """A function that makes the call."""
    if call == "likelihood":
        return partial(zk.likelihood(model, data, **options), {"a": 1.01})
    if call != "command":
        return partial(getattr(zk, call), model, data, **options)
    pd.DataFrame(data).to_csv(path := Path(model.source).with_name("data.csv"), index=False)
    flags = [f"--{name}={value}" for name, value in options.items()]

    def command():
        # A process would compile again whatever the table; here the command is given the model that is warm.
        zk.load_model = lambda _: model
        with contextlib.redirect_stdout(io.StringIO()):
            assert run(["filter", model.source, str(path), "--out", str(path.with_name("out.csv")), *flags]) == 0

    return command


def seconds(function, clock):
    """Of the first call, and the least of those after it, which are repeated for about half a second."""
    spent = []
    while len(spent) < 2 or sum(spent[1:]) < 0.5:
        start = clock()
        function()
        spent.append(clock() - start)
    return spent[0], min(spent[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--calls", default="filter")
    parser.add_argument("--series", type=int, default=10_000)
    parser.add_argument("--wall", action="store_true")
    parser.add_argument("--only-many", action="store_true", help="leave out the one long series")
    parser.add_argument("--threads", type=int, help="share out filter, smooth and fit among so many")
    asked, load = parser.parse_args(), zk.load_model
    clock = time.perf_counter if asked.wall else time.process_time
    print(f"{'case':18}{'call':12}{'series':>9}{'rows':>11}{'first, s':>10}{'µs a row':>10}{'in one':>10}{'ratio':>7}")
    for name in asked.cases:
        states, regular, share, options = CASES[name]
        options = options | ({"executor": ThreadPoolExecutor(asked.threads)} if asked.threads else {})
        both = tables(count := round(share * asked.series), regular)[: 2 - asked.only_many]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.toml").write_text(HEAD + states + SENSOR)
            model, rows = load(Path(folder, "model.toml")), len(both[0]["y"])
            for call in asked.calls.split(","):
                (first, many), *rest = (seconds(prepared(call, model, data, options), clock) for data in both)
                one = "".join(f"{1e6 * one / rows:10.3f}{many / one:7.2f}" for _, one in rest)
                print(f"{name:18}{call:12}{count:9,}{rows:11,}{first:10.1f}{1e6 * many / rows:10.3f}{one}", flush=True)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
