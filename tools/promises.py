"""Records what a release promises: `python -m tools.promises VERSION`. A test holds us to it."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import pickle
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import samebits as sb
from samebits_conformance import cli, digests

FOLDER = Path(__file__).with_name("released")
_MODULES = (
    *("samebits", "samebits.backend", "samebits.cast", "samebits.nn", "samebits.reference"),
    *("samebits.spec", "samebits.torch", "samebits_conformance"),
    *("samebits_cpu", "samebits_cuda", "samebits_triton", "samebits_vulkan"),
)
# Users get these from a call, and never build one. The spec's follow its YAML, which may grow.
_NOT_BUILT = ("samebits.spec", "samebits:PreparedWeight")


def parameters(function: Any) -> str:
    """As written, without annotations, and with Ellipsis for a default that is not plain."""

    def bare(each: inspect.Parameter) -> inspect.Parameter:
        plain = each.default in (None, each.empty) or isinstance(each.default, int | float | str)
        return each.replace(annotation=each.empty, default=each.default if plain else ...)

    return str(inspect.Signature([*map(bare, inspect.signature(function).parameters.values())]))


def flags() -> dict[str, list[str]]:
    """By command. Each is stopped where it would parse its arguments."""
    parsers = {}
    for main in (cli.main, importlib.import_module("samebits.cli").main):
        stop = mock.patch.object(ArgumentParser, "parse_args", autospec=True, side_effect=EOFError)
        with stop as parse, contextlib.suppress(EOFError):
            main([])
        parser = parse.call_args.args[0]
        parsers[parser.prog] = parser
        for action in parser._actions:
            parsers |= action.choices if isinstance(action.choices, dict) else {}
    return {name: sorted(parser._option_string_actions) for name, parser in parsers.items()}


def _public() -> Iterator[tuple[str, Any]]:
    for module in map(importlib.import_module, filter(importlib.util.find_spec, _MODULES)):
        for name in (*module.__all__, *vars(module).get("_LAZY", ())):
            yield (path := f"{module.__name__}:{name}"), (value := getattr(module, name))
            for owner in value.__mro__ if inspect.isclass(value) else ():
                if owner.__module__.startswith("samebits"):
                    names = (each for each in vars(owner) if not each.startswith("_"))
                    yield from ((f"{path}.{each}", getattr(value, each)) for each in names)


def record(version: str) -> None:
    def described(path: str, value: Any) -> str | None:
        built = inspect.isclass(value) and not issubclass(value, Exception)
        called = inspect.isfunction(value) or (built and not path.startswith(_NOT_BUILT))
        return parameters(value) if called else None

    folder = FOLDER / version
    folder.mkdir(parents=True)
    names = {path: described(path, value) for path, value in _public()}
    lines = ",\n".join(f" {json.dumps(path)}: {json.dumps(each)}" for path, each in names.items())
    (folder / "names.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")
    (folder / "flags.json").write_text(json.dumps(flags()) + "\n", "utf-8")
    # The digests alone, since each is of a case's inputs, which its name seeds.
    (folder / "digests.txt").write_text("".join(f"{d}\n" for d in digests.frozen().values()))
    w = sb.quantize(np.arange(512, dtype=np.float32).reshape(2, 256), "nf4", nested=True)
    (folder / "tensor.pickle").write_bytes(pickle.dumps(w))
    sb.save({"w": w}, folder / "checkpoint.safetensors")


if __name__ == "__main__":
    record(sys.argv[1])
