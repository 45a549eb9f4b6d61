"""gpt-oss's MXFP4 and block FP8, against values worked out with ml_dtypes."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import samebits as sb

EXPERTS = "model.layers.0.mlp.experts.down_proj"
MXFP4 = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "MXFP4"}}
FP8 = {"quantization_config": {"quant_method": "FP8", "weight_block_size": [128, 128]}}


def mxfp4_arrays():
    """With the values of the experts, as outputs by inputs."""
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (2, 5, 3, 32), np.uint8)
    scales = random.integers(120, 130, (2, 5, 3), np.uint8)
    levels = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    values = np.ldexp(levels, scales[..., None].astype(int) - 127).reshape(2, 5, 96)
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    arrays = {"blocks": blocks, "scales": scales, "bias": np.ones((2, 5), np.float32)}
    return {f"{EXPERTS}_{name}": array for name, array in arrays.items()}, values


def fp8_arrays(scale_dtype=np.float32):
    random = np.random.default_rng(0)
    codes = random.normal(0, 50, (2, 130, 200)).astype(ml_dtypes.float8_e4m3fn)
    scales = random.uniform(0.01, 1, (2, 2, 2)).astype(scale_dtype)
    spread = scales.astype(np.float32).repeat(128, 1).repeat(128, 2)[:, :130, :200]
    return {"a.weight": codes, "a.weight_scale_inv": scales}, codes.astype(np.float32) * spread


@pytest.mark.parametrize("config", [MXFP4, None])
def test_gpt_oss_experts_load_and_keep_their_values(write_model, run, tmp_path, config):
    arrays, values = mxfp4_arrays()
    checkpoint = sb.load(model := write_model(arrays, config))
    assert (checkpoint.layout, list(checkpoint)) == ("gpt-oss", [EXPERTS, f"{EXPERTS}_bias"])
    np.testing.assert_array_equal(sb.dequantize(checkpoint[EXPERTS]), values, strict=True)
    run("convert", model, "--to", "safetensors", "-o", floats := tmp_path / "floats")
    np.testing.assert_array_equal(sb.load(floats)[EXPERTS], values.swapaxes(1, 2))
    assert sb.inspect_checkpoint(checkpoint, sb.load(floats)).tensors[0].error == 0
    run("quantize", floats, "--format", "mxfp4", "-o", again := tmp_path / "again")
    np.testing.assert_array_equal(sb.dequantize(sb.load(again)[EXPERTS]), values)


def test_mxfp4_goes_to_gguf_and_back_unchanged(write_model, run, tmp_path):
    import safetensors.numpy

    arrays, values = mxfp4_arrays()
    run("convert", write_model(arrays), "--to", "gguf", "-o", path := tmp_path / "a.gguf")
    tensor = gguf.GGUFReader(path).tensors[0]
    np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), values)
    run("convert", path, "--to", "gpt-oss", "-o", back := tmp_path / "back.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file(back), arrays)


def test_other_models_take_mxfp4_only_as_a_gguf(llama, llama_weights, run, refusal, tmp_path):
    options = ("--format", "mxfp4", "--scale-rule", "CEIL")
    assert "write a GGUF" in refusal("quantize", llama, *options, "-o", tmp_path / "out")
    run("quantize", llama, *options, "-o", out := tmp_path / "out.gguf")
    run("convert", llama, "--to", "gguf", "-o", floats := tmp_path / "floats.gguf")
    run("quantize", floats, *options, "-o", tmp_path / "unnamed")
    assert (tmp_path / "unnamed").read_bytes() == out.read_bytes()
    x = llama_weights["model.layers.0.mlp.up_proj.weight"]
    expected = sb.dequantize(sb.quantize(x, "mxfp4", scale_rule="ceil"), "float32")
    np.testing.assert_array_equal(sb.dequantize(sb.load(out)["blk.0.ffn_up.weight"]), expected)


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_no_layout_holds_a_short_mxfp4_block(tmp_path, name):
    with pytest.raises(sb.FileError, match=r"tensor a: .* needs rows in multiples of 32"):
        sb.save({"a": sb.quantize(np.ones((2, 40), np.float32), "mxfp4")}, tmp_path / name)


def test_experts_that_stay_float_are_pointed_out(write_model):
    stacks = {name: np.ones((2, 32, 32), np.float32) for name in (EXPERTS, "b.experts.down_proj")}
    floats = {**stacks, "a.weight": np.ones((2, 64), np.float32)}
    checkpoint = sb.load(write_model(floats, {"model_type": "gpt_oss"}))
    with pytest.warns(UserWarning, match="stay float in the layout bitsandbytes"):
        assert isinstance(sb.quantize_checkpoint(checkpoint, "nf4")[EXPERTS], np.ndarray)


@pytest.mark.parametrize("scale_dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu])
def test_fp8_loads_and_is_written_back(write_model, tmp_path, scale_dtype):
    arrays, values = fp8_arrays(scale_dtype)
    config = {"quantization_config": FP8["quantization_config"] | {"scale_fmt": "ue8m0"}}
    checkpoint = sb.load(write_model(arrays, config))
    assert (checkpoint.layout, list(checkpoint)) == ("fp8", ["a.weight"])
    np.testing.assert_array_equal(sb.dequantize(checkpoint["a.weight"]), values, strict=True)
    with pytest.warns(UserWarning, match="a.weight ends in a partial block"):
        sb.save(checkpoint, out := tmp_path / "out")
    assert sb.load(out).metadata["quantization_config"]["scale_fmt"] == "ue8m0"
    np.testing.assert_array_equal(sb.dequantize(sb.load(out)["a.weight"]), values)


@pytest.mark.parametrize(("make", "config"), [(mxfp4_arrays, MXFP4), (fp8_arrays, FP8)])
def test_a_missing_short_or_mistyped_plane(write_model, refusal, make, config):
    arrays, _ = make()
    for name in arrays.keys() - {f"{EXPERTS}_bias"}:
        model = write_model({key: array for key, array in arrays.items() if key != name}, config)
        assert f"tensor {name}: this plane is missing" in refusal("inspect", model)
        for wrong in (arrays[name][:1], arrays[name].astype(np.int16)):
            message = refusal("inspect", write_model({**arrays, name: wrong}, config))
            assert "; expected" in message
            assert f"tensor {name.rpartition('_')[0]}" in message


@pytest.mark.parametrize("block", [None, [1, 32]])
def test_fp8_with_other_blocks(write_model, refusal, block):
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    message = refusal("inspect", write_model(fp8_arrays()[0], config))
    assert f"tensor a.weight: the config's weight_block_size is {block}" in message
