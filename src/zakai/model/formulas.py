"""Formulas as data. A whitelist turns a syntax tree into steps for a small stack machine; nothing is ever `eval`ed."""

import ast
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from zakai.errors import ModelError
from zakai.laws import Law
from zakai.model.functions import CONSTANTS, FUNCTIONS, LAWS, power
from zakai.model.names import suggest
from zakai.model.syntax import MAX_LENGTH, Source, parse
from zakai.numerics.precision import real

Kind = Literal["number", "law", "list", "matrix"]

MAX_LAWS = 500
"""In one law, such as a mixture, with its definitions written out. Unlike a number, a law is not shared by its uses."""

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: power,
    ast.USub: operator.neg,
    ast.UAdd: real,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_KINDS: dict[str, list[Kind]] = {
    "Censored": ["law", "number", "number"],
    "MultiNormal": ["list", "matrix"],
    "MultiStudentT": ["number", "list", "matrix"],
}


class _Apply(NamedTuple):
    """Replace the top `arity` values of the stack with a function of them."""

    function: Callable[..., Any]
    arity: int


@dataclass(frozen=True, eq=False)
class Formula:
    """A compiled formula. Each step pushes a constant, pushes the value of a name, or is an `_Apply`."""

    kind: Kind
    steps: tuple[Any, ...]
    vocabulary: "Vocabulary"
    laws: int = 0  # how many it is made of
    entries: int = 0  # in its lists

    @property
    def cost(self) -> int:
        """The steps of one evaluation."""
        return (
            len(self.steps) + self.entries + sum(len(self.vocabulary.definitions[n].steps) for n in self._definitions)
        )

    @cached_property
    def _definitions(self) -> list[str]:
        """The definitions that it needs, directly or not, in the order in which they were made."""
        defined, found, pending = self.vocabulary.definitions, set(), [self]
        while pending:
            for step in pending.pop().steps:
                if isinstance(step, str) and step in defined and step not in found:
                    found.add(step)
                    pending.append(defined[step])
        return sorted(found, key=self.vocabulary.places.__getitem__)

    @cached_property
    def names(self) -> frozenset[str]:
        """The states, parameters and inputs that it reads, and `t` if it reads that."""
        defined = self.vocabulary.definitions
        formulas = [self, *(defined[name] for name in self._definitions)]
        return frozenset(s for f in formulas for s in f.steps if isinstance(s, str) and s not in defined)

    def __call__(self, x: Any, t: Any, p: Any) -> Any:
        states = self.vocabulary.indices
        values = {n: real(t if n == "t" else x[states[n]] if n in states else p[n]) for n in sorted(self.names)}
        with np.errstate(all="ignore"):
            for name in self._definitions:
                values[name] = self.vocabulary.definitions[name]._run(values)
            return self._run(values)

    def _run(self, values: Mapping[str, Any]) -> Any:
        stack: list[Any] = []
        for step in self.steps:
            if isinstance(step, _Apply):
                stack[-step.arity :] = [step.function(*stack[-step.arity :])]
            else:
                stack.append(values[step] if isinstance(step, str) else step)
        return stack[0]


class Vocabulary:
    """The names that a model's formulas may use."""

    def __init__(self, states: Sequence[str] = (), values: Sequence[str] = ()) -> None:
        self.states = tuple(states)
        self.indices = {name: i for i, name in enumerate(states)}
        self.variables = dict.fromkeys([*states, *values, "t"])
        self.definitions: dict[str, Formula] = {}
        self.places: dict[str, int] = {}  # of the definitions, in the order in which they were made
        self.spent = 0  # the cost of the formulas that a model has taken

    def define(self, name: str, text: str) -> None:
        """Name a formula, for later ones to use. It is evaluated once however often they do."""
        self.definitions[name] = self.compile(text)
        self.places[name] = len(self.places)

    def compile(self, text: str) -> Formula:
        source, tree = parse(text)
        steps: list[Any] = []
        kinds: list[Kind] = []
        laws = entries = 0
        for node, count in _postorder(tree, source):
            if isinstance(node, ast.Name | ast.Constant):
                step, kind = self._leaf(node, source)
                steps.append(step)
                if kind != "number":
                    laws, entries = laws + self.definitions[step].laws, entries + self.definitions[step].entries
            else:
                function, kind = self._operation(node, kinds[len(kinds) - count :], source)
                del kinds[-count:]
                laws, entries = laws + (kind == "law"), entries + count * (kind == "list")
                if any(isinstance(step, str | _Apply) for step in steps[-count:]):
                    steps.append(_Apply(function, count))
                else:
                    steps[-count:] = [_fold(function, steps[-count:], node, source)]
            kinds.append(kind)
            if laws > MAX_LAWS or entries > MAX_LENGTH:
                most = f"{MAX_LAWS} laws" if laws > MAX_LAWS else f"{MAX_LENGTH:,} entries of lists"
                raise source.error(node, f"with its definitions written out, the formula has more than {most}")
        return Formula(kinds[0], tuple(steps), self, laws, entries)

    def _leaf(self, node: ast.expr, source: Source) -> tuple[Any, Kind]:
        word = source.word(node)
        if isinstance(node, ast.Constant):
            if float(word) == np.inf:
                raise source.error(node, "this number is too large")
            return np.float64(word), "number"
        if word in self.definitions:
            return word, self.definitions[word].kind
        if word in self.variables or word in CONSTANTS:
            return CONSTANTS.get(word, word), "number"
        if word in FUNCTIONS or word in LAWS:
            raise source.error(node, f"{word} needs its arguments, in brackets")
        known = [*self.variables, *self.definitions, *CONSTANTS]
        raise source.error(node, f"unknown name {word!r}. {suggest(word, known)}")

    def _operation(self, node: ast.expr, given: list[Kind], source: Source) -> tuple[Callable[..., Any], Kind]:
        """The function that a node applies and the kind of its result, once its operands are of the right kinds."""
        wanted: list[Kind] = ["number"] * len(given)
        kind: Kind = "number"
        function: Callable[..., Any]
        if isinstance(node, ast.Call):
            name = source.word(node.func)
            function = self._callee(node, source)
            if name == "Mixture":
                wanted[1::2] = ["law"] * (len(given) // 2)
            if name in ("Increments", "Integrated") and given[0] == "list":
                wanted = ["list", "number" if given[1] == "law" else given[1]]
            wanted, kind = _KINDS.get(name, wanted), "law" if name in LAWS else "number"
        elif isinstance(node, ast.List):
            if not given:
                raise source.error(node, "this list is empty")
            function, kind = _gather, "list"
            if given[0] == "list":
                wanted, kind = ["list"] * len(given), "matrix"
        elif isinstance(node, ast.Compare):
            function = _comparison([_OPERATORS[type(op)] for op in node.ops])
        else:
            assert isinstance(node, ast.BinOp | ast.UnaryOp)
            function = _OPERATORS[type(node.op)]
        for operand, found, needed in zip(_operands(node, source), given, wanted, strict=True):
            if found != needed:
                raise source.error(operand, f"a {needed} is needed here, not a {found}")
        return function, kind

    def _callee(self, node: ast.Call, source: Source) -> Callable[..., Any]:
        name, count = source.word(node.func), len(node.args)
        if name in self.variables or name in self.definitions or name in CONSTANTS:
            raise source.error(node, f"{name} is not a function. Write * to multiply")
        function = FUNCTIONS.get(name) or LAWS.get(name)
        if function is None:
            raise source.error(node, f"unknown function {name!r}. {suggest(name, [*FUNCTIONS, *LAWS])}")
        if name == "Mixture":
            if count % 2 or not count:
                raise source.error(node, "Mixture takes weights and laws in turn: Mixture(w1, law1, w2, law2, ...)")
            return function
        names, more = _signature(function)
        if count < len(names) or (count > len(names) and not more):
            takes = f"{'at least ' * more}{len(names)} argument{'s' * (len(names) > 1)}"
            raise source.error(node, f"{name}({', '.join(names)}) takes {takes}, not {count}")
        return function


def _operands(node: ast.expr, source: Source) -> list[ast.expr]:
    """The whitelist: every kind of node that a formula may hold."""
    match node:
        case ast.Name() | ast.Constant():
            return []
        case ast.BinOp():
            return [node.left, node.right]
        case ast.UnaryOp():
            return [node.operand]
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.Call(func=ast.Name()):
            return node.args
        case ast.List():
            return node.elts
    raise source.error(node, "one value is needed here. Commas separate only arguments and the entries of a [list]")


def _postorder(tree: ast.expr, source: Source) -> Iterator[tuple[ast.expr, int]]:
    """Each node after its operands, with their number. It does not recurse, as a long sum is a deep tree."""
    order, pending = [], [tree]
    while pending:
        node = pending.pop()
        operands = _operands(node, source)
        order.append((node, len(operands)))
        pending.extend(operands)
    return reversed(order)


def _fold(function: Callable[..., Any], constants: list[Any], node: ast.expr, source: Source) -> Any:
    """Work out a part that has no names in it, and refuse it if it has no value."""
    try:
        with np.errstate(all="ignore"):
            value = function(*constants)
    except ModelError as error:
        raise source.error(node, str(error)) from None
    if isinstance(value, Law):
        for text, found in value.faults():
            if np.any(found):
                raise source.error(node, text)
    elif not isinstance(value, list) and (np.isnan(value) or (np.isinf(value) and np.isfinite(constants).all())):
        raise source.error(node, "this is not a number" if np.isnan(value) else "this is infinite or too large")
    return value


@cache
def _signature(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of the required arguments, and whether more may follow."""
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
    return names, len(names) < len(parameters)


def _gather(*entries: Any) -> list[Any]:
    return list(entries)


def _comparison(tests: list[Callable[..., Any]]) -> Callable[..., Any]:
    """A chain such as 0 < x <= 1, which is 1 where it holds and 0 elsewhere."""

    def compare(*values: Any) -> Any:
        return real(reduce(operator.and_, (test(*pair) for test, pair in zip(tests, pairwise(values), strict=True))))

    return compare
