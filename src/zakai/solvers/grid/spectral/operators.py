"""A model of one state on a mesh: its laws as masses on the nodes, and its generator as a matrix.

L = b d/dx + (a/2) d²/dx² acts on functions; masses move by its transpose, m' = m exp(t L). At a boundary where a > 0
the functions have zero slope, which reflects. Where a = 0 they need no condition, and smoothness selects the process
that leaves the boundary if the drift points inwards and stays if it vanishes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.laws.on_grid.measure import law_nodes, log_share
from zakai.model.feynman_kac import FeynmanKac, Transition
from zakai.model.table import Steps
from zakai.numerics.autodiff import where_defined
from zakai.numerics.elements import Operators
from zakai.numerics.semigroup import act
from zakai.transitions.prior_chart import scalar_moments

# Blanes and Moan's (2006) commutator-free Magnus step of order four: two exponentials of generators at the Gauss times.
_GAUSS_TIMES = 0.5 + np.array([-1, 1]) * np.sqrt(3) / 6
_MAGNUS = 0.25 + np.array([[1, -1], [-1, 1]]) * np.sqrt(3) / 6


@dataclass(frozen=True)
class ModelOnMesh:
    """Its fields are those of `SpectralElementFilter`. All masses are (nodes,), and everything here is traced."""

    fk: FeynmanKac
    mesh: Operators
    collocated: bool = False
    spacing: float = 1.0

    def at_nodes(self, f: Callable[[Array], Array], x: Array) -> Array:
        """f at each point. Unless it is collocated, a point where f is undefined leaves the gradient finite."""
        return jax.vmap(f)(x) if self.collocated else where_defined(f, x)

    def deposit(self, x: Array, masses: Array) -> Array:
        """The nodes' masses, for masses at points x (n,). What lies beyond the mesh is put at its ends."""
        low, high = self.mesh.edges[0], self.mesh.edges[-1]
        inside = jnp.clip(self.fk.space.wrap(x[:, None], (low + high) / 2)[:, 0], low, high)
        return self.mesh.deposit(inside, masses)

    def masses_of(self, law: Law, keep: bool = False) -> Array:
        """What lies beyond the mesh is dropped or, with `keep`, put at its ends."""
        if self.collocated:
            return self.mesh.weights * jnp.exp(law.logpdf(self.mesh.x) - log_share(law, self.fk.space))
        x, masses = law_nodes(law, self.fk.space, self.mesh.edges, self.spacing)
        inside = keep | self.fk.space.periodic[0] | ((x >= self.mesh.edges[0]) & (x <= self.mesh.edges[-1]))
        return self.deposit(x, jnp.where(inside, masses, 0))

    def stationary(self, step: Steps) -> Array:
        """The masses that the generator at the step's start leaves alone."""
        generator, _ = self.generator(step.start, step.inputs_during)
        idle = self.mesh.weights == 0
        # m L = 0 and Σ m = 1 at once, as m (L - 1 wᵀ) = -w.
        slowest = lax.stop_gradient(abs(jnp.diag(generator)).min(where=~idle, initial=1e300))
        pull = slowest * self.mesh.weights / self.mesh.weights.sum()
        return jnp.linalg.solve((generator - pull - jnp.diag(idle * 1.0)).T, -pull)

    def generator(self, t: Array, inputs: Array) -> tuple[Array, Array]:
        """L (nodes, nodes), or P - I for a chain; and the nodes where it is undefined, whose mass stays put."""
        transition = self.fk.transition(Steps.at(t, inputs))
        return self._of_chain(transition) if self.fk.discrete_time else self._of_diffusion(transition, t)

    def _of_chain(self, transition: Transition) -> tuple[Array, Array]:
        P = self.at_nodes(lambda x: self.masses_of(transition.laws(x[None])[0], keep=True), self.mesh.x)
        generator = P - jnp.eye(len(P))
        finite = self.collocated | jnp.isfinite(generator).all(1)
        return jnp.where((finite & (self.mesh.weights > 0))[:, None], generator, 0), ~finite

    def _of_diffusion(self, transition: Transition, t: Array) -> tuple[Array, Array]:
        mesh = self.mesh
        sides = self.at_nodes(lambda x: jnp.stack(scalar_moments(transition, x, t)), mesh.sides.ravel())
        left, right = jnp.split(sides, 2)
        drift, variance = self._with_ends(*(right + mesh.left_share[:, None] * (left - right)).T)
        finite = self.collocated | jnp.isfinite(drift + variance)
        drift, variance = (jnp.where(finite, part, 0)[:, None] for part in (drift, variance))
        return drift * mesh.first + variance / 2 * mesh.second, ~finite

    def _with_ends(self, drift: Array, variance: Array) -> tuple[Array, Array]:
        """The coefficients at the nodes, changed at the mesh's two ends to give the boundary conditions."""
        mesh = self.mesh
        inflow = mesh.inward * drift
        beside = jnp.where(mesh.inward > 0, jnp.roll(variance, -1), jnp.roll(variance, 1))
        # Noise that fades more slowly than the distance to a boundary still reflects there, though it is zero on it.
        fades = (variance > 1e-10 * beside) & (variance < 0.3 * beside) & (inflow > 1e-9 * abs(drift).max())
        variance = jnp.where(fades & ~mesh.open, beside, variance)
        # An open end absorbs, unless the drift sweeps in so fast that no diffusion reaches it.
        absorbs = mesh.open & (8 * inflow * mesh.weights <= variance)
        sticks = (inflow < 0) & (variance < -1e-6 * inflow * mesh.weights)
        return jnp.where(absorbs | sticks, 0, drift), jnp.where(absorbs, 0, variance)

    def moved(self, masses: Array, step: Steps) -> Array:
        """The masses after a step that has a generator of its own."""
        start = step.start
        if self.fk.discrete_time:
            return masses + masses @ self.generator(start, step.inputs_during)[0]
        if self.fk.structure.time_dependent:
            instants, mixes = _GAUSS_TIMES, _MAGNUS
        else:
            instants, mixes = np.array([0.5]), np.ones((1, 1))
        generators = jax.vmap(lambda s: self.generator(start + s * step.dt, step.inputs_during)[0])(instants)
        exponents = step.dt * jnp.tensordot(mixes, generators, 1)
        return lax.scan(jax.checkpoint(lambda masses, exponent: (act(masses, exponent), None)), masses, exponents)[0]

    def undefined_after(self, step: Steps) -> Array:
        """The nodes where `after_row` is undefined, or dynamics that have this step's time and inputs are."""
        fk = self.fk
        transition = fk.transition(Steps.at(step.t, step.inputs))

        def undefined(x: Array) -> Array:
            found = [fk.after_row(step, x)] if fk.has_after_row else []
            if fk.structure.inhomogeneous and fk.discrete_time:
                found.append(transition.laws(x)[0].logpdf(x))
            elif fk.structure.inhomogeneous:
                found += transition.coefficients(x, step.t)
            return jnp.array([jnp.isnan(part).any() for part in found], bool).any()

        return jax.vmap(undefined)(self.mesh.x[:, None])
