"""Output files: checked before any work, and either whole or absent."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zakai.errors import InputError

TABLE_SUFFIXES = (".csv", ".parquet", ".nc")
FIT_SUFFIXES = (".toml", *TABLE_SUFFIXES)
PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_output(path: Path, suffixes: Sequence[str], taken: Sequence[Path] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of the files already `taken`. No suffixes means any."""
    try:
        target = Path(os.path.realpath(path))
        for other in taken:
            if str(target) == os.path.realpath(other) or target.exists() and other.exists() and target.samefile(other):
                raise InputError(f"{path}: writing this would overwrite {other}. Choose another name.")
        if suffixes and path.suffix.lower() not in suffixes:
            raise InputError(f"{path}: the name must end in one of: {', '.join(suffixes)}.")
        if not target.parent.is_dir():
            raise InputError(f"{path}: there is no folder {path.parent}. Create it first.")
        if target.exists() and not target.is_file():
            raise InputError(f"{path}: this is {'a folder' if target.is_dir() else 'not a file'}. Choose another name.")
        if not os.access(target.parent, os.W_OK) or target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"{path}: cannot write the file: Permission denied.")
    except OSError as error:
        raise InputError(f"{path}: cannot write the file: {error.strerror}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write to, which takes the place of `path` only if the writing ends well."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.part")
    try:
        yield draft
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write the file: {error.strerror or error}.") from None
    finally:
        draft.unlink(missing_ok=True)


def save_figure(figure: Any, path: Path) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower())
