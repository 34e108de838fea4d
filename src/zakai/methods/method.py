"""What the sweep asks of a representation of the law: move it, then weight it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array, lax

from zakai.laws import Law
from zakai.model.system import System
from zakai.model.table import Rows


def static(**options: Any) -> Any:
    """Mark a field as part of the compiled program rather than as its input."""
    return field(metadata={"static": True}, **options)


class Report(NamedTuple):
    """What one step found. Trouble is data: an impossible row has loglik -inf, an undefined one NaN."""

    loglik: Any  # the log of the row's predictive density
    mean: Any  # (states,)
    sd: Any  # (states,)
    doubt: Any  # error of this row's loglik that comparing resolutions cannot reveal, such as rounding or lost mass
    extra: Any = ()  # whatever else the method's planner reads


Sweep = Callable[..., tuple[Any, Report, Any]]
"""`engine.sweep.scan` through one chunk, as a function of the state and of any tilts."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """Subclasses are frozen dataclasses under `jax.tree_util.register_dataclass`.

    What runs on the host says so, or works on NumPy arrays. The rest is traced: pure, with fixed shapes. A step with no
    gap and no observation that is not `real` must leave the law as it was.
    """

    system: System = static()
    params: Any = None  # bound by `prepare`

    def prepare(self, params: Mapping[str, Array]) -> Self:
        """Bind the parameters, and do the work that all rows share."""
        return replace(self, params=params)

    def terms(self, row: Rows) -> Any:
        """The work of one step that does not depend on the law. It is vectorised over steps, outside the loop."""
        return row

    def init(self, row: Rows) -> Any:
        """The prior, which holds at `row.t - row.gap`."""
        raise NotImplementedError

    def restart(self, state: Any, row: Rows) -> Any:
        """The prior if a series starts here, else the state as it is."""
        return lax.cond(row.first, self.init, lambda _: state, row)

    def lanes(self, cpu: bool) -> int:
        """How many series may go side by side under `jax.vmap`, on a CPU or on an accelerator."""
        return 1

    def in_lane(self, state: Any) -> Any:
        """The state without whatever is too large to copy into every lane."""
        return state

    def starts(self, rows: Rows) -> np.ndarray:
        """Whether a sweep could begin at each step, by `after`."""
        return rows.first

    def after(self, before: Rows) -> Self:
        """The method that goes on from these steps, the end of a series, without taking them: it skips their draws."""
        return self

    def continued(self, report: Report, last: Report) -> Report:
        """The reports of a method from `after`, with any running total continued from the `last` step before."""
        return report

    def predict(self, state: Any, terms: Any) -> Any:
        """Carry the law across the gap."""
        raise NotImplementedError

    def update(self, state: Any, terms: Any) -> tuple[Any, Any]:
        """Bayes' rule. Returns the new state and a note, from which `report` and `law` work."""
        raise NotImplementedError

    def after_row(self, state: Any, terms: Any) -> Any:
        """Apply the model's `after_row` where `Rows.jumps`. Called only if the model has one."""
        raise NotImplementedError

    def report(self, note: Any, terms: Any) -> Report:
        """Summarise one step. It is vectorised over steps, outside the loop."""
        raise NotImplementedError

    def remember(self, sweep: Sweep, state: Any, rows: Rows) -> tuple[Any, Report, Any, Any]:
        """The sweep's results, and a memo of whatever else `recall` needs."""
        return *sweep(state), None

    def silence(self, state: Any) -> Any:
        """The message that later rows send back about this state, if there are none."""
        raise NotImplementedError

    def recall(self, later: Any, notes: Any, memo: Any, rows: Rows) -> tuple[Any, Any]:
        """Carry the later rows' message back through a chunk. Returns it with the notes of the smoothed laws."""
        raise NotImplementedError

    def revised(self, filtered: Report, smoothed: Report) -> Report:
        """A smoother's report, from those of the filter's notes and of its own."""
        return filtered._replace(mean=smoothed.mean, sd=smoothed.sd)

    def law(self, note: Any) -> Law:
        """The whole law at one step, on the host. It has `marginal(state)`."""
        raise NotImplementedError

    def points(self, note: Any) -> tuple[np.ndarray, np.ndarray]:
        """A quadrature rule for `law(note)`, on the host: nodes (n, states) and weights, with one n for all steps."""
        raise NotImplementedError

    def own_points(self, notes: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """Fewer `points` for several steps, if the method has any that resolve the likelihood of what was observed."""
        return None

    def quantiles(self, notes: Any, levels: np.ndarray) -> np.ndarray:
        """Steps × states × levels, on the host, from the stacked notes of several steps."""
        laws = (self.law(jax.tree.map(itemgetter(i), notes)) for i in range(len(jax.tree.leaves(notes)[0])))
        return np.array([[law.marginal(i).quantile(levels) for i in range(self.system.dim)] for law in laws])
