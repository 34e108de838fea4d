"""Typeset equations say what the model file says."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import zakai as zk
from zakai.io.variants import changed
from zakai.model.formulas import Vocabulary
from zakai.model.typeset import Formula, finish, symbols
from zakai.model.written import Written

VALUES = {"a": 1.3, "b": 0.7, "rate": 2.1}


def read(markup):
    """MathML as a reader takes it, in Python: only its own brackets and its layout group anything."""

    def text(node):
        parts = [text(child) for child in node]
        if node.tag in ("mfrac", "msup"):
            # A power applies to the last thing before it, so a base that lacks its brackets would show here.
            return f"(({parts[0]})/({parts[1]}))" if node.tag == "mfrac" else f"{parts[0]}**({parts[1]})"
        forms = {"msqrt": "sqrt({})", "mspace": "*", "mtable": "<{}>", "mtr": "{};", "mtd": "{}|"}
        return forms.get(node.tag, "{}").format(node.text or "".join(parts))

    plain = text(ElementTree.fromstring(f"<p>{markup.replace('<wbr>', '')}</p>"))
    return plain.translate(str.maketrans("−⋅×\u00a0", "-** "))


def random_formula(rng, depth):
    if not depth or rng.random() < 0.15:
        return str(rng.choice([*VALUES, "2", "0.5", "3e-1", "1e+0"]))
    a, b = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    forms = (
        "({}+{})",
        "({}-{})",
        "({}*{})",
        "({}/{})",
        "({}^2)",
        "(-{})",
        "{}-{}",
        "{}*{}",
        "sin({})",
        "sqrt(1+({})^2)",
        "(b^{})",
    )
    return str(rng.choice(forms)).format(a, b)


def test_brackets_keep_the_value():
    rng, vocabulary, compared = np.random.default_rng(0), Vocabulary([], list(VALUES)), 0
    for _ in range(400):
        text = random_formula(rng, 4)
        try:
            shown = eval(read(finish(Formula(text, {}).whole.markup)), {"sin": math.sin, "sqrt": math.sqrt, **VALUES})
        except ArithmeticError:
            continue
        assert shown == pytest.approx(float(vocabulary.compile(text)(None, 0.0, VALUES)), rel=1e-7, abs=1e-9), text
        compared += 1
    assert compared > 300


def test_a_formula_too_deep_to_set_is_shown_as_typed():
    text = "+".join(["a"] * 400)
    assert read(finish(Formula(text, {}).whole.markup)) == text


def test_two_names_never_look_alike():
    found = symbols(["sigma", "σ", "x1", "x_1", "beta_2", "mu"])
    assert len(set(found.values())) == 6
    assert (read(found["beta_2"]), read(found["mu"])) == ("β2", "μ")


def equations(tmp_path, text):
    (tmp_path / "model.toml").write_text(text, encoding="utf-8")
    model = zk.load_model(tmp_path / "model.toml")
    (tmp_path / "model.toml").unlink()
    return model, {heading: list(map(read, lines)) for heading, lines in Written(model).groups().items()}


def test_an_sde_has_its_noises_jumps_and_ranges(tmp_path):
    model, found = equations(
        tmp_path,
        """
        parameters = { k = 2.0 }
        definitions = { pull = "where(x > 1, k, 0)", noisy = "Normal(0, k)" }
        states.x = { drift = "v - pull", prior = 1, min = 0, after_row = "x + 1" }
        states.v = { drift = "-v", diffusion = { wind = "-k", sea = 1 }, prior = "noisy" }
        observations = { y = "Integrated(x^3, 0.5)", "e, n" = "MultiNormal([x, v], [[1, 0], [0, k]])" }
        """,
    )
    assert found == {
        "Dynamics": ["dx=(v-pull)*dt", "dv=-v*dt-k*dBwind+dBsea"],
        "After each row": ["x←x+1"],
        "Observations": ["dy=x**(3)*dt+0.5*dVy", "(e,n)∼MultiNormal([<x|;v|;>],[<1|0|;0|k|;>])"],
        "Prior": ["x=1", "v∼noisy"],
        "Definitions": ["pull={<k|if x>1|;0|otherwise|;>", "noisy=Normal(0,k)"],
        "Range": ["x≥0"],
    }
    assert "<mtable>" in model.with_parameters(k=3)._repr_html_()
    # The file's formulas are no longer those of this model.
    assert "cannot be shown" in changed(model, {"drift": {"v": "-2 * v"}})._repr_html_()


def test_a_chain_and_a_hostile_column(tmp_path):
    model, found = equations(
        tmp_path,
        """
        states.n = { next = "Poisson(1 + n/2)", prior = "Poisson(2)" }
        observations."<script>$x$</script>" = "Binomial(n, 0.5)"
        """,
    )
    assert found["At the next row"] == ["n′∼Poisson(1+((n)/(2)))"]
    assert found["Observations"] == ["<script>$x$</script>∼Binomial(n,0.5)"]
    assert not re.search("<script", model._repr_html_())
