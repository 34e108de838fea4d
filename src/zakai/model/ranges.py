"""Bounds on a model's formulas over boxes of states."""

from collections.abc import Callable

import numpy as np
from jax import Array

from zakai.laws.state_space import StateSpace
from zakai.model.cache import cached
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.structure import Structure
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Values
from zakai.numerics.proofs.ranges import Ranges

Formulas = Callable[[FeynmanKac, Steps, Array], list[Array]]
"""Numbers that a model works out at one state (states,). The step has a time, inputs and observations, but no gap."""


def ranges_of(fk: FeynmanKac, f: Formulas) -> Ranges:
    """The bounds of f, which is traced once for each model. They take the `arguments` of some rows, and parameters."""
    return _ranges(fk.system, fk.space, fk.structure, tuple(fk.params), f)


def arguments(rows: Steps, at_start: bool) -> list[np.ndarray]:
    """The times, inputs and observations of these rows: as they hold at the rows, or at the start of their gaps."""
    return [rows.start, rows.inputs_during, rows.y] if at_start else [rows.t, rows.inputs, rows.y]


@cached
def _ranges(
    system: System, space: StateSpace, structure: Structure, parameters: tuple[str, ...], f: Formulas
) -> Ranges:
    def flat(x: Array, t: Array, inputs: Array, y: Array, params: Values) -> list[Array]:
        return f(FeynmanKac(params, system, space, structure), Steps.at(t, inputs, y), x)

    rest = np.zeros(1), np.zeros((1, len(system.inputs))), np.zeros((1, len(system.columns)))
    return Ranges(flat, system.dim, rest, dict.fromkeys(parameters, np.zeros(())))
