"""The hypotheses of the convexity theorem, proven from the model's own functions (see docs/stability.md).

Each state is written x = ψ(z, t) so that the noise of z is constant, with covariance a. If the drift of z is a ∇U, the
law of its path is Wiener's times exp(U at the end - ∫ V dt), where V = ½ (bᵀa⁻¹b + div b) + ∂U/∂t. A curvature is the
least eigenvalue of a Hessian in z, in coordinates where a is the identity.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from zakai.diagnostics.stability import likelihoods
from zakai.diagnostics.stability.schedule import Schedule
from zakai.laws.moments import mean_and_cov
from zakai.model.structure import structure
from zakai.model.system import System
from zakai.model.terms import Values
from zakai.numerics.proofs.algebra import Expr, Unprovable, Variable, call, never_zero
from zakai.numerics.proofs.exact import factorise, inverse, ranged
from zakai.numerics.proofs.least import each, least
from zakai.numerics.proofs.tracing import Reader, lift

MOST_STATES = 12
VARYING = "the noise is not constant, even in the logs of the states or rescaled in time"


class Exact:
    """A model as expressions in z, the time and the inputs. What is found of each hypothesis goes into `checks`."""

    def __init__(self, system: System, params: Values, schedule: Schedule, checks: dict[str, str]) -> None:
        self.system, self.params, self.schedule, self.checks = system, params, schedule, checks
        rows, self._reader = schedule.rows if schedule.given else None, Reader()
        self.t = Variable("t", schedule.start) if rows is None else Variable("t", (rows.start).min(), rows.t.max())
        self.z = [Variable(name) for name in system.states]
        self.inputs = [
            ranged(
                Variable(f"the input {name}", hides=frozenset({self.t})), None if rows is None else rows.inputs[:, i]
            )
            for i, name in enumerate(system.inputs)
        ]
        self.x, self.varies = list(map(Expr.of, self.z)), False
        with self.checking("constant noise"):
            if system.dim > MOST_STATES:
                raise Unprovable(f"it has more than {MOST_STATES} states")
            if system.after_row is not None:
                raise Unprovable("after_row moves the state")
            self.noise = self._chain_noise() if system.discrete_time else self._flatten()
            if any(u.constant is None for u in self.noise.flat):
                raise Unprovable(VARYING)
            self.unit, self.variances = factorise(each(lambda u: u.constant, self.noise))

    @contextmanager
    def checking(self, hypothesis: str) -> Iterator[None]:
        try:
            yield
        except Unprovable as obstacle:
            self.checks[hypothesis] = f"not shown: {obstacle}"
            raise
        self.checks.setdefault(hypothesis, "holds")

    def read(self, f: Callable[..., Any], *more: Any) -> Any:
        """f(x, t, values, *more). It is an error if f may be singular somewhere."""

        def traced(x: Any, t: Any, inputs: Any, *more: Any) -> Any:
            return f(x, t, self.system.values(self.params, inputs), *more)

        self._reader.divisors.clear()
        found = self._reader(traced, self.x, self.t, self.inputs, *more)
        for u in self._reader.divisors:
            if not (never_zero(u, self.z) or least(u).bound > 0 or least(-u).bound > 0):
                raise Unprovable("it takes a log, a root or a reciprocal of something that may be zero")
        return found

    def jacobian(self, vector: np.ndarray) -> np.ndarray:
        return np.array([[u.derivative(v) for v in self.z] for u in vector], object).reshape(-1, len(self.z))

    def hessian(self, u: Expr) -> np.ndarray:
        return self.jacobian(self.jacobian(np.array([u]))[0])

    def curvature(self, hessian: np.ndarray, enough: float = math.inf) -> float:
        scales = np.array(
            [[math.sqrt(a) * math.sqrt(b) if a is not b else a for a in self.variances] for b in self.variances]
        )
        return least(lift(self.unit.T @ hessian @ self.unit * scales), enough).bound + 0.0

    @cached_property
    def precision(self) -> np.ndarray:
        return inverse(self.unit, self.variances)

    def _chain_noise(self) -> np.ndarray:
        chain: Any = self.system.next
        space = self.system.space(self.params)
        if not structure(self.system, self.params).affine_transition or (space.bounded | space.periodic).any():
            raise Unprovable("the chain's step is not linear with Gaussian noise on all of space")
        self.drift, noise = self.read(lambda *args: mean_and_cov(chain(*args), full=True))
        return noise

    def _flatten(self) -> np.ndarray:
        """Choose each ψ, find the drift of z by Itô's formula, and return the covariance of its noise."""
        space, loads = self.system.space(self.params), []
        C = self._reader(
            lambda x, t, u: self.system.diffusion(x, t, self.system.values(self.params, u)), self.x, self.t, self.inputs
        )
        for i, (z, row, low) in enumerate(zip(self.z, C, space.low, strict=True)):
            scale = next(filter(None, row), Expr.of(1))
            geometric = np.isfinite(low) and np.isinf(space.high[i]) and scale.over(self.x[i] - low)
            if geometric:
                self.x[i], scale = low + call("exp", self.x[i]), Expr.of(z) - low
            elif space.bounded[i] or space.periodic[i]:
                raise Unprovable(f"{z.name} has a {'period' if space.periodic[i] else 'bound that it may reach'}")
            elif scale.variables == {self.t} and max(least(scale).bound, least(-scale).bound) > 0:
                self.x[i], self.varies = scale.whole * z, True
            else:
                scale = Expr.of(1)
            loads.append([u.over(scale) for u in row])
            if None in loads[-1]:
                raise Unprovable(VARYING)
        noise = lift(np.array(loads) @ np.array(loads).T)
        slopes = [x.derivative(z) for x, z in zip(self.x, self.z, strict=True)]
        parts = zip(self.read(self.system.drift), self.x, slopes, self.z, np.diag(noise), strict=True)
        self.drift = np.array([(b - x.derivative(self.t) - s.derivative(z) * a / 2) / s for b, x, s, z, a in parts])
        return noise


class Curvatures(NamedTuple):
    """Proven lower bounds, over all of space and the schedule's times and inputs."""

    potential: float  # of V and the continuous observations: κ²/2
    drift: float  # of -U
    bounded: bool = False  # U is shown to have a maximum
    stretch: tuple[float, float] | None = None  # of a chain: see `Transfer`

    @classmethod
    def of(cls, model: Exact, paths: list[bool]) -> "Curvatures":
        if model.system.discrete_time:
            return cls(0.0, 0.0, stretch=_stretch(model, paths))
        b, timed = model.drift, [model.t]
        with model.checking("gradient drift"):
            slope = model.jacobian(b)
            bend = model.precision @ slope
            if any(u - v and u.expanded() - v.expanded() for u, v in zip(bend.flat, bend.T.flat, strict=True)):
                raise Unprovable("the drift is not the noise's covariance times a gradient")
        with model.checking("smooth potential"):
            hessian = model.hessian((b @ model.precision @ b + np.trace(slope)) / 2)
            hessian = hessian + each(lambda u: u.derivative(model.t), bend)
        if any(paths):
            with model.checking("linear continuous observation"):
                hessian = hessian + _path_information(model, paths)
        model.varies |= any(u.depends(timed) for u in (*b, *hessian.flat))
        potential, drift = model.curvature(hessian), model.curvature(-bend, 0.0)
        bounded = drift >= 0 and not model.varies and _vanishes(model)
        concave = "log φ is concave" if drift >= 0 else f"not shown: the curvature of -log φ is only above {drift:.6g}"
        shown = {True: "holds", False: "log φ is concave, but φ is not shown to be bounded and constant in time"}
        model.checks["A.1"] = shown[bounded] if drift >= 0 else concave
        model.checks["A.2"] = f"{'holds' if potential > 0 else 'not shown'}: κ² ≥ {2 * potential:.9g}"
        return cls(potential, drift, bounded)

    def require_finite(self) -> None:
        if self.drift == -math.inf:
            raise Unprovable("A.1 fails: no bound could be proven on how fast the drift pushes states apart")
        if self.potential == -math.inf:
            raise Unprovable("A.2 fails: no lower bound could be proven on the Hessian of W")


def _stretch(model: Exact, paths: list[bool]) -> tuple[float, float]:
    if any(paths):
        raise Unprovable("a chain is observed continuously")
    A = model.jacobian(model.drift)
    square = A.T @ model.precision @ A
    return max(model.curvature(square), 0) ** 0.5, max(-model.curvature(-square), 0) ** 0.5


def _path_information(model: Exact, paths: list[bool]) -> Any:
    """Gᵀ R⁻¹ G, from the paths that have no holes."""
    total: Any = 0
    for (_, law), y, path in zip(model.system.observations, _readings(model), paths, strict=True):
        if path:
            h, R = model.read(lambda *args, law=law: (law(*args).rate, law(*args).cov))
            G = model.jacobian(h)
            if any(u.depends(model.z) for u in (*G.flat, *R.flat)):
                raise Unprovable("a continuous observation is not linear in the state")
            if not np.isnan(y if model.schedule.rows is None else y[~model.schedule.rows.starts_series]).any():
                total = total + G.T @ inverse(*factorise(R)) @ G
    return total


def _vanishes(model: Exact) -> bool:
    """Whether the drift has a zero: at the origin, as a linear map, or within a cube that it points into (Miranda)."""
    b, zeros = model.drift, dict.fromkeys(model.z, 0)
    level, slope = each(lambda u: u.substitute(zeros), b), model.jacobian(b)
    if not any(level):
        return True
    if all(u.constant is not None for u in (*level, *slope.flat)):
        F, both = (each(lambda u: u.constant, a).astype(float) for a in (slope, np.column_stack([slope, level])))
        return np.linalg.matrix_rank(F) == np.linalg.matrix_rank(both)
    for radius in (1e1, 1e4, 1e12):
        cube = {z: Variable(z.name, -radius, radius) for z in model.z}
        faces = (
            (-side * u).substitute(cube | {z: side * radius})
            for u, z in zip(b, model.z, strict=True)
            for side in (-1, 1)
        )
        if all(least(face).bound >= 0 for face in faces):
            return True
    return False


def information(model: Exact, paths: list[bool]) -> np.ndarray:
    """For each row, a lower bound on the curvature of minus the log-likelihood of its discrete readings."""
    readings = _readings(model)
    hessians, seen, total = [], [], np.zeros(len(readings[0]) if readings else 1)
    for (columns, law), y, path in zip(model.system.observations, readings, paths, strict=True):
        if path or np.isnan(y).all():
            continue
        with model.checking(name := f"likelihood of {', '.join(columns)}"):
            # A bound for all possible readings is the better result. Failing that, for those in the table's range.
            for values in (None, y) if model.schedule.given else (None,):
                hessian = likelihoods.hessian(model, law, columns, values, partial=np.isnan(y).mean(1) % 1 > 0)
                if (J := model.curvature(hessian)) > -math.inf:
                    break
            if -math.inf == J or J < 0 and model.system.discrete_time:
                raise Unprovable(f"the likelihood of {', '.join(columns)} is not shown to be log-concave")
        within = " for readings within the table's range" * (values is not None)
        model.checks[name] = (
            f"{'log-concave' if J >= 0 else 'not shown to be log-concave'}: curvature ≥ {J:.6g}{within}"
        )
        hessians.append(hessian)
        seen.append(~np.isnan(y).any(1))
        total += J * seen[-1]
    if len(hessians) > 1:
        total = np.where(np.all(seen, 0), np.maximum(total, model.curvature(sum(hessians))), total)  # type: ignore[arg-type]
    return total


def _readings(model: Exact) -> list[np.ndarray]:
    """Each observation's columns of the schedule."""
    rows, sizes = model.schedule.rows, [len(columns) for columns, _ in model.system.observations]
    y = np.ones((1, sum(sizes))) if rows is None else rows.y
    return np.split(y, list(accumulate(sizes)), 1)[:-1]
