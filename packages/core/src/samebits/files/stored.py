"""An array as it lies in a file."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from samebits.arrays import Extent, HostArray, dtypes
from samebits.errors import ArgumentError, FileError
from samebits.files.checkpoint import Entry
from samebits.files.faults import blame

MOST_HEADER_BYTES = 100_000_000
MOST_DIMENSIONS = 8
MOST_ELEMS = 2**40
_CHANGED = "the file has changed since it was loaded"


@dataclass(frozen=True)
class Source:
    """A file as it was when its header was read."""

    path: Path
    size: int
    identity: tuple[int, int]
    """Its inode and mtime."""
    changed: int
    """Its ctime, which no copy can keep."""
    access: tuple[int, ...]
    """Its mode, owner and count of links. Changing those moves the ctime too."""

    @staticmethod
    def of(path: Path, file: BinaryIO) -> "Source":
        s = os.fstat(file.fileno())
        access = s.st_mode, s.st_uid, s.st_gid, s.st_nlink
        return Source(path, s.st_size, (s.st_ino, s.st_mtime_ns), s.st_ctime_ns, access)

    def has_content_of(self, earlier: "Source") -> bool:
        same_file = (self.size, self.identity) == (earlier.size, earlier.identity)
        return same_file and (self.changed == earlier.changed or self.access != earlier.access)

    @staticmethod
    def at(path: Path) -> "Source":
        with blame(path):
            if not path.is_file():
                path.lstat()  # Raises if nothing is there.
                cause = "it is not a regular file" if path.exists() else "it is a broken link"
                raise ArgumentError(cause)
            with path.open("rb") as file:
                return Source.of(path, file)


def check_unchanged(sources: Iterable[Source]) -> None:
    for source in sources:
        if not Source.at(source.path).has_content_of(source):
            raise FileError(source.path, None, _CHANGED)


@dataclass(frozen=True)
class Stored:
    source: Source
    name: str
    extent: Extent
    offset: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extent.shape

    @property
    def end(self) -> int:
        return self.offset + self.extent.nbytes

    def fault(self, cause: str) -> FileError:
        return FileError(self.source.path, self.name, cause)

    def check_present(self) -> None:
        if self.end > self.source.size:
            raise self.fault(
                f"the file is truncated: it has {self.source.size} bytes, and this tensor ends "
                f"at byte {self.end}"
            )

    def expect(self, shape: tuple[int, ...], *allowed: str) -> "Stored":
        if self.shape != shape or self.extent.dtype not in allowed:
            raise self.fault(
                f"it is {self.extent.dtype} of shape {self.shape}; expected "
                f"{' or '.join(allowed)} of shape {shape}"
            )
        return self

    def read(self) -> HostArray:
        """A copy, since the pages of a mapped file would stay in the process's memory."""
        path = self.source.path
        with blame(path, self.name), path.open("rb") as file:
            data = np.empty(self.extent.nbytes, np.uint8)
            file.seek(self.offset)
            is_whole = file.readinto(data.data) == data.size
            if not (is_whole and Source.of(path, file).has_content_of(self.source)):
                raise self.fault(_CHANGED)
        return data.view(dtypes.numpy_dtype(self.extent.dtype)).reshape(self.shape)

    def entry(self) -> Entry:
        return Entry(*self.extent, self.read, self.source.path)


def is_shape(sizes: object) -> bool:
    """Whether a header's list of sizes is within the limits. A zero excuses no other size."""
    if not isinstance(sizes, list | tuple) or len(sizes) > MOST_DIMENSIONS:
        return False
    elems = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            return False
        elems *= max(size, 1)
    return elems <= MOST_ELEMS


def shape_fault(sizes: object) -> str:
    return (
        f"its shape is {sizes!s:.80}; expected at most {MOST_DIMENSIONS} sizes, none negative, "
        f"and at most {MOST_ELEMS} elements"
    )


def raw_bytes(array: HostArray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
