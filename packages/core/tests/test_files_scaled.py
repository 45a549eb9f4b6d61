"""FP8, int8 and NVFP4 in the layouts of compressed-tensors and ModelOpt."""

import ml_dtypes
import numpy as np
import pytest
import torch

import samebits as sb
from samebits.files.safetensors import reader
from samebits.torch import load_model

E4M3, PACKED = ml_dtypes.float8_e4m3fn, "compressed-tensors"
UP, N, K = "model.layers.0.mlp.up_proj.weight", 130, 144
KINDS = ("tensor", "channel", "block", "int8", "nvfp4")
TOKENS = [1, 2, 3]


def modelopt(kind):
    """A layer's arrays, and its values."""
    random = np.random.default_rng(0)
    if kind == "nvfp4":
        codes, outer = random.integers(0, 16, (N, K), np.uint8), np.float32(0.25)
        scales = random.uniform(1, 400, (N, K // 16)).astype(E4M3)
        levels = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        arrays = {"": codes[:, 0::2] | codes[:, 1::2] << 4, "_scale": scales, "_scale_2": outer}
        spread = (scales.astype(np.float32) * outer).repeat(16, 1)
    else:
        codes = random.normal(0, 30, (N, K)).astype(np.int8 if kind == "int8" else E4M3)
        shape = {"tensor": (), "block": (2, 1, 2, 1)}.get(kind, (N,))
        scales = random.uniform(0.1, 1, shape).astype(np.float32)
        arrays, levels, spread = (
            {"": codes, "_scale": scales},
            codes.astype("f4"),
            scales[..., None],
        )
        if kind == "block":
            spread = scales.reshape(2, 2).repeat(128, 0).repeat(128, 1)[:N, :K]
    return {f"a.weight{suffix}": np.array(a) for suffix, a in arrays.items()}, levels * spread


def config(**more):
    return {"quantization_config": {"quant_method": "modelopt", **more}}


def stored(folder):
    arrays, _ = reader.read(folder / "model.safetensors")
    return {name: (array.extent, array.read().tobytes()) for name, array in arrays.items()}


def values(path, name="a.weight"):
    return sb.dequantize(sb.load(path)[name], "float32")


@pytest.mark.parametrize("kind", KINDS)
def test_modelopt_loads_and_converts_with_nothing_lost(write_model, run, tmp_path, kind):
    arrays, expected = modelopt(kind)
    source = write_model({**arrays, "a.input_scale": np.float32(2)}, config(quant_algo="ANY"))
    np.testing.assert_array_equal(values(source), expected, strict=True)
    run("convert", source, "--to", "modelopt", "-o", copy := tmp_path / "copy")
    assert (stored(copy), sb.load(copy).metadata) == (stored(source), sb.load(source).metadata)
    for layout in (PACKED, "modelopt"):
        with pytest.warns(UserWarning, match="such as a.input_scale, are kept"):
            sb.save(sb.convert_checkpoint(sb.load(source), layout), source := tmp_path / layout)
        assert (sb.load(source).layout, sb.load(source)["a.input_scale"]) == (layout, 2)
        np.testing.assert_array_equal(values(source), expected)


def test_fp8_by_tensor_under_vllms_config(write_model):
    arrays, expected = modelopt("tensor")
    np.testing.assert_array_equal(values(write_model(arrays, config(quant_method="fp8"))), expected)


@pytest.mark.parametrize("layout", [None, PACKED])
def test_one_file_holds_them_all(write_model, tmp_path, layout):
    tensors = {
        f"{kind}.weight": sb.load(write_model(modelopt(kind)[0], config()))["a.weight"]
        for kind in KINDS
    }
    if layout:
        tensors["int4.weight"] = sb.quantize(
            np.ones((8, 64), np.float32), "int4_group", block_size=32
        )
    sb.save(tensors, path := tmp_path / "all.safetensors")
    assert sb.load(path).layout == (layout or "modelopt")
    for name, w in tensors.items():
        np.testing.assert_array_equal(values(path, name), sb.dequantize(w, "float32"))


@pytest.mark.parametrize(
    ("scales", "cause", "error"),
    [(np.float32(1.9000002), "last bit", 2e-7), (range(N), "rows differ", 0.15)],
)
def test_a_scale_that_a_file_cannot_hold_needs_requantize(
    write_model, tmp_path, scales, cause, error
):
    planes = {**sb.load(write_model(modelopt("nvfp4")[0], config()))["a.weight"].planes}
    planes["row_scales"] = np.resize(scales, N).astype(np.float32)
    w = sb.QuantizedTensor.from_planes("nvfp4", (N, K), planes)
    with pytest.raises(sb.FileError, match=f"{cause}.*--requantize"):
        sb.save({"a.weight": w}, out := tmp_path / "out", layout=PACKED)
    sb.save(sb.convert_checkpoint({"a.weight": w}, PACKED, requantize=True), out)
    assert np.linalg.norm(values(out) - sb.dequantize(w)) < error * np.linalg.norm(values(out))


@pytest.mark.parametrize("layout", ["modelopt", PACKED])
@pytest.mark.parametrize("kind", ["channel", "block", "int8", "nvfp4"])
def test_a_missing_short_or_mistyped_plane(write_model, tmp_path, layout, kind):
    sb.save(
        sb.load(write_model(modelopt(kind)[0], config())), out := tmp_path / "out", layout=layout
    )
    arrays = {name: a.read() for name, a in reader.read(out / "model.safetensors")[0].items()}
    metadata = sb.load(out).metadata
    for name, array in arrays.items():
        others = {key: each for key, each in arrays.items() if key != name}
        with pytest.raises(sb.FileError, match=f"{name}: this plane is missing"):
            sb.load(write_model(others, metadata))
        for wrong in (np.resize(array, (3, 8)), array.astype(np.int16)):
            with pytest.raises(sb.FileError, match=r"a\.weight.*; expected"):
                sb.load(write_model({**others, name: wrong}, metadata))


def described(**weights):
    group = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel", **weights}}
    return config(quant_method=PACKED, format="naive-quantized", config_groups={"g": group})


@pytest.mark.parametrize(
    ("more", "settings", "cause"),
    [
        ("a.pre_quant_scale", config(), "it scales each column"),
        ("experts.down_proj_weight_scale", config(), "stacked experts"),
        ("a.weight_zero_point", described(), "it is not all zeros"),
        ("b", described(symmetric=False), "asymmetric float of 8 bits"),
        ("b", described(strategy="block", block_structure=[96, 96]), r"block of \[96, 96\]"),
    ],
)
def test_what_would_be_misread_is_refused(write_model, more, settings, cause):
    with pytest.raises(sb.FileError, match=cause):
        sb.load(write_model({**modelopt("channel")[0], more: np.ones(K, np.float32)}, settings))


def in_transformers(folder, dtype):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model(torch.tensor([TOKENS]))  # The first call decompresses.
    return model.get_parameter(UP).detach().float().numpy()


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("FP8", "fp8_channel"),
        ("FP8_BLOCK", "fp8_block"),
        ("W8A8", "int8_channel"),
        ("NVFP4", "nvfp4"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(activation scales|has no use)")
def test_compressed_tensors_and_the_loaders_agree(tiny, tmp_path, preset, format):
    import transformers

    library = pytest.importorskip("compressed_tensors")
    steps = library.quantization
    source = tiny(hidden_size=128, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    groups = {"g": steps.preset_name_to_scheme(preset, ["Linear"])}
    steps.apply_quantization_config(
        model, steps.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    least = {"int8_channel": 0.004, "nvfp4": 64}.get(format, 0.002)
    for name, scales in model.named_parameters():
        if name.endswith("_scale"):
            scales.data.uniform_(least, 2 * least).mul_(16 if "global" in name else 1)
    compressor, theirs = library.ModelCompressor.from_pretrained_model(model), tmp_path / "theirs"
    (
        compressor.compress_model(model),
        model.save_pretrained(theirs),
        compressor.update_config(theirs),
    )

    assert sb.load(theirs)[UP].format == format
    # The library decodes NVFP4 in bf16.
    dtype, rtol = ("bfloat16", 2**-7) if format == "nvfp4" else ("float32", 0)
    np.testing.assert_allclose(values(theirs, UP), in_transformers(theirs, dtype), rtol)
    sb.save(sb.load(theirs), copy := tmp_path / "copy")
    assert (stored(copy), sb.load(copy).metadata) == (stored(theirs), sb.load(theirs).metadata)

    sb.save(sb.convert_checkpoint(sb.load(theirs), "safetensors"), floats := tmp_path / "floats")
    expected = load_model(floats)(torch.tensor([TOKENS])).logits[0].detach().numpy()
    loaded = load_model(theirs)
    assert loaded.model.layers[0].mlp.up_proj.folded
    logits = loaded(torch.tensor([TOKENS])).logits[0].detach().numpy()
    for found in (logits, sb.Model.load(theirs, fold=False).logits(TOKENS)):
        assert np.linalg.norm(found - expected) < 0.08 * np.linalg.norm(expected)
    loaded.save_pretrained(ours := tmp_path / "ours", layout=PACKED)
    np.testing.assert_allclose(values(theirs, UP), in_transformers(ours, dtype), rtol)


@pytest.mark.parametrize("layout", ["modelopt", PACKED])
def test_the_loaders_say_that_activation_scales_are_not_used(tiny, tmp_path, layout):
    packed = sb.quantize_checkpoint(sb.load(tiny(num_hidden_layers=1)), "nvfp4", layout=layout)
    sb.save(packed, plain := tmp_path / "plain")
    scales = {UP.replace("weight", "input_global_scale"): np.ones(1, np.float32)}
    with pytest.warns(UserWarning, match="are kept"):
        sb.save(
            {**packed, **scales}, out := tmp_path / "out", layout=layout, metadata=packed.metadata
        )
    for logits in (
        lambda path: sb.Model.load(path).logits(TOKENS),
        lambda path: load_model(path)(torch.tensor([TOKENS])).logits.detach(),
    ):
        with pytest.warns(UserWarning, match="1 activation scales, .* are not used"):
            found = logits(out)
        assert np.array_equal(found, logits(plain))
