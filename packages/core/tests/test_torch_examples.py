"""The scripts of examples/, on a tiny model."""

import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import samebits as sb
from samebits import spec
from samebits.torch import Linear

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    words = {f"w{index}": index for index in range(32)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0"
    ).save_pretrained(folder / "model")
    (folder / "text").write_text("w3 w4 w5 w6 w7 " * 50)
    return folder


@pytest.fixture
def example(folder, monkeypatch, capsys):
    """Runs one, and gives the lines that it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, words, model=folder / "model"):
        main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
        main([str(model), "--device", "cpu", *words.replace("TEXT", str(folder / "text")).split()])
        return capsys.readouterr().out.splitlines()

    return run


def table(lines):
    rows = (line.strip("| ").split(" | ") for line in lines[2:])
    return {name: values for name, *values in rows}


def test_a_key_bias_harms_bf16_attention_more_than_ours(example):
    rows = table(example("attention_quality", "--text TEXT --length 40 --key-bias 0 4000"))
    (plain, _), (bf16, ours) = (map(float, rows[bias]) for bias in ("0", "4000"))
    assert abs(plain) < bf16 > 10 * abs(ours)


def test_reinforce_has_no_gap_unless_the_model_is_stock(example):
    def gaps(words):
        return [float(line.split()[-1]) for line in example("reinforce", f"--steps 2 {words}")]

    assert gaps("--tokens 3 --group 2") == [0, 0, 0]
    assert gaps("--tokens 3 --group 2 --stock")[-1] > 0


def test_generate_takes_a_float_or_an_nf4_folder(example, folder, tmp_path):
    sb.save(sb.quantize_checkpoint(sb.load(folder / "model"), "nf4"), tmp_path / "nf4")
    lines = example("generate", "--tokens 2 --backends reference reference")
    assert lines[-1] == "The logits are the same bits."
    assert example("generate", "--tokens 2", tmp_path / "nf4")[0] == lines[0]


def test_generate_fails_if_a_backend_differs(example, monkeypatch):
    forward = Linear.forward
    monkeypatch.setattr(
        Linear, "forward", lambda self, x: forward(self, x) * (1 + (self._backend == "triton") / 64)
    )
    with pytest.raises(SystemExit, match="differ"):
        example("generate", "--tokens 1 --backends reference triton")


def test_quality_has_every_format_or_says_why_not(example):
    rows = table(example("quality", "--text TEXT --length 8 --windows 1"))
    assert {name for name, each in spec.load().formats.items() if each.matmul} < rows.keys()
    assert "multiple of 256" in rows["q4_k"][0]
    kl = {name: float(rows[name][1]) for name in ("float32", "q8_0", "nf4")}
    assert kl["float32"] == 0 <= kl["q8_0"] < kl["nf4"]


def test_quality_shows_what_folding_adds(example):
    rows = table(example("quality", "--text TEXT --length 8 --windows 1 --fold nf4 fp8_block"))
    assert list(rows) == ["nf4", "fp8_block"]
    inexact, folded, added = map(float, rows["nf4"])
    assert inexact > 0
    assert added == pytest.approx(folded - inexact, abs=2e-4)


def test_lora_lowers_the_loss_and_fails_if_not(example, tmp_path):
    lines = example("lora", f"--text TEXT --length 8 --steps 3 --output {tmp_path}")
    assert lines[-1].startswith("Held-out loss")
    assert (tmp_path / "adapter_model.safetensors").exists()
    with pytest.raises(SystemExit, match="did not fall"):
        example("lora", "--text TEXT --length 8 --steps 1 --rate 0")


def test_switchback_follows_bf16(example):
    rows = table(example("switchback", "--length 8 --steps 3 --rate 1e-3"))
    before, after, gaps = (
        torch.tensor(list(map(float, rows[name])))
        for name in ("Held out, before", "Held out, after", "Largest gap")
    )
    assert 0 < gaps.max() < 0.1 * (before - after).min()
