"""The `samebits` command."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import samebits as sb
from samebits import spec
from samebits.backend import Backend, registry, self_check
from samebits.cli import checkpoints, demo, demo_text, models, output
from samebits.errors import printable
from samebits.files.faults import need

_STOPS = ("SIGTERM", "SIGHUP")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="samebits", description=sb.__doc__)
    parser.add_argument("--version", action="version", version=f"samebits {sb.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    models.add_to(commands)
    checkpoints.add_to(commands)
    commands.add_parser("doctor", help="list each backend's devices, or why it has none")
    _add_demo(commands)
    options = parser.parse_args(argv)
    try:
        if "run" in options:
            with _as_command():
                options.run(options)
            return 0
        if options.command == "doctor":
            return doctor()
        return 0 if _demo(options) else 1
    except sb.Error as error:
        print(f"samebits: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(f"samebits: {getattr(interrupt, '__notes__', ['interrupted'])[0]}", file=sys.stderr)
        return 130
    except BrokenPipeError:
        output.discard()  # As in `| head`.
        return 141


def _add_demo(commands: Any) -> None:
    text = "generate with SmolLM2 and compare the bits with a GPU's, or multiply layers everywhere"
    parser = commands.add_parser("demo", help=text, description=text)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--text", action="store_true", help="generate (the default, if no other option is given)")
    add("--layers", action="store_true", help="multiply two of its layers on every backend")
    add = parser.add_argument
    add("--model", metavar="PATH", help=f"a safetensors file or folder (default: {demo.MODEL})")
    add("--backend", action="append", metavar="NAME", help="only this one; repeatable")
    add("--format", action="append", metavar="NAME", help="of the layers; repeatable")


def _demo(options: argparse.Namespace) -> bool:
    if options.text and options.format:
        raise sb.ArgumentError("--format is for --layers; the known digests are of one format")
    if options.text or not (options.layers or options.model or options.backend or options.format):
        try:
            checkpoint = sb.load(options.model or demo.MODEL)
            need("tokenizers")
        except (sb.FileError, sb.UnsupportedError) as error:
            if options.text:
                raise
            print(f"Cannot generate text: {error}\nMultiplying layers instead.")
        else:
            verdicts = [demo_text.run(checkpoint, name) for name in options.backend or [None]]
            return all(verdicts)
    return demo.run(options.model, options.backend, options.format)


@contextmanager
def _as_command() -> Iterator[None]:
    """Shows a warning as one line, and lets a kill or a hang-up clean up as Ctrl-C does."""
    is_main = threading.current_thread() is threading.main_thread()
    stops = [number for number in signal.Signals if is_main and number.name in _STOPS]
    # Under nohup, a hang-up must stay ignored.
    stops = [number for number in stops if signal.getsignal(number) == signal.SIG_DFL]
    for number in stops:
        signal.signal(number, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"samebits: warning: {printable(str(message))}", file=sys.stderr
            )
            yield
    finally:
        for number in stops:
            signal.signal(number, signal.SIG_DFL)


def doctor() -> int:
    print(f"samebits {sb.__version__}, spec {spec.load().digest[:12]}")
    for name, status in sb.backends().items():
        for device in status.devices:
            emulated = ", emulated: the same bits, slowly" if device.emulated else ""
            print(f"{name:<10} {device.id:<7} {device.name} ({device.driver}){emulated}")
            for line in _examine(registry.get_backend(name), device.id):
                print(f"{'':<10} {line}")
        if not status.available:
            print(f"{name:<10} unavailable: {status.reason}")
        if status.fix is not None:
            print(f"{'':<10} fix: {status.fix}")
    return 0


def _examine(backend: Backend, device: str) -> list[str]:
    """Launches kernels, since only that shows a missing C compiler or a faulty driver."""
    try:
        faults = list(self_check.faults(backend, device))
    except sb.UnsupportedError as error:
        return [f"note: not checked, since {error}"]
    except Exception as error:  # Compilers and drivers raise errors of their own.
        return [f"unusable: {error if isinstance(error, sb.Error) else repr(error)}"]
    return [f"unusable: {each}" for each in faults] + [
        f"note: {n}" for n in (backend.notes(device) if backend.api_version > 1 else ())
    ]
