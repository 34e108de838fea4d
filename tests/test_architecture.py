"""Who may know what. `lint-imports` checks the layers, and these check the rules that imports alone do not show."""

import ast
import re
from pathlib import Path

import pytest

import zakai
from zakai.solvers import SOLVERS

SOURCE = Path(zakai.__file__).parent
FOLDERS = "|".join({place.split(".")[0] for place in SOLVERS.values()})


def names_a_solver(node):
    if isinstance(node, ast.Constant):
        return node.value in SOLVERS
    if isinstance(node, ast.ImportFrom):
        modules = [f"{node.module}.{alias.name}" for alias in node.names]
    else:
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    return any(re.match(rf"zakai\.solvers\.({FOLDERS})\b", module) for module in modules)


def reads_the_dynamics(node):
    return isinstance(node, ast.Attribute) and node.attr in ("drift", "diffusion", "next")


def reads_the_equations(node):
    if isinstance(node, ast.ImportFrom):
        return node.module == "zakai.model.system"
    return isinstance(node, ast.Attribute) and node.attr == "system"


def breaches(rule, paths):
    return [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if rule(node)
    ]


def outside(*packages):
    return [path for path in sorted(SOURCE.rglob("*.py")) if path.relative_to(SOURCE).parts[0] not in packages]


def test_nothing_outside_the_solvers_names_one():
    # Selection has methods of its own, one of which is also called "grid".
    selection = [path for path in outside("solvers") if "selection" in path.relative_to(SOURCE).parts]
    assert not breaches(names_a_solver, outside("solvers", "selection"))
    assert not breaches(lambda node: names_a_solver(node) and getattr(node, "value", "") != "grid", selection)


def test_only_the_model_and_its_transitions_read_the_dynamics():
    assert not breaches(reads_the_dynamics, outside("model", "transitions"))


def test_a_solver_sees_only_the_feynman_kac_model():
    assert not breaches(reads_the_equations, sorted((SOURCE / "solvers").glob("*/**/*.py")))


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (names_a_solver, 'method == "kalman"'),
        (names_a_solver, "from zakai.solvers.grid.solver import Grid"),
        (names_a_solver, "from zakai.solvers import particle"),
        (names_a_solver, "import zakai.solvers.enkf.kernel"),
        (reads_the_dynamics, "model.system.drift(x, t, values)"),
        (reads_the_equations, "fk.system.prior"),
        (reads_the_equations, "from zakai.model.system import System"),
    ],
)
def test_each_rule_sees_a_breach(rule, code):
    assert any(map(rule, ast.walk(ast.parse(code))))
