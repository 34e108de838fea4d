"""A model as symbolic expressions, in coordinates where its noise is constant (Lamperti's transform).

Each state is written x = ψ(z, t), with ψ the identity, an exponential, or a rescaling in time, so that
dz = b(z, t) dt + dW with a constant covariance a. A curvature is the least eigenvalue of a Hessian in z, in coordinates
where a is the identity.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from jax import Array

from zakai.diagnostics.stability.schedule import Schedule
from zakai.diagnostics.stability.terms import require_covered
from zakai.laws.moments import mean_and_cov
from zakai.model.feynman_kac import FeynmanKac
from zakai.model.table import Steps
from zakai.numerics.proofs.algebra import Expr, Unprovable, Variable, call, never_zero
from zakai.numerics.proofs.exact import each, factorise, inverse, ranged
from zakai.numerics.proofs.least import least
from zakai.numerics.proofs.tracing import Reader, lift
from zakai.numerics.trees import PyTree

MOST_STATES = 12
"""The exact algebra on Hessians grows too fast to be of use beyond this."""

VARYING = "the noise is not constant, even in the logs of the states or rescaled in time"


class SymbolicModel:
    """Its arrays hold expressions in z, the time and the inputs. What is found of each hypothesis goes into `checks`.

    Making one raises `Unprovable` if the noise cannot be made constant.
    """

    b: np.ndarray  # (states,) the drift of z, or the mean of a chain's next state

    def __init__(self, fk: FeynmanKac, schedule: Schedule, checks: dict[str, str]) -> None:
        require_covered(fk)
        self.fk = fk
        self.schedule = schedule
        self.checks = checks
        rows = schedule.rows if schedule.given else None
        self.t = Variable("t", schedule.start) if rows is None else Variable("t", rows.start.min(), rows.t.max())
        inputs = [Variable(f"the input {name}", hides=frozenset({self.t})) for name in fk.inputs]
        self.inputs = [ranged(v, None if rows is None else rows.inputs[:, i]) for i, v in enumerate(inputs)]
        self.z = [Variable(name) for name in fk.states]
        self.x = [Expr.of(z) for z in self.z]  # ψ(z, t)
        self.time_dependent = False
        self._reader = Reader()
        with self.checking("constant noise"):
            if fk.dim > MOST_STATES:
                raise Unprovable(f"it has more than {MOST_STATES} states")
            if fk.has_after_row:
                raise Unprovable("after_row moves the state")
            self.b, a = self._chain_moments() if fk.discrete_time else self._lamperti()
            if any(u.constant is None for u in a.flat):
                raise Unprovable(VARYING)
            self._L, self._D = factorise(each(lambda u: u.constant, a))

    @contextmanager
    def checking(self, hypothesis: str) -> Iterator[None]:
        """Record that the hypothesis holds, unless the block raises `Unprovable`."""
        try:
            yield
        except Unprovable as obstacle:
            self.checks[hypothesis] = f"not shown: {obstacle}"
            raise
        self.checks.setdefault(hypothesis, "holds")

    def read(self, f: Callable[..., PyTree], *more: list[Expr]) -> PyTree:
        """f(step, x, *more), as arrays of expressions. Raises `Unprovable` if f may be singular somewhere."""
        self._reader.divisors.clear()
        found = self._read_unchecked(f, *more)
        for u in self._reader.divisors:
            if not (never_zero(u, self.z) or _of_one_sign(u)):
                raise Unprovable("it takes a log, a root or a reciprocal of something that may be zero")
        return found

    def jacobian(self, vector: np.ndarray) -> np.ndarray:
        """(len(vector), states), in z."""
        return np.array([[u.derivative(v) for v in self.z] for u in vector], object).reshape(-1, len(self.z))

    def hessian(self, u: Expr) -> np.ndarray:
        """(states, states), in z."""
        return self.jacobian(self.jacobian(np.array([u]))[0])

    def curvature(self, hessian: np.ndarray, enough: float = math.inf) -> float:
        """A proven lower bound on the eigenvalues of a^½ hessian a^½. It is not sharpened beyond `enough`."""
        # On the diagonal the product of two roots is kept exact.
        scales = np.array([[p if p is q else math.sqrt(p) * math.sqrt(q) for p in self._D] for q in self._D])
        return least(lift(self._L.T @ hessian @ self._L * scales), enough).bound + 0.0  # never -0.0

    @cached_property
    def precision(self) -> np.ndarray:
        """a⁻¹, exactly."""
        return inverse(self._L, self._D)

    def _read_unchecked(self, f: Callable[..., PyTree], *more: list[Expr]) -> PyTree:
        def traced(x: Array, t: Array, inputs: Array, *more: Array) -> PyTree:
            return f(Steps.at(t, inputs), x, *more)

        return self._reader(traced, self.x, self.t, self.inputs, *more)

    def _chain_moments(self) -> tuple[np.ndarray, np.ndarray]:
        fk = self.fk
        if not fk.structure.affine_transition or (fk.space.bounded | fk.space.periodic).any():
            raise Unprovable("the chain's step is not linear with Gaussian noise on all of space")
        return self.read(lambda step, x: mean_and_cov(fk.transition(step).laws(x), full=True))

    def _lamperti(self) -> tuple[np.ndarray, np.ndarray]:
        """Choose each ψ, and return the drift of z, by Itô's formula, and the covariance of its noise."""
        C = self._read_unchecked(lambda step, x: self.fk.transition(step).C(x, step.t))
        loadings = []
        for i, row in enumerate(C):
            scale = self._transform(i, next(filter(None, row), Expr.of(1)))
            loadings.append([u.over(scale) for u in row])
            if None in loadings[-1]:
                raise Unprovable(VARYING)
        a = lift(np.array(loadings) @ np.array(loadings).T)
        drift_of_x = self.read(lambda step, x: self.fk.transition(step).b(x, step.t))
        b = []
        for i, (x, z) in enumerate(zip(self.x, self.z, strict=True)):
            dx_dz = x.derivative(z)
            b.append((drift_of_x[i] - x.derivative(self.t) - dx_dz.derivative(z) * a[i, i] / 2) / dx_dz)
        return np.array(b), a

    def _transform(self, i: int, noise: Expr) -> Expr:
        """Set ψ for state i, given an entry of its row of C. Returns the factor that ψ takes out of that row."""
        space = self.fk.space
        z = self.z[i]
        low = space.low[i]
        if np.isfinite(low) and np.isinf(space.high[i]) and noise.over(self.x[i] - low):
            self.x[i] = low + call("exp", self.x[i])
            return Expr.of(z) - low
        if space.bounded[i] or space.periodic[i]:
            raise Unprovable(f"{z.name} has a {'period' if space.periodic[i] else 'bound that it may reach'}")
        if noise.variables == {self.t} and _of_one_sign(noise):
            self.x[i] = noise.whole * z
            self.time_dependent = True
            return noise
        return Expr.of(1)


def _of_one_sign(u: Expr) -> bool:
    return least(u).bound > 0 or least(-u).bound > 0
