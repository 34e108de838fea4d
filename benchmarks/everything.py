"""Time every feature through Python and the command, first and again, at its usual size and at ten times that.

    python benchmarks/everything.py [WORD ...] [--two-cores]

It prints the table of docs/benchmarks.md, for the jobs whose names hold one of the words. Figures are CPU seconds on
one core. With --two-cores it prints the table's last columns instead: Python's calls in wall-clock seconds, which needs
a quiet machine.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import cache

TWO = "--two-cores" in sys.argv
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1 - TWO :])
os.environ.update(OMP_NUM_THREADS=str(1 + TWO), JAX_PLATFORMS="cpu")

import jobs  # noqa: E402


def clock():
    return time.perf_counter() if TWO else time.process_time() + sum(os.times()[2:4])


def timed(call):
    start = clock()
    call()
    return clock() - start


def in_python(job):
    """The first call, imports included; a later one; and a later one at ten times the size."""
    start, call = clock(), job.python(job.size)
    call()
    first, warm, large = clock() - start, timed(call), job.python(10 * job.size)
    large()
    return [first, warm, timed(large)]


def as_command(job):
    """With an empty cache; again; and then at ten times the size, which may compile more."""
    with tempfile.TemporaryDirectory() as folder:

        def run(size):
            arguments, settings = job.command(size), os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
            with open(arguments.pop(2) if arguments[0] == "stream" else os.devnull) as rows:
                line = [sys.executable, "-m", "zakai", *arguments]
                subprocess.run(line, stdin=rows, stdout=subprocess.DEVNULL, env=settings, check=True)

        return [timed(lambda size=size: run(size * job.size)) for size in (1, 1, 10)]


@cache
def baseline(key):
    job = next(job for job in jobs.JOBS.values() if (job.model or job.baseline, job.size) == key)
    return timed(job.baseline(job.size))


def row(name):
    job = jobs.JOBS[name]
    for size in (job.size, 10 * job.size) if job.model else ():
        jobs.table(job.model, size)
    settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    line = [sys.executable, __file__, "--here", name, *["--two-cores"] * TWO]
    seconds = json.loads(subprocess.run(line, stdout=subprocess.PIPE, env=settings, check=True).stdout)
    if not TWO:
        seconds += as_command(job) if job.command else [None] * 3
        seconds.append(job.baseline and baseline((job.model or job.baseline, job.size)))
    cells = ("" if s is None else f"{s:.2g}" if s < 10 else f"{s:.0f}" for s in seconds)
    return f"| {name} | {job.size:,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    if "--here" in sys.argv:
        sys.exit(print(json.dumps(in_python(jobs.JOBS[words[0]]))))
    header = "| job | size | Python, first | again | 10× |" + " command, first | again | 10× | baseline |" * (not TWO)
    print(header, "| --- " * (header.count("|") - 1) + "|", sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as work, chdir(work):
        for name in jobs.JOBS:
            if not words or any(word in name for word in words):
                print(row(name), flush=True)
