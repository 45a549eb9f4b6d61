"""Refuses a forced path that a device lacks."""

from collections.abc import Sequence

from samebits import UnsupportedError
from samebits.backend import Request


def require_path(request: Request, paths: Sequence[str], setting: str = "matmul_path") -> None:
    if request.path not in (None, *paths):
        raise UnsupportedError(
            f"{setting} is {request.path!r}; {request.place.device} has only {', '.join(paths)}"
        )
