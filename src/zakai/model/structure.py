"""What kind of model this is, read from its traced functions. Every claim holds for all parameter values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from zakai.laws import Law, MultiNormal, Normal, Point, Stationary
from zakai.model.system import System
from zakai.model.terms import Diffusion, MarkovChain, Values, compact
from zakai.numerics.jaxprs import AFFINE, CONSTANT, ZERO, degree, degrees, jumps


@dataclass(frozen=True)
class Structure:
    """True is proven. False may only mean that the proof failed."""

    affine_drift: bool
    constant_noise: bool  # the diffusion is free of x
    affine_noise: bool  # the diffusion is affine in x
    noiseless: bool  # the diffusion is literally zero
    time_dependent: bool  # the dynamics may depend on t
    time_dependent_slope: bool  # so may the drift's derivative in x
    input_dependent: bool  # the dynamics may depend on the inputs
    affine_transition: bool  # a step is x' = A x + shift + N(0, Q)
    gaussian_steps: bool  # a chain's step is x' = f(x) + N(0, Q)
    gaussian_prior: bool
    gaussian_observations: bool
    affine_after_row: bool

    @property
    def inhomogeneous(self) -> bool:
        """Whether the dynamics may differ from one gap to the next."""
        return self.time_dependent or self.input_dependent

    @property
    def linear_gaussian(self) -> bool:
        """Whether the Kalman filter is exact, provided that no state has a bound or a period."""
        return self.affine_transition and self.gaussian_prior and self.gaussian_observations and self.affine_after_row


_known: WeakKeyDictionary[System, Structure] = WeakKeyDictionary()


def structure(system: System, params: Values) -> Structure:
    """Only the names and shapes of `params` matter."""
    if system not in _known:
        with jax.enable_x64(True):
            _known[system] = _read(system, {name: np.zeros(np.shape(value)) for name, value in params.items()})
    return _known[system]


def thresholds(system: System, params: Values) -> list[str]:
    """The parameters that set where, in the state or in time, the dynamics or `after_row` may jump."""

    def dynamics(place: tuple[Any, Any], moved: Values, inputs: Any) -> list[Any]:
        values = system.values({**params, **moved}, inputs)
        return [f(*place, values) for f in (system.drift, system.diffusion, system.after_row) if f]

    def move(*names: str) -> bool:
        args = (
            (np.zeros(system.dim), np.zeros(())),
            {name: params[name] for name in names},
            np.zeros(len(system.inputs)),
        )
        return jax.eval_shape(jumps(dynamics), *args).size > 0

    return [name for name in params if move(name)] if move(*params) else []


UNKNOWN = Structure(
    **{field.name: "dependent" in field.name for field in fields(Structure)},
)
"""What can be claimed of dynamics that have a term of another kind: nothing."""


def _read(system: System, params: Values) -> Structure:
    if not all(type(term) in (Diffusion, MarkovChain) for term in system.terms):
        return UNKNOWN
    x, t, inputs = np.zeros(system.dim), np.zeros(()), np.zeros(len(system.inputs))

    def in_x(f: Callable[..., Any]) -> int:
        return degree(lambda x, t, p, u: f(x, t, system.values(p, u)), x, t, params, inputs)

    def in_t(f: Callable[..., Any]) -> int:
        return degree(lambda t, x, p, u: f(x, t, system.values(p, u)), t, x, params, inputs)

    def in_inputs(f: Callable[..., Any]) -> int:
        return degree(lambda u, x, t, p: f(x, t, system.values(p, u)), inputs, x, t, params)

    def gaussian(laws: Callable[..., Sequence[Law]], kinds: tuple[type, ...], most: float = AFFINE) -> bool:
        found = degrees(lambda x, t, p, u: laws(x, t, system.values(p, u)), x, t, params, inputs)
        return all(type(law) in kinds and _within(law, most) for law in found)

    def dynamics(*args: Any) -> Any:
        return system.next(*args) if system.next else (system.drift(*args), diffusion(*args))

    def slope(x: Any, *rest: Any) -> Any:
        return jax.jvp(lambda x: system.drift(x, *rest), (x,), (x,))[1]

    diffusion = compact(system.diffusion)
    drift, noise = in_x(system.drift), in_x(diffusion)
    blocks = (Normal, MultiNormal, Point)
    affine_transition = gaussian(system.next, blocks) if system.next else drift <= AFFINE and noise <= CONSTANT
    time_dependent = in_t(dynamics) > CONSTANT
    return Structure(
        affine_drift=drift <= AFFINE,
        constant_noise=noise <= CONSTANT,
        affine_noise=noise <= AFFINE,
        noiseless=noise == ZERO,
        time_dependent=time_dependent,
        time_dependent_slope=time_dependent and (drift > AFFINE or in_t(slope) > CONSTANT),
        input_dependent=in_inputs(dynamics) > CONSTANT,
        affine_transition=affine_transition,
        gaussian_steps=system.next is not None and gaussian(system.next, blocks, np.inf),
        gaussian_prior=gaussian(system.prior, (*blocks, Stationary) if affine_transition else blocks),
        gaussian_observations=gaussian(lambda *args: [law(*args) for _, law in system.observations], blocks[:2]),
        affine_after_row=system.after_row is None or in_x(system.after_row) <= AFFINE,
    )


def _within(law: Any, most: float) -> bool:
    """Whether a Gaussian law, whose fields hold degrees, has a mean of at most this degree and a constant spread."""
    match law:
        case Normal(loc=mean, scale=spread) | MultiNormal(loc=mean, cov=spread):
            return bool(np.max(mean) <= most and np.max(spread) <= CONSTANT)
        case Point(value=mean):
            return bool(np.max(mean) <= most)
    return True


def linear_reading(law: Any, most: float = AFFINE) -> bool:
    """From a law whose fields hold degrees: whether it is Gaussian, with a fixed spread and a mean of this degree."""
    return type(law) in (Normal, MultiNormal) and all(
        np.max(found) <= limit for found, limit in zip(jax.tree.leaves(law), (most, CONSTANT), strict=True)
    )
