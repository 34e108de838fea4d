"""Plans for particles: independent populations, whose scatter gives the standard errors."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from zakai.core.laws import RunLaws
from zakai.core.run import Run
from zakai.errors import AccuracyError, ModelError
from zakai.laws import Law
from zakai.model.feynman_kac import bind
from zakai.numerics.chunking import CHUNKS
from zakai.numerics.trees import take
from zakai.selection.fitness import undefined
from zakai.selection.moran import KILLED, Moran
from zakai.selection.task import Figures, Found, Task, worst

SMALL = 64
"""Up to so many particles, Moran's system is by default exact in event time."""

FEWEST = 30
"""Below this effective sample size the scatter says nothing of the error."""

COUNTS = 2500, 10_000, 40_000, 160_000, 640_000


class Runs(NamedTuple):
    log_growth: np.ndarray  # (times, runs)
    ess: np.ndarray | None  # (times,) of all the runs together


class Sampling(NamedTuple):
    selects: bool
    particles: int | None
    runs: int
    exact: bool | None
    seed: int


def solve(task: Task, how: Sampling) -> Found:
    """With the user's number of particles, or with more and more until the error meets the tolerance."""
    if how.particles:
        return _sample(task, how, how.particles)
    last = _sample(task, how, COUNTS[0])
    for count in COUNTS[1 : None if task.strict else 3]:
        found = _sample(task, how, count)

        def widen(new: Any, old: Any, error: Any, old_error: Any) -> Any:
            """A finite population's bias shows as a change beyond the noise."""
            return np.hypot(error, np.fmax(abs(new - old) - 4 * np.hypot(error, old_error), 0))

        with np.errstate(invalid="ignore"):
            errors = jax.tree.map(widen, found.figures, last.figures, found.errors, last.errors)
        last, found = found, found._replace(errors=errors, error=worst(task.relative(errors, found.figures)))
        if found.error <= task.tol or task.strict and found.error > 2 * task.tol * np.sqrt(COUNTS[-1] / count):
            break
    return found


def _sample(task: Task, how: Sampling, count: int) -> Found:
    exact = how.selects and not task.mutation.generations and (count <= SMALL if how.exact is None else how.exact)
    method = Moran(
        fk=bind(task.mutation.system, {}),
        fitness=task.fitness,
        selects=how.selects,
        exact=exact,
        mutation=task.mutation,
        start=_draws(task, how.runs * count, how.seed).reshape(how.runs, count, -1).mT,
        seed=how.seed,
        roughness=min(1.2 * (how.runs * count) ** -0.375, 0.1),  # the steps' bias is a fraction of a standard error
        longest=task.span / 16,
    )
    run = Run(method, task.rows, CHUNKS[0])
    info = run.infos({}, snapshots=True)
    if np.isfinite(at := info.diagnostics[-1].reshape(-1, task.dim)).all(1).any():
        raise undefined(at[np.isfinite(at).all(1)][0])
    growth, info = np.cumsum(info.loglik, 0)[run.row_steps], take(info, run.row_steps)
    if exact and how.exact is None and not np.isfinite(growth).all():  # a lethal type is overwritten at no finite rate
        return _sample(task, how._replace(exact=False), count)
    if (lost := np.isnan(growth).any(1) | np.isneginf(growth).all(1)).any():
        cause = "have all died" if not np.isnan(growth).any() else "explode, or their fitness changes too fast"
        raise AccuracyError(f"Before t = {task.times[lost.argmax()]:g} the particles {cause}.")

    with np.errstate(all="ignore"):
        sizes = np.exp(growth - growth.max(1, keepdims=True))
        # A Moran population counts as one, whatever its growth, unless it has died out.
        shares = np.isfinite(growth) * 1.0 if how.selects else sizes
        shares = shares / shares.sum(1, keepdims=True)
        figures, errors = _pooled(info, shares)
        figures = figures._replace(log_growth=growth.max(1) + np.log(sizes.mean(1)))
        errors = errors._replace(log_growth=sizes.std(1, ddof=1) / sizes.mean(1) / np.sqrt(how.runs))
        bias = info.error_floor.mean(1)
        moved = np.minimum(bias, np.sqrt(KILLED * method.roughness))[:, None] * figures.sd
        errors = Figures(*map(np.hypot, errors, (moved, moved, 0, 0, 0, bias)))
        ess = None if how.selects else 1 / (shares**2 * info.diagnostics[2]).sum(1)
        if ess is not None:
            errors = jax.tree.map(lambda error: np.where(ess < min(FEWEST, count), np.inf, error.T).T, errors)
    laws = RunLaws(run, {})

    def law(row: int) -> Law:
        pooled: Any = laws[row]
        return replace(pooled, weights=pooled.weights * np.repeat(shares[row], count))

    failure_reason = (
        "Use more particles." if how.selects else "The weights degenerate as time goes on: use method='moran'."
    )
    return Found(figures, errors, worst(task.relative(errors, figures)), law, failure_reason, Runs(growth, ess))


def _pooled(info: Any, shares: np.ndarray) -> tuple[Figures, Figures]:
    """The figures of all the runs' particles together, and their standard errors."""

    def pool(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From (times, runs, k) to (times, k)."""
        weights, values = shares[..., None], np.where(shares[..., None] > 0, values, 0)
        mean = (weights * values).sum(1)
        return mean, np.sqrt(((weights * (values - mean[:, None])) ** 2).sum(1) / (1 - (weights**2).sum(1)))

    own = np.concatenate([info.mean, info.diagnostics[0][..., None]], -1)
    mean, mean_error = pool(own)
    var, var_error = pool(np.concatenate([info.sd**2, info.diagnostics[1][..., None]], -1) + (own - mean[:, None]) ** 2)
    sd, none = np.sqrt(var[:, :-1]), np.full(len(shares), np.nan)
    sd_error = np.where(sd > 0, var_error[:, :-1] / (2 * sd), 0)
    return (
        Figures(mean[:, :-1], sd, mean[:, -1], var[:, -1], none, none),
        Figures(mean_error[:, :-1], sd_error, mean_error[:, -1], var_error[:, -1], none, none),
    )


def _draws(task: Task, count: int, seed: int) -> np.ndarray:
    """From the initial law, cut to the bounds."""
    law, walls, kept = task.initial, task.mutation.space, []
    for attempt in range(100):
        key = int(np.random.SeedSequence([seed, attempt]).generate_state(1)[0])
        x = np.asarray(law.sample(count * task.dim // law.size, key), float).reshape(count, task.dim)
        kept.append(x[((x >= walls.low) & (x <= walls.high)).all(1)])
        if sum(map(len, kept)) >= count:
            return np.concatenate(kept)[:count]
    raise ModelError("The initial law has next to no mass within the bounds.")
