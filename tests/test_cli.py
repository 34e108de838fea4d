"""The command's output, exit status and behaviour as a process."""

import json
import os
import re
import shutil
import subprocess
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest

import zakai
from zakai.cli import cache, progress
from zakai.cli.process import run
from zakai.core.progress import progress as listener

EXAMPLES = Path(__file__).parent.parent / "examples"
NILE = ["filter", "nile.toml", "nile.csv"]
NILE_LOGLIK = -639.190983739


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in NILE[1:]:
        shutil.copy(EXAMPLES / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ZAKAI_DEBUG", raising=False)


def fail_with(monkeypatch, error):
    def failing(*args, **kwargs):
        raise error

    monkeypatch.setitem(vars(zakai), "filter", failing)


def test_summary(capsys):
    assert run(NILE) == 0
    out, err = capsys.readouterr()
    assert "nile.csv: 100 rows, year from 1871 to 1970" in out
    assert "-639.19098" in out
    assert not err


def test_json_agrees_with_the_files(capsys):
    assert run([*NILE, "--json", "--out", "out.csv", "--plot", "out.png"]) == 0
    printed, table = json.loads(capsys.readouterr().out), pd.read_csv("out.csv")
    assert (printed["method"], printed["rows"]) == ("kalman", 100)
    assert printed["loglik"] == pytest.approx(NILE_LOGLIK, abs=1e-8)
    assert printed["last"]["level"] == pytest.approx({"mean": table.level_mean[99], "sd": table.level_sd[99]})
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_set_changes_parameters(capsys):
    assert run([*NILE, "--json", "--set", "wander=0", "--set", "scatter = 100"]) == 0
    # A constant level: precisions add.
    sd = json.loads(capsys.readouterr().out)["last"]["level"]["sd"]
    assert sd == pytest.approx((1 / 300**2 + 100 / 100**2) ** -0.5)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["filter", "absent.toml", "nile.csv"], "absent.toml"),
        (["filter", "nile.toml", "absent.csv"], "absent.csv"),
        ([*NILE, "--set", "wander"], "NAME=VALUE"),
        ([*NILE, "--set", "wander=nan"], "finite"),
        ([*NILE, "--set", "wander=1", "--set", "wander=2"], "twice"),
        ([*NILE, "--set", "wonder=1"], "wander"),
        ([*NILE, "--tol", "0", "--out", "out.csv"], "tol"),
        ([*NILE, "--method", "magic"], "kalman"),
        ([*NILE, "--out", "./nile.csv"], "overwrite nile.csv"),
        ([*NILE, "--out", "a.csv", "--plot", "a.csv"], "overwrite a.csv"),
        ([*NILE, "--out", "out.txt"], ".csv, .parquet, .nc"),
        ([*NILE, "--out", "out.csv", "--plot", "absent/out.png"], "no folder absent"),
    ],
)
def test_bad_input_is_one_message_and_no_file(arguments, message, capsys):
    assert run(arguments) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err
    assert err.count("zakai: ") == 1
    assert sorted(os.listdir()) == ["nile.csv", "nile.toml"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_not_overwritten_under_another_name(link):
    link("nile.csv", "alias.csv")
    assert run([*NILE, "--out", "alias.csv"]) == 2


def test_bad_usage(capsys):
    assert run([*NILE, "--tol", "small"]) == 2
    assert "--tol" in capsys.readouterr().err


@pytest.mark.parametrize(
    "error, status, message",
    [
        (zakai.AccuracyError("row 3 is impossible"), 3, "row 3 is impossible"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (RuntimeError("oops\nmore"), 1, "internal error (RuntimeError: oops)"),
    ],
)
def test_other_failures_have_no_traceback(error, status, message, monkeypatch, capsys):
    fail_with(monkeypatch, error)
    assert run([*NILE, "--out", "out.csv"]) == status
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert message in line
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("terminal, patience, shown", [(True, 0, True), (False, 0, False), (True, 1e9, False)])
def test_progress_needs_a_terminal_and_a_long_run(terminal, patience, shown, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setenv("TERM", "xterm")
    assert run([*NILE, "--json"]) == 0
    out, err = capsys.readouterr()
    assert ("pass 1" in err) == shown
    assert json.loads(out)["rows"] == 100
    assert listener.get() is None


def test_version(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"zakai {version('zakai')}\n"


def process(*arguments, cache="cache", stdout=subprocess.PIPE):
    """Run the real command. Returns it, its messages, and the packages that it imported."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "zakai", *arguments],
        env=environment | {"XDG_CACHE_HOME": os.path.abspath(cache), "JAX_PLATFORMS": "cpu"},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )
    lines = done.stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time:")}
    return done, [line for line in lines if not line.startswith("import time:")], imported


def test_help_loads_nothing_heavy():
    done, _, imported = process("filter", "--help")
    assert done.returncode == 0
    assert "--tol" in done.stdout
    assert not imported & {"jax", "numpy", "pandas", "rich"}


def test_every_public_name_loads_and_none_in_the_manual_is_missing():
    documented = re.findall(r"^::: zakai\.(\w+)$", (EXAMPLES.parent / "docs/api.md").read_text(), re.MULTILINE)
    assert set(documented) <= set(dir(zakai))
    assert all(getattr(zakai, name).__name__.endswith(name) for name in zakai.__all__)


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="it needs HOME")
def test_the_cache_is_where_the_manual_says(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    with warnings.catch_warnings():
        cache.cache_compilations()
    caches = "Library/Caches" if sys.platform == "darwin" else ".cache"
    assert os.environ[cache.VARIABLE] == os.path.realpath(tmp_path / caches / "zakai")


def test_a_plain_run_fills_the_cache_and_loads_no_table_library():
    done, messages, imported = process(*NILE, "--json", "--out", "out.csv")
    assert (done.returncode, messages) == (0, [])
    assert json.loads(done.stdout)["loglik"] == pytest.approx(NILE_LOGLIK, abs=1e-8)
    assert os.listdir("cache/zakai")
    assert not imported & {"matplotlib", "pandas", "pyarrow", "xarray"}


def test_a_closed_pipe_and_an_unusable_cache_are_silent():
    reading, writing = os.pipe()
    os.close(reading)
    done, messages, _ = process(*NILE, cache="nile.csv", stdout=writing)
    os.close(writing)
    assert (done.returncode, messages) == (141, [])


def test_an_entry_of_the_cache_that_was_cut_short_is_replaced():
    process(*NILE)
    entries = sorted(Path("cache/zakai").iterdir(), key=lambda path: -path.stat().st_size)
    sizes = [entry.stat().st_size for entry in entries]
    os.truncate(entries[0], sizes[0] // 2)
    os.truncate(entries[1], 0)
    done, messages, _ = process(*NILE)
    assert (done.returncode, messages) == (0, [])
    assert [entry.stat().st_size for entry in entries] == pytest.approx(sizes, rel=0.1)


@pytest.mark.skipif(os.name != "posix", reason="it needs modes")
@pytest.mark.parametrize("variable, value", [("XDG_CACHE_HOME", "all"), (cache.VARIABLE, "all/zakai")])
@pytest.mark.parametrize(
    "path, mode, used",
    [("all", 0o755, True), ("all", 0o1777, True), ("all", 0o777, False)]
    + [("all/zakai", 0o1777, False), ("all/zakai/entry", 0o666, False)],
)
def test_the_cache_is_used_only_if_others_cannot_write_to_it(variable, value, path, mode, used, monkeypatch, capsys):
    Path("all/zakai").mkdir(0o755, parents=True)
    Path("all/zakai/entry").touch(0o644)
    os.chmod(path, mode)
    monkeypatch.setattr(os, "environ", {variable: value})
    with warnings.catch_warnings():
        cache.cache_compilations()
    assert os.environ.get(cache.VARIABLE) == (os.path.realpath("all/zakai") if used else None)
    assert capsys.readouterr().err.endswith(f"others can write to {os.path.realpath(path)}.\n") != used
