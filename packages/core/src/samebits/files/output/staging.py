"""The one writer of every command and function: output appears whole, and nothing else changes."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from samebits.errors import FileError
from samebits.files.checkpoint import Checkpoint
from samebits.files.faults import blame
from samebits.files.folders import locate
from samebits.files.folders.companions import CONFIG
from samebits.files.output import protection, replacing

_SCRATCH_SUFFIX = ".partial"
# An empty mount point has this.
_NOT_CONTENT = ("lost+found", replacing.PREFIX)


class Output:
    """A file, or a checkpoint's folder. Making one only resolves and checks the path.

    `inputs` are being read meanwhile. `companions` will be in the folder beside the weights and
    the config.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        folder: bool = False,
        overwrite: bool,
        inputs: Sequence[Checkpoint] = (),
        companions: Collection[Path] = (),
    ) -> None:
        self.name = locate.local(name)
        """For messages. All else uses the resolved path, which `build/../work` shows to differ."""
        self._is_folder, self._overwrite = folder, overwrite
        self._inputs, self._companions = inputs, companions
        if not folder and os.fspath(name).endswith(("/", os.sep)):
            raise FileError(name, None, "this names a folder, but the output is one file")
        with blame(self.name):
            self._path = Path(os.path.realpath(self.name))
            if cause := self._fault_of_name() or self._fault():
                raise FileError(self.name, None, cause)

    def _fault_of_name(self) -> str | None:
        first = Path(*self.name.parts[:1])
        if first.name.startswith("~") and len(self.name.parts) > 1 and not first.exists():
            return f"the folder {first} does not exist"
        if self._path.is_symlink():
            return "it is a loop of links"
        # As in the Hub's cache, other links may lead to the same data, and nothing can find them.
        if self._overwrite and self.name.is_symlink() and self._path.is_file():
            return f"it is a link, and others may share {self._path}; name that, or remove the link"
        return None

    def _fault(self) -> str | None:
        path, replaced, added = self._path, [self._path], [self._path]
        if path.exists() and not (path.is_dir() if self._is_folder else path.is_file()):
            return f"it exists and is not a {'folder' if self._is_folder else 'file'}"
        if self._is_folder:
            brought = [*self._companions, Path(CONFIG)]
            own = replacing.own_files(path, brought) if path.exists() else set()
            replaced = [path / name for name in sorted(own)]
            added = [path / locate.WEIGHTS, path / CONFIG]
        for source in self._inputs:
            if harm := protection.harm(source, replaced, added):
                return harm
        if path.exists() and not self._overwrite and not _is_empty(path):
            return "it exists; --overwrite (overwrite=True) replaces it"
        if self._is_folder:
            for file in [*replaced, *(path / name for name in self._companions)]:
                if file.is_dir() and not file.is_symlink():
                    return f"its {file.name} is a folder, where a checkpoint has a file"
                if file.parent != Path(os.path.realpath(file.parent)) or file.parent.is_file():
                    return (
                        f"its {file.parent.name} is a link or a file, and cannot take {file.name}"
                    )
        return None

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """A path to write to. It becomes the output only if the block ends normally."""
        with blame(self.name), _parents(self._path), self._scratch() as scratch:
            new = scratch / "new"
            if self._is_folder:
                new.mkdir()
            yield new
            files = (
                [file for file in new.rglob("*") if file.is_file()] if self._is_folder else [new]
            )
            for file in files:
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            if cause := self._fault():
                raise FileError(self.name, None, cause)
            self._commit(new, [file.relative_to(new) for file in files])

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A folder on the output's file system: inside an output folder, which may be a mount."""
        prefix = f"{replacing.PREFIX}{hashlib.sha256(bytes(self._path)).hexdigest()[:8]}-"
        left = [*self._path.parent.glob(f"{prefix}*"), *self._path.glob(f"{prefix}*")]
        for path in (each for each in left if each.suffix == _SCRATCH_SUFFIX):
            message = f"{path} was left by a run that was killed, unless that is still going"
            warnings.warn(f"{message}; delete it to free its space", stacklevel=2)
        home = self._path if self._path.is_dir() else self._path.parent
        scratch = Path(tempfile.mkdtemp(_SCRATCH_SUFFIX, prefix, home))
        try:
            yield scratch
        finally:
            # While the marker stands, the only copies of the old files are in there.
            if not os.path.lexists(replacing.marker_of(scratch, self._path)):
                shutil.rmtree(scratch, ignore_errors=True)

    def _commit(self, new: Path, names: Collection[Path]) -> None:
        path = self._path
        if not self._is_folder:
            _keep_permissions(path, new)
            new.replace(path)
            return
        if not path.exists():
            try:
                new.rename(path)
                return
            except OSError:
                if not (self._overwrite and path.is_dir()):  # Another rank has just made it.
                    raise
        old_weights, new_weights = sorted(replacing.weight_files(path)), replacing.weight_files(new)
        for name in names:
            # Private weights stay private, in however many shards.
            is_new_shard = old_weights and name in new_weights and not (path / name).exists()
            _keep_permissions(path / (old_weights[0] if is_new_shard else name), new / name)
        replacing.replace(path, replacing.own_files(path, names), new, names)


def _is_empty(path: Path) -> bool:
    return path.is_dir() and all(name.startswith(_NOT_CONTENT) for name in os.listdir(path))


def _keep_permissions(old: Path, new: Path) -> None:
    # There may be no old file, and only root can give a file away.
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)
        if hasattr(os, "chown"):
            os.chown(new, -1, old.stat().st_gid)
            os.chown(new, old.stat().st_uid, -1)


@contextlib.contextmanager
def _parents(path: Path) -> Iterator[None]:
    """Makes the missing parent folders, and removes the empty ones again after a failure."""
    missing = [parent for parent in path.parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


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
