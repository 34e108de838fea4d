"""A formula as MathML, which browsers set with no script. Brackets follow from the syntax tree, not from the text."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from html import escape
from typing import NamedTuple

from zakai.model.syntax import parse

MOST_TOKENS = 250
"""A longer formula is shown as it was typed."""

BREAK = "\n"
"""Marks where a line may end. Browsers break no line within a <math>, so `finish` starts another there."""

SUM, SIGNED, PRODUCT, FRACTION, POWER, ATOM = range(6)

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi rho sigma tau phi chi psi omega"
_LETTERS = dict(zip(_GREEK.split(), "αβγδεζηθικλμνξρστφχψω", strict=True))
_RELATIONS = {ast.Lt: "&lt;", ast.LtE: "≤", ast.Gt: "&gt;", ast.GtE: "≥", ast.Eq: "=", ast.NotEq: "≠"}
MINUS = '<mo form="prefix">−</mo>'
THIN = '<mspace width="0.17em"></mspace>'


class Typeset(NamedTuple):
    markup: str
    binding: int = ATOM

    def at_least(self, binding: int) -> str:
        return self.markup if self.binding >= binding else fenced(self.markup)


def infix(sign: str) -> str:
    return f'{BREAK}<mo form="infix">{sign}</mo>'


def element(tag: str, *parts: str) -> str:
    return f"<{tag}>{''.join(f'<mrow>{part}</mrow>' for part in parts)}</{tag}>".replace(BREAK, "")


def _tall(markup: str) -> bool:
    return "<mfrac" in markup or "<mtable" in markup


def fenced(markup: str, left: str = "(", right: str = ")") -> str:
    """Brackets grow only round what is tall, since that keeps it on one line."""
    tall = _tall(markup)
    left, right = (
        f'<mo form="{form}" stretchy="{str(tall).lower()}" lspace="0" rspace="0">{sign}</mo>' * bool(sign)
        for form, sign in (("prefix", left), ("postfix", right))
    )
    return element("mrow", left + markup + right) if tall else left + markup + right


def listed(parts: Iterable[str]) -> str:
    return f'<mo lspace="0" rspace="0.3em">,</mo>{BREAK}'.join(parts)


def finish(markup: str) -> str:
    return "<wbr>".join(f'<math displaystyle="true">{part}</math>' for part in markup.split(BREAK) if part)


def plain(name: str) -> str:
    return f"<mi>{escape(name.replace(BREAK, ' '))}</mi>"


def symbols(names: Iterable[str]) -> dict[str, str]:
    """Greek letters and subscripts, as in sigma_x or b1, unless two names would then look alike."""

    def symbol(name: str) -> str:
        stem, index = found.groups() if (found := re.fullmatch(r"([^\W\d_]+)(\d+|_\w+)", name)) else (name, "")
        if len(stem := _LETTERS.get(stem, stem)) > 1:
            return plain(name)
        index = _LETTERS.get(index := index.removeprefix("_"), index)
        return (
            element("msub", plain(stem), f"<mn>{index}</mn>" if index.isdigit() else plain(index))
            if index
            else plain(stem)
        )

    found = {name: symbol(name) for name in names}
    uses = Counter(found.values())
    return {name: markup if uses[markup] == 1 else plain(name) for name, markup in found.items()}


def times(left: Typeset, right: Typeset) -> Typeset:
    """Letters stand side by side. A word, or a digit to the right, needs a dot."""
    a, b = left.at_least(SIGNED), right.at_least(PRODUCT)
    words = re.search(r"(?<!<mrow>)<mi>[^<]{2,}</mi>$", a) or re.match(r"<mi>[^<]{2,}</mi>", b)
    digit = re.match(r"(<msup>|<mfrac>|<mrow>)*<mn>", b)
    return Typeset(
        a + (infix("⋅") if words or digit else BREAK + THIN) + b, SIGNED if left.binding == SIGNED else PRODUCT
    )


class Formula:
    """The text of a formula that is known to be valid."""

    def __init__(self, text: object, names: Mapping[str, str]) -> None:
        self.source, self.tree = parse(str(text))
        self.names = {"pi": plain("π"), "inf": "<mn>∞</mn>", **names}
        self.short = len(self.source.tokens) <= MOST_TOKENS

    @property
    def whole(self) -> Typeset:
        if self.short:
            return self.set(self.tree)
        return Typeset(BREAK.join(f"<mtext>{escape(token.group())}</mtext>" for token in self.source.tokens), SUM)

    @property
    def head(self) -> str:
        """The function that it calls last, or the name that it is."""
        return self.source.word(self.tree) if isinstance(self.tree, ast.Call | ast.Name) else ""

    def set(self, node: ast.expr) -> Typeset:
        match node:
            case ast.Name():
                name = self.source.word(node)
                return Typeset(self.names.get(name) or plain(name))
            case ast.Constant():
                return _number(self.source.word(node))
            case ast.UnaryOp(op=ast.UAdd()):
                return self.set(node.operand)
            case ast.UnaryOp():
                return Typeset(MINUS + self.set(node.operand).at_least(PRODUCT), SIGNED)
            case ast.BinOp():
                return _binary(node.op, self.set(node.left), self.set(node.right))
            case ast.Compare():
                return Typeset("<mn>𝟙</mn>" + fenced(self._condition(node), "[", "]"), POWER)
            case ast.List():
                rows = (row.elts if isinstance(row, ast.List) else [row] for row in node.elts)
                return Typeset(fenced(_table([self.set(cell).markup for cell in row] for row in rows), "[", "]"))
        assert isinstance(node, ast.Call)
        return self._call(self.source.word(node.func), node.args)

    def _condition(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Compare):
            return self.set(node).markup + infix("≠") + "<mn>0</mn>"
        rest = zip(node.ops, node.comparators, strict=True)
        return self.set(node.left).markup + "".join(infix(_RELATIONS[type(op)]) + self.set(x).markup for op, x in rest)

    def _call(self, name: str, nodes: list[ast.expr]) -> Typeset:
        if name == "where":
            a, b = (self.set(node).markup for node in nodes[1:])
            rows = [a, f"<mtext>if\u00a0</mtext>{self._condition(nodes[0])}"], [b, "<mtext>otherwise</mtext>"]
            return Typeset(fenced(_table(rows), "{", ""), SUM)
        arguments = listed(self.set(node).markup for node in nodes)
        if name == "sqrt":  # without a font for mathematics, a radical would seem to cover a numerator alone
            root = (
                element("msup", fenced(arguments), "<mn>1/2</mn>") if _tall(arguments) else element("msqrt", arguments)
            )
            return Typeset(root, POWER)
        return Typeset(fenced(arguments, "|", "|") if name == "abs" else plain(name) + fenced(arguments))


def _binary(op: ast.operator, left: Typeset, right: Typeset) -> Typeset:
    if isinstance(op, ast.Div):
        return Typeset(element("mfrac", left.markup, right.markup), FRACTION)
    if isinstance(op, ast.Pow):
        return Typeset(element("msup", left.at_least(ATOM), right.markup), POWER)
    if isinstance(op, ast.Mult):
        return times(left, right)
    first = fenced(left.markup) if left.markup.endswith("</mtable></mrow></mrow>") else left.markup
    return Typeset(first + infix("+" if isinstance(op, ast.Add) else "−") + right.at_least(PRODUCT), SUM)


def _number(text: str) -> Typeset:
    digits, _, power = text.lower().partition("e")
    if not power:
        return Typeset(f"<mn>{digits}</mn>")
    exponent = ("−" if power[0] == "-" else "") + (power.lstrip("+-0") or "0")
    ten = element("msup", "<mn>10</mn>", f"<mn>{exponent}</mn>")
    return Typeset(ten, POWER) if digits == "1" else Typeset(f"<mn>{digits}</mn><mo>×</mo>{ten}", PRODUCT)


def _table(rows: Iterable[list[str]]) -> str:
    cells = ("".join(element("mtd", cell) for cell in row) for row in rows)
    return f"<mtable>{''.join(f'<mtr>{row}</mtr>' for row in cells)}</mtable>"
