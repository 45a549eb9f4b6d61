"""The casts' interface. Their bytes are the conformance suite's business."""

import numpy as np
import pytest
import torch

import samebits as sb
from samebits import cast
from samebits.backend import Backend
from samebits.reference import ReferenceBackend

BYTES = np.arange(24, dtype=np.uint8).reshape(4, 6)
HALVES = BYTES.astype(np.float16)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_the_casts_undo_each_other_on_a_real_plane(backend):
    w = sb.quantize(torch.randn(6, 10), "int4_group")
    packed = w.planes["codes"]
    codes = cast.extend_to_u8(packed, 60, backend=backend).reshape(6, 10)
    expected = (codes.float() - w.planes["zeros"]) * w.planes["scales"]
    assert torch.equal(expected, sb.dequantize(w))
    assert torch.equal(cast.compact_to_u4(codes, backend=backend), packed.ravel())
    turned = cast.transpose_u4(packed, 6, 10, backend=backend)
    assert torch.equal(turned, cast.compact_to_u4(codes.T, backend=backend))
    assert cast.extend_to_u16(packed, 60, backend=backend).dtype == torch.uint16


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_exponents_can_be_adjusted_in_place(backend):
    scales = torch.tensor([0, 113, 127, 255], dtype=torch.uint8)
    assert cast.adjust_ue8m0_scale_for_half(scales, out=scales, backend=backend) is scales
    assert scales.tolist() == [0, 1, 15, 30]


def test_a_backend_written_without_casts_refuses_them():
    class Older(ReferenceBackend):
        supports_cast = Backend.supports_cast

    with pytest.raises(sb.UnsupportedError, match="does not support compact_to_u4"):
        cast.compact_to_u4(BYTES, backend=Older())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cast.extend_to_u8(BYTES, 49), sb.ShapeError, "24 bytes; count = 49 needs 25"),
        (lambda: cast.extend_to_u8(BYTES, -1), sb.ArgumentError, "count is -1"),
        (lambda: cast.extend_to_u8(BYTES, 2.0), sb.ArgumentError, "count is 2.0"),
        (lambda: cast.extend_to_u8(HALVES, 2), sb.DTypeError, "packed is float16; expected uint8"),
        (lambda: cast.extend_to_u16(BYTES, 25, bits=8), sb.ShapeError, "needs 25"),
        (lambda: cast.extend_to_u16(BYTES, 2, bits=2), sb.ArgumentError, "bits is 2"),
        (lambda: cast.compact_to_u4(BYTES, out=BYTES), sb.ShapeError, r"expected \(12,\)"),
        (lambda: cast.transpose_u4(BYTES, 4, 6), sb.ShapeError, "need 12"),
        (lambda: cast.fuse_scales_and_zeros(BYTES), sb.DTypeError, "scales is uint8"),
        (lambda: cast.fuse_scales_and_zeros(HALVES, HALVES.T), sb.ShapeError, "zeros has shape"),
        (lambda: cast.interleave_output_dims(BYTES, HALVES), sb.DTypeError, "b is float16"),
        (lambda: cast.interleave_output_dims(BYTES, BYTES[1:]), sb.ShapeError, "b has shape"),
        (lambda: cast.interleave_output_dims(*np.ones((2, 2))), sb.DTypeError, "a is float64"),
        (lambda: cast.blockscale_to_groupscale(HALVES, "float32", 2), sb.DTypeError, "dtype is"),
        (
            lambda: cast.blockscale_to_groupscale(HALVES, "float16", 0),
            sb.ArgumentError,
            "size is 0",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
