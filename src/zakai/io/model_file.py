"""The TOML front end to `Model`."""

import os
import tomllib
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from zakai.errors import ModelError
from zakai.model.formulas import Formula, Kind, Vocabulary
from zakai.model.functions import CONSTANTS, FUNCTIONS, LAWS
from zakai.model.model import Layout, Model, Parameter, State, located, require_distinct
from zakai.model.names import suggest
from zakai.model.syntax import is_name

MAX_BYTES = 1_000_000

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
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ModelError("a model file must be text in UTF-8, and this is not") from None
    except RecursionError:
        raise ModelError("its tables or lists are nested too deeply") from None
    except ValueError as error:
        raise ModelError(f"not valid TOML: {error}") from None
    if not document:
        raise ModelError("the model file is empty")
    return document


def _arguments(document: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `Model`. Every error starts with the key at fault."""
    sections = {}
    for section in _SECTIONS:
        with located(section):
            sections[section] = _table(document.get(section, {}))
    with located("data"):
        layout = Layout(**_table(sections["data"], [field.name for field in fields(Layout)]))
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
        later = vocabulary.states[vocabulary.states.index(state) :]
        allowed = vocabulary.variables.keys() - later
        return _restrict(_formula(given, vocabulary, "law", "number"), allowed, "a prior may use only the states above")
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
    for key in table.keys() & {"min", "max", "prior"}:
        with located(f"parameters.{name}.{key}"):
            formula = _formula(table[key], vocabulary, "law" if key == "prior" else "number")
            constants[key] = _restrict(formula, (), "only constants are allowed here")(None, None, None)
    return Parameter(**table | constants)
