"""Faults that users of other kernels have met, each with an answer worked out by hand."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray, dtypes
from samebits.backend import Encoding
from samebits_conformance.case import Case, Problem
from samebits_conformance.cases import building as b
from samebits_conformance.source import cast


def cases(format: spec.Format) -> Iterator[Case]:
    usual = b.default(format)

    def hazard(op: str, name: str, build: Callable[..., Problem], *arguments: Any) -> Case:
        return Case(f"{op}:{format.name}:hazard:{name}", lambda _: build(usual, *arguments))

    if isinstance(format.encoder, spec.CodebookEncoder):
        yield hazard("quantize", "short_last_block", _short_last_block)
        yield hazard("quantize", "one_nan", _one_nan)
        yield hazard("quantize", "largest_block", _largest_block)
        yield hazard("quantize", "tiny_block", _tiny_block)
        if format.encoder.sign_code:
            yield hazard("quantize", "tiny_negative", _tiny_negative)
    if format.name == "int4_group":
        yield hazard("quantize", "exact_division", _exact_division)
        yield hazard("dequantize", "zero_points", _zero_points)
    if format.name == "mxfp4":
        yield hazard("dequantize", "scale_ends", _scale_ends)
        for rule in format.params["scale_rule"].choices:
            yield hazard("quantize", f"scale_rule_{rule}", _scale_rule, rule)
    if format.name == "fp8_block":
        yield hazard("quantize", "double_rounding", _double_rounding)
    if format.nesting is not None:
        yield hazard("quantize", "one_nan_nested", _one_nan_nested)
        yield hazard("quantize", "mean_order", _mean_order)
    if format.matmul is None:
        return
    for k in (256, 1024):
        yield hazard("matmul", f"bias_once_k{k}" if k > 256 else "bias_once", _bias_once, k)
    yield hazard("matmul", "subnormal_bias", _subnormal_bias)
    yield hazard("matmul", "large_activations", _large_activations)
    if format.matmul.sum == "whole_row":
        yield hazard("matmul", "longest_row", _longest_row)
    if format.blocks.span == "flat":
        yield hazard("matmul", "nan_in_next_row", _nan_in_next_row)
    if "block_size" in format.params or usual.block_elems == 32:
        yield hazard("matmul", "scale_per_group", _scale_per_group)
    for m in (1, 8, 9) if format.name == "q8_0" else ():
        yield hazard("matmul", f"k_tail_m{m}", _k_tail, m)


def _code_of(encoding: Encoding, level: float) -> int:
    return encoding.format.decoder.table.index(spec.F32(level))


def _bytes(*runs: tuple[int, int, int]) -> HostArray:
    """Runs of (high nibble, low nibble, count)."""
    return np.array([high << 4 | low for high, low, count in runs for _ in range(count)], np.uint8)


def _short_last_block(encoding: Encoding) -> Problem:
    one = _code_of(encoding, 1.0)
    codes = _bytes((one, one, 32), (one, encoding.zero_code, 1))
    known = {"absmax": cast([1, 0.5], "float32"), "codes": codes}
    return Problem("quantize", x=cast([1] * 64 + [0.5], "float32"), encoding=encoding, known=known)


def _one_nan(encoding: Encoding) -> Problem:
    x, one = cast([2] * 100 + [np.nan] + [2] * 91, "float16"), _code_of(encoding, 1.0)
    codes = _bytes((one, one, 32), (0, 0, 32), (one, one, 32))
    known = {"absmax": b.as_result([2, np.nan, 2], "float32"), "codes": codes}
    return Problem("quantize", x=x, encoding=encoding, known=known)


def _largest_block(encoding: Encoding) -> Problem:
    codes = _bytes((_code_of(encoding, 1.0), _code_of(encoding, -1.0), 1))
    known = {"absmax": cast([2.0**127], "float32"), "codes": codes}
    x = cast([2.0**127, -(2.0**127)], "float32")
    return Problem("quantize", x=x, encoding=encoding, known=known)


def _tiny_block(encoding: Encoding) -> Problem:
    codes = _bytes((encoding.zero_code, encoding.zero_code, 32))
    known = {"absmax": cast([0], "float32"), "codes": codes}
    return Problem(
        "quantize", x=cast([1e-38, -1e-38] * 32, "float32"), encoding=encoding, known=known
    )


def _tiny_negative(encoding: Encoding) -> Problem:
    known = {"codes": _bytes((3, 8, 1), (0, 0, 1))}
    x = cast([4, -2e-38, -0.0, -1e-40], "float32")
    return Problem("quantize", x=x, encoding=encoding, known=known)


def _exact_division(encoding: Encoding) -> Problem:
    """The scale is 0.9375. 4.6875 is exactly 5 of it, and 2.5 and 3.5 of it are exact ties."""
    x = cast([[14.0625, 4.6875, 2.34375, 3.28125]], "float32")
    known = {"scales": cast([[0.9375]], "float16"), "codes": _bytes((5, 15, 1), (4, 2, 1))[None]}
    return Problem("quantize", x=x, encoding=encoding, known=known)


def _zero_points(encoding: Encoding) -> Problem:
    points, codes = np.array([0, 1, 2, 7, 8, 9, 14, 15]), np.arange(16)
    w = b.tensor_of(encoding, (8, 16), {"code": codes, "scale": 0.5, "zero_point": points})
    known = {"out": cast((codes - points[:, None]) / 2, "float32")}
    return Problem("dequantize", w=w, known=known)


def _scale_ends(encoding: Encoding) -> Problem:
    scales = np.array([134, 255, 0, 16, 17, 254], np.uint8)
    known = b.as_result([[128], [np.nan], [0], [0], [2.0**-110], [2.0**127]], "float32")
    return Problem("dequantize", w=b.ones(encoding, (6, 1), scale=scales), known={"out": known})


def _scale_rule(encoding: Encoding, rule: str) -> Problem:
    """Each bound, and its neighbours. 4 is the largest level's power of two, so its scale is 1."""
    amax = [*b.around(4), *b.around(6), *b.around(7)]
    first_of_two = {"floor": 9, "even": 7, "rceil": 5, "ceil": 2}[rule]
    scales = np.array([127 + (i >= first_of_two) for i in range(9)], np.uint8)
    scales[0] = 126 if rule == "floor" else 127
    encoding = Encoding.of(encoding.format.name, {"scale_rule": rule})
    x, known = cast(amax, "float32")[:, None], {"scales": scales[:, None]}
    return Problem("quantize", x=x, encoding=encoding, known=known)


def _double_rounding(encoding: Encoding) -> Problem:
    """Through f16, the second value would become the tie that the third is."""
    x = cast([[448, 1.0000001 + 0.0625, 1.0625, -0.0]], "float32")
    known = {
        "scales": cast([[1]], "float32"),
        "codes": np.array([[0x7E, 0x39, 0x38, 0x80]], np.uint8),
    }
    return Problem("quantize", x=x, encoding=encoding, known=known)


def _nested_blocks(encoding: Encoding, amax: Any, known: dict[str, HostArray]) -> Problem:
    nested = Encoding.of(encoding.format.name, {"block_size": 32, "nested": True})
    return Problem("quantize", x=np.repeat(cast(amax, "float32"), 32), encoding=nested, known=known)


def _one_nan_nested(encoding: Encoding) -> Problem:
    """The mean is that of the first and the last outer block, which is short."""
    amax = [2] * 256 + [100] * 255 + [np.nan] + [5] * 128
    known = {
        "nested_offset": cast([3], "float32"),
        "nested_absmax": b.as_result([1, np.nan, 2], "float32"),
        "absmax": np.array([0] * 512 + [255] * 128, np.uint8),
    }
    return _nested_blocks(encoding, amax, known)


def _mean_order(encoding: Encoding) -> Problem:
    """In pairs the sum is 2^24 + 2. From the left it would be 2^24, and exactly it is 2^24 + 3."""
    known = {"nested_offset": cast([2**22 + 0.5], "float32")}
    return _nested_blocks(encoding, [2**24, 1, 1, 1], known)


def _product(w: sb.QuantizedTensor, x: Any, answer: Any, dtype: str, bias: Any = None) -> Problem:
    known = b.as_result(np.broadcast_to(answer, (x.shape[0], w.shape[0])), dtype)
    return Problem("matmul", x=x, w=w, bias=bias, dtype=dtype, known={"out": known})


def _bias_once(encoding: Encoding, k: int) -> Problem:
    x = b.ones(encoding.activation, (2, k))
    return _product(b.ones(encoding, (3, k)), x, k + 1, "float16", cast([1] * 3, "float16"))


def _subnormal_bias(encoding: Encoding) -> Problem:
    k = b.width(encoding, 32)
    bias = cast([1e-40, -1e-40, 2.0**-126], "float32")
    x = np.zeros((1, k), dtypes.numpy_dtype("bfloat16"))
    return _product(b.ones(encoding, (3, k)), x, [0, 0, 2.0**-126], "float32", bias)


def _large_activations(encoding: Encoding) -> Problem:
    """The sum is 2^20, which bf16 holds and which any 16-bit step on the way would overflow."""
    return _product(b.ones(encoding, (3, 256)), cast([[4096] * 256], "float16"), 2**20, "bfloat16")


def _longest_row(encoding: Encoding) -> Problem:
    """The sum is 131071 * 128^2, just below 2^31."""
    k = spec.load().matmul.whole_row_max_k
    w, x = (b.ones(each, (1, k), code=-128) for each in (encoding, encoding.activation))
    return _product(w, x, k * 128**2 / 127**2, "bfloat16")


def _nan_in_next_row(encoding: Encoding) -> Problem:
    """Rows of 96 in blocks of 64: block 3 starts with row 2, just past the end of row 1."""
    w = b.ones(encoding, (4, 96), scale=cast([1, 1, 1, np.nan, 1, 1], "float32"))
    return _product(w, cast([[1] * 96], "float32"), [96, 96, np.nan, 96], "float16")


def _scale_per_group(encoding: Encoding) -> Problem:
    params = {"block_size": 32} if "block_size" in encoding.params else {}
    w = b.ones(Encoding.of(encoding.format.name, params), (3, 128), scale=[1, 2, 4, 8])
    return _product(w, cast([[1] * 128], "float32"), 480, "float16")


def _k_tail(encoding: Encoding, m: int) -> Problem:
    return _product(b.ones(encoding, (3, 96)), cast([[127] * 96] * m, "float32"), 12192, "float32")
