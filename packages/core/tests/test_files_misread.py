"""A checkpoint loads as the model that it is, or is refused with the cause."""

import json
import os
import shutil
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import samebits as sb
from samebits.files.folders import locate
from samebits.files.safetensors import reader

pytestmark = pytest.mark.filterwarnings("ignore:vLLM will refuse")
X = np.linspace(-1, 1, 512, dtype=np.float16).reshape(8, 64)
INDEX = "model.safetensors.index.json"


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def write_shards(folder, numbers, count, indexed):
    homes = {f"t{number}": f"model-{number:05}-of-{count:05}.safetensors" for number in numbers}
    for name, home in homes.items():
        safetensors.numpy.save_file({name: X}, folder / home)
    if indexed:
        (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return [folder / home for home in homes.values()]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("first", "count"), [(0, 2), (0, 3), (1, 3), (1, 2)])
def test_shards_are_one_model_whichever_is_named(first, count, indexed, tmp_path):
    shards = write_shards(tmp_path, range(first, first + 3), count, indexed)
    assert [len(sb.load(path)) for path in (tmp_path, *shards)] == [3] * 4
    shards[1].unlink()
    for path in (tmp_path, shards[0], shards[2]):
        with pytest.raises(sb.FileError, match=f"{shards[1].name}.* missing"):
            sb.load(path)


@pytest.mark.parametrize("omitted", [0, 1, 2])
def test_an_index_that_omits_a_shard(omitted, tmp_path):
    shards = write_shards(tmp_path, range(3), 2, indexed=True)
    edit(tmp_path / INDEX, lambda index: (index["weight_map"].pop(f"t{omitted}"), index)[1])
    with pytest.raises(sb.FileError, match=f"omits {shards[omitted].name}"):
        sb.load(tmp_path)


def test_a_folder_of_shards_takes_work_in_proportion_to_their_number(tmp_path):
    write_shards(tmp_path, range(1, 101), 100, indexed=False)
    with mock.patch.object(locate, "shard", wraps=locate.shard) as naming:
        assert len(sb.load(tmp_path)) == 100
    assert naming.call_count < 5 * 100


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "quantize_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    ],
)
@pytest.mark.parametrize(("format", "out"), [("nf4", "out"), ("q8_0", "out.gguf")])
def test_a_broken_link_is_not_an_absent_file(name, format, out, llama, refusal, tmp_path):
    (llama / name).unlink(missing_ok=True)
    (llama / name).symlink_to("../blobs/pruned")
    assert f"{llama / name}: " in refusal(
        "quantize", llama, "--format", format, "-o", tmp_path / out
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 2}, "its config has 2 layers, and its tensors 1"),
        ({"model_type": "gemma", "num_hidden_layers": 2}, None),
        ({"vocab_size": 9}, "embed_tokens.weight: its shape is (8, 64), and the config needs (9,"),
        ({"hidden_size": 128}, "the config needs (8, 128)"),
        ({"intermediate_size": 64}, "gate_proj.weight: its shape is (256, 64)"),
        ({"num_key_value_heads": 4}, "k_proj.weight: its shape is (32, 64)"),
        ({"num_attention_heads": -1}, "num_attention_heads is -1; expected a positive integer"),
        ({"head_dim": "16"}, "head_dim is '16'"),
    ],
)
@pytest.mark.parametrize(
    "words", ["quantize --format nf4", "quantize --format q8_0", "convert --to safetensors"]
)
def test_a_config_that_contradicts_the_tensors(change, cause, words, llama, refusal, tmp_path):
    edit(llama / "config.json", lambda config: config | change)
    assert (cause or "2 layers") in refusal(*words.split(), llama, "-o", tmp_path / "out")


def test_a_gguf_is_made_only_of_a_whole_model(llama, refusal, tmp_path):
    edit(llama / "config.json", lambda config: config | {"tie_word_embeddings": False})
    message = refusal("convert", llama, "--to", "gguf", "-o", tmp_path / "out")
    assert "tensor lm_head.weight: the model needs it" in message


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
def test_a_file_replaced_by_one_of_its_size_and_age(suffix, tmp_path):
    path, other = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    sb.save({"a": X}, path)
    sb.save({"a": -X}, other)
    checkpoint = sb.load(path)
    shutil.copystat(path, other)
    os.replace(other, path)
    with pytest.raises(sb.FileError, match="has changed since it was loaded"):
        checkpoint["a"]


def test_a_backup_or_a_chmod_is_no_change(write_model, tmp_path):
    checkpoint = sb.load(path := write_model({"a": X}) / "model.safetensors")
    for touch in (lambda: os.link(path, tmp_path / "backup"), lambda: path.chmod(0o400)):
        touch()
        assert (checkpoint["a"] == X).all()


@pytest.mark.parametrize("name", ["config.json", INDEX, "model-00001-of-00002.safetensors"])
def test_a_file_replaced_between_two_headers(name, tmp_path, monkeypatch):
    shards, read = write_shards(tmp_path, (1, 2), 2, indexed=True), reader.read
    (tmp_path / "config.json").write_text("{}")

    def replacing(path):
        if path == shards[1]:
            os.replace(shutil.copy2(tmp_path / name, tmp_path / "copy"), tmp_path / name)
        return read(path)

    monkeypatch.setattr(reader, "read", replacing)
    with pytest.raises(sb.FileError, match=f"{name}: the file has changed"):
        sb.load(tmp_path)


@pytest.mark.parametrize(
    "place",
    [
        lambda settings: {"text_config": {"quantization_config": settings}},
        lambda settings: {"decoder": {"quantization_config": settings}},
        lambda settings: {"compression_config": settings},
        lambda settings: {
            "configuration_files": ["config.4.9.0.json", "config.4.10.0.json", "config.99.0.json"]
        },
    ],
)
def test_settings_are_found_wherever_transformers_looks(place, tmp_path):
    w, folder = sb.quantize(X, "int4_group", block_size=32), tmp_path / "model"
    sb.save({"a.weight": w}, folder, layout="gptq_v2")
    (folder / "config.4.10.0.json").write_bytes((folder / "config.json").read_bytes())
    (folder / "config.99.0.json").write_text("{}")
    edit(folder / "config.json", lambda config: place(config["quantization_config"]))
    assert (sb.dequantize(sb.load(folder)["a.weight"]) == sb.dequantize(w)).all()
    decoded = sb.convert_checkpoint(sb.load(folder), "safetensors").metadata
    assert "gptq" not in json.dumps(decoded)
    assert "configuration_files" not in decoded


def test_the_weights_that_a_config_names_come_first(write_model, tmp_path):
    folder = write_model({"old": X}, {"transformers_weights": "sub/new.safetensors"})
    sb.save({"new": X}, folder / "sub/new.safetensors")
    sb.save(sb.load(folder), tmp_path / "copy")
    assert list(sb.load(folder)) == list(sb.load(tmp_path / "copy")) == ["new"]
    assert "transformers_weights" not in sb.load(tmp_path / "copy").metadata


def test_modelopts_settings_are_seen(write_model):
    codes = X.astype(ml_dtypes.float8_e4m3fn)
    folder = write_model({"a.weight": X})
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert list(sb.load(folder)) == ["a.weight"]
    sb.save({"a.weight": codes, "a.weight_scale": X[0, 0]}, folder.with_name("fp8"))
    shutil.copy(folder.with_name("fp8") / "model.safetensors", folder)
    assert (sb.load(folder).layout, sb.load(folder)["a.weight"].format) == (
        "modelopt",
        "fp8_channel",
    )


def test_awqs_activation_scales_go_to_no_other_layout(tmp_path):
    w = sb.quantize(X, "int4_group", block_size=32)
    for name, scales in (("ones", np.ones(64, np.float16)), ("real", X[0])):
        sb.save({"a.weight": w, "act.scales": scales}, tmp_path / name, layout="awq")
    sb.save(sb.load(tmp_path / "real"), tmp_path / "copy")
    sb.save(sb.load(tmp_path / "ones"), tmp_path / "gptq", layout="gptq_v2")
    for layout in ("gptq_v2", "safetensors"):
        with pytest.raises(sb.FileError, match=r"act\.scales: it scales an activation"):
            sb.convert_checkpoint(sb.load(tmp_path / "copy"), layout)
    with pytest.raises(sb.FileError, match=r"act\.scales"):
        sb.save(sb.load(tmp_path / "copy"), tmp_path / "out", layout="gptq_v2")


@pytest.fixture
def load_with(write_model, llama, llama_weights):
    from samebits.torch import load_model

    return lambda more: load_model(write_model(llama_weights | more, name=llama.name))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.0.mlp.act_fn.scales", X[0]),
        ("model.layers.0.mlp.up_proj.weight_scale", X[0, 0]),
        ("model.layers.0.self_attn.q_proj.bias", X[0]),
        ("model.layers.0.self_attn.q_norm.weight", X[0]),
        ("model.layers.1.input_layernorm.weight", X[0]),
        ("layers.0.mlp.down_proj.lora_A.weight", X),
        ("lm_head.bias", X[:, 0]),
        ("model.embed_tokens.weight", X.astype(np.int8)),
    ],
)
def test_a_tensor_that_would_change_the_result_is_an_error(name, value, load_with):
    with pytest.raises(sb.FileError) as raised:
        load_with({name: value})
    assert raised.value.tensor == name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("v_head.summary.weight", X),
        ("model.layers.0.self_attn.q_proj.bias", np.zeros(64, np.float16)),
        ("model.layers.0.mlp.act_fn.scales", np.ones(256, np.float16)),
        ("model.layers.0.mlp.up_proj.input_scale", X[0, 0]),
    ],
)
def test_one_that_would_not_is_a_warning(name, value, load_with):
    with pytest.warns(UserWarning, match=f"no use for 1 tensors, such as {name}"):
        load_with({name: value})


def test_a_family_that_transformers_renames_is_judged_alike(tmp_path):
    import transformers

    from samebits.torch import load_model

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=32)
    text = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=8)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder := tmp_path / "m")
    load_model(folder)
    fewer = {"text_config": text.to_dict() | {"num_hidden_layers": 1}}
    edit(folder / "config.json", lambda old: old | fewer)
    with pytest.raises(sb.FileError, match=r"layers\.1\..* would not apply it"):
        load_model(folder)
    with pytest.raises(sb.FileError, match="has 1 layers"):
        sb.quantize_checkpoint(sb.load(folder), "nf4")


def test_a_generation_config_is_read_or_refused(llama, load_with):
    (path := llama / "generation_config.json").write_text('{"max_new_tokens": 7}', "utf-8-sig")
    assert load_with({}).generation_config.max_new_tokens == 7
    path.unlink()
    path.symlink_to("pruned")
    with pytest.raises(sb.FileError, match=r"generation_config\.json: it is a broken link"):
        load_with({})
