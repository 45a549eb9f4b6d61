"""The casts that prepare weights for other libraries' kernels. docs/operations.md has examples.

Packed 4-bit data is uint8, with the first element in the low nibble. Every cast takes `backend=`
and `out=` like the other operations, and works at any size and alignment.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from samebits import arrays
from samebits.arrays import Array, Extent, dtypes
from samebits.backend import Backend, Cast
from samebits.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from samebits.formats.layout import ceil_div
from samebits.ops import operands
from samebits.ops.call import Call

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
_BYTES = ("uint8",)
_HALVES = ("float16", "bfloat16")


def extend_to_u8(packed: Any, count: int, *, backend: _Backend = None, out: Any = None) -> Array:
    """The first `count` 4-bit codes, one to a byte."""
    packed, count = _packed(packed, "packed", count, 4)
    extent = Extent((count,), "uint8")
    return _run("extend_to_u8", {"packed": packed}, extent, backend, out, from_bits=4, to_bits=8)


def extend_to_u16(
    src: Any, count: int, bits: int = 4, *, backend: _Backend = None, out: Any = None
) -> Array:
    """The first `count` codes of 4 or 8 bits, as uint16."""
    if (bits := _integer(bits, "bits")) not in (4, 8):
        raise ArgumentError(f"bits is {bits}; expected 4 or 8")
    src, count = _packed(src, "src", count, bits)
    extent = Extent((count,), "uint16")
    return _run("extend_to_u16", {"src": src}, extent, backend, out, from_bits=bits, to_bits=16)


def compact_to_u4(codes: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """The low four bits of each byte, packed flat. An odd count is padded with 0."""
    codes = _array(codes, "codes", _BYTES)
    extent = Extent((ceil_div(math.prod(codes.shape), 2),), "uint8")
    return _run("compact_to_u4", {"codes": codes}, extent, backend, out, from_bits=8, to_bits=4)


def transpose_u4(
    packed: Any, rows: int, cols: int, *, backend: _Backend = None, out: Any = None
) -> Array:
    """A 4-bit matrix of `rows` by `cols`, packed flat, as its transpose, packed flat."""
    packed = _array(packed, "packed", _BYTES)
    rows, cols = _integer(rows, "rows"), _integer(cols, "cols")
    given, needed = math.prod(packed.shape), ceil_div(rows * cols, 2)
    if given != needed:
        raise ShapeError(f"packed has {given} bytes; {rows} rows by {cols} cols need {needed}")
    extent = Extent((needed,), "uint8")
    return _run("transpose_u4", {"packed": packed}, extent, backend, out, rows=rows, cols=cols)


def fuse_scales_and_zeros(
    scales: Any, zeros: Any = None, *, backend: _Backend = None, out: Any = None
) -> Array:
    """float16 pairs `(scale, -zero * scale)` along the last dimension. Zeros may be uint8 too."""
    inputs = {"scales": _array(scales, "scales", ("float16",))}
    if zeros is not None:
        inputs["zeros"] = _array(zeros, "zeros", ("float16", "uint8"))
        _check_same_shape(inputs)
    extent = Extent(_widened(inputs["scales"], 2), "float16")
    return _run("fuse_scales_and_zeros", inputs, extent, backend, out)


def interleave_output_dims(a: Any, b: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """`a` in the even columns and `b` in the odd ones, for elements of 1, 2 or 4 bytes."""
    a = _array(a, "a", [name for name in dtypes.MOVABLE if dtypes.numpy_dtype(name).itemsize <= 4])
    inputs = {"a": a, "b": _array(b, "b", (arrays.dtype(a),))}
    _check_same_shape(inputs)
    extent = Extent(_widened(a, 2), arrays.dtype(a))
    return _run("interleave_output_dims", inputs, extent, backend, out)


def adjust_ue8m0_scale_for_half(scales: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """UE8M0 exponents as float16's, clamped to its finite range. In place with `out=scales`."""
    scales = _array(scales, "scales", _BYTES)
    extent = arrays.extent(scales)
    return _run("adjust_ue8m0_scale_for_half", {"scales": scales}, extent, backend, out)


def blockscale_to_groupscale(
    scales: Any, dtype: Any, block_size: int, *, backend: _Backend = None, out: Any = None
) -> Array:
    """Each scale as float16 or bfloat16, repeated `block_size` times along the last dimension."""
    scales, name = _array(scales, "scales", dtypes.FLOATS), dtypes.float_name(dtype, "dtype")
    if name not in _HALVES:
        raise DTypeError(f"dtype is {name}; expected {' or '.join(_HALVES)}")
    size = _integer(block_size, "block_size", least=1)
    extent = Extent(_widened(scales, size), name)
    return _run(
        "blockscale_to_groupscale", {"scales": scales}, extent, backend, out, block_size=size
    )


def _array(value: Any, argument: str, allowed: Sequence[str]) -> Array:
    array = arrays.adopt(value, argument)
    if arrays.dtype(array) not in allowed:
        raise DTypeError(f"{argument} is {arrays.dtype(array)}; expected {' or '.join(allowed)}")
    return array


def _integer(value: Any, argument: str, least: int = 0) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{argument} is {value!r}; expected an integer of at least {least}")


def _packed(value: Any, argument: str, count: Any, bits: int) -> tuple[Array, int]:
    array, count = _array(value, argument, _BYTES), _integer(count, "count")
    given, needed = math.prod(array.shape), ceil_div(count * bits, 8)
    if given < needed:
        raise ShapeError(f"{argument} has {given} bytes; count = {count} needs {needed}")
    return array, count


def _check_same_shape(inputs: Mapping[str, Array]) -> None:
    (first, shape), (second, other) = ((name, tuple(a.shape)) for name, a in inputs.items())
    if shape != other:
        raise ShapeError(f"{second} has shape {other}; expected that of {first}, {shape}")


def _widened(array: Array, factor: int) -> tuple[int, ...]:
    *leading, last = array.shape or (1,)
    return (*leading, last * factor)


def _run(
    name: str,
    inputs: Mapping[str, Array],
    extent: Extent,
    backend: _Backend,
    out: Any,
    **params: int,
) -> Array:
    target = None if out is None else operands.check_out(out, extent, "out")
    call = Call(backend, {**inputs, **operands.present(out=target)})
    cast = Cast(name, call.place, params)
    if not call.backend.supports_cast(cast):
        raise UnsupportedError(f"backend {call.backend.name} does not support {name}")
    dense = call.dense_all(inputs)
    result = call.target(extent, target, dense.values())
    if 0 not in extent.shape:
        call.backend.run_cast(cast, dense, {"out": result})
    result = call.deliver(result, target, arrays.place(next(iter(inputs.values()))))
    return result if out is None else out
