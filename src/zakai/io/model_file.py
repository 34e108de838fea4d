"""The TOML front end to `Model`."""

import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from zakai.errors import ModelError
from zakai.io.sheet import quoted
from zakai.model.formulas import Formula, Kind, Vocabulary
from zakai.model.functions import CONSTANTS, FUNCTIONS, LAWS
from zakai.model.layout import Layout
from zakai.model.model import Model, Parameter, State, located, require_distinct
from zakai.model.names import suggest
from zakai.model.syntax import is_name

MAX_BYTES = 1_000_000
MAX_ENTRIES = {"states": 1000, "parameters": 2000, "observations": 1000}
MAX_STEPS = 200_000
"""Of all the equations together. Each counts the definitions that it uses, since each is traced with them."""

# The TOML parser's time grows as the square of a key's parts, and Python will not print a longer number.
_UNWIELDY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){50}|\b0[xob]\w{1000}""")

_SECTIONS = ("data", "parameters", "definitions", "states", "observations")
_EQUATIONS = ("drift", "diffusion", "next", "prior", "after_row")
_LIMITS = ("min", "max", "period")


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model file. It is data: nothing in it is ever run as Python."""
    source = os.fspath(path)
    with located(source):
        document = _table(_read(source), _SECTIONS)
    try:
        arguments = _arguments(document)
    except ModelError as error:
        raise ModelError(f"{source}, {error}") from None
    model = Model(**arguments, source=source)
    model.system.document.update(document)
    return model


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelError(f"cannot read the model file: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ModelError(f"a model file may have at most {MAX_BYTES:,} bytes. Is this the data?")
    try:
        text = content.decode("utf-8-sig")
        if _UNWIELDY.search(text):
            raise RecursionError
        document = tomllib.loads(text)
    except UnicodeDecodeError:
        raise ModelError("a model file must be text in UTF-8, and this is not") from None
    except RecursionError:
        raise ModelError("its tables or lists are nested too deeply, or a number is too long") from None
    except ValueError as error:
        # The line is shown as Python spells it, which reveals a no-break space or a lone carriage return.
        place = re.search(r"\(at line (\d+)", str(error))
        line = ": " + quoted(text.split("\n")[int(place[1]) - 1].strip(" \t\r"), 80) if place else ""
        raise ModelError(f"not valid TOML: {error!s:.200}{line}") from None
    if not document:
        raise ModelError("the model file is empty")
    return document


def _arguments(document: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `Model`. Every error starts with the key at fault."""
    sections = {}
    for section in _SECTIONS:
        with located(section):
            sections[section] = _table(document.get(section, {}))
            if len(sections[section]) > (most := MAX_ENTRIES.get(section, MAX_BYTES)):
                raise ModelError(f"a file may have at most {most:,}. Write a larger model in Python, with arrays")
    with located("data"):
        layout = Layout(**_table(sections["data"], [field.name for field in fields(Layout)]))
        if len(layout.inputs) > MAX_ENTRIES["parameters"]:
            raise ModelError(f"a file may have at most {MAX_ENTRIES['parameters']:,} inputs")
    states, parameters, definitions = sections["states"], sections["parameters"], sections["definitions"]
    with located("states"):
        if not states:
            raise ModelError("the model needs at least one state, in a table such as [states.x]")
    with located("names"):
        _check_names(
            {"a state": states, "a parameter": parameters, "an input": layout.inputs, "a definition": definitions}
        )

    vocabulary = Vocabulary(list(states), [*parameters, *layout.inputs])
    for name, given in definitions.items():
        with located(f"definitions.{name}"):
            vocabulary.define(name, _text(given))

    equations: dict[str, dict[str, Any]] = {}
    ranges = {}
    for name, table in states.items():
        with located(f"states.{name}"):
            if "prior" not in _table(table, _EQUATIONS + _LIMITS):
                raise ModelError('it needs a prior: a law, a known start or "stationary"')
        limits = {}
        for key, given in table.items():
            with located(f"states.{name}.{key}"):
                if key in _LIMITS:
                    limits[key] = _limit(given, vocabulary, parameters)
                else:
                    equations.setdefault(key, {})[name] = read_equation(key, name, given, vocabulary)
        ranges[name] = State(**limits)

    observations = {}
    for key, given in sections["observations"].items():
        with located(f"observations.{key}"):
            if isinstance(given, dict):
                raise ModelError("a law is needed, not a table. Put a column's name in quotes if it has a dot")
            observations[key] = _formula(given, vocabulary, "law")
    return {
        "states": ranges,
        "parameters": {name: _parameter(name, given, vocabulary) for name, given in parameters.items()},
        "observations": observations,
        "data": layout,
        **equations,
    }


def _table(given: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ModelError(f"a table is needed, not {given!r:.60}")
    for key in given:
        if keys is not None and key not in keys:
            raise ModelError(f"unknown key {key!r}. {suggest(key, keys)}")
    return given


def _check_names(roles: dict[str, Any]) -> None:
    laws = LAWS.keys() - {"Increments", "Integrated"}  # stored files may use these words as names of their own
    require_distinct({"the time": ["t"], "a constant": CONSTANTS, "a function": FUNCTIONS, "a law": laws, **roles})
    for role, names in roles.items():
        for name in names:
            if not is_name(name):
                raise ModelError(f"{name!r} cannot name {role}: use letters, digits and _, and no digit first")


def _text(given: Any) -> str:
    if isinstance(given, bool) or not isinstance(given, str | int | float):
        raise ModelError(f"a number or a formula in quotes is needed, not {given!r:.60}")
    return str(given)


def _formula(given: Any, vocabulary: Vocabulary, *kinds: Kind) -> Formula:
    formula = vocabulary.compile(_text(given))
    if formula.kind not in kinds:
        example = ", such as Normal(x, 0.5)," if kinds == ("law",) else ","
        raise ModelError(f"a {' or a '.join(kinds)} is needed{example} but this is a {formula.kind}")
    vocabulary.spent += formula.cost
    if vocabulary.spent > MAX_STEPS:
        raise ModelError(
            f"the equations so far, each with the definitions that it uses, have more than {MAX_STEPS:,} terms and "
            "operations. Write a model so large in Python, with arrays"
        )
    return formula


def _restrict(formula: Formula, allowed: Collection[str], rule: str) -> Formula:
    if others := sorted(formula.names.difference(allowed)):
        raise ModelError(f"it uses {others[0]}, but {rule}")
    return formula


def read_equation(key: str, state: str, given: Any, vocabulary: Vocabulary) -> Any:
    if key == "diffusion" and isinstance(given, dict):
        loads = {}
        for noise, load in given.items():
            with located(f"noise {noise}"):
                loads[noise] = _formula(load, vocabulary, "number")
        return loads
    if key == "prior":
        if isinstance(given, str) and given.strip() == "stationary":
            return "stationary"
        formula, place = _formula(given, vocabulary, "law", "number"), vocabulary.indices[state]
        allowed = {name for name in formula.names if vocabulary.indices.get(name, -1) < place}
        return _restrict(formula, allowed, "a prior may use only the states above")
    return _formula(given, vocabulary, "law", "number") if key == "next" else _formula(given, vocabulary, "number")


def _limit(given: Any, vocabulary: Vocabulary, parameters: Collection[str]) -> Any:
    formula = _restrict(_formula(given, vocabulary, "number"), parameters, "a range may use only parameters")
    return lambda p: formula(None, None, p)


def _parameter(name: str, given: Any, vocabulary: Vocabulary) -> Parameter:
    with located(f"parameters.{name}"):
        table = (
            _table(given, [field.name for field in fields(Parameter)]) if isinstance(given, dict) else {"value": given}
        )
        if "value" not in table:
            raise ModelError("it needs a value")
    constants = {}
    for key in (
        key for key in table if key in ("min", "max", "prior") or key == "value" and isinstance(table[key], str)
    ):
        with located(f"parameters.{name}.{key}"):
            formula = _formula(table[key], vocabulary, "law" if key == "prior" else "number")
            constants[key] = _restrict(formula, (), "only constants are allowed here")(None, None, None)
    return Parameter(**table | constants)
