"""decode.py's tiny mode."""

import json

import pytest
import torch

import decode
import decode_model


@pytest.mark.parametrize("rest", decode_model.DECODERS)
@torch.no_grad()
def test_the_steps_are_those_of_the_whole_sequence(rest, monkeypatch):
    monkeypatch.setattr(decode_model, "_compiled", lambda function: function)
    monkeypatch.setattr(decode_model, "DTYPE", torch.float32)
    model = decode_model.build("bf16", decode_model.TINY, torch.device("cpu"))
    decoder = decode_model.DECODERS[rest](model, 3, 8)
    decoder.step()
    decoder.restart()
    steps = torch.stack([decoder.step() for _ in range(5)], 1)
    tokens = torch.cat([torch.arange(3)[:, None], steps.argmax(-1)[:, :-1]], 1)
    torch.testing.assert_close(steps, model(tokens).logits)


@pytest.mark.slow
def test_a_failed_contender_costs_only_its_own_rows(tmp_path):
    output = tmp_path / "decode.json"
    words = "--tiny --contenders nf4:absent nf4:reference --rest stock --tokens 2 --cache 8"
    assert decode.main([*words.split(), "--output", str(output)]) == 1
    failed, *timed = json.loads(output.read_text())["rows"]
    assert (failed["by"], "error" in failed) == ("nf4:absent", True)
    assert [(row["batch"], row.get("error")) for row in timed] == [(1, None), (16, None)]
