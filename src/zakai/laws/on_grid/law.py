"""The whole law at one row of a grid filter, on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from zakai.laws import Law, Point
from zakai.laws.state_space import StateSpace


def _cubics(x: np.ndarray, cdf: np.ndarray, pdf: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, ...]:
    """Left end, width and the four coefficients of a monotone cubic through the cdf, in each of these cells."""
    x0, x1, c0, c1, p0, p1 = (
        np.take_along_axis(np.broadcast_to(a, cdf.shape), cell + k, -1) for a in (x, cdf, pdf) for k in (0, 1)
    )
    rise, width = c1 - c0, x1 - x0
    s0, s1 = (np.clip(p * width, 0, 3 * rise) for p in (p0, p1))  # the limits of Fritsch and Carlson
    return x0, width, c0, s0, 3 * rise - 2 * s0 - s1, s0 + s1 - 2 * rise


def _monotone(cdf: np.ndarray) -> np.ndarray:
    cdf = np.maximum.accumulate(np.clip(cdf, 0, 1), -1)
    cdf[..., 0], cdf[..., -1] = 0, 1
    return cdf


def invert(x: np.ndarray, cdf: np.ndarray, pdf: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Quantiles (..., levels) of laws tabulated along the last axis."""
    cdf = _monotone(cdf)
    cell = np.searchsorted(cdf[1:-1], levels) if cdf.ndim == 1 else (cdf[:, None, 1:-1] < levels[:, None]).sum(-1)
    left, width, c0, c1, c2, c3 = _cubics(x, cdf, pdf, cell)
    u = np.full(cell.shape, 0.5)
    for k in range(2, 30):
        u += np.where(c0 + u * (c1 + u * (c2 + u * c3)) < levels, 0.5**k, -(0.5**k))
    return left + u * width


@dataclass(frozen=True, eq=False, repr=False)
class Weighted(Law):
    """A law whose expectations are sums over nodes."""

    nodes: np.ndarray
    weights: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.nodes.shape[1:]

    def expect(self, f: Callable[[Any], Any]) -> Any:
        values = f(self.nodes) if self.nodes.ndim == 1 else [f(node) for node in self.nodes]
        return np.tensordot(self.weights, np.asarray(values), 1)[()]

    @property
    def mean(self) -> Any:
        return self.weights @ self.nodes

    @property
    def sd(self) -> Any:
        return np.sqrt(abs(self.weights @ (self.nodes - self.mean) ** 2))

    def logpdf(self, x: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(self.pdf(x))

    def __repr__(self) -> str:
        return f"<law on a grid: mean {self.mean}, sd {self.sd}>"


@dataclass(frozen=True, eq=False, repr=False)
class Marginal(Weighted):
    """The law of one state, with its distribution function and density tabulated at `x`."""

    x: np.ndarray
    below: np.ndarray
    density: np.ndarray

    def _cubic(self, x: Any) -> tuple[np.ndarray, ...]:
        cell = np.searchsorted(self.x[1:-1], np.ravel(x))
        left, width, *terms = (
            a.reshape(np.shape(x)) for a in _cubics(self.x, _monotone(self.below), self.density, cell)
        )
        return (x - left) / width, width, *terms

    def cdf(self, x: Any) -> Any:
        u, _, c0, c1, c2, c3 = self._cubic(np.clip(x, self.x[0], self.x[-1]))
        return c0 + u * (c1 + u * (c2 + u * c3))

    def pdf(self, x: Any) -> Any:
        inside = np.clip(x, self.x[0], self.x[-1])
        u, width, _, c1, c2, c3 = self._cubic(inside)
        return np.maximum(c1 + u * (2 * c2 + 3 * u * c3), 0) / width * (inside == x)

    def quantile(self, q: Any) -> Any:
        return invert(self.x, self.below, self.density, np.ravel(q)).reshape(np.shape(q))[()]

    def sample(self, shape: Any = (), seed: Any = 0) -> Any:
        return self.quantile(np.random.default_rng(seed).random(shape))

    def marginal(self, state: int) -> Law:
        return (self,)[state]

    def opened(self, period: float) -> "Marginal":
        """This law of a periodic state, as a law on the turn that is centred on its mean."""
        mean = np.angle(self.weights @ np.exp(2j * np.pi * self.nodes / period)) * period / (2 * np.pi)
        size = len(self.x) - 1  # the last point is the first again
        start = np.searchsorted(self.x, (mean - period / 2 - self.x[0]) % period + self.x[0])
        turns, index = np.divmod(start + np.arange(size + 1), size)
        x, below = self.x[index] + period * turns, self.below[index] + turns
        x -= period * np.round((x[0] + period / 2 - mean) / period)
        nodes = x[0] + (self.nodes - x[0]) % period
        return Marginal(nodes, self.weights, x, below - below[0], self.density[index])


def line_marginal(x: np.ndarray, weights: np.ndarray) -> Law:
    """The law whose quadrature rule this is, for nodes whose spacing varies smoothly."""
    nodes, which = np.unique(x, return_inverse=True)
    masses = np.bincount(which, weights)
    if np.count_nonzero(masses) < 3:
        return Point(float(weights @ x))
    # Euler–Maclaurin, with the node's number as the variable.
    slope = np.gradient(masses)
    below = np.cumsum(masses) - masses / 2 - slope / 12 + np.convolve(slope, [1, -2, 1], "same") * 11 / 720
    return Marginal(nodes, masses, nodes, below, masses / np.gradient(nodes))


def smoothing(u: np.ndarray) -> np.ndarray:
    """A kernel that removes the comb of a lattice of unit spacing, and keeps what varies more slowly."""
    return np.sinc(u) * np.exp(-(u**2) / 18)


@dataclass(frozen=True, eq=False, repr=False)
class Joint(Weighted):
    """The law of several states, on a smoothly bent lattice of this shape."""

    lattice: tuple[int, ...]
    space: StateSpace

    @cached_property
    def _cell(self) -> np.ndarray:
        """The mean of e eᵀ over the lattice's edges e, summed over its axes."""
        lattice = self.nodes.reshape(*self.lattice, -1)
        edges = np.stack([np.gradient(lattice, axis=a).reshape(self.nodes.shape) for a in range(len(self.lattice))])
        return np.einsum("p,api,apj->ij", abs(self.weights), edges, edges) / abs(self.weights).sum()

    def marginal(self, state: int) -> Law:
        keep = abs(self.weights) > 1e-12
        x, weights = self.nodes[keep, state], self.weights[keep]
        step = max(0.85 * np.sqrt(self._cell[state, state]), np.ptp(x) / 2000)
        if np.ptp(x) <= 1e-14 * abs(x).max():
            return Point(float(x[0]))
        # Share each weight between two fine bins, then smooth the bins.
        place = (x - x.min()) / step * 32
        bins = np.floor(place).astype(int)
        fine = np.bincount(np.append(bins, bins + 1), np.append(weights * (bins + 1 - place), weights * (place - bins)))
        masses = np.convolve(fine, smoothing(np.arange(-384, 385) / 32))[::8] / 4
        grid = x.min() + step * (np.arange(len(masses)) / 4 - 12)
        law = line_marginal(np.clip(grid, self.space.low[state], self.space.high[state]), masses / masses.sum())
        return Marginal(x, weights, law.x, law.below, law.density) if isinstance(law, Marginal) else law

    def pdf(self, x: Any) -> Any:
        inverse = np.linalg.inv(np.linalg.cholesky(self._cell))
        keep = abs(self.weights) > 1e-12
        nodes, weights = self.nodes[keep] @ inverse.T, self.weights[keep] * np.linalg.det(inverse)
        found = [weights @ smoothing(nodes - inverse @ point).prod(1) for point in np.reshape(x, (-1, len(inverse)))]
        return np.maximum(found, 0).reshape(np.shape(x)[:-1])[()]

    def cdf(self, x: Any) -> Any:
        """Of each state apart, along the last axis."""
        return np.stack([self.marginal(i).cdf(np.asarray(x)[..., i]) for i in range(len(self.lattice))], -1)

    def quantile(self, q: Any) -> Any:
        """Of each state apart, along a new last axis."""
        return np.stack([self.marginal(i).quantile(q) for i in range(len(self.lattice))], -1)

    def sample(self, shape: Any = (), seed: Any = 0) -> Any:
        """Nodes drawn by weight and moved within their cells, then drawn together to keep the variance."""
        rng, chance = np.random.default_rng(seed), np.maximum(self.weights, 0)
        picked = self.nodes[rng.choice(len(chance), shape, p=chance / chance.sum())] - self.mean
        picked += rng.multivariate_normal(0 * self.mean, self._cell / 12, shape)
        shrink = self.sd / np.maximum(np.sqrt(self.sd**2 + np.diag(self._cell) / 12), 1e-300)
        return np.clip(self.mean + shrink * picked, self.space.low, self.space.high)


@dataclass(frozen=True, eq=False, repr=False)
class Patchwork(Weighted):
    """The law of several states, as a mixture of laws on separate lattices."""

    shares: np.ndarray
    parts: Sequence[Any]

    def marginal(self, state: int) -> Law:
        return mixed(self.shares, [part.marginal(state) for part in self.parts])

    def pdf(self, x: Any) -> Any:
        return sum(share * part.pdf(x) for share, part in zip(self.shares, self.parts, strict=True))

    def cdf(self, x: Any) -> Any:
        """Of each state apart, along the last axis."""
        return sum(share * part.cdf(x) for share, part in zip(self.shares, self.parts, strict=True))

    def quantile(self, q: Any) -> Any:
        """Of each state apart, along a new last axis."""
        return np.stack([self.marginal(i).quantile(q) for i in range(self.size)], -1)

    def sample(self, shape: Any = (), seed: Any = 0) -> Any:
        rng = np.random.default_rng(seed)
        which = rng.choice(len(self.parts), shape, p=self.shares)
        return np.choose(np.expand_dims(which, -1), [part.sample(shape, rng) for part in self.parts])


def mixed(shares: np.ndarray, laws: Sequence[Any]) -> Law:
    """The mixture of laws on grids."""
    laws, shares = [law for law, share in zip(laws, shares, strict=True) if share], shares[shares > 0]
    if len(laws) == 1:
        return laws[0]
    if any(isinstance(law, Point) for law in laws):
        rules = [([law.value], [1.0]) if isinstance(law, Point) else (law.nodes, law.weights) for law in laws]
        nodes, weights = zip(*rules, strict=True)
        return Atoms(np.concatenate(nodes), np.concatenate(list(map(np.multiply, shares, weights))))
    nodes = np.concatenate([law.nodes for law in laws])
    whole = Patchwork(
        nodes, np.concatenate([s * law.weights for s, law in zip(shares, laws, strict=True)]), shares, laws
    )
    if whole.shape:
        return whole
    x = np.unique(np.concatenate([law.x for law in laws]))
    return Marginal(nodes, whole.weights, x, whole.cdf(x), whole.pdf(x))


@dataclass(frozen=True, eq=False, repr=False)
class Atoms(Weighted):
    """The law of states that are whole numbers. `pdf` is a probability."""

    @property
    def discrete(self) -> bool:
        return True

    def marginal(self, state: int) -> Law:
        values, which = np.unique(self.nodes.reshape(len(self.nodes), -1)[:, state], return_inverse=True)
        return Atoms(values, np.bincount(which, self.weights))

    def pdf(self, x: Any) -> Any:
        equal = np.expand_dims(x, -self.nodes.ndim) == self.nodes
        return (equal.all(-1) if self.shape else equal) @ self.weights

    def cdf(self, x: Any) -> Any:
        """Of each state apart."""
        return np.tensordot(np.expand_dims(x, -self.nodes.ndim) >= self.nodes, self.weights, (-self.nodes.ndim, 0))[()]

    def quantile(self, q: Any) -> Any:
        """Of each state apart, along a new last axis if there are several."""
        weights = np.broadcast_to(self.weights, self.nodes.T.shape).T
        return np.quantile(self.nodes, q, 0, weights=weights, method="inverted_cdf")

    def sample(self, shape: Any = (), seed: Any = 0) -> Any:
        return np.random.default_rng(seed).choice(self.nodes, shape, p=self.weights / self.weights.sum())
