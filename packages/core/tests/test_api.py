import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import samebits as sb
from samebits import arrays
from samebits.ops import shortcuts

BACKENDS = ["reference", "triton"]
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((6, 96)).astype(np.float32)
X = RANDOM.standard_normal((3, 96)).astype(np.float32)
W = sb.quantize(WEIGHT, "nf4")


def raw(value):
    value = sb.to_host(value)
    if isinstance(value, sb.QuantizedTensor):
        return {name: plane.tobytes() for name, plane in value.planes.items()}
    return value.tobytes()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("format", "params", "planes"),
    [
        (
            "nf4",
            {"block_size": 64, "nested": False},
            {"codes": ((288,), "uint8"), "absmax": ((9,), "float32")},
        ),
        ("int8_rowwise", {}, {"codes": ((6, 96), "int8"), "absmax": ((6,), "float32")}),
        ("int8_tensorwise", {}, {"codes": ((6, 96), "int8"), "absmax": ((1,), "float32")}),
        ("q8_0", {}, {"blocks": ((6, 102), "uint8")}),
        (
            "q8_act",
            {"block_size": 64},
            {
                "codes": ((6, 128), "int8"),
                "scales": ((6, 2), "float32"),
                "sums": ((6, 2), "float32"),
            },
        ),
        (
            "int4_group",
            {"block_size": 64, "scale_dtype": "bfloat16"},
            {
                "codes": ((6, 48), "uint8"),
                "scales": ((6, 2), "bfloat16"),
                "zeros": ((6, 2), "uint8"),
            },
        ),
    ],
)
def test_a_tensor_describes_itself(format, params, planes):
    w = sb.quantize(WEIGHT.astype(np.float16), format, **params)
    assert (w.format, w.shape, w.dtype, dict(w.params)) == (format, (6, 96), "float16", params)
    assert {name: (p.shape, p.dtype.name) for name, p in w.planes.items()} == planes
    assert w.nbytes == sum(plane.nbytes for plane in w.planes.values())
    assert sb.dequantize(w).dtype == np.float16


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_result_is_of_the_first_operands_library(backend):
    x = torch.from_numpy(X).bfloat16().requires_grad_()
    as_numpy = X.astype(ml_dtypes.bfloat16)
    y = sb.matmul(x, W, backend=backend)
    assert (type(y), y.dtype) == (torch.Tensor, torch.bfloat16)
    y_numpy = sb.matmul(as_numpy, sb.prepare(W, backend=backend))
    assert type(y_numpy) is np.ndarray
    assert raw(y) == raw(y_numpy) == raw(sb.matmul(as_numpy, W))
    quantized = sb.quantize(x, "nf4", backend=backend)
    assert isinstance(quantized.planes["codes"], torch.Tensor)
    assert isinstance(sb.dequantize(quantized, backend=backend), torch.Tensor)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: x.astype(">f4"),
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: np.rec.fromarrays([x, np.zeros(x.shape, np.uint8)]).f0,
        lambda x: torch.from_numpy(-x)._neg_view(),
        OnlyDLPack,
    ],
)
def test_unusual_host_arrays_give_the_bytes_of_plain_ones(backend, disguise):
    assert raw(sb.quantize(disguise(WEIGHT), "nf4", backend=backend)) == raw(W)


def test_bf16_arrives_through_dlpack():
    x = torch.from_numpy(WEIGHT).bfloat16()
    assert raw(sb.quantize(OnlyDLPack(x), "q8_0")) == raw(sb.quantize(x, "q8_0"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantized_x_gives_the_bits_of_a_float_one(backend):
    p = sb.prepare(W, backend=backend)
    assert raw(sb.matmul(sb.quantize(X, "q8_act", block_size=64), p)) == raw(sb.matmul(X, W))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("empty", [np.empty, lambda shape, _: torch.empty(shape)])
def test_out_is_filled_and_returned(backend, empty):
    out = empty((6, 3), np.float32).T
    assert sb.matmul(X, W, out=out, backend=backend) is out
    assert raw(out) == raw(sb.matmul(X, W))
    planes = sb.QuantizedTensor.empty("nf4", (6, 96), block_size=32)
    assert sb.quantize(WEIGHT.astype(np.float16), "nf4", out=planes, backend=backend) is planes
    assert planes.dtype == "float16"
    assert raw(planes) == raw(sb.quantize(WEIGHT.astype(np.float16), "nf4", block_size=32))


def test_out_may_overlap_an_input():
    codes = torch.arange(8192 * 4).to(torch.int8)
    planes = {"codes": codes[:8192], "absmax": torch.ones(1)}
    w = sb.QuantizedTensor.from_planes("int8_tensorwise", (8192,), planes)
    expected = raw(sb.dequantize(w))
    assert raw(sb.dequantize(w, out=codes.view(torch.float32), backend="triton")) == expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", ["nf4", "int8_rowwise"])
def test_a_prepared_weight_stands_alone(backend, format):
    w = sb.to_device(sb.quantize(WEIGHT, format), backend=backend)
    before, product, floats = raw(w), raw(sb.matmul(X, w)), raw(sb.dequantize(w))
    p = sb.prepare(w, backend=backend)
    sb.quantize(WEIGHT * 2, format, out=w)
    sb.unprepare(p).planes["codes"][...] = 0
    assert (p.backend, p.format, p.shape) == (backend, format, (6, 96))
    assert raw(sb.unprepare(p)) == before != raw(w)
    assert (raw(sb.matmul(X, p)), raw(sb.dequantize(p))) == (product, floats)


def test_stored_tensors_copy_and_prepared_ones_refuse():
    for twin in (copy.deepcopy(W), pickle.loads(pickle.dumps(W))):
        assert (raw(twin), twin.layout) == (raw(W), W.layout)
    with pytest.raises(sb.ArgumentError, match="unprepare"):
        pickle.dumps(sb.prepare(W))


@pytest.mark.parametrize(
    "shaped",
    [
        lambda blocks: blocks.tobytes(),
        lambda blocks: memoryview(bytearray(blocks.tobytes())),
        lambda blocks: blocks.ravel(),
        lambda blocks: blocks.reshape(-1, 34),
        lambda blocks: blocks.reshape(6, 3, 34),
        lambda blocks: torch.from_numpy(blocks.reshape(-1, 1)),
    ],
)
def test_from_planes_takes_the_shapes_that_other_libraries_use(shaped):
    w = sb.quantize(WEIGHT, "q8_0")
    again = sb.QuantizedTensor.from_planes("q8_0", [6, 96], {"blocks": shaped(w.planes["blocks"])})
    assert tuple(again.planes["blocks"].shape) == (6, 102)
    assert raw(sb.dequantize(again)) == raw(sb.dequantize(w))


def test_from_planes_reads_the_scale_dtype_off_the_plane():
    w = sb.quantize(WEIGHT, "int4_group", scale_dtype=torch.bfloat16)
    again = sb.QuantizedTensor.from_planes("int4_group", w.shape, w.planes)
    assert again.params["scale_dtype"] == "bfloat16"


def test_a_g_idx_that_moves_no_column_takes_a_quantized_x():
    w = sb.quantize(WEIGHT, "int4_group", block_size=32)
    planes = {**w.planes, "g_idx": np.arange(96, dtype=np.int32) // 32}
    indexed = sb.QuantizedTensor.from_planes("int4_group", w.shape, planes, block_size=32)
    assert raw(sb.matmul(sb.quantize(X, "q8_act"), indexed)) == raw(sb.matmul(X, w))


def test_reusing_the_g_idx_array_changes_nothing():
    w, index = sb.quantize(WEIGHT, "int4_group", block_size=32), np.arange(96, dtype=np.int32) % 3
    indexed = from_planes("int4_group", w.shape, {**w.planes, "g_idx": index}, block_size=32)
    before = raw(sb.dequantize(indexed))
    index[:] = 7
    assert raw(sb.dequantize(indexed)) == before


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("weight", [WEIGHT, torch.from_numpy(WEIGHT)])
def test_on_the_host_a_prepared_weight_keeps_its_library(backend, weight):
    p = sb.prepare(sb.quantize(weight, "nf4"), backend=backend)
    assert type(sb.dequantize(p)) is type(sb.unprepare(p).planes["codes"]) is type(weight)
    assert sb.to_device(weight, backend="reference", device=0) is weight


def test_a_device_index_needs_no_backend():
    assert raw(sb.matmul(X, sb.prepare(W, device=0))) == raw(sb.matmul(X, W))


@pytest.mark.parametrize("backend", BACKENDS)
def test_autograd_notices_an_overwritten_out(backend):
    out = torch.ones(3, 6)
    loss = (torch.ones(3, 6, requires_grad=True) * out).sum()
    sb.matmul(X, W, out=out, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


with torch.inference_mode():
    INFERENCE = torch.ones(3, 6)
GROUPS = sb.quantize(WEIGHT, "int4_group", block_size=32)
READ_ONLY = np.frombuffer(bytes(72), np.float32).reshape(3, 6)
from_planes = sb.QuantizedTensor.from_planes


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sb.quantize(X, "nf5"), sb.ArgumentError, "format is 'nf5'; expected one of"),
        (lambda: sb.quantize(X, ["nf4"]), sb.ArgumentError, "format is"),
        (lambda: sb.quantize(X, "nf4", block_size=48), sb.ArgumentError, "block_size is 48"),
        (lambda: sb.quantize(X, "nf4", block_size=64.0), sb.ArgumentError, "block_size is 64.0"),
        (lambda: sb.quantize(X, "nf4", blocksize=64), sb.ArgumentError, "it has: block_size"),
        (lambda: sb.quantize(X.astype(float), "nf4"), sb.DTypeError, "x is float64"),
        (lambda: sb.quantize([1.0], "nf4"), sb.DTypeError, "x is a list"),
        (lambda: sb.quantize(torch.eye(2).to_sparse(), "nf4"), sb.DTypeError, "sparse"),
        (lambda: sb.quantize(X[0, 0], "q8_act"), sb.ShapeError, "at least one dimension"),
        (lambda: sb.quantize(X, "nf4", backend="metal"), sb.ArgumentError, "backend is 'metal'"),
        (lambda: sb.quantize(X, "nf4", out=W), sb.ArgumentError, r"out is nf4.*\(6, 96\)"),
        (lambda: sb.quantize(X, "nf4", out=X), sb.DTypeError, "expected a QuantizedTensor"),
        (lambda: sb.quantize(torch.ones(2, device="meta"), "nf4"), sb.DeviceError, "meta"),
        (lambda: sb.dequantize(X), sb.DTypeError, "w is a ndarray"),
        (lambda: sb.dequantize(W, "int8"), sb.DTypeError, "dtype is int8"),
        (lambda: sb.dequantize(W, []), sb.DTypeError, "dtype is"),
        (lambda: sb.matmul(X.T, W), sb.ShapeError, r"x has shape \(96, 3\)"),
        (lambda: sb.matmul(X[0, 0], W), sb.ShapeError, r"x has shape \(\)"),
        (lambda: sb.matmul(X, W, np.ones(6, int)), sb.DTypeError, "bias is int64"),
        (lambda: sb.matmul(X, sb.quantize(X[0], "nf4")), sb.ShapeError, "expected a matrix"),
        (lambda: sb.matmul(X, sb.quantize(X, "q8_act")), sb.UnsupportedError, "weight"),
        (lambda: sb.matmul(X, W, out=np.ones((6, 3), "f4")), sb.ShapeError, "out has shape"),
        (lambda: sb.matmul(X, W, out=READ_ONLY), sb.ArgumentError, "read-only"),
        (lambda: sb.matmul(X, W, out=np.ones((3, 6), ">f4")), sb.DTypeError, "in place"),
        (lambda: sb.matmul(X, W, out=torch.ones(6).expand(3, 6)), sb.ArgumentError, "share"),
        (lambda: sb.matmul(X, W, dtype="float16", out=X[:, :6]), sb.DTypeError, "out is float32"),
        (lambda: sb.matmul(X, sb.prepare(W), backend="triton"), sb.ArgumentError, "prepared for"),
        (lambda: sb.prepare(W, backend="reference", device="cuda"), sb.DeviceError, "not on cuda"),
        (lambda: sb.matmul(X, W, out=INFERENCE), sb.ArgumentError, "inference"),
        (lambda: sb.quantize(np.ma.array(X), "nf4"), sb.DTypeError, "masked"),
        (lambda: torch.vmap(sb.to_host)(torch.ones(2, 2)), sb.DTypeError, "traced"),
        (lambda: sb.to_device(X.astype(complex)), sb.DTypeError, "x is complex128"),
        (lambda: sb.QuantizedTensor.empty("nf4", (2**40, 2**40)), sb.ShapeError, "fewer than"),
        (lambda: sb.unprepare(W), sb.DTypeError, "expected a PreparedWeight"),
        (lambda: sb.to_host(sb.prepare(W)), sb.DTypeError, "unprepare"),
        (lambda: from_planes("nf4", (6, -96), W.planes), sb.ShapeError, "shape is"),
        (lambda: from_planes("nf4", (6, 96), {"codes": X}), sb.ArgumentError, "codes, absmax"),
        (lambda: from_planes("q8_0", (1, 32), {"blocks": b"1"}), sb.ShapeError, "1 bytes.*34"),
        (lambda: from_planes("q8_0", (1, 32), {"blocks": X}), sb.DTypeError, "needs uint8"),
        (
            lambda: from_planes(
                "int4_group",
                (6, 96),
                {**GROUPS.planes, "scales": GROUPS.planes["scales"].T},
                block_size=32,
            ),
            sb.ShapeError,
            r"plane scales has shape \(3, 6\)",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, sb.Error)


def test_an_array_that_must_be_converted_is_never_taken_for_a_plain_one():
    plain = arrays.empty((4, 64), "float32", arrays.place(np.empty(0)))
    assert shortcuts.key(plain, None, None, None) is not None
    assert shortcuts.key(plain.view(plain.dtype.newbyteorder()), None, None, None) is None
