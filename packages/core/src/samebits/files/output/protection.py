"""Keeps an output from replacing or hiding a file of the checkpoint that is being read."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from samebits.files.checkpoint import Checkpoint
from samebits.files.folders import companions, locate

_MOST_LINKS = 40
_Identity = tuple[int, int, int]


def harm(source: Checkpoint, replaced: Iterable[Path], added: Iterable[Path]) -> str | None:
    """What it would do to `source`, if these files were replaced or removed, and those written."""
    files = [*source._files]
    if source._folder is not None:
        # A report of `inspect` is no part of a model, and may be written there again.
        names = companions.names(source._folder)
        files += [source._folder / name for name in names if name.suffix != ".html"]
    needed = {_identity(step): file for file in files for step in _links_from(file)}
    for path in replaced:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if file := needed.get(_identity(path)):
                return f"it would replace {file}, which is a file of the input"
    for path in added:
        if _hides(path, source):
            return f"{path.name} would change what is read from {source._path}, which is the input"
    return None


def _identity(path: Path) -> _Identity:
    """Identifies a directory entry, however it is spelled. A hard link elsewhere is another."""
    folder = path.parent.stat()
    return folder.st_dev, folder.st_ino, path.lstat().st_ino


def _links_from(path: Path) -> Iterator[Path]:
    """The file and every link on the way to its data, as far as they exist."""
    with contextlib.suppress(OSError):
        for _ in range(_MOST_LINKS):
            path.lstat()
            yield path
            path = path.parent / path.readlink()


def _hides(path: Path, source: Checkpoint) -> bool:
    if source._path is None:
        return False
    by_folder = source._path.is_dir()
    folder = source._path if by_folder else source._path.parent
    if not (folder.exists() and path.parent.exists() and path.parent.samefile(folder)):
        return False
    own = {locate.shard(file.name) for file in source._files}
    is_gguf = any(name.lower().endswith(".gguf") for name in own)
    if locate.shard(path.name) in own or (path.name in companions.CONFIGS and not is_gguf):
        return True
    if not by_folder:
        return path.name == locate.WEIGHTS and locate.INDEX in own
    names = os.listdir(folder)
    return locate.candidates([*names, path.name]) != locate.candidates(names)
