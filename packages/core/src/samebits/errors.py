"""Everything that samebits raises on purpose."""


class Error(Exception):
    """The base of every error below."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the operation does not take."""


class ShapeError(ArgumentError):
    """A shape does not fit the format or another operand."""


class DTypeError(ArgumentError, TypeError):
    """An operand has the wrong type or element type."""


class DeviceError(Error, ValueError):
    """Operands live on different devices, or where the backend cannot reach them."""


class UnsupportedError(Error):
    """The format or the backend does not have this operation."""


class OutlierError(UnsupportedError, ValueError):
    """A weight has an outlier so large that folding would harm the rest of its row."""


class BackendUnavailableError(Error):
    """A backend cannot run on this machine. `fix` is a command that would help, or None."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        super().__init__(reason, fix)
        self.reason = reason
        self.fix = fix

    def __str__(self) -> str:
        return self.reason if self.fix is None else f"{self.reason}; run: {self.fix}"


class OutOfMemoryError(Error, MemoryError):
    """A device has no room for a result. Dropping arrays and calling again may work."""


class DeviceLostError(Error, RuntimeError):
    """A device has stopped working, and its arrays are gone. Only a new process can use it."""


class SpecError(Error):
    """A file of the spec is malformed."""


class FileError(Error):
    """A checkpoint cannot be read or written. `path` and `tensor` are None where none applies."""

    def __init__(self, path: object, tensor: str | None, cause: str) -> None:
        super().__init__(path, tensor, cause)
        self.path = None if path is None else str(path)
        self.tensor = tensor
        self.cause = cause

    def __str__(self) -> str:
        tensor = None if self.tensor is None else f"tensor {self.tensor}"
        return printable(": ".join(part for part in (self.path, tensor, self.cause) if part))


def printable(text: str) -> str:
    """Text from a file, with escapes for whatever a terminal would obey instead of showing."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
