"""decode.py's tiny mode."""

import json

import pytest
import torch

import decode
import decode_model
from llamas import LLAMAS


@torch.no_grad()
def test_the_steps_are_those_of_the_whole_sequence():
    model = decode_model.build("cpu reproducible", LLAMAS["tiny"], torch.device("cpu"))
    decoder = decode_model.Decoder(model, 3, 8)
    decoder.step()
    decoder.restart()
    steps = torch.stack([decoder.step() for _ in range(5)], 1)
    tokens = torch.cat([torch.arange(3)[:, None], steps.argmax(-1)[:, :-1]], 1)
    assert torch.equal(steps, model(tokens).logits)


@pytest.mark.slow
def test_a_failed_contender_costs_only_its_own_rows(tmp_path):
    output = tmp_path / "decode.json"
    words = "--tiny --tokens 2 --cache 8 --train-tokens 16 --contenders absent"
    assert decode.main([*words.split(), "cpu reproducible", "--output", str(output)]) == 1
    rows = json.loads(output.read_text())["rows"]
    assert {row["by"] for row in rows} == {"cpu reproducible"}
    assert [(row["work"], row["batch"]) for row in rows] == [
        ("decode", 1),
        ("decode", 16),
        ("qlora", 1),
    ]


@pytest.mark.slow
def test_a_contender_that_dies_between_its_turns_costs_no_others_rows(tmp_path, monkeypatch):
    take_turn, output = decode._Worker.take_turn, tmp_path / "decode.json"

    def take_turn_and_die(worker):
        wants_more = take_turn(worker)
        if worker._contender == "cpu":
            worker._process.kill()
            worker._process.join()
        return wants_more

    monkeypatch.setattr(decode._Worker, "take_turn", take_turn_and_die)
    words = "--tiny --batches 1 --tokens 1 --train-tokens 8 --contenders cpu bf16 --output"
    assert decode.main([*words.split(), str(output)]) == 1
    rows = json.loads(output.read_text())["rows"]
    assert [(row["by"], row["work"]) for row in rows] == [("bf16", "decode"), ("bf16", "qlora")]
