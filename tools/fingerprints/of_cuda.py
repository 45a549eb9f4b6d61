"""A CUDA launch as text."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from samebits.backend import Request, Workspace
from samebits_cuda import compiler
from samebits_cuda.kernel import Kernel
from samebits_cuda.preamble import preamble
from samebits_cuda.tuning import Gpu

PACKAGE = "samebits_cuda.planners"
DEVICE = Gpu(90, 132, 232448)
# A function, a type or a single constant. Anything else always counts.
_DEFINES = re.compile(
    r"(?:template <[^;{]*?> )?DEVICE [^(;{]*?(\w+)\(|(?:using|constexpr auto) (\w+) ="
    r"|__device__ const u32 (\w+)\[|#define (\w+)"
)


def launches(function: Callable[..., Any], request: Request, work: Workspace) -> list[str] | None:
    if (planned := function(request, work, DEVICE)) is None:
        return None
    return [
        repr((_code(kernel), blocks, [(int(a), getattr(a, "buffer", "")) for a in args], early))
        for kernel, blocks, args, early, _ in planned  # The hint to L2 cannot change a result.
    ]


@functools.cache
def _code(kernel: Kernel) -> str:
    files = compiler.included(compiler.source(kernel)).values()
    kept = reached([part for text in (preamble(kernel), *files) for part in _parts(text)])
    return hashlib.sha256(repr((compiler.OPTIONS, kept)).encode()).hexdigest()


def reached(parts: list[tuple[str | None, str, frozenset[str]]]) -> list[str]:
    """Of top-level parts, each with the name that it defines and those that it uses."""
    used = {word for name, _, words in parts if name is None for word in words}
    while more := {word for name, _, words in parts if name in used for word in words} - used:
        used |= more
    return [text for name, text, _ in parts if name is None or name in used]


@functools.cache
def _parts(source: str) -> list[tuple[str | None, str, frozenset[str]]]:
    parts = []
    for text in _top_level(re.sub(r"//.*", "", source)):
        defines = _DEFINES.match(text)
        name = next(filter(None, defines.groups())) if defines else None
        parts.append((name, text, frozenset(re.findall(r"\w+", text))))
    return parts


def _top_level(source: str) -> Iterator[str]:
    lines, depth = [], 0
    for line in filter(None, map(str.strip, source.splitlines())):
        lines.append(line)
        depth += line.count("{") - line.count("}") if not line.startswith("namespace") else 0
        if depth <= 0 and (line[-1] in ";}" or line.startswith(("#", "namespace"))):
            yield " ".join(lines)
            lines, depth = [], 0
    yield " ".join(lines)
