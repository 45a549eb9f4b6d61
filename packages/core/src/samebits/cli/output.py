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
    """Once standard output has failed. Python would fail again when it flushes at exit."""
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
def progress(quiet: bool) -> Iterator[Progress | None]:
    """One line that is rewritten on a terminal, and a few lines in a log."""
    live = sys.stderr.isatty() and not quiet
    width = shutil.get_terminal_size().columns - 1

    def report(done: int, total: int, name: str) -> None:
        line = f"[{done + 1}/{total}] {printable(name)}"
        if live:
            print(f"\r{line:<{width}.{width}}", end="", file=sys.stderr, flush=True)
        elif done % ceil_div(total, _LOGGED_STEPS) == 0:
            print(line, file=sys.stderr, flush=True)

    try:
        yield None if quiet else report
    finally:
        if live:
            print(f"\r{'':<{width}}\r", end="", file=sys.stderr, flush=True)
