"""Streams: the time of a row, memory over a long run, and a process that is killed at random moments.

Run `python benchmarks/streaming.py speed|memory|kills [kalman|grid|timed]`, on one core.
"""

import io
import json
import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

import zakai as zk

DRIFTS = {"kalman": "-x", "grid": "4 * x * (1 - x^2)", "timed": "sin(t) - x"}
MODEL = """
[states.x]
drift = "{}"
diffusion = "1"
prior = "Normal(0, 1)"

[observations]
y = "Normal(x, 0.5)"
"""


def rows(method, irregular=False):
    """Without end, from the model by Euler's steps. The gap is 0.1, or uniform from 0.05 to 0.15."""
    rng, t, x = np.random.default_rng(0), 0.0, 1.0
    while True:
        gap = rng.uniform(0.05, 0.15) if irregular else 0.1
        for noise in rng.normal(size=10).tolist():
            x += (4 * x * (1 - x * x) if method == "grid" else -x) * gap / 10 + noise * (gap / 10) ** 0.5
        t = round(t + gap, 9)
        yield {"t": t, "y": round(x + 0.5 * rng.normal(), 4)}


def speed(folder, methods):
    """The median and mean CPU time of rows 201 to 5200, in batches of 200, beside a jitted call that does nothing."""
    idle, vector = jax.jit(lambda x: x + 1), np.zeros(8, np.float32)
    idle(vector)
    for method in methods:
        for irregular in (False, True):
            stream, feed = zk.Stream(zk.load_model(folder / method)), list(islice(rows(method, irregular), 5200))
            times = []
            for first in range(0, len(feed), 200):
                start = time.process_time()
                for row in feed[first : first + 200]:
                    stream.update(row)
                times.append((time.process_time() - start) / 0.2)
            start = time.process_time()
            for _ in range(5000):
                np.asarray(idle(vector))
            call, usual = (time.process_time() - start) / 5, np.median(times[1:])
            print(
                f"{method}, {'irregular' if irregular else 'regular'} gaps: {usual:.3f} ms, or {usual / call:.1f} "
                f"idle calls; {np.mean(times[1:]):.3f} ms with planning. The first 200 rows took {times[0] / 5:.1f} s."
            )


def memory(folder, methods):
    for method in methods:
        stream, feed = zk.Stream(zk.load_model(folder / method), folder / f"{method}.state"), rows(method)
        for total in (10_000, 30_000, 100_000):
            for row in islice(feed, total - stream.rows):
                stream.update(row)
            stream.save()
            peak, size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, stream.path.stat().st_size / 1024
            print(f"{method}, {total:,} rows: peak memory {peak:.1f} MiB, state {size:.0f} KiB")


def kills(folder, methods, count=100):
    """Each run gets the feed from a random row that was printed before, and SIGKILL soon after its first line."""
    rng = np.random.default_rng(1)
    for method in methods:
        feed = [f"{row['t']},{row['y']}\n".encode() for row in islice(rows(method), 60 * count)]
        call = [sys.executable, "-m", "zakai", "stream", str(folder / method)]
        whole = subprocess.run(call, input=b"t,y\n" + b"".join(feed), stdout=subprocess.PIPE, check=True)
        wanted, printed, repeats, killed = whole.stdout.splitlines(True), 0, 0, 0
        while printed < len(feed):
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            with subprocess.Popen([*call, "--state", str(folder / f"{method}.state")], **options) as process:
                start, last = rng.choice([0, printed, rng.integers(printed + 1)]), killed == count
                new = feed[printed:] if last else feed[printed : printed + 60]
                blocks = [b"t,y\n" + b"".join(feed[start:printed]) + new[0], *new[1:]]
                lines, doom = [], None if last else rng.uniform(0, 0.05)
                writer = threading.Thread(target=_send, args=(process, blocks, lines, doom))
                writer.start()
                lines.extend(line for line in io.BufferedReader(process.stdout) if line.endswith(b"\n"))
                writer.join()
            killed += process.returncode == -9
            assert process.returncode in (0, -9)
            for line in lines:
                row = json.loads(line)["rows"]
                assert row <= printed + 1 and line == wanted[row - 1], f"row {row} after {killed} kills"
                printed, repeats = max(printed, row), repeats + (row <= printed)
        print(f"{method}: {killed} kills, and all {printed} lines equal the uninterrupted ones; {repeats} came twice.")


def _send(process, blocks, lines, doom):
    with suppress(BrokenPipeError):
        process.stdin.writelines(blocks[:1])
        while doom is not None and not lines and process.poll() is None:
            time.sleep(0.005)
        if doom is not None:
            threading.Timer(doom, process.kill).start()
        for block in blocks[1:]:
            process.stdin.write(block)
            time.sleep(0.0005 * (doom is not None))
        if doom is None:
            process.stdin.close()
        process.wait()


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        for method, drift in DRIFTS.items():
            Path(name, method).write_text(MODEL.format(drift))
        {"speed": speed, "memory": memory, "kills": kills}[sys.argv[1]](Path(name), sys.argv[2:] or ["kalman", "grid"])
