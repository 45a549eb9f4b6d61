"""Caches: one in memory that is safe among threads, and one on disk that processes share."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def unique(build: _Function) -> _Function:
    """`functools.cache` for results whose identity matters, by positional arguments.

    With `functools.cache`, threads that miss together get different results. Here all get one.
    """
    made: dict[Hashable, object] = {}

    @functools.wraps(build)
    def first(*arguments: Hashable) -> object:
        return made.setdefault(arguments, build(*arguments))

    return cast(_Function, functools.update_wrapper(functools.cache(first), build))


def folder(kind: str) -> Path:
    if chosen := os.environ.get("SAMEBITS_CACHE_DIR"):
        return Path(chosen) / kind
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samebits", kind
    )


def _path(kind: str, key: str) -> Path:
    return folder(kind) / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"


def read(kind: str, key: str) -> bytes | None:
    """An entry is the SHA-256 of its content, then the content. A damaged one counts as absent."""
    with contextlib.suppress(OSError):
        stored = _path(kind, key).read_bytes()
        content = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(content).digest():
            return content
    return None


def write(kind: str, key: str, content: bytes) -> None:
    """Writes by an atomic rename. A failure is ignored, since it only costs time later."""
    with contextlib.suppress(OSError):
        folder(kind).mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=folder(kind), suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(hashlib.sha256(content).digest() + content)
            os.replace(partial, _path(kind, key))
        finally:
            Path(partial).unlink(missing_ok=True)


def stored(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, built if need be."""
    if (content := read(kind, key)) is None:
        write(kind, key, content := build())
    return content
