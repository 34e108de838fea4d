"""The cubic sensor, on which the extended Kalman filter never leaves its prior: python cubic_sensor.py PICTURE"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import zakai as zk

model = zk.load_model(Path(__file__).with_suffix(".toml"))
data = zk.simulate(model, until=10, every=0.01, seed=3).to_frame()
filters = {"grid": zk.filter(model, data, tol=1e-3), "ekf": zk.filter(model, data, method="ekf")}

figure = Figure(figsize=(8, 5.5), layout="constrained")
record, *panels = figure.subplots(3, sharex=True, height_ratios=(1, 2, 2))
record.plot(data["time"], data["y"], color="0.3", linewidth=0.8)
record.set_ylabel("the record Y")
for axes, (name, result) in zip(panels, filters.items(), strict=True):
    error = np.sqrt(np.mean((result.mean[:, 0] - data["x"]) ** 2))
    print(f"{name}: the mean is {error:.2f} from the truth; log-likelihood {result.loglik:.1f}")
    axes.fill_between(data["time"], *result.quantiles([0.05, 0.95])[:, 0].T, alpha=0.25, label="90% of the law")
    axes.plot(data["time"], result.mean[:, 0], label="its mean")
    axes.plot(data["time"], data["x"], color="black", linewidth=0.6, label="the truth")
    axes.set(ylabel="x", title=f"{name}: RMS error {error:.2f}")
panels[0].legend(ncols=3, frameon=False)
panels[1].set_xlabel("time")
figure.savefig(sys.argv[1], dpi=90)
