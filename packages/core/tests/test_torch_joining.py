"""Layers that share a matmul. The reference stands in for CUDA, since NumPy takes any strides."""

import copy
import gc
import io
import weakref
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers

import samebits as sb
from packages.core.tests.causal_models import TOKENS, logits, random_model
from samebits.reference.backend import ReferenceBackend
from samebits.torch import SamebitsConfig, held, joining, load_model, quantize_model

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
SETTINGS = {
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2, "mlp_only_layers": [0], **EXPERTS},
}
TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text")
# The widths of a block's matmuls.
APART, JOINED = [256, 128, 128, 256, 256, 256, 256], [512, 256, 512, 256]


@pytest.fixture(autouse=True)
def strided_tiles():
    with mock.patch.object(ReferenceBackend, "_strided_tiles", True):
        yield


def quantized(family="llama", joins=True):
    model = random_model(family, SIZES | SETTINGS.get(family, {}))
    with mock.patch.object(ReferenceBackend, "_strided_tiles", joins):
        return quantize_model(model, "nf4", "reference", fold=True, nested=True)


def widths(run, *arguments):
    linear = held.Weight.linear
    with mock.patch.object(held.Weight, "linear", autospec=True, side_effect=linear) as spy:
        run(*arguments)
    return [call.args[0].prepared.shape[0] for call in spy.call_args_list]


def test_each_family_is_tested():
    names = {transformers.AutoConfig.for_model(each).__class__.__name__ for each in TYPES}
    assert {name.removesuffix("Config").removesuffix("Text") for name in names} == {
        *joining.FAMILIES
    }


@pytest.mark.parametrize("family", TYPES)
def test_joining_saves_matmuls_and_changes_no_bit(family):
    model, apart = quantized(family), quantized(family, joins=False)
    count = 2 if family == "mixtral" else 4
    assert (widths(logits, model), widths(logits, apart)[:4]) == (JOINED[:count], APART[:4])
    assert torch.equal(logits(model), logits(apart))
    for ours, theirs in zip(*(each.state_dict().values() for each in (model, apart)), strict=True):
        assert torch.equal(ours, theirs)


def test_many_tokens_and_gradients_take_the_layers_one_by_one():
    model, apart, long = quantized(), quantized(joins=False), TOKENS.repeat(1, 2)
    with torch.no_grad():
        assert widths(model, long) == APART
        assert torch.equal(model(long).logits, apart(long).logits)
    assert widths(model, TOKENS) == APART
    grads = [
        torch.autograd.grad(each(TOKENS).logits.sum(), each.model.embed_tokens.weight)[0]
        for each in (model, apart)
    ]
    assert torch.equal(*grads)
    with torch.inference_mode():
        assert widths(model, TOKENS) == JOINED


@torch.no_grad()
def test_no_result_outlives_its_input():
    model, apart = quantized(), quantized(joins=False)
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 256)
    with mock.patch.object(mlp.act_fn, "forward", side_effect=KeyError), pytest.raises(KeyError):
        mlp(x)
    mlp.gate_proj(x)
    assert torch.equal(mlp.up_proj(x.mul_(2)), apart.model.layers[0].mlp.up_proj(x))

    for each in (model, apart):
        layer = each.model.layers[0].self_attn.k_proj
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    assert torch.equal(logits(model), logits(apart))


def test_adapters_wrap_and_merge_joined_layers():
    def adapted(model):
        torch.manual_seed(1)
        lora = peft.LoraConfig(r=4, target_modules=["v_proj", "gate_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, lora).eval()

    model, apart = adapted(quantized()), adapted(quantized(joins=False))
    assert widths(logits, model) == JOINED
    assert torch.equal(logits(model), logits(apart))
    assert torch.equal(logits(model.merge_and_unload()), logits(apart.merge_and_unload()))


@pytest.mark.parametrize(("merged", "left"), [("v_proj", [384]), ("q_proj", [128, 128])])
def test_moving_a_partly_merged_model_frees_its_former_joint(merged, left):
    model = peft.get_peft_model(quantized(), peft.LoraConfig(target_modules=[merged]))
    model = model.merge_and_unload()
    attention, before = model.model.layers[0].self_attn, logits(model)
    tiles = weakref.ref(attention.k_proj._held.joint)
    assert widths(logits, model.to("cpu")) == [*left, *JOINED[1:]]
    gc.collect()
    assert tiles() is None
    assert torch.equal(logits(model), before)


def test_a_wrapper_may_train_by_changing_a_result_in_place():
    config = peft.AdaLoraConfig(total_step=10, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(quantized(), config)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert model.base_model.model.model.layers[0].self_attn.v_proj.lora_E.default.grad.any()


def test_offloaded_biases_take_the_layers_one_by_one():
    model = quantized("qwen2")
    expected = logits(model)
    assert torch.equal(logits(accelerate.cpu_offload(model, torch.device("cpu"))), expected)


def test_a_loaded_or_copied_model_has_its_own_weights_and_joins_them_when_it_is_moved():
    model, other = quantized(), quantized()
    layer = other.model.layers[0].self_attn.k_proj
    fresh = sb.torch.Linear(256, 128, False, format="nf4", nested=True, fold=True)
    layer.load_state_dict(fresh.state_dict())
    assert not torch.equal(logits(model), logits(other))
    model.load_state_dict(other.state_dict())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(logits(each), logits(other))
        assert widths(logits, each.to("cpu")) == JOINED
        assert torch.equal(logits(each), logits(other))


def test_a_dequantized_model_keeps_no_tiles_and_no_hooks():
    model = quantized()
    mlp = model.model.layers[0].mlp
    joint = weakref.ref(mlp.up_proj._held.joint)
    model.dequantize()
    gc.collect()
    assert (joint(), mlp._forward_pre_hooks, mlp._forward_hooks) == (None, {}, {})


def test_the_loaders_join_what_has_one_format(tmp_path):
    random_model("llama", SIZES).save_pretrained(tmp_path)
    kind, config = transformers.AutoModelForCausalLM, SamebitsConfig("q4_k_m", backend="reference")
    model = kind.from_pretrained(tmp_path, quantization_config=config)
    assert model.model.layers[0].self_attn.v_proj.format == "q6_k"
    assert widths(logits, model)[:5] == [384, 128, *JOINED[1:]]

    how = {"format": "nf4", "backend": "reference", "fold": True}
    model = load_model(tmp_path, reproducible=True, **how)
    assert widths(logits, model) == [*JOINED, 32]
    expected = sb.Model.load(tmp_path, dtype="float32", **how).logits(TOKENS[0].tolist())
    assert torch.equal(logits(model)[0], torch.as_tensor(expected))


@torch.no_grad()
def test_a_compiled_block_is_joined_in_one_graph():
    torch.compiler.reset()
    model = quantized("qwen2")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert widths(logits, compiled) == JOINED
    assert torch.equal(logits(compiled), logits(model))
