"""Output that appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from samebits.errors import FileError
from samebits.files import companions
from samebits.files.faults import blame


@contextlib.contextmanager
def staged(out: Path, *, folder: bool = False, overwrite: bool) -> Iterator[Path]:
    """A path to write to, which becomes `out` if the block ends normally and vanishes otherwise."""
    with blame(out):
        check_free(out, folder=folder, overwrite=overwrite)
        target = _real(out)
        # Beside the target, so that the rename stays on one file system.
        with tempfile.TemporaryDirectory(".partial", ".samebits-", target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            if folder:
                new.mkdir()
            yield new
            for path in filter(Path.is_file, new.rglob("*")) if folder else [new]:
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            check_free(out, folder=folder, overwrite=overwrite)
            try:
                if folder and target.exists():
                    target.rename(old)
                new.replace(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)


@contextlib.contextmanager
def writing(file: BinaryIO) -> Iterator[BinaryIO]:
    """Closes a file. On a full disk that fails too, and must not hide the error with the tensor."""
    try:
        yield file
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
        raise
    file.close()


def check_free(out: Path, *, folder: bool = False, overwrite: bool) -> None:
    if not out.exists():
        if not _real(out).parent.is_dir():
            raise FileError(out, None, f"the folder {out.parent} does not exist")
        return
    if not (out.is_dir() if folder else out.is_file()):
        raise FileError(out, None, f"it exists and is not a {'folder' if folder else 'file'}")
    if folder and out.samefile(Path.cwd()):
        raise FileError(out, None, "the current folder cannot be replaced; name a new one")
    inside = list(out.iterdir()) if folder else []
    if folder and not inside:
        return
    if not overwrite:
        raise FileError(out, None, "it exists; --overwrite (overwrite=True) replaces it")
    # A slip of the path must not cost anyone a tree of unrelated files.
    has_weights = any(path.suffix == ".safetensors" for path in inside)
    has_trees = any(path.is_dir() and not companions.is_subfolder(path) for path in inside)
    if folder and (not has_weights or has_trees):
        raise FileError(
            out, None, "only a folder with safetensors files and no subfolders is overwritten"
        )


def _real(out: Path) -> Path:
    """Where a link leads. Replacing the link itself would leave its target stale."""
    target = Path(os.path.realpath(out))
    if target.is_symlink():
        raise FileError(out, None, "it is a loop of links")
    return target
