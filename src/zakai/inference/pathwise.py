"""The filter for a continuous record as a mutation–selection flow, with no stochastic integral.

With Z = ∫R⁻¹dY and ψ = Z · h(x, t), the function u = e^(-ψ) ρ turns Zakai's equation into ∂u = L_Y* u + σ_Y u, where

    L_Y = L - (a∇ψ) · ∇        σ_Y = -hᵀR⁻¹h / 2 - Lψ + ∇ψᵀ a ∇ψ / 2 - Z · ∂h/∂t.

Only Y enters, and not its derivative. That is why the filter is continuous in the record (Clark, 1978; Davis, 1980).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from zakai.arguments import whole
from zakai.errors import InputError, ModelError
from zakai.inference.filter import infer
from zakai.inference.result import Result
from zakai.io.inserting import pick
from zakai.io.tables import read_table
from zakai.laws.paths import Potential, Signal, Weight
from zakai.model import continuous_observation
from zakai.model.feynman_kac import Transition
from zakai.model.model import Model, located
from zakai.model.system import Observation, System
from zakai.model.table import Table
from zakai.model.terms import Values
from zakai.model.validation import check
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.precision import float64
from zakai.numerics.trees import Numbers
from zakai.solvers.options import Options


class Record(NamedTuple):
    """One straight piece of the record. Each field but `start` has an entry for each channel."""

    start: Numbers  # its time
    Z: Numbers  # at that time
    slope: Numbers  # of Z
    seen: Numbers


@float64
def pathwise(model: Model, data: Any) -> "Pathwise":
    """The pathwise form of the filter, in which a continuous record enters with no stochastic integral.

    Args:
        model: A model with `Integrated` or `Increments` columns.
        data: One record, as a table like that of `filter`.

    Returns:
        The flow's `tilt`, `drift` and `potential` as functions of a state (states,) and a time, with its `solution`
            and the `filter` that follows from it.
    """
    return Pathwise(model, read_table(data, model.layout, model.system.columns))


class Pathwise:
    """See `pathwise`. Its functions take one state, of shape (states,), and the time as formulas see it."""

    def __init__(self, model: Model, table: Table) -> None:
        self.model, self.table = model, table
        system, params = model.system, model.values
        self._continuous_laws = [law for (_, law), _ in continuous_observation.signals(system, params)]
        with located(model.source):
            self._require_smooth()
        if table.rows.starts_series[1:].any():
            raise InputError(f"{table.source}: the pathwise form is for one record, and this has several series.")
        check(model, table)
        channels = continuous_observation.columns(system, params, Signal)
        slopes = continuous_observation.slopes(system, params, table)[:, channels]
        seen, rows = ~np.isnan(slopes), table.rows
        R = np.asarray(self._channels(np.zeros(system.dim), rows.t[0], system.values(params, rows.inputs_during[0]))[1])
        slope = np.linalg.solve(_among(R, seen, np), np.nan_to_num(slopes)[..., None])[..., 0]
        change = slope * rows.dt[:, None]
        self._record = Record(rows.start, np.cumsum(change, 0) - change, slope, seen)
        self._blank_step = model.fk.blank_step
        self._flow = self._as_flow()

    def tilt(self, x: Any, t: float) -> float:
        """ψ. The unnormalised filter is e^ψ u."""
        return self._at(x, t)[0]

    def drift(self, x: Any, t: float) -> np.ndarray:
        """That of the tilted generator L_Y, whose diffusion is the model's."""
        return self._at(x, t)[1]

    def potential(self, x: Any, t: float) -> float:
        """The fitness σ_Y."""
        return self._at(x, t)[2]

    @float64
    def solution(self, *, tol: float | None = None, **options: Any) -> Result:
        """u at each row: its law, and in `log_mass` the log of its integral. It is not the filter."""
        result = self._solve(np.zeros(len(self.table), bool), Options.of(tol=tol, **options))
        return replace(result, kind="pathwise")

    @float64
    def filter(self, *, restart: int = 1, tol: float | None = None, **options: Any) -> Result:
        """The filter, as e^ψ u, at every `restart`-th row and the last, but none between two samples of a path.

        Y is measured anew from each of those rows. Otherwise e^ψ would grow until the filter lay in u's far tail.
        """
        ends = np.arange(len(self.table)) % whole("restart", restart) == 0
        ends[-1] = True
        ends &= (continuous_observation.last_samples(self.model.system, self.model.values, self.table.rows) < 0).all(1)
        found, rows = self._solve(ends, Options.of(tol=tol, **options)), np.flatnonzero(ends)
        laws: Any = found.laws
        return replace(
            found,
            table=pick(self.table, rows),
            row_loglik=np.diff(found.log_mass[rows], prepend=0),
            mean=found.mean[rows],
            sd=found.sd[rows],
            laws=laws.pick(rows),
        )

    def _solve(self, ends: np.ndarray, options: Options) -> Result:
        """The flow, with the record as further inputs. At the rows `ends` it is tilted by e^ψ, and Z restarts."""
        rows, record = self.table.rows, self._record
        opens = np.maximum.accumulate(np.where(np.roll(ends, 1), np.arange(len(ends)), 0))
        extra = np.column_stack(record._replace(Z=record.Z - record.Z[opens]))
        others = rows.y[:, ~continuous_observation.columns(self.model.system, self.model.values)]
        rows = rows._replace(
            y=np.column_stack([np.ones(len(ends)), np.where(ends, 1, np.nan), others]),
            inputs=np.hstack([rows.inputs, extra]),
            inputs_during=np.hstack([rows.inputs_during, extra]),
        )
        found = infer(Result, "filtered", self.model.with_system(self._flow), replace(self.table, rows=rows), options)
        return replace(found, model=self.model, table=self.table)

    @float64
    def _at(self, x: Any, t: float) -> Any:
        rows, system = self.table.rows, self.model.system
        if not self._record.start[0] <= t <= rows.t[-1]:
            raise InputError(f"t is {t!r}, but the record runs from {self._record.start[0]:g} to {rows.t[-1]:g}.")
        row = np.searchsorted(rows.t, t)
        values = system.values(self.model.values, rows.inputs_during[row])
        record = Record(*(a[row] for a in self._record))
        found = self._terms(jnp.reshape(jnp.asarray(x, float), system.dim), jnp.float64(t), values, record)
        return [np.asarray(part)[()] for part in found]

    def _channels(self, x: Any, t: Any, values: Values) -> tuple[Array, Array]:
        """h (channels,) and R (channels, channels)."""
        laws: list[Any] = [law(x, t, values) for law in self._continuous_laws]
        return jnp.concatenate([law.rate for law in laws]), block_diag(*(law.cov for law in laws))

    def _terms(self, x: Array, t: Array, values: Values, record: Record) -> tuple[Array, Array, Array]:
        """ψ, the tilted drift and the potential."""
        Z = record.Z + record.slope * (t - record.start)

        def psi(x: Array, t: Array) -> Array:
            return Z @ self._channels(x, t, values)[0]

        h, R = self._channels(x, t, values)
        dynamics = Transition(self.model.system.terms, values, self._blank_step)
        b, C = dynamics.b(x, t), dynamics.C(x, t)
        slope, change = jax.grad(psi, (0, 1))(x, t)
        a = C @ C.T
        h = h * record.seen
        generated = b @ slope + (a * jax.hessian(psi)(x, t)).sum() / 2
        energy = h @ jnp.linalg.solve(_among(R, record.seen > 0, jnp), h)
        return psi(x, t), b - a @ slope, (slope @ a @ slope - energy) / 2 - generated - change

    def _as_flow(self) -> System:
        """The equations of u, as a model whose observations are its potential and its tilt."""
        system, count = self.model.system, self._record.Z.shape[1]
        names = tuple(f"record {i}" for i in range(1 + 3 * count))

        def terms(x: Array, t: Array, values: Values) -> tuple[Array, Array, Array]:
            given = jnp.stack([values[name] for name in names])
            return self._terms(x, t, values, Record(given[0], *given[1:].reshape(3, count)))

        return replace(
            system,
            inputs=(*system.inputs, *names),
            drift=lambda *args: terms(*args)[1],
            observations=(
                Observation(("potential",), lambda *args: Potential(terms(*args)[2])),
                Observation(("tilt",), lambda *args: Weight(terms(*args)[0])),
                *(other for other in system.observations if other.law not in self._continuous_laws),
            ),
        )

    def _require_smooth(self) -> None:
        system, params = self.model.system, self.model.values
        if not self._continuous_laws:
            raise ModelError("the pathwise form needs an Integrated or Increments column")
        continuous_observation.as_readings(system, params)
        x, t, inputs = np.zeros(system.dim), np.zeros(()), np.zeros(len(system.inputs))

        def read(t: Any, inputs: Any, x: Any) -> tuple[Array, Array]:
            return self._channels(x, t, system.values(params, inputs))

        faults = {
            "a state has a bound": system.space(params).bounded.any(),
            "it has an after_row": system.after_row is not None,
            "a sensor reads an input": degree(lambda u, t, x: read(t, u, x), inputs, t, x) > CONSTANT,
            "a sensor's sd changes with time": degree(lambda *args: read(*args)[1], t, inputs, x) > CONSTANT,
        }
        for fault, found in faults.items():
            if found:
                raise ModelError(f"the model has no pathwise form, as {fault}. zk.filter takes it as it is")


def _among(R: Any, seen: Any, xp: Any) -> Any:
    """R, with the channels that are not seen made independent."""
    return xp.where(seen[..., :, None] & seen[..., None, :], R, np.eye(len(R)))
