"""A method's law in a form that owes nothing to the method, so that another resolution or release can go on from it.

A Gaussian has `mean`, `axes` and `variances`, with covariance axesᵀ diag(variances) axes. Any other law has nodes `x`
of shape (..., states), in the order of a lattice if they form one, with masses `factors` · exp(`logs`) of either sign.
If it has a number of `patches`, the first axis runs over their lattices.
"""

from functools import cache
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

from zakai.methods.defensive import log_boosts
from zakai.methods.ensemble.filter import Ensemble
from zakai.methods.gaussian.filter import Gaussian
from zakai.methods.grid.cloud import Cloud
from zakai.methods.grid.counts import Counts
from zakai.methods.grid.fixed import FixedGrid
from zakai.methods.grid.moving import MovingGrid
from zakai.methods.grid.patches import Parts, Patches
from zakai.methods.kalman import Kalman
from zakai.methods.method import Method
from zakai.methods.particles import Particles
from zakai.methods.projection.filter import Projection
from zakai.model.cache import compiled
from zakai.numerics.boxes import reach, whiten
from zakai.numerics.elements import lobatto
from zakai.numerics.lattice import Kernel, Scaled, indices, spread
from zakai.numerics.matrices import Factor, parts

Anchor = dict[str, Any]


def leave(method: Method, state: Any) -> Anchor:
    """The law that a state of NumPy arrays holds."""
    match method:
        case Kalman():
            return {"mean": state.mean, "axes": state.spread.P.T, "variances": state.spread.P.D}
        case Gaussian():
            return {"mean": state.law.mean, "axes": state.law.P.T, "variances": state.law.P.D}
        case FixedGrid():
            return _nodes(*_off_mesh(method, state))
        case Patches():
            clouds = [leave(method.single, jax.tree.map(itemgetter(k), state.clouds)) for k in range(method.patches)]
            x, factors, logs = (np.stack([cloud[key] for cloud in clouds]) for key in ("x", "factors", "logs"))
            return _nodes(x, factors, (logs.T + state.log_shares).T) | {"patches": method.patches}
        case MovingGrid():
            used = (slice(int(method.count)),) * (method.system.dim - 1) + (
                slice(None if method.corners else int(method.count)),
            )
            return _nodes(*(a.reshape(*method.shape, *a.shape[1:])[used] for a in (state.x, *state.masses)))
        case Counts():
            return _nodes(np.asarray(method.x), state.masses)
        case Particles():
            return _nodes(state.cloud.x.T, 1.0, state.cloud.log_weights)
        case Ensemble():
            return _nodes(state.X, 1.0)
        case Projection():
            return _nodes(state.x.T, state.weights)
    raise TypeError(type(method))


def enter(method: Method, state: Any, anchor: Anchor) -> Any:
    """A prepared method's first state, with this law in place of the prior."""
    match method:
        case Kalman():
            P = Factor(anchor["axes"], anchor["variances"], anchor["variances"])
            return state._replace(mean=anchor["mean"], mean_blur=abs(anchor["mean"]), spread=state.spread._replace(P=P))
        case Gaussian():
            P = parts(anchor["axes"], anchor["variances"])
            return state._replace(law=state.law._replace(mean=anchor["mean"], P=P))
        case Patches():
            return _onto_patches(method, anchor)
        case MovingGrid():
            return _onto_lattice(method, anchor["x"], Scaled(anchor["factors"], anchor["logs"]))
    x, weights = weighted(anchor)
    match method:
        case FixedGrid():
            # Idle points, so that few sizes are compiled.
            idle = 4 ** int(np.ceil(np.log2(max(len(x), 1024)) / 2)) - len(x)
            masses = _onto_mesh(method, np.pad(x[:, 0], (0, idle), "edge"), np.pad(weights, (0, idle)))
            return state._replace(masses=masses, atom=None if state.atom is None else np.float64(np.nan))
        case Counts():
            held = {tuple(node): weight for node, weight in zip(x.tolist(), weights, strict=True) if weight}
            masses = np.array([held.get(tuple(node), 0.0) for node in np.asarray(method.x).tolist()])
            return state._replace(masses=masses * np.asarray(method.active))
        case Particles():
            logs = np.log(np.maximum(weights, 1e-300))
            boosts = np.asarray(log_boosts(logs, x.T[method.discrete, :])) if method.discrete else 0 * logs
            parents = _resampled(np.arange(len(x)), weights * np.exp(boosts), method.count)
            logs = -np.log(method.count) - boosts[parents]
            cloud = state.cloud._replace(x=x[parents].T, log_weights=logs, effective=1 / np.exp(2 * logs).sum())
            return state._replace(cloud=cloud)
        case Ensemble():
            return state._replace(X=_resampled(x, weights, method.size))
        case Projection():
            return _onto_family(method, x.T, weights)
    raise TypeError(type(method))


def weighted(anchor: Anchor) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (n, states), and weights that sum to one."""
    weights = (anchor["factors"] * np.exp(anchor["logs"] - anchor["logs"].max())).ravel()
    return anchor["x"].reshape(len(weights), -1), weights / weights.sum()


def _nodes(x: np.ndarray, factors: Any, logs: Any = 0.0) -> Anchor:
    ones = np.ones(x.shape[:-1])
    return {"x": x, "factors": factors * ones, "logs": logs * ones}


def _off_mesh(method: FixedGrid, state: Any) -> tuple[np.ndarray, np.ndarray]:
    """The density on more nodes than the mesh has, so that a finer mesh does not see them as a comb."""
    if state.atom is not None and np.isfinite(state.atom):
        return np.full((2, 1), state.atom), np.full(2, 0.5)
    mesh = method.mesh.unpadded(bool(method.region.circles[0]))
    if mesh.stretch:
        from scipy.interpolate import make_interp_spline

        # One polynomial would spread its ripples into the tails, and the next mesh would have to follow them.
        density, u = abs(mesh.densities(state.masses)[0]), np.linspace(-1, 1, 8 * mesh.degree + 1)[1::2]
        logs = make_interp_spline(lobatto(mesh.degree)[0], np.log(density + 1e-40 * density.max()), k=5)
        x, slope = mesh.place(u)
        return x.T, np.exp(logs(u)) * slope[0]
    u, shares = _finer(mesh.degree)
    return mesh.place(u)[0].reshape(-1, 1), ((mesh.densities(state.masses) * mesh.geometry[1]) @ shares).ravel()


@cache
def _finer(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss points, and the matrix from a density at an element's nodes to its masses there."""
    u, rule = legendre.leggauss(4 * degree)
    return u, (legendre.legvander(u, degree) @ lobatto(degree)[3]).T * rule


@compiled()
def _onto_mesh(method: FixedGrid, x: Array, weights: Array) -> Array:
    return method.mesh.deposit(method._onto_mesh(x), weights)


@compiled()
def _onto_family(method: Projection, x: Array, weights: Array) -> Any:
    return method._refit(None, x, weights, method._blank())


@compiled()
def _onto_lattice(method: MovingGrid, x: Array, masses: Scaled) -> Cloud:
    """Spread the masses as a step with no noise would."""
    dim, shape, motion = method.system.dim, x.shape[:-1], method.motion
    cloud = Cloud.of(x.reshape(-1, dim), Scaled(masses.factor.ravel(), masses.log.ravel()).tidy(), jnp.zeros(()))
    weights, inner = cloud.weights, motion.inner(method.region.clamp(cloud.x), cloud.weights)
    frame, inverse, none = whiten(inner, weights, jnp.zeros((dim, dim)))
    z = (inner - frame.centre) @ inverse.T
    low, high = reach(z, cloud.masses, none, method.depth, method.count)
    cell = (high - low) / (method.count - 1)
    points = (z - low) / cell

    lines = points.T.reshape(dim, *shape)
    squares = (
        jnp.stack([jnp.asarray(jnp.gradient(lines, axis=a + 1)) ** 2 for a in range(len(shape))])
        .sum(0)
        .reshape(dim, -1)
    )
    coarseness = jnp.maximum(jnp.minimum(squares, method.count**2 / 100) @ abs(weights), 1)
    kernels = [Kernel.of(jnp.zeros(()), method.order, part) for part in coarseness]
    nodes = indices(method.size, dim)
    found = spread(points, cloud.masses, kernels, method.size, method.span).where((nodes < method.count).all(1)).tidy()
    total, top = found.sum()
    found = Scaled(found.factor, found.log - top - jnp.log(total))

    def widened(a: Array, **fill: Any) -> Array:
        """With idle nodes in the room that each line has for corners."""
        lattice = a.reshape(-1, method.size, *a.shape[1:])
        room = [(0, 0), (0, method.shape[-1] - method.size)] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(lattice, room, **fill).reshape(-1, *a.shape[1:])

    x = method.region.clamp(motion.outer(frame(low + nodes * cell)))
    found = Scaled(widened(found.factor), widened(found.log, constant_values=-jnp.inf))
    return Cloud.of(widened(x, mode="edge"), found, found.log.max())


def _onto_patches(method: Patches, anchor: Anchor) -> Parts:
    clouds, log_shares = [], []
    for x, factors, logs in zip(anchor["x"], anchor["factors"], anchor["logs"], strict=True):
        top = logs.max()
        clouds.append(_onto_lattice(method.single, x, Scaled(factors, logs - top)))
        log_shares.append(top + np.log(abs((factors * np.exp(logs - top)).sum())))
    return Parts(jax.tree.map(lambda *parts: jnp.stack(parts), *clouds), jnp.array(log_shares))


def _resampled(x: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Copies lie side by side, so that the spread between tribes still shows the old sample's noise."""
    below = np.cumsum(np.maximum(weights, 0))
    return x[np.searchsorted(below, (np.arange(count) + 0.5) / count * below[-1])]
