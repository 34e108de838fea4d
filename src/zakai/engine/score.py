"""The exact gradient of a plan's log-likelihood, by programs that serve every plan of the same shapes."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.engine.plan import Plan
from zakai.engine.sweep import Run
from zakai.methods.method import Method
from zakai.model.system import Values


def score(plan: Plan, params: Values) -> dict[str, float]:
    """The derivative in each parameter. Runs that only check the answer are left out."""
    total = dict.fromkeys(params, 0.0)
    for run, weight in zip(plan.runs, plan.value, strict=True):
        if weight:
            for name, slope in _score(_Outline(run), run.method, _arguments(run), params).items():
                total[name] += weight * float(slope)
    return total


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
        return self.run.longest, *(field if field is None else field.tobytes() for field in built_in)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Outline) and self._key == other._key


@partial(jax.jit, static_argnums=0)
def _score(outline: _Outline, method: Method, inputs: dict[str, Array], params: Values) -> Values:
    run = replace(outline.run, method=method, rows=outline.run.rows._replace(**inputs))
    return jax.grad(lambda params: run.traced(params).loglik[run.real].sum())(params)
