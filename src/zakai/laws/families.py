"""Families of densities on which the projection filter can keep the law of one or two states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zakai.errors import InputError


@dataclass(frozen=True)
class Family:
    """What `family=` takes, beside a name. Its functions are of JAX arrays, and x has shape (states,)."""

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if not callable(given):
                raise InputError(f"The {name} of {type(self).__name__} must be a function, not {given!r}.")


@dataclass(frozen=True)
class Statistics(Family):
    """The exponential family p ∝ exp(θ · statistics(x)). The statistics are a vector, with no constant among them."""

    statistics: Callable[[Any], Any]


@dataclass(frozen=True)
class Parametric(Family):
    """The densities p ∝ exp(logpdf(x, θ)), for a vector θ without bounds. They need not be normalised.

    `start(mean, sd)`, of two arrays of shape (states,), gives a θ from which to fit a law with those moments.
    """

    logpdf: Callable[[Any, Any], Any]
    start: Callable[[Any, Any], Any]
