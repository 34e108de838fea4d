"""Equations of the family du = (ν Δu − m u + F(u)) dt + C(u) dW, in Itô's sense.

The noise is W = sum q(|k|) e_k β_k over the orthonormal eigenfunctions e_k of Δ; a constant q is space-time white.
"""

from typing import Any

import numpy as np

from zakai.arguments import one_of
from zakai.errors import ModelError
from zakai.spde.space import BOUNDARIES
from zakai.spde.terms import Term, amplitudes, by_species, number, varies

TURN = 2 * np.pi


class Equation:
    """du = (viscosity Δu − damping u + drift(u) − div flux(u)) dt + multiplier(u) dW.

    A term is a formula in the species, x, y and t, or a JAX function f(u), f(u, t) or f(u, t, grid) of the whole field,
    whose shape is `([species,] *grid)`. In a system, each term and number may be a list or a dict by species.

    Args:
        viscosity: The diffusivity, 0 or more. Several make a system: a list for the species u, v, w, or a dict by name.
        drift: A term.
        flux: A term, or in two dimensions a pair of them. It needs a periodic domain.
        noise: A number, for white noise of that size, or the amplitude q of the mode |k|, as a formula in k or a NumPy
            function.
        multiplier: A term that multiplies the noise.
        damping: A rate of linear decay, which is integrated exactly.
        length: The domain's side, or a pair of them. By default 2π.
        boundary: "periodic", "dirichlet" or "neumann".
        ends: The values held at Dirichlet boundaries: a number, or in one dimension (left, right).
        dim: 1 or 2. By default that of the initial values.
    """

    name = "SPDE"
    alpha: float | None = None  # not None if the field is a vorticity, which its own velocity carries
    quadratic = False  # and so cannot blow up
    centred = False  # the noise has no constant mode
    conservative = False

    def __init__(
        self,
        viscosity: Any,
        drift: Any = None,
        *,
        flux: Any = None,
        noise: Any = None,
        multiplier: Any = None,
        damping: Any = 0.0,
        length: Any = TURN,
        boundary: str = "periodic",
        ends: Any = None,
        dim: int | None = None,
    ) -> None:
        self.species = species = _species(viscosity)
        self.viscosity = np.array([number("viscosity", v) for v in by_species("viscosity", viscosity, species)])
        self.damping = np.array([number("damping", v) for v in by_species("damping", damping, species)])
        self.boundary = one_of("boundary", boundary, BOUNDARIES)
        self.lengths = tuple(number("length", v, strictly=True) for v in np.ravel(np.array(length, object)))
        if dim not in (None, 1, 2) or len(self.lengths) not in (1, dim or 2):
            raise ModelError(f"dim is {dim!r} and length is {length!r}: a domain has one dimension or two.")
        self.dim = 2 if len(self.lengths) == 2 else dim
        self.noise = by_species("noise", 0.0 if noise is None else noise, species)
        self.noisy = noise is not None and bool(self.amplitudes(np.arange(3.0)).any() or any(map(varies, self.noise)))
        self.source = Term.of("reaction" if isinstance(self, ReactionDiffusion) else "drift", drift, species)
        self.multiplier = Term.of("multiplier", multiplier, species)
        self.flux = flux
        self._fluxes: dict[int, tuple[Any, ...]] = {}
        if multiplier is not None and noise is None:
            raise ModelError("multiplier multiplies the noise: give that too, such as noise=1.0.")
        if flux is not None and boundary != "periodic":
            raise ModelError("A flux needs a periodic domain.")
        if ends is not None and boundary != "dirichlet":
            raise ModelError('ends are the values at Dirichlet walls: give boundary="dirichlet" too.')
        ends = 0.0 if ends is None else ends
        self.ends = np.array([_pair(v) for v in (by_species("ends", ends, species) if len(species) > 1 else [ends])])

    def __repr__(self) -> str:
        viscosity = ", ".join(f"{v:g}" for v in self.viscosity)
        return f"{self.name} with viscosity {viscosity}" + " and noise" * self.noisy

    @property
    def truncation(self) -> bool:
        """Whether the finite truncation is the very equation that is meant."""
        return False

    def amplitudes(self, k: np.ndarray) -> np.ndarray:
        """q for each species, of shape (species, *k.shape)."""
        return np.stack([amplitudes("noise", q, k) for q in self.noise]) * ((k > 0) | (not self.centred))

    def fluxes(self, dim: int) -> tuple[Term, ...]:
        """The flux along each axis, if there is one."""
        if self.flux is not None and dim not in self._fluxes:
            if dim == 2 and not (isinstance(self.flux, list | tuple) and len(self.flux) == 2):
                raise ModelError("In two dimensions, flux is a pair: the flux along x and that along y.")
            given = [self.flux] if dim == 1 else self.flux
            self._fluxes[dim] = tuple(Term.of("flux", 0.0 if g is None else g, self.species) for g in given)
        return self._fluxes.get(dim, ())


class ReactionDiffusion(Equation):
    """du = (viscosity Δu − damping u + reaction(u)) dt + multiplier(u) dW.

    Args:
        viscosity: The diffusivity, or one for each species as in `Equation`.
        reaction: A formula or a JAX function, as `Equation`'s drift.
        **keywords: Those of `Equation`.
    """

    name = "Reaction-diffusion"

    def __init__(self, viscosity: Any, reaction: Any = None, **keywords: Any) -> None:
        super().__init__(viscosity, reaction, **keywords)


class _Fluid(Equation):
    """A periodic field that carries itself along."""

    quadratic, centred = True, True
    _form: tuple[str, int, str | None]  # the species, the dimension and the flux

    def __init__(
        self,
        viscosity: float,
        *,
        forcing: Any = None,
        noise: Any = None,
        multiplier: Any = None,
        damping: float = 0.0,
        length: Any = TURN,
    ) -> None:
        species, dim, flux = self._form
        shared: dict[str, Any] = dict(noise=noise, multiplier=multiplier, damping=damping, length=length)
        super().__init__({species: viscosity}, forcing, flux=flux, dim=dim, **shared)


class Burgers(_Fluid):
    """du = (viscosity u_xx − u u_x − damping u + forcing) dt + multiplier dW on a circle. W has no mean in space.

    Its arguments are those of `Equation`, whose drift is here called `forcing`.
    """

    name, _form = "Burgers", ("u", 1, "u * u / 2")


class NavierStokes(_Fluid):
    """dω = (viscosity Δω − u·∇ω − damping ω + forcing) dt + multiplier dW on a torus.

    The field is the vorticity ω = −Δψ of the velocity u = (∂ψ/∂y, −∂ψ/∂x). Its mean is zero, and stays so.
    Its arguments are those of `Equation`, whose drift is here called `forcing`.
    """

    name, _form = "Navier-Stokes", ("vorticity", 2, None)
    alpha: float = 0.0


class Euler(NavierStokes):
    """Euler-α on a torus: ∂Q/∂t + u·∇Q = 0 for the field Q = (1 − α² Δ) ω, by steps that conserve ∫Q² and ∫ψQ.

    With `alpha` 0 it is the Galerkin truncation of Euler's equation to the modes that the grid holds.

    Args:
        alpha: The length below which the velocity is smoothed, 0 or more.
        length: The torus's side, or a pair of them.
    """

    name, conservative = "Euler", True

    def __init__(self, alpha: float = 0.0, *, length: Any = TURN) -> None:
        super().__init__(0.0, length=length)
        self.alpha = number("alpha", alpha)

    def __repr__(self) -> str:
        return f"Euler-alpha with alpha {self.alpha:g}" if self.alpha else "Galerkin-truncated Euler"

    @property
    def truncation(self) -> bool:
        return self.alpha == 0


class SuperBrownian(Equation):
    """dη = viscosity Δη dt + √(2 branching η) dW, with white noise: the density of a critical branching population.

    Args:
        viscosity: The diffusivity, 0 or more.
        branching: The positive rate γ. The total mass M has the variance 2γMt.
        length: The domain's side, or a pair of them.
        boundary: "periodic" or "neumann".
        dim: 1 or 2. By default that of the initial values.
    """

    name = "Super-Brownian motion"

    def __init__(
        self,
        viscosity: float,
        branching: float,
        *,
        length: Any = TURN,
        boundary: str = "periodic",
        dim: int | None = None,
    ) -> None:
        self.branching = number("branching", branching, strictly=True)
        one_of("boundary", boundary, ("periodic", "neumann"))
        noise = (2 * self.branching) ** 0.5
        shared: dict[str, Any] = dict(noise=noise, multiplier="sqrt(density)", boundary=boundary, dim=dim)
        super().__init__({"density": viscosity}, length=length, **shared)

    def __repr__(self) -> str:
        return f"{self.name} with viscosity {self.viscosity[0]:g} and branching {self.branching:g}"


def _species(viscosity: Any) -> tuple[str, ...]:
    if isinstance(viscosity, dict):
        names = tuple(viscosity)
    else:
        count = len(viscosity) if isinstance(viscosity, list | tuple) or np.ndim(viscosity) else 1
        names = tuple("uvw"[:count]) if count <= 3 else tuple(f"u{i}" for i in range(count))
    taken = ("x", "y", "t", "k", "pi", "inf", "time", "path")
    if not names or not all(isinstance(name, str) and name.isidentifier() and name not in taken for name in names):
        raise ModelError(f"viscosity must name one species or more, by words other than {', '.join(taken)}.")
    return names


def _pair(ends: Any) -> list[float]:
    values = [number("ends", value, -np.inf) for value in np.ravel(np.array(ends, object))]
    if len(values) not in (1, 2):
        raise ModelError(f"ends is {ends!r}: it must be a number, or a pair (left, right).")
    return [values[0], values[-1]]
