"""A tiny Flux transformer of diffusers, from a folder and from a file with the original names."""

import types
import warnings

import pytest
import torch

import samebits as sb
from packages.core.tests.causal_models import packed
from samebits.torch import Linear, load_model, quantize_model

diffusers = pytest.importorskip("diffusers")
WIDTH, AXES = 128, (8, 12, 12)
SIZES = {"in_channels": 32, "num_layers": 1, "num_single_layers": 1, "guidance_embeds": True}
SIZES |= {"attention_head_dim": 32, "num_attention_heads": 4, "axes_dims_rope": AXES}
SIZES |= {"joint_attention_dim": 64, "pooled_projection_dim": 96}


def generated():
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(**SIZES).eval()


@torch.no_grad()
def output(model):
    torch.manual_seed(1)
    image, text, pooled = (torch.randn(1, *shape) for shape in ((5, 32), (3, 64), (96,)))
    inputs = image, text, pooled, torch.tensor([0.5]), torch.rand(5, 3) * 9, torch.zeros(3, 3)
    return model(*(each.to(model.dtype) for each in inputs), torch.tensor([3.5])).sample


def original_tensors():
    """Random ones, under the names of Black Forest Labs' own model."""
    torch.manual_seed(0)
    w, norms = WIDTH, ["single_blocks.0.norm"]
    layers = {"img_in": (w, 32), "txt_in": (w, 64), "final_layer.linear": (32, w)}
    layers["final_layer.adaLN_modulation.1"] = (2 * w, w)
    for name, inputs in (("time", 256), ("guidance", 256), ("vector", 96)):
        layers |= {f"{name}_in.in_layer": (w, inputs), f"{name}_in.out_layer": (w, w)}
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        factors = {"mod.lin": 6, "attn.qkv": 3, "attn.proj": 1, "mlp.0": 4}
        layers |= {f"{stream}_{name}": (factor * w, w) for name, factor in factors.items()}
        layers[f"{stream}_mlp.2"] = (w, 4 * w)
        norms.append(f"{stream}_attn.norm")
    single = {"modulation.lin": (3 * w, w), "linear1": (7 * w, w), "linear2": (w, 5 * w)}
    layers |= {f"single_blocks.0.{name}": shape for name, shape in single.items()}
    return {
        **{f"{name}.weight": torch.randn(shape) / 16 for name, shape in layers.items()},
        **{f"{name}.bias": torch.randn(shape[0]) / 16 for name, shape in layers.items()},
        **{f"{name}.{of}_norm.scale": torch.rand(32) for name in norms for of in ("query", "key")},
    }


def converted_by_diffusers(tensors):
    """Its converter has the width of the real model as a constant, so a copy gets ours."""
    from diffusers.loaders import single_file_utils

    convert, model = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers, generated()
    constants = tuple(WIDTH if each == 3072 else each for each in convert.__code__.co_consts)
    narrow = types.FunctionType(convert.__code__.replace(co_consts=constants), convert.__globals__)
    model.load_state_dict(narrow(dict(tensors)))
    return model


@pytest.mark.parametrize(
    ("file", "prefix", "format", "params"),
    [
        ("flux.gguf", "", "q4_0", {}),
        ("flux.safetensors", "model.diffusion_model.", "nf4", {"nested": True}),
    ],
)
def test_a_file_with_the_original_names_stays_packed(file, prefix, format, params, tmp_path):
    floats = original_tensors()
    stored = {n: sb.quantize(v, format, **params) for n, v in floats.items() if v.ndim == 2}
    tensors = {prefix + name: value for name, value in (floats | stored).items()}
    tensors |= {"vae.decoder.conv_in.bias": torch.ones(4)} if prefix else {}
    metadata = None if prefix else {"general.architecture": "flux"}
    sb.save(tensors, tmp_path / file, metadata=metadata)
    oracle = converted_by_diffusers(floats | {n: sb.dequantize(w) for n, w in stored.items()})
    model = load_model(tmp_path / file, axes_dims_rope=AXES)
    assert packed(model) == sum(floats[name].numel() for name in stored)
    assert (output(model) - output(oracle)).norm() < 0.03 * output(oracle).norm()
    assert torch.equal(output(load_model(tmp_path / file, config=oracle.config)), output(model))
    assert torch.equal(output(model.dequantize()), output(oracle))
    with pytest.raises(sb.ArgumentError, match="axes_dims_rope"):
        load_model(tmp_path / file)


@pytest.mark.parametrize("name", ["single_blocks.0.linear2.bias", "single_blocks.0.linear3.bias"])
def test_a_missing_or_unknown_tensor_is_refused(name, tmp_path):
    tensors = original_tensors()
    if tensors.pop(name, None) is None:
        tensors[name] = torch.ones(4)
    sb.save(tensors, tmp_path / "flux.safetensors")
    with pytest.raises(sb.FileError, match=r"blocks\.0\.(proj_out|linear3)\.bias"):
        load_model(tmp_path / "flux.safetensors", axes_dims_rope=AXES)


def test_a_quantized_model_saves_and_loads_here_and_in_diffusers(tmp_path, monkeypatch):
    generated().save_pretrained(tmp_path / "pipeline/transformer")
    model = quantize_model(generated(), "nf4", fold=True)
    assert isinstance(model.transformer_blocks[0].norm1.linear, Linear)
    assert model.num_parameters() == generated().num_parameters()
    with warnings.catch_warnings(action="error"):
        model.save_pretrained(tmp_path / "nf4")
    for other in (
        load_model(tmp_path / "nf4", fold=True),
        load_model(tmp_path / "pipeline", subfolder="transformer", format="nf4", fold=True),
    ):
        assert torch.equal(output(other), output(model))
    assert output(load_model(tmp_path / "nf4", dtype="bfloat16")).dtype == torch.bfloat16
    # diffusers asks for a GPU, which bitsandbytes itself does not need.
    quantizer = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    theirs = type(model).from_pretrained(
        tmp_path / "nf4", device_map={"": "cpu"}, dtype=torch.float32
    )
    torch.testing.assert_close(output(theirs), output(model.dequantize()), rtol=1e-4, atol=1e-4)
    with pytest.raises(sb.ArgumentError, match="device_map is no setting"):
        load_model(tmp_path / "nf4", device_map="auto")


def test_a_layout_that_diffusers_cannot_load_is_saved_with_a_warning(tmp_path):
    model = quantize_model(generated(), "int4_group")
    with pytest.warns(UserWarning, match="diffusers cannot load"):
        model.save_pretrained(tmp_path)
    assert torch.equal(output(load_model(tmp_path)), output(model))
