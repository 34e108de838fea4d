"""py-pde on one workload: `python spde_peer.py burgers numba` prints one timing as JSON."""

import json
import sys
from functools import cache

import numpy as np
from timing import measure

VISCOSITY, END = 0.1, 2.0
SIDE, NOISE, UNTIL = 128, 0.1, 50.0


def cole_hopf(x):
    """Burgers from sin x, at END."""
    s = np.linspace(-8, 8, 2001)[:, None]
    weight = np.exp(np.cos(x - s) / (2 * VISCOSITY) - s**2 / (4 * VISCOSITY * END))
    return (s / END * weight).sum(0) / weight.sum(0)


def runner(equation, start, dt, backend):
    """A function from a list of times to the values at them. Its stepper is built in the first call, and kept."""
    import pde

    @cache
    def stepper():
        return pde.EulerSolver(equation, backend=backend, adaptive=False).make_stepper(start, dt)

    def run(times):
        state, frames = start.copy(), []
        for before, after in zip(times, times[1:], strict=False):
            stepper()(state, before, after)
            frames.append(np.array(state.data))
        return np.array(frames)

    return run


def burgers(backend, cells=1024):
    """The values are the largest errors."""
    import pde

    grid = pde.CartesianGrid([(0, 2 * np.pi)], cells, periodic=True)
    x, steps = grid.axes_coords[0], np.ceil(END * VISCOSITY / (0.25 * (2 * np.pi / cells) ** 2))
    # Its JAX back end has no d_dx.
    slope, consts = ("dot(gradient(u), e)", {"e": pde.VectorField(grid, 1.0)}) if backend == "jax" else ("d_dx(u)", {})
    equation, exact = pde.PDE({"u": f"-u * {slope} + {VISCOSITY} * laplace(u)"}, consts=consts), cole_hopf(x)
    run = runner(equation, pde.ScalarField(grid, np.sin(x)), END / steps, backend)
    return measure(lambda _: abs(run([0.0, END]) - exact).max(), 9 if backend == "numba" else 2)


def _allen_cahn(level, dt, backend):
    import pde

    equation = pde.PDE({"u": "laplace(u) + u - u**3"}, noise=NOISE**2, rng=np.random.default_rng(0))
    return runner(equation, pde.ScalarField(pde.UnitGrid([SIDE, SIDE], periodic=True), level), dt, backend)


def allen_cahn(backend):
    """The values are the mean squares at the end."""
    run = _allen_cahn(0.0, 0.01, backend)
    return measure(lambda _: np.mean(run([0.0, UNTIL]) ** 2), 2)


def variance_error(backend):
    """The relative error at dt = 0.01 of the variance within one phase, by Richardson's rule from dt = 0.0025."""
    times = np.arange(0, 16.1, 0.25).tolist()
    coarse, fine = (_allen_cahn(1.0, dt, backend)(times)[8:].var() for dt in (0.01, 0.0025))
    return coarse / (fine - (coarse - fine) / 3) - 1


if __name__ == "__main__":
    workload = {f.__name__: f for f in (burgers, allen_cahn, variance_error)}[sys.argv[1]]
    print(json.dumps(workload(sys.argv[2])))
