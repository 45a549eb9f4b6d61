"""load and save, and the commands over them."""

import hashlib
import html.parser
import io
import itertools
import json
import weakref
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import samebits as sb
from samebits import cli
from samebits.files import chunks

DOWN = "model.layers.0.mlp.down_proj.weight"


def planes(w):
    return {name: plane.tobytes() for name, plane in w.planes.items()}


def quantized_names(path):
    return {name for name, w in sb.load(path).items() if isinstance(w, sb.QuantizedTensor)}


def test_plain_arrays_come_back_and_stay_aligned(tmp_path):
    arrays = {
        "odd": np.arange(3, dtype=np.uint8),
        "half": np.arange(5).astype(ml_dtypes.bfloat16),
        "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T,
        "scalar": np.array(7, np.float32),
        "empty": np.zeros((0, 4), np.float16),
        "wide \N{SNOWMAN}": np.arange(2),
    }
    sb.save(arrays, path := tmp_path / "a.safetensors")
    for loaded in (sb.load(path), safetensors.numpy.load_file(path)):
        assert loaded.keys() == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)
    length = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + length])
    for name, array in arrays.items():
        assert (8 + length + header[name]["data_offsets"][0]) % array.itemsize == 0


def test_a_checkpoint_is_lazy_and_read_only(llama):
    checkpoint = sb.load(llama)
    assert (checkpoint.layout, checkpoint.metadata["model_type"]) == ("safetensors", "llama")
    (llama / "model.safetensors").write_bytes(b"")
    assert DOWN in checkpoint
    with pytest.raises(sb.FileError, match="has changed") as caught:
        checkpoint[DOWN]
    assert (caught.value.path, caught.value.tensor) == (str(llama / "model.safetensors"), DOWN)
    with pytest.raises(TypeError):
        checkpoint[DOWN] = 0


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_save_holds_one_tensor_at_a_time(tmp_path, name):
    made, alive = [], []

    class Generated(Mapping):
        def __getitem__(self, key):
            alive.append(sum(ref() is not None for ref in made))
            made.append(weakref.ref(array := np.full(8, int(key), np.float32)))
            return array

        def __iter__(self):
            return map(str, range(9))

        def __len__(self):
            return 9

    sb.save(Generated(), tmp_path / name)
    assert max(alive) <= 1
    assert sb.load(tmp_path / name)["5"].tolist() == [5] * 8


@pytest.mark.parametrize("indexed", [True, False])
def test_a_tensor_may_be_spread_over_shards(llama, run, tmp_path, indexed):
    run("quantize", llama, "--format", "nf4", "-o", out := tmp_path / "out")
    expected = sb.inspect_checkpoint(sb.load(out)).tensors
    arrays = safetensors.numpy.load_file(out / "model.safetensors")
    (out / "model.safetensors").unlink()
    homes = {n: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, n in enumerate(sorted(arrays))}
    for home in set(homes.values()):
        safetensors.numpy.save_file({n: arrays[n] for n in arrays if homes[n] == home}, out / home)
    if indexed:
        (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert sb.inspect_checkpoint(sb.load(out)).tensors == expected


@pytest.mark.parametrize("format", ["nf4", "int4_group"])
@pytest.mark.parametrize(("size", "limit"), [(1, 1), ("12KB", 12_000), ("0.02 MiB", 20_971)])
def test_output_in_shards(llama, run, tmp_path, format, size, limit):
    command, whole, out = ("quantize", llama, "--format", format), tmp_path / "a", tmp_path / "b"
    run(*command, "-o", whole, "--max-shard-size", "1GB")
    run(*command, "-o", out, "--max-shard-size", size)
    expected = safetensors.numpy.load_file(whole / "model.safetensors")
    files = {p.name: safetensors.numpy.load_file(p) for p in sorted(out.glob("*.safetensors"))}
    count = len(files)
    assert list(files) == [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    assert json.loads((out / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(array.nbytes for array in expected.values())},
        "weight_map": {name: file for file, arrays in files.items() for name in arrays},
    }
    sizes = [sum(array.nbytes for array in arrays.values()) for arrays in files.values()]
    assert count == len(sb.load(out)) if limit == 1 else max(sizes) <= limit
    assert all(first + second > limit for first, second in itertools.pairwise(sizes))
    rows = sb.inspect_checkpoint(sb.load(whole)).tensors
    for path in (out, out / list(files)[-1]):
        assert sb.inspect_checkpoint(sb.load(path)).tensors == rows


def test_layers_come_in_order_and_a_headers_notes_are_kept(run, tmp_path):
    names = [f"layers.{index}.weight" for index in (1, 2, 10)]
    notes, path = dict.fromkeys("abcdefgh", "é" * 2000), tmp_path / "a.safetensors"
    safetensors.numpy.save_file({n: np.ones((2, 64), np.float32) for n in names}, path, notes)
    run("quantize", path, "--format", "nf4", "-o", out := tmp_path / "B.SafeTensors")
    assert list(sb.load(out)) == names
    with safetensors.safe_open(out, "np") as file:
        assert file.metadata().items() > notes.items()
    run("quantize", path, "--format", "nf4", "-o", again := tmp_path / "c.safetensors")
    assert again.read_bytes() == out.read_bytes()


def test_only_the_models_own_subfolders_are_copied(llama, run, tmp_path):
    for name in ("1_Pooling", "additional_chat_templates", "runs"):
        (llama / name).mkdir()
        (llama / name / "a.txt").write_text(name)
    for _ in range(2):
        run("quantize", llama, "--format", "nf4", "-o", out := tmp_path / "out", "--overwrite")
    copied = sorted(path.read_text() for path in out.glob("*/a.txt"))
    assert copied == ["1_Pooling", "additional_chat_templates"]


@pytest.mark.parametrize(
    ("family", "kept", "skipped"),
    [
        ("whisper", "model.decoder.embed_tokens", "proj_out"),
        ("distilbert", "distilbert.embeddings.word_embeddings", "vocab_projector"),
        ("roberta", "lm_head.dense", "lm_head"),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo", "lm_head"),
    ],
)
def test_what_transformers_needs_in_float(write_model, run, tmp_path, family, kept, skipped):
    arrays = {f"{name}.weight": np.ones((2, 64), np.float32) for name in (kept, "fc")}
    model, out = write_model(arrays, {"model_type": family}), tmp_path / "out"
    run("quantize", model, "--format", "nf4", "-o", out)
    assert quantized_names(out) == {"fc.weight"}
    assert sb.load(out).metadata["quantization_config"]["llm_int8_skip_modules"] == [kept, skipped]


def test_a_pattern_for_a_gguf_may_use_either_name(llama, run, tmp_path):
    patterns = ("--include", "q_proj", "--include", "ffn_up")
    run("quantize", llama, "--format", "q8_0", *patterns, "-o", out := tmp_path / "out.gguf")
    assert quantized_names(out) == {"blk.0.attn_q.weight", "blk.0.ffn_up.weight"}


def test_a_tensor_that_only_the_original_has_is_pointed_out():
    x = np.ones(2, np.float32)
    with pytest.warns(UserWarning, match="lacks 1 of the original's tensors, such as b"):
        sb.inspect_checkpoint({"a": x}, {"a": x, "b": x})


def test_a_name_that_the_output_cannot_encode(write_model, monkeypatch):
    model = write_model({"\N{SNOWMAN}": np.ones(2, np.float32)})
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli.main(["inspect", str(model)]) == 0
    assert rb"\u2603" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    ("format", "shape", "params"),
    [
        *((format, (23, 97), {}) for format in ("nf4", "fp4", "int8_rowwise", "int4_group")),
        ("q8_0", (23, 96), {}),
        ("nf4", (2, 101, 97), {"nested": True, "block_size": 32}),
        ("mxfp4", (3, 7, 96), {"scale_rule": "even"}),
        ("fp8_block", (2, 300, 130), {}),
        ("nvfp4", (23, 96), {}),
    ],
)
def test_working_in_chunks_changes_no_bit(format, shape, params, monkeypatch):
    monkeypatch.setattr(chunks, "HOST_ELEMS", 500)
    x, name = np.random.default_rng(0).standard_normal(shape, np.float32), "experts.weight"
    checkpoint = sb.quantize_checkpoint({name: x}, format, **params)
    whole = sb.quantize(x, format, **params)
    assert planes(checkpoint[name]) == planes(whole)
    decoded = sb.convert_checkpoint(checkpoint, "safetensors")[name]
    assert decoded.tobytes() == sb.dequantize(whole).tobytes()


def test_quantize_writes_a_complete_folder(llama, llama_weights, run, tmp_path):
    (llama / "pytorch_model.bin").write_bytes(b"float weights")
    out = tmp_path / "out"
    printed = run("quantize", llama, "--format", "NF4", "--block-size", 32, "-o", out)
    assert "4 float16, 7 nf4" in printed
    assert {p.name for p in out.iterdir()} == {"config.json", "model.safetensors", "tokenizer.json"}
    assert (out / "tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()
    loaded = sb.load(out)
    assert loaded.metadata.items() > sb.load(llama).metadata.items()
    assert planes(loaded[DOWN]) == planes(sb.quantize(llama_weights[DOWN], "nf4", block_size=32))


def test_patterns_narrow_the_choice(llama, run, tmp_path):
    patterns = ("--include", "mlp", "--include", "*.q_proj.*", "--exclude", "[gu]*_proj")
    run("quantize", llama, "--format", "nf4", *patterns, "-o", tmp_path / "out")
    assert quantized_names(tmp_path / "out") == {DOWN, "model.layers.0.self_attn.q_proj.weight"}
    with pytest.warns(UserWarning, match="'typo' matches no tensor"):
        sb.quantize_checkpoint(sb.load(llama), "nf4", exclude=["typo"])


def test_the_named_backend_does_the_work():
    from samebits.reference import ReferenceBackend

    class Counting(ReferenceBackend):
        calls = 0

        def run(self, task, inputs, outputs):
            Counting.calls += 1
            super().run(task, inputs, outputs)

    floats = {"a.weight": np.ones((2, 64), np.float32)}
    checkpoint = sb.quantize_checkpoint(floats, "nf4", backend=Counting())
    assert Counting.calls == 0
    assert (checkpoint["a.weight"].format, Counting.calls) == ("nf4", 1)


def test_progress_names_every_tensor(llama, tmp_path):
    steps, checkpoint = [], sb.load(llama)
    sb.save(checkpoint, tmp_path / "out", progress=lambda *step: steps.append(step))
    assert steps == [(index, 11, name) for index, name in enumerate(checkpoint)]


def test_gpt2s_weights_are_quantized_as_outputs_by_inputs(write_model, run, tmp_path):
    name, x = "h.0.mlp.c_fc.weight", np.random.default_rng(0).standard_normal((64, 128), np.float32)
    model, out = write_model({name: x}, {"model_type": "gpt2"}), tmp_path / "out"
    run("quantize", model, "--format", "nf4", "-o", out)
    w = sb.quantize(x.T, "nf4")
    assert planes(sb.load(out)[name]) == planes(w)
    assert sb.inspect_checkpoint(sb.load(out), sb.load(model)).tensors[0].error < 0.1
    sb.save(sb.load(out), lone := tmp_path / "lone.safetensors")
    assert sb.inspect_checkpoint(sb.load(lone), sb.load(model)).tensors[0].error < 0.1
    floats = sb.convert_checkpoint(sb.load(out), "safetensors")
    np.testing.assert_array_equal(floats[name], sb.dequantize(w).T)


def test_inspect_gives_size_digest_and_error(llama, llama_weights, run, tmp_path):
    run("quantize", llama, "--format", "nf4", "-o", out := tmp_path / "out")
    report = json.loads(run("inspect", out, "--against", llama, "--json"))
    rows = {row["name"]: row for row in report["tensors"]}
    x, w = llama_weights[DOWN].astype(np.float64), sb.quantize(llama_weights[DOWN], "nf4")
    difference, row = sb.dequantize(w, "float32") - x, rows[DOWN]
    assert (row["format"], row["shape"], row["bits_per_weight"]) == ("nf4", [64, 256], 4.5)
    assert row["digest"] == hashlib.sha256(b"".join(planes(w).values())).hexdigest()
    assert row["error"] == pytest.approx(np.linalg.norm(difference) / np.linalg.norm(x), rel=1e-12)
    assert row["max_error"] == np.abs(difference).max()
    assert rows["model.norm.weight"]["error"] == 0
    table = [line.split() for line in run("inspect", out, "--against", llama).splitlines()]
    cells = [DOWN, "nf4/64", "64x256", "4.50", row["digest"][:16], f"{row['error']:.3%}"]
    assert cells in [line[:6] for line in table]


def test_names_stay_text(write_model, run, tmp_path):
    markup, control = '</text><script src="//x">&amp;', "\x1b[2J\r\n\x9b\u202e"
    name, x = f"{markup}{control}.weight", np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
    model, out, page = write_model({name: x}), tmp_path / "out", tmp_path / "report.html"
    run("quantize", model, "--format", "nf4", "-o", out)
    table = run("inspect", out, "--against", model, "--html", page)
    as_json = run("inspect", out, "--json")
    assert all(line.isprintable() for line in (table + as_json).split("\n"))
    assert rf"{markup}\x1b[2J\r\n\x9b\u202e.weight" in table
    assert json.loads(as_json)["tensors"][0]["name"] == name

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page.read_text())
    assert tags.count("svg") == 2
    assert not {"script", "link", "img", "src", "href"} & set(tags)
    assert sum(text.startswith(markup) for text in texts) == 2


@pytest.mark.parametrize("layout", ["awq", "gptq", "compressed-tensors", "fp8", "gguf"])
def test_changing_values_needs_requantize(llama, run, refusal, tmp_path, layout):
    run("quantize", llama, "--format", "nf4", "-o", nf4 := tmp_path / "nf4")
    command = ("convert", nf4, "--to", layout, "-o", out := tmp_path / "out")
    message = refusal(*command)
    assert all(part in message for part in (str(nf4), DOWN, "change values", "--requantize"))
    run(*command, "--requantize")
    report = sb.inspect_checkpoint(sb.load(out), sb.load(llama))
    errors = [
        row.error for row in report.tensors if row.format in ("int4_group", "fp8_block", "q8_0")
    ]
    assert report.layout == layout
    assert len(errors) >= 7
    assert all(0 < error < 0.15 for error in errors)


def test_other_parameters_need_requantize_too(llama, run, refusal, tmp_path):
    run("quantize", llama, "--format", "nf4", "-o", nf4 := tmp_path / "nf4")
    command = ("convert", nf4, "--to", "bitsandbytes", "--nested", "-o", out := tmp_path / "out")
    assert "it is nf4(block_size=64), not nf4(block_size=64, nested=True)" in refusal(*command)
    run(*command, "--requantize")
    assert sb.load(out).metadata["quantization_config"]["bnb_4bit_use_double_quant"] is True
    assert run("inspect", out).count("nf4/64/nested") == 7


def test_converting_to_floats_keeps_every_value(llama, run, tmp_path):
    run("quantize", llama, "--format", "fp4", "-o", fp4 := tmp_path / "fp4")
    run("convert", fp4, "--to", "safetensors", "-o", out := tmp_path / "out")
    assert sb.load(out).metadata == sb.load(llama).metadata
    assert sb.load(out)[DOWN].tobytes() == sb.dequantize(sb.load(fp4)[DOWN], "float32").tobytes()


def test_files_need_no_torch(llama, tmp_path, python):
    printed = python(f"""
        import sys, samebits as sb
        print("gguf" in sys.modules)
        for format in ("nf4", "int4_group", "q8_0"):
            out = {str(tmp_path)!r} + "/" + format
            sb.save(sb.quantize_checkpoint(sb.load({str(llama)!r}), format), out)
            print(sb.inspect_checkpoint(sb.load(out)).layout)
        print("torch" in sys.modules)
    """)
    assert printed.split() == ["False", "bitsandbytes", "compressed-tensors", "gguf", "False"]
