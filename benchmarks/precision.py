"""Draw the error of the log-likelihood against time, beside a particle filter's.

python benchmarks/precision.py docs/precision.png
"""

import os
import sys

from run import PARTICLES, ours, peer  # isort: skip  (it pins the core before NumPy starts)

import models
import numpy as np
from matplotlib.figure import Figure

# The last tolerance of each gives the reference value.
PANELS = {
    "double_well": ("Double well: 1 state, 1000 rows", (1e-2, 1e-4, 1e-6, 1e-9)),
    "duffing": ("Duffing: 2 states, 200 rows", (1e-1, 1e-2, 1e-3, 3e-5)),
}


def draw(axes, name, title, tols):
    *mine, reference = (ours(getattr(models, name)(), tol) for tol in tols)
    truth, theirs = reference["values"][0], {}
    for count in (1000, 10_000, 30_000):
        os.environ["PARTICLES"] = str(count)
        theirs[f"{count:,}"] = peer(PARTICLES, name)
    curves = {
        "zakai, by tol": {
            f"{tol:g}": (t["seconds"], abs(t["values"][0] - truth)) for tol, t in zip(tols, mine, strict=False)
        },
        "particles, by number (RMS of 6 seeds)": {
            label: (t["seconds"], float(np.sqrt(np.mean(np.subtract(t["values"], truth) ** 2))))
            for label, t in theirs.items()
        },
    }
    for label, points in curves.items():
        print(name, label, points, flush=True)
        axes.loglog(*zip(*points.values(), strict=True), "o-", label=label)
        for text, point in points.items():
            axes.annotate(text, point, xytext=(5, 5), textcoords="offset points", fontsize=8)
    axes.set(title=title, xlabel="CPU seconds a call, warm", ylabel="error of the log-likelihood")
    axes.margins(0.15)
    axes.legend(loc="lower right", fontsize=8)


if __name__ == "__main__":
    figure = Figure((10, 4), layout="constrained")
    for axes, (name, panel) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        draw(axes, name, *panel)
    figure.savefig(sys.argv[1], dpi=110)
