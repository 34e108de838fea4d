"""A table with continuous columns as one of ordinary rows, for `core.splitting`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zakai.core.branches import Branches
from zakai.core.problem import Problem
from zakai.laws import Law
from zakai.model.cache import compiled
from zakai.model.continuous_observation import as_readings, columns, last_samples, signals, slopes, with_branches
from zakai.model.feynman_kac import FeynmanKac, bind
from zakai.model.table import Steps, pad
from zakai.numerics.chunking import CHUNKS
from zakai.numerics.jaxprs import CONSTANT, degree
from zakai.numerics.matrices import EPS
from zakai.numerics.trees import join, take

STRETCHES = 256
"""Levels whose observations are merged can be compared at about so many rows."""


class Split(NamedTuple):
    """The table with each gap in some pieces."""

    rows: Steps
    owner: np.ndarray  # the table's row that each of those leads to
    noise: np.ndarray  # for each row of the table, the log-likelihood of its own if the record were pure noise


class SplitTable:
    """Puts an observation of the record's slope at the ends of each piece of a gap."""

    def __init__(self, problem: Problem, symmetric: bool) -> None:
        """Only for a filter whose update is `symmetric` in time can two observations at one time be made one."""
        self.source, self._merges = problem.fk, problem.likelihood_only and symmetric
        system, params, table = problem.fk.system, problem.params, problem.table
        self.continuous = columns(system, params)  # (columns,)
        self.y = slopes(system, params, table)
        self.branches, observed = None, as_readings(system, params)

        # A likelihood, a smoother and a stream's plan report no filtered law before the last row.
        filters = not (problem.likelihood_only or problem.smoothed or problem.streaming)
        if filters and ((waits := last_samples(system, params, table.rows)) >= 0).any():
            self.branches, observed = Branches.of(waits), with_branches(system, params)
            self.y = np.where(self.branches.unseen, np.nan, self.y[self.branches.source])
            rows, numbers = take((table.rows, table.numbers), self.branches.source)
            table = replace(table, rows=rows, times=rows.t, numbers=numbers)

        self.fk, self.table = bind(observed, params), table  # the model of the ordinary rows, and the rows to split
        self.weighted = ~np.isnan(self.y[:, self.continuous]).all(1)  # the rows whose gap has any record
        self._gaps = _evened(table.rows)

    def split(self, pieces: int) -> Split:
        """With each gap that has a record in so many pieces."""
        parts = (slice(start, start + CHUNKS[-1]) for start in range(0, len(self.y), CHUNKS[-1]))
        rows, owner = join([self._cut(pieces, part) for part in parts])
        if len(self.fk.inputs) == 1:  # the dynamics do not read the duration, so it need take no memory
            rows = rows._replace(inputs_during=np.broadcast_to(1.0, rows.inputs_during.shape))
        if self._merges and self._steady():
            rows, owner = self._merged(rows, owner)
        return Split(rows, owner, np.bincount(owner, self._noise(rows), len(self.y)))

    def _cut(self, pieces: int, part: slice) -> tuple[Steps, np.ndarray]:
        """Observations at the ends of the pieces, then the row itself if it does more."""
        rows = self.table.rows
        does_more = not self.continuous.all() or self.fk.has_after_row
        counts = np.where(self.weighted[part], pieces + 1 + does_more, 1)
        owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        place = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
        owner = owner + part.start

        weighted, opens = self.weighted[owner], place == 0
        on_record = weighted & (place <= pieces)
        length = self._gaps[owner] / pieces
        duration = np.where(on_record, np.where(opens | (place == pieces), length / 2, length), 1)
        own = take(rows._replace(dt=self._gaps), owner)
        added = [self.branches.number[owner], duration] if self.branches else [duration]
        closes = np.diff(owner, append=-1) != 0
        finer = Steps(
            t=np.where(on_record, own.inside((pieces - place) * length), own.t),
            dt=np.where(weighted, length * (on_record & ~opens), rows.dt[owner]),
            starts_series=own.starts_series & opens,
            is_lead_in=own.is_lead_in,
            is_row=np.ones(len(owner), bool),
            y=np.where(on_record[:, None] == self.continuous, self.y[owner], np.nan),
            inputs=np.column_stack([np.where(on_record[:, None], own.inputs_during, own.inputs), *added]),
            inputs_during=np.column_stack([own.inputs_during, *added]),
            inserted=~(closes & own.applies_after_row),
        )
        return finer, owner

    def _merged(self, rows: Steps, owner: np.ndarray) -> tuple[Steps, np.ndarray]:
        """A likelihood needs no law at a row, so the observations on its two sides can be one.

        Levels can then be compared only at the ends of the stretches that were merged, which are kept short.
        """
        y, duration, new_row = rows.y, rows.inputs[:, -1], np.diff(owner) > 0
        same_cells = (np.isnan(y[1:]) == np.isnan(y[:-1])).all(1) & ~np.isnan(y[1:, self.continuous]).all(1)
        within_stretch = owner[1:] % max(len(self.weighted) // STRETCHES, 1) > 0
        joins = new_row & ~rows.starts_series[1:] & same_cells & within_stretch

        left = np.flatnonzero(joins)
        right_share = duration[left + 1] / (duration[left] + duration[left + 1])
        y[left] += (y[left + 1] - y[left]) * right_share[:, None]
        duration[left] += duration[left + 1]
        ends, kept = owner[np.append(new_row & ~joins, True)], np.append(True, ~joins)
        return take(rows, kept), ends[np.searchsorted(ends, owner[kept])]

    def _steady(self) -> bool:
        """Whether an observation's law is the same on both sides of a row."""

        def arguments(step: Steps, x: Array, fk: FeynmanKac) -> list[Array]:
            return jax.tree.leaves(fk.observation_laws(step, x))

        return degree(arguments, self.source.blank_step, np.zeros(self.source.dim), self.source) <= CONSTANT

    def _noise(self, rows: Steps) -> np.ndarray:
        fk, size = self.source, CHUNKS[-1] if len(rows.t) > CHUNKS[-2] else CHUNKS[-2]
        records = tuple((law, (part.start, part.stop)) for (_, law), part in signals(fk.system, fk.params))
        parts = (pad(take(rows, slice(start, start + size)), size) for start in range(0, len(rows.t), size))
        return np.concatenate([_pure_noise(fk, records, part) for part in parts])[: len(rows.t)]


def _evened(rows: Steps) -> np.ndarray:
    """The gaps, made equal where they differ from the usual one only by the rounding of the times."""
    rounding = np.minimum(4 * EPS * abs(rows.t).max(), 1e-9 * rows.dt)
    alike = (abs(rows.dt - np.median(rows.dt)) <= rounding) & (rows.dt > 0)
    return np.where(alike, rows.dt[alike].mean(), rows.dt) if alike.any() else rows.dt


@compiled(static_argnums=1)
def _pure_noise(fk: FeynmanKac, records: tuple[tuple[Callable[..., Law], tuple[int, int]], ...], rows: Steps) -> Array:
    """Each row's log-likelihood with no signal. `records` has each continuous law, and the span of its columns."""

    def at(row: Steps) -> Array:
        total = jnp.zeros(())
        for function, span in records:
            law: Any = function(jnp.zeros(fk.dim), row.t, fk.system.values(fk.params, row.inputs))
            silent = type(law)(jnp.zeros(law.shape), law.matrix if law.scale is None else law.scale)
            total += silent.over(row.inputs[-1]).log_likelihood(row.y[slice(*span)])
        return total

    return jax.vmap(at)(rows)
