"""Recover a flow from a few noisy velocity sensors: python examples/navier_stokes.py [PICTURE]

The truth is a forced 2-D Navier–Stokes flow on 64² points. The filter's model has 24², starts from rest, and sees
neither the forcing nor the truth's initial state.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import zakai as zk

flow = zk.spde.NavierStokes(viscosity=0.02, damping=0.05, noise="0.7 * (k > 1.5) * (k < 3.5)")
developed = zk.spde.solve(flow, np.zeros((64, 64)), [0, 20], seed=1).values[-1]
truth = zk.spde.solve(flow, developed, np.linspace(0, 10, 41), seed=2)

rng = np.random.default_rng(0)
sensors = (np.indices((6, 6)).reshape(2, -1).T + rng.uniform(0.15, 0.85, (36, 2))) * 2 * np.pi / 6
model = zk.spde.SensorModel(flow, np.zeros((24, 24)), sensors, reads="velocity", sd=0.05, spread="2 / (1 + (k / 3)^3)")
result = zk.filter(model, model.read(truth, seed=3), method="enkf", particles=200, localisation=np.inf)

mean, sd = model.field(result, points=64).values, np.sqrt((result.sd**2).sum(1)) / (2 * np.pi)
error, size = (np.sqrt((u**2).mean((1, 2))) for u in (mean - truth.values, truth.values))
print(f"RMS vorticity {size[20:].mean():.3f}, error {error[20:].mean():.3f}, the filter's own sd {sd[20:].mean():.3f}")

if len(sys.argv) > 1:
    figure = Figure((9.6, 3.1), dpi=100, layout="constrained")
    *maps, curves = figure.subplots(1, 3)
    top = abs(truth.values[-1]).max()
    for ax, u, title in zip(maps, (truth.values, mean), ("True vorticity at t = 10", "The filter's mean"), strict=True):
        ax.imshow(
            u[-1].T, "RdBu_r", vmin=-top, vmax=top, origin="lower", extent=[0, 2 * np.pi] * 2, interpolation="spline16"
        )
        ax.set(title=title, xticks=[], yticks=[])
    maps[1].plot(*sensors.T, "k.", markersize=4)
    for values, label, colour in (
        (size, "vorticity", "#5c6673"),
        (error, "error", "#d9541e"),
        (sd, "own sd", "#12355b"),
    ):
        curves.plot(truth.times, values, label=label, color=colour)
    curves.set(title="RMS over the domain", xlabel="t", ylim=(0, None))
    curves.spines[["top", "right"]].set_visible(False)
    curves.legend(frameon=False, loc="center right")
    figure.savefig(sys.argv[1])
