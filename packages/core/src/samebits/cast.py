"""The casts that prepare weights for other libraries' kernels. docs/operations.md has examples.

Packed 4-bit data is uint8, with the first element in the low nibble. Every cast takes `backend=`
and `out=` like the other operations, and works at any size and alignment.
"""

from typing import Any

from samebits.arrays import Array
from samebits.backend import Backend
from samebits.ops.apply import apply

__all__ = [
    "adjust_ue8m0_scale_for_half",
    "blockscale_to_groupscale",
    "compact_to_u4",
    "extend_to_u8",
    "extend_to_u16",
    "fuse_scales_and_zeros",
    "interleave_output_dims",
    "transpose_u4",
]

_Backend = str | Backend | None


def extend_to_u8(packed: Any, count: int, *, backend: _Backend = None, out: Any = None) -> Array:
    """The first `count` 4-bit codes, one to a byte."""
    return apply("extend_to_u8", backend, out, packed=packed, count=count)


def extend_to_u16(
    src: Any, count: int, bits: int = 4, *, backend: _Backend = None, out: Any = None
) -> Array:
    """The first `count` codes of 4 or 8 bits, as uint16."""
    return apply("extend_to_u16", backend, out, src=src, count=count, bits=bits)


def compact_to_u4(codes: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """The low four bits of each byte, packed flat. An odd count is padded with 0."""
    return apply("compact_to_u4", backend, out, codes=codes)


def transpose_u4(
    packed: Any, rows: int, cols: int, *, backend: _Backend = None, out: Any = None
) -> Array:
    """A 4-bit matrix of `rows` by `cols`, packed flat, as its transpose, packed flat."""
    return apply("transpose_u4", backend, out, packed=packed, rows=rows, cols=cols)


def fuse_scales_and_zeros(
    scales: Any, zeros: Any = None, *, backend: _Backend = None, out: Any = None
) -> Array:
    """float16 pairs `(scale, -zero * scale)` along the last dimension. Zeros may be uint8 too."""
    return apply("fuse_scales_and_zeros", backend, out, scales=scales, zeros=zeros)


def interleave_output_dims(a: Any, b: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """`a` in the even columns and `b` in the odd ones, for elements of 1, 2 or 4 bytes."""
    return apply("interleave_output_dims", backend, out, a=a, b=b)


def adjust_ue8m0_scale_for_half(scales: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """UE8M0 exponents as float16's, clamped to its finite range. In place with `out=scales`."""
    return apply("adjust_ue8m0_scale_for_half", backend, out, scales=scales)


def blockscale_to_groupscale(
    scales: Any, dtype: Any, block_size: int, *, backend: _Backend = None, out: Any = None
) -> Array:
    """Each scale as float16 or bfloat16, repeated `block_size` times along the last dimension."""
    return apply(
        "blockscale_to_groupscale", backend, out, scales=scales, dtype=dtype, block_size=block_size
    )
