"""A Triton launch as text."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from samebits import arrays
from samebits.backend import Request, Slot, Workspace
from samebits_triton import launch, offline, replay
from samebits_triton.static import Static
from samebits_triton.strides import DeclinedError

PACKAGE = "samebits_triton.kernels"
DEVICE = offline.TARGETS["sm_90"]


def launches(function: Callable[..., Any], request: Request, work: Workspace) -> list[str] | None:
    recorder, texts = replay.Recorder(interpreted=False), []
    try:
        function(request, work, recorder)
    except DeclinedError:
        return None
    for kernel, programs, args, constants in recorder.steps:
        code, attributes = _reached(kernel.fn)
        given = launch.compiler_arguments(kernel, constants, DEVICE)
        read = {name: _read(value, attributes) for name, value in given.items()}
        texts.append(repr((code, programs, launch.map_arguments(_buffer, args), read)))
    return texts


def _buffer(buffer: Any) -> Any:
    if isinstance(buffer, Slot):
        return buffer.address.buffer, int(buffer.address), buffer.dtype
    return hashlib.sha256(arrays.to_numpy(buffer).tobytes()).hexdigest()


@functools.cache
def _read(value: Any, attributes: frozenset[str]) -> str:
    if not isinstance(value, Static):
        return repr(value)
    return repr({name: each for name, each in vars(value).items() if name in attributes})


@functools.cache
def _reached(kernel: Callable[..., Any]) -> tuple[str, frozenset[str]]:
    """A hash of the functions and constants that a kernel reaches, and the attributes it reads."""
    functions, texts, attributes = [kernel], [], set()
    for function in functions:
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        tree.body = tree.body[ast.get_docstring(tree) is not None :]
        texts.append(ast.unparse(tree))
        for node in ast.walk(tree):
            attributes |= {node.attr} if isinstance(node, ast.Attribute) else set()
            value = _global(node, function.__globals__)
            inner = getattr(value, "fn", value)
            if inspect.isfunction(inner) and inner.__module__.startswith(PACKAGE):
                functions += [inner] * (inner not in functions)
            elif type(value).__name__ == "constexpr" or isinstance(value, int | float | str):
                texts.append(f"{function.__qualname__}: {ast.unparse(node)} = {value!r}")
    return hashlib.sha256(repr(sorted(set(texts))).encode()).hexdigest(), frozenset(attributes)


def _global(node: ast.AST, names: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute) and inspect.ismodule(owner := _global(node.value, names)):
        return getattr(owner, node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None
