"""The spec as C++ constants and types, put in front of a kernel's source."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from samebits import codebook, spec
from samebits.backend import Encoding, Field
from samebits_cuda import buffers
from samebits_cuda.kernel import FIELDS, Kernel, cpp_type

_MULTIPLIERS = {
    "limit/amax": "limit_over_amax",
    "1/step": "inverse_step",
    "(1/amax)*limit": "inverse_amax_times_limit",
}


def preamble(kernel: Kernel) -> str:
    lines = ['#include "types.cuh"', *_declare(_shared())]
    if kernel.encoding is not None:
        lines += _format(kernel.encoding)
    constants = dict(kernel.constants)
    # A cast's type is declared by the kernel itself, further down.
    if "CAST" in constants:
        lines.append(f"#define CAST {constants.pop('CAST')}")
    return "\n".join([*lines, *_declare(constants), ""])


def field_type(name: str) -> str:
    return name.title().replace("_", "")


def _declare(constants: Mapping[str, Any]) -> Iterable[str]:
    for name, value in constants.items():
        if isinstance(value, str):
            yield f"using {name} = {value};"
        elif isinstance(value, tuple):
            # C++ has no empty array, so a table that a format lacks is one zero.
            kind = "float" if not value or isinstance(value[0], float) else "u32"
            items = ", ".join(map(_literal, value or (0.0,)))
            yield f"__device__ const {kind} {name}[] = {{{items}}};"
        else:
            yield f"constexpr auto {name} = {_literal(value)};"


def _literal(value: bool | int | float) -> str:
    return f"{value.hex()}f" if isinstance(value, float) else str(value).lower()


def _shared() -> dict[str, Any]:
    loaded = spec.load()
    arithmetic, matmul = loaded.arithmetic, loaded.matmul
    matmul_fills = (masking.fill or 0 for masking in loaded.operations["matmul"].buffers.values())
    return {
        "NAN_F32": arithmetic.nan("float32"),
        "NAN_F16": arithmetic.nan("float16"),
        "NAN_BF16": arithmetic.nan("bfloat16"),
        "BLOCK_FLOOR": arithmetic.block_floor,
        "SCALE_FLOOR": arithmetic.scale_floor,
        "RECIPROCAL_CEILING": arithmetic.reciprocal_ceiling,
        "RECIPROCAL_PRESCALE": arithmetic.reciprocal_prescale,
        "FACTOR_FLOOR": matmul.factor_floor,
        "UNIT_ELEMS": matmul.unit_elems,
        "SLICES": matmul.slices,
        "X_FILL": loaded.fill("quantize", "x"),
        "PLANE_FILL": loaded.fill("dequantize", "planes"),
        "MATMUL_FILL": max(matmul_fills, key=abs),
        "TILE_ROWS": buffers.TILE_ROWS,
        "SLAB_ELEMS": buffers.SLAB_ELEMS,
    }


def _field(field: Field | None) -> str:
    if field is None:
        return "NoField"
    pieces = [
        f"Piece<{p.byte}, {p.count}, {p.bits}, {len(p.lanes)}, {p.lanes[0]}, {p.lane_step}, "
        f"{p.run}, {p.first}, {p.shift}>"
        for p in field.pieces
    ]
    sizes = (field.bits, field.elems or 0, field.record_values, field.record_bytes)
    return f"Field<{', '.join([cpp_type(field.dtype), *map(str, sizes), *pieces])}>"


def _format(encoding: Encoding) -> list[str]:
    """Every name is declared for every format, since C++ looks names up in untaken branches too."""
    format, encoder = encoding.format, encoding.format.encoder
    before, after = encoding.divisor_factors or (1.0, 1.0)
    cells = codebook.cells(encoder) if isinstance(encoder, spec.CodebookEncoder) else ()
    constants: dict[str, Any] = {field_type(n): _field(encoding.fields.get(n)) for n in FIELDS}
    constants |= {
        "BLOCK_ELEMS": encoding.block_elems or 0,
        "SUB_BLOCK_ELEMS": encoding.sub_block_elems or 0,
        "PADDED": format.blocks.tail == "padded",
        "LARGEST_CODE": encoding.largest_code,
        "ZERO_CODE": encoding.zero_code,
        "TABLE_SIZE": len(format.decoder.table),
        "TABLE": format.decoder.table,
        "HAS_DIVISOR": encoding.divisor_factors is not None,
        "DIVISOR_BEFORE": before,
        "DIVISOR_AFTER": after,
        "CELL_SCALE": codebook.CELL_SCALE,
        "CELL_THRESHOLDS": tuple(cell.threshold for cell in cells),
        "CELL_CODES": tuple(cell.above << 8 | cell.below for cell in cells) or (0,),
        "SIGN_CODE": getattr(encoder, "sign_code", 0),
        "LIMIT": float(getattr(encoder, "limit", 1)),
        "TIES_AWAY": int(getattr(encoder, "ties", None) == "away"),
        "STORES_AMAX": getattr(encoder, "stores", None) == "amax",
        "ZERO_BLOCK_SCALE": float(getattr(encoder, "zero_block_scale", 0)),
        "ZERO_BLOCK_CODE": getattr(encoder, "zero_block_code", 0),
    }
    if format.matmul is not None:
        words = np.array(encoding.integer_table or (0,) * 16, np.int8).view("<i4")
        constants |= {f"TABLE_WORD_{i}": int(word) for i, word in enumerate(words)}
        constants |= {
            "X_BLOCK_ELEMS": encoding.activation.block_elems or 0,
            "PRODUCT_FACTOR": encoding.product_factor,
            "SCALE_STRIDE": int(format.blocks.size != "tensor"),
        }
    multiplier = _MULTIPLIERS[getattr(encoder, "multiplier", "limit/amax")]
    return [
        *_declare(constants),
        f"constexpr auto FAMILY = Family::{getattr(encoder, 'family', 'none')};",
        f"constexpr auto MULTIPLIER = Multiplier::{multiplier};",
    ]
