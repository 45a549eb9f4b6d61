"""GGUFs with types that have no kernels."""

import struct

import gguf
import numpy as np
import pytest
import torch

import samebits as sb
from samebits import spec
from samebits.torch import load_model

TYPES = gguf.GGMLQuantizationType
TARGETS = {"iq1_m": "q4_k", "iq3_xxs": "q5_k", "ggml_nvfp4": "q6_k"}
DOWN = "blk.0.ffn_down.weight"


def blocks(format, rows, columns):
    """These bytes make every scale finite and small."""
    elems, size = gguf.GGML_QUANT_SIZES[kind := TYPES[format.removeprefix("ggml_").upper()]]
    data = np.random.default_rng(0).integers(16, 24, (rows, columns // elems * size), "u1")
    return data, kind


@pytest.mark.parametrize("format", spec.load().read_only.formats)
def test_it_is_listed_copied_and_decoded(write_gguf, run, tmp_path, format):
    data, kind = blocks(format, 3, 512)
    path, values = write_gguf({"w.weight": (data, kind)}), gguf.dequantize(data, kind)
    (row,) = sb.inspect_checkpoint(sb.load(path), {"w.weight": 2 * values}).tensors
    assert (row.format, row.shape, row.nbytes, row.error) == (format, (3, 512), data.size, 0.5)
    run("convert", path, "--to", "gguf", "-o", tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    run("convert", path, "--to", "safetensors", "-o", tmp_path / "floats")
    np.testing.assert_array_equal(sb.load(tmp_path / "floats")["w.weight"], values)
    again = sb.convert_checkpoint(sb.load(path), "gguf", format="q8_0", requantize=True)
    assert np.array_equal(
        sb.dequantize(again["w.weight"]), sb.dequantize(sb.quantize(values, "q8_0"))
    )


def test_it_is_never_taken_for_floats(write_gguf, refusal, tmp_path):
    path, out = write_gguf({"w.weight": blocks("iq2_xs", 8, 256)}), tmp_path / "out"
    assert "it is iq2_xs already" in refusal("quantize", path, "--format", "nf4", "-o", out)
    assert "it is iq2_xs, not nf4" in refusal("convert", path, "--to", "bitsandbytes", "-o", out)
    with pytest.raises(sb.FileError, match="it is iq2_xs, and safetensors holds only floats"):
        sb.save(sb.load(path), out, layout="safetensors")


@pytest.mark.parametrize("name", ["first", "last"])
@pytest.mark.parametrize(("code", "format"), [(200, "type_200"), (TYPES.Q8_K, "q8_k")])
def test_one_that_nothing_decodes_is_an_error_only_for_its_values(
    write_gguf, run, refusal, tmp_path, name, code, format
):
    path = write_gguf(dict.fromkeys(("first", "last"), blocks("q8_k", 8, 256)))
    old, new = (name.encode() + struct.pack("<IQQI", 2, 256, 8, k) for k in (TYPES.Q8_K, code))
    path.write_bytes(path.read_bytes().replace(old, new))
    assert format in run("inspect", path)
    sb.save(sb.load(path), tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()
    with pytest.raises(
        sb.FileError, match=f"{name}: its type is {format}, which samebits can copy"
    ):
        sb.load(path)[name]
    assert "not decode" in refusal("convert", path, "--to", "safetensors", "-o", tmp_path / "x")


@pytest.mark.parametrize("format", TARGETS)
def test_loaders_convert_it_and_say_so(tiny, tmp_path, format):
    source = sb.quantize_checkpoint(sb.load(tiny()), "q8_0")
    data, kind = blocks(format, *source[DOWN].shape)
    same = sb.quantize(gguf.dequantize(data, kind), TARGETS[format])
    sb.save({**source, DOWN: same}, known := tmp_path / "known.gguf", metadata=source.metadata)
    writer = gguf.GGUFWriter(path := tmp_path / "foreign.gguf", "llama")
    reader = gguf.GGUFReader(known)
    for key, field in list(reader.fields.items())[4:]:
        writer.add_key_value(key, field.contents(), *field.types)
    for each in reader.tensors:
        own = (data, kind) if each.name == DOWN else (each.data, each.tensor_type)
        writer.add_tensor(each.name, own[0], raw_dtype=own[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    for logits in (
        lambda file: sb.Model.load(file).logits([1, 2, 3]),
        lambda file: load_model(file)(torch.tensor([[1, 2, 3]])).logits.detach(),
    ):
        with pytest.warns(UserWarning, match=f"converts {format} to {TARGETS[format]};"):
            found = logits(path)
        assert np.array_equal(found, logits(known))
