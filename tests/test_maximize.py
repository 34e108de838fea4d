"""Annealed selection on functions whose maxima are known."""

import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import zakai as zk
from zakai.cli.process import run
from zakai.selection import maximize

BOX = [(-5, 5)] * 6


def ripples(x, turn, shift):
    z = turn @ (x - shift)
    return (10 * jnp.cos(2 * jnp.pi * z) - 10 - z**2).sum()


def problem(seed):
    return stats.ortho_group.rvs(6, random_state=seed), np.random.default_rng(seed).uniform(-4, 4, 6)


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_the_highest_of_a_million_peaks(seed):
    best = maximize(ripples, BOX, problem(seed), seed=seed)
    assert_allclose(best.x, problem(seed)[1], atol=1e-6)
    assert best.success and best.value == best.fun == best["value"] == pytest.approx(0, abs=1e-10)


def test_the_seed_the_target_and_the_budget():
    whole, again = (maximize(ripples, BOX, problem(0)) for _ in range(2))
    assert (whole.x == again.x).all()
    early, short = (
        maximize(ripples, BOX, problem(0), target=-20),
        maximize(ripples, BOX, problem(0), max_evaluations=900),
    )
    assert early.success and early.value >= -20 and early.nfev < whole.nfev / 10
    assert not short.success and short.nfev <= 900


def test_a_plain_python_function_with_a_kink_a_hole_and_its_maximum_on_the_edge():
    seen = []

    def fitness(x):
        seen.append([float(x[0]), float(x[1])])
        return math.nan if x[0] < 0 else x[1] - abs(x[0] - 1.25) + math.cos(9 * (x[0] - 1.25))

    best = maximize(fitness, [(-3, 3), (0, 2)], max_evaluations=5000)
    assert_allclose([*best.x, best.value], [1.25, 2, 3], atol=1e-8)
    assert best.nfev == len(seen) and (np.abs(np.array(seen) - [0, 1]) <= [3, 1]).all()


@pytest.mark.slow
def test_a_schedule_of_the_users():
    best = maximize(
        lambda x: 1e-9 * (jnp.cos(5 * x[0]) - x[0] ** 2 / 50), [(-9, 30)], schedule=np.geomspace(1e8, 1e12, 50)
    )
    assert best.success and abs(best.x[0]) < 1e-6


@pytest.mark.slow
def test_a_changed_variable_is_seen_though_it_moves_only_one_peak():
    def fitness(x):
        return jnp.maximum(0, 1 - 40 * abs(x[0] - peak))

    for peak in (0.4, 0.9):
        assert maximize(fitness, [(0, 1)]).x == pytest.approx(peak)


@pytest.mark.parametrize(
    "given, words",
    [
        (dict(bounds=[(0, np.inf)]), "finite"),
        (dict(bounds=[(1, 1)]), "low < high"),
        (dict(bounds=[1, 2, 3]), "pair"),
        (dict(fitness=lambda x: x), "one real number"),
        (dict(fitness=lambda x: x[2]), "IndexError"),
        (dict(schedule=[2, 1]), "never falls"),
        (dict(seed=-1), "whole number"),
    ],
)
def test_bad_input_is_refused(given, words):
    with pytest.raises(zk.InputError, match=words):
        maximize(**(dict(fitness=lambda x: x[0], bounds=[(0, 1)] * 2) | given))


def test_the_command(capsys):
    assert run(["maximize", "-(a-1)^2 + cos(7*(a-1))", "--bounds", "a=-pi,9", "--target", "0.999999", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["x"]["a"] == pytest.approx(1, abs=1e-3)
    assert run(["maximize", "x", "--bounds", "2,1"]) == 2
    assert "the lower first" in capsys.readouterr().err
