"""GGUF, against the gguf package."""

import collections

import gguf
import numpy as np
import pytest

import samebits as sb
from samebits import spec

TYPES = gguf.GGMLQuantizationType
GGML = [name for name, format in spec.load().formats.items() if format.home == "ggml"]


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def fields(path):
    found = gguf.GGUFReader(path).fields
    return {key: (field.types, b"".join(field.parts)) for key, field in found.items()}


@pytest.mark.parametrize("format", [*GGML, "mxfp4"])
def test_every_ggml_format_decodes_as_in_gguf(write_gguf, tmp_path, format):
    kind = TYPES[format.upper()]
    # These bytes make every scale finite, and none tiny enough to be flushed.
    data = np.random.default_rng(0).integers(32, 120, (2, 3, gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    path = write_gguf({"experts": (data, kind), "norm": floats(5)})
    checkpoint = sb.load(path)
    np.testing.assert_array_equal(sb.dequantize(checkpoint["experts"]), gguf.dequantize(data, kind))
    sb.save(checkpoint, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_every_header_length_at_every_alignment(write_gguf, tmp_path, alignment):
    tensors = {"a": floats(3), "b": floats(7).astype(np.float16), "c": floats(2, 5)}
    for length in range(1, alignment + 1):

        def prepare(writer, length=length):
            writer.add_custom_alignment(alignment)
            writer.add_name("x" * length)

        checkpoint = sb.load(path := write_gguf(tensors, prepare))
        assert all(checkpoint[name].tobytes() == x.tobytes() for name, x in tensors.items())
        sb.save(checkpoint, tmp_path / "copy.gguf", overwrite=True)
        assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


def test_quantize_keeps_the_metadata(write_gguf, run, tmp_path):
    def prepare(writer):
        writer.add_uint8("a", 1)
        writer.add_int64("b", -2)
        writer.add_float64("c", 0.1)
        writer.add_bool("d", True)
        writer.add_array("e", [0.5, 1.5])
        writer.add_token_list(["é", "", b"\xff\xfe"])

    x = floats(4, 64)
    names = ("blk.0.attn_q.weight", "blk.0.ffn_gate_inp.weight", "blk.0.attn_q_norm.weight")
    path = write_gguf({**dict.fromkeys(names, x), "ragged.weight": floats(4, 40)}, prepare)
    run("quantize", path, "--format", "q8_0", "-o", out := tmp_path / "out.gguf")
    assert list(types(out).values()) == ["Q8_0", "F32", "F32", "F32"]
    reader = gguf.GGUFReader(out)
    assert reader.tensors[0].data.tobytes() == gguf.quantize(x, TYPES.Q8_0).tobytes()
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    before, after = fields(path), fields(out)
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed == {"GGUF.kv_count", "general.file_type", "general.quantization_version"}


def test_python_values_as_metadata(tmp_path):
    metadata = {"n": 3, "m": -1, "x": 0.5, "on": True, "ids": [1, 2], "text": "", "none": []}
    sb.save({"a": floats(2)}, path := tmp_path / "a.gguf", metadata=metadata)
    kinds = [gguf.GGUFReader(path).fields[key].types[-1].name for key in metadata]
    assert kinds == ["UINT32", "INT32", "FLOAT32", "BOOL", "INT32", "STRING", "ARRAY"]
    assert {key: np.array(v).tolist() for key, v in sb.load(path).metadata.items()} == metadata


def test_shards_load_as_one_and_none_may_be_missing(write_gguf, refusal, tmp_path):
    tensors = {name: floats(size) for size, name in enumerate("abc", 1)}
    write_gguf(tensors, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    for path in (first, second, tmp_path):
        checkpoint = sb.load(path)
        assert checkpoint.metadata == {"general.architecture": "llama"}
        assert all(checkpoint[name].tobytes() == x.tobytes() for name, x in tensors.items())
    second.unlink()
    assert f"{second}: this shard is missing" in refusal("inspect", first)


def test_q4_k_m_mixes_and_falls_back(write_gguf, run, tmp_path):
    tensors = {"token_embd.weight": floats(1, 256), "output.weight": floats(1, 256)}
    for layer in reversed(range(12)):
        tensors[f"blk.{layer}.attn_v.weight"] = floats(1, 96)
        tensors[f"blk.{layer}.ffn_down.weight"] = floats(1, 256)
    path = write_gguf(tensors, lambda writer: writer.add_block_count(12))
    mixed = sb.inspect_checkpoint(sb.quantize_checkpoint(sb.load(path), "Q4_K_M"))
    found = {row.name: row.format for row in mixed.tensors}
    assert (found["token_embd.weight"], found["output.weight"]) == ("q4_k", "q6_k")
    for layer in range(12):
        pair = found[f"blk.{layer}.attn_v.weight"], found[f"blk.{layer}.ffn_down.weight"]
        assert pair == (("q8_0", "q6_k") if layer in (0, 3, 6, 9, 10, 11) else ("q5_0", "q4_k"))
    run("quantize", path, "--format", "q4_k", "--include", "blk.0", "-o", tmp_path / "out.gguf")
    assert list(types(tmp_path / "out.gguf").values())[-2:] == ["Q5_0", "Q4_K"]


@pytest.mark.parametrize(
    ("family", "layers", "keys", "name", "counts"),
    [
        ("llama", 80, {"attention.head_count_kv": 2}, "attn_v", {"q5_k": 40, "q6_k": 40}),
        ("llama", 80, {"attention.head_count_kv": 4}, "attn_v", {"q4_k": 40, "q6_k": 40}),
        ("llama", 80, {}, "attn_v", {"q4_k": 40, "q6_k": 40}),
        ("qwen2", 80, {"attention.head_count_kv": 4}, "attn_v", {"q5_k": 40, "q6_k": 40}),
        ("jais2", 68, {"attention.head_count_kv": 4}, "attn_v", {"q5_k": 34, "q6_k": 34}),
        ("llama", 12, {"expert_count": 8}, "attn_output", {"q5_k": 12}),
        ("falcon", 32, {}, "ffn_down", {"q4_k": 16, "q5_k": 14, "q6_k": 2}),
    ],
)
def test_q4_k_m_takes_q5_k_where_llama_cpp_does(tmp_path, family, layers, keys, name, counts):
    """The counts are those of llama-quantize b9222."""
    keys = {"block_count": layers, "attention.head_count": 4, **keys}
    metadata = {"general.architecture": family} | {f"{family}.{k}": v for k, v in keys.items()}
    tensors = {f"blk.{layer}.{name}.weight": floats(1, 256) for layer in range(layers)}
    sb.save(tensors, path := tmp_path / "float.gguf", metadata=metadata)
    mixed = sb.quantize_checkpoint(sb.load(path), "q4_k_m")
    assert collections.Counter(tensor.format for tensor in mixed.values()) == counts


@pytest.mark.parametrize(
    ("mix", "more", "kinds"),
    [
        ("q5_k_m", {"attn_v": (0, 1, 4, 7, 10, 13, 14, 15)}, ("q5_k", "q6_k", "q5_1", "q8_0")),
        ("q4_k_s", {"attn_v": (0, 1, 2, 3), "ffn_down": (0, 1)}, ("q4_k", "q5_k", "q5_0", "q5_1")),
    ],
)
def test_the_other_mixes(write_gguf, mix, more, kinds):
    """`kinds` are the usual format and that with more bits, for whole and for ragged rows."""
    for columns, pair in ((256, kinds[:2]), (96, kinds[2:])):
        parts = [(layer, name) for layer in range(16) for name in ("attn_v", "ffn_down")]
        path = write_gguf({f"blk.{i}.{name}.weight": floats(1, columns) for i, name in parts})
        mixed = sb.quantize_checkpoint(sb.load(path), mix)
        expected = [pair[i in more.get(name, more["attn_v"])] for i, name in parts]
        assert [tensor.format for tensor in mixed.values()] == expected
        assert mixed.metadata["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"]


@pytest.mark.parametrize(
    ("family", "name", "counts"),
    [
        ("llama", "attn_v", {"q5_k": 2, "q4_k": 30}),
        ("llama", "ffn_down", {"q5_k": 2, "q4_k": 30}),
        ("llama", "attn_output", {"q4_k": 32}),
        ("llama", "ffn_up", {"q3_k": 32}),
        ("falcon", "ffn_down", {"q5_k": 2, "q4_k": 14, "q3_k": 16}),
        ("falcon", "attn_output", {"q3_k": 32}),
    ],
)
def test_q3_k_m_chooses_as_llama_cpp_does(tmp_path, family, name, counts):
    tensors = {f"blk.{layer}.{name}.weight": floats(1, 256) for layer in range(32)}
    sb.save(tensors, path := tmp_path / "float.gguf", metadata={"general.architecture": family})
    mixed = sb.quantize_checkpoint(sb.load(path), "q3_k_m")
    assert collections.Counter(entry.format for entry in mixed._entries.values()) == counts


@pytest.mark.parametrize(
    ("format", "ragged"), [("q2_k", "q4_0"), ("q3_k", "q4_0"), ("iq4_xs", "iq4_nl")]
)
def test_ragged_rows_fall_back(write_gguf, run, tmp_path, format, ragged):
    path = write_gguf({"blk.0.attn_q.weight": floats(1, 96), "blk.0.ffn_up.weight": floats(1, 256)})
    run("quantize", path, "--format", format, "-o", tmp_path / "out.gguf")
    assert list(types(tmp_path / "out.gguf").values()) == [ragged.upper(), format.upper()]


@pytest.mark.parametrize("tensors", [{"conv": floats(2, 3, 1, 2, 2)}, {"x" * 64: floats(2)}])
def test_only_llama_cpps_models_have_its_limits(tmp_path, tensors):
    sb.save(tensors, path := tmp_path / "video.gguf", metadata={"general.architecture": "wan"})
    ((name, values),) = tensors.items()
    np.testing.assert_array_equal(gguf.GGUFReader(path).tensors[0].data, values)
    np.testing.assert_array_equal(sb.load(path)[name], values)
    with pytest.raises(sb.FileError, match=r"llama\.cpp takes at most"):
        sb.save(tensors, tmp_path / "text.gguf", metadata={"general.architecture": "llama"})


def test_q5_k_falls_back_without_losing_precision(write_gguf, run, tmp_path):
    path = write_gguf({"blk.0.attn_q.weight": floats(1, 96), "blk.0.ffn_up.weight": floats(1, 256)})
    run("quantize", path, "--format", "q5_k", "-o", tmp_path / "out.gguf")
    assert list(types(tmp_path / "out.gguf").values()) == ["Q8_0", "Q5_K"]


def test_a_llama_folder_becomes_a_model_for_llama_cpp(llama, llama_weights, run, tmp_path):
    run("convert", llama, "--to", "gguf", "-o", out := tmp_path / "out.gguf")
    reader = gguf.GGUFReader(out)
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert len(tensors) == len(llama_weights)
    assert tensors["output_norm.weight"].dtype == np.float32
    for part, rows in (("q", 64), ("k", 32)):
        order = [
            head + i + half for head in range(0, rows, 16) for i in range(8) for half in (0, 8)
        ]
        original = llama_weights[f"model.layers.0.self_attn.{part}_proj.weight"]
        np.testing.assert_array_equal(tensors[f"blk.0.attn_{part}.weight"], original[order])
    keys = {key: field.contents() for key, field in reader.fields.items()}
    assert keys["llama.attention.head_count_kv"] == 2
    assert keys["tokenizer.ggml.tokens"][:5] == ["<end>", "a", "b", "ab", "[PAD4]"]
    assert keys["tokenizer.ggml.token_type"] == [3, 1, 1, 1, 5, 5, 5, 5]
    assert keys["tokenizer.ggml.merges"] == ["a b"]


def test_other_models_are_sent_to_llama_cpps_converter(write_model, refusal, tmp_path):
    model = write_model({"a.weight": floats(2, 32)}, {"model_type": "bert"})
    message = refusal("quantize", model, "--format", "q8_0", "-o", tmp_path / "out.gguf")
    assert "it is a bert" in message
    assert "convert_hf_to_gguf.py" in message
