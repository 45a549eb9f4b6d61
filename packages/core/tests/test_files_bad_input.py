"""Bad input gives one message with the file, the tensor and the cause, and leaves nothing."""

import json
import os
import pickle
import signal
import struct
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy

import samebits as sb
from samebits import cli
from samebits.files import chunks

DOWN = "model.layers.0.mlp.down_proj.weight"
X = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
OUTPUTS = [("nf4", "out"), ("nf4", "out.safetensors"), ("q8_0", "out.gguf")]


@pytest.fixture(params=["safetensors", "gguf"])
def file(request, write_model, write_gguf):
    tensors = {"first": X[0, :8], "last": X[1, :8]}
    if request.param == "gguf":
        return write_gguf(tensors, lambda writer: writer.add_token_list(["a", "b"]))
    return write_model(tensors) / "model.safetensors"


def test_a_file_cut_anywhere(file, refusal):
    whole = file.read_bytes()
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        with pytest.raises(sb.FileError, match="truncated"):
            sb.load(file)
    assert f"{file}: tensor last: the file is truncated" in refusal("inspect", file)


def test_no_damaged_byte_of_a_header_escapes_as_another_error(file):
    whole, refused = file.read_bytes(), 0
    for index in range(len(whole) - 64):
        for byte in (0, ord("9"), 255):
            file.write_bytes(whole[:index] + bytes([byte]) + whole[index + 1 :])
            try:
                sb.inspect_checkpoint(sb.load(file))
            except sb.FileError:
                refused += 1
    assert refused > len(whole) // 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [2, 3]}, "the header gives it 16 bytes, but F32 of shape (2, 3) takes 24"),
        ({"dtype": "F7"}, "its type F7 is unknown"),
        ({"shape": [2**31, 2**31]}, "its shape is [2147483648, 2147483648]; expected at most"),
        ({"shape": [0, 2**70]}, "its shape is [0, "),
        ({"shape": [-2, -2]}, "its shape is [-2, -2]"),
        ({"data_offsets": [4, 20]}, "it starts at byte"),
        ({"data_offsets": None}, "its record needs"),
    ],
)
def test_a_safetensors_record_that_is_wrong(tmp_path, refusal, change, cause):
    record = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16], **change}
    header, path = json.dumps({"w": record}).encode(), tmp_path / "a.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    assert f"{path}: tensor w: {cause}" in refusal("inspect", path)


@pytest.mark.parametrize(
    ("columns", "code", "cause"),
    [
        (64, gguf.GGMLQuantizationType.IQ4_NL, "its shape and type take 72 bytes, but the"),
        (64, gguf.GGMLQuantizationType.IQ2_XS, "shape is (2, 64); its type needs rows in"),
        (32, 0, "its shape and type take 256 bytes, but the header gives it 512"),
        (96, 0, "its shape and type take 768 bytes, but the header gives it 512"),
        (40, gguf.GGMLQuantizationType.Q8_0, "shape is (2, 40); q8_0 needs"),
        (2**62, 0, "its shape is"),
    ],
)
def test_a_gguf_record_that_is_wrong(write_gguf, refusal, columns, code, cause):
    path = write_gguf({"w": X, "next": X})
    old, new = (struct.pack("<IQQI", 2, k, 2, kind) for k, kind in ((64, 0), (columns, code)))
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert f"{path}: tensor w: {cause}" in refusal("inspect", path)


@pytest.mark.parametrize(
    "start",
    [
        struct.pack("<Q", 2**30),
        b"GGUF" + struct.pack("<IQQ", 3, 2**30, 0),
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2**30),
        b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**30),
        b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 4, 2**28),
        b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**28),
    ],
    ids=["header", "tensors", "keys", "string", "numbers", "strings"],
)
def test_huge_sizes_are_refused_before_any_allocation(tmp_path, start):
    (path := tmp_path / "huge").write_bytes(start + bytes(64))
    tracemalloc.start()
    try:
        with pytest.raises(sb.FileError, match="limit"):
            sb.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture
def arrays_of(tmp_path):
    def arrays(format, **params):
        sb.save({"a.weight": sb.quantize(X, format, **params)}, folder := tmp_path / "model")
        return safetensors.numpy.load_file(folder / "model.safetensors")

    return arrays


@pytest.mark.parametrize(
    ("format", "params"), [("nf4", {}), ("fp4", {"nested": True}), ("int8_rowwise", {})]
)
def test_a_missing_or_short_bitsandbytes_plane(arrays_of, write_model, refusal, format, params):
    arrays = arrays_of(format, **params)
    for name in arrays.keys() - {"a.weight_format"}:
        model = write_model({key: array for key, array in arrays.items() if key != name})
        assert f"safetensors: tensor {name}: this plane is missing" in refusal("inspect", model)
        message = refusal("inspect", write_model({**arrays, name: arrays[name][:-1]}))
        assert f"tensor {'a.SCB' if format == 'int8_rowwise' else name}: " in message


@pytest.mark.parametrize(("name", "format"), [("quant", "nf4"), ("nested_quant", "dynamic8")])
def test_a_code_table_unlike_the_specs(arrays_of, write_model, refusal, name, format):
    arrays = arrays_of("nf4", nested=True)
    arrays[f"a.weight.{name}_map"].view(np.uint32)[3] += 1
    message = refusal("inspect", write_model(arrays))
    assert f"a.weight.{name}_map: this code table differs from {format}'s at code 3" in message


@pytest.mark.parametrize(
    ("key", "value"),
    [("blocksize", 128), ("dtype", "float16"), ("offset", None), ("offset", 1e39), ("offset", "1")],
)
def test_a_nested_state_that_is_wrong(arrays_of, write_model, refusal, key, value):
    arrays, name = arrays_of("nf4", nested=True), "a.weight.quant_state.bitsandbytes__nf4"
    state = json.loads(arrays[name].tobytes()) | {f"nested_{key}": value}
    model = write_model({**arrays, name: np.frombuffer(json.dumps(state).encode(), np.uint8)})
    assert f"tensor {name}: its nested_{key} is {value!r}; expected" in refusal("inspect", model)


def test_a_method_that_is_unknown(write_model, refusal):
    config = {"quantization_config": {"quant_method": "hqq"}}
    model = write_model({"a.W_q": np.zeros((2, 2), np.uint8)}, config)
    assert "safetensors: tensor a.W_q: it is quantized by hqq" in refusal("inspect", model)


def test_dynamic8_has_no_layout(llama, refusal, tmp_path):
    message = refusal("quantize", llama, "--format", "dynamic8", "-o", tmp_path / "out")
    assert "format is 'dynamic8'; for checkpoints, samebits encodes nf4" in message
    with pytest.raises(sb.FileError, match="tensor a: it is dynamic8, which no checkpoint layout"):
        sb.save({"a": sb.quantize(X, "dynamic8")}, tmp_path / "out")


@pytest.mark.parametrize(
    ("home", "cause"),
    [
        ("2.safetensors", "2.safetensors: tensor b: the shard that holds it is missing"),
        ("1.safetensors", "1.safetensors: tensor b: it is missing, though"),
        ("../1.safetensors", "tensor b: its shard is '../1.safetensors'; expected a file of"),
    ],
)
def test_an_index_that_is_wrong(tmp_path, refusal, home, cause):
    safetensors.numpy.save_file({"a": X}, tmp_path / "1.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": home}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert cause in refusal("inspect", tmp_path)


def test_a_malformed_config(llama, refusal):
    (llama / "config.json").write_text('{"a": 1,\n}')
    assert "config.json: its JSON is malformed" in refusal("inspect", llama)


def test_nothing_is_unpickled(tmp_path, refusal):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (path := tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    assert f"{path}: samebits never unpickles" in refusal("inspect", tmp_path)
    assert "as safetensors" in refusal("inspect", path.rename(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("a.weight", np.nan, "it holds NaN at [1, 5]"),
        ("a.weight", -np.inf, "it holds an infinity at [1, 5]"),
        ("a.weight", 1e30, "it holds a magnitude of 1e+30, too large for q8_0's scales"),
        ("a_norm.weight", np.nan, "it holds NaN at [1, 5]"),
    ],
)
def test_weights_that_are_not_finite(write_model, refusal, tmp_path, name, value, cause):
    (x := X.copy())[1, 5] = value
    model = write_model({"0.weight": X, name: x})
    message = refusal("quantize", model, "--format", "q8_0", "-o", tmp_path / "out.gguf")
    assert message == f"samebits: {model / 'model.safetensors'}: tensor {name}: {cause}"


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"a": X.T}, "tensor a: it has shape (64, 2); expected (2, 64)"),
        ({"a": X * np.nan}, "tensor a: it holds NaN at [0, 0]"),
        ({"b": X}, "none of its tensors has a namesake"),
    ],
)
def test_an_original_that_is_not_one(write_model, refusal, other, cause):
    original = write_model(other, name="original")
    message = refusal("inspect", write_model({"a": X}), "--against", original)
    assert str(original) in message
    assert cause in message


@pytest.mark.parametrize(("format", "name"), OUTPUTS)
def test_a_full_disk(write_model, refusal, tmp_path, format, name):
    resource = pytest.importorskip("resource")
    model, out = write_model({"a.weight": np.tile(X, (4096, 1))}), tmp_path / name
    # A limit on file size makes the same writes fail, and needs no privileges.
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**17, before[1]))
    try:
        message = refusal("quantize", model, "--format", format, "-o", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert message == f"samebits: {out}: tensor a.weight: File too large"


@pytest.mark.parametrize(
    "number", [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP")]
)
@pytest.mark.parametrize(("format", "name"), OUTPUTS)
def test_an_interrupt_keeps_the_old_output(
    llama, run, refusal, tmp_path, monkeypatch, request, format, name, number
):
    command = ("quantize", llama, "--format", format, "-o", out := tmp_path / name, "--overwrite")
    run(*command)
    before = sb.inspect_checkpoint(sb.load(out))
    # A shell starts background jobs with SIGINT ignored, and nohup with SIGHUP.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    handler = signal.signal(number, usual)
    request.addfinalizer(lambda: signal.signal(number, handler))
    monkeypatch.setattr(chunks, "quantize", lambda *_, **__: signal.raise_signal(number))
    message = refusal(*command, status=130)
    assert message.startswith(f"samebits: {llama / 'model.safetensors'}: tensor ")
    assert message.endswith(".weight: interrupted")
    assert sb.inspect_checkpoint(sb.load(out)) == before


@pytest.mark.parametrize(("format", "name"), OUTPUTS)
def test_nothing_is_overwritten_unasked(llama, run, refusal, tmp_path, format, name):
    command = ("quantize", llama, "--format", format, "-o", out := tmp_path / name)
    run(*command, "--include", "*down*")
    size = sb.inspect_checkpoint(sb.load(out)).nbytes
    assert f"{out}: it exists; --overwrite" in refusal(*command)
    assert "it exists" in refusal("inspect", out, "--html", llama / "config.json")
    run(*command, "--overwrite")
    assert sb.inspect_checkpoint(sb.load(out)).nbytes < size


def test_output_that_appears_meanwhile_is_kept(tmp_path):
    out = tmp_path / "out.gguf"
    with pytest.raises(sb.FileError, match="it exists"):
        sb.save({"a": X}, out, progress=lambda *_: out.write_text("theirs"))
    assert out.read_text() == "theirs"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--format", "q8_act"), "format is 'q8_act'; for checkpoints, samebits encodes nf4"),
        (("--format", "nf4", "--layout", "awq"), "the layout awq, samebits encodes int4_group"),
        (("--format", "nf4", "--layout", "exl2"), "layout is 'exl2'; expected one of"),
        (("--format", "nf4", "--block-size", "48"), "block_size is 48"),
        (("--format", "nf4", "--backend", "abacus"), "abacus"),
        (("--format", "nf4", "--include", "typo"), "include pattern 'typo' matches no tensor"),
        (("--format", "nf4", "--max-shard-size", "5 gigs"), "max_shard_size is '5 gigs'"),
        (("--format", "nf4", "--max-shard-size", "0"), "max_shard_size is '0'"),
        (("--format", "q8_0", "--max-shard-size", "1GB"), "only a folder of safetensors files"),
        (("--format", "nf4", "--exclude", "*"), "no tensor is left"),
    ],
)
def test_options_that_are_wrong(llama, refusal, tmp_path, words, cause):
    assert cause in refusal("quantize", llama, *words, "-o", tmp_path / "out")


def test_a_quantized_model_is_not_quantized_again_unasked(llama, run, refusal, tmp_path):
    run("quantize", llama, "--format", "nf4", "-o", nf4 := tmp_path / "nf4")
    message = refusal("quantize", nf4, "--format", "fp4", "-o", tmp_path / "out")
    assert f"tensor {DOWN}: it is nf4 already" in message


def test_a_missing_package_names_the_command_that_mends_it(llama, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "run: pip install safetensors" in refusal("inspect", llama)


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("", "the path is ''"),
        ("a.GGUF", "a file in the layout bitsandbytes cannot have this suffix"),
        ("a.safetensors/", "this names a folder, but the output is one file"),
        ("loop", "loop: it is a loop of links"),
        ("~no-such-user/a", "the folder ~no-such-user does not exist"),
    ],
)
def test_output_paths_that_are_wrong(llama, refusal, tmp_path, monkeypatch, out, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert cause in refusal("quantize", llama, "--format", "nf4", "-o", out)


def test_inputs_that_are_no_checkpoint(file, refusal):
    file.write_bytes(b"\n<!DOCTYPE html><title>Sign in</title>")
    assert f"{file}: it is a web page" in refusal("inspect", file)
    file.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    assert f"{file}: it is a Git LFS pointer" in refusal("inspect", file)
    file.unlink()
    if hasattr(os, "mkfifo"):
        os.mkfifo(file)
        assert f"{file}: it is not a regular file" in refusal("inspect", file)


def test_bytes_that_the_header_does_not_account_for(write_model, refusal):
    path = write_model({"a": X}) / "model.safetensors"
    path.write_bytes((whole := path.read_bytes()) + b"x")
    assert f"bytes, but its header accounts for {len(whole)}" in refusal("inspect", path)


def test_a_broken_link_to_a_tokenizers_file(llama, refusal, tmp_path):
    (llama / "vocab.json").symlink_to("pruned")
    message = refusal("quantize", llama, "--format", "nf4", "-o", tmp_path / "out")
    assert f"{llama / 'vocab.json'}: No such file" in message


def test_a_name_that_safetensors_cannot_hold(refusal, tmp_path):
    sb.save({"a\udcff": X}, path := tmp_path / "a.gguf")
    message = refusal("convert", path, "--to", "safetensors", "-o", tmp_path / "out")
    assert r"tensor a\udcff: its name is not UTF-8" in message


def test_too_little_memory(llama, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "quantize", lambda *_, **__: np.empty(2**60, np.uint8))
    message = refusal("quantize", llama, "--format", "nf4", "-o", tmp_path / "out")
    assert f"tensor {DOWN}: out of memory" in message


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_standard_output(llama, capsys, monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert cli.main(["inspect", str(llama)]) == 2
    assert capsys.readouterr().err == "samebits: standard output: No space left on device\n"


def test_a_backend_is_checked_even_if_nothing_needs_it(llama, refusal, tmp_path):
    for words in (["inspect"], ["convert", "--to", "safetensors", "-o", tmp_path / "out"]):
        assert "abacus" in refusal(*words, llama, "--backend", "abacus")
