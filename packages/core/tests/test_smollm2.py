"""The real SmolLM2-135M, against what an H200 gave. It is fetched from the Hub."""

import json
import runpy
from pathlib import Path

import pytest

import samebits as sb
from samebits import cli
from samebits.cli import demo, demo_text

COMPRESS = runpy.run_path(str(Path(__file__).parents[3] / "examples/compress.py"))
# The MIT licence's 1,077 bytes, as each of the three GPU backends packed them.
PACKED = bytes.fromhex("0601000012ffbe10da129de0e33b3cfb43f702ba7603300cec17866750a13b58")


def test_the_cpu_gives_the_digests_and_unpacks_the_file_of_an_h200(capsys, monkeypatch):
    try:
        sb.load(demo.MODEL)
    except sb.FileError as error:
        pytest.skip(str(error))
    models, load = [], sb.Model.load
    monkeypatch.setattr(sb.Model, "load", lambda *a, **k: models.append(load(*a, **k)) or models[0])
    assert cli.main(["demo", "--text", "--backend", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(": the same") == 7
    assert "The capital of France is Paris." in printed
    text = COMPRESS["unpack"](models[0], PACKED)
    assert (len(text), text[:11]) == (1077, b"MIT License")


def test_the_demo_fails_for_another_model(tiny, tmp_path, capsys):
    checkpoint = sb.load(tiny())
    checkpoint._folder = tmp_path
    (tmp_path / "tokenizer.json").symlink_to(tiny() / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "ab"}))
    assert not demo_text.run(checkpoint, "reference")
    assert capsys.readouterr().out.count("DIFFERENT") == 7


def test_a_text_of_several_windows_is_packed_and_damage_is_noticed(tiny, tmp_path):
    text, packed, back = (tmp_path / name for name in ("text", "packed", "back"))
    text.write_bytes("\ufeffab <end> é\r\n".encode() * 3)
    options = ["--model", str(tiny(max_position_embeddings=16)), "--format", "q8_0"]
    COMPRESS["main"](["pack", str(text), str(packed), *options, "--backend", "reference"])
    COMPRESS["main"](["unpack", str(packed), str(back), *options])
    assert back.read_bytes() == text.read_bytes()
    with pytest.raises(SystemExit, match="exists"):
        COMPRESS["main"](["unpack", str(packed), str(text), *options])
    with pytest.raises(SystemExit, match="Cannot unpack"):
        COMPRESS["main"](["unpack", str(packed), str(tmp_path / "x"), *options[:3], "q4_0"])
