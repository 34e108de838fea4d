"""Output files: checked before any work, and either whole or absent."""

import io
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from zakai.errors import InputError

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

TABLE_SUFFIXES = (".csv", ".parquet", ".nc")
FIT_SUFFIXES = (".toml", *TABLE_SUFFIXES)
PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_output(path: Path, suffixes: Sequence[str], taken: Sequence[Path] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of the files already `taken`. No suffixes means any."""
    with blaming(path):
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


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """Turn a failure to write into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write the file: {error.strerror or error}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write to, which takes the place of `path` only if the writing ends well."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.part")
    with blaming(path):
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())  # a network drive may tell only now that it is full
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Give a file in memory, whose contents then replace those of `path`.

    Libraries must write to this and not to the disk. When that is full, HDF5 crashes and Pillow cuts a JPEG short.
    """
    yield (contents := io.BytesIO())
    with replacing(path) as draft:
        draft.write_bytes(contents.getvalue())


def save_netcdf(data: "xr.Dataset | xr.DataTree", path: Path) -> None:
    with writing(path) as file:
        file.write(data.to_netcdf(engine="h5netcdf"))


def save_figure(figure: "Figure", path: Path) -> None:
    with writing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
