"""The command `spde`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import zakai
from zakai.cli.app import command
from zakai.cli.options import count
from zakai.io.outputs import check_output

NAMES = "heat, reaction-diffusion, allen-cahn, fisher, gray-scott, burgers, navier-stokes, euler or super-brownian."
EACH = " Repeat it for several species."


def _number(flag: str, text: str) -> Any:
    return Option(flag, metavar="X", help=text)


def _formula(flag: str, text: str) -> Any:
    return Option(flag, metavar="FORMULA", help=text)


@command("Solve a stochastic PDE.", ("seed", "out", "plot", "as_json"))
def spde(
    name: Annotated[str, Argument(metavar="EQUATION", help=NAMES)],
    initial: Annotated[list[str] | None, _formula("--initial", "The values at t = 0, in x and y." + EACH)] = None,
    until: Annotated[float | None, Option("--until", metavar="T", help="The last time.")] = None,
    every: Annotated[float | None, Option("--every", metavar="DT", help="By default a hundredth of --until.")] = None,
    points: Annotated[int | None, count("--points", "Along each axis.")] = None,
    dim: Annotated[int | None, count("--dim", "Dimensions: 1 or 2.")] = None,
    length: Annotated[float | None, _number("--length", "Of the domain's sides.")] = None,
    boundary: Annotated[
        str | None, Option("--boundary", metavar="NAME", help="periodic, dirichlet or neumann.")
    ] = None,
    ends: Annotated[tuple[float, float] | None, Option("--ends", metavar="A B", help="Dirichlet values.")] = None,
    viscosity: Annotated[list[float] | None, _number("--viscosity", "The factor of the Laplacian." + EACH)] = None,
    damping: Annotated[float | None, _number("--damping", "The rate of a linear decay.")] = None,
    reaction: Annotated[list[str] | None, _formula("--reaction", "In u, v, w, x, y and t." + EACH)] = None,
    forcing: Annotated[str | None, _formula("--forcing", "burgers, navier-stokes: in x, y and t.")] = None,
    noise: Annotated[
        list[str] | None, _formula("--noise", "A number for white noise, or a formula in k." + EACH)
    ] = None,
    multiplier: Annotated[list[str] | None, _formula("--multiplier", "Multiplies the noise (Itô)." + EACH)] = None,
    alpha: Annotated[float | None, _number("--alpha", "euler: the length of Euler-alpha; 0 for Galerkin.")] = None,
    branching: Annotated[float | None, _number("--branching", "super-brownian: the rate γ.")] = None,
    tol: Annotated[float | None, _number("--tol", "Without noise: bound the error of every value, or fail.")] = None,
    step: Annotated[float | None, Option("--step", metavar="DT", help="Fixed steps, with no step control.")] = None,
    paths: Annotated[int | None, count("--paths", "Independent paths.")] = None,
    truncated: Annotated[bool, Option("--truncated", help="Solve the equation on the grid's modes as such.")] = False,
    animate: Annotated[Path | None, Option("--animate", metavar="FILE", help="Write a .gif or .webp.")] = None,
    **options: Any,
) -> Any:
    """Solve a named equation du = (ν Δu + F(u)) dt + C(u) dW. Each has values of its own for whatever is left out."""
    from zakai.spde.field import ANIMATION_SUFFIXES
    from zakai.spde.named import pose

    if animate is not None:
        check_output(animate, ANIMATION_SUFFIXES)
    lists = dict(viscosity=viscosity, reaction=reaction, noise=noise, multiplier=multiplier)
    terms = {key: given[0] if len(given) == 1 else given for key, given in lists.items() if given}
    domain = dict(dim=dim, length=length, boundary=boundary, ends=ends)
    others = dict(damping=damping, forcing=forcing, alpha=alpha, branching=branching)
    problem = pose(name, initial, points, until, every, **terms, **domain, **others)
    field = zakai.spde.solve(*problem, tol=tol, step=step, paths=paths, truncated=truncated, **options)
    if animate is not None:
        field.animate(animate)
    return field
