"""A population lags behind an optimum that moves at a steady speed, and pays for the lag in growth.

Under the fitness -k (x - vt)² / 2 the lag tends to v / (c √k), and the variance to c / √k.
"""

import numpy as np

import zakai as zk

k, c, v = 1.0, 0.4, 0.5
times = np.linspace(0, 20, 101)
flow = zk.selection.evolve(lambda x, t: -k * (x - v * t) ** 2 / 2, zk.laws.Normal(0, 0.2), times, mutation=c)
print(f"lag {v * times[-1] - flow.mean[-1, 0]:.4f}, and in the limit {v / (c * k**0.5):.4f}")
print(f"mean fitness {flow.mean_fitness[-1]:.4f}, of which the lag costs {v**2 / (2 * c**2):.4f}")

figure = flow.plot()
figure.axes[0].plot(times, v * times, color="#2e8b57", linestyle=":", label="optimum")
figure.axes[0].legend(handles=figure.axes[0].lines[-1:], frameon=False)
figure.savefig("moving_optimum.png", dpi=80)
