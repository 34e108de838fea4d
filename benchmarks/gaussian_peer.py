"""dynamax's EKF or UKF on Lorenz-63: `python gaussian_peer.py ekf` prints one timing as JSON."""

import json
import sys

import data
import jax
import jax.numpy as jnp
import numpy as np
from timing import measure

ROWS, GAP, SUBSTEPS, SD = 1000, 0.05, 5, 2.0


def drift(x):
    return jnp.array([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]])


def flow(x, h=GAP / SUBSTEPS):
    def step(_, x):
        a = drift(x)
        b = drift(x + h / 2 * a)
        c = drift(x + h / 2 * b)
        return x + h / 6 * (a + 2 * b + 2 * c + drift(x + h * c))

    return jax.lax.fori_loop(0, SUBSTEPS, step, x)


def dynamax(name):
    """The sigma points are zakai's: √3 sds along each axis, equally weighted."""
    from dynamax import nonlinear_gaussian_ssm as ssm

    eye, readings = np.eye(3), jnp.asarray(data.lorenz(ROWS))
    params = ssm.ParamsNLGSSM(jnp.asarray(data.LORENZ_START), 2 * eye, flow, GAP * eye, lambda x: x, SD**2 * eye)
    if name == "ekf":
        run = jax.jit(lambda y: ssm.extended_kalman_filter(params, y))
    else:
        run = jax.jit(lambda y: ssm.unscented_kalman_filter(params, y, ssm.UKFHyperParams(1.0, 0.0, 0.0)))
    return measure(lambda _: np.ravel(run(readings).marginal_loglik)[-1], 21)


if __name__ == "__main__":
    print(json.dumps(dynamax(sys.argv[1])))
