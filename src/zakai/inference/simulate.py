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
    """Draw `paths` independent paths at the times, inputs and series of `data`, and at any further times.

    Those are a step of `every` apart, which is a number or words such as "month", and by default that of the table's
    own calendar. There are `steps` of them, or as many as reach `until`.

    Chains and linear dynamics are drawn exactly. Other SDEs take steps of weak order two, whose length follows the
    dynamics unless `substeps` fixes their number in each gap. `scheme="euler"` takes Euler steps, linear or not.
    """
    Options(scheme=scheme)
    require_given_inputs(model)
    paths, seed = whole("paths", paths), whole("seed", seed, 0)
    system, values, table = model.system, model.values, _table(model, data, until, every, steps)
    substeps = None if substeps is None else whole("substeps", substeps)
    if continuous_observation.columns(system, values).any():
        with located(model.source):
            system = continuous_observation.recording(system, values)
    simulator = PathSimulator(bind(system, values), Scheme(scheme, substeps))
    check(model, table)
    try:
        found = draw_paths(simulator, table.rows, paths, seed, _settled(model, table, simulator, paths, seed))
    except PathUndefined as broke:
        raise _diagnosis(model.with_system(system), table, broke.row, broke.x) from None
    method = "exact" if simulator.exact else scheme
    x, y = (
        found.states[..., : model.system.dim],
        continuous_observation.recorded(model.system, values, table, found.observations),
    )
    return Simulation(model=model, table=table, method=method, seed=seed, x=x, y=y)


def _table(model: Model, data: Any, until: Any, every: Any, steps: int | None) -> Table:
    """The rows to draw at, with every observation missing."""
    layout, ends = model.layout, (until is not None) + (steps is not None)
    steps = None if steps is None else whole("steps", steps)
    if data is None and every is None and model.system.discrete_time:
        every = 1
    if data is None and (ends != 1 or every is None) or ends > 1 or every is not None and not ends:
        raise InputError("Say when to simulate: give a table of times, or every with either until or steps.")
    if data is None:
        table = schedule(layout, layout.time_name or unused("time", model.system.columns), every, until, steps)
    else:
        table = read_table(data, layout, ())
        table = continued(table, layout, every, until, steps) if ends else table
    return replace(table, rows=table.rows._replace(y=np.full((len(table), len(model.system.columns)), np.nan)))


def _settled(model: Model, table: Table, simulator: PathSimulator, paths: int, seed: int) -> np.ndarray | None:
    """Paths × series × states from a stationary law that only the grid can find; None if there is no such prior."""
    system, rows = model.system, take(table.rows, np.flatnonzero(table.rows.starts_series))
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


def _diagnosis(model: Model, table: Table, row: int, x: np.ndarray) -> ZakaiError:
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
