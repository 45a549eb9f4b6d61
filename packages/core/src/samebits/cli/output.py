"""What the commands print."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator

import samebits as sb
from samebits.errors import printable
from samebits.files.checkpoint import Progress
from samebits.formats.layout import ceil_div

_LOGGED_STEPS = 10


def discard() -> None:
    """Silences a standard output that has failed, which would fail again when Python exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show(text: str, end: str = "\n") -> None:
    """Escapes what the stream's encoding lacks, as a redirected one on Windows lacks most."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except OSError as error:
        discard()
        if isinstance(error, BrokenPipeError):
            raise
        raise sb.FileError("standard output", None, error.strerror or str(error)) from error


@contextlib.contextmanager
def progress(quiet: bool = False, *, in_logs: bool = False) -> Iterator[Progress | None]:
    """Rewrites one line on a terminal. With `in_logs`, any other stream gets a few lines."""
    live = sys.stderr.isatty() and not quiet
    width = shutil.get_terminal_size().columns - 1

    def report(done: int, total: int, name: str) -> None:
        line = f"[{done + 1}/{total}] {printable(name)}"
        if live:
            print(f"\r{line:<{width}.{width}}", end="", file=sys.stderr, flush=True)
        elif done % ceil_div(total, _LOGGED_STEPS) == 0:
            print(line, file=sys.stderr, flush=True)

    try:
        yield report if live or (in_logs and not quiet) else None
    finally:
        if live:
            print(f"\r{'':<{width}}\r", end="", file=sys.stderr, flush=True)
