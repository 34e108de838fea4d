"""Formulas mean what mathematics says, and nothing else gets through."""

import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import zakai as zk
from zakai.model.formulas import Vocabulary
from zakai.model.functions import FUNCTIONS


def value(text, x=2.0, **parameters):
    return Vocabulary(["x"], list(parameters)).compile(text)([x], 0.5, parameters)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + x^2 * 3", 13),
        ("-x^2", -4),
        ("x^-1 + 2**x^2", 16.5),
        ("(-x)^3", -8),
        ("1/x/4 - t - -1", 0.625),
        ("007 + .5e1 + 1.", 13),
        ("(x > 1) + (x > 1) - (x == 3)", 2),
        ("where(0 < x <= 1, 10, 20)", 20),
        ("min(x, 5, 1.5) + max(x, -inf)", 3.5),
        ("cos(pi)\n + x", 1),
    ],
)
def test_arithmetic(text, expected):
    assert value(text) == expected
    assert jax.jit(lambda x: value(text, x))(2.0) == expected


def test_every_function_agrees_with_math_on_the_host_and_traced():
    own = {
        "abs": abs,
        "sign": lambda x: 1,
        "logistic": lambda x: 1 / (1 + math.exp(-x)),
        "softplus": lambda x: math.log1p(math.exp(x)),
    }
    texts = {"atan2(x, -1)": math.atan2(0.3, -1)}
    for name in sorted(FUNCTIONS.keys() - {"where", "min", "max", "atan2", "arctan2"}):
        shift = int(name in ("acosh", "arccosh"))
        texts[f"{name}(x + {shift})"] = (own.get(name) or getattr(math, name.replace("arc", "a")))(0.3 + shift)

    with jax.enable_x64(True):
        traced = jax.jit(lambda x: [value(text, x) for text in texts])(0.3)

    assert_allclose([value(text, 0.3) for text in texts], list(texts.values()), rtol=1e-14)
    assert_allclose(traced, list(texts.values()), rtol=1e-14)


def test_any_name_is_the_users():
    names = {"lambda": 1, "if": 2, "I": 4, "θ": 8, "\u00b5": 16, "\u03bc": 32, "None": 64, "_": 128}
    assert value(" + ".join(names), **names) == 255


def test_whole_powers_stay_whole():
    assert "integer_pow" in str(jax.make_jaxpr(lambda x: value("x^(1 + 2.0)", x))(2.0))


def test_a_long_sum():
    assert value(" + ".join(["1.5*x"] * 1000)) == 3000


def test_a_chain_of_definitions_takes_linear_time():
    vocabulary = Vocabulary(["d0"])
    for i in range(2000):
        vocabulary.define(f"d{i + 1}", f"(d{i} + d{i}) / 2 + 1")
    assert vocabulary.compile("d2000")([1.0], 0, {}) == 2001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sigm * x", "unknown name 'sigm'. Did you mean 'sigma'"),
        ("sqr(x)", "unknown function 'sqr'. Did you mean 'sqrt'"),
        ("normal(x, 1)", "Did you mean 'Normal'"),
        ("2x", r"operator is missing before 'x'[\s\S]*character 2"),
        ("sigma(x + 1)", "not a function"),
        ("(x + 1", "never closed"),
        ("x + 1)", "no opening bracket"),
        ("x +", "missing after"),
        ("x // 2", "missing before"),
        (" ", "empty"),
        ("x, 1", "one value"),
        ("1 + ()", "one value"),
        ("exp", "needs its arguments"),
        ("exp(x, 1)", "takes 1 argument, not 2"),
        ("max(x)", "at least 2"),
        ("Normal(x)", r"Normal\(mean, sd\) takes 2"),
        ("Normal(x, sd=1)", "without names"),
        ("Normal(x, 1) + 1", "a number is needed here, not a law"),
        ("Mixture(1, x)", "a law is needed here"),
        ("MultiNormal([x], [1])", "a matrix is needed here"),
        ("MultiNormal([0, 0], [[1, 0], [1]])", "equally long"),
        ("Uniform(2, 1)", "not below its high"),
        ("__import__('os')", "not allowed"),
        ("x.real", "no attributes"),
        ("x[0]", "no indexing"),
        ("x if x else 1", "operator is missing"),
        ("9**9**9", "too large"),
        ("1e999", "too large"),
        ("sqrt(-1)", "not a number"),
        pytest.param("(" * 9000 + "x" + ")" * 9000, "nested", id="nested"),
        pytest.param("-" * 19000 + "x", "too many operations", id="signs"),
        pytest.param("x+" * 20000 + "x", "limit", id="long"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(zk.ModelError, match=message) as caught:
        value(text, sigma=1.0)
    assert len(str(caught.value)) < 300


def test_random_text_is_a_formula_or_a_model_error():
    rng = np.random.default_rng(0)
    words = [*"xxx12()()[],,+-*/^<", "**", "==", "exp(", "Normal(", "where(", "Mixture(", "inf", "[]", " "]
    accepted = 0
    for _ in range(5000):
        try:
            value("".join(rng.choice(words, rng.integers(1, 8))))
            accepted += 1
        except zk.ModelError:
            pass
    assert accepted > 100
