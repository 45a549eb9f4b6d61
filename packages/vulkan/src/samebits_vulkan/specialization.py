"""The spec as GLSL: constants for what all formats share, specialization constants for the rest."""

import functools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from samebits import spec
from samebits.backend import Encoding, Field
from samebits.formats import codebook, constants
from samebits_vulkan import buffers, tuning

Scalar: TypeAlias = bool | int | float

BINDINGS = 8
DTYPES = (None, "float32", "float16", "bfloat16", "uint8", "int8", "int32")
LATE_DTYPE = len(DTYPES)
"""Tells a matmul shader to take a dtype from its arguments."""
CASTS = ("resize", "interleave", "fuse", "adjust")
"""What glsl/cast.comp can do."""

MOST_TABLE_SIZE = 16
"""Longer tables are not constants, and come in a buffer of `samebits_vulkan.lookups`."""

# Those below are each shader's own.
_FIRST_ID = 32
_PIECE_MEMBERS = (
    "byte",
    "count",
    "bits",
    "lanes",
    "lane_bit",
    "lane_step",
    "run",
    "first",
    "shift",
)
_FIELD_MEMBERS = ("dtype", "bits", "elems", "record_values", "record_bytes", "piece_count")
_TABLE_SIZES = {
    "TABLE": MOST_TABLE_SIZE,
    "CELL_THRESHOLDS": codebook.CELLS,
    "CELL_CODES": codebook.CELLS,
}
# Ones, where a shader divides by them in a branch that is not taken.
_NO_PIECE = spec.Piece(byte=0, count=0, bits=8)


def dtype_code(dtype: str | None) -> int:
    return DTYPES.index(dtype)


@functools.cache
def _most_pieces() -> int:
    formats = spec.load().formats.values()
    return max(len(field.pieces) for format in formats for field in format.fields.values())


def of_field(name: str, field: Field | None) -> dict[str, Scalar]:
    """The constants that describe `field` to a shader as the field `name`."""
    pieces = () if field is None else field.pieces
    members = (
        (dtype_code(None), 8, 1, 1, 1, 0)
        if field is None
        else (
            *(dtype_code(field.dtype), field.bits, field.elems or 1),
            *(field.record_values, field.record_bytes, len(pieces)),
        )
    )
    values = dict(zip(_FIELD_MEMBERS, members, strict=True))
    for index in range(_most_pieces()):
        p = pieces[index] if index < len(pieces) else _NO_PIECE
        lanes = (len(p.lanes), p.lanes[0], p.lane_step)
        numbers = (p.byte, p.count, p.bits, *lanes, p.run, p.first, p.shift)
        values |= {f"{m}_{index}": n for m, n in zip(_PIECE_MEMBERS, numbers, strict=True)}
    return {f"{name}_{member}".upper(): value for member, value in values.items()}


@functools.cache
def of_encoding(encoding: Encoding) -> Mapping[str, Scalar]:
    values: dict[str, Scalar] = {}
    for name, value in constants.of(encoding).items():
        if not isinstance(value, tuple):
            values[name] = value
        elif size := _TABLE_SIZES.get(name):
            entries = value if len(value) <= size else ()
            padded = entries + (type(value[0])(0),) * (size - len(entries))
            values |= {f"{name}_{index}": entry for index, entry in enumerate(padded)}
    for name, chosen in constants.choices_of(encoding).items():
        values[name] = constants.CHOICES[name].index(chosen)
    for name in spec.FIELD_NAMES:
        values |= of_field(name, encoding.fields.get(name))
    return values


def header() -> str:
    """The text of spec.glsl."""
    return "\n".join([*_fixed(), *_specialized(), ""])


def _declaration(name: str, value: Scalar) -> str:
    if isinstance(value, bool):
        return f"const bool {name} = {str(value).lower()};"
    if isinstance(value, float):
        return f"const float {name} = {repr(value).replace('inf', '1.0 / 0.0')};"
    return f"const uint {name} = {value % 2**32}u;"


def _fixed() -> Iterator[str]:
    shared = constants.shared()
    fills = [name for name in ("X_FILL", "PLANE_FILL", "MATMUL_FILL", "CAST_FILL") if shared[name]]
    assert not fills, f"the shaders mask with zeros, and the spec's {fills} are not"
    ue8m0 = spec.load().ue8m0
    activation = Encoding.of(spec.load().matmul.block_activation, {})
    of_x = constants.of(activation)
    assert constants.choices_of(activation)["MULTIPLIER"] == "limit_over_amax"
    assert not (of_x["STORES_AMAX"] or of_x["TIES_AWAY"]), "glsl/activations.glsl does neither"
    values = {
        **shared,
        "UE8M0_BIAS_DIFFERENCE": ue8m0.bias_difference,
        "UE8M0_LARGEST_EXPONENT": ue8m0.largest_exponent,
        **{f"X_{name}": of_x[name] for name in ("LIMIT", "ZERO_BLOCK_SCALE")},
        "CELLS": codebook.CELLS,
        "MOST_PIECES": _most_pieces(),
        "MOST_TABLE_SIZE": MOST_TABLE_SIZE,
        "BINDINGS": BINDINGS,
        "LATE_DTYPE": LATE_DTYPE,
        "THREADS": tuning.THREADS,
        "DEQUANTIZE_RUN_ELEMS": tuning.DEQUANTIZE_RUN_ELEMS,
        "CENTER_RUN_ELEMS": tuning.CENTER_RUN_ELEMS,
        "REPACK_RUN_ELEMS": tuning.REPACK_RUN_ELEMS,
        "TRANSPOSE_SIDE": tuning.TRANSPOSE_SIDE,
        "TILE_ROWS": buffers.TILE_ROWS,
        "CHUNK_ELEMS": buffers.CHUNK_ELEMS,
        **{(dtype or "absent").upper(): dtype_code(dtype) for dtype in DTYPES},
    }
    for name, choices in {**constants.CHOICES, "CAST": CASTS}.items():
        values |= {f"{name}_{choice.upper()}": index for index, choice in enumerate(choices)}
    for name, value in values.items():
        assert not isinstance(value, tuple)
        yield _declaration(name, value)


def _specialized() -> Iterator[str]:
    """Their defaults are one format's, since a compiler needs some. The host sets them all."""
    defaults = of_encoding(Encoding.of("nf4", {}))
    for number, (name, value) in enumerate(defaults.items(), _FIRST_ID):
        yield f"layout(constant_id = {number}) {_declaration(name, value)}"
    for name, size in _TABLE_SIZES.items():
        # Not an array, which a driver would copy into each thread's memory to index it.
        kind = "float" if isinstance(defaults[f"{name}_0"], float) else "uint"
        choices = "".join(f"if (i == {i}u) entry = {name}_{i}; " for i in range(1, size))
        yield f"{kind} {name}(uint i) {{ {kind} entry = {name}_0; {choices}return entry; }}"
    for name in map(str.upper, spec.FIELD_NAMES):
        pieces = (
            f"Piece({', '.join(f'{name}_{member.upper()}_{index}' for member in _PIECE_MEMBERS)})"
            for index in range(_most_pieces())
        )
        members = ", ".join(f"{name}_{member.upper()}" for member in _FIELD_MEMBERS)
        yield f"#define {name}_FIELD Field({members}, Piece[]({', '.join(pieces)}))"
