"""Mutation and selection: the filter's equation, with a fitness in place of a likelihood."""

from zakai.selection.evolve import evolve
from zakai.selection.fitness import Population
from zakai.selection.flow import Flow
from zakai.selection.ground import GroundState, ground_state
from zakai.selection.maximize import Maximum, maximize
from zakai.selection.mutation import Diffusion, Generations, Jumps, Rates, Sequences

__all__ = [
    "Diffusion",
    "Flow",
    "Generations",
    "GroundState",
    "Jumps",
    "Maximum",
    "Population",
    "Rates",
    "Sequences",
    "evolve",
    "ground_state",
    "maximize",
]
