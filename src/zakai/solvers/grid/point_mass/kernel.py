"""One to three states on a lattice that follows the law.

The law is a cloud of weighted nodes. A step carries the nodes along the drift, adds the noise while spreading their
masses onto a fresh lattice, and carries that along the drift for the rest of the step. A linear SDE needs one such
step for any gap. The lattice's axes whiten the law and make the noise diagonal, so the spreading is a product of
matrices. Where the coming observation is sharp, half of the noise is held back and added while the law is read off at
nodes placed around the posterior.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.core.checkpoint import Checkpoint, on_nodes
from zakai.core.kernel import Monitor, StepInfo
from zakai.laws import Law, Mixture, Point
from zakai.laws.on_grid.law import Joint, line_marginal
from zakai.laws.state_space import moments
from zakai.model.cache import compiled
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.boxes import Box, covariance, reach, whiten
from zakai.numerics.flow import Flowed
from zakai.numerics.lattice import (
    Range,
    SignedLog,
    SmoothingKernel,
    blocks,
    diffuse,
    gather,
    indices,
    outer_sum,
    spread,
)
from zakai.numerics.trees import static
from zakai.solvers.grid.common import Diagnostics, corners_at, expected_drop
from zakai.solvers.grid.kernel import GridFilter
from zakai.solvers.grid.point_mass.cloud import Cloud
from zakai.solvers.grid.point_mass.placement import SHARP, Placement, blurred
from zakai.solvers.grid.point_mass.splitting import Motion
from zakai.transitions import affine
from zakai.transitions.prior_chart import prior_chart


class Spread(NamedTuple):
    """The law on a fresh lattice, whose box maps a node's indices to inner coordinates."""

    box: Box
    masses: SignedLog
    sharp: Array  # the coming observation needs nodes of its own
    owed: Array  # the noise still to be added if so: a variance for each axis, in cells
    gaussian: tuple[Array, Array]  # see `SmoothingKernel`
    severed: Any = 0.0  # the mass of a far mode that the lattice had to leave out


class Snapshot(NamedTuple):
    info: StepInfo
    x: Any
    weights: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PointMassFilter(GridFilter):
    logs: tuple[bool, ...] = static()  # states whose noise is constant in the log of their distance from `min`
    order: int = static()  # of the kernels
    corners: int = static()  # how many of the likelihood's corners each line of nodes is cut at
    spikes: bool = static()  # the flanks of a mixture's narrow part count as corners
    size: int = static(default=0)  # nodes along each axis
    span: Range = static(default=Range.DOUBLE)
    count: int = 0  # the nodes in use along each axis, so that nearby resolutions can share compiled code
    depth: float = 0.0  # the lattice covers masses down to exp(-depth)
    stride: float = 0.0  # rate × step, along the drift
    tilted: float = 0.0  # 1 if the far tails matter: see `SmoothingKernel`
    rule: Any = None  # see `Placement`

    nudge = None  # a second lattice would have other nodes

    @property
    def motion(self) -> Motion:
        return Motion(self.fk, self.logs, self.stride)

    @property
    def patches(self) -> int:
        """The number of lattices."""
        return 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,) * (self.fk.dim - 1) + (self.size * (self.corners + 1),)

    def precompute(self, row: Steps) -> tuple[Steps, affine.LinearGaussian | None]:
        return row, affine.transition(self.fk, row) if self.motion.exact else None

    def init(self, row: Steps) -> Cloud:
        return self.prior_part(row, lambda x: 0.0, 0.0)

    def prior_part(self, row: Steps, log_share: Callable[[Array], Any], further: Any) -> Cloud:
        """The prior times a share, which may lie `further` of the prior's widths out than the prior's own mass."""
        dim, prior = self.fk.dim, jax.vmap(prior_chart(self.fk, row))

        def chart(u: Array) -> tuple[Array, Array]:
            x, log_density = prior(u)
            return x, log_density + log_share(x)

        # Exponential tails fall by `depth` within so many widths.
        whole = Box(jnp.zeros(dim), (self.depth + 10 + further) * jnp.eye(dim))
        placement = self._placement(row._replace(y=jnp.where(row.dt == 0, row.y, jnp.nan)))
        u, log_volume = placement.nodes(whole, lambda u: chart(u)[1], lambda u: chart(u)[0])
        x, log_density = chart(jnp.concatenate([u, jnp.zeros((1, dim))]))
        log_masses = log_density[:-1] + log_volume
        masses = SignedLog(jnp.ones(len(u)), log_masses).where(log_masses > -jnp.inf)
        return Cloud.of(x[:-1], masses, log_density[-1] + log_volume.max())

    def batch_size(self, cpu: bool) -> int:
        return 1 if cpu else 2**25 // ((self.corners + 1) * self.size ** (self.fk.dim + 1))

    def predict(self, state: Cloud, precomputed: tuple[Steps, Any]) -> Cloud:
        row, transition = precomputed
        moves = self.fk.moves(row)
        if self.motion.noiseless:
            return lax.cond(moves, lambda: state.carried(self.motion.whole(state.x, row, transition)), lambda: state)
        if not self.motion.pointwise:
            moves |= row.observed & ~row.starts_series & ~self._serves(state, row)
        return lax.cond(moves, lambda: self._step(state, row, transition), lambda: state)

    def update(self, state: Cloud, precomputed: tuple[Steps, Any]) -> tuple[Cloud, Snapshot]:
        likelihood, x = partial(self.fk.log_potential, precomputed[0]), state.x
        log_likelihood = where_defined(likelihood, x)
        undefined = jnp.isnan(log_likelihood)
        _, masses, peak, losses = state.carried(Flowed.to(x, undefined))
        joint = SignedLog(masses.factor, masses.log + jnp.where(undefined, -jnp.inf, log_likelihood))
        total, top = joint.sum()
        # After an impossible row the prediction stands, so that only that row shows the trouble.
        joint = jax.tree.map(lambda a, b: jnp.where(total != 0, a, b), joint, masses)
        values, level = joint.plain()
        weights, posterior = values / values.sum(), SignedLog(joint.factor / values.sum(), joint.log - level).tidy()

        centre = x[jnp.argmax(weights)]
        around = jax.vmap(likelihood)(self.fk.space.clamp(centre + 4 * (x - centre)))
        best = jnp.nanmax(jnp.where(around < jnp.inf, jnp.maximum(around, log_likelihood), log_likelihood))
        surprise = expected_drop(log_likelihood, weights, best)
        surprise += expected_drop(masses.log, weights, jnp.maximum(peak, masses.log.max()))
        rate = self.motion.rate(x, weights, precomputed[0])
        diagnostics = Diagnostics(
            abs(losses.lost), abs(losses.escaped), abs(losses.undefined), losses.undefined_at, surprise, rate
        )
        rounding = 1e-7 if self.span is Range.SINGLE else 1e-13
        error_floor = rounding + diagnostics.lost + diagnostics.undefined + jnp.where(total < 0, jnp.inf, 0)
        info = StepInfo(jnp.log(abs(total)) + top, *moments(x, weights, self.fk.space), error_floor, diagnostics)
        return Cloud.of(x, posterior, posterior.log.max()), Snapshot(info, x, weights)

    def after_row(self, state: Cloud, precomputed: tuple[Steps, Any]) -> Cloud:
        row, jump = precomputed[0], self.system.after_row
        assert jump is not None
        x = where_defined(lambda x: jump(x, row.t, self.system.values(self.params, row.inputs)), state.x)
        undefined = row.applies_after_row & jnp.isnan(x).any(1)
        return state.carried(
            Flowed.to(
                jnp.where(row.applies_after_row & ~undefined[:, None], self.fk.space.clamp(x), state.x), undefined
            )
        )

    def info(self, snapshot: Snapshot, precomputed: Any) -> StepInfo:
        return snapshot.info

    def masses(self, state: Cloud) -> Array:
        return state.masses.factor

    def with_masses(self, state: Cloud, masses: Array) -> Cloud:
        return state._replace(masses=SignedLog(masses, state.masses.log))

    def cloud(self, state: Cloud) -> Cloud:
        """All of the law's nodes and masses."""
        return state

    def reweighted(self, snapshot: Snapshot, weights: Array) -> Snapshot:
        mean, sd = moments(snapshot.x, weights, self.fk.space)
        return Snapshot(snapshot.info._replace(mean=mean, sd=sd), snapshot.x, weights)

    def nodes(self, snapshot: Snapshot) -> tuple[Any, Any]:
        return snapshot.x, snapshot.weights

    def law(self, snapshot: Snapshot) -> Law:
        mode = snapshot.x[np.argmax(snapshot.weights)]
        x = snapshot.x + (self.fk.space.wrap(mode, np.nan_to_num(snapshot.info.mean, posinf=0)) - mode)
        if self.fk.dim > 1:
            return Joint(x, snapshot.weights, self.shape, self.fk.space)
        return line_marginal(x[:, 0], snapshot.weights)

    def weighted_nodes(self, state: Cloud) -> tuple[Array, Array]:
        cloud = self.cloud(state)
        return cloud.x, cloud.weights

    def change_size(self, state: Cloud, change: Array, scale: Array) -> Array:
        return abs(change * jnp.exp(self.cloud(state).masses.log)).sum()

    def export(self, state: Cloud) -> Checkpoint:
        line = slice(int(self.count))
        used = (line,) * (self.fk.dim - 1) + (slice(None) if self.corners else line,)
        return on_nodes(*(np.asarray(a).reshape(*self.shape, *a.shape[1:])[used] for a in (state.x, *state.masses)))

    def restore(self, state: Cloud, checkpoint: Checkpoint) -> Cloud:
        return _onto_lattice(self, checkpoint["x"], SignedLog(checkpoint["factors"], checkpoint["logs"]))

    def monitor(self, step: Steps, info: StepInfo, snapshot: Snapshot) -> Monitor:
        return Monitor(info.error_floor, self.surprise_alarm(info))

    def alarm_margin(self, tol: float) -> float:
        """The depth that it keeps beyond the tolerance's."""
        return float(self.depth) + np.log(tol)

    def _placement(self, row: Steps) -> Placement:
        likelihood = partial(self.fk.log_potential, row)
        corners = corners_at(self.system, self.params, row, self.spikes)
        return Placement(self.shape, self.count, self.depth, self.rule, likelihood, corners)

    def _serves(self, state: Cloud, row: Steps) -> Array:
        """Whether a further reading at the same time can do without nodes of its own.

        It can if it leaves many of them weight, and they already run between its corners. Spreading would blur those.
        """
        if not self.corners:
            return jnp.array(False)
        placement, (x, weights) = self._placement(row), lax.stop_gradient((state.x, abs(state.weights)))
        sides = jax.vmap(placement.corners)(x).reshape(-1, self.size, len(placement.corners(x[0]))) > 0
        held = (weights > 0).reshape(-1, self.size, 1)
        divides = ((sides & held).any(1) & (~sides & held).any(1)).any()
        shares = jax.nn.softmax(jax.vmap(placement.likelihood)(x) + jnp.log(weights))
        return ~divides & (shares @ shares < 3 * weights @ weights)

    def _step(self, state: Cloud, row: Steps, transition: Any) -> Cloud:
        dim, nodes = self.fk.dim, indices(self.size, self.fk.dim)
        if self.motion.pointwise:
            state, (box, masses, sharp, owed, gaussian, severed) = self._scatter(state, row)
        else:
            state = state.pruned(self.depth)
            state = state.carried(self.motion.before(state.x, row, transition))
            box, masses, sharp, owed, gaussian, severed = self._spread(state, row, transition)
        masses = masses.where((nodes < self.count).all(1)).tidy()

        def onwards(u: Array) -> Flowed:
            return self.motion.after(box(u), row)

        def around_posterior() -> tuple[Array, SignedLog, Array]:
            half = (self.count - 1) / 2 * jnp.ones(dim)
            rough = blurred(masses.log.reshape((self.size,) * dim), owed)
            u, log_volume = self._placement(row).nodes(Box(half, jnp.diag(half)), rough, lambda u: onwards(u).x)
            density = gather(masses, u, self._smoothers(owed, jnp.ones(dim), *gaussian), self.size, self.span)
            return u, SignedLog(density.factor, density.log + log_volume).tidy(), masses.log.max() + log_volume.max()

        if self.corners:
            u, placed, peak = around_posterior()
        else:
            u, placed, peak = lax.cond(sharp, around_posterior, lambda: (nodes, masses, masses.log.max()))
        state = Cloud(u, placed, peak, state.losses._replace(lost=state.losses.lost + severed)).pruned(self.depth)
        return state.carried(onwards(state.x))

    def _spread(self, state: Cloud, row: Steps, transition: Any) -> Spread:
        """Add Gaussian noise: exactly if it is constant, and otherwise by solving its diffusion on the lattice."""
        weights = state.weights
        x = self.motion.inner(state.x, weights)
        noise = self.motion.noise(x, row, transition)
        constant = noise.ndim == 2
        typical = noise if constant else lax.stop_gradient(jnp.tensordot(abs(weights), noise, 1))
        frame, inverse, variances = whiten(x, weights, typical)
        z = (x - frame.centre) @ inverse.T
        local = variances if constant else jnp.einsum("ai,pij,aj->pa", inverse, noise, inverse)
        low, high = reach(z, state.masses, local, self.depth, self.count)
        severed = _severed(z, weights, low, high) if self.fk.dim == 1 else 0.0
        box, low, cell, sharp = self._lattice(frame, low, high, row)

        points, variances = (z - low) / cell, variances / cell**2 * constant
        gaussian = -low / cell, self.tilted * cell**2
        smoothers = self._smoothers(variances * jnp.where(sharp, 0.5, 1), self._coarseness(points, weights), *gaussian)
        masses = spread(points, state.masses, smoothers, self.size, self.span)
        if not constant:
            nodes, to_cells, (values, top) = indices(self.size, len(cell)), inverse / cell[:, None], masses.plain()
            local = jnp.einsum("ai,pij,bj->pab", to_cells, self.motion.noise(box(nodes), row, transition), to_cells)
            values = diffuse(values, local * (nodes < self.count).all(1)[:, None, None], self.size, self.order)
            masses = SignedLog(values, jnp.full(len(values), top))
        return Spread(box, masses, sharp, variances / 2, gaussian, severed)

    def _scatter(self, state: Cloud, row: Steps) -> tuple[Cloud, Spread]:
        """Take a chain's step by reading each state's own density along its own axis."""
        dim, laws = self.fk.dim, lambda x: self.motion.next_laws(x, row)
        centres, scales = where_defined(lambda x: jnp.stack([_bump(law) for law in laws(x)], 1), state.x).swapaxes(0, 1)
        undefined = jnp.isnan(centres + scales).any(1)
        state = state.carried(Flowed.to(state.x, undefined))
        centres, scales = (jnp.where(undefined[:, None], 0, part) for part in lax.stop_gradient((centres, scales)))
        mean, cov = covariance(centres, weights := lax.stop_gradient(state.weights))
        sd = jnp.maximum(jnp.sqrt(abs(jnp.diag(cov) + weights @ scales**2)), 1e-9 * abs(mean) + 1e-100)
        # Twice the variance, since these laws' tails may be longer than a Gaussian's.
        low, high = reach((centres - mean) / sd, state.masses, 2 * (scales / sd) ** 2, self.depth, self.count)
        low, high = (
            jnp.maximum(low, (np.array(self.fk.space.low) - mean) / sd),
            jnp.minimum(high, (np.array(self.fk.space.high) - mean) / sd),
        )
        inset = (high - low) / (2 * self.count)
        box, _, _, sharp = self._lattice(Box(mean, jnp.diag(sd)), low + inset, high - inset, row)
        nodes = jnp.arange(self.size)

        def part_shares(part: Law, start: Array, step: Array) -> Array:
            """One that could fall between the nodes keeps its mean and width."""
            centre, width = (marks[0] for marks in part.landmarks())
            spike = SmoothingKernel.of(jnp.minimum(width / step, 1) ** 2, self.order)((centre - start) / step - nodes)
            return jnp.where(width < step, spike, part.pdf(start + step * nodes) * step)

        def shares(x: Array) -> Array:
            found = []
            for law, start, step in zip(laws(x), box.centre, jnp.diag(box.axes), strict=True):
                if isinstance(law, Point):
                    found.append(SmoothingKernel.of(jnp.zeros(()), self.order)((law.value - start) / step - nodes))
                elif isinstance(law, Mixture):
                    pairs = zip(law.weights, law.parts, strict=True)
                    masses = sum(w * part_shares(part, start, step) for w, part in pairs) * (nodes < self.count)
                    found.append(masses / masses.sum())
                else:
                    found.append(jax.nn.softmax(law.logpdf(start + step * nodes), where=nodes < self.count))
            return jnp.stack(found)

        factors, (values, top) = jnp.nan_to_num(where_defined(shares, state.x)), state.masses.plain()
        values = outer_sum(values, [blocks(factors[:, a], self.size, dim).mT for a in range(dim)])
        return state, Spread(
            box, SignedLog(values, jnp.full(len(values), top)), sharp, jnp.zeros(dim), (jnp.zeros(dim),) * 2
        )

    def _lattice(self, frame: Box, low: Array, high: Array, row: Steps) -> tuple[Box, Array, Array, Array]:
        """The lattice between bounds in a whitened frame, its corner and cell there, and whether the row is sharp."""
        cell, nodes = (high - low) / (self.count - 1), indices(self.size, len(low))
        box = frame.around(Box(low, jnp.diag(cell)))
        if self.corners:
            return box, low, cell, jnp.array(True)

        def sharp() -> Array:
            x = self.fk.space.clamp(self.motion.outer(box(nodes)))
            return self._placement(row).is_sharp(x, low + nodes * cell, cell, (nodes < self.count).all(1))

        return box, low, cell, lax.cond(row.observed, sharp, lambda: False)

    def _smoothers(self, variances: Array, *others: Array) -> list[SmoothingKernel]:
        return [
            SmoothingKernel.of(variance, self.order, *rest) for variance, *rest in zip(variances, *others, strict=True)
        ]

    def _coarseness(self, points: Array, weights: Array) -> Array:
        """The old nodes' squared spacing along each new axis, in new cells. A finer kernel would keep their comb."""
        points, weights = lax.stop_gradient((points.T.reshape(-1, *self.shape), abs(weights)))
        axes = range(1, points.ndim)
        squares = sum(jnp.diff(points, axis=a, append=lax.index_in_dim(points, -1, a)) ** 2 for a in axes)
        return jnp.clip(jnp.minimum(squares, 16).reshape(len(points), -1) @ weights, 1, 1 / SHARP)


def _severed(z: Array, weights: Array, low: Array, high: Array) -> Array:
    """The mass far outside the bounds, unless it is mere ripples, whose signs alternate."""
    far = lax.stop_gradient(jnp.where(((z < 2 * low) | (z > 2 * high)).any(1), weights, 0))
    return jnp.where(far.sum() > abs(far).sum() / 2, far.sum(), 0)


def _bump(law: Law) -> Array:
    """The centre and width of all of a law's bumps together."""
    if isinstance(law, Point):
        return jnp.stack([law.value, 0 * law.value])
    centres, scales = law.landmarks()
    width = scales.max() + jnp.ptp(centres) / 4 + 0 * law.logpdf(centres[0]).clip(-1, 1)
    return jnp.stack([(centres.min() + centres.max()) / 2, width])


@compiled()
def _onto_lattice(kernel: PointMassFilter, x: Array, masses: SignedLog) -> Cloud:
    """Spread the masses as a step with no noise would."""
    dim, shape, motion = kernel.fk.dim, x.shape[:-1], kernel.motion
    cloud = Cloud.of(x.reshape(-1, dim), SignedLog(masses.factor.ravel(), masses.log.ravel()).tidy(), jnp.zeros(()))
    weights, inner = cloud.weights, motion.inner(kernel.fk.space.clamp(cloud.x), cloud.weights)
    frame, inverse, none = whiten(inner, weights, jnp.zeros((dim, dim)))
    z = (inner - frame.centre) @ inverse.T
    low, high = reach(z, cloud.masses, none, kernel.depth, kernel.count)
    cell = (high - low) / (kernel.count - 1)
    points = (z - low) / cell

    lines = points.T.reshape(dim, *shape)
    squares = (
        jnp.stack([jnp.asarray(jnp.gradient(lines, axis=a + 1)) ** 2 for a in range(len(shape))])
        .sum(0)
        .reshape(dim, -1)
    )
    coarseness = jnp.maximum(jnp.minimum(squares, kernel.count**2 / 100) @ abs(weights), 1)
    smoothers = [SmoothingKernel.of(jnp.zeros(()), kernel.order, part) for part in coarseness]
    nodes = indices(kernel.size, dim)
    found = (
        spread(points, cloud.masses, smoothers, kernel.size, kernel.span).where((nodes < kernel.count).all(1)).tidy()
    )
    total, top = found.sum()
    found = SignedLog(found.factor, found.log - top - jnp.log(total))

    def widened(a: Array, **fill: Any) -> Array:
        """With idle nodes in the room that each line has for corners."""
        lattice = a.reshape(-1, kernel.size, *a.shape[1:])
        room = [(0, 0), (0, kernel.shape[-1] - kernel.size)] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(lattice, room, **fill).reshape(-1, *a.shape[1:])

    x = kernel.fk.space.clamp(motion.outer(frame(low + nodes * cell)))
    found = SignedLog(widened(found.factor), widened(found.log, constant_values=-jnp.inf))
    return Cloud.of(widened(x, mode="edge"), found, found.log.max())
