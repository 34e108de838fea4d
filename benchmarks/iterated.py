"""pypomp's iterated filtering, for fit.py: reads times, readings and a start as JSON, and prints its estimate.

It uses 1000 particles, and a random walk of sd 0.02 that halves every 50 iterations.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pypomp as pp
from jax import random
from jax.scipy.stats import norm

POSITIVE = ("kappa", "sigma", "a", "w")


def volatility():
    """dx = kappa (mu - x) dt + sigma dW from its stationary law, y ~ Normal(0, exp(x / 2)); exact steps."""

    def rinit(theta_, key, covars, t0):
        return {"X": theta_["mu"] + theta_["sigma"] / jnp.sqrt(2 * theta_["kappa"]) * random.normal(key)}

    @pp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        x, mu, kept = X_["X"], theta_["mu"], jnp.exp(-theta_["kappa"] * dt)
        sd = theta_["sigma"] * jnp.sqrt((1 - kept**2) / (2 * theta_["kappa"]))
        return {"X": mu + kept * (x - mu) + sd * random.normal(key, x.shape)}

    def dmeas(Y_, X_, theta_, covars, t):
        return norm.logpdf(Y_["y"], 0, jnp.exp(X_["X"] / 2))

    return {"rinit": rinit, "rproc": rproc, "dmeas": dmeas, "nstep": 1}


def well():
    """dx = (b - a (x - c)((x - c)² - w²)) dt + sigma dW from Normal(-40, 1), y ~ Normal(x, tau); tau is fixed."""

    def rinit(theta_, key, covars, t0):
        return {"X": random.normal(key) - 40}

    @pp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        x, d = X_["X"], X_["X"] - theta_["c"]
        drift = theta_["b"] - theta_["a"] * d * (d**2 - theta_["w"] ** 2)
        return {"X": x + dt * drift + theta_["sigma"] * jnp.sqrt(dt) * random.normal(key, x.shape)}

    def dmeas(Y_, X_, theta_, covars, t):
        return norm.logpdf(Y_["y"], X_["X"], theta_["tau"])

    return {"rinit": rinit, "rproc": rproc, "dmeas": dmeas, "nstep": 10}


def rescaled(f):
    return lambda theta: {name: f(value) if name in POSITIVE else value for name, value in theta.items()}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    problem = json.load(sys.stdin)
    start, t = problem["start"], np.array(problem["t"])
    model = pp.Pomp(
        ys=pd.DataFrame({"y": problem["y"]}, index=t),
        theta=pp.PompParameters(start),
        statenames=["X"],
        t0=float(t[0] - 1e-9),
        par_trans=pp.ParTrans(rescaled(jnp.log), rescaled(jnp.exp)),
        **{"volatility": volatility, "well": well}[sys.argv[1]](),
    )
    walk = pp.RWSigma({name: 0.02 * (name != "tau") for name in start}).geometric_cooling(0.5)
    model.mif(J=1000, M=int(sys.argv[2]), rw_sd=walk, key=random.key(0))
    print(json.dumps({name: float(model.traces()[name].iloc[-1]) for name in start}))
