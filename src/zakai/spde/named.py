"""The equations that the command knows by name, each with values that show it well."""

import inspect
from typing import Any, NamedTuple

import numpy as np

from zakai.arguments import one_of, whole
from zakai.errors import InputError
from zakai.spde.equations import Burgers, Equation, Euler, NavierStokes, ReactionDiffusion, SuperBrownian
from zakai.spde.problem import FEWEST_POINTS, MOST_VALUES, require_room
from zakai.spde.space import Space
from zakai.spde.terms import formula, number

FRAMES = 100

_SPOT = "exp(-(x - 0.4)^2 / 0.01 - (y - 0.55)^2 / 0.006) + exp(-(x - 0.6)^2 / 0.005 - (y - 0.4)^2 / 0.01)"
_SWIRL = "cos(x) + 2 * cos(2 * y) + sin(2 * x + y)"


class Named(NamedTuple):
    kind: type[Equation]
    keywords: dict[str, Any]
    initial: list[str]  # for each species, in x and y as shares of the length times `turn`
    points: int
    until: float
    turn: float = 2 * np.pi


NAMED = {
    "heat": Named(ReactionDiffusion, dict(viscosity=1.0), ["sin(x)"], 128, 2),
    "reaction-diffusion": Named(ReactionDiffusion, dict(viscosity=1.0), ["sin(x)"], 128, 2),
    "allen-cahn": Named(ReactionDiffusion, dict(viscosity=0.01, reaction="u - u^3"), ["0.1 * sin(3 * x)"], 256, 10),
    "fisher": Named(
        ReactionDiffusion,
        dict(viscosity=1.0, reaction="u * (1 - u)", length=60.0, boundary="neumann"),
        ["exp(-(20 * x)^2)"],
        257,
        25,
        1,
    ),
    "gray-scott": Named(
        ReactionDiffusion,
        dict(viscosity=[2e-5, 1e-5], reaction=["0.037 * (1 - u) - u * v^2", "u * v^2 - 0.097 * v"], dim=2, length=0.5),
        [f"1 - ({_SPOT}) / 2", f"({_SPOT}) / 3"],
        96,
        800,
        1,
    ),
    "burgers": Named(Burgers, dict(viscosity=0.1), ["sin(x)"], 256, 2),
    "navier-stokes": Named(NavierStokes, dict(viscosity=0.01), [_SWIRL], 96, 8),
    "euler": Named(Euler, dict(alpha=0.0), [_SWIRL], 64, 3),
    "super-brownian": Named(SuperBrownian, dict(viscosity=0.05, branching=0.5), ["1"], 256, 4),
}


def pose(
    name: str, initial: list[str] | None, points: int | None, until: float | None, every: float | None, **given: Any
) -> tuple[Equation, np.ndarray, np.ndarray]:
    """The equation, its initial values and its times. Whatever is None keeps the named equation's own value."""
    named = NAMED[one_of("equation", name, tuple(NAMED))]
    given = {key: value for key, value in given.items() if value is not None}
    takes = inspect.signature(named.kind).parameters.keys()
    if named.kind is ReactionDiffusion:
        takes |= inspect.signature(Equation).parameters.keys()  # type: ignore[assignment]
    for key in sorted(given.keys() - takes):
        raise InputError(f"{name} has no --{key}.")
    if name == "reaction-diffusion" and "reaction" not in given:
        raise InputError('reaction-diffusion needs --reaction, such as --reaction "u - u^3".')
    equation = named.kind(**named.keywords | given)
    dim, count = equation.dim or 1, len(equation.species)
    points = named.points if points is None else whole("points", points, FEWEST_POINTS)
    space = Space((points,) * dim, equation.lengths * (dim // len(equation.lengths)), equation.boundary)
    times = _times(named.until if until is None else number("until", until, strictly=True), every)
    require_room(space, count, len(times))
    places = dict(zip("xy", np.ix_(*space.coordinates()), strict=False))
    if not initial:
        places = {axis: x * named.turn / equation.lengths[0] for axis, x in places.items()}
    texts = initial or named.initial
    if len(texts) not in (1, count):
        raise InputError(f"--initial is needed once, or once for each of the {count} species.")
    values = [
        np.broadcast_to(formula("--initial", text, (), tuple(places))((), 0.0, places), space.points) for text in texts
    ]
    return equation, np.stack(values * (count // len(values))) if count > 1 else values[0], times


def _times(until: float, every: float | None) -> np.ndarray:
    if every is None:
        return np.linspace(0, until, FRAMES + 1)
    if (count := until / number("every", every, strictly=True)) > MOST_VALUES / FEWEST_POINTS:
        raise InputError(f"--every {every:g} makes {count:.3g} times, too many to keep. Give a longer one.")
    return np.append(every * np.arange(np.ceil(count * (1 - 1e-9))), until)
