"""Random problems that invite a confident wrong answer, with references from dense sums in logs.

Each family has one hidden number u and a trap: a narrow feature, a symmetric sensor with a weak tie-breaker, or a rare
event. Further states are independent Gaussians, the first of them turned by an angle with u, so the answer is known.
A family is one model with many parameters, so its cases share their compiled code.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from closed_forms import gauss_panels, kalman
from generated import Case
from scipy import linalg, special, stats

import zakai as zk
from zakai.laws import Mixture, MultiNormal, Normal, Poisson

normal = stats.norm.logpdf


def dense(nodes, log_prior, log_kernel, log_likelihoods):
    """Each row's log masses, not normalised. `nodes(k)` gives row k's points and their weights."""
    x, dx = nodes(0)
    logs, kernel = log_prior(x) + np.log(dx), None
    for k, log_likelihood in enumerate(log_likelihoods):
        if k:
            before, (x, dx) = x, nodes(k)
            if kernel is None or x is not before:
                kernel = log_kernel(before[:, None], x) + np.log(dx)
            top = (joint := logs[:, None] + kernel).max(0)
            logs = top + np.log(np.exp(np.maximum(joint - top, -60)).sum(0))
        logs = logs + log_likelihood(x)
        yield x, logs


def summary(rows):
    """The log-likelihood, and each row's mean and sd."""
    moments = []
    for x, logs in rows:
        weights = special.softmax(logs)
        moments.append((weights @ x, np.sqrt(weights @ (x - weights @ x) ** 2)))
    return special.logsumexp(logs), *np.transpose(moments)


def even(low, high, step):
    x = np.arange(low, high, step)
    return x, np.full(len(x), step)


def bump(u, p):
    return jnp.exp(-(((u - p["c"]) / p["w"]) ** 2) / 2)


def bell(u, c, w):
    return np.exp(-(((u - c) / w) ** 2) / 2)


def walk(rng, start, q, count):
    return start + q * np.append(0, rng.normal(size=count - 1)).cumsum()


# Each function below draws parameters and data, and returns them with the true filter of u.


def beam(rng):
    """A beam makes a wandering particle shine. It starts in the beam, beside it, or anywhere."""
    w, height, rows = 10 ** rng.uniform(-1, 1), rng.uniform(5, 40), 12
    s, q = w * 10 ** rng.uniform(1.5, 6), w * rng.uniform(0.15, 0.7)
    c = s * rng.uniform(-2, 2)
    path = walk(rng, rng.choice([c, c + 3 * w, s * rng.normal()], p=[0.5, 0.3, 0.2]), q, rows)
    y = rng.poisson(1 + height * bell(path, c, w))
    reach = 8 * w + 6 * q * rows**0.5
    near = even(c - 2 * reach, c + 2 * reach, min(q / 2, w / 10))
    likelihoods = [lambda x, y=y: stats.poisson.logpmf(y, 1 + height * bell(x, c, w)) for y in y]
    found = dense(lambda k: near, lambda x: normal(x, 0, s), lambda a, b: normal(b, a, q), likelihoods)

    def whole(k, x, logs):
        """Far from the beam the law is the prior's. A smooth window joins the two."""
        flat, sd = stats.poisson.logpmf(y[: k + 1], 1).sum(), np.sqrt(s**2 + k * q**2)
        grading = reach + np.append(np.arange(-8, 8) * w, np.geomspace(8 * w, 14 * sd, 60))
        far, dx = gauss_panels(np.concatenate([c - grading, c + grading]), 12)
        outer = flat + normal(far, 0, sd) + np.log(dx) + special.log_ndtr((abs(far - c) - 1.2 * reach) / w)
        return np.append(x, far), np.append(logs + special.log_ndtr((1.2 * reach - abs(x - c)) / w), outer)

    return dict(c=c, w=w, h=height, m=0, s=s, q=q), {"y": y}, summary(whole(k, *row) for k, row in enumerate(found))


def mirrored(sensor):
    def draw(rng):
        """The sensor cannot tell u from -u. The prior has the wrong sign, which only a weak reading shows."""
        m, q, r = rng.uniform(1.2, 2), rng.uniform(0.02, 0.04), rng.uniform(0.15, 0.3)
        s, weak = m * np.sqrt(2 / rng.uniform(10, 120)), m * np.sqrt(2 / rng.uniform(0.2, 0.8))
        rows = int(rng.uniform(0.7, 1.8) * (weak / s) ** 2) + 10
        path = -m + 0.3 * np.tanh(walk(rng, 0, q / 0.3, rows))
        y, z = sensor(path, np) + r * rng.normal(size=rows), path + weak * rng.normal(size=rows)
        nodes = even(-m - 3.5, m + 3.5, q / 1.7)
        likelihoods = [
            lambda x, y=y, z=z: normal(y, sensor(x, np), r) + normal(z, x, weak) for y, z in zip(y, z, strict=True)
        ]
        found = dense(lambda k: nodes, lambda x: normal(x, m, s), lambda a, b: normal(b, a, q), likelihoods)
        return dict(m=m, s=s, q=q, r=r, weak=weak), {"y": y, "z": z}, summary(found)

    return draw


def square(u, xp):
    return u**2


def distance(u, xp):
    return 2 * xp.sqrt(u**2 + 0.25)


def sharp(rng):
    """A very sharp reading of u², so that the law is two spikes, and a weak one of u."""
    q, r, rows = rng.uniform(0.05, 0.3), 10 ** rng.uniform(-5, -2), 15
    m, s, weak = rng.uniform(-2, 2), rng.uniform(1, 3), rng.uniform(3, 10)
    path = rng.choice([-1, 1]) * (2 + np.tanh(walk(rng, 0, q, rows)))
    y, z = path**2 + r * rng.normal(size=rows), path + weak * rng.normal(size=rows)

    def nodes(k):
        x, dx = even(y[k] ** 0.5 - 6 * r, y[k] ** 0.5 + 6 * r, r / 10)
        return np.append(-x, x), np.append(dx, dx)

    likelihoods = [lambda x, y=y, z=z: normal(y, x**2, r) + normal(z, x, weak) for y, z in zip(y, z, strict=True)]
    found = dense(nodes, lambda x: normal(x, m, s), lambda a, b: normal(b, a, q), likelihoods)
    return dict(m=m, s=s, q=q, r=r, weak=weak), {"y": y, "z": z}, summary(found)


def wells(rng):
    """A chain with two wells that it next to never leaves. It starts in one, and weak readings favour the other."""
    q, weak = rng.uniform(0.07, 0.14), rng.uniform(1.5, 2.5)
    rows = int(rng.uniform(0.1, 0.5) * (weak / q) ** 2)
    z, nodes = -1 + weak * rng.normal(size=rows), even(-3, 3, q / 3)
    likelihoods = [lambda x, z=z: normal(z, x, weak) for z in z]
    found = dense(lambda k: nodes, lambda x: normal(x, 1, q), lambda a, b: normal(b, np.tanh(2 * a), q), likelihoods)
    return dict(m=1, s=q, q=q, weak=weak), {"z": z}, summary(found)


def hunch(rng):
    """A vague prior with a very narrow part, which may be faint and far out."""
    s, rows = 10 ** rng.uniform(0, 2), 20
    w, c, share = s * 10 ** rng.uniform(-6, -1.5), s * rng.uniform(-3, 3), 10 ** rng.uniform(-6, 0)
    weak, q = s * 10 ** rng.uniform(-2, 0), s * 10 ** rng.uniform(-3, -1.5)
    z, gaps = walk(rng, c, q, rows) + weak * rng.normal(size=rows), np.append(0, np.ones(rows - 1))
    logs, means, variances = np.zeros((3, rows, 2))
    for i, (weight, mean, sd) in enumerate([(1, 0.0, s), (share, c, w)]):
        for k in range(rows):
            loglik, m, P = kalman(0.0, q, 1.0, weak**2, mean, sd**2, gaps[: k + 1], z[: k + 1])
            logs[k, i], means[k, i], variances[k, i] = loglik + np.log(weight / (1 + share)), m[-1, 0], P[-1, 0, 0]
    weights = special.softmax(logs, 1)
    mean = (weights * means).sum(1)
    sd = np.sqrt((weights * (variances + (means - mean[:, None]) ** 2)).sum(1))
    return dict(c=c, w=w, h=share, m=0, s=s, q=q, weak=weak), {"z": z}, (special.logsumexp(logs[-1]), mean, sd)


def trapdoor(rng):
    """A chain that is thrown far if it steps on a narrow spot, which in half of the cases it does."""
    w, c, height, q = 10 ** rng.uniform(-6, -1.5), rng.uniform(-1, 1), rng.uniform(4, 9), rng.uniform(0.4, 0.7)
    weak, rows, path = rng.uniform(0.4, 1), 12, [rng.normal()]
    thrown = rng.integers(2 * rows)
    for k in range(rows - 1):
        path.append(path[-1] / 2 + height * (k == thrown) + q * rng.normal())
    z = path + weak * rng.normal(size=rows)
    nodes = gauss_panels(np.union1d(np.arange(-8, 9 + height, 0.7), c + w * np.arange(-8, 8.1, 0.5)), 10)

    def kernel(a, b):
        return normal(b, a / 2 + height * bell(a, c, w), q)

    found = dense(lambda k: nodes, normal, kernel, [lambda x, z=z: normal(z, x, weak) for z in z])
    return dict(c=c, w=w, h=height, m=0, s=1, q=q, weak=weak), {"z": z}, summary(found)


def barrier(rng):
    """An SDE whose drift has a narrow bump, which is a step of a few nats in its potential."""
    w, c, height, weak, rows = 10 ** rng.uniform(-4, -1.5), rng.uniform(-1, 1), rng.uniform(-3, 3), 0.7, 12
    z = 0.7 * rng.normal(size=rows)

    def finite_volumes(count):
        """Second order in the cells, which are graded towards the bump."""
        ends = np.arcsinh((np.array([-6, 6]) - c) / (3 * w))
        x, faces = (c + 3 * w * np.sinh(np.linspace(*ends, 2 * count + 1)[k::2]) for k in (1, 0))
        mass, flow = (np.exp(-(a**2) + height * special.ndtr((a - c) / w)) for a in (x, faces[1:-1]))
        mass, flow = mass * np.diff(faces), flow / np.diff(x) / 2
        leaving = (np.append(flow, 0) + np.append(0, flow)) / mass
        rates, modes = linalg.eigh_tridiagonal(-leaving, flow / np.sqrt(mass[1:] * mass[:-1]), lapack_driver="stemr")
        step = (modes * np.exp(rates)) @ modes.T * np.sqrt(mass / mass[:, None])
        masses = np.exp(normal(x, 0, 0.7)) * np.diff(faces)
        for k, reading in enumerate(z):
            masses = (masses @ step if k else masses) * np.exp(normal(reading, x, weak))
            yield x, np.log(np.maximum(masses, 1e-300))

    coarse, fine = (summary(finite_volumes(count)) for count in (500, 1000))
    truth = tuple(b + (b - a) / 3 for a, b in zip(coarse, fine, strict=True))
    return dict(c=c, w=w, h=height, m=0, s=0.7, q=1, weak=weak), {"z": z}, truth


def leap(rng):
    """A slow chain that very rarely jumps. It did so early, and the readings are weak."""
    q, height, chance = rng.uniform(0.04, 0.08), rng.uniform(2, 4), 10 ** rng.uniform(-30, -5)
    weak, rows = height * rng.uniform(0.6, 1), 150
    z = walk(rng, 0, q, rows) + height * (np.arange(rows) > 20) + weak * rng.normal(size=rows)
    nodes = even(-4, 2 * height + 5, q / 1.4)

    def kernel(a, b):
        return np.logaddexp(normal(b, a, q), np.log(chance) + normal(b, a + height, q)) - np.log1p(chance)

    found = dense(lambda k: nodes, lambda x: normal(x, 0, 0.2), kernel, [lambda x, z=z: normal(z, x, weak) for z in z])
    return dict(h=height, w=chance, m=0, s=0.2, q=q, weak=weak), {"z": z}, summary(found)


def weakly(u, p):
    return Normal(u, p["weak"])


class Family(NamedTuple):
    """Unless it says otherwise, u is a Brownian motion of size q, from Normal(m, s)."""

    draw: Callable
    sensors: dict
    drift: Callable | None = None
    mean: Callable | None = None  # of a chain's Gaussian step
    next: Callable | None = None
    prior: Callable | None = None
    slack: float = 3e-8  # the reference's own error


def _mirror(sensor):
    return {"y": lambda u, p: Normal(sensor(u, jnp), p["r"]), "z": weakly}


FAMILIES = {
    "beam": Family(beam, {"y": lambda u, p: Poisson(1 + p["h"] * bump(u, p))}),
    "square": Family(mirrored(square), _mirror(square)),
    "distance": Family(mirrored(distance), _mirror(distance)),
    "sharp": Family(sharp, _mirror(square)),
    "wells": Family(wells, {"z": weakly}, mean=lambda u, p: jnp.tanh(2 * u)),
    "hunch": Family(
        hunch, {"z": weakly}, prior=lambda p: Mixture(1, Normal(0, p["s"]), p["h"], Normal(p["c"], p["w"]))
    ),
    "trapdoor": Family(trapdoor, {"z": weakly}, mean=lambda u, p: u / 2 + p["h"] * bump(u, p)),
    "barrier": Family(
        barrier,
        {"z": weakly},
        drift=lambda u, p: p["h"] / 2 * bump(u, p) / (p["w"] * np.sqrt(2 * np.pi)) - u,
        slack=1e-5,
    ),
    "leap": Family(
        leap, {"z": weakly}, next=lambda u, p: Mixture(1, Normal(u, p["q"]), p["w"], Normal(u + p["h"], p["q"]))
    ),
}

NAMES = ("c", "w", "h", "m", "s", "q", "r", "weak", "angle")
OTHER = dict(rate=0.3, noise=0.6, sd=0.8, error=0.7)
"""v is an Ornstein-Uhlenbeck process that starts from Normal(0, sd), and is read with an error."""


@cache
def model_of(name, dim):
    family, others = FAMILIES[name], dim - 1
    chain, decay = family.mean or family.next, np.exp(-OTHER["rate"])
    step_sd = OTHER["noise"] * np.sqrt((1 - decay**2) / (2 * OTHER["rate"]))

    def turn(p):
        cos, sin = jnp.cos(p["angle"]), jnp.sin(p["angle"])
        return jnp.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])[:dim, :dim]

    def factors(x, p):
        return x if dim == 1 else x @ turn(p)

    def gaussian(means, sds, p):
        root = turn(p) * jnp.array(sds)
        return Normal(means[0], sds[0]) if dim == 1 else MultiNormal(turn(p) @ jnp.array(means), root @ root.T)

    def prior(x, t, p):
        if family.prior:
            return [family.prior(p), *others * [Normal(0, OTHER["sd"])]]
        return gaussian([p["m"], *others * [0]], [p["s"], *others * [OTHER["sd"]]], p)

    def next_laws(x, t, p):
        if family.next:
            return [family.next(x[0], p), *(Normal(decay * own, step_sd) for own in x[1:])]
        u = factors(x, p)
        return gaussian([family.mean(u[0], p), *decay * u[1:]], [p["q"], *others * [step_sd]], p)

    def drift(x, t, p):
        u = factors(x, p)
        return turn(p) @ jnp.array([family.drift(u[0], p) if family.drift else 0, *-OTHER["rate"] * u[1:]])

    def diffusion(x, t, p):
        return turn(p) * jnp.array([p["q"], *others * [OTHER["noise"]]])

    sensors = {column: lambda x, t, p, law=law: law(factors(x, p)[0], p) for column, law in family.sensors.items()}
    for k, column in enumerate("vw"[:others], 1):
        sensors[column] = lambda x, t, p, k=k: Normal(factors(x, p)[k], OTHER["error"])
    dynamics = dict(next=next_laws) if chain else dict(drift=drift, diffusion=diffusion)
    return zk.Model(dim, parameters=dict.fromkeys(NAMES, 1.0), prior=prior, observations=sensors, **dynamics)


def case(name, dim, seed):
    rng, family = np.random.default_rng(seed), FAMILIES[name]
    values, data, (loglik, mean, sd) = family.draw(rng)
    data, angle = {"t": np.arange(len(mean))} | data, 0.0
    if dim > 1:
        angle = 0.0 if family.prior or family.next else rng.uniform(0, np.pi) * rng.integers(2)
    for column in "vw"[: dim - 1]:
        data[column], gaps = rng.normal(size=len(mean)), np.minimum(data["t"], 1)
        other, m, P = kalman(
            -OTHER["rate"], OTHER["noise"], 1, OTHER["error"] ** 2, 0, OTHER["sd"] ** 2, gaps, data[column]
        )
        loglik, mean, sd = loglik + other, np.column_stack([mean, m]), np.column_stack([sd, P[:, 0] ** 0.5])
    if dim > 1:
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        mean[:, :2], sd[:, :2] = mean[:, :2] @ turn.T, np.sqrt(sd[:, :2] ** 2 @ turn.T**2)
    model = model_of(name, dim).with_parameters(**values, angle=angle)
    return Case(model, data, {1: 1e-6, 2: 1e-3, 3: 0.05}[dim], (loglik, mean, sd))


def errors(result, truth):
    """The true errors of the log-likelihood, and of the worst mean or sd in units of that sd."""
    loglik, mean, sd = truth
    mean, sd = np.reshape(mean, result.mean.shape), np.reshape(sd, result.mean.shape)
    return abs(result.loglik - loglik), (np.maximum(abs(result.mean - mean), abs(result.sd - sd)) / sd).max()
