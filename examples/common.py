"""The options and the text that the examples which measure a model share."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer


def parser(description: str | None, length: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float model")
    add("--text", type=Path, help="by default, the language reference that comes with Python")
    add("--length", type=int, default=length, help="tokens in a window")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--backend", help="by default, the device's")
    return parser


def windows(options: argparse.Namespace, count: int) -> torch.Tensor:
    """So many runs of tokens from all over the text, none overlapping, each a batch of one."""
    text = options.text.read_text("utf-8") if options.text else "\n".join(_distinct_paragraphs())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=options.device)
    if count < 1 or options.length < 2 or count * options.length > len(tokens):
        raise SystemExit(f"{len(tokens)} tokens cannot be {count} windows of {options.length}.")
    every = tokens.unfold(0, options.length, options.length)
    order = torch.randperm(len(every), generator=torch.Generator().manual_seed(0))
    return every[order[:count], None]


def _distinct_paragraphs() -> dict[str, None]:
    """The topics repeat each other, which would put held-out text into training."""
    return dict.fromkeys(f"{part}\n" for name in topics for part in topics[name].split("\n\n"))
