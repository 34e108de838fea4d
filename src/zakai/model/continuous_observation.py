"""A model with continuous observation, as the ordinary models that filter it and that simulate it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from zakai.errors import DataError, ModelError
from zakai.laws import Increments, Integrated, Law, Point
from zakai.laws.paths import Continuous, Signal
from zakai.model.system import Observation, System
from zakai.model.table import Steps, Table
from zakai.model.terms import Values
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.matrices import psd_sqrt

T = TypeVar("T")

DURATION = "the time that a reading stands for"
"""The last input of a system `as_readings`."""

BRANCH = "the branch that a step is on"
"""The input before that in a system `with_branches`. See `core.branches`."""


def _once(make: Callable[[System, Values], T]) -> Callable[[System, Values], T]:
    """Only the names of the parameters matter, and programs are compiled for each system, so one must be kept."""
    made: WeakKeyDictionary[System, T] = WeakKeyDictionary()

    @wraps(make)
    def cached(system: System, params: Values) -> T:
        if system not in made:
            made[system] = make(system, params)
        return made[system]

    return cached


@_once
def kinds(system: System, params: Values) -> tuple[type, ...]:
    """The type of each column's law."""
    args = np.zeros(system.dim), np.zeros(()), system.values(params, np.zeros(len(system.inputs)))
    laws = jax.eval_shape(lambda *args: [law(*args) for _, law in system.observations], *args)
    return tuple(type(law) for law, (columns, _) in zip(laws, system.observations, strict=True) for _ in columns)


def columns(system: System, params: Values, kind: type = Continuous) -> np.ndarray:
    """Which columns have this kind of law."""
    return np.array([issubclass(found, kind) for found in kinds(system, params)], bool)


def signals(system: System, params: Values) -> Iterator[tuple[Observation, slice]]:
    """Each continuous sensor, and its columns."""
    marked, start = columns(system, params, Signal), 0
    for observation in system.observations:
        if marked[(part := slice(start, start := start + len(observation.columns))).start]:
            yield observation, part


@_once
def noise_parameters(system: System, params: Values) -> dict[str, slice]:
    """The parameters that a sensor's noise reads, each with that sensor's columns. The state may not be read."""
    found, rest = {}, (np.zeros(()), np.zeros(len(system.inputs)))
    for (names, law), part in signals(system, params):

        def noise(moved: Values, x: Any, fixed: Values, t: Any, inputs: Any, law: Any = law) -> Any:
            return law(x, t, system.values({**fixed, **moved}, inputs)).cov

        if degree(lambda x, *args: noise({}, x, *args), np.zeros(system.dim), params, *rest) > CONSTANT:
            raise ModelError(
                f"observations.{', '.join(names)}: the sd of a continuous observation cannot depend on the state, "
                "which it would give away exactly."
            )
        for name, value in params.items():
            if degree(noise, {name: value}, np.zeros(system.dim), params, *rest) > CONSTANT:
                found[name] = part
    return found


@_once
def as_readings(system: System, params: Values) -> System:
    """Each continuous column as a reading that stands for the time in one more input, `DURATION`."""
    if system.next is not None:
        raise ModelError("Continuous observation needs an SDE: a Markov chain has no state between rows.")
    noise_parameters(system, params)

    def read(function: Callable[..., Law]) -> Callable[..., Law]:
        def law(x: Array, t: Array, values: Values) -> Law:
            found = function(x, t, values)
            return found.over(values[DURATION]) if isinstance(found, Continuous) else found

        return law

    observations = tuple(Observation(names, read(law)) for names, law in system.observations)
    return replace(system, inputs=(*system.inputs, DURATION), observations=observations)


@_once
def with_branches(system: System, params: Values) -> System:
    """`as_readings`, with one more input, `BRANCH`."""
    return replace(as_readings(system, params), inputs=(*system.inputs, BRANCH, DURATION))


def last_samples(system: System, params: Values, rows: Steps) -> np.ndarray:
    """Rows × columns: for an empty cell between two samples of a path, the row of the earlier one; otherwise -1.

    A time that is inserted among the rows counts as the row after it.
    """
    found, index, series = np.full(rows.y.shape, -1), np.arange(len(rows.t)), np.cumsum(rows.starts_series)
    for j in np.flatnonzero(columns(system, params, Integrated)):
        samples = np.flatnonzero(~np.isnan(rows.y[:, j]))
        after = np.searchsorted(samples, index)
        empty = np.flatnonzero(np.isnan(rows.y[:, j]) & (after > 0) & (after < len(samples)))
        earlier, later = samples[after[empty] - 1], samples[after[empty]]
        found[empty, j] = np.where(series[earlier] == series[later], earlier, -1)
    return found[np.minimum.accumulate(np.where(rows.applies_after_row, index, index[-1])[::-1])[::-1]]


def straightened(system: System, params: Values, table: Table) -> Table:
    """The table with the empty cells between two samples of a path filled in, on the straight line between them."""
    y, clock = table.rows.y.copy(), np.cumsum(table.rows.dt)
    for column, empty in zip(y.T, last_samples(system, params, table.rows).T >= 0, strict=True):
        if empty.any():
            column[empty] = np.interp(clock[empty], clock[~np.isnan(column)], column[~np.isnan(column)])
    return replace(table, rows=table.rows._replace(y=y))


def slopes(system: System, params: Values, table: Table) -> np.ndarray:
    """The table's cells, with each continuous column's mean slope over the gap before the row; NaN if it is unknown."""
    rows, y = table.rows, table.rows.y.copy()
    series, index = np.cumsum(rows.starts_series), np.arange(len(table))
    for j in np.flatnonzero(columns(system, params)):
        sampled = issubclass(kinds(system, params)[j], Integrated)
        ends = np.flatnonzero(~np.isnan(y[:, j]) if sampled else rows.applies_after_row)
        if not ends.size:
            continue
        # A sum of the gaps, which are exact where the times are not.
        opens = np.union1d(np.append(ends[ends < len(table) - 1] + 1, 0), np.flatnonzero(rows.starts_series))
        span = np.add.reduceat(rows.dt, opens)[np.searchsorted(opens, ends, "right") - 1]
        change = y[ends, j]
        if sampled:
            change = np.where(np.diff(series[ends], prepend=0) > 0, np.nan, np.diff(change, prepend=0))
        if issubclass(kinds(system, params)[j], Signal):
            if (sudden := ends[(span == 0) & (abs(change) > 0)]).size:
                raise _sudden(table, sudden, system.columns[j], issubclass(kinds(system, params)[j], Increments))
            change = change / np.where(span > 0, span, np.nan)
        owner = np.minimum(np.searchsorted(ends, index), len(ends) - 1)
        y[:, j] = np.where((index <= ends[owner]) & (series == series[ends[owner]]), change[owner], np.nan)
        y[rows.dt == 0, j] = np.nan
    return y


def noise_variances(system: System, params: Values, rows: Steps) -> np.ndarray:
    """Rows × columns: the diagonal of R, and NaN for a column that is not continuous."""
    found = np.full(rows.y.shape, np.nan)
    for (_, law), part in signals(system, params):

        def variances(t: Array, inputs: Array, law: Any = law) -> Array:
            return jnp.diag(law(jnp.zeros(system.dim), t, system.values(params, inputs)).cov)

        found[:, part] = jax.jit(jax.vmap(variances))(rows.t, rows.inputs_during)
    return found


def quadratic_variation(system: System, params: Values, table: Table) -> np.ndarray:
    """Each column's sd as its record shows it. Differences of slopes, so that h hardly counts."""
    y, gap = slopes(system, params, table), table.rows.dt[:, None]
    with np.errstate(all="ignore"):
        squares = np.diff(y, axis=0) ** 2 / (1 / gap[1:] + 1 / gap[:-1])
        squares[table.rows.starts_series[1:] | (squares == 0).all(1)] = np.nan
        return np.sqrt(np.nansum(squares, 0) / (~np.isnan(squares)).sum(0))


@_once
def recording(system: System, params: Values) -> System:
    """The system with each channel's Y as a further state, which its column gives exactly."""
    as_readings(system, params)
    sensors: list[Any] = [law for (_, law), _ in signals(system, params)]
    dim, marked = system.dim, columns(system, params, Signal)
    count, drift, diffusion, prior, jump, limits = marked.sum(), *(getattr(system, name) for name in _PARTS)

    def noise(x: Array, *at: Any) -> Array:
        return block_diag(diffusion(x[:dim], *at), *(psd_sqrt(jnp.asarray(law(x[:dim], *at).cov)) for law in sensors))

    def observed(function: Callable[..., Law], start: int, size: int) -> Callable[..., Law]:
        place = dim + marked[:start].sum()
        if marked[start]:
            return lambda x, t, values: Point(x[place : place + size])
        return lambda x, t, values: function(x[:dim], t, values)

    def ranges(values: Values) -> Any:
        return tuple(np.append(part, [end] * count) for part, end in zip(limits(values), _ENDS, strict=True))

    starts = np.cumsum([0, *(len(names) for names, _ in system.observations)])
    return replace(
        system,
        states=(*system.states, *np.array(system.columns)[marked].tolist()),
        drift=lambda x, *at: jnp.concatenate([drift(x[:dim], *at), *(law(x[:dim], *at).rate for law in sensors)]),
        diffusion=noise,
        prior=lambda x, *at: (*prior(x[:dim], *at), *[Point(0.0)] * count),
        after_row=jump and (lambda x, *at: x.at[:dim].set(jump(x[:dim], *at))),
        observations=tuple(
            Observation(names, observed(law, start, len(names)))
            for (names, law), start in zip(system.observations, starts, strict=False)
        ),
        limits=ranges,
    )


def recorded(system: System, params: Values, table: Table, y: np.ndarray) -> np.ndarray:
    """From the columns that `recording` draws, paths × rows × columns, to those of the model."""
    before = np.where(table.rows.starts_series[:, None], 0, np.roll(y, 1, 1))
    return np.where(columns(system, params, Increments), y - before, y)


_PARTS = "drift", "diffusion", "prior", "after_row", "limits"
_ENDS = -np.inf, np.inf, np.inf


def _sudden(table: Table, rows: np.ndarray, column: str, increments: bool) -> DataError:
    def cause(row: int) -> str:
        first = table.rows.is_lead_in[row] and increments
        advice = "Leave the cell empty, or say in [data] start when it began." if first else "Check the times."
        return f"{table.where(row)}, column {column!r}: the record changes in no time. {advice}"

    firsts = rows[np.unique(np.cumsum(table.rows.starts_series)[rows], return_index=True)[1]].tolist()
    return DataError(cause(rows[0]), rows={row: cause(row) for row in firsts})
