"""Model files, and the checks of a model against its data."""

import datetime

import numpy as np
import pytest
from numpy.testing import assert_allclose

import zakai as zk
from zakai.model.table import Steps, Table
from zakai.model.validation import check, explain

FULL = """
[data]
time = "date"
unit = "day"
start = 2024-01-31
inputs = ["dose"]
series = "subject"
[parameters]
lambda = 2
K = { value = 5, min = 0, max = "4*pi", fixed = true, prior = "Gamma(2, 1)" }
[definitions]
rate = "lambda * S"
twice = "2 * rate"
[states.S]
drift = "-twice + t"
diffusion = { w = "-rate" }
prior = "dose"
min = 0
max = "K"
[states.I]
diffusion = { w = "rate", own = 3 }
prior = "Normal(S, 1)"
after_row = "I + dose"
[observations]
count = "Poisson(I)"
"east, north" = "MultiNormal([S, I], [[1, 0], [0, K]])"
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "m.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return zk.load_model(path)

    return load


def small(state='prior = "Normal(0, 1)"', law="Normal(x, 1)", head=""):
    return f'{head}\n[states.x]\n{state}\n[observations]\ny = "{law}"'


def chain(first, step, count):
    """Definitions d0, d1, ..., each of which is `step` with the one before in place of D."""
    lines = (f'd{i + 1} = "{step}"'.replace("D", f"d{i}") for i in range(count))
    return "\n".join(["[definitions]", f'd0 = "{first}"', *lines])


def table(y, u=None):
    """Rows at t = 0, 1, ..., with the input u."""
    i, y = np.arange(len(y)), np.reshape(y, (len(y), -1)).astype(float)
    inputs = np.zeros((len(y), 0)) if u is None else np.reshape(u, (-1, 1)).astype(float)
    rows = Steps(1.0 * i, 1.0 * (i > 0), i == 0, i == 0, i >= 0, y, inputs, inputs[np.maximum(i - 1, 0)])
    return Table(source="d.csv", rows=rows, time_name="t", times=rows.t, numbers=i + 1)


@pytest.mark.parametrize("content", [FULL, "\ufeff" + FULL.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_every_key(load, content):
    model = load(content)
    system, at = model.system, (np.array([1.0, 4.0]), 0.5, {**model.values, "dose": 3.0})
    bound = model.parameters["K"]

    assert model.layout == zk.Layout("date", "day", None, datetime.date(2024, 1, 31), ("dose",), "subject")
    assert (bound.value, bound.min, bound.max, bound.fixed, bound.prior.mean) == (5, 0, 4 * np.pi, True, 2)
    assert (system.states, system.columns, model.structural) == (("S", "I"), ("count", "east", "north"), ("K",))
    assert_allclose(system.drift(*at), [-3.5, 0])
    assert_allclose(system.diffusion(*at), [[-2, 0], [2, 3]])
    assert_allclose(system.after_row(*at), [1, 7])
    assert repr(system.prior(*at)) == "(Point(3.0), Normal(1.0, 1.0))"
    assert repr(system.observations[1].law(*at)) == "MultiNormal([1.0, 4.0], [[1.0, 0.0], [0.0, 5.0]])"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (b"\xff\xfe\x00", "UTF-8"),
        pytest.param("#" * 1_000_001, "at most", id="large"),
        pytest.param("a = " + "[" * 10_000, "nested", id="nested"),
        pytest.param("a" + ".a" * 400_000 + " = 1", "nested", id="dotted"),
        pytest.param("[states]\n" + "".join(f"x{i}.prior = 0\n" for i in range(1001)), "at most 1,000", id="states"),
        pytest.param(small(head=chain("Normal(x, 1)", "Mixture(1, D, 1, D)", 40)), "more than 500 laws", id="doubling"),
        pytest.param(
            small(head=chain("x", "D" + "+x" * 999, 60), state='prior = 0\ndrift = "d60"\ndiffusion = "d60"'),
            "more than 200,000 terms",
            id="shared",
        ),
        ("[data]\ntime\u00a0= 't'", r"line 2.*time\\xa0="),
        (small(head="[data]\ndecimal = ';'"), "decimal must be"),
        ("t,y\n0,1", "not valid TOML.*line 1"),
        ("[state.x]", "Did you mean 'states'"),
        ("[parameters]\na = 1", "at least one state"),
        ("[states]\nx = 1", "states.x: a table is needed"),
        (small('prior = 0\ndifusion = "1"'), "states.x: unknown key 'difusion'. Did you mean 'diffusion'"),
        (small('drift = "1"'), "needs a prior"),
        (small("prior = true"), "states.x.prior: a number or a formula"),
        (small('prior = "Normal(x, 1)"'), "only the states above"),
        (small('prior = 0\ndrift = "2x"'), "states.x.drift: an operator is missing"),
        (small('prior = 0\ndrift = "Normal(0, 1)"'), "a number is needed"),
        (small('prior = 0\ndrift = 1\nnext = "x"'), "not both"),
        (small('prior = 0\nmin = "t"'), "only parameters"),
        (small("prior = 0\nmin = 2\nmax = 1"), "must be below max"),
        (small("prior = 0\nperiod = 0"), "period must be positive"),
        (small(law="x"), "observations.y: a law is needed"),
        (small(law="MultiNormal([x, x], [[1]])"), "n by n"),
        (small(head="[data]\nunit = 'days'"), "Did you mean 'day'"),
        (small(head="[data]\ninput = ['u']"), "Did you mean 'inputs'"),
        (small(head="[data]\ntime = 'y'"), "both the time column and an observed column"),
        (small(head="[data]\ninputs = ['u (mg)']"), "cannot name an input"),
        (small(head="[parameters]\nx = 1"), "both a state and a parameter"),
        (small(head="[parameters]\npi = 3"), "both a constant and a parameter"),
        (small(head="[parameters]\na = nan"), "finite"),
        (small(head="[parameters]\na = { min = 0 }"), "needs a value"),
        (small(head="[parameters]\na = { value = 1, fix = true }"), "Did you mean 'fixed'"),
        (small(head="[parameters]\na = { value = 1, min = 2, max = 0 }"), "above max"),
        (small(head="[parameters]\na = { value = 1, prior = 'Normal(x, 1)' }"), "only constants"),
        (small(head="[definitions]\na = 'b'\nb = 'a'"), "definitions.a: unknown name 'b'"),
    ],
)
def test_bad_files(load, content, message):
    with pytest.raises(zk.ModelError, match=f"m.toml.*{message}"):
        load(content)


@pytest.mark.parametrize("step", ["sin(D) + cos(D)", "0.7 * D * D"])
def test_a_proof_gives_up_on_definitions_that_double(load, step):
    model = load(small('prior = 0\ndiffusion = 1\ndrift = "d60"', head=chain("x", step, 60)))
    assert zk.stability(model, every=1).guaranteed_rate is None


@pytest.mark.parametrize("shared", [False, True])
def test_the_diffusion_of_many_states(load, shared):
    loads = [f'{{ w{i % 2} = "{i} * s" }}' if shared else f'"{i} * s"' for i in range(40)]
    states = "".join(f"[states.x{i}]\nprior = 0\ndiffusion = {text}\n" for i, text in enumerate(loads))
    model = load(f"[parameters]\ns = '1/2'\n{states}")
    matrix = np.eye(2)[np.arange(40) % 2] if shared else np.eye(40)
    assert_allclose(model.system.diffusion(np.zeros(40), 0.0, model.values), matrix * np.arange(40)[:, None] / 2)


def test_a_missing_file(tmp_path):
    with pytest.raises(zk.ModelError, match="none.toml: cannot read"):
        zk.load_model(tmp_path / "none.toml")


HEAD = "[data]\ninputs = ['u']\n[parameters]\ns = -1"


@pytest.mark.parametrize(
    ("law", "y", "message"),
    [
        ("Poisson(exp(x))", [1, -1], "row 2, column 'y': -1 is negative"),
        ("Poisson(exp(x))", [2.5, -1], "row 1, column 'y': 2.5 is not a whole number"),
        ("Binomial(u, logistic(x))", [3, 3], "row 2.*more than the number of trials"),
        ("Bernoulli(logistic(x))", [1, 2], "row 2"),
        ("LogNormal(x, 1)", [1, 0], "row 2.*not positive"),
        ("Uniform(0, x)", [1, -1], "row 2.*below"),
        ("Mixture(1, Poisson(0), 1, Poisson(x))", [0, 0.5], "row 2.*none of the laws"),
        ("Censored(Poisson(x), 0, 5)", [-1, 2.5], "row 2.*whole"),
    ],
)
def test_data_that_cannot_occur(load, law, y, message):
    with pytest.raises(zk.DataError, match=f"d.csv, {message}"):
        check(load(small(law=law, head=HEAD)), table(y, u=[3, 2]))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"law": "Normal(x, s)"}, "observations.y: the sd of Normal is not positive$"),
        ({"law": "Normal(x, 0)"}, "the sd of Normal is not positive$"),
        ({"law": "Normal(x, sqrt(s))"}, "the sd of Normal is not a number"),
        ({"law": "Normal(x, u - 2)"}, "not positive at d.csv, row 2"),
        ({"law": "Binomial(u / 2, x)"}, "the n of Binomial.*row 1"),
        ({"state": "prior = 'Uniform(0, s)'"}, "states.x.prior: the low of Uniform"),
        ({"state": "prior = 's'\nmin = 0"}, r"the known start -1 is outside the range of x, \[0, inf\]"),
        ({"state": "prior = 'u'\nmax = 1"}, "the known start 3 is outside"),
        ({"state": "prior = 'Gamma(1, 1)'\nmax = 0"}, "all of its mass is outside"),
        ({"state": "prior = 0\nnext = 'Normal(x, s)'"}, "states.x.next: the sd"),
    ],
)
def test_arguments_that_are_wrong_at_any_state(load, parts, message):
    with pytest.raises(zk.ModelError, match=f"m.toml.*{message}"):
        check(load(small(**parts, head=HEAD)), table([1, 1], u=[3, 2]))


@pytest.mark.parametrize(
    "parts",
    [
        {"law": "Normal(x, u - 2)"},  # the row where the sd is 0 has no observation
        {"law": "Normal(x, where(x > 0, 1, -1))"},
        {"law": "Uniform(where(x > 0, 0, 5), where(x > 0, 2, 6))"},
        {"state": "prior = 0\nmin = 0"},
    ],
)
def test_what_may_be_right_is_let_through(load, parts):
    check(load(small(**parts, head=HEAD)), table([1, np.nan], u=[3, 2]))


def test_check_finds_one_row_among_many(load):
    model, u = load(FULL.replace("[0, K]", "[0, dose]")), np.ones(10_000)
    check(model, table(np.ones((10_000, 3)), u))
    u[9000] = 0
    with pytest.raises(zk.ModelError, match="not positive definite at d.csv, row 9001"):
        check(model, table(np.ones((10_000, 3)), u))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"law": "Poisson(x)"}, "the mean of Poisson in observations.y is negative at x = -0.3"),
        ({"law": "Normal(log(x), 1)"}, "the mean of Normal in observations.y is not a number at x = -0.3"),
        ({"state": "prior = 1\ndiffusion = 'sqrt(x)'"}, "the diffusion of x is not a number at x = -0.3"),
        (
            {"state": "prior = 1\nnext = 'Normal(0, x)'"},
            "the sd of Normal in states.x.next is not positive at x = -0.3",
        ),
        ({}, None),
    ],
)
def test_explain(load, parts, message):
    assert explain(load(small(**parts)), table([1, 1]), 1, [-0.3]) == message
