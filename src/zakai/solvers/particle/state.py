"""What the particle filter carries from step to step, and what it keeps of each. There are n particles."""

from typing import NamedTuple

from jax import Array

from zakai.core.kernel import StepInfo
from zakai.numerics.trees import Numbers
from zakai.solvers.particle.variance import AncestorBlocks


class TwistSchedule(NamedTuple):
    """What the solver asks of a step of a guided filter, as `Steps.solver_data`."""

    reported: Numbers  # a row counts once, however often it is run
    save: Numbers  # the particles as they are before this step
    restore: Numbers  # begin this step from the saved particles
    slope: Numbers  # (states,) the law after this step is multiplied by the twisting function exp(slope · (x - centre))
    centre: Numbers


class Particles(NamedTuple):
    """A weighted sample of the law."""

    x: Array  # (states, n)
    log_weights: Array  # (n,) of weights that sum to one, with any twist
    log_twist: Numbers  # (n,) that twist; None unless the filter is guided
    ess: Array  # the effective sample size
    blocks: AncestorBlocks
    loglik: Array  # of all steps so far


class State(NamedTuple):
    particles: Particles
    saved: Particles | None  # to go back to, if the filter is guided
    reported: Array  # the log-likelihood up to the last row that was reported
    clock: Numbers  # steps taken, each of which has its own key


class Diagnostics(NamedTuple):
    """What a step tells the solver."""

    ess: Numbers  # 0 if no particle fits the row
    ess_ratio: Numbers  # to that before the row
    variance: Numbers  # of the log-likelihood so far
    moment_error: Numbers  # the largest standard error of a mean or an sd, in sds
    escaped: Numbers  # mass that exploded
    undefined: Numbers  # mass where a formula is undefined
    undefined_at: Numbers  # (states,) at or just before such a place
    misfit: Numbers  # nats that the row cost the law in moving it, less the mean log-likelihood afterwards
    steps: Numbers  # negative if the gap could not be crossed


class Snapshot(NamedTuple):
    info: StepInfo
    x: Numbers  # (states, n)
    weights: Numbers  # (n,)
    ancestors: Array  # (n,) among the particles of the step before
    untwisted: Array  # the weights are the filter's own
