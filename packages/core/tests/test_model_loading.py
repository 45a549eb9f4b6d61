"""sb.Model reads a checkpoint as the model that transformers takes it for, or says why not."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import samebits as sb

IDS = np.random.default_rng(0).integers(0, 259, 48).tolist()
# Rounding weights and activations to 8 bits moves these logits by 2 to 4%.
NOISE = 0.05
TRAINED = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
VARIANTS = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LLAMA_3 | TRAINED, "rms_norm_eps": 0.01}),
    ("mistral", {"sliding_window": 6}),
    ("qwen2", {"tie_word_embeddings": True, **SLIDING}),
    ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | TRAINED}),
    ("qwen3", {}),
    ("qwen3", {"attention_bias": True, **SLIDING}),
]


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def distance(ours, model):
    expected = model(torch.tensor([IDS])).logits[0].detach().numpy()
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def logits(path, **options):
    return sb.Model.load(path, **{"dtype": "float32", **options}).logits(IDS)


@pytest.fixture
def edit(tiny, tmp_path):
    """A copy of the plain Llama with other keys, and other tensors, where None removes one."""

    def copy(tensors=(), **keys):
        folder = shutil.copytree(tiny(), tmp_path / "edited", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | keys))
        stored = dict(sb.load(folder)) | dict(tensors)
        kept = {name: value for name, value in stored.items() if value is not None}
        safetensors.numpy.save_file(kept, folder / "model.safetensors")
        return folder

    return copy


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
@pytest.mark.parametrize("fold", [True, False])
def test_each_family_is_that_of_transformers(tiny, family, settings, fold):
    folder = tiny(family, **settings)
    assert distance(logits(folder, fold=fold), theirs(folder)) < NOISE


@pytest.mark.parametrize("keys", [{"rms_norm_eps": 0.01}, {"rope_parameters": {"rope_theta": 500}}])
def test_one_wrong_setting_is_well_above_the_noise(tiny, edit, keys):
    assert distance(logits(edit(**keys)), theirs(tiny())) > 2 * NOISE


@pytest.mark.parametrize(
    ("format", "name", "params"),
    [
        ("q4_k_m", "m.gguf", {}),
        ("q8_0", "m.gguf", {}),
        ("nf4", "m", {"nested": True}),
        ("int4_group", "m", {}),
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_a_format_gives_the_bits_of_the_saved_file(tiny, tmp_path, format, name, params, tied):
    folder = tiny(tie_word_embeddings=tied, attention_bias=True)
    sb.save(sb.quantize_checkpoint(sb.load(folder), format, **params), tmp_path / name)
    saved = logits(tmp_path / name)
    assert saved.tobytes() == logits(folder, format=format, **params).tobytes()
    assert (saved.tobytes() == logits(folder).tobytes()) == (format == "q8_0")


@pytest.mark.parametrize("fold", [True, False])
def test_joining_layers_changes_no_bit(tiny, monkeypatch, fold):
    folder = tiny("qwen2")
    joined = logits(folder, format="nf4", fold=fold)
    monkeypatch.setattr("samebits.ops.fold.can_join", lambda *_: False)
    assert logits(folder, format="nf4", fold=fold).tobytes() == joined.tobytes()


@pytest.mark.parametrize("fold", [True, False])
def test_a_recorded_step_follows_a_weights_g_idx(tiny, fold):
    stored = sb.load(tiny())
    tensors, name = dict(stored), "model.layers.0.mlp.down_proj.weight"
    w = sb.quantize(tensors[name], "int4_group", block_size=32)
    g_idx = np.random.default_rng(0).permutation(np.arange(256, dtype=np.int32) // 32)
    planes = {**w.planes, "g_idx": g_idx}
    tensors[name] = sb.QuantizedTensor.from_planes(w.format, w.shape, planes, **w.params)
    entries = sb.files.checkpoint.describe(tensors)
    model = sb.Model.load(sb.Checkpoint(entries, "gptq", stored.metadata), fold=fold)
    sequence = model.sequence()
    rows = np.concatenate([sequence.feed([token]) for token in IDS[:4]])
    assert rows.tobytes() == model.logits(IDS[:4]).tobytes()


def test_a_weight_with_an_outlier_is_left_unfolded(tiny, edit):
    name = "model.layers.1.mlp.down_proj.weight"
    (weight := sb.load(tiny())[name])[3, 5] = 50
    with pytest.warns(UserWarning, match=f"not folded, such as {name}"):
        model = sb.Model.load(edit({name: weight}))
    blocks = model._runner.model.blocks
    assert [block.down._products[0].weight.folded for block in blocks] == [True, False]


@pytest.fixture
def adapter(tiny, tmp_path):
    targets = {"target_modules": ["q_proj", "v_proj", "down_proj"], "alpha_pattern": {"v_proj": 3}}
    model = peft.get_peft_model(
        theirs(tiny()), peft.LoraConfig(r=4, lora_alpha=6, use_rslora=True, **targets)
    )
    for name, values in model.named_parameters():
        if "lora_B" in name:
            values.data.normal_(0, 0.1)
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model


def test_an_adapter_is_that_of_peft_on_a_folder_and_on_its_gguf(tiny, adapter, tmp_path):
    folder, model = adapter
    adapted = logits(tiny(), adapter=folder)
    assert distance(adapted, model) < NOISE < distance(logits(tiny()), model) / 4
    sb.save(sb.quantize_checkpoint(sb.load(tiny()), "q8_0"), tmp_path / "m.gguf")
    assert logits(tmp_path / "m.gguf", adapter=folder).tobytes() == adapted.tobytes()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"r": 8}, "its A and B are"),
        ({"lora_alpha": None}, "no rank and alpha"),
    ],
)
def test_an_adapter_that_is_not_plain_lora_is_refused(tiny, adapter, keys, cause):
    file = adapter[0] / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    with pytest.raises(sb.FileError, match=cause):
        sb.Model.load(tiny(), adapter=adapter[0])


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        ({}, {"model_type": "gemma"}, "'gemma'; Model runs llama, mistral, qwen2, qwen3"),
        ({}, {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({}, {"sliding_window": 4}, "sliding_window = 4"),
        ({}, {"logit_scale": 0.5}, "logit_scale = 0.5"),
        ({}, {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({}, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({}, {"rope_scaling": "yarn"}, "makes no model"),
        ({}, {"hidden_size": None}, "hidden_size is None"),
        ({}, {"attention_bias": True}, "attn_q.bias.* the checkpoint lacks it"),
        ({}, {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}, "of 32 to 256"),
        ({"lm_head.weight": None}, {}, "the checkpoint lacks it"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(256, "f4")}, {}, "would not apply it"),
        ({"model.norm.weight": np.ones(64, "i4")}, {}, "it is int32"),
        ({"lm_head.weight": np.full((259, 64), np.nan, "f4")}, {}, "lm_head.weight"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(edit, tensors, keys, cause):
    with pytest.raises(sb.FileError, match=cause):
        sb.Model.load(edit(tensors, **keys))


def test_what_changes_nothing_is_passed_over(tiny, edit):
    tensors = {
        "model.layers.0.mlp.up_proj.bias": np.zeros(256, "f4"),
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, "f4"),
    }
    folder = edit(tensors, rope_interleaved=False, sliding_window=None, unsloth_fixed=True, note=1)
    assert logits(folder, ignore_keys=["note"]).tobytes() == logits(tiny()).tobytes()


def test_a_key_of_a_gguf_that_would_be_ignored_is_refused(tiny, tmp_path):
    checkpoint = sb.quantize_checkpoint(sb.load(tiny()), "q8_0")
    checkpoint.metadata["llama.attention.scale"] = 0.5
    sb.save(checkpoint, tmp_path / "m.gguf")
    with pytest.raises(sb.FileError, match=r"llama\.attention\.scale"):
        sb.Model.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 257}, "at most 256"),
        ({"page_size": 24}, "multiple of 16"),
        ({"max_batch": 0}, "max_batch is 0"),
        ({"dtype": "int8"}, "dtype"),
        ({"device_map": "auto"}, "device_map is no option"),
        ({"format": "q9"}, "format is 'q9'"),
    ],
)
def test_a_bad_option_is_refused(tiny, options, cause):
    with pytest.raises(sb.ArgumentError, match=cause):
        sb.Model.load(tiny(), **options)


def test_an_open_checkpoint_takes_no_revision(tiny):
    with pytest.raises(sb.ArgumentError, match="revision is 'main'"):
        sb.Model.load(sb.load(tiny()), revision="main")
