"""A model as its reader would write it: equations if it came from a file, and otherwise what is known of it."""

import ast
import inspect
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.model import continuous_observation
from zakai.model.functions import LAWS
from zakai.model.typeset import (
    BREAK,
    MINUS,
    SIGNED,
    THIN,
    Formula,
    Typeset,
    element,
    fenced,
    finish,
    infix,
    listed,
    plain,
    symbols,
)
from zakai.numerics.precision import float64

if TYPE_CHECKING:
    from zakai.model.model import Model

MOST_LINES = 40
_FONTS = '"Latin Modern Math", "STIX Two Math", "Cambria Math", "DejaVu Math TeX Gyre", math, serif'
_D = '<mi mathvariant="normal">d</mi>'


class Written:
    """Each line is HTML, in which the user's text is escaped."""

    def __init__(self, model: "Model") -> None:
        self.model, self.document = model, model.system.document
        self.definitions = self.document.get("definitions", {})
        system = model.system
        self.symbols = symbols([*system.states, *model.parameters, *system.inputs, *system.columns, *self.definitions])
        self._laws = set(LAWS)  # and the definitions that are laws
        self._called: dict[str, None] = {}

    def symbol(self, name: str) -> str:
        return finish(self.symbols[name])

    @float64
    def groups(self) -> dict[str, list[str]]:
        """Lines by heading."""
        found = self._equations() if self.document else self._description()
        found["Range"] = self._ranges()
        return {
            heading: lines[:MOST_LINES] + [f"and {len(lines) - MOST_LINES:,} more"] * (len(lines) > MOST_LINES)
            for heading, lines in found.items()
            if lines
        }

    def conventions(self) -> list[str]:
        """The arguments of the laws that `groups` has shown, such as "Normal(mean, sd)"."""
        return [f"{name}({', '.join(inspect.signature(LAWS[name]).parameters)})" for name in self._called]

    def _equations(self) -> dict[str, list[str]]:
        states, names = self.document["states"], self.symbols
        definitions = []
        for name, text in self.definitions.items():
            if (formula := self._formula(text)).head in self._laws:
                self._laws.add(name)
            definitions.append(names[name] + infix("=") + formula.whole.markup)
        if self.model.system.next is None:
            moves = {"Dynamics": [self._sde(name, table) for name, table in states.items()]}
        else:
            moves = {
                "At the next row": [self._is(_primed(names[n]), table.get("next", n)) for n, table in states.items()]
            }
        found = moves | {
            "After each row": [
                names[name] + infix("←") + self._formula(table["after_row"]).whole.markup
                for name, table in states.items()
                if "after_row" in table
            ],
            "Observations": [self._reading(*pair) for pair in self.document.get("observations", {}).items()],
            "Prior": [self._is(names[name], table["prior"]) for name, table in states.items()],
            "Definitions": definitions,
        }
        return {heading: list(map(finish, lines)) for heading, lines in found.items()}

    def _formula(self, text: Any) -> Formula:
        formula = Formula(text, self.symbols)
        words = (token.group() for token in formula.source.tokens)
        self._called |= dict.fromkeys(w for w in words if w in LAWS and w != "Mixture" and w not in self.symbols)
        return formula

    def _is(self, left: str, text: Any) -> str:
        """Drawn from a law, or equal to a number."""
        if str(text).strip() == "stationary":
            return left + infix("∼") + "<mtext>the stationary law</mtext>"
        formula = self._formula(text)
        return left + infix("∼" if formula.head in self._laws else "=") + formula.whole.markup

    def _sde(self, name: str, table: dict[str, Any]) -> str:
        loads = table.get("diffusion", 0)
        if isinstance(loads, dict):
            terms = [(load, element("msub", plain("B"), plain(noise))) for noise, load in loads.items()]
        else:
            terms = [
                (loads, element("msub", plain("W"), self.symbols[name]) if self.model.system.dim > 1 else plain("W"))
            ]
        terms.insert(0, (table.get("drift", 0), plain("t")))
        return _differential(self.symbols[name], [(self._formula(text).whole, by) for text, by in terms])

    def _reading(self, key: str, text: str) -> str:
        left = listed(self.symbols[name.strip()] for name in key.split(","))
        formula = Formula(text, self.symbols)
        if formula.head == "Integrated" and "," not in key and formula.short and isinstance(formula.tree, ast.Call):
            h, sd = map(formula.set, formula.tree.args)
            return _differential(left, [(h, plain("t")), (sd, element("msub", plain("V"), left))])
        return self._is(fenced(left) if "," in key else left, text)

    def _description(self) -> dict[str, list[str]]:
        system = self.model.system
        kinds = continuous_observation.kinds(system, self.model.values)
        moves = "a stochastic differential equation" if system.next is None else "a Markov chain"
        more = f", and {system.dim - MOST_LINES:,} more" * (system.dim > MOST_LINES)
        jumps = ", and the state jumps after each row" * (system.after_row is not None)
        return {
            "States": [", ".join(map(self.symbol, system.states[:MOST_LINES])) + more],
            "Dynamics": [f"{moves}{jumps}. The model is Python code, so its formulas cannot be shown"],
            "Observations": [
                finish(self.symbols[name] + infix("∼") + plain(kind.__name__) + fenced("<mo>…</mo>"))
                for name, kind in zip(system.columns, kinds, strict=True)
            ],
        }

    def _ranges(self) -> list[str]:
        system, lines = self.model.system, []
        for name, low, high, period in zip(
            system.states, *map(np.asarray, system.limits(self.model.values)), strict=True
        ):
            if np.isinf([low, high, period]).all():
                continue
            a, b, turn = (Formula(f"{x:.10g}", {}).whole.markup for x in (low, high, period))
            if period < np.inf:
                lines.append(f"{self.symbols[name]}{BREAK}<mtext>\u00a0is on a circle of period\u00a0</mtext>{turn}")
            elif high < np.inf:
                lines.append((a + infix("≤")) * bool(low > -np.inf) + self.symbols[name] + infix("≤") + b)
            else:
                lines.append(self.symbols[name] + infix("≥") + a)
        return list(map(finish, lines))


def _primed(symbol: str) -> str:
    return symbol + '<mo lspace="0" rspace="0">′</mo>'


def _d(symbol: str) -> str:
    return _D + (fenced(symbol) if symbol.startswith("<mi>") and len(symbol) > len("<mi>x</mi>") else symbol)


def _differential(left: str, terms: list[tuple[Typeset, str]]) -> str:
    """d left = the sum of each coefficient times its differential."""
    right = ""
    for factor, by in terms:
        if factor.markup not in ("<mn>0</mn>", "<mn>0.0</mn>"):
            term = ("" if factor.markup in ("<mn>1</mn>", "<mn>1.0</mn>") else factor.at_least(SIGNED) + THIN) + _D + by
            right += infix("−" if term.startswith(MINUS) else "+") + term.removeprefix(MINUS) if right else term
    return _d(left) + infix("=") + (right or "<mn>0</mn>")


def as_html(model: "Model") -> str:
    """For a notebook, whose MathJax must leave dollar signs alone."""
    written = Written(model)
    groups = written.groups()
    if values := list(model.values.items())[:MOST_LINES]:
        groups["Parameters"] = [", ".join(f"{written.symbol(name)} = {value:.10g}" for name, value in values)]
    left = 'style="text-align: left; vertical-align: baseline; padding: 0.2em 0.6em; line-height: 2.2"'
    rows = "".join(
        f"<tr><th {left}>{key}</th><td {left}>{''.join(f'<div>{line}</div>' for line in lines)}</td></tr>"
        for key, lines in groups.items()
    )
    return (
        f"<style>.zakai math {{ font-family: {_FONTS} }}</style>"
        f'<table class="zakai tex2jax_ignore mathjax_ignore"><caption>{escape(model.source)}</caption>{rows}</table>'
    )
