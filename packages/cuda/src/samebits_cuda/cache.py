"""Compiled kernels on disk.

An entry is the SHA-256 of its content, then the content. It appears by a rename, so that any number
of processes can share the folder, and one that is damaged anyway is built again.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("SAMEBITS_CACHE_DIR"):
        return Path(chosen) / "cuda"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samebits/cuda")


def get(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, built if need be. A cache that cannot be written only costs time."""
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        content = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(content).digest():
            return content
    content = build()
    with contextlib.suppress(OSError):
        _write(path, hashlib.sha256(content).digest() + content)
    return content


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
