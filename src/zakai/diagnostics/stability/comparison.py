"""Two filters of the same data: from different priors, or under a true and a wrong model."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy.polynomial import legendre

from zakai.core.laws import RunLaws
from zakai.diagnostics.divergence import by_row, resolved
from zakai.diagnostics.stability.dissipation import Rates, rates, thin
from zakai.diagnostics.stability.slope import settled
from zakai.inference.filter import infer
from zakai.inference.result import Result, defined
from zakai.io.inserting import foreseen, series_spans, split
from zakai.laws.divergences import between
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.quadrature import gauss
from zakai.numerics.trees import take
from zakai.results.stability import Accounts, ComparisonData, running
from zakai.solvers.auto import choose
from zakai.solvers.options import Options

CLOSE = 0.01
"""The Hellinger distance within which two filters count as one: that of a shift by a fiftieth of an sd."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Comparison(ComparisonData):
    """Each divergence is of the first filter from the second, at each row, and NaN where a grid cannot resolve it."""

    results: tuple[Result, Result]

    @property
    def merged_after(self) -> int | None:
        """The number of rows from which on the two stay within a Hellinger distance of 0.01."""
        return settled(self.hellinger, CLOSE, series_spans(self.results[0].table))

    def to_dict(self) -> dict[str, Any]:
        first, second = self.results
        found = {
            "merged_after": self.merged_after,
            "greatest_hellinger": defined(np.fmax.reduce(self.hellinger)),
            "last_hellinger": defined(self.hellinger[-1]),
            "last_kl": defined(self.kl[-1]),
            "loglik_loss": first.loglik - second.loglik,
        }
        if accounts := self.accounts:
            found |= {name: defined(getattr(accounts, name).sum()) for name in ("supplied", "dissipated")}
            found |= {"additive_bound": defined(self.total_bound), "time_step_error": defined(accounts.error.sum())}
        return found

    def __repr__(self) -> str:
        return f"<Comparison {self.to_dict()}>"

    def _divergence(self, kind: str) -> np.ndarray:
        values, errors = by_row(*self.results, kind)
        return np.where(resolved(values, errors, kind), values, np.nan)


def compare_models(true: Model, wrong: Model, table: Table, options: Options, continuous: bool) -> Comparison:
    """Filter with both, and keep the accounts of each gap if only the prior, the drift and the diffusion differ."""
    note = _unaccountable(true, wrong, table, options)
    if note:
        first, second = (infer(Result, "filtered", model, table, options) for model in (true, wrong))
        return Comparison(results=(first, second), note=note)
    # Gauss's rule in the root of the time, since a law changes fastest just after a reading.
    exact = all(choose(model, options).exact for model in (true, wrong))
    roots, weights = gauss(int(np.clip(1000 // len(table), 3, 12 if exact else 5)))
    finer, starts, ends = _within_gaps(table, roots**2)
    if options.tol is None and true.system.dim == 1 and not exact:  # the default is far finer than that rule
        options = replace(options, tol=1e-4)
    results = [infer(Result, "filtered", model, finer, options) for model in (true, wrong)]
    dynamics, periods = (
        [(model.system, model.values) for model in (true, wrong)],
        true.system.space(true.values).period,
    )

    def kl(row: int) -> float:
        value, error = between(results[0].law(row), results[1].law(row), "kl", periods)
        return value if resolved(value, error, "kl") else np.nan

    found, edges = np.zeros((len(table), len(roots), len(Rates._fields))), np.zeros((len(table), 2))
    with np.errstate(all="ignore"):
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            edges[row], known = kl(start), thin(results[1].law(start))
            for k, step in enumerate(range(start + 1, end)):
                p, q = (result.law(step) for result in results)
                when = finer.rows.t[step], finer.rows.inputs_during[step]
                found[row, k], noises_differ = rates(p, q, dynamics[0], dynamics[1], *when)
                if known and noises_differ:  # δ² is then as 1/t, which no rule would show to diverge
                    found[row, k, 2:] = np.inf
            edges[row, 1] = kl(end) if end > start else edges[row, 0]
        found *= (2 * roots * table.rows.dt[:, None])[..., None]
        totals = Rates(*(weights @ found).T)
        tail = abs((weights * legendre.legval(2 * roots - 1, np.eye(len(roots))[-1])) @ found[..., 2].T) * (
            2 * len(roots) - 1
        )
        error = np.nan_to_num(tail * np.minimum(1, tail / totals.bound))
        # The identity holds exactly, so what it misses by is error too. It leaves out continuous observation.
        missed = np.nan_to_num(abs(np.diff(edges)[:, 0] - totals.supplied + totals.dissipated), posinf=0)
        additive = running(totals.bound + np.where(table.rows.starts_series, edges[:, 0], 0), table)
    accounts = Accounts(
        before=edges[:, 0],
        after=edges[:, 1],
        error=error + missed * (not continuous),
        additive_bound=additive,
        **totals._asdict(),
    )
    first, second = (_at_rows(result, table, ends + 1) for result in results)
    return Comparison(results=(first, second), accounts=accounts)


def _within_gaps(table: Table, fractions: np.ndarray) -> tuple[Table, np.ndarray, np.ndarray]:
    """A table with rows at each gap's start, at these fractions of it, and at its end; and the places of those ends."""
    doubled, places = foreseen(table), np.concatenate([[0], fractions, [1]])
    finer, old = split(doubled, np.full(len(doubled), len(places)))
    ends, moves = old[::2], table.rows.dt > 0
    starts = ends - moves * (len(places) - 1)
    steps, t, gap = starts[moves, None] + np.arange(len(places)), finer.rows.t.copy(), finer.rows.dt.copy()
    t[steps] = table.rows.t[moves, None] - np.outer(table.rows.dt[moves], 1 - places)
    gap[steps] = np.outer(table.rows.dt[moves], np.diff(places, prepend=0))
    later = moves & ~table.rows.starts_series
    t[starts[later]] = table.rows.t[np.roll(later, -1)]
    return replace(finer, rows=finer.rows._replace(t=t, dt=gap)), starts, ends


def _at_rows(result: Result, table: Table, rows: np.ndarray) -> Result:
    laws: Any = result.laws
    assert isinstance(laws, RunLaws)
    loglik = np.diff(np.cumsum(result.row_loglik)[rows], prepend=0)
    return replace(
        result, table=table, mean=result.mean[rows], sd=result.sd[rows], row_loglik=loglik, laws=laws.pick(rows)
    )


def _unaccountable(true: Model, wrong: Model, table: Table, options: Options) -> str | None:
    if true.system.discrete_time or wrong.system.discrete_time:
        return "a Markov chain has no drift or diffusion"
    if (solver := choose(true, options)).approximate:
        return f"they hold for the optimal filter, and {solver.name} only approximates it"
    if true.system.space(true.values) != wrong.system.space(wrong.values):
        return "the states' ranges differ"
    if not _same_readings(true, wrong, table):
        return "the models differ in their observations or in after_row"
    return None


def _same_readings(true: Model, wrong: Model, table: Table) -> bool:
    """Whether the two agree at states of many sizes, on rows from all through the table."""
    rng, count = np.random.default_rng(0), 512
    rows = take(table.rows, np.linspace(0, len(table) - 1, count).astype(int))
    x = rng.normal(size=(count, true.system.dim)) * 10.0 ** rng.integers(-6, 7, (count, 1))

    def found(model: Model) -> Any:
        def at(x: Any, t: Any, inputs: Any) -> Any:
            system, values = model.system, model.system.values(model.values, inputs)
            return [law(x, t, values) for _, law in system.observations], system.after_row(
                x, t, values
            ) if system.after_row else x

        return jax.tree.flatten(jax.jit(jax.vmap(at))(x, rows.t, rows.inputs))

    (mine, form), (theirs, other) = found(true), found(wrong)
    alike = form == other or str(form) == str(other) and true.system.observations is wrong.system.observations
    return alike and all(np.allclose(a, b, 1e-12, 0, equal_nan=True) for a, b in zip(mine, theirs, strict=True))
