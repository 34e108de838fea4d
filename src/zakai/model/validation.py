"""What is wrong with a model on a table: before filtering (`check`), and where a filter met NaN (`explain`)."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NoReturn

import numpy as np

from zakai.errors import DataError, InputError, ModelError
from zakai.laws import Law, Point
from zakai.model.known import Known, known
from zakai.model.model import Model
from zakai.model.rounding import require_precise
from zakai.model.system import System
from zakai.model.table import Table
from zakai.model.terms import Values, compact
from zakai.numerics.precision import float64

SHOWN = 12
"""A message gives the values of at most so many states."""


@float64
def check(model: Model, table: Table) -> None:
    """Refuse what is wrong whatever the state may be: arguments out of their range, and values that cannot occur."""
    system, rows = model.system, table.rows
    require_precise(model, table)
    with np.errstate(all="ignore"):
        first = np.flatnonzero(rows.starts_series)
        priors = known(system, system.prior, model.values, rows.t[first] - rows.dt[first], rows.inputs_during[first])
        for prior, block in zip(priors, _slices([prior.size for prior in priors]), strict=True):
            place = _Place(model, _key(system, block, "prior"), table, first, prior.varies)
            place.require_valid(prior)
            place.require_inside(prior.law, block)

        later = np.flatnonzero(~rows.starts_series | (rows.dt > 0))
        if system.next is not None and later.size:
            steps = known(system, system.next, model.values, rows.t[later] - rows.dt[later], rows.inputs_during[later])
            for step, block in zip(steps, _slices([step.size for step in steps]), strict=True):
                _Place(model, _key(system, block, "next"), table, later, step.varies).require_valid(step)

        for key, columns, function, y in _observed(system, rows.y):
            # Where nothing is observed the law is not used, and an input such as its sd may be anything.
            seen = np.flatnonzero(~np.isnan(y).all(1))
            if seen.size:
                (law,) = known(system, function, model.values, rows.t[seen], rows.inputs[seen])
                place = _Place(model, key, table, seen, law.varies)
                place.require_valid(law)
                place.require_possible(law.law, columns, y[seen])


@float64
def require_given_inputs(model: Model) -> None:
    """Refuse to run ahead of the data if a reading feeds back as an input, since only the table's values would."""
    for name in set(model.system.inputs) & set(model.system.columns):
        raise ModelError(
            f"{model.source}: {name} is both observed and an input, so the model cannot run beyond the values in a "
            "table. To simulate or forecast, make it a state."
        )


def explain(model: Model, table: Table, row: int, x: Any) -> str | None:
    """Say which formula or argument is undefined at the state x, on the way to a row or at it; None if none is."""
    x = np.asarray(x, dtype=np.float64).reshape(model.system.dim)
    with np.errstate(all="ignore"):
        cause = next(_causes(model, table, row, x), None)
    state = ", ".join(f"{name} = {value:.6g}" for name, value in zip(model.system.states[:SHOWN], x, strict=False))
    return cause and f"{cause} at {state}{', ...' * (len(x) > SHOWN)}"


class _Place:
    """One law of the model, on the rows of the table that use it."""

    def __init__(self, model: Model, key: str, table: Table, rows: np.ndarray, varies: bool) -> None:
        self.model, self.key, self.table, self.rows, self.varies = model, key, table, rows, varies

    def refuse(self, text: str, found: Any) -> None:
        """Raise if anything is found. If the law varies by row, the rows are along the first axis."""
        if not np.any(found):
            return
        cause = f"{self.model.source}, {self.key}: {text}"
        if self.varies:
            faulty = np.reshape(found, (len(found), -1)).any(1)
            self._fail(ModelError, faulty, lambda i: f"{cause} at {self.table.where(self.rows[i])}")
        raise ModelError(cause)

    def require_valid(self, part: Known) -> None:
        for (name, value), (_, hidden) in zip(part.law.arguments(), part.hidden.arguments(), strict=True):
            self.refuse(f"{name} is not a number", not hidden and np.isnan(value))
        for text, found in part.law.faults():
            self.refuse(text, found)

    def require_inside(self, prior: Law, block: slice) -> None:
        low, high, _ = (limit[block] for limit in self.model.system.limits(self.model.values))
        least, greatest = prior.support
        outside = (greatest < low) | (least > high) if prior.discrete else (greatest <= low) | (least >= high)
        if np.any(outside):
            at = tuple(np.argwhere(outside)[0])
            start = np.broadcast_to(least, outside.shape)[at]
            what = f"the known start {start:g} is" if isinstance(prior, Point) else "all of its mass is"
            state, i = self.model.system.states[block][at[-1]], at[-1]
            self.refuse(f"{what} outside the range of {state}, [{low[i]:g}, {high[i]:g}]", np.atleast_2d(outside))

    def require_possible(self, law: Law, columns: tuple[str, ...], y: np.ndarray) -> None:
        misfits = [(np.broadcast_to(found, y.shape), text) for text, found in law.misfits(y) if found.any()]

        def cause(i: int) -> str:
            j, text = min((found[i].argmax(), text) for found, text in misfits if found[i].any())
            return f"{self.table.where(self.rows[i])}, column {columns[j]!r}: {y[i, j]:.15g} {text}"

        if misfits:
            self._fail(DataError, np.any([found for found, _ in misfits], (0, 2)), cause)

    def _fail(self, kind: type[InputError], faulty: Any, cause: Callable[[int], str]) -> NoReturn:
        """Raise for the first of the rows that are faulty, with the cause at the first in each series."""
        (found,) = np.nonzero(faulty)
        firsts = found[np.unique(np.cumsum(self.table.rows.starts_series)[self.rows[found]], return_index=True)[1]]
        raise kind(cause(found[0]), rows={int(self.rows[i]): cause(i) for i in firsts})


def _causes(model: Model, table: Table, row: int, x: np.ndarray) -> Iterator[str]:
    """Whatever is undefined at x, in the order in which a filter meets it."""
    system, rows = model.system, table.rows
    t, before = rows.t[row], rows.t[row] - rows.dt[row]
    held, now = (system.values(model.values, inputs[row]) for inputs in (rows.inputs_during, rows.inputs))
    if rows.starts_series[row]:
        yield from _in_blocks(system, "prior", x, before, held)
    if system.next is not None and (rows.dt[row] > 0 or not rows.starts_series[row]):
        yield from _in_blocks(system, "next", x, before, held)
    elif rows.dt[row] > 0:
        for time in np.linspace(before, t, 9):
            yield from _in_field(system, "drift", x, time, held)
            yield from _in_field(system, "diffusion", x, time, held)
    for key, _, function, y in _observed(system, rows.y[row]):
        if not np.isnan(y).all():
            law = function(x, t, now)
            yield from _in_law(key, law)
            if not (density := law.log_likelihood(y)) < np.inf:
                yield f"the density of {key} is {_undefined(density)}"
    if system.after_row is not None:
        yield from _in_field(system, "after_row", x, t, now)


def _in_field(system: System, key: str, x: Any, t: Any, values: Values) -> Iterator[str]:
    found = np.asarray(compact(getattr(system, key))(x, t, values)).reshape(system.dim, -1)
    for i in np.flatnonzero(~np.isfinite(found).all(1)):
        yield f"the {key} of {system.states[i]} is {_undefined(found[i])}"


def _in_blocks(system: System, key: str, x: np.ndarray, t: Any, values: Values) -> Iterator[str]:
    laws = getattr(system, key)(x, t, values)
    for law, block in zip(laws, _slices([law.size for law in laws]), strict=True):
        yield from _in_law(_key(system, block, key), law)


def _in_law(key: str, law: Law) -> Iterator[str]:
    yield from (f"{name} in {key} is not a number" for name, value in law.arguments() if np.isnan(value).any())
    yield from (text.replace(" is ", f" in {key} is ", 1) for text, found in law.faults() if np.any(found))


def _undefined(value: Any) -> str:
    return "not a number" if np.isnan(value).any() else "infinite"


def _slices(sizes: list[int]) -> list[slice]:
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _key(system: System, block: slice, key: str) -> str:
    states = system.states[block]
    return f"states.{states[0]}.{key}" if len(states) == 1 else key


def _observed(system: System, y: np.ndarray) -> Iterator[tuple[str, tuple[str, ...], Any, np.ndarray]]:
    """Each observation's key, columns, function and cells."""
    blocks = _slices([len(columns) for columns, _ in system.observations])
    for (columns, function), block in zip(system.observations, blocks, strict=True):
        names = columns if len(columns) <= SHOWN else (columns[0], "...", columns[-1])
        yield f"observations.{', '.join(names)}", columns, function, y[..., block]
