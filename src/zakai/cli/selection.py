"""The commands `evolve` and `maximize`."""

import math
import re
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

import zakai
from zakai.cli.app import app, command
from zakai.cli.options import count, parse_settings
from zakai.errors import InputError

Fitness = Annotated[str, Argument(metavar="FITNESS", help='A formula, such as "-(x^2 - 1)^2".')]
Settings = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Give a name a value. Repeatable.")]


class Signed(TyperCommand):
    """A command whose formula may start with a minus sign, and is no option for that."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for i, (before, word) in enumerate(pairwise(["", *args])):
            if re.match("-(?!-|h$)", word) and (before == "--json" or not re.fullmatch("--[a-z-]+", before)):
                args[i] = f" {word}"
        return super().parse_args(ctx, args)


def _signed(job: Any) -> Any:
    app.registered_commands[-1].cls = Signed
    return job


@_signed
@command("Follow a population under mutation and selection.", ("tol", "seed", "out", "plot", "as_json"))
def evolve(
    fitness: Fitness,
    until: Annotated[float, Option("--until", metavar="T", help="The last time; the first is 0.")],
    every: Annotated[float | None, Option("--every", metavar="DT", help="By default a hundredth of that.")] = None,
    initial: Annotated[
        list[str] | None,
        Option(
            "--initial", metavar="NAME=LAW", help='A trait and its first law. Repeatable. By default "x=Normal(0,1)".'
        ),
    ] = None,
    mutation: Annotated[float, Option("--mutation", metavar="C", help="The generator is (C²/2)Δ; 0 for none.")] = 1.0,
    jumps: Annotated[str | None, Option("--jumps", metavar="LAW", help="Add draws from this law at --rate.")] = None,
    rate: Annotated[float, Option("--rate", metavar="X", help="Of the jumps.")] = 1.0,
    interaction: Annotated[
        str | None,
        Option("--interaction", metavar="FORMULA", help="Add its mean over the others, whose x is called x_other."),
    ] = None,
    method: Annotated[str, Option("--method", metavar="NAME", help="auto, grid, moran or feynman-kac.")] = "auto",
    particles: Annotated[int | None, count("--particles", "In each population.")] = None,
    runs: Annotated[int, count("--runs", "Independent populations, for the error bars.")] = 16,
    settings: Settings = None,
    **options: Any,
) -> Any:
    """Follow a population whose traits mutate, and which grows at the rate FITNESS, a formula in the traits and t."""
    import numpy as np

    every = until / 100 if every is None else every
    if not 0 < until < math.inf or not until / 1e6 <= every < math.inf:
        raise InputError("--until and --every must be positive, and give at most a million times.")
    values = parse_settings(settings)
    given = _named("--initial", initial or ["Normal(0, 1)"])
    names = list(given)
    laws = [_constant(f"--initial {name}", text, values) for name, text in given.items()]
    rates = _compile("FITNESS", fitness, names, values, time_dependent=True)
    if interaction is not None:
        import jax.numpy as jnp

        both = [*names, *(f"{name}_other" for name in names)]
        kernel = _compile("--interaction", interaction, both, values)
        options["interaction"] = lambda x, y: kernel(jnp.concatenate([x, y]), 0.0, values)
    change = mutation if jumps is None else [mutation, zakai.selection.Jumps(rate, _constant("--jumps", jumps, values))]
    times = np.append(every * np.arange(math.ceil(until / every - 1e-9)), until)
    options |= dict(dim=len(names), particles=particles, runs=runs)
    flow = zakai.selection.evolve(lambda x, t: rates(x, t, values), laws, times, change, method, **options)
    return replace(flow, names=tuple(names))


@_signed
@command("Search a box for a formula's maximum.", ("seed", "as_json"))
def maximize(
    fitness: Fitness,
    bounds: Annotated[
        list[str], Option("--bounds", metavar="NAME=LOW,HIGH", help='A variable and its range: "x=-5,5". Repeatable.')
    ],
    target: Annotated[float | None, Option("--target", metavar="X", help="Stop at this value or above.")] = None,
    particles: Annotated[int | None, count("--particles", "In each population.")] = None,
    max_evaluations: Annotated[int | None, count("--max-evaluations", "Stop after so many.")] = None,
    settings: Settings = None,
    **options: Any,
) -> Any:
    """Search for the maximum of FITNESS, a formula in the variables that --bounds names, by annealed selection."""
    values = parse_settings(settings)
    given = _named("--bounds", bounds)
    box = [
        _compile(f"--bounds {name}", f"[{text}]", [], values, kinds=("list",))(0, 0, values)
        for name, text in given.items()
    ]
    for name, ends in zip(given, box, strict=True):
        if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
            raise InputError(f"--bounds {name}: write NAME=LOW,HIGH with two finite numbers, the lower first.")
    formula = _compile("FITNESS", fitness, list(given), values)
    options |= dict(target=target, particles=particles, max_evaluations=max_evaluations)
    return replace(zakai.selection.maximize(lambda x: formula(x, 0.0, values), box, **options), names=tuple(given))


def _named(flag: str, items: list[str]) -> dict[str, str]:
    """From NAME=TEXT. A single one may go without its name, which is then x."""
    from zakai.model.syntax import is_name

    found: dict[str, str] = {}
    for item in items:
        named = re.fullmatch(r"\s*([^=(<>!]*?)\s*=(?!=)(.*)", item, re.DOTALL)
        default = "x" if len(items) == 1 else ""
        name, text = named.groups() if named else (default, item)
        if not is_name(name) or name in found:
            raise InputError(f"{flag} {item}: each one must start with a name of its own and =, such as x=.")
        found[name] = text
    return found


def _compile(
    place: str,
    text: str,
    names: list[str],
    values: dict[str, float],
    time_dependent: bool = False,
    kinds: tuple[str, ...] = ("number",),
) -> Any:
    """A formula in these `names` and `values`, as a function of (x, t, values). Errors name its `place`."""
    from zakai.model.formulas import Vocabulary
    from zakai.model.model import located, require_distinct

    with located(place):
        require_distinct({"the time": ["t"], "a variable": names, "given by --set": values})
        formula = Vocabulary(names, list(values)).compile(text.strip())
        if formula.kind not in kinds:
            raise zakai.ModelError(f"a {kinds[0]} is needed here, not a {formula.kind}.")
        if "t" in formula.names and not time_dependent:
            raise zakai.ModelError("it cannot depend on the time t.")
    return formula


def _constant(place: str, text: str, values: dict[str, float]) -> Any:
    """A law, or a number as the law of a known value."""
    found = _compile(place, text, [], values, kinds=("law", "number"))(0, 0, values)
    if isinstance(found, zakai.laws.Law) and found.size > 1:
        raise InputError(f"{place}: the law must be of one number.")
    return found if isinstance(found, zakai.laws.Law) else zakai.laws.Point(found)
