"""What `quantize` writes loads in transformers and diffusers, or a warning says that it cannot."""

import contextlib
import functools
import json
import warnings

import numpy as np
import pytest

import samebits as sb

ENCODER = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
ENCODER |= {"num_hidden_layers": 1}
TEXT = ENCODER | {"vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 64}
MIXTURE = DECODER | {"num_local_experts": 2, "num_experts_per_tok": 2}
VISION = ENCODER | {"image_size": 16, "patch_size": 8}
IMAGE = 47
MODELS = {
    "LlamaForCausalLM": DECODER,
    "GPTNeoXForCausalLM": TEXT,
    "GPT2LMHeadModel": TEXT,
    "GPTBigCodeForCausalLM": TEXT,
    "FalconForCausalLM": TEXT,
    "MambaForCausalLM": TEXT | {"time_step_rank": 32},
    "Qwen3MoeForCausalLM": MIXTURE | {"moe_intermediate_size": 256},
    "MixtralForCausalLM": MIXTURE,
    "PhimoeForCausalLM": MIXTURE,
    "Gemma3ForConditionalGeneration": {
        "text_config": DECODER,
        "vision_config": VISION | {"vision_use_head": False},
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
    },
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE,
    },
    "RobertaForMaskedLM": TEXT,
    "ElectraForMaskedLM": TEXT,
    "AlbertForMaskedLM": TEXT,
    "ViTForImageClassification": VISION,
    "SiglipVisionModel": VISION,
    "T5ForConditionalGeneration": {"d_model": 128, "d_ff": 128, "num_layers": 1, "vocab_size": 48},
}
TARGETS = {
    "nf4": ("nf4", "bitsandbytes"),
    "int8": ("int8_rowwise", "bitsandbytes"),
    "int4": ("int4_group", "compressed-tensors"),
    "nvfp4": ("nvfp4", "compressed-tensors"),
    "compressed-fp8": ("fp8_block", "compressed-tensors"),
    "fp8": ("fp8_block", "fp8"),
}
ONLY_OURS = {
    "FalconForCausalLM": ("nf4", "int8", "int4", "nvfp4"),
    "GPT2LMHeadModel": ("int4", "nvfp4", "compressed-fp8", "fp8"),
    "MixtralForCausalLM": ("nvfp4",),
    "PhimoeForCausalLM": ("nvfp4",),
    "Qwen3MoeForCausalLM": ("nvfp4",),
    "SiglipVisionModel": ("int4", "nvfp4"),
    "T5ForConditionalGeneration": ("int4", "nvfp4"),
}
QUICK = {
    ("Qwen3MoeForCausalLM", "nf4"),
    ("MixtralForCausalLM", "int4"),
    ("FalconForCausalLM", "nf4"),
    ("Gemma3ForConditionalGeneration", "int4"),
    ("RobertaForMaskedLM", "int4"),
}
ADVICE = "open this checkpoint with samebits.torch"
EXPERT = "model.layers.0.mlp.experts.0.up_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
FLUX = {"_class_name": "FluxTransformer2DModel", "_diffusers_version": "0.35.0"}
FLUX_WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives an architecture's class, and the folder of a tiny float model of it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    for library in ("accelerate", "bitsandbytes", "compressed_tensors"):
        pytest.importorskip(library)

    @functools.cache
    def save(architecture):
        torch.manual_seed(0)
        kind, folder = getattr(transformers, architecture), tmp_path_factory.mktemp("floats")
        kind(kind.config_class(**MODELS[architecture])).save_pretrained(folder)
        return kind, folder

    return save


def output(kind, folder, dtype):
    import torch

    model, report = kind.from_pretrained(
        folder, dtype=dtype, device_map="cpu", output_loading_info=True
    )
    assert not any(report.values()), report
    options, inputs = MODELS[kind.__name__], {}
    if "image_size" in options or "vision_config" in options:
        inputs["pixel_values"] = torch.randn(1, 3, 16, 16, generator=torch.manual_seed(0)).to(
            model.dtype
        )
    if "image_size" not in options:
        inputs["input_ids"] = torch.tensor([[IMAGE] * 4 + [5, 6]])
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model(**inputs)[0].float()


def quantize(source, out, format, **options):
    """Gives the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sb.save(sb.quantize_checkpoint(sb.load(source), format, **options), out)
    return "\n".join(str(each.message) for each in caught)


def packed(folder):
    return {name for name, w in sb.load(folder).items() if isinstance(w, sb.QuantizedTensor)}


def check(kind, floats, folder, target, *, loads=True, **options):
    """transformers computes with the values that we decode, unless we warn that it cannot."""
    format, layout = TARGETS[target]
    said = quantize(floats, folder / "out", format, layout=layout, **options)
    assert packed(folder / "out")
    assert (ADVICE not in said) == loads, said
    sb.save(sb.convert_checkpoint(sb.load(folder / "out"), "safetensors"), folder / "decoded")
    # compressed-tensors decodes NVFP4 to bf16, and bitsandbytes' int8 quantizes activations too.
    dtype = "bfloat16" if target == "nvfp4" else "float32"
    tolerance = 0.03 if target in ("int8", "nvfp4") else 0.005
    expected = output(kind, folder / "decoded", dtype)
    failure = pytest.raises((AssertionError, AttributeError, RuntimeError))
    with contextlib.nullcontext() if loads else failure:
        error = output(kind, folder / "out", dtype) - expected
        assert error.norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("architecture", "target"),
    [
        pytest.param(name, target, marks=[] if (name, target) in QUICK else pytest.mark.slow)
        for name in MODELS
        for target in TARGETS
    ],
)
def test_transformers_runs_it_unless_we_warn(saved, tmp_path, architecture, target):
    check(
        *saved(architecture), tmp_path, target, loads=target not in ONLY_OURS.get(architecture, ())
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["nf4", "int4", "fp8"])
@pytest.mark.parametrize(
    ("architecture", "exclude"),
    [
        ("Gemma3ForConditionalGeneration", "mlp"),
        ("LlavaForConditionalGeneration", ["q_proj", "multi_modal_projector"]),
        ("ViTForImageClassification", ["query", "output"]),
    ],
)
def test_transformers_finds_excluded_layers_that_it_renames(
    saved, tmp_path, architecture, exclude, target
):
    check(*saved(architecture), tmp_path, target, exclude=exclude)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "options"),
    [("nf4", {"include": "*"}), ("int4", {"symmetric": False}), ("int4", {"exclude": "experts"})],
)
def test_a_choice_that_transformers_cannot_load_warns(saved, tmp_path, target, options):
    check(*saved("MixtralForCausalLM"), tmp_path, target, loads=False, **options)


def ones(*names):
    return {name: np.ones((32, 64), np.float32) for name in names}


def settings(folder):
    return sb.load(folder).metadata["quantization_config"]


def test_experts_stay_float_only_where_transformers_needs_it(write_model, run, tmp_path):
    model = write_model(ones(EXPERT, QUERY), {"model_type": "qwen3_moe"})
    assert "50% of the linear" in quantize(model, out := tmp_path / "default", "nf4")
    assert packed(out) == {QUERY}
    assert settings(out)["llm_int8_skip_modules"] == ["model.layers.0.mlp.experts", "lm_head"]
    assert ADVICE in quantize(model, out := tmp_path / "asked", "nf4", include="*")
    assert packed(out) == {EXPERT, QUERY}
    assert not quantize(model, out := tmp_path / "awq", "int4_group", layout="awq")
    assert packed(out) == {EXPERT, QUERY}
    run("quantize", model, "--format", "int4_group", "-o", out := tmp_path / "int4")
    assert packed(out) == {EXPERT, QUERY}
    assert settings(out)["config_groups"]["group_0"]["weights"]["symmetric"]
    run("convert", out, "--to", "bitsandbytes", "--requantize", "-o", tmp_path / "converted")
    assert packed(tmp_path / "converted") == {EXPERT, QUERY}
    run("convert", model, "--to", "bitsandbytes", "--requantize", "-o", tmp_path / "from-floats")
    assert packed(tmp_path / "from-floats") == {QUERY}


@pytest.mark.parametrize("config", [None, {"model_type": "deepseek_v3", "auto_map": {}}])
def test_a_model_that_is_not_transformers_own_keeps_its_experts(write_model, tmp_path, config):
    said = quantize(write_model(ones(EXPERT, QUERY), config), tmp_path / "out", "nf4")
    assert packed(tmp_path / "out") == {EXPERT, QUERY}
    assert ("own code" in said) == (config is not None)


def test_a_skip_list_gains_only_the_names_that_transformers_would_miss(write_model, tmp_path):
    text, tower = "language_model.model.layers.0.mlp", "vision_tower.vision_model.encoder.layers.0"
    layers = [f"{text}.up_proj", "multi_modal_projector.linear", f"{tower}.mlp.fc1"]
    config = {"model_type": "gemma3", "vision_config": {"model_type": "siglip_vision_model"}}
    model = write_model(ones(*(f"{name}.weight" for name in [*layers, f"{text}.fc"])), config)
    assert not quantize(model, tmp_path / "out", "nf4", include="fc")
    assert settings(tmp_path / "out")["llm_int8_skip_modules"] == [
        *layers,
        "lm_head",
        "model.language_model.layers.0.mlp.up_proj",
        "model.vision_tower.encoder.layers.0.mlp.fc1",
    ]


def test_a_renaming_that_we_do_not_follow_warns(write_model, tmp_path):
    model = write_model(ones("a.weight", "b.weight"), {"model_type": "swin"})
    assert not quantize(model, tmp_path / "whole", "nf4")
    assert "splits the layers of swin" in quantize(model, tmp_path / "part", "nf4", exclude="a")


@pytest.fixture
def flux(write_model):
    linear = ["blocks.0.norm1.linear", "blocks.0.proj_out", "norm_out.linear", "proj_out"]
    others = ["blocks.0.attn.norm_q", "time_text_embed.text_embedder.linear_1"]
    folder = write_model(ones(*(f"{name}.weight" for name in linear + others)), FLUX)
    (folder / "model.safetensors").rename(folder / FLUX_WEIGHTS)
    return folder, {f"{name}.weight" for name in linear}


@pytest.mark.parametrize("named", ["", FLUX_WEIGHTS, "diffusion_pytorch_model.fp16.safetensors"])
def test_a_diffusers_component_has_its_norms_layers_quantized(flux, tmp_path, named):
    folder, linear = flux
    (folder / "diffusion_pytorch_model.fp16.safetensors").hardlink_to(folder / FLUX_WEIGHTS)
    (folder / "diffusion_pytorch_model.safetensors.index.fp16.json").write_text("{}")
    assert not quantize(folder / named, out := tmp_path / "out", "nf4")
    assert {path.name for path in out.iterdir()} == {"config.json", FLUX_WEIGHTS}
    assert packed(out) == linear
    assert "diffusers cannot load" in quantize(folder, tmp_path / "int4", "int4_group")


def test_a_diffusers_component_is_sharded_and_replaced_under_its_own_names(
    flux, run, refusal, tmp_path
):
    (folder, linear), out = flux, tmp_path / "out"
    command = ("quantize", folder, "--format", "nf4", "--overwrite", "-o")
    run(*command, out)
    run(*command, out, "--max-shard-size", "12KB")
    index = out / f"{FLUX_WEIGHTS}.index.json"
    shards = set(json.loads(index.read_text())["weight_map"].values())
    assert {path.name for path in out.iterdir()} == {"config.json", index.name, *shards}
    assert all(name.startswith("diffusion_pytorch_model-0000") for name in shards)
    assert packed(out) == linear
    run(*command, out)
    assert {path.name for path in out.iterdir()} == {"config.json", FLUX_WEIGHTS}
    assert "a file of the input" in refusal(*command, folder)
