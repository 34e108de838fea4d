"""A smooth function between scattered nodes, from a quadratic fitted around the nearest one."""

import numpy as np
from scipy.spatial import KDTree


def interpolate(nodes: np.ndarray, values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Nodes (n, dim) should be about equally spaced in all directions. The result is exact at them, and for quadratics.

    A value of -inf spreads to the points nearest to its node. Points far outside the nodes get -inf too.
    """
    dim, tree = nodes.shape[1], KDTree(nodes)
    distance, nearest = tree.query(points)
    used, which = np.unique(nearest, return_inverse=True)
    reach, around = tree.query(nodes[used], range(1, 1 + min(len(nodes), (3, 13, 27)[dim - 1])))
    radius, known = np.maximum(reach[:, -1], 1e-300), np.isfinite(values[around]) & np.isfinite(values[used, None])
    rises = np.subtract(values[around], values[used, None], out=np.zeros(around.shape), where=known)

    terms = _monomials((nodes[around] - nodes[used, None]) / radius[:, None, None]) * known[..., None]
    fits = np.linalg.solve(terms.mT @ terms + 1e-10 * np.eye(terms.shape[-1]), terms.mT @ rises[..., None])[..., 0]
    rise = (_monomials((points - nodes[nearest]) / radius[which, None]) * fits[which]).sum(1)
    return np.where(distance <= radius[which], values[nearest] + np.minimum(rise, 1 + rises.max(1)[which]), -np.inf)


def _monomials(u: np.ndarray) -> np.ndarray:
    i, j = np.triu_indices(u.shape[-1])
    return np.concatenate([u, u[..., i] * u[..., j]], -1)
