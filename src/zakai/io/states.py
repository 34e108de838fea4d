"""A stream's saved state: a zip archive of `state.json` and `numbers.bin`, with nothing in it that could be run.

In the JSON, {"$at": offset, "$shape": [...]} stands for an array of the little-endian float64 in `numbers.bin`.
"""

import glob
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from zakai.errors import InputError
from zakai.io.outputs import blaming, writing

FORMAT, VERSION = "zakai stream", 1


def write_state(path: Path, state: dict[str, Any]) -> None:
    """The file is whole or as it was, also after a power cut."""
    arrays, size = [], 0

    def refer(array: np.ndarray) -> dict[str, Any]:
        nonlocal size
        arrays.append(np.asarray(array, "<f8").tobytes())
        size += array.size
        return {"$at": size - array.size, "$shape": array.shape}

    text = json.dumps({"format": FORMAT, "version": VERSION, **state}, default=refer)
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("state.json"), text)
        archive.writestr(zipfile.ZipInfo("numbers.bin"), b"".join(arrays))


def read_state(path: Path) -> dict[str, Any]:
    with unless_damaged(path), zipfile.ZipFile(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError
        numbers = np.frombuffer(archive.read("numbers.bin"), "<f8")

        def resolve(found: dict[str, Any]) -> Any:
            if found.keys() != {"$at", "$shape"}:
                return found
            return numbers[found["$at"] :][: prod(found["$shape"])].reshape(found["$shape"]).astype(float)

        state = json.loads(archive.read("state.json"), object_hook=resolve)
        if state["format"] != FORMAT:
            raise ValueError
        if state["version"] > VERSION:
            raise InputError(f"{path}: the state has format version {state['version']}, so it needs a newer zakai.")
    return state


@contextmanager
def unless_damaged(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from None
    except (zipfile.BadZipFile, OSError, EOFError, LookupError, ValueError, TypeError, ArithmeticError, RuntimeError):
        raise InputError(
            f"{path}: this is not a stream's state, or it is cut short or damaged. Name another file, or delete this "
            "one to start afresh."
        ) from None


@contextmanager
def claimed(path: Path) -> Iterator[IO[bytes]]:
    """Be the only process that uses a state. Gives the lock file, which is kept if it is not left empty."""
    target = Path(os.path.realpath(path))
    name = target.with_name(f"{target.name}.lock")
    while True:
        with name.open("a+b", buffering=0) as lock:
            if not _lock(lock):
                raise InputError(f"{path}: another stream is using this state. Stop that one, or name another file.")
            if os.fstat(lock.fileno()).st_nlink:  # else its owner has just finished, and removed it
                for draft in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 12}.part"):
                    draft.unlink(missing_ok=True)
                try:
                    yield lock
                finally:
                    if not os.fstat(lock.fileno()).st_size:
                        with suppress(OSError):
                            name.unlink()
                return


def post(outbox: IO[bytes], text: str) -> None:
    """Add all of the text to a lock file, or else empty it."""
    rest = text.encode()
    with blaming(outbox.name):
        try:
            while rest:
                rest = rest[outbox.write(rest) :]
        except OSError:
            outbox.truncate(0)
            raise


def _lock(file: IO[bytes]) -> bool:
    """The system lets go of it when the process ends, in whatever way."""
    if os.name != "posix":
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
