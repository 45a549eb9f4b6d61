import json
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml

import samebits as sb
from samebits import spec
from tools import schema

SPEC = Path(__file__).parents[3] / "spec"
FILES = sorted(SPEC.rglob("*.yaml"))
SCHEMA = jsonschema.Draft202012Validator(json.loads((SPEC / "schema.json").read_text()))


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(SPEC, tmp_path / "spec"))


def mappings(node):
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from mappings(child)


def test_the_schema_is_that_of_the_dataclasses():
    assert schema.FILE.read_text() == schema.text(), "run `python3 run.py generate`"


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_schema_accepts_the_spec(path):
    SCHEMA.validate(yaml.safe_load(path.read_text()))


# Formats and operations each share their classes, so CI takes a few of them, and every other file.
USUAL = ("nf4", "q4_k", "int4_group", "matmul", "rotary")


@pytest.mark.parametrize(
    "path",
    [
        path
        if path.parent == SPEC or path.stem in USUAL
        else pytest.param(path, marks=pytest.mark.slow)
        for path in FILES
    ],
    ids=lambda path: path.stem,
)
def test_schema_and_loader_refuse_an_unknown_key_at_every_level(path, copy):
    document = yaml.safe_load(path.read_text())
    for mapping in list(mappings(document)):
        mapping["surprise"] = [{}]
        assert not SCHEMA.is_valid(document)
        text = json.dumps(document).replace("-Infinity", "-.inf")
        (copy / path.relative_to(SPEC)).write_text(text)
        with pytest.raises(sb.SpecError, match=rf"{path.name}.*surprise"):
            spec.read(copy)
        del mapping["surprise"]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("q4_k", "byte: 16, count: 256", "byte: 15, count: 256", "exactly once"),
        ("q4_k", "first: 4, lanes: [4]", "first: 4, lanes: [5]", "straddles"),
        ("q4_k", "matmul: {", "decoder: {minimum: added}\nmatmul: {", "that is subtracted"),
        ("q4_k", "range_search, first", "peak_search, first", "without a minimum"),
        ("q4_0", "family: peak", "family: min_max", "needs a minimum that is added"),
        ("q4_k", "float16\n    per: block", "bfloat16\n    per: block", "must be a float16"),
        ("q8_0", "name: q8_0", "name: q8", "like the file"),
        ("q8_0", "ties: away", "ties: up", "'up' is not even or away"),
        ("q8_0", "title: ggml's 8-bit blocks\n", "", "missing key 'title'"),
        ("nf4", "0xbf591cd8, 0xbf1c5270", "0xbf1c5270, 0xbf591cd8", "ascend"),
        ("nf4", "default: 64", "default: 48", "not among its choices"),
        ("nf4", "scale: {plane: absmax}", "scale: {plane: scales}", "not a plane"),
        ("nf4", "blocks: {", "blocks: {{", "nf4.yaml"),
        ("iq4_nl", ", 89, 113]", ", 89]", "a level for each code"),
        ("iq4_nl", "89, 113]", "113, 89]", "16 ascending levels"),
        ("iq4_nl", "table_scale: 1", "table_scale: 2", "keeps within 127"),
        ("iq4_nl", "fold: {table_scale: 1}", "fold: {}", "a table folds only"),
        ("iq4_nl", "table_search, steps: 7", "code_search, rounds: 5", "needs sub-scales"),
        ("nvfp4", "float32, per: row", "float16, per: row", "a float32 row_scale"),
        ("nvfp4", "size: 16", "size: 32", "blocks of 16 minifloats"),
        ("q3_k", "fold: {}", "fold: {}\nmatmul: {sum: blocks}", "only the folded"),
    ],
)
def test_a_faulty_format_is_refused_with_its_cause(copy, name, old, new, message):
    path = copy / "formats" / f"{name}.yaml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(sb.SpecError, match=message):
        spec.read(copy)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("extend_to_u8", "operands:", "buffers:", "unknown key 'buffers'"),
        ("extend_to_u16", "shape: [count]", "shape: [length]", "uses length"),
        ("extend_to_u16", "shape: [count]", "shape: [src.shape]", "only arithmetic"),
        ("extend_to_u16", "{count} needs", "{total} needs", "uses total"),
        ("extend_to_u16", "dtype: uint16", "dtype: uint17", "the dtype of out"),
        ("extend_to_u16", "results:", "mutates: [cache]\nresults:", "cache, which is not an"),
        ("extend_to_u16", ", fill: 0", "", "missing key 'fill'"),
        ("fuse_scales_and_zeros", "[..., C], dtype: f", "[C, ...], dtype: f", "must come first"),
        ("matmul", "size: K, most: 2**31", "size: M, most: 2**31", "M, which is not a size"),
        ("matmul", "{value: 8,", "{value: 8, log2: 3,", "either value or log2"),
        ("prepare", "inherits: matmul", "inherits: product", "not an operation"),
    ],
)
def test_a_faulty_operation_is_refused_with_its_cause(copy, name, old, new, message):
    path = copy / "operations" / f"{name}.yaml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(sb.SpecError, match=f"{name}.yaml.*{message}"):
        spec.read(copy)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("iq1_s", "q2_k", "q2_k has a file"), ("q5_k", "fp8_channel", "must have an encoder")],
)
def test_faulty_read_only_formats_are_refused(copy, old, new, message):
    path = copy / "read_only.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(sb.SpecError, match=message):
        spec.read(copy)


def test_the_digest_follows_content_but_not_line_ends(copy):
    path = copy / "formats" / "nf4.yaml"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert spec.read(copy).digest == spec.load().digest
    path.write_bytes(path.read_bytes().replace(b"127", b"126"))
    assert spec.read(copy).digest != spec.load().digest
