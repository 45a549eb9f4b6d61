"""What is launched: a shader with its constants, on windows of memory."""

import functools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits.backend import Encoding
from samebits.caching import unique
from samebits_vulkan import shaders, specialization
from samebits_vulkan.shaders import Shader
from samebits_vulkan.specialization import BINDINGS, Scalar

PUSH_WORDS = 32
"""All that Vulkan guarantees."""


def _word(value: Scalar) -> int:
    if isinstance(value, float):
        return int(struct.unpack("<I", struct.pack("<f", value))[0])
    return value % 2**32


@dataclass(frozen=True, eq=False)
class Kernel:
    """One pipeline. Formats that a shader cannot tell apart get the same object."""

    shader: Shader
    constants: tuple[int, ...]

    @staticmethod
    @functools.cache
    def of(shader: str, encoding: Encoding | None, **own: Scalar) -> "Kernel":
        of_format = {} if encoding is None else specialization.of_encoding(encoding)
        values = {"ALIGNED": False, **of_format, **own}
        names = shaders.all_shaders()[shader].constants
        return _intern(shader, tuple(_word(values[name]) for name in names))


@unique
def _intern(shader: str, constants: tuple[int, ...]) -> Kernel:
    return Kernel(shaders.all_shaders()[shader], constants)


class Window(NamedTuple):
    """The bytes of an allocation that one binding of a launch may touch."""

    memory: Any
    """A `heap.Memory` or, while a call is planned, the name of a buffer."""
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class Launch(NamedTuple):
    kernel: Kernel
    groups: int
    windows: Mapping[str, Window]
    """By the shader's name for the buffer. Those that it does not touch may be left out."""
    arguments: Mapping[str, Scalar | Sequence[int]]
    """A pitch that does not fit 32 bits is never used: the window then holds one row."""
    group_work: int = 2**18
    """Roughly the multiply-adds of a workgroup. The default is a streaming shader's."""

    @property
    def work(self) -> int:
        return self.groups * self.group_work

    def bound(self) -> list[Window]:
        """By binding. Each needs something, so an unused one repeats an output."""
        shader, used = self.kernel.shader, {n: w for n, w in self.windows.items() if w.nbytes > 0}
        spare = next(used[name] for name in shader.outputs if name in used)
        bound = []
        for names in shader.slots:
            (window,) = [used[name] for name in names if name in used] or [spare]
            bound.append(window)
        return bound

    def push_words(self, starts: Sequence[int]) -> list[int]:
        """`starts` says where in its binding each window starts."""
        words = [*starts, *[0] * (BINDINGS - len(starts))]
        for name in self.kernel.shader.arguments:
            value = self.arguments[name]
            words += map(_word, value if isinstance(value, Sequence) else (value,))
        return words + [0] * (PUSH_WORDS - len(words))
