"""A whole method in one file, as docs/contributing.md describes it: evenly spaced nodes for a chain with one state."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import Array

import zakai as zk
from zakai.core.adapt import Refinement, adapt
from zakai.core.checkpoint import on_nodes, weighted
from zakai.core.kernel import Resumable, StepInfo
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.solver import Solver
from zakai.laws import Normal
from zakai.laws.on_grid.law import Atoms
from zakai.model.system import System
from zakai.model.terms import MarkovChain, Term
from zakai.solvers import SOLVERS


class Snapshot(NamedTuple):
    masses: Array
    loglik: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class EvenNodes(Resumable):
    """The state is the mass at each node."""

    x: Array  # (nodes, 1)

    def init(self, step):
        (prior,) = self.fk.initial(step)
        return jax.nn.softmax(prior.logpdf(self.x[:, 0]))

    def predict(self, masses, step):
        def chances(x):
            (law,) = self.fk.transition(step).laws(x)
            return jax.nn.softmax(law.logpdf(self.x[:, 0]))

        return jnp.where(self.fk.moves(step), masses @ jax.vmap(chances)(self.x), masses)

    def update(self, masses, step):
        joint = masses * jnp.exp(jax.vmap(partial(self.fk.log_potential, step))(self.x))
        return joint / joint.sum(), Snapshot(joint / joint.sum(), jnp.log(joint.sum()))

    def info(self, snapshot, step):
        mean = snapshot.masses @ self.x
        return StepInfo(snapshot.loglik, mean, jnp.sqrt(snapshot.masses @ (self.x - mean) ** 2))

    def law(self, snapshot):
        return Atoms(np.asarray(self.x)[:, 0], snapshot.masses)

    def export(self, masses):
        return on_nodes(np.asarray(self.x), masses)

    def restore(self, masses, checkpoint):
        x, weights = weighted(checkpoint)
        density = np.interp(self.x[:, 0], x[:, 0], weights)
        return density / density.sum()


@dataclass
class Doubling(Refinement):
    """A resolution is a number of nodes, which is checked against half as many."""

    problem: Problem
    reach: float

    budget = 256

    def first(self):
        return 16

    def solve(self, nodes):
        grids = (np.linspace(-self.reach, self.reach, count)[:, None] for count in (nodes, nodes // 2))
        runs = tuple(self.problem.run(EvenNodes(fk=self.problem.fk, x=x), self.problem.table.rows) for x in grids)
        plan = Plan(runs, value=(1, 0), checks=[(1, -1)])
        return Solution(plan, plan.estimate(self.problem.params), f"{nodes} nodes are too few.")

    def refine(self, nodes, solution):
        return 2 * nodes

    def work(self, nodes):
        return nodes


@dataclass(frozen=True, kw_only=True)
class Toy(Solver):
    reach: float = 10.0

    name = "toy"
    title = "toy filter"
    terms = (MarkovChain,)

    def solutions(self, problem):
        return adapt(Doubling(problem, self.reach))


COMMON = {"prior": Normal(0.0, 1.0), "observations": {"y": lambda x, t, p: Normal(x[0], 0.8)}}
CHAIN = zk.Model(
    "x", parameters={"a": zk.Parameter(0.6, -1, 1)}, next=lambda x, t, p: Normal(p.a * x[0], 0.7), **COMMON
)
DATA = {"t": np.arange(30.0), "y": np.sin(np.arange(30) / 2) + np.random.default_rng(0).normal(0, 0.5, 30)}


def test_it_filters_to_the_tolerance():
    found, exact = zk.filter(CHAIN, DATA, method=Toy(), tol=1e-8), zk.filter(CHAIN, DATA)

    assert (found.method, exact.method) == ("toy", "kalman")
    assert abs(found.loglik - exact.loglik) < 1e-8 and found.loglik_error < 1e-8
    np.testing.assert_allclose([found.mean, found.sd], [exact.mean, exact.sd], atol=1e-8)
    assert found.law(7).mean == pytest.approx(exact.mean[7, 0]) and "toy" in repr(found)


def test_it_stops_at_its_budget_and_says_why():
    with pytest.raises(zk.AccuracyError, match="256 nodes are too few"):
        zk.filter(CHAIN, DATA, method=Toy(reach=200), tol=1e-8)


def test_its_likelihood_has_the_exact_value_and_slope():
    found, exact = zk.likelihood(CHAIN, DATA, method=Toy()), zk.likelihood(CHAIN, DATA)

    assert found({"a": 0.3}) == pytest.approx(exact({"a": 0.3}), abs=1e-6)
    with jax.enable_x64(True):
        assert float(jax.grad(found)({"a": 0.5})["a"]) == pytest.approx(
            float(jax.grad(exact)({"a": 0.5})["a"]), abs=1e-6
        )


def test_it_fits():
    found, exact = zk.fit(CHAIN, DATA, method=Toy()), zk.fit(CHAIN, DATA)

    assert found.method == "toy" and found.loglik == pytest.approx(exact.loglik, abs=1e-4)
    assert found.model.values["a"] == pytest.approx(exact.model.values["a"], abs=1e-3)


def test_it_streams_and_resumes(tmp_path):
    exact, rows = zk.filter(CHAIN, DATA), [{"t": t, "y": y} for t, y in zip(*DATA.values(), strict=True)]
    for part in (rows[:20], rows[20:]):
        stream = zk.Stream(CHAIN, tmp_path / "toy.state", method=Toy(), history=4)
        updates = [stream.update(row) for row in part]
        stream.save()

    assert updates[-1].method == "toy" and updates[-1].loglik == pytest.approx(exact.loglik, abs=1e-6)
    np.testing.assert_allclose([update.mean for update in updates], exact.mean[20:], atol=1e-6)


def test_it_forecasts_and_diagnoses():
    found, exact = zk.forecast(CHAIN, DATA, steps=3, method=Toy()), zk.forecast(CHAIN, DATA, steps=3)
    np.testing.assert_allclose(found.observation_sd, exact.observation_sd, atol=1e-6)
    np.testing.assert_allclose(zk.diagnose(CHAIN, DATA, method=Toy()).pit, zk.diagnose(CHAIN, DATA).pit, atol=1e-6)


def test_it_has_a_report_and_serves_as_its_reference():
    report = zk.report(CHAIN, DATA, method=Toy(), skip="fit")

    assert report.check.reference == "toy" and report.check.mean_error < 1e-5  # the extended filter is exact here
    assert "cannot smooth" in report.omitted["smooth"] and "toy filter" in report.omitted["stability"]
    assert "The reference is the toy filter" in report.html
    with pytest.raises(zk.InputError, match="toy filter controls its own error"):
        zk.check(CHAIN, DATA, method=Toy())


def test_it_refuses_a_term_that_it_does_not_list():
    with pytest.raises(zk.ModelError, match="toy filter cannot take a model that has a diffusion"):
        zk.filter(zk.Model("x", diffusion=1.0, **COMMON), DATA, method=Toy())


def test_it_refuses_what_its_kernel_cannot_do():
    with pytest.raises(zk.InputError, match="cannot smooth"):
        zk.smooth(CHAIN, DATA, method=Toy())
    with pytest.raises(zk.InputError, match="cannot apply after_row"):
        zk.filter(CHAIN.with_equations(after_row=lambda x, t, p: 0 * x), DATA, method=Toy())


class Jumps(Term):
    title = "jumps"

    def coefficients(self, x, t, values):
        return []

    def local_moments(self, x, t, values):
        return jnp.zeros(1), jnp.ones((1, 1))


class WithJumps(System):
    @property
    def terms(self):
        return *super().terms, Jumps()


@pytest.mark.parametrize("method", ["auto", *SOLVERS])
def test_no_solver_ignores_a_new_kind_of_term(method):
    linear = zk.Model("x", drift=lambda x, t, p: -x, diffusion=1.0, **COMMON)
    fields = {name: getattr(linear.system, name) for name in System.__match_args__}

    with pytest.raises(zk.ModelError, match="cannot take a model that has jumps"):
        zk.filter(linear.with_system(WithJumps(**fields)), DATA, method=method)
