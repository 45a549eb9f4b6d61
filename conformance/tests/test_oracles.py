"""The reference against the formats' home libraries, and against float64."""

import hashlib
import itertools

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from bitsandbytes import functional
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, PerBlock

import samebits as sb
from samebits import spec
from samebits.backend import Encoding
from samebits_conformance import execute, select
from samebits_conformance.case import Problem
from samebits_conformance.cases import building
from samebits_conformance.compare import difference
from samebits_conformance.source import Source

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
WEIGHTS = [format for format in spec.load().formats.values() if format.matmul]


def floats(shape, dtype):
    return torch.from_numpy(Source("oracle").floats(shape)).to(dtype)


def raw(array):
    return sb.to_host(array).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [32, 64, 128, 256, 512, 1024, 2048, 4096])
def test_nf4_has_the_bytes_of_bitsandbytes(dtype, block_size):
    # One row, since its AVX-512 decoder is wrong where blocks cross rows.
    x = floats((1, 2**16), dtype)
    codes, state = functional.quantize_4bit(x, blocksize=block_size, quant_type="nf4")
    w = sb.quantize(x, "nf4", block_size=block_size)
    assert (raw(w.planes["codes"]), raw(w.planes["absmax"])) == (raw(codes), raw(state.absmax))
    assert raw(sb.dequantize(w)) == raw(functional.dequantize_4bit(codes, state))


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("count", [1, 65, 127])
def test_odd_counts_are_padded_like_bitsandbytes(format, count):
    x = torch.ones(count)
    codes, state = functional.quantize_4bit(x, blocksize=64, quant_type=format)
    w = sb.quantize(x, format)
    assert (raw(w.planes["codes"]), raw(w.planes["absmax"])) == (raw(codes), raw(state.absmax))


def test_fp4_differs_from_the_cpu_path_of_bitsandbytes_in_the_sign_of_zero_alone():
    x = floats((1, 2**16), torch.float32)
    codes, state = functional.quantize_4bit(x, blocksize=64, quant_type="fp4")
    w = sb.quantize(x, "fp4")
    ours, theirs = (
        torch.stack([c.ravel() >> 4, c.ravel() & 15], 1).ravel() for c in (w.planes["codes"], codes)
    )
    is_zero = (ours & 7) == 0
    assert raw(w.planes["absmax"]) == raw(state.absmax)
    assert torch.equal(ours[~is_zero], theirs[~is_zero])
    assert is_zero.any() and not (theirs[is_zero] & 7).any()
    assert torch.equal(ours >= 8, x.ravel() < 0)  # fp4.sign
    loaded = sb.QuantizedTensor.from_planes(
        "fp4", x.shape, {"codes": codes, "absmax": state.absmax}
    )
    assert torch.equal(sb.dequantize(loaded), functional.dequantize_4bit(codes, state))


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_has_the_bytes_of_bitsandbytes(dtype):
    x = floats((64, 1000), dtype)
    for format, rows in (("int8_rowwise", x), ("int8_tensorwise", x.reshape(1, -1))):
        # As f32, since its CPU path would otherwise multiply in the dtype of x.
        codes, absmax, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(rows.float(), 0.0)
        w = sb.quantize(x, format)
        assert (raw(w.planes["codes"]), raw(w.planes["absmax"])) == (raw(codes), raw(absmax))
        decoded = functional.int8_vectorwise_dequant(codes, absmax)
        assert raw(sb.dequantize(w, "float32")) == raw(decoded)


@pytest.mark.parametrize("format", ["int8_rowwise", "int8_tensorwise"])
def test_the_int8_product_is_switchbacks_epilogue(format):
    x, bias = floats((5, 300), torch.float16), floats((7,), torch.float16)
    qx, w = sb.quantize(x, "int8_rowwise"), sb.quantize(floats((7, 300), torch.float16), format)
    acc = qx.planes["codes"].int() @ w.planes["codes"].int().T
    c = torch.tensor(0x38820610, dtype=torch.int32).view(torch.float32)
    y = (w.planes["absmax"] * (qx.planes["absmax"][:, None] * (acc.float() * c))).half() + bias
    assert raw(sb.matmul(x, w, bias)) == raw(y)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_q8_0_has_the_bytes_of_gguf(dtype):
    x = Source("oracle").floats((256, 1024)).astype(dtype)
    x[0, :32], x[1, :32] = 0, np.r_[127, np.arange(31) - 15.5]
    theirs = gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    assert raw(sb.quantize(x, "q8_0").planes["blocks"]) == raw(theirs)


@pytest.mark.parametrize(
    "format", [n for n, f in spec.load().formats.items() if f.home == "ggml" and f.folds]
)
def test_any_bytes_decode_as_in_gguf(format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    elems, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = Source("oracle").bits((512, size), "uint8")
    # Finite scales, the subnormal ones among them.
    for field in Encoding.of(format, {}).fields.values():
        blocks[:, field.pieces[0].byte + 1] &= 0xBF if field.dtype == "float16" else 0xFF
    w = sb.QuantizedTensor.from_planes(format, (512, elems), {"blocks": blocks})
    assert raw(sb.dequantize(w)) == raw(gguf.dequantize(blocks, kind))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nvfp4_has_the_bytes_and_the_values_of_torchao(dtype):
    x = floats((256, 256), dtype) * 2.0 ** -(torch.arange(256)[:, None] % 20).to(dtype)
    x[3, :16] = 0
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    w = sb.quantize(x, "nvfp4")
    assert raw(w.planes["row_scales"]) == raw(theirs.per_tensor_scale.expand(256).contiguous())
    assert raw(w.planes["scales"]) == raw(theirs.scale.view(torch.uint8))
    assert raw(w.planes["codes"]) == raw(theirs.qdata)
    assert raw(sb.dequantize(w, "float32")) == raw(theirs.dequantize(torch.float32))


def test_symmetric_int4_has_the_codes_of_compressed_tensors():
    x = floats((64, 256), torch.float16)
    args = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=128)
    groups = x.unflatten(1, (2, 128))
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), args)
    w = sb.quantize(x, "int4_group", symmetric=True)
    assert raw(w.planes["scales"]) == raw(scales)
    theirs = fake_quantize(x.float(), scales.float(), None, args)
    assert torch.equal(sb.dequantize(w, "float32"), theirs)
    assert "symmetric" not in sb.quantize(x, "int4_group", symmetric=False).params


def test_the_dynamic_map_is_that_of_bitsandbytes():
    table = np.array(spec.load().formats["dynamic8"].decoder.table, np.float32)
    assert hashlib.sha256(table.tobytes()).hexdigest().startswith("e732639a65f497b4")
    # Its last bits depend on the CPU that computes it.
    np.testing.assert_allclose(table, functional.create_dynamic_map(), rtol=2**-22)


def portable(name):
    """bitsandbytes' torch code, since its native CPU quantizer looks up a rounded value."""
    return lambda *args: getattr(torch.ops.bitsandbytes, name).default._op_dk(
        torch._C.DispatchKey.CompositeExplicitAutograd, *args
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [64, 256, 4096])
def test_dynamic8_has_the_bytes_of_bitsandbytes(dtype, block_size):
    x = floats((2**16,), dtype)
    table = torch.tensor(spec.load().formats["dynamic8"].decoder.table)
    codes, absmax = portable("quantize_blockwise")(x, table, block_size)
    w = sb.quantize(x, "dynamic8", block_size=block_size)
    # That code breaks a tie downward, and its CUDA kernel toward the even code, as we do.
    normalized = (x.float().reshape(-1, block_size) * (1 / absmax)[:, None]).ravel()
    codes += torch.isin(normalized, (table[:-1] + table[1:]) / 2) * (codes % 2)
    assert (raw(w.planes["codes"]), raw(w.planes["absmax"])) == (raw(codes), raw(absmax))
    decoded = portable("dequantize_blockwise")(codes, absmax, table, block_size, dtype)
    assert raw(sb.dequantize(w)) == raw(decoded)


def test_a_tie_in_dynamic8_goes_to_the_even_code():
    table = np.array(spec.load().formats["dynamic8"].decoder.table, np.float32)
    x = np.append((table[:-1] + table[1:]) / 2, np.float32(1))
    codes = sb.quantize(x, "dynamic8").planes["codes"][:-1]
    assert codes.tolist() == [lower + lower % 2 for lower in range(255)]


@pytest.mark.parametrize("format", ["nf4", "fp4"])
def test_nested_scales_are_those_of_bitsandbytes_given_the_offset(format):
    x = floats((1, 2**17), torch.float32)
    plain, w = sb.quantize(x, format), sb.quantize(x, format, nested=True)
    offset, table = (
        w.planes["nested_offset"],
        torch.tensor(w.layout.encoding.nested.format.decoder.table),
    )
    assert offset.item() == pytest.approx(plain.planes["absmax"].double().mean().item(), rel=2**-22)
    codes, absmax = portable("quantize_blockwise")(plain.planes["absmax"] - offset, table, 256)
    assert [raw(w.planes[name]) for name in ("codes", "absmax", "nested_absmax")] == [
        raw(each) for each in (plain.planes["codes"], codes, absmax)
    ]
    inner = functional.QuantState(absmax, code=table, blocksize=256, dtype=torch.float32)
    state = functional.QuantState(
        codes,
        x.shape,
        blocksize=64,
        quant_type=format,
        dtype=x.dtype,
        offset=offset[0],
        state2=inner,
    )
    assert torch.equal(
        sb.dequantize(w), functional.dequantize_4bit(w.planes["codes"][:, None], state)
    )


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("mxfp4", ml_dtypes.float4_e2m1fn), ("fp8_block", ml_dtypes.float8_e4m3fn)],
)
def test_minifloats_are_those_of_ml_dtypes(format, dtype):
    decoder = spec.load().formats[format].decoder
    levels = np.arange(len(decoder.table), dtype=np.uint8).view(dtype).astype(np.float32)
    np.testing.assert_array_equal(np.array(decoder.table), levels)
    # Every f16 up to the largest level, in blocks whose scale that level makes 1.
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.resize(x[np.abs(x) <= decoder.minifloat.largest], (1600, 32))
    x[:, 0] = decoder.minifloat.largest
    assert raw(sb.dequantize(sb.quantize(x, format))) == raw(x.astype(dtype).astype(np.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["floor", "even", "rceil", "ceil"])
def test_mxfp4_has_the_bytes_of_torchao(rule, dtype):
    x = floats((2, 64, 1024), dtype)
    theirs = MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode(rule))
    w = sb.quantize(x, "mxfp4", scale_rule=rule)
    assert (raw(w.planes["codes"]), raw(w.planes["scales"])) == (
        raw(theirs.qdata),
        raw(theirs.scale),
    )
    planes = {"codes": theirs.qdata.reshape(2, 64, 32, 16), "scales": theirs.scale}
    wrapped = sb.QuantizedTensor.from_planes("mxfp4", x.shape, planes, dtype=dtype)
    assert raw(sb.dequantize(wrapped)) == raw(theirs.dequantize(dtype))


def test_fp8_block_has_the_bytes_of_torchao():
    # In f32, since it would work out the scale in the dtype of x.
    x = floats((256, 1024), torch.bfloat16).float()
    theirs = Float8Tensor.from_hp(x, granularity=PerBlock([128, 128]))
    w = sb.quantize(x, "fp8_block")
    assert (raw(w.planes["codes"]), raw(w.planes["scales"])) == (
        raw(theirs.qdata),
        raw(theirs.scale),
    )
    planes = {"codes": theirs.qdata, "scales": theirs.scale}
    wrapped = sb.QuantizedTensor.from_planes("fp8_block", x.shape, planes)
    assert raw(sb.dequantize(wrapped)) == raw(theirs.dequantize())


def test_each_block_of_a_ragged_fp8_stack_is_quantized_as_if_alone():
    x = Source("oracle").floats((2, 130, 200))
    decoded = sb.dequantize(sb.quantize(x, "fp8_block"))
    for at in itertools.product((0, 1), *[(slice(128), slice(128, None))] * 2):
        scale = np.abs(x[at]).max() / np.float32(448)
        levels = np.clip(x[at] / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn)
        assert raw(decoded[at]) == raw(levels.astype(np.float32) * scale)


def test_int4_group_rounds_to_the_nearest_level_of_a_range_that_holds_zero():
    x = Source("oracle").floats((64, 128))
    x[0], x[1], x[2, 5] = np.abs(x[0]) + 1, -np.abs(x[1]) - 1, 0
    w = sb.quantize(x, "int4_group")
    scale, zero = (w.planes[name].astype(np.float64) for name in ("scales", "zeros"))
    span = np.maximum(x.max(1), 0) - np.minimum(x.min(1), 0)
    np.testing.assert_allclose(scale[:, 0], span / 15, rtol=2**-10)
    levels = (np.arange(16) - zero) * scale
    nearest = np.abs(x[:, :, None] - levels[:, None, :]).min(axis=2)
    assert np.array_equal(np.abs(x - sb.dequantize(w).astype(np.float64)), nearest)
    assert (zero[0, 0], zero[1, 0], sb.dequantize(w)[2, 5]) == (0, 15, 0)


def as_multiplied(w):
    """The weight in float64, with a table's levels moved to their int8 image."""
    encoding, values = w.layout.encoding, sb.dequantize(w, "float32").astype(np.float64)
    if not encoding.format.decoder.table or encoding.format.decoder.minifloat:
        return values
    absmax = np.repeat(w.planes["absmax"], w.params["block_size"])[: values.size]
    step = absmax.reshape(values.shape).astype(np.float64) / encoding.product.table_scale
    table = np.array(encoding.format.decoder.table, np.float32)
    image = np.rint(table * np.float32(encoding.product.table_scale))
    return (
        image[np.abs((values / absmax.reshape(values.shape))[..., None] - table).argmin(-1)] * step
    )


@pytest.mark.parametrize("k", [45, 576, 4304])
@pytest.mark.parametrize("encoding", [e for f in WEIGHTS for e in building.encodings(f)], ids=str)
def test_the_matmul_is_the_float64_product_of_its_operands(encoding, k):
    source, k = Source("oracle"), building.width(encoding, k)
    w, bias = building.random_tensor(source, encoding, (9, k)), source.floats((9,))
    x = source.floats((4, k))
    activation = encoding.activation
    x64 = sb.dequantize(sb.quantize(x, activation.format.name, **activation.params)).astype(float)
    w64 = as_multiplied(w)
    error = np.abs(sb.matmul(x, w, bias) - (x64 @ w64.T + bias))
    assert (error <= 2**-21 * (np.abs(x64) @ np.abs(w64).T + np.abs(bias))).all()


def test_a_nested_weight_multiplies_like_a_plain_one_with_its_decoded_scales():
    source = Source("oracle")
    x, w = source.floats((4, 576)), sb.quantize(source.floats((70, 576)), "nf4", nested=True)
    table = np.array(spec.load().formats["dynamic8"].decoder.table, np.float32)
    codes, outer, offset = (w.planes[name] for name in ("absmax", "nested_absmax", "nested_offset"))
    absmax = table[codes] * np.repeat(outer, 256)[: codes.size] + offset
    plain = sb.QuantizedTensor.from_planes(
        "nf4", w.shape, {"codes": w.planes["codes"], "absmax": absmax}
    )
    assert raw(sb.matmul(x, w)) == raw(sb.matmul(x, plain))


def test_a_reordering_weight_is_the_product_of_its_decoded_values():
    source, encoding = Source("oracle"), Encoding.of("int4_group", {"block_size": 32})
    w = building.grouped(source, encoding, (9, 100), "shuffled")
    x = np.where(source.integers((4, 100), 2), 127, -127).astype(np.float32)  # Exact in q8_act.
    w64 = sb.dequantize(w).astype(np.float64)
    assert (np.abs(sb.matmul(x, w) - x @ w64.T) <= 2**-21 * (np.abs(x) @ np.abs(w64).T)).all()


@pytest.mark.slow
def test_flushing_subnormals_changes_no_bit_of_the_reference():
    """With the CPU's own flush-to-zero mode, which no step of the reference can escape."""
    smallest = np.array([2.0**-126], np.float32)
    for case in select():
        problem = case.build()
        if not isinstance(problem, Problem):
            continue
        kept = execute.expected(problem)
        assert torch.set_flush_denormal(True)
        try:
            assert not (smallest / 2).view(np.uint32).any()
            flushed = execute.expected(problem)
        finally:
            torch.set_flush_denormal(False)
        assert difference(flushed, kept) is None, case.name


@pytest.mark.parametrize("k", [1, 72, 4096, 2**18])
@pytest.mark.parametrize("size", [1e-15, 1e-4, 1.0, 1e30])
@pytest.mark.parametrize("outlier", [1, 1e4])
def test_rms_norm_is_within_a_few_roundings_of_float64(k, size, outlier):
    random = np.random.default_rng(k)
    x, weight = (random.standard_normal(shape).astype(np.float32) for shape in ((3, k), k))
    x[:, 0] *= np.float32(outlier)
    x *= np.float32(size)
    wide = x.astype(np.float64)
    exact = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + np.float32(1e-6)) * weight
    np.testing.assert_allclose(sb.nn.rms_norm(x, weight, 1e-6), exact, rtol=1e-6, atol=2.0**-48)
