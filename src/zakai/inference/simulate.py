"""Draw states and observations from a model."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from zakai.arguments import whole
from zakai.core.failures import ToleranceNotMet
from zakai.core.laws import RunLaws
from zakai.core.paths import PathUndefined, draw_paths
from zakai.core.solve import solve
from zakai.errors import AccuracyError, InputError, ModelError, ZakaiError
from zakai.inference.simulation import Simulation, unused
from zakai.io.schedule import continued, schedule
from zakai.io.tables import read_table
from zakai.laws import Stationary
from zakai.model import continuous_observation
from zakai.model.feynman_kac import bind
from zakai.model.model import Model, located
from zakai.model.table import Table
from zakai.model.validation import check, explain, require_given_inputs
from zakai.numerics.precision import float64
from zakai.numerics.trees import take
from zakai.solvers import STATIONARY
from zakai.solvers.auto import pose
from zakai.solvers.options import Options
from zakai.transitions.simulate import PathSimulator, Scheme


@float64
def simulate(
    model: Model,
    data: Any = None,
    *,
    until: Any = None,
    every: Any = None,
    steps: int | None = None,
    paths: int = 1,
    seed: int = 0,
    scheme: str = "weak2",
    substeps: int | None = None,
) -> Simulation:
    """Draw independent paths of the state and of the observations.

    Chains and linear dynamics are drawn exactly. Other SDEs take steps whose length follows the dynamics.

    Args:
        model: The model, at its parameters' values.
        data: A table whose times, inputs and series are used. Its observations are not.
        until: The time up to which further times are added.
        every: The step between those, such as 0.5 or "month". By default it is the table's own.
        steps: The number of further times, in place of `until`.
        paths: How many to draw.
        seed: Of the random numbers.
        scheme: "weak2" for steps of weak order two, or "euler" for Euler steps even if the dynamics are linear.
        substeps: A fixed number of steps in each gap.

    Returns:
        The states `x` (paths, rows, states) and the observations `y` (paths, rows, columns).
    """
    Options(scheme=scheme)  # refuses an unknown one
    require_given_inputs(model)
    paths, seed = whole("paths", paths), whole("seed", seed, 0)
    system, values = model.system, model.values
    table = _table(model, data, until, every, steps)
    substeps = None if substeps is None else whole("substeps", substeps)
    if continuous_observation.columns(system, values).any():
        with located(model.source):
            system = continuous_observation.recording(system, values)
    simulator = PathSimulator(bind(system, values), Scheme(scheme, substeps))
    check(model, table)
    try:
        found = draw_paths(simulator, table.rows, paths, seed, _stationary_draws(model, table, simulator, paths, seed))
    except PathUndefined as broke:
        raise _path_failure(model.with_system(system), table, broke.row, broke.x) from None
    method = "exact" if simulator.exact else scheme
    x = found.states[..., : model.system.dim]  # without the states that keep a continuous record
    y = continuous_observation.recorded(model.system, values, table, found.observations)
    return Simulation(model=model, table=table, method=method, seed=seed, x=x, y=y)


def _table(model: Model, data: Any, until: Any, every: Any, steps: int | None) -> Table:
    """The rows to draw at, with every observation missing."""
    layout = model.layout
    ends = until is not None or steps is not None
    steps = None if steps is None else whole("steps", steps)
    if data is None and every is None and model.system.discrete_time:
        every = 1
    both_ends = until is not None and steps is not None
    no_times = data is None and every is None
    endless = every is not None and not ends
    if both_ends or no_times or endless:
        raise InputError("Say when to simulate: give a table of times, or every with either until or steps.")
    if data is None:
        table = schedule(layout, layout.time_name or unused("time", model.system.columns), every, until, steps)
    else:
        table = read_table(data, layout, ())
        table = continued(table, layout, every, until, steps) if ends else table
    return replace(table, rows=table.rows._replace(y=np.full((len(table), len(model.system.columns)), np.nan)))


def _stationary_draws(model: Model, table: Table, simulator: PathSimulator, paths: int, seed: int) -> np.ndarray | None:
    """(paths, series, states) from a stationary law that has no closed form; None if there is no such prior."""
    system = model.system
    rows = take(table.rows, np.flatnonzero(table.rows.starts_series))
    values = system.values(model.values, rows.inputs_during[0])
    priors = jax.eval_shape(lambda x: system.prior(x, rows.t[0], values), np.zeros(system.dim))
    if simulator.settles or not any(isinstance(p, Stationary) for p in priors):
        return None
    rows = rows._replace(t=rows.start, dt=0 * rows.dt)
    starts = Table(table.source, rows, table.time_name, rows.t, table.numbers[table.rows.starts_series])
    try:
        laws = RunLaws.of(solve(model, *pose(model, starts, Options(STATIONARY))).plan, model.values)
    except ToleranceNotMet as short:
        raise AccuracyError(f"The stationary law could not be found. {short}") from None
    seeds = np.random.default_rng(seed).integers(2**31, size=len(starts))
    return np.stack([np.reshape(laws[i].sample(paths, int(seed)), (paths, -1)) for i, seed in enumerate(seeds)], 1)


def _path_failure(model: Model, table: Table, row: int, x: np.ndarray) -> ZakaiError:
    """Why a path broke on its way to a row, or at it."""
    where = table.where(row)
    if abs(x).max() > 1e30:
        return AccuracyError(f"{where}: a path explodes before this row. Check the drift's sign, or bound the state.")
    # With something observed, so that the observations' laws are looked at too.
    seen = replace(table, rows=table.rows._replace(y=np.ones_like(table.rows.y)))
    start, space = np.nan_to_num(x), model.system.space(model.values)
    # The last step may have looked a little way from x.
    for reach in (0, *np.outer(np.geomspace(1e-2, 1e3, 8), (-1, 1)).ravel()):
        near = np.clip(start + reach * abs(start), space.low, space.high)
        if cause := explain(model, seen if reach == 0 else table, row, near):
            return ModelError(f"{where}: {cause}")
    if np.isnan(x).any():
        return ModelError(
            f"{where}: the prior cannot be drawn: it does not exist, or has no mass in the states' range."
        )
    return AccuracyError(
        f"{where}: a path could not be followed to this row. It explodes, or the dynamics are too fast for the gap: "
        "check the units of time."
    )
