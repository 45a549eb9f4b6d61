"""The spec as C++ constants and types, put in front of a kernel's source."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from samebits.backend import Encoding, Field
from samebits.formats import constants
from samebits.spec import FIELD_NAMES
from samebits_cuda import sizes
from samebits_cuda.kernel import Kernel, cpp_type


def preamble(kernel: Kernel) -> str:
    lines = ['#include "types.cuh"', *_declare(constants.shared() | sizes.FOR_KERNELS)]
    # For each field, the buffer that holds it, or null.
    lines.append(f"struct Buffers {{ u8 {', '.join(f'*{name}' for name in FIELD_NAMES)}; }};")
    if kernel.encoding is not None:
        lines += _format(kernel.encoding)
    if kernel.encoding is not None and kernel.encoding.format.matmul is not None:
        lines += ["namespace activation {", *_format(kernel.encoding.activation), "}"]
    own = dict(kernel.constants)
    # A cast's type is declared by the kernel itself, further down.
    if "CAST" in own:
        lines.append(f"#define CAST {own.pop('CAST')}")
    return "\n".join([*lines, *_declare(own), ""])


def field_type(name: str) -> str:
    return name.title().replace("_", "")


def _declare(values: Mapping[str, Any]) -> Iterable[str]:
    for name, value in values.items():
        if isinstance(value, str):
            yield f"using {name} = {value};"
        elif isinstance(value, tuple):
            # Floats go by their bits, since NVRTC has no literal for a NaN.
            is_float = isinstance(value[0], float)
            words = np.array(value, np.float32).view(np.uint32).tolist() if is_float else value
            yield f"__device__ const u32 {name}[] = {{{', '.join(map(hex, words))}}};"
        elif math.isinf(value):  # Nor for an infinity.
            yield f"#define {name} __uint_as_float({np.float32(value).view(np.uint32):#x}u)"
        else:
            yield f"constexpr auto {name} = {_literal(value)};"


def _literal(value: bool | int | float) -> str:
    return f"{value.hex()}f" if isinstance(value, float) else str(value).lower()


def _field(field: Field | None) -> str:
    if field is None:
        return "NoField"
    pieces = [
        f"Piece<{p.byte}, {p.count}, {p.bits}, {len(p.lanes)}, {p.lanes[0]}, {p.lane_step}, "
        f"{p.run}, {p.first}, {p.shift}>"
        for p in field.pieces
    ]
    numbers = (field.bits, field.elems or 0, field.record_values, field.record_bytes)
    return f"Field<{', '.join([cpp_type(field.dtype), *map(str, numbers), *pieces])}>"


def _format(encoding: Encoding) -> list[str]:
    fields = {field_type(name): _field(encoding.fields.get(name)) for name in FIELD_NAMES}
    lines = list(_declare({**fields, **constants.of(encoding)}))
    for name, chosen in constants.choices_of(encoding).items():
        lines.append(f"enum class {name.title()} {{ {', '.join(constants.CHOICES[name])} }};")
        lines.append(f"constexpr auto {name} = {name.title()}::{chosen};")
    return lines
