"""The exact gradient of a plan's log-likelihood, by programs that serve every plan of the same shapes."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.plan import Plan
from zakai.engine.sweep import Run
from zakai.methods.method import Method, Report
from zakai.model.system import Values


def score(plan: Plan, params: Values) -> dict[str, float]:
    """The derivative in each parameter. Runs that only check the answer are left out."""
    total = dict.fromkeys(params, 0.0)
    for run, weight in zip(plan.runs, plan.value, strict=True):
        if weight:
            for name, slope in (run.at(params) if isinstance(run, Scored) else _evaluate(run, params))[0].items():
                total[name] += weight * float(slope)
    return total


class Scored(Run):
    """A run whose reports come from its gradient's program, where compiling another would cost more than it saves."""

    def reports(self, params: Values, notes: bool = False) -> Report:
        return self.at(params)[1]

    def at(self, params: Values) -> tuple[Values, Any]:
        """The gradient and the reports. A search asks for one after the other, so the last pair is kept."""
        if (key := tuple(params.items())) not in self._last:
            self._last.clear()
            self._last[key] = jax.device_get(_evaluate(self, params))
        return self._last[key]

    @cached_property
    def _last(self) -> dict[Any, tuple[Values, Any]]:
        return {}


def _evaluate(run: Run, params: Values) -> tuple[Values, Report | None]:
    # Python's floats are weakly typed, and would compile a program of their own.
    return _score(_Outline(run), run.method, _arguments(run), jax.tree.map(np.float64, params))


def on_device(run: Run) -> Run:
    """The run with JAX arrays for rows. A custom derivative cannot close over rows that are NumPy constants."""
    return replace(run, rows=run.rows._replace(**jax.tree.map(jnp.asarray, _arguments(run))))


def _arguments(run: Run) -> dict[str, np.ndarray]:
    """The fields of the rows that need not be constants. Rows that span several chunks are cut up on the host."""
    whole = len(run.rows.t) <= run.longest
    return {name: getattr(run.rows, name) for name in ("t", "gap", "y", "inputs", "held") if whole}


@dataclass(frozen=True, eq=False)
class _Outline:
    """What a run's program has built in. Runs whose outlines are equal share that program."""

    run: Run

    @cached_property
    def _key(self) -> tuple[object, ...]:
        built_in = (field for name, field in self.run.rows._asdict().items() if name not in _arguments(self.run))
        return type(self.run), self.run.longest, *(field if field is None else field.tobytes() for field in built_in)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Outline) and self._key == other._key


@partial(jax.jit, static_argnums=0)
def _score(outline: _Outline, method: Method, inputs: dict[str, Array], params: Values) -> Any:
    run = replace(outline.run, method=method, rows=outline.run.rows._replace(**inputs))

    def loglik(params: Values) -> tuple[Array, Report | None]:
        report = run.traced(params)
        return report.loglik[run.real].sum(), report if isinstance(run, Scored) else None

    return jax.grad(loglik, has_aux=True)(params)
