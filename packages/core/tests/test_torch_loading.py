"""load_model on other families and on GGUFs, against transformers on the decoded weights."""

import pickle

import gguf
import numpy as np
import pytest
import torch
import transformers

import samebits as sb
from packages.core.tests.causal_models import TOKENS, assert_close, logits, packed, random_model
from samebits.torch import Linear, load_model, quantize_model

SIZES = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2}
GROUPED = {"num_key_value_heads": 2}
MIXTURE = {**GROUPED, "num_local_experts": 3, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt_neox": {},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "mixtral": MIXTURE,
    "qwen3_moe": {**MIXTURE, "moe_intermediate_size": 64},
    # Its down_proj is square, so only the values can show a wrong transpose.
    "gpt_oss": {**MIXTURE, "intermediate_size": 128, "head_dim": 32},
    "falcon": {},
    "llama": {**GROUPED, "tie_word_embeddings": True},
    "qwen2": GROUPED,
    "qwen3": {**GROUPED, "head_dim": 128},
}


def generated(family, kind=transformers.AutoModelForCausalLM, **more):
    return random_model(family, SIZES | FAMILIES.get(family, {}) | more, kind)


def quantized_and_decoded(folder, format):
    checkpoint = sb.quantize_checkpoint(sb.load(folder / "floats"), format, include="*")
    sb.save(checkpoint, folder / "packed")
    sb.save(sb.convert_checkpoint(sb.load(folder / "packed"), "safetensors"), folder / "decoded")
    elems = sum(entry.elems for entry in checkpoint._entries.values() if entry.encoding)
    return elems, transformers.AutoModelForCausalLM.from_pretrained(folder / "decoded")


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("gpt_neox", "nf4"),
        ("gpt2", "nf4"),
        ("mixtral", "nf4"),
        ("qwen3_moe", "int4_group"),
        ("gpt_oss", "mxfp4"),
        ("qwen3", "fp8_block"),
        ("qwen3_moe", "nvfp4"),
    ],
)
def test_a_family_loads_float_and_packed_and_saves_again(family, format, tmp_path):
    source = generated(family)
    source.save_pretrained(tmp_path / "floats")
    assert torch.equal(logits(load_model(tmp_path / "floats")), logits(source))
    elems, oracle = quantized_and_decoded(tmp_path, format)
    model = load_model(tmp_path / "packed", exact=False)
    assert packed(model) == elems > 0
    assert_close(model, oracle)
    model.save_pretrained(tmp_path / "again")
    assert len(sb.load(tmp_path / "again")) == len(sb.load(tmp_path / "packed"))
    for other in (load_model(tmp_path / "again", exact=False), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "mixtral"])
def test_quantizing_while_loading_is_quantizing_the_file(family, tmp_path):
    generated(family).save_pretrained(tmp_path / "floats")
    packed = sb.quantize_checkpoint(sb.load(tmp_path / "floats"), "nf4", include="*")
    sb.save(packed, tmp_path / "packed")
    expected = logits(load_model(tmp_path / "packed"))
    assert torch.equal(logits(load_model(tmp_path / "floats", format="nf4")), expected)
    if family == "mixtral":
        with pytest.warns(UserWarning, match="stacked experts"):
            quantize_model(generated(family), "nf4")
    else:
        assert torch.equal(logits(quantize_model(generated(family), "nf4")), expected)


def test_gpt_oss_has_its_experts_quantized_while_loading(tmp_path):
    generated("gpt_oss").save_pretrained(tmp_path / "floats")
    sb.save(sb.quantize_checkpoint(sb.load(tmp_path / "floats"), "mxfp4"), tmp_path / "packed")
    model = load_model(tmp_path / "floats", format="mxfp4", include="experts")
    assert torch.equal(logits(model), logits(load_model(tmp_path / "packed")))
    model = load_model(tmp_path / "floats", format="mxfp4", include="experts.1")
    with pytest.raises(sb.UnsupportedError, match="partly"):
        model.save_pretrained(tmp_path / "part")


def test_an_encoder_loads_as_the_class_that_its_config_names(tmp_path):
    source = generated("bert", transformers.AutoModelForMaskedLM)
    source.save_pretrained(tmp_path)
    assert torch.equal(
        logits(load_model(tmp_path, format="nf4")), logits(quantize_model(source, "nf4"))
    )


def test_a_layer_of_another_class_is_decoded_with_a_warning(tmp_path):
    generated("falcon").save_pretrained(tmp_path / "floats")
    _, oracle = quantized_and_decoded(tmp_path, "nf4")
    with pytest.warns(UserWarning, match="4 tensors packed"):
        assert_close(load_model(tmp_path / "packed"), oracle)


@pytest.mark.parametrize("format", [None, "nf4"])
def test_a_missing_expert_is_refused(format, tmp_path):
    generated("mixtral").save_pretrained(tmp_path / "floats")
    whole = sb.load(tmp_path / "floats")
    kept = {name: whole[name] for name in whole if "experts.1.w3" not in name}
    sb.save(kept, tmp_path / "short", metadata=whole.metadata)
    with pytest.raises(sb.FileError, match="experts"):
        load_model(tmp_path / "short", format=format)


def write_gguf(path, model, format=None, keys=(), tensors=()):
    config, family = model.config, model.config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 1)
    stored = {
        names.get_name(name, (".weight", ".bias")): value.detach()
        for name, value in model.named_parameters()
    }
    if format is not None:
        stored = {n: sb.quantize(v, format) if v.ndim == 2 else v for n, v in stored.items()}
    settings = {
        "block_count": 1,
        "context_length": 64,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", 32),
        "attention.layer_norm_rms_epsilon": 1e-3,
        "rope.freq_base": 500.0,
        **dict(keys),
    }
    metadata = {f"{family}.{key}": value for key, value in settings.items() if value is not None}
    metadata["general.architecture"] = settings.get("architecture", family)
    sb.save(stored | dict(tensors), path, metadata=metadata)
    return path


def test_a_llama_is_the_same_after_a_trip_through_a_float_gguf(llama, tmp_path):
    sb.save(sb.convert_checkpoint(sb.load(llama), "gguf"), tmp_path / "model.gguf")
    paths, tokens = (llama, tmp_path / "model.gguf"), torch.arange(8)[None]
    assert torch.equal(*(load_model(path, dtype="float32")(tokens).logits for path in paths))


@pytest.mark.parametrize(
    ("family", "format"), [("llama", "q4_0"), ("qwen2", "q8_0"), ("qwen3", "q5_0")]
)
def test_a_gguf_stays_packed(family, format, tmp_path):
    source = generated(family)
    path = write_gguf(tmp_path / "model.gguf", source, format)
    floats = sb.load(path)
    decoded = {
        n: sb.dequantize(v) if isinstance(v, sb.QuantizedTensor) else v for n, v in floats.items()
    }
    sb.save(decoded, tmp_path / "decoded.gguf", metadata=floats.metadata)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="decoded.gguf", dtype=torch.float32
    )
    model = load_model(path, exact=False)
    assert all(value.ndim == 1 for value in model.parameters())
    assert_close(model, oracle)
    assert isinstance(model.lm_head, Linear)
    table = model.bfloat16().get_input_embeddings()
    rows = sb.dequantize(table.quantized_weight(), "bfloat16")[TOKENS]
    assert torch.equal(torch.compile(table, backend="aot_eager", fullgraph=True)(TOKENS), rows)


def test_a_gguf_takes_another_head_or_none(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", generated("qwen2"), "q8_0")
    expected = load_model(path).model(TOKENS)[0]
    classifier = load_model(path, num_labels=3, pad_token_id=0)
    assert logits(classifier).shape == (2, 3)
    for body in (classifier.model, load_model(path, auto_class=transformers.AutoModel)):
        assert torch.equal(body(TOKENS)[0], expected)


def test_a_gguf_has_its_rotary_scaling(tmp_path):
    llama_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0}
    llama_3 |= {"rope_type": "llama3", "original_max_position_embeddings": 8192}
    plain, scaled = (
        generated("llama", rope_parameters={"rope_theta": 5e5, **rope}).model.rotary_emb.inv_freq
        for rope in ({"rope_type": "default"}, llama_3)
    )
    source, base = generated("llama"), {"rope.freq_base": 5e5}
    divisors = {"rope_freqs.weight": plain / scaled}
    path = write_gguf(tmp_path / "3.gguf", source, keys=base, tensors=divisors)
    assert torch.equal(load_model(path).model.rotary_emb.inv_freq, scaled)
    path = write_gguf(tmp_path / "2.gguf", source, keys=base | {"rope.scaling.factor": 2.0})
    assert torch.equal(load_model(path).model.rotary_emb.inv_freq, plain / 2)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"architecture": "gemma"}, {}, "gemma"),
        ({}, {"blk.0.ffn_up_exps.weight": np.ones((2, 2, 2), np.float32)}, "experts"),
        ({"block_count": None}, {}, "block_count"),
        ({"block_count": 2**30}, {}, "blocks"),
        ({"attention.head_count": 0}, {}, "no model"),
        ({"feed_forward_length": 32}, {}, "ffn_gate"),
        ({"rope.scaling.type": "yarn"}, {}, "yarn"),
        ({"rope.dimension_count": 16}, {}, "rotated"),
        ({}, {"rope_freqs.weight": np.full(16, 2, np.float32)}, "rope_freqs"),
    ],
)
def test_a_gguf_that_would_run_wrongly_is_refused(keys, tensors, message, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", generated("llama"), keys=keys, tensors=tensors)
    with pytest.raises(sb.FileError, match=message):
        load_model(path)
