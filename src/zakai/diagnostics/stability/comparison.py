"""Two filters of the same data: from different priors, or under a true and a wrong model."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy.polynomial import legendre

from zakai.core.laws import RunLaws
from zakai.diagnostics.divergence import by_row, resolved
from zakai.diagnostics.stability.decay_rate import settled
from zakai.diagnostics.stability.dissipation import Rates, rates, thin
from zakai.diagnostics.stability.terms import require_covered
from zakai.inference.filter import infer
from zakai.inference.result import Result, defined
from zakai.io.inserting import foreseen, series_spans, split
from zakai.laws.divergences import between
from zakai.model.model import Model
from zakai.model.table import Table
from zakai.numerics.proofs.algebra import Unprovable
from zakai.numerics.quadrature import gauss
from zakai.numerics.trees import take
from zakai.results.stability import Accounts, ComparisonData, running
from zakai.solvers.auto import choose
from zakai.solvers.options import Options

CLOSE = 0.01
"""The Hellinger distance within which two filters count as one: that of a shift by a fiftieth of an sd."""

NODES, FEWEST_NODES, MOST_NODES, MOST_EXACT_NODES = 1000, 3, 5, 12
"""Quadrature nodes in all gaps together, and the limits for one gap. Each costs two laws, which are cheap if exact."""

GRID_TOL = 1e-4
"""For the laws at those nodes. One state's default is far finer than the quadrature."""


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
    exact = all(choose(model, options).exact for model in (true, wrong))
    # Gauss's rule in the root of the time, since a law changes fastest just after an observation.
    roots, weights = gauss(int(np.clip(NODES // len(table), FEWEST_NODES, MOST_EXACT_NODES if exact else MOST_NODES)))
    finer, starts, ends = _within_gaps(table, roots**2)
    if options.tol is None and true.system.dim == 1 and not exact:
        options = replace(options, tol=GRID_TOL)
    p, q = (infer(Result, "filtered", model, finer, options) for model in (true, wrong))
    with np.errstate(all="ignore"):
        rates_at_nodes, kl = _rates_in_gaps(p, q, starts, ends, len(roots))
        accounts = _integrated(rates_at_nodes, kl, roots, weights, table, continuous)
    return Comparison(results=(_at_rows(p, table, ends + 1), _at_rows(q, table, ends + 1)), accounts=accounts)


def _rates_in_gaps(
    p: Result, q: Result, starts: np.ndarray, ends: np.ndarray, nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The `Rates` within each gap (gaps, nodes, fields), and KL(p‖q) at its start and its end (gaps, 2)."""
    steps = p.table.rows
    true, wrong = p.model.fk, q.model.fk
    periods = true.space.period

    def kl(row: int) -> float:
        value, error = between(p.law(row), q.law(row), "kl", periods)
        return value if resolved(value, error, "kl") else np.nan

    found, edges = np.zeros((len(starts), nodes, len(Rates._fields))), np.zeros((len(starts), 2))
    for gap, (start, end) in enumerate(zip(starts, ends, strict=True)):
        edges[gap] = kl(start)
        starts_known = thin(q.law(start))
        for k, step in enumerate(range(start + 1, end)):
            when = steps.t[step], steps.inputs_during[step]
            found[gap, k], noises_differ = rates(p.law(step), q.law(step), true, wrong, *when)
            if starts_known and noises_differ:  # δ² is then as 1/t, which no rule would show to diverge
                found[gap, k, 2:] = np.inf
        if end > start:
            edges[gap, 1] = kl(end)
    return found, edges


def _integrated(
    rates_at_nodes: np.ndarray, kl: np.ndarray, roots: np.ndarray, weights: np.ndarray, table: Table, continuous: bool
) -> Accounts:
    """The results of `_rates_in_gaps`, integrated over each gap by Gauss's rule at the fractions roots² of it."""
    integrand = rates_at_nodes * (2 * roots * table.rows.dt[:, None])[..., None]
    totals = Rates(*(weights @ integrand).T)
    # The rule's error is estimated from the bound's coefficient of the highest Legendre polynomial.
    highest = legendre.legval(2 * roots - 1, np.eye(len(roots))[-1])
    tail = abs((weights * highest) @ integrand[..., 2].T) * (2 * len(roots) - 1)
    error = np.nan_to_num(tail * np.minimum(1, tail / totals.bound))
    before, after = kl.T
    if not continuous:  # the identity then holds exactly, so what it misses by is error too
        error = error + np.nan_to_num(abs(after - before - totals.supplied + totals.dissipated), posinf=0)
    additive = running(totals.bound + np.where(table.rows.starts_series, before, 0), table)
    return Accounts(before=before, after=after, error=error, additive_bound=additive, **totals._asdict())


def _within_gaps(table: Table, fractions: np.ndarray) -> tuple[Table, np.ndarray, np.ndarray]:
    """A table with rows at each gap's start, at these fractions of it, and at its end; and the places of those ends."""
    doubled = foreseen(table)
    places = np.concatenate([[0], fractions, [1]])
    finer, old = split(doubled, np.full(len(doubled), len(places)))
    ends = old[::2]
    moves = table.rows.dt > 0
    starts = np.where(moves, ends - (len(places) - 1), ends)
    steps = starts[moves, None] + np.arange(len(places))
    t, gap = finer.rows.t.copy(), finer.rows.dt.copy()
    t[steps] = table.rows.t[moves, None] - np.outer(table.rows.dt[moves], 1 - places)
    gap[steps] = np.outer(table.rows.dt[moves], np.diff(places, prepend=0))
    later = moves & ~table.rows.starts_series
    t[starts[later]] = table.rows.t[np.roll(later, -1)]
    return replace(finer, rows=finer.rows._replace(t=t, dt=gap)), starts, ends


def _at_rows(result: Result, table: Table, rows: np.ndarray) -> Result:
    laws = result.laws
    assert isinstance(laws, RunLaws)
    loglik = np.diff(np.cumsum(result.row_loglik)[rows], prepend=0)
    return replace(
        result, table=table, mean=result.mean[rows], sd=result.sd[rows], row_loglik=loglik, laws=laws.pick(rows)
    )


def _unaccountable(true: Model, wrong: Model, table: Table, options: Options) -> str | None:
    """Why the gaps have no accounts, if they have none."""
    try:
        require_covered(true.fk)
        require_covered(wrong.fk)
    except Unprovable as obstacle:
        return f"they hold only for a diffusion, and {obstacle}"
    if true.system.discrete_time or wrong.system.discrete_time:
        return "a Markov chain has no drift or diffusion"
    if (solver := choose(true, options)).approximate:
        return f"they hold for the optimal filter, and {solver.name} only approximates it"
    if true.system.space(true.values) != wrong.system.space(wrong.values):
        return "the states' ranges differ"
    if not _same_observations(true, wrong, table):
        return "the models differ in their observations or in after_row"
    return None


def _same_observations(true: Model, wrong: Model, table: Table) -> bool:
    """Whether the two agree at states of many sizes, on rows from all through the table."""
    rng, count = np.random.default_rng(0), 512
    rows = take(table.rows, np.linspace(0, len(table) - 1, count).astype(int))
    x = rng.normal(size=(count, true.system.dim)) * 10.0 ** rng.integers(-6, 7, (count, 1))

    def found(model: Model) -> Any:
        def at(x: Any, t: Any, inputs: Any) -> Any:
            system = model.system
            values = system.values(model.values, inputs)
            laws = [law(x, t, values) for _, law in system.observations]
            return laws, system.after_row(x, t, values) if system.after_row else x

        return jax.tree.flatten(jax.jit(jax.vmap(at))(x, rows.t, rows.inputs))

    mine, form = found(true)
    theirs, other = found(wrong)
    alike = form == other or (str(form) == str(other) and true.system.observations is wrong.system.observations)
    return alike and all(np.allclose(a, b, 1e-12, 0, equal_nan=True) for a, b in zip(mine, theirs, strict=True))
