"""SamebitsConfig in transformers' from_pretrained, and the same keywords in load_model."""

import copy
import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import samebits as sb
from packages.core.tests.causal_models import TOKENS, logits, packed, random_model
from samebits.model import config as configs
from samebits.model import tensors
from samebits.torch import Linear, SamebitsConfig, load_model, quantize_model
from samebits.torch.experts import Experts

SIZES = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 32}


def saved(folder, family="llama", kind=AutoModelForCausalLM, **more):
    model = random_model(family, SIZES | more, kind)
    model.save_pretrained(folder)
    return model


def loaded(folder, format="nf4", kind=AutoModelForCausalLM, how=(), **options):
    config = SamebitsConfig(format, **dict(how))
    return kind.from_pretrained(folder, quantization_config=config, **options)


def quantized(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, Linear)}


@pytest.mark.parametrize(
    ("family", "kind", "more"),
    [
        ("llama", AutoModelForCausalLM, {"tie_word_embeddings": True, "attention_bias": True}),
        ("gpt2", AutoModelForCausalLM, {}),
        ("bert", transformers.AutoModelForMaskedLM, {}),
    ],
)
def test_it_gives_the_model_that_quantize_model_does(family, kind, more, tmp_path):
    expected = quantize_model(saved(tmp_path, family, kind, **more), "nf4", fold=True)
    model = loaded(tmp_path, kind=kind, device_map="auto")
    assert quantized(model) == quantized(expected)
    assert all(model.get_submodule(name).folded for name in quantized(model))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(each), logits(expected))
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(load_model(tmp_path / "packed", fold=True)), logits(expected))


def test_an_encoder_and_decoder_keeps_in_float32_what_transformers_would(tmp_path):
    sizes = {"vocab_size": 32, "d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 1}
    kind = transformers.AutoModelForSeq2SeqLM
    random_model("t5", sizes, kind).save_pretrained(tmp_path)
    models = (
        loaded(tmp_path, kind=kind, dtype=torch.float16),
        load_model(tmp_path, format="nf4", fold=True, dtype=torch.float16),
    )
    assert torch.equal(*(each(TOKENS, decoder_input_ids=TOKENS).logits for each in models))
    for model in models:
        dense = model.encoder.block[0].layer[1].DenseReluDense
        assert (dense.wi.format, dense.wo.weight.dtype) == ("nf4", torch.float32)


def test_weights_are_quantized_as_stored_and_a_state_dict_will_do(tmp_path):
    source, how = saved(tmp_path), {"nested": True, "exclude": "up_proj"}
    from_memory = type(source).from_pretrained(
        None,
        config=source.config,
        state_dict=source.state_dict(),
        quantization_config=SamebitsConfig("nf4", **how),
        dtype=torch.bfloat16,
    )
    w = sb.quantize(source.model.layers[0].mlp.down_proj.weight.detach(), "nf4", nested=True)
    for model in (from_memory, loaded(tmp_path, how=how, dtype=torch.bfloat16)):
        mlp = model.model.layers[0].mlp
        assert torch.equal(sb.dequantize(mlp.down_proj.quantized_weight()), sb.dequantize(w))
        assert type(mlp.up_proj) is torch.nn.Linear
        assert mlp.up_proj.weight.dtype == logits(model).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "format", "how"),
    [
        ("mixtral", "nf4", {"nested": True}),
        ("gpt_oss", "mxfp4", {"include": "experts"}),
        ("gpt_oss", "nf4", {"nested": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:transformers cannot use")
def test_stacked_experts_are_quantized_and_run_at_once(family, format, how, tmp_path):
    source = saved(tmp_path, family, **MIXTURE)
    model = loaded(tmp_path, format, how=how)
    experts, fused = model.model.layers[0].mlp.experts, source.model.layers[0].mlp.experts
    assert isinstance(experts, Experts)
    assert packed(experts) == fused.gate_up_proj.numel() + fused.down_proj.numel()
    assert experts._is_stacked(experts._layers())
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(logits(load_model(tmp_path / "packed", fold=True)), logits(model))
    for name, got in model.dequantize().model.layers[0].mlp.experts.named_parameters():
        expected = fused.get_parameter(name)
        assert (got - expected).norm() <= (0 if "bias" in name else 0.15) * expected.norm()


def test_experts_that_are_excluded_stay_as_transformers_has_them(tmp_path):
    source = saved(tmp_path, "mixtral", **MIXTURE)
    with pytest.warns(UserWarning, match="stacked experts"):
        expected = quantize_model(source, "nf4", fold=True)
    assert torch.equal(logits(loaded(tmp_path, how={"exclude": "experts"})), logits(expected))


@pytest.mark.parametrize(("family", "head"), [("llama", "score"), ("distilbert", "pre_classifier")])
def test_a_new_head_stays_float_and_trains(family, head, tmp_path):
    kind = AutoModelForCausalLM if family == "llama" else transformers.AutoModelForMaskedLM
    saved(tmp_path, family, kind, hidden_dim=64)
    ours = load_model(tmp_path, format="nf4", fold=True, num_labels=3)
    theirs = loaded(tmp_path, kind=AutoModelForSequenceClassification, num_labels=3)
    assert torch.equal(*(each.base_model(TOKENS)[0] for each in (ours, theirs)))
    for model in (ours, theirs):
        assert logits(model).shape == (2, 3)
        model(TOKENS, labels=torch.tensor([0, 2])).loss.backward()
        assert model.get_submodule(head).weight.grad.abs().sum() > 0


def test_a_head_of_another_size_starts_afresh_only_if_asked(tmp_path):
    saved(tmp_path, "roberta", AutoModelForSequenceClassification, num_labels=2)
    options = {"kind": AutoModelForSequenceClassification, "num_labels": 5}
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        loaded(tmp_path, **options)
    with pytest.raises(sb.FileError, match="out_proj"):
        load_model(tmp_path, format="nf4", num_labels=5)
    for model in (
        loaded(tmp_path, **options, ignore_mismatched_sizes=True),
        load_model(tmp_path, format="nf4", num_labels=5, ignore_mismatched_sizes=True),
    ):
        assert logits(model).shape == (2, 5)
        assert model.classifier.out_proj.weight.requires_grad


def test_load_model_passes_on_what_is_not_a_parameter_of_a_format(tmp_path):
    quantize_model(saved(tmp_path), "nf4").save_pretrained(tmp_path)
    options = {"attn_implementation": "eager", "device_map": "auto", "use_cache": False}
    model = load_model(tmp_path, auto_class=transformers.AutoModel, **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert (type(model), len(quantized(model))) == (transformers.LlamaModel, 7)
    assert model.half()(TOKENS)[0].dtype == torch.float16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "nf4", "blocksize": 64}, "blocksize"),
        ({"block_size": 64}, "needs a format"),
        ({"format": "q8_0", "nested": True}, "no parameter 'nested'"),
        ({"attn_implementation": "none"}, "attn_implementation"),
        ({"auto_class": "AutoModel"}, "expected a class"),
        ({"auto_class": transformers.AutoModelForCTC}, "AutoModelForCTC"),
        ({"variant": "fp16"}, "no variant"),
        ({"device": "meta", "device_map": "auto"}, "not both"),
        ({"reproducible": True, "exact": False}, "exact"),
        ({"fold": True, "exact": False}, "only one"),
    ],
)
def test_load_model_refuses_a_wrong_keyword(options, message, llama):
    with pytest.raises(sb.ArgumentError, match=message):
        load_model(llama, **options)


def test_load_model_finds_a_revision_and_a_subfolder_in_a_cache(tmp_path):
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    expected = logits(saved(repository / "snapshots" / commit / "part"))
    (repository / "refs").mkdir()
    (repository / "refs/second").write_text(commit)
    where = {"subfolder": "part", "cache_dir": tmp_path, "local_files_only": True}
    assert torch.equal(logits(load_model("owner/name", revision="second", **where)), expected)
    model = loaded("owner/name", revision="second", **where)
    local = load_model(repository / "snapshots" / commit, format="nf4", fold=True, **where)
    assert torch.equal(logits(model), logits(local))
    with pytest.raises(sb.FileError, match="Hub did not give it"):
        load_model("owner/name", revision="third", **where)


def test_a_model_on_several_devices_keeps_its_hooks(tmp_path, monkeypatch):
    saved(tmp_path, "mixtral", **MIXTURE)
    # accelerate takes these for two accelerators, and must not move a tensor between them.
    monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda *_: True)
    device_map = {"model.embed_tokens": "cpu:0", "model.rotary_emb": "cpu:0"}
    device_map |= dict.fromkeys(("model.layers", "model.norm", "lm_head"), "cpu:1")
    model = loaded(tmp_path, device_map=device_map)
    assert model.model.layers[0].self_attn.q_proj._hf_hook.execution_device == "cpu:1"
    assert torch.equal(logits(model), logits(loaded(tmp_path)))


def test_device_map_counts_packed_bytes_and_refuses_to_offload(tmp_path):
    floats = saved(tmp_path, num_hidden_layers=4).get_memory_footprint()
    assert (
        len(quantized(loaded(tmp_path, device_map="auto", max_memory={"cpu": floats // 3}))) == 28
    )
    for options in (
        {"device_map": "auto", "max_memory": {"cpu": floats // 10}},
        {"device_map": {"model": 0, "lm_head": "cpu"}},
    ):
        with pytest.raises(sb.DeviceError, match="offloads"):
            loaded(tmp_path, **options)


def test_a_fault_in_a_weight_is_raised_as_it_is(tmp_path):
    model = random_model("llama", SIZES)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(sb.ArgumentError, match="up_proj: its weight has a NaN"):
        loaded(tmp_path)
    with pytest.raises(sb.FileError, match="NaN") as raised:
        load_model(tmp_path, format="nf4")
    assert raised.value.tensor == "model.layers.0.mlp.up_proj.weight"


def test_a_pipeline_runs_it(tmp_path):
    saved(tmp_path)
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(32)}, "unk_token": "w0"}
    tokenizer = {"model": words, "pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    options = {"quantization_config": SamebitsConfig("nf4")}
    pipe = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=options)
    settings = {"max_new_tokens": 3, "do_sample": False}
    expected = loaded(tmp_path).generate(torch.tensor([[3, 4]]), **settings)[0].tolist()
    assert len(quantized(pipe.model)) == 7
    assert pipe("w3 w4", return_tensors=True, **settings)[0]["generated_token_ids"] == expected


def test_adapters_train_reload_and_merge_on_it(tmp_path):
    saved(tmp_path / "base")
    model = peft.prepare_model_for_kbit_training(loaded(tmp_path / "base"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    before = logits(model)
    settings = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, learning_rate=1e-2, report_to=[], use_cpu=True
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, settings, train_dataset=rows).train()
    model.eval().save_pretrained(tmp_path / "adapter")
    assert not torch.equal(logits(model), before)
    assert torch.equal(logits(loaded(tmp_path / "adapter")), logits(model))
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert "samebits" not in (tmp_path / "merged/config.json").read_text()
    assert torch.equal(*map(logits, (merged, type(merged).from_pretrained(tmp_path / "merged"))))


def test_adapters_on_single_experts_load_again(tmp_path):
    saved(tmp_path / "base", "mixtral", **MIXTURE)
    config = peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"], init_lora_weights=False)
    model = peft.get_peft_model(loaded(tmp_path / "base"), config)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))
    again.load_adapter(tmp_path / "adapter", "second")
    again.set_adapter("second")
    assert torch.equal(logits(again), logits(model))
    assert again.config.model_type == "mixtral"


def test_a_dict_will_do_and_inexact_layers_need_no_word_on_folding(tmp_path):
    expected = logits(quantize_model(saved(tmp_path), "nf4", exact=False))
    config = {"quant_method": "samebits", "format": "nf4", "exact": False}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert torch.equal(logits(model), expected)


def test_dequantize_leaves_an_ordinary_model(tmp_path):
    saved(tmp_path)
    model = loaded(tmp_path)
    again = transformers.quantizers.AutoQuantizationConfig.from_dict(
        json.loads(model.config.to_json_string())["quantization_config"]
    )
    assert again == SamebitsConfig("nf4") != SamebitsConfig("nf4", nested=True)
    model.dequantize().float().save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
    assert torch.equal(*map(logits, (model, type(model).from_pretrained(tmp_path / "floats"))))


@pytest.mark.parametrize(
    ("format", "tied", "dtype"),
    [
        ("q4_k_m", True, torch.float32),
        pytest.param("q4_k", False, torch.float32, marks=pytest.mark.slow),
        ("nf4", True, torch.float32),
        ("int4_group", False, torch.bfloat16),
    ],
)
def test_a_reproducible_model_has_the_weights_of_model(format, tied, dtype, tmp_path):
    more = {"tie_word_embeddings": tied, "intermediate_size": 256}
    random_model("llama", SIZES | more).to(dtype).save_pretrained(tmp_path)
    checkpoint = sb.load(tmp_path)
    entries = tensors.quantized(checkpoint, configs.read(checkpoint, ()), format, {}, None)
    expected = {name: entry.read() for name, entry in entries.items() if entry.encoding}
    for model in (
        loaded(tmp_path, format, how={"reproducible": True}, dtype=torch.float16),
        load_model(tmp_path, format=format, reproducible=True, dtype=torch.float16),
    ):
        found = {
            tensors.renamed(f"{name}.weight"): sb.to_host(layer.quantized_weight())
            for name, layer in model.named_modules()
            if hasattr(layer, "quantized_weight")
        }
        assert found.keys() == expected.keys()
        for name, w in found.items():
            assert w.layout == expected[name].layout
            assert all(
                w.planes[n].tobytes() == p.tobytes() for n, p in expected[name].planes.items()
            )


def test_a_mix_leaves_the_ends_float_and_needs_a_family_that_it_has_rules_for(tmp_path):
    saved(tmp_path, intermediate_size=256)
    model = loaded(tmp_path, "q4_k_m")
    formats = {name.split(".")[-1]: model.get_submodule(name).format for name in quantized(model)}
    assert formats == {"down_proj": "q6_k", "v_proj": "q8_0"} | {
        f"{name}_proj": "q5_0" for name in ("q", "k", "o", "gate", "up")
    }
    assert type(model.get_input_embeddings()) is torch.nn.Embedding
    saved(tmp_path, "gpt2")
    with pytest.raises(sb.ArgumentError, match="q4_k_m is a mix"):
        loaded(tmp_path, "q4_k_m")


@pytest.mark.slow
def test_the_layers_do_not_import_transformers():
    code = "from samebits.torch import *; import sys; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
