"""The highest point of a rugged function in a box, by annealed selection and a local polish."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zakai.arguments import whole
from zakai.core.progress import progress
from zakai.display.presented import Summarised
from zakai.errors import AccuracyError, InputError, ModelError
from zakai.numerics.precision import float64
from zakai.selection.annealing import Tempering
from zakai.selection.flow import listing
from zakai.selection.mutation import read_bounds
from zakai.selection.search import SLOWNESS, Search, Stage

AGREED = 3
"""The search stops when so many have ended at the best height."""


@dataclass(frozen=True, repr=False, eq=False)
class Maximum(Summarised):
    """The best point that a search found. As in SciPy, `result["x"]` is `result.x`.

    Attributes:
        x: The point, of shape (dim,).
        value: The fitness there. `fun` is the same.
        success: Whether the target was reached, several populations agreed, or the schedule was completed.
        message: Why the search stopped.
        nfev: The number of evaluations.
        nit: The number of generations.
    """

    x: np.ndarray
    value: float
    success: bool
    message: str
    nfev: int
    nit: int
    names: tuple[str, ...] = ()

    @property
    def fun(self) -> float:
        return self.value

    def __getitem__(self, name: str) -> Any:
        return (vars(self) | {"fun": self.value})[name]

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        facts = {name: fact for name, fact in vars(self).items() if name != "names"}
        return facts | {"x": dict(zip(self._names, self.x.tolist(), strict=True))}

    @property
    def _names(self) -> list[str]:
        return list(self.names) or [f"x{i + 1}" for i in range(len(self.x))]

    def __repr__(self) -> str:
        lines = {"highest value": f"{self.value:.10g}"}
        lines |= {f"at {name}": f"{x:.8g}" for name, x in zip(self._names, self.x, strict=True)}
        return listing(lines | {"evaluations": f"{self.nfev:,}", "stopped because": self.message})


@float64
def maximize(
    fitness: Callable[..., Any],
    bounds: Any,
    args: tuple[Any, ...] = (),
    *,
    seed: int = 0,
    schedule: ArrayLike | None = None,
    particles: int | None = None,
    target: float | None = None,
    max_evaluations: int | None = None,
    polish: bool = True,
) -> Maximum:
    """Search a box for the maximum of a rugged function. No search can prove that a maximum is global.

    Args:
        fitness: f(x, *args), which gives one number for x of shape (dim,). NaN counts as -inf. A function that JAX can
            trace is compiled, once for all `args` of one shape. Any other is called point by point.
        bounds: A finite pair (low, high) for each dimension.
        args: Further arguments of the fitness.
        seed: The seed of the search.
        schedule: β for each generation of a single population, of shape (generations,), in place of the search's own
            choices. It starts at 0 or more and never falls.
        particles: The size of the populations. By default it follows from the dimension.
        target: The search stops at this value or above.
        max_evaluations: The budget. By default there is none for a compiled function, and 10,000 (dim + 2) for others.
        polish: Whether a small population refines each one's best point, without derivatives.

    Returns:
        The best point, its value, and why the search stopped.

    Raises:
        AccuracyError: If the fitness is +inf somewhere, or nowhere finite.
    """
    box = read_bounds(bounds)
    if not np.isfinite(np.diff(box)).all():
        raise InputError("bounds must be finite: the search fills the box.")
    if not callable(fitness):
        raise ModelError(f"fitness must be a function, not {fitness!r:.60}.")
    if target is not None and not (isinstance(target, Real) and np.isfinite(target)):
        raise InputError(f"target is {target!r}: it must be a finite number.")
    search = Search(fitness, box, args if isinstance(args, tuple) else (args,), whole("seed", seed, 0), target)
    if max_evaluations is not None:
        search.budget = whole("max_evaluations", max_evaluations, 100)
    size = None if particles is None else whole("particles", particles, 8)
    stages = search.stages(size) if schedule is None else [_scheduled(schedule, size or 256, len(box))]
    success, message = _follow(search, stages, polish, scheduled=schedule is not None)
    x, value = search.place(search.best.z), float(search.best.value)
    if not np.isfinite(value):
        cause = f"+inf at x = {x}" if value > 0 else "NaN or -inf wherever it was tried"
        raise AccuracyError(f"There is no maximum: the fitness is {cause}.")
    return Maximum(x, value, success, message, search.evaluations, search.generations)


def _follow(search: Search, stages: Iterable[Stage], polish: bool, scheduled: bool) -> tuple[bool, str]:
    """Run the populations until there is a reason to stop. Returns whether that is a success, and the reason."""
    has_target = search.target < np.inf
    for count, stage in enumerate(stages, 1):
        search.heights.append(search.anneal(stage, polish))
        if tell := progress.get():
            tell(count, len(SLOWNESS) + 1)
        if search.best.value >= search.target:
            return True, "the target was reached"
        if search.left <= 0:
            return False, "the evaluations were spent"
        if search.agreed >= AGREED and not has_target:
            break
    if scheduled:
        return True, "the schedule was completed"
    return search.agreed > 1 and not has_target, f"{search.agreed} of {count} populations ended at this height"


def _scheduled(schedule: ArrayLike, size: int, dim: int) -> Tempering:
    try:
        betas = np.array(schedule, float)
    except (TypeError, ValueError):
        betas = np.zeros(0)
    if betas.ndim != 1 or not betas.size or not np.isfinite(betas).all() or (np.diff(betas, prepend=0) < 0).any():
        raise InputError(
            "schedule must be a list of β, one for each generation, that starts at 0 or more and never falls."
        )
    return Tempering(size=size, dim=dim, generations=len(betas), schedule=betas)
