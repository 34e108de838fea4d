"""Mutation as a Feynman–Kac model's transition: a diffusion, jumps at a constant rate, or both.

The fitness stands in place of that model's potential, since it may depend on the law.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from operator import itemgetter

import numpy as np

from zakai.core.kernel import Kernel, State, StepInfo
from zakai.errors import InputError
from zakai.laws.state_space import StateSpace
from zakai.model.feynman_kac import FeynmanKac, bind
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import DiffusionMatrix, JumpProcess, MarkovKernel
from zakai.numerics.trees import PyTree, static
from zakai.selection.fitness import Fitness
from zakai.transitions.jumps import SiteFlip, TransitionMatrix

MOST_TYPES = 2**20


class Diffusing(Enum):
    """What kind of diffusion mutation has."""

    NO = auto()
    BROWNIAN = auto()  # the generator (c²/2)Δ on all of space, whose steps are exact
    GENERAL = auto()


@dataclass(frozen=True)
class Mutation:
    """Every kind of mutation in one form. Its numbers are the parameters of `fk`, so other values compile nothing."""

    fk: FeynmanKac
    diffusing: Diffusing = Diffusing.NO
    generations: bool = False  # one jump comes at each whole time, after selection, and none at random

    def with_noise(self, noise: np.ndarray) -> "Mutation":
        """With the generator (c²/2)Δ, for c (dim,), in place of any diffusion."""
        fk = bind(_brownian(self.fk.system), {**self.fk.params, "noise": noise})
        return replace(self, fk=fk, diffusing=Diffusing.BROWNIAN)

    def with_jumps(self, rate: float, kernel: MarkovKernel) -> "Mutation":
        """With these jumps, in place of any others."""
        return replace(self, fk=bind(_jumping(self.fk.system), {**self.fk.params, "rate": rate, "kernel": kernel}))

    def with_kernel(self, kernel: PyTree) -> "Mutation":
        """With the jumps' kernel in another form, such as an operator on a lattice."""
        return replace(self, fk=self.fk.with_params({**self.fk.params, "kernel": kernel}))

    @property
    def noise(self) -> np.ndarray:
        """c (dim,) if the diffusion is Brownian, and otherwise zeros."""
        return self.fk.params.get("noise", np.zeros(self.fk.dim))

    @property
    def kernel(self) -> MarkovKernel | None:
        """Of the jumps, if there are any."""
        return self.fk.params.get("kernel")

    @property
    def space(self) -> StateSpace:
        return self.fk.space

    @property
    def finite(self) -> bool:
        """Whether there are finitely many types."""
        return isinstance(self.kernel, TransitionMatrix | SiteFlip)

    def types(self) -> np.ndarray:
        """Every type of a finite set, (n, dim)."""
        kernel = self.kernel
        assert isinstance(kernel, TransitionMatrix | SiteFlip)
        if isinstance(kernel, SiteFlip) and kernel.letters**kernel.length > MOST_TYPES:
            raise InputError(
                f"There are {kernel.letters}^{kernel.length} sequences, too many to list. Use method='moran'."
            )
        return kernel.nodes


@lru_cache(64)
def _brownian(system: System) -> System:
    return replace(system, diffusion=DiffusionMatrix(lambda x, t, values: values["noise"]))


@lru_cache(64)
def _jumping(system: System) -> System:
    return replace(system, jumps=JumpProcess(itemgetter("rate"), itemgetter("kernel")))


@dataclass(frozen=True, kw_only=True)
class FlowKernel(Kernel[State, tuple[StepInfo, PyTree]]):
    """A kernel that both mutates and selects in `predict`. Its `update` only summarises the law.

    Its `fk`, `diffusing` and `generations` are a `Mutation`'s. A step's `loglik` is the log of the growth in it.
    """

    fitness: Fitness = static()
    diffusing: Diffusing = static()
    generations: bool = static()

    def info(self, snapshot: tuple[StepInfo, PyTree], step: Steps) -> StepInfo:
        return snapshot[0]
