"""A model with values for its parameters, as solvers see it: an initial law, a transition and a potential.

The filter at step k is the law proportional to M₀(dx₀) G₀(x₀) M₁(x₀, dx₁) G₁(x₁) ⋯ Mₖ(xₖ₋₁, dxₖ) Gₖ(xₖ), which is
called a Feynman–Kac model (Del Moral, 2004; Chopin and Papaspiliopoulos, 2020, chapter 5). M₀ is the prior, each Mₖ
moves the state across a gap, and each Gₖ is the likelihood of a row. Everything here can be traced.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from zakai.laws import Law, Point, Stationary
from zakai.laws.state_space import StateSpace
from zakai.model.cache import compiled
from zakai.model.structure import Structure, structure, thresholds
from zakai.model.system import System
from zakai.model.table import Steps
from zakai.model.terms import Blocks, Diffusion, JumpProcess, MarkovChain, MarkovKernel, Term, Values, compact
from zakai.numerics.trees import Numbers, static

_AT_REST = Diffusion(lambda x, *_: jnp.zeros(len(x)), lambda x, *_: jnp.zeros((len(x), 1)))


@dataclass(frozen=True)
class Transition:
    """The dynamics during one step. Each x is one state (states,), and each t a time within the step."""

    terms: tuple[Term, ...]
    values: Values  # the parameters, and the inputs as they hold during the step
    step: Steps

    def coefficients(self, x: Array, t: Array) -> list[Array]:
        """Every number that the terms work out at x."""
        return [number for term in self.terms for number in term.coefficients(x, t, self.values)]

    def local_moments(self, x: Array, t: Array) -> tuple[Array, Array]:
        """`Term.local_moments`, summed over the terms."""
        (mean, cov), *others = (term.local_moments(x, t, self.values) for term in self.terms)
        for more_mean, more_cov in others:
            mean, cov = mean + more_mean, cov + more_cov
        return mean, cov

    def b(self, x: Array, t: Array) -> Array:
        """The drift (states,) of the diffusion dx = b dt + C dW. Like C, it is zero if there is no such term."""
        return self._diffusion.drift(x, t, self.values)

    def C(self, x: Array, t: Array) -> Array:
        """Its matrix (states, noises)."""
        return self._diffusion.diffusion(x, t, self.values)

    def C_or_diagonal(self, x: Array, t: Array) -> Array:
        """`C`, or only its diagonal (states,) if the model wrote no more."""
        return compact(self._diffusion.diffusion)(x, t, self.values)

    def laws(self, x: Array) -> tuple[Law, ...]:
        """Independent laws that cover a Markov chain's next state."""
        (chain,) = (term for term in self.terms if isinstance(term, MarkovChain))
        return chain.next(x, self.step.start, self.values)

    def jumps(self) -> tuple[Array, MarkovKernel] | None:
        """The rate and the kernel of the jumps, if there are any."""
        term = next((term for term in self.terms if isinstance(term, JumpProcess)), None)
        return None if term is None else (term.rate(self.values), term.kernel(self.values))

    @property
    def _diffusion(self) -> Diffusion:
        return next((term for term in self.terms if isinstance(term, Diffusion)), _AT_REST)


class LawShapes(NamedTuple):
    """A model's laws, with shapes in place of their arguments. They show which kinds of law it has."""

    priors: list[Law]
    steps: list[Law]  # of a Markov chain
    observations: list[Law]

    @property
    def discrete(self) -> set[bool]:
        """Whether the states' laws are discrete: {True}, {False}, both, or neither if all are known values."""
        return {law.discrete for law in self.priors + self.steps if not isinstance(law, Point | Stationary)}

    @property
    def stationary(self) -> set[bool]:
        """Whether the priors are stationary, in the same way."""
        return {isinstance(law, Stationary) for law in self.priors}

    @property
    def mixed(self) -> bool:
        """Whether the model has a discrete law, and yet is not a chain of whole numbers."""
        return True in self.discrete and (len(self.discrete) > 1 or not self.steps or len(self.stationary) > 1)

    @property
    def heavy_states(self) -> bool:
        """Whether the prior or a chain's step has tails that fall as a power."""
        return any(law.heavy for law in self.priors + self.steps)

    @property
    def heavy_observations(self) -> bool:
        return any(law.heavy for law in self.observations)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FeynmanKac:
    """Made by `bind`. Its only arrays are the parameters, so a program that is compiled for it serves every value.

    Each `step` is one step, and each x one state (states,).
    """

    params: Values
    system: System = static()  # solvers do not read it
    space: StateSpace = static()
    structure: Structure = static()

    def with_params(self, params: Values) -> "FeynmanKac":
        """With other values, which may be traced. The states' bounds and periods stay as they are."""
        return replace(self, params=params)

    def with_initial(self, laws: Callable[[], tuple[Law, ...]]) -> "FeynmanKac":
        """With another prior. `structure` goes on describing the model's own."""
        return replace(self, system=replace(self.system, prior=lambda *_: laws()))

    def with_laws(self, change: Callable[[tuple[Law, ...]], tuple[Law, ...]]) -> "FeynmanKac":
        """With `change` of the prior's laws, and of a Markov chain's. `structure` must hold for those too."""

        def changed(blocks: Blocks) -> Blocks:
            return lambda *args: change(blocks(*args))

        prior, chain = changed(self.system.prior), self.system.next and changed(self.system.next)
        return replace(self, system=replace(self.system, prior=prior, next=chain))

    def between_jumps(self) -> "FeynmanKac":
        """The model that the state follows between its jumps, with the structure that holds there."""
        system = self.system.between_jumps
        return replace(self, system=system, structure=structure(system, self.params))

    # The initial law, the transition and the potential.

    def initial(self, step: Steps, x: ArrayLike | None = None) -> tuple[Law, ...]:
        """The prior at `step.start`: laws that cover the states in order. Each may read the earlier states in x."""
        x = jnp.zeros(self.dim) if x is None else x
        return self.system.prior(x, step.start, self.system.values(self.params, step.inputs_during))  # type: ignore[arg-type]

    def transition(self, step: Steps) -> Transition:
        """The dynamics from `step.start` to `step.t`."""
        return Transition(self.terms, self.system.values(self.params, step.inputs_during), step)

    def log_potential(self, step: Steps, x: Array) -> Array:
        """log p(step.y | x), leaving out missing cells. It is NaN where a formula or a law is undefined at x."""
        return self.system.log_likelihood(x, step.t, self.system.values(self.params, step.inputs), step.y)

    def observation_laws(self, step: Steps, x: Array) -> list[Law]:
        """The independent laws given x that cover the columns in order."""
        return [self.observation_law(index, step, x) for index in range(len(self.column_groups))]

    def observation_law(self, index: int, step: Steps, x: Array) -> Law:
        """One of those."""
        return self.system.observations[index].law(x, step.t, self.system.values(self.params, step.inputs))

    def after_row(self, step: Steps, x: Array) -> Array:
        """Where the model's `after_row` puts x. It is for the steps that have `applies_after_row`."""
        jump = self.system.after_row
        return x if jump is None else jump(x, step.t, self.system.values(self.params, step.inputs))

    def moves(self, steps: Steps) -> Numbers:
        """Whether the state moves in these steps.

        A chain moves once into each row of the data, but into a series' first row only if the prior holds earlier.
        """
        if self.discrete_time:
            return steps.is_row & ((steps.is_lead_in ^ True) | (steps.dt > 0))
        return steps.dt > 0

    # What kind of model it is.

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.system.terms

    @property
    def discrete_time(self) -> bool:
        return self.system.discrete_time

    @property
    def has_after_row(self) -> bool:
        return self.system.after_row is not None

    @property
    def linear_gaussian(self) -> bool:
        """Whether the Kalman filter is exact."""
        return self.structure.linear_gaussian and not (self.space.bounded | self.space.periodic).any()

    @property
    def thresholds(self) -> list[str]:
        """The parameters that set where, in the state or in time, the dynamics or `after_row` may jump."""
        return thresholds(self.system, self.params)

    @property
    def law_shapes(self) -> LawShapes:
        return _law_shapes.eval_shape(self)

    @property
    def dim(self) -> int:
        """The number of states."""
        return self.system.dim

    @property
    def states(self) -> tuple[str, ...]:
        return self.system.states

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.system.inputs

    @property
    def columns(self) -> tuple[str, ...]:
        return self.system.columns

    @property
    def column_groups(self) -> list[tuple[str, ...]]:
        """The columns that each of the `observation_laws` covers."""
        return [observation.columns for observation in self.system.observations]

    @property
    def blank_step(self) -> Steps:
        """A row of zeros, for tracing, and for evaluating what depends on neither time nor inputs."""
        return Steps.at(np.zeros(()), np.zeros(len(self.inputs)), np.zeros(len(self.columns)), np.zeros(()))


def bind(system: System, params: Values) -> FeynmanKac:
    """The model at these parameter values, which must not be traced."""
    return FeynmanKac(params, system, system.space(params), structure(system, params))


@compiled()
def _law_shapes(fk: FeynmanKac) -> LawShapes:
    step, x = jax.tree.map(jnp.asarray, fk.blank_step), jnp.zeros(fk.dim)
    steps = fk.transition(step).laws(x) if fk.discrete_time else ()
    return LawShapes(list(fk.initial(step, x)), list(steps), fk.observation_laws(step, x))
