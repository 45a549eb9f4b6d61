"""JSON objects in configs, indexes and headers."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from samebits.errors import FileError
from samebits.files.faults import blame
from samebits.files.stored import MOST_HEADER_BYTES, Source


def parse(text: bytes | str, path: Path, tensor: str | None = None) -> dict[str, Any]:
    """From bytes, `json` itself takes UTF-8 and UTF-16, with or without a byte order mark."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(path, tensor, f"its JSON is malformed: {error}") from error
    if not isinstance(value, dict):
        raise FileError(path, tensor, f"its JSON is a {type(value).__name__}; expected an object")
    return value


def read(path: Path) -> dict[str, Any]:
    with blame(path):
        if (size := Source.at(path).size) > MOST_HEADER_BYTES:
            raise FileError(path, None, f"it has {size} bytes; the limit is {MOST_HEADER_BYTES}")
        return parse(path.read_bytes(), path)


def write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def word(value: object) -> str:
    """A name as people vary it: "AWQ" is "awq", and "GPTQ-v2" is "gptq_v2"."""
    return str(value).strip().lower().replace("-", "_")


@contextlib.contextmanager
def temporary_folder(files: Mapping[str, object], name: str = "model") -> Iterator[Path]:
    """A folder of these JSON files, for the `gguf` package, which reads only from folders.

    In the model's own, it would refuse a byte order mark and miss a caller's config.
    """
    with tempfile.TemporaryDirectory() as parent:
        (folder := Path(parent, name)).mkdir()
        for file, value in files.items():
            write(folder / file, value)
        yield folder
