"""Rows at which a sampled path has no sample yet.

The path runs straight to its next sample, which the filter at such a row must not know. So the scan reaches that row
by a branch, which leaves at the last sample and sees nothing of the path after it. It then goes back to where the
branch left, and takes the same rows with the path.
"""

from typing import NamedTuple

import numpy as np

from zakai.core.error import Estimate


class Branches(NamedTuple):
    """The rows of a table in the order that the scan takes them, some more than once."""

    source: np.ndarray  # the table's row that each one is
    number: np.ndarray  # of its branch, from 1; 0 on the trunk
    unseen: np.ndarray  # (rows, columns) the cells that its branch cannot know
    reported: np.ndarray  # for each row of the table, the one of these that has its filtered law

    @classmethod
    def of(cls, waits: np.ndarray) -> "Branches":
        """`waits` is from `last_samples`. Consecutive rows that wait on the same samples share a branch."""
        count, differs = len(waits), (np.diff(waits, axis=0, prepend=-1, append=-1) != 0).any(1)
        waiting = waits.max(1) >= 0
        starts, ends = np.flatnonzero(waiting & differs[:-1]), np.flatnonzero(waiting & differs[1:])
        leaves = np.where(waits[ends] >= 0, waits[ends], count).min(1)
        branch = np.repeat(np.arange(len(ends)), ends - leaves)
        rows = np.arange(len(branch)) + (ends + 1 - np.cumsum(ends - leaves))[branch]
        samples = waits[ends[branch]]
        unseen = np.concatenate([np.zeros(waits.shape, bool), (samples >= 0) & (rows[:, None] > samples)])

        reported = np.arange(count)
        own = rows >= starts[branch]
        reported[rows[own]] = count + np.flatnonzero(own)
        order = np.argsort(np.append(np.arange(count), leaves[branch]), kind="stable")
        source, number = np.append(np.arange(count), rows), np.append(np.zeros(count, int), branch + 1)
        return cls(source[order], number[order], unseen[order], np.argsort(order)[reported])

    def gathered(self, found: Estimate) -> Estimate:
        """From these rows to the table's, each with the change in the log-likelihood of the table up to it."""
        trunk, index = self.number == 0, np.arange(len(self.number))
        aside = np.cumsum(np.where(trunk, 0, found.loglik))
        before = np.maximum.accumulate(np.where(np.diff(self.number, prepend=-1) != 0, index - 1, 0))
        total = np.cumsum(np.where(trunk, found.loglik, 0)) + np.where(trunk, 0, aside - aside[before])
        found = found.gathered(self.reported)
        return found._replace(loglik=np.diff(total[self.reported], prepend=0))
