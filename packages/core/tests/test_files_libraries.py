"""Folders that transformers, bitsandbytes and compressed-tensors read and write."""

import numpy as np
import pytest

import samebits as sb

torch = pytest.importorskip("torch")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


@pytest.fixture
def from_pretrained():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    def load(path, **options):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            path, output_loading_info=True, device_map="cpu", **options
        )
        assert not any(found.values()), found
        return model

    return load


def layer_of(bnb, format, weight, **options):
    if format == "int8_rowwise":
        layer = bnb.nn.Linear8bitLt(64, 8, bias=False, has_fp16_weights=False)
    else:
        options = {"compress_statistics": False, **options}
        layer = bnb.nn.Linear4bit(64, 8, bias=False, quant_type=format, **options)
    layer.load_state_dict({"weight": weight})
    return layer.to("cpu")


def decoded(bnb, layer):
    weight = layer.weight
    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(weight.data, weight.quant_state).numpy()
    return bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB).numpy()


def write(layer, path):
    import safetensors.torch

    safetensors.torch.save_file(layer.state_dict(prefix="layer."), path)
    return path


@pytest.mark.parametrize(
    ("format", "nested"), [("nf4", False), ("nf4", True), ("fp4", False), ("int8_rowwise", False)]
)
def test_bitsandbytes_files_load_and_are_written_back_alike(bnb, tmp_path, format, nested):
    import safetensors.numpy

    x = torch.randn(8, 64, generator=torch.manual_seed(0))
    layer = layer_of(bnb, format, x, compress_statistics=nested)
    checkpoint = sb.load(theirs := write(layer, tmp_path / "theirs.safetensors"))
    assert (checkpoint.layout, list(checkpoint)) == ("bitsandbytes", ["layer.weight"])
    np.testing.assert_array_equal(sb.dequantize(checkpoint["layer.weight"]), decoded(bnb, layer))
    sb.save(checkpoint, ours := tmp_path / "ours.safetensors")
    written, expected = (
        {n: (a.dtype, a.shape, a.tobytes()) for n, a in safetensors.numpy.load_file(path).items()}
        for path in (ours, theirs)
    )
    assert written == expected


def test_codes_stored_under_a_float_dtype(bnb, tmp_path):
    x = torch.randn(8, 64, generator=torch.manual_seed(0))
    path = write(layer_of(bnb, "nf4", x, quant_storage=torch.bfloat16), tmp_path / "a.safetensors")
    expected = decoded(bnb, layer_of(bnb, "nf4", x))
    np.testing.assert_array_equal(sb.dequantize(sb.load(path)["layer.weight"]), expected)


@pytest.mark.parametrize("format", ["nf4", "nf4 --nested", "fp4", "int8_rowwise"])
def test_transformers_loads_our_folder(bnb, from_pretrained, llama, run, tmp_path, format):
    options = ("--exclude", "up_proj", "--max-shard-size", "20KB")
    run("quantize", llama, "--format", *format.split(), *options, "-o", tmp_path / "out")
    model, checkpoint = from_pretrained(tmp_path / "out"), sb.load(tmp_path / "out")
    expected = sb.dequantize(checkpoint[f"{DOWN}.weight"])
    np.testing.assert_array_equal(decoded(bnb, model.get_submodule(DOWN)), expected, strict=True)
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear


def test_compressed_tensors_decodes_our_folder_alike(from_pretrained, llama, run, tmp_path):
    pytest.importorskip("compressed_tensors")
    run("quantize", llama, "--format", "int4_group", "--exclude", "up_proj", "-o", tmp_path / "out")
    model, checkpoint = from_pretrained(tmp_path / "out"), sb.load(tmp_path / "out")
    model(torch.tensor([[1]]))  # The first call decompresses.
    weight = model.get_submodule(DOWN).weight.detach().numpy()
    np.testing.assert_array_equal(weight, sb.dequantize(checkpoint[f"{DOWN}.weight"]), strict=True)


def test_compressed_tensors_unpacks_our_awq_alike(llama, run, tmp_path):
    import safetensors.torch

    awq = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq")
    run("quantize", llama, "--format", "int4_group", "--layout", "awq", "-o", tmp_path / "out")
    arrays = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    unpacked = awq.AutoAWQConverter.unpack_awq(
        arrays[f"{DOWN}.qweight"], arrays[f"{DOWN}.qzeros"], 4
    )
    codes, zeros = (a.numpy() & 15 for a in awq.AutoAWQConverter.reverse_awq_order(*unpacked, 4))
    scales = arrays[f"{DOWN}.scales"].float().numpy()
    values = (codes - zeros.repeat(64, axis=0)) * scales.repeat(64, axis=0)
    ours = sb.dequantize(sb.load(tmp_path / "out")[f"{DOWN}.weight"], "float32")
    np.testing.assert_array_equal(values.T, ours)


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("gpt_oss", "mxfp4", {"num_local_experts": 2, "intermediate_size": 96}),
        ("qwen3_moe", "fp8_block", {"num_experts": 2, "moe_intermediate_size": 128}),
    ],
)
def test_transformers_decodes_our_experts_alike(
    from_pretrained, run, tmp_path, family, format, options
):
    import transformers

    sizes = {"hidden_size": 256, "head_dim": 64, "num_attention_heads": 2, "vocab_size": 8}
    counts = {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_experts_per_tok": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(floats := tmp_path / "floats")
    run("quantize", floats, "--format", format, "-o", out := tmp_path / "out")
    checkpoint = sb.load(out)
    experts = [w for name, w in checkpoint.items() if "experts" in name and "bias" not in name]
    assert {w.format for w in experts} == {format}
    kind = transformers.Mxfp4Config if format == "mxfp4" else transformers.FineGrainedFP8Config
    theirs = from_pretrained(out, quantization_config=kind(dequantize=True)).state_dict()
    run("convert", out, "--to", "safetensors", "-o", tmp_path / "decoded")
    ours = from_pretrained(tmp_path / "decoded").state_dict()
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
