"""Merging, decoding, resizing, measuring and saving a quantized model of transformers."""

import copy
import pickle
import sys

import gguf
import peft
import pytest
import torch
import transformers

import samebits as sb
from packages.core.tests.causal_models import TOKENS, assert_close, logits, packed, random_model
from samebits.torch import Linear, load_model, quantize_model

SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"num_local_experts": 3, "num_experts_per_tok": 2, "initializer_range": 0.2}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def generated(family):
    return random_model(family, SIZES)


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    tensors = {
        names.get_name(name, (".weight",)): sb.quantize(w.data, "q8_0") if w.ndim == 2 else w.data
        for name, w in generated("llama").named_parameters()
    }
    keys = {"block_count": 1, "context_length": 64, "embedding_length": 64}
    keys |= {"feed_forward_length": 64, "attention.head_count": 2}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-3}
    metadata = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in keys.items()}
    path = tmp_path_factory.mktemp("tuning") / "model.gguf"
    sb.save(tensors, path, metadata=metadata)
    return path


def adapted(model, kind=peft.LoraConfig, **settings):
    model = peft.get_peft_model(model, kind(**settings)).eval()
    for value in model.parameters():
        if value.requires_grad:
            value.data += 0.05 * torch.randn_like(value)
    return model


@pytest.mark.parametrize(
    ("kind", "targets", "safe"),
    [
        (peft.LoraConfig, ["q_proj", "embed_tokens"], False),
        (peft.LoHaConfig, ["q_proj", "lm_head"], True),
    ],
)
def test_a_gguf_is_merged_and_saved(kind, targets, safe, gguf_file, tmp_path):
    model = adapted(load_model(gguf_file, exact=False), kind, target_modules=targets)
    merged = copy.deepcopy(model).merge_and_unload(safe_merge=safe)
    assert_close(merged, model)
    assert isinstance(merged.model.layers[0].mlp.up_proj, Linear)
    with pytest.warns(UserWarning, match="q8_0, so they are saved as float32"):
        merged.save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path), model)


def test_gpt2_is_merged_and_saved_the_right_way_round(tmp_path):
    base = quantize_model(generated("gpt2"), "nf4", exact=False)
    model = adapted(base, target_modules=["attn.c_proj"])
    expected = copy.deepcopy(model)
    assert_close(copy.deepcopy(model).dequantize(), expected)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert sb.load(tmp_path).layout == "bitsandbytes"
    assert_close(load_model(tmp_path, exact=False), expected)


def test_unmerging_and_unloading_give_the_bits_back(gguf_file):
    plain = logits(base := load_model(gguf_file))
    tuned = logits(model := adapted(base, target_modules=["q_proj", "embed_tokens"]))
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(logits(model), tuned)
    base.model.embed_tokens.lora_embedding_A["default"].data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        model.merge_and_unload(safe_merge=True)
    assert torch.equal(logits(model.unload()), plain)
    with pytest.raises(sb.UnsupportedError, match="replacing"):
        base.lm_head.weight = base.model.embed_tokens.weight


def test_modules_to_save_train_and_load_again(gguf_file, tmp_path):
    def prepared():
        return peft.prepare_model_for_kbit_training(load_model(gguf_file, dtype="bfloat16"))

    saved = ["embed_tokens", "mlp", "lm_head"]
    model = adapted(prepared(), target_modules=["q_proj"], modules_to_save=saved)
    model(TOKENS, labels=TOKENS).loss.backward()
    copies = [value for name, value in model.named_parameters() if "modules_to_save" in name]
    assert [(each.dtype, bool(each.grad.any())) for each in copies] == [(torch.float32, True)] * 5
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    again = peft.PeftModel.from_pretrained(prepared(), tmp_path)
    assert torch.equal(logits(again), logits(model))


def test_an_adapter_with_packed_copies_loads(gguf_file, tmp_path):
    """As the first release saved them."""
    model = adapted(load_model(gguf_file), target_modules=["q_proj"], modules_to_save=["mlp"])
    wrapper = model.base_model.model.model.layers[0].mlp
    wrapper.modules_to_save.add_module("default", own := copy.deepcopy(wrapper.original_module))
    own.up_proj, own.gate_proj = own.gate_proj, own.up_proj
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    again = peft.PeftModel.from_pretrained(load_model(gguf_file), tmp_path)
    assert torch.equal(logits(again), logits(model))
    trained = peft.PeftModel.from_pretrained(load_model(gguf_file), tmp_path, is_trainable=True)
    weight = trained.base_model.model.model.layers[0].mlp.modules_to_save.default.up_proj.weight
    assert weight.requires_grad
    assert torch.equal(weight, sb.dequantize(own.up_proj.quantized_weight(), weight.dtype))


@pytest.mark.parametrize(
    ("family", "format"), [("gpt2", "nf4"), ("mixtral", "nf4"), ("gpt_oss", "mxfp4")]
)
def test_a_decoded_model_is_transformers_own(family, format, tmp_path):
    source = generated(family)
    source.save_pretrained(tmp_path / "floats")
    model = load_model(tmp_path / "floats", format=format, exact=False)
    assert model.num_parameters() == source.num_parameters()
    floats = pickle.loads(pickle.dumps(model)).dequantize()
    assert list(map(type, floats.modules())) == list(map(type, source.modules()))
    assert not {"save_pretrained", "is_loaded_in_4bit"} & vars(floats).keys()
    floats.save_pretrained(tmp_path / "decoded")
    model.save_pretrained(tmp_path / "direct", layout="safetensors")
    for folder in ("decoded", "direct"):
        assert_close(from_pretrained(tmp_path / folder), model)


def test_a_gguf_is_decoded_to_a_tied_model(gguf_file):
    model = load_model(gguf_file)
    expected = sb.dequantize(model.lm_head.quantized_weight(), "bfloat16")
    assert model.dequantize(torch.bfloat16) is model
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, expected)
    assert (packed(model), logits(model).dtype) == (0, torch.bfloat16)


def test_a_gguf_takes_new_tokens(gguf_file, tmp_path):
    model = load_model(gguf_file, exact=False)
    before, elems = logits(model), packed(model)
    model.resize_token_embeddings(32, pad_to_multiple_of=8)
    assert packed(model) == elems
    table = model.resize_token_embeddings(33, pad_to_multiple_of=8, mean_resizing=False)
    assert table.weight.shape == (40, 64)
    assert table.weight.requires_grad
    torch.testing.assert_close(logits(model)[..., :32], before)
    model.save_pretrained(tmp_path, layout="safetensors")
    assert_close(load_model(tmp_path), model)


def test_sizes_count_the_packed_weights(gguf_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    source, model = generated("llama"), load_model(gguf_file, backend="reference")
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == source.num_parameters(**options)
    norms = 3 * 64
    assert model.num_parameters(only_trainable=True) == norms
    weights = packed(model) // 32 * 34 + 4 * norms
    assert model.get_memory_footprint(return_buffers=False) == weights
    rotary = sum(each.nbytes for each in source.buffers())
    assert model.get_memory_footprint() == weights + rotary
    monkeypatch.undo()
    ours, theirs = (adapted(each, target_modules=["q_proj"]) for each in (model, source))
    assert ours.get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()


def test_a_model_is_saved_in_a_layout_that_holds_it_and_then_keeps_that(tmp_path):
    model = quantize_model(generated("llama"), "int4_group", block_size=32)
    model.save_pretrained(tmp_path, layout="awq")
    model = load_model(tmp_path)
    model.save_pretrained(tmp_path / "same")
    assert sb.load(tmp_path / "same").layout == "awq"
    mlp = model.model.layers[0].mlp
    w = mlp.up_proj.quantized_weight()
    planes = {**w.planes, "g_idx": torch.arange(64, dtype=torch.int32) % 2}
    planes["zeros"] = torch.zeros_like(planes["zeros"])
    w = sb.QuantizedTensor.from_planes(w.format, w.shape, planes, **w.params)
    mlp.up_proj = Linear.from_quantized(w)
    model.save_pretrained(tmp_path / "other")
    assert sb.load(tmp_path / "other").layout == "gptq_v2"
    assert torch.equal(logits(load_model(tmp_path / "other")), logits(model))
