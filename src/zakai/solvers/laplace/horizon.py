"""Filtering from a method that needs the whole path: a moving horizon (Rao, Rawlings and Mayne, 2003).

The filter at a row is the end of the smoother given the rows so far. A new row changes that smoother only for as far
back as the model remembers. So each row is solved from a law that was saved a few rows before it, and from further back
if that shows the law to be out of date. Laws are saved ever more sparsely into the past, back to the prior.

The time is linear in the rows if the model forgets. It is nearly so for states that never change, since the law of
those goes out of date ever more slowly.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from zakai.solvers.laplace.path import Path, Window

Law = TypeVar("Law")
"""The law after a row, times the twist that was known when it was saved."""

SAVED = 8
"""A law is kept for so many rows, times the greatest power of two that divides its row's number."""

SHRINK, GROW = 0.95, 1.5
"""The factors on the lag after a row for which it was enough, and was not. It is then too short for one row in nine."""

STARTS = 4
"""Random starts for a path that has no mode, or only a saddle, near the one without noise."""


class NoMode(Exception):
    """No start led to a mode of the path up to this row of the table."""

    def __init__(self, row: int) -> None:
        self.row = row


class Horizon(ABC, Generic[Law]):
    """Subclasses say what a law is. They read the path's expansion, which is fresh within each `window`."""

    decrement: float  # to which each mode is sought

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def begin(self, saved: Law | None, window: Window) -> Law | None:
        """The law to carry from the start of the window, or None if the saved one is out of date. None is the prior."""

    @abstractmethod
    def carry(self, law: Law, stages: range, window: Window) -> Law | None:
        """The law after these stages, which end with a row. None if they show that the saved one was out of date."""

    def suffices(self, law: Law, window: Window) -> bool:
        """Whether the law at the end of a window may stand. One that comes from the prior always does."""
        return True

    def __iter__(self) -> Iterator[Law]:
        """The filter at each row of the table. Raises `NoMode`."""
        lag = 1.0
        for edges in self.path.series:
            saved: dict[int, Law | None] = {0: None}
            for row in range(1, len(edges)):
                back, tries = round(lag), 1
                while True:
                    first = max(own for own in saved if own <= max(row - back, 0))
                    if laws := self._attempt(saved[first], edges, first, row):
                        break
                    back, tries = 2 * (row - first), tries + 1
                if tries == 1 or first:  # going back to the prior says nothing of what the model forgets
                    lag = max(SHRINK * lag, 1) if tries == 1 else GROW * lag
                saved = {own: law for own, law in saved.items() if own <= first and _kept(own, row)} | laws
                yield laws[row]

    def _attempt(self, saved: Law | None, edges: np.ndarray, first: int, row: int) -> dict[int, Law] | None:
        """The laws to keep of the rows after `first`, or None if the horizon must be longer."""
        window = Window(edges[first], edges[row])
        if not self._climb(window):
            if first == 0:
                raise NoMode(int(self.path.stages.is_row[: window.high].sum()) - 1)
            return None
        law = self.begin(saved, window)
        if law is None:
            return None
        laws = {}
        for own in range(first + 1, row + 1):
            law = self.carry(law, range(edges[own - 1], edges[own]), window)
            if law is None:
                return None
            if _kept(own, row):
                laws[own] = law
        return laws if self.suffices(law, window) or first == 0 else None

    def _climb(self, window: Window) -> bool:
        """`Path.climb`, from random starts too if that finds no mode or only a saddle."""
        path = self.path
        found = path.climb(window, self.decrement, quick=True)
        if found and path.convex:
            return True
        lowest, best = path.cost(window) if found else np.inf, path.saved(window)
        noise = path.line.u[slice(*window)]
        for change in np.random.default_rng(0).normal(size=(STARTS, *noise.shape)):
            noise += change
            if path.climb(window, self.decrement, quick=True) and path.cost(window) < lowest:
                lowest, best = path.cost(window), path.saved(window)
                if path.convex:
                    break
            path.restore(window, best)
        return lowest < np.inf


def _kept(own: int, row: int) -> bool:
    return own == 0 or row - own <= SAVED * (own & -own)
