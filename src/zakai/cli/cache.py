"""JAX's cache of compiled programs. They are run as they are read, so nobody else may be able to write to it."""

import glob
import os
import re
import stat
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLE = "JAX_COMPILATION_CACHE_DIR"


def cache_compilations() -> None:
    """Before JAX is imported: give it the user's cache folder, if that can be written and is theirs alone."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    with suppress(OSError, RuntimeError):
        # The variable is set again only for a folder that passes.
        named = os.environ.pop(VARIABLE) if VARIABLE in os.environ else _default_folder()
        if not named:
            return
        folder = Path(named).resolve()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if exposed := _exposed(folder):
            print(f"zakai: the compilation cache is not used, since others can write to {exposed}.", file=sys.stderr)
            return
        os.environ[VARIABLE] = str(folder)
        _replace_damaged_entries(folder)


def _default_folder() -> Path:
    # platformdirs would ignore this variable on Windows, and wherever its path is relative.
    if parent := os.environ.get("XDG_CACHE_HOME"):
        return Path(parent, "zakai")
    from platformdirs import user_cache_path

    return user_cache_path("zakai", appauthor=False, opinion=False)


def _exposed(folder: Path) -> Path | None:
    """A path through which another user could change what the folder holds. Windows has no such modes."""
    if os.name != "posix":
        return None
    entries = folder.iterdir() if folder.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) else ()
    for path in (folder, *folder.parents, *entries):
        found = path.stat()
        # In a sticky folder, such as /tmp, others can add names but not replace ours.
        guarded = found.st_mode & stat.S_ISVTX and path in folder.parents
        shared = found.st_mode & stat.S_IWOTH or (found.st_mode & stat.S_IWGRP and not _own_group(found.st_gid))
        if found.st_uid not in (os.geteuid(), 0) or (shared and not guarded):
            return path
    return None


def _own_group(gid: int) -> bool:
    """Many systems give each user a group of their own, and let it write to all their files."""
    import grp
    import pwd

    with suppress(KeyError):
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
        return user.pw_uid != 0 and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return False


def _replace_damaged_entries(folder: Path) -> None:
    """JAX warns of an entry that was cut short and compiles again, but saves the result only if the entry is gone."""
    show = warnings.showwarning

    def mend(message: Warning | str, *where: Any, **how: Any) -> None:
        unread = re.match("Error reading persistent compilation cache entry for '(.*?)'", str(message))
        if not unread:
            return show(message, *where, **how)
        from jax._src.compilation_cache import decompress_executable

        for entry in folder.glob(f"{glob.escape(unread[1])}-*-cache"):
            try:
                decompress_executable(entry.read_bytes())
            except Exception:  # whichever compression is installed has errors of its own
                with suppress(OSError):
                    entry.unlink()

    warnings.showwarning = mend
    warnings.filterwarnings("always", "Error reading persistent compilation cache")
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
