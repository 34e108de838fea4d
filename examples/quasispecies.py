"""The error threshold of a quasispecies: past a critical rate of mutation, selection cannot keep the fittest sequence.

One master sequence of L binary letters grows at the rate s, and all others at 0. For long sequences the master's share
is 1 - L u / s below the threshold u = s / L, and next to nothing above it.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binom

import zakai as zk

L, s = 50, 1.0
errors = np.arange(L + 1)  # the fitness depends only on the number of wrong letters, so those numbers are the types
steps = np.diag(L - errors[:-1], 1) + np.diag(errors[1:], -1)
rates = np.linspace(0.001, 0.03, 30)


def fitness(x):
    return s * (x == 0)


flows = [zk.selection.evolve(fitness, 0, [0, 400], mutation=zk.selection.Rates(u * steps), tol=1e-4) for u in rates]
shares = np.array([flow.law(-1).weights for flow in flows])
print(f"the master's share falls below 1% at u = {rates[np.argmax(shares[:, 0] < 0.01)]:.3f}; s / L is {s / L:.3f}")

figure = Figure((7, 3.4), layout="constrained")
ax = figure.subplots()
for count in range(4):
    ax.plot(rates, shares[:, count], label=f"{count} wrong" if count else "master")
ax.plot(rates, shares[:, errors >= binom.ppf(0.001, L, 0.5)].sum(1), color="grey", label="as wrong as by chance")
ax.axvline(s / L, color="black", linestyle=":", linewidth=1)
ax.set(xlabel="rate of mutation of each letter", ylabel="share of the population")
ax.spines[["top", "right"]].set_visible(False)
ax.legend(frameon=False)
figure.savefig("quasispecies.png", dpi=80)
