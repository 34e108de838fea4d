"""A disk that fills up at any point of a file: one error, and what was there before stays."""

import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

import zakai as zk
from zakai.spde.named import pose

resource = pytest.importorskip("resource")

EXAMPLES = Path(__file__).parent.parent / "examples"
MODEL, DATA = EXAMPLES / "nile.toml", EXAMPLES / "nile.csv"


@contextmanager
def room_for(size):
    """No file can grow past so many bytes. As on a full disk, a write is first cut short, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@cache
def filtered():
    return zk.filter(zk.load_model(MODEL), DATA)


@cache
def field():
    return zk.spde.solve(*pose("heat", None, 16, 0.1, 0.05))


def save_stream(path):
    stream = zk.Stream(filtered().model)
    stream.update(year=1871, flow=1120)
    stream.save(path)


WRITERS = {
    **dict.fromkeys(["a.csv", "a.parquet", "a.nc"], lambda path: filtered().save(path)),
    **dict.fromkeys(["a.png", "a.jpg", "a.pdf", "a.svg"], lambda path: filtered().plot(path)),
    "field.nc": lambda path: field().save(path),
    "field.gif": lambda path: field().animate(path),
    "a.state": save_stream,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_one_error_and_the_old_file_stays(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    before = path.read_bytes()
    with pytest.raises(zk.InputError, match=f"{name}: cannot write the file"), room_for(len(before) - 100):
        WRITERS[name](path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def command(*arguments, room=resource.RLIM_INFINITY, feed=""):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    call = [sys.executable, "-B", "-c", f"{limit}; import zakai.cli; zakai.cli.main()", *map(str, arguments)]
    return subprocess.run(call, input=feed, capture_output=True, text=True)


def test_the_command_says_so_in_one_line(tmp_path):
    done = command("filter", MODEL, DATA, "--out", path := tmp_path / "x.nc", room=4096)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"zakai: {path}: cannot write the file: File too large.\n"
    assert not list(tmp_path.iterdir())


def test_a_stream_loses_no_line_to_a_full_disk(tmp_path):
    arguments, feed = ("stream", MODEL, "--state", tmp_path / "s"), DATA.read_text()
    stopped = command(*arguments, room=12_000, feed=feed)
    assert stopped.returncode == 2 and stopped.stderr.count("\n") == 1
    assert str(tmp_path / "s") in stopped.stderr and "File too large" in stopped.stderr
    lines = (stopped.stdout + command(*arguments, feed=feed).stdout).splitlines()
    assert [int(line.split('"rows": ')[1].split(",")[0]) for line in lines] == list(range(1, 101))
