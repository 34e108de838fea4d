"""From a formula's text to a syntax tree.

Python's parser never sees the user's text, only a skeleton with one token a line, in which every name is `_` and every
number is `0`. So keywords are ordinary names, no name is normalised, and a node's line number is its token's index.
"""

import ast
import re
import unicodedata
from dataclasses import dataclass

from zakai.errors import ModelError

MAX_LENGTH = 20_000
MAX_NESTING = 50

_TOKEN = (
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
    r"|(?P<operator>\*\*|[<>=!]=|[-+*/^<>,])"
    r"|(?P<open>[(\[])|(?P<close>[)\]])"
    r"|(?P<name>[^\W\d][\w{marks}]*)"
    r"|(?P<other>\S)"
)
_HINTS = {
    ".": "formulas have no attributes",
    "=": "arguments are given in order, without names, and equality is ==",
    "&": "multiply conditions for 'and'",
    "|": "use abs(x), or max of conditions for 'or'",
    **dict.fromkeys("−–—", "write a minus sign as -"),
    **dict.fromkeys("×·⋅", "write * to multiply"),
}


def is_name(text: str) -> bool:
    """Whether a formula can refer to something by this name."""
    return [(token.lastgroup, token.group()) for token in _tokens(text)] == [("name", text)]


def _tokens(text: str) -> list[re.Match[str]]:
    """A name may hold combining marks, such as accents and the vowels of Indic scripts, which are not in \\w."""
    marks = "".join(sorted(c for c in set(text) if unicodedata.category(c).startswith("M")))
    return list(re.finditer(_TOKEN.replace("{marks}", marks), text))


@dataclass(frozen=True)
class Source:
    """A formula's text and tokens."""

    text: str
    tokens: list[re.Match[str]]

    def word(self, node: ast.expr) -> str:
        """The name or number that a node starts with."""
        return self.tokens[node.lineno - 2].group()

    def error(self, place: ast.expr | int, message: str) -> ModelError:
        """An error that points at a node, or at an offset in the text."""
        offset = place if isinstance(place, int) else self.tokens[max(place.lineno - 2, 0)].start()
        start = max(offset - 40, 0)
        before = "..." * (start > 0) + self.text[start:offset]
        after = self.text[offset : offset + 40] + "..." * (len(self.text) > offset + 40)
        excerpt = "".join(c if c.isprintable() else " " for c in before + after)
        return ModelError(f"{message}\n    {excerpt}\n    {' ' * len(before)}^ character {offset + 1}")


def parse(text: str) -> tuple[Source, ast.expr]:
    if len(text) > MAX_LENGTH:
        raise ModelError(f"the formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    source = Source(text, _tokens(text))
    if not source.tokens:
        raise ModelError("the formula is empty")
    _check_brackets(source)
    _check_order(source)
    plain = {"name": "_", "number": "0"}
    lines = [plain.get(str(token.lastgroup), token.group().replace("^", "**")) for token in source.tokens]
    try:
        return source, ast.parse("\n".join(["(", *lines, ")"]), mode="eval").body
    except (RecursionError, MemoryError, SyntaxError):
        raise ModelError("the formula has too many operations in a row. Split it with [definitions]") from None


def _check_brackets(source: Source) -> None:
    opened: list[re.Match[str]] = []
    for token in source.tokens:
        word = token.group()
        if token.lastgroup == "other":
            raise source.error(token.start(), f"{word!r} is not allowed here: {_HINTS.get(word, 'it is no operator')}")
        if token.lastgroup == "open":
            opened.append(token)
            if len(opened) > MAX_NESTING:
                raise source.error(token.start(), f"brackets are nested more than {MAX_NESTING} deep")
        elif token.lastgroup == "close" and (not opened or opened.pop().group() + word not in ("()", "[]")):
            raise source.error(token.start(), f"this {word!r} has no opening bracket to match")
    if opened:
        raise source.error(opened[-1].start(), f"this {opened[-1].group()!r} is never closed")


def _check_order(source: Source) -> None:
    """Values and operators must alternate, which leaves Python's parser only precedence to settle."""
    previous, kind = "", "operator"
    for token in source.tokens:
        word, after_value = token.group(), kind in ("name", "number", "close")
        if token.lastgroup in ("name", "number", "open"):
            if after_value and word == "[":
                raise source.error(token.start(), "formulas have no indexing: each state has a name of its own")
            if after_value and not (word == "(" and kind == "name"):
                raise source.error(token.start(), f"an operator is missing before {word!r}. Write * to multiply")
        elif not after_value and word not in ("+", "-") and previous + word not in ("()", ",]"):
            raise source.error(token.start(), f"a value is missing before {word!r}")
        previous, kind = word, str(token.lastgroup)
    if kind == "operator":
        raise source.error(len(source.text.rstrip()), f"a value is missing after {previous!r}")
