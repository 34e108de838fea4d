"""The other libraries. `python peers.py NAME` prints one timing as JSON; run.py calls it in the peer's environment."""

import json
import os
import sys
from datetime import datetime, timedelta

import data
import numpy as np
from timing import measure

PARTICLES, SUBSTEPS = int(os.environ.get("PARTICLES", 10_000)), 10


def bootstrap(readings, start, move, log_weight, repeats, resample=1.0):
    """A bootstrap filter that resamples systematically, by default at every row. Its model is plain NumPy."""
    import particles

    def run(seed):
        np.random.seed(seed)
        draw = np.random.default_rng(seed).standard_normal
        model = particles.FeynmanKac(T=len(readings))
        model.M0 = lambda count: start(draw)
        model.M = lambda row, x: move(x, draw)
        model.logG = lambda row, _, x: log_weight(readings[row], x)
        smc = particles.SMC(fk=model, N=PARTICLES, resampling="systematic", ESSrmin=resample)
        smc.run()
        return smc.logLt

    return measure(run, repeats)


def log_normal(error, sd):
    return -0.5 * (error / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def volatility():
    return bootstrap(
        data.volatility(),
        lambda draw: 0.25 / np.sqrt(1 - 0.95**2) * draw(PARTICLES) - 1,
        lambda x, draw: 0.95 * x - 0.05 + 0.25 * draw(PARTICLES),
        lambda y, x: -0.5 * (x + y * y * np.exp(-x) + np.log(2 * np.pi)),
        repeats=9,
    )


def double_well():
    h = 0.1 / SUBSTEPS

    def euler(x, draw):
        for _ in range(SUBSTEPS):
            x = x + h * data.well_drift(x) + h**0.5 * draw(PARTICLES)
        return x

    return bootstrap(
        data.double_well(), lambda draw: euler(draw(PARTICLES), draw), euler, lambda y, x: log_normal(y - x, 0.5), 5
    )


def sensor(rows):
    """The start of the continuous record, with one Euler step for each sample."""
    h, sd = data.SENSOR_GAP, data.SENSOR_SD
    return bootstrap(
        data.sensor(int(rows)),
        lambda draw: draw(PARTICLES),
        lambda x, draw: x + h * data.well_drift(x) + h**0.5 * draw(PARTICLES),
        lambda change, x: x * (change - x * h / 2) / sd**2,
        repeats=7,
        resample=0.5,
    )


def heun(drift, noisy, sd, gap):
    """The move across a gap, with noise on the states in the slice `noisy`. Euler's bias would swamp the result."""
    h = gap / SUBSTEPS

    def move(x, draw):
        x = x.T.copy()
        for _ in range(SUBSTEPS):
            before = drift(x)
            x[noisy] += sd * h**0.5 * draw(x[noisy].shape)
            x += h / 2 * (before + drift(x + h * before))
        return x.T

    return move


def duffing():
    move = heun(data.duffing_drift, slice(1, 2), 0.7, 0.2)
    return bootstrap(
        data.duffing(), lambda draw: draw((PARTICLES, 2)), move, lambda y, x: log_normal(y - x[:, 0], 0.5), 5
    )


def lorenz():
    return bootstrap(
        data.lorenz(),
        lambda draw: data.LORENZ_START + 2**0.5 * draw((PARTICLES, 3)),
        heun(data.lorenz_drift, slice(3), 1.0, 0.05),
        lambda y, x: log_normal(y - x, 2.0).sum(1),
        repeats=5,
    )


def autoregression(dim):
    """With its default settings, under which statsmodels freezes the gain once it has converged."""
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    dim = int(dim)
    eye, (A, cov) = np.eye(dim), data.autoregression_law(dim)
    kalman = KalmanFilter(dim, dim, design=eye, obs_cov=eye / 4, transition=A, selection=eye, state_cov=eye / 10)
    kalman.bind(data.autoregression(dim))
    kalman.initialize_known(np.zeros(dim), cov)
    return measure(lambda _: kalman.loglike(), 9)


def tracking():
    """Stone Soup's point-mass filter, 121² points over ±4 sds. Its value is the RMS error of the means, in sds."""
    from stonesoup.functions import grid_creation
    from stonesoup.models.measurement.linear import LinearGaussian
    from stonesoup.models.transition.linear import ConstantVelocity
    from stonesoup.predictor.pointmass import PointMassPredictor
    from stonesoup.types.array import StateVectors
    from stonesoup.types.detection import Detection
    from stonesoup.types.hypothesis import SingleHypothesis
    from stonesoup.types.state import PointMassState
    from stonesoup.updater.pointmass import PointMassUpdater

    (readings, means, sds), width = data.tracking(), 4
    sensor, shape, epoch = LinearGaussian(2, (0,), np.eye(1)), np.full(2, 121), datetime(2000, 1, 1)
    predictor, updater = PointMassPredictor(ConstantVelocity(1.0), sFactor=width), PointMassUpdater(sensor)

    def run(_):
        nodes, spacing, axes, centre, basis = grid_creation(np.zeros((2, 1)), np.eye(2), width, 2, shape)
        density = np.exp(-(nodes**2).sum(0) / 2)
        density /= density.sum() * np.prod(spacing)
        layout = dict(grid_delta=spacing, grid_dim=axes, center=centre, eigVec=basis, Npa=shape)
        state, found = PointMassState(StateVectors(nodes), timestamp=epoch, weight=density, **layout), []
        for row, reading in enumerate(readings, 1):
            when = epoch + timedelta(seconds=row)
            seen = Detection([[reading]], timestamp=when, measurement_model=sensor)
            state = updater.update(SingleHypothesis(predictor.predict(state, timestamp=when), seen))
            found.append(np.ravel(state.mean))
        return np.sqrt(np.mean(((found - means) / sds) ** 2))

    return measure(run, 1)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
