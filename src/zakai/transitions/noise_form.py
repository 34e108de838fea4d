"""A model as a function of standard normal noise: x' = f(x, u), for u ~ N(0, I).

No covariance of the states is ever inverted in this form, so known starts, states without noise and totals that restart
need no care. Each *stage* applies f once: it draws from the prior, takes a chain's step, or crosses part of a gap. A
part of a gap is Strang's (1968) splitting: half of the drift's flow, all of the noise, and the other half. That is of
order two for additive noise, and otherwise of order one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zakai.laws import Custom, Law, Normal, Point
from zakai.model.cache import compiled
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.matrices import psd_sqrt
from zakai.numerics.runge_kutta import RK4_TIMES
from zakai.numerics.trees import Numbers, PyTree, take
from zakai.transitions import affine
from zakai.transitions.boundaries import mirrored
from zakai.transitions.prior_chart import law_chart, prior_chart
from zakai.transitions.sde import diffusion_increment
from zakai.transitions.simulate import SMOOTH, PathSimulator, covered


class Affine(NamedTuple):
    """x' = A x + shift + root u, for the stages that are linear and Gaussian. A is None if only the prior is."""

    A: Array | None
    shift: Array
    root: Array


class Drawn(NamedTuple):
    """The end of a stage."""

    x: Array  # (states,) before any `after_row`
    log_ratio: Array  # of the density that u must have, to the standard normal one. It is 0 for Gaussian laws
    reflected: Array  # x had passed a boundary


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoiseForm:
    """Each `stage` is one of `stages`, each x one state (states,), and each u one draw (noises,)."""

    fk: FeynmanKac

    @property
    def exact(self) -> bool:
        """Whether one stage crosses any gap with no error."""
        return PathSimulator(self.fk).stepless

    @property
    def order(self) -> int:
        """Of the error in the stages' length."""
        return 4 if self.fk.structure.noiseless else 2 if self.fk.structure.constant_noise else 1

    @property
    def noises(self) -> int:
        """The length of u."""
        if self.exact:
            return self.fk.dim
        return max(self.fk.dim, PathSimulator(self.fk).dynamics(self.fk.blank_step).noises)

    def refusal(self) -> str | None:
        """Why the model has no such form, if it has none."""
        shapes = self.fk.law_shapes
        if True in shapes.discrete:
            return "it needs continuous states, and one has a discrete law"
        if any(isinstance(law, Custom) for law in shapes.priors + shapes.steps):
            return "it needs named laws for the states, and one is Custom"
        if True in shapes.stationary and not PathSimulator(self.fk).gaussian:
            return "it knows the stationary law only of linear dynamics without bounds"
        return None

    def differentiable(self) -> bool:
        """A model that calls back to Python, or loops for as long as a condition holds, is not."""
        stage, x = jax.tree.map(jnp.asarray, self.fk.blank_step), jnp.zeros(self.fk.dim)

        def everything(x: Array) -> Array:
            numbers = self.fk.transition(stage).coefficients(x, stage.t)
            return sum(map(jnp.sum, [self.fk.after_row(stage, x), *numbers]), self.fk.log_potential(stage, x))

        try:
            jax.eval_shape(jax.grad(everything), x)
        except (ValueError, TypeError, NotImplementedError):
            return False
        return True

    def affine(self, stage: Steps) -> Affine | None:
        """The part of a stage's work that depends on neither x nor u. `draw` needs it."""
        found = None
        if self._linear:
            A, shift, Q = affine.transition(self.fk, stage)
            found = Affine(A, shift, psd_sqrt(Q))
        if self._gaussian_prior:
            B, mean, cov = affine.prior(self.fk, stage)
            prior = Affine(0 * B if self._linear else None, B @ mean, B @ psd_sqrt(cov))
            found = jax.tree.map(lambda a, b: jnp.where(stage.starts_series, a, b), prior, found or prior)
        return found

    def draw(self, stage: Steps, linear: Affine | None, x: Array, u: Array) -> Drawn:
        """f(x, u). A stage that starts a series does not read x."""

        def settled(y: Array, log_ratio: Numbers = 0.0) -> Drawn:
            low, high = np.array(self.fk.space.low), np.array(self.fk.space.high)
            inside = mirrored(y, low, high) if self.fk.space.bounded.any() else y
            return Drawn(self.fk.space.wrap(inside), jnp.float64(log_ratio), ((y < low) | (y > high)).any())

        def by_matrices() -> Drawn:
            assert linear is not None
            carried = 0 if linear.A is None else diffusion_increment(linear.A, x)
            return settled(carried + linear.shift + diffusion_increment(linear.root, u[: len(x)]))

        def by_chart() -> Drawn:
            y, log_density = prior_chart(self.fk, stage)(u[: len(x)])
            return settled(y, log_density - _log_normal(u[: len(x)]))

        def by_model() -> Drawn:
            return settled(*self._chain(stage, x, u)) if self.fk.discrete_time else settled(self._strang(stage, x, u))

        prior = by_matrices if self._gaussian_prior else by_chart
        if self._linear:
            return by_matrices() if self._gaussian_prior else lax.cond(stage.starts_series, prior, by_matrices)
        kind = jnp.where(stage.starts_series, 2, self.fk.moves(stage))
        return lax.switch(kind, [lambda: settled(x), by_model, prior])

    def log_potential(self, stage: Steps, x: Array) -> Array:
        """As in `FeynmanKac`. A law that has no observation adds no derivative, even where it is undefined."""
        total, start = jnp.zeros(()), 0
        for index, columns in enumerate(self.fk.column_groups):
            y = stage.y[start : start + len(columns)]
            start += len(columns)
            fk, own = _constant_unless((y == y).any(), (self.fk, x))
            total += fk.observation_law(index, stage, own).log_likelihood(y)
        return total

    def after_row(self, stage: Steps, x: Array) -> Array:
        return PathSimulator(self.fk).after_row(stage, x)

    @property
    def _linear(self) -> bool:
        return self.exact and PathSimulator(self.fk).gaussian

    @property
    def _gaussian_prior(self) -> bool:
        return self.fk.structure.gaussian_prior and not self.fk.space.bounded.any()

    def _chain(self, stage: Steps, x: Array, u: Array) -> tuple[Array, Array]:
        def one(law: Law, states: slice) -> tuple[Array, Numbers]:
            if isinstance(law, Point):
                return jnp.ravel(law.value), 0.0
            if isinstance(law, SMOOTH) and not self.fk.space.bounded[states].any():
                return jnp.ravel(law.from_normal(u[states])), 0.0  # type: ignore[attr-defined]
            y, log_density = law_chart(law, u[states], self.fk.space, states)
            return y, log_density - _log_normal(u[states])

        laws = self.fk.transition(stage).laws(x)
        parts, log_ratios = zip(*map(one, laws, covered(laws)), strict=True)
        return jnp.concatenate(parts), sum(log_ratios, jnp.zeros(()))

    def _strang(self, stage: Steps, x: Array, u: Array) -> Array:
        dynamics, h = PathSimulator(self.fk).dynamics(stage), stage.dt

        def flow(x: Array, left: Array) -> Array:
            return dynamics.flow(x, stage.inside(left - RK4_TIMES * h / 2), h / 2, euler=False)[0]

        def half(x: Array, second: Array) -> tuple[Array, None]:
            """A loop over the halves compiles the drift once."""
            C = dynamics.loading(x, stage.inside(h / 2))
            kick = jnp.where(second, diffusion_increment(C, jnp.sqrt(h) * u[: C.shape[-1]]), 0)
            return flow(x + kick, jnp.where(second, h / 2, h)), None

        return lax.scan(half, x, jnp.array([False, True]))[0]


def stages(steps: Steps, parts: Numbers = 1) -> Steps:
    """The steps, each cut into so many equal parts, and with a stage for the prior before each series."""
    parts = np.where(steps.dt > 0, parts, 1)
    counts = parts + steps.starts_series
    owner = np.repeat(np.arange(len(counts)), counts)
    later = np.cumsum(counts)[owner] - np.arange(len(owner)) - 1  # the stages that follow within the step
    found = take(steps, owner)
    prior, last, h = later == parts[owner], later == 0, found.dt / parts[owner]
    return found._replace(
        t=found.t - later * h,
        dt=np.where(prior, 0, h),
        starts_series=prior,
        is_row=found.is_row & last,
        y=np.where(last[:, None], found.y, np.nan),
        inserted=np.zeros(len(owner), bool) if found.inserted is None else found.inserted,
    )


@compiled()
def rates(fk: FeynmanKac, steps: Steps, x: Array) -> Array:
    """How fast the drift moves states apart during each step, near its x (steps, states)."""

    def rate(step: Steps, x: Array) -> Array:
        slope = jax.jacfwd(PathSimulator(fk).dynamics(step).b)(x, step.inside(step.dt / 2))
        return affine.rate(jnp.where(abs(slope) < 1e30, slope, 0))

    return jax.vmap(rate)(steps, x)


def _constant_unless(needed: Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: jnp.where(needed, a, lax.stop_gradient(a)), tree)


def _log_normal(u: Array) -> Array:
    return Normal(0.0, 1.0).logpdf(u).sum()
