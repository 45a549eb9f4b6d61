"""Whole transformers models on samebits.torch."""

import copy

import peft
import pytest
import torch
import transformers

import samebits as sb
from samebits.torch import Linear, load_model, quantize_model, save_model

TOKENS = torch.arange(12).reshape(2, 6)


def llama(**more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    settings = {"vocab_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True} | more
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings)).eval()


def logits(model):
    with torch.no_grad():
        return sb.to_host(model(TOKENS).logits).tobytes()


def swapped(model):
    return {n.split(".")[-1] for n, layer in model.named_modules() if isinstance(layer, Linear)}


def test_linear_layers_are_swapped_and_tied_embeddings_stay():
    model = quantize_model(llama(), "nf4", exclude="self_attn")
    assert swapped(model) == {"gate_proj", "up_proj", "down_proj"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert logits(copy.deepcopy(model)) == logits(model) != logits(llama())


@pytest.mark.parametrize("backend", ["triton", "cuda", "vulkan"])
def test_logits_are_the_same_on_every_backend(backend):
    if not sb.backends()[backend].available:
        pytest.skip(f"no {backend}")
    assert logits(quantize_model(llama(), "nf4", backend)) == logits(quantize_model(llama(), "nf4"))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("q4_k", {"include": ["down_proj", "up_proj"]}, "up_proj"),
        ("dynamic8", {}, "dynamic8"),
        ("nf4", {"include": "lm_head"}, "matches no"),
        ("nf4", {"backend": "none"}, "backend"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(format, options, message):
    model = llama()
    with pytest.raises(sb.Error, match=message):
        quantize_model(model, format, **options)
    assert swapped(model) == set()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda layer: layer.weight.data[0].fill_(torch.nan),
        lambda layer: layer.double(),
        lambda layer: layer.to("meta"),
        lambda layer: layer.register_forward_hook(print),
    ],
)
def test_a_fault_in_the_last_layer_is_found_first(spoil):
    model = llama()
    spoil(model.model.layers[0].mlp.down_proj)
    with pytest.raises(sb.Error, match="down_proj"):
        quantize_model(model, "nf4")
    assert swapped(model) == set()


def test_adapters_are_neither_quantized_nor_saved_over_the_model(tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    with pytest.raises(sb.ArgumentError, match="adapters"):
        quantize_model(peft.get_peft_model(llama(), copy.deepcopy(config)), "nf4")
    model = quantize_model(llama(), "nf4")
    peft.get_peft_model(model, config)
    with pytest.raises(sb.UnsupportedError, match="adapters"):
        model.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_model_inside_a_wrapper_saves_a_real_layout(tmp_path):
    for model in quantize_model(torch.nn.Sequential(llama(), llama()), "nf4"):
        model.save_pretrained(tmp_path, state_dict=None)
        assert logits(load_model(tmp_path, dtype="auto")) == logits(model)


@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp"])
def test_transformers_never_saves_a_model_of_which_a_part_was_quantized(part, tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    quantize_model(model.get_submodule(part), "nf4")
    with pytest.raises(sb.UnsupportedError, match="save_model"):
        model.save_pretrained(tmp_path)
    assert logits(load_model(tmp_path)) == logits(llama())
    save_model(model, tmp_path)
    assert logits(load_model(tmp_path)) == logits(model)


def test_a_missing_buffer_is_refused(tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path)
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm
    begin = norm.__init__

    def with_buffer(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        self.register_buffer("shift", torch.zeros(1))

    monkeypatch.setattr(norm, "__init__", with_buffer)
    with pytest.raises(sb.FileError, match="shift"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("format", "layout"),
    [("nf4", None), ("int8_rowwise", None), ("int4_group", None), ("int4_group", "awq")],
)
@pytest.mark.parametrize("more", [{}, {"tie_word_embeddings": False, "attention_bias": True}])
def test_a_model_is_the_same_by_every_way_in(format, layout, more, tmp_path):
    llama(**more).save_pretrained(tmp_path)
    model = quantize_model(llama(**more), format)
    assert logits(load_model(tmp_path, format=format)) == logits(model)
    (tmp_path / "tokenizer.json").write_text("{}")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, layout=layout, max_shard_size="50KB")
    loaded = load_model(tmp_path)
    assert (logits(loaded), swapped(loaded)) == (logits(model), swapped(model))
    assert loaded.generation_config.max_new_tokens == 7
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (not more)
    assert (tmp_path / "tokenizer.json").exists()
    assert not (tmp_path / "model.safetensors").exists()


def test_bitsandbytes_loads_what_is_saved(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    model = quantize_model(llama(), "nf4", exclude="up_proj")
    model.save_pretrained(tmp_path)
    ours, theirs = (
        each.model.layers[0].mlp
        for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    )
    packed = theirs.down_proj.weight
    decoded = bnb.functional.dequantize_4bit(packed.data, packed.quant_state)
    assert torch.equal(decoded, sb.dequantize(ours.down_proj.quantized_weight()))
    assert torch.equal(theirs.up_proj.weight, ours.up_proj.weight)


def test_a_model_is_not_saved_as_a_gguf(tmp_path):
    with pytest.raises(sb.UnsupportedError, match="GGUF"):
        quantize_model(llama(), "q8_0").save_pretrained(tmp_path, layout="gguf")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "leaf", ["self_attn.q_proj.weight", "self_attn.q_proj.bias", "input_layernorm.weight"]
)
@pytest.mark.parametrize("fault", ["missing", "short"])
def test_a_checkpoint_unlike_its_config_is_refused(leaf, fault, tmp_path):
    model, name = llama(attention_bias=True), f"model.layers.0.{leaf}"
    tensors = dict(model.state_dict())
    value = tensors.pop(name)
    tensors |= {name: value[1:]} if fault == "short" else {}
    sb.save(tensors, tmp_path / "model", metadata=model.config.to_diff_dict())
    with pytest.raises(sb.FileError) as raised:
        load_model(tmp_path / "model", format="nf4")
    assert raised.value.tensor == name


def test_an_ordinary_qlora_script(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "base")
    model = peft.prepare_model_for_kbit_training(load_model(tmp_path / "base", format="nf4"))
    assert model.is_gradient_checkpointing
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(8):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]

    model.eval().save_pretrained(tmp_path / "adapter")
    base = load_model(tmp_path / "base", format="nf4", dtype=torch.float32)
    assert logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")) == logits(model)
    merged = model.merge_and_unload()
    assert merged(TOKENS, labels=TOKENS).loss < 0.8 * losses[0]
    merged.save_pretrained(tmp_path / "merged")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert logits(theirs) == logits(merged)


def test_a_tensor_that_the_model_has_no_use_for_is_named(tmp_path):
    model = llama()
    tensors = {**model.state_dict(), "extra.weight": torch.ones(2)}
    sb.save(tensors, tmp_path / "model", metadata=model.config.to_diff_dict())
    with pytest.warns(UserWarning, match=r"extra\.weight"):
        assert logits(load_model(tmp_path / "model")) == logits(model)


def narrow_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_int4_keeps_its_logits_through_a_file_or_warns(tmp_path):
    model = quantize_model(narrow_llama(), "int4_group")
    model.save_pretrained(tmp_path)
    assert logits(load_model(tmp_path)) == logits(model)
    with pytest.warns(UserWarning, match="split from 128 to 64"):
        quantize_model(narrow_llama(), "int4_group", block_size=128).save_pretrained(tmp_path)


def test_a_layer_with_two_names_is_saved_under_both(tmp_path):
    model = quantize_model(llama(attention_bias=True), "nf4")
    attention = model.model.layers[0].self_attn
    attention.k_proj = attention.q_proj
    model.save_pretrained(tmp_path)
    assert logits(load_model(tmp_path)) == logits(model)


def test_the_trainer_saves_a_model_without_adapters(tmp_path):
    model = quantize_model(llama(), "nf4")
    settings = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    transformers.Trainer(model, settings).save_model(str(tmp_path))
    assert logits(load_model(tmp_path)) == logits(model)
    model.save_pretrained(tmp_path / "other", is_main_process=False)
    assert not (tmp_path / "other").exists()
    with pytest.raises(sb.UnsupportedError, match="variant"):
        model.save_pretrained(tmp_path, variant="v")
