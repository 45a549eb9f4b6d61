"""Gives every failure the file and the tensor that it concerns."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from samebits.errors import ArgumentError, FileError, UnsupportedError


@contextlib.contextmanager
def blame(path: object, tensor: str | None = None) -> Iterator[None]:
    """Turns the system's errors and refused values into a FileError. The innermost use wins."""
    try:
        yield
    except OSError as error:
        raise FileError(path, tensor, error.strerror or str(error)) from error
    except ArgumentError as error:
        raise FileError(path, tensor, str(error)) from error
    except MemoryError as error:
        raise FileError(path, tensor, f"out of memory: {error}".removesuffix(": ")) from error
    except KeyboardInterrupt as interrupt:
        if not hasattr(interrupt, "__notes__"):
            interrupt.add_note(str(FileError(path, tensor, "interrupted")))
        raise


def need(package: str) -> Any:
    """A package of the extra `files`. Importing it on use keeps `import samebits` light."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnsupportedError(
            f"this needs the package {package}, which the extra `files` of samebits installs; "
            f"run: pip install {package}"
        ) from error
