"""Trains all of a model in bf16 and with SwitchBack's int8 products, and compares the losses."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import common
import torch
from torch import nn

from samebits.torch import SwitchBackLinear, load_model

HELD_OUT = 8


def train(options: argparse.Namespace, windows: torch.Tensor, format: str) -> list[float]:
    """The held-out loss, the loss of each step, and the held-out loss again."""
    model = load_model(options.model, device=options.device, dtype=torch.float32)
    for name, layer in list(model.model.named_modules()):
        if format != "bf16" and isinstance(layer, nn.Linear):
            new = SwitchBackLinear.from_linear(layer, format, backend=options.backend)
            model.model.set_submodule(name, new)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)

    def loss_of(tokens: torch.Tensor) -> Any:
        with torch.autocast(model.device.type, torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    @torch.no_grad()
    def held_out_loss() -> float:
        return loss_of(windows[:HELD_OUT, 0]).item()

    losses = [held_out_loss()]
    for step, tokens in enumerate(windows[HELD_OUT:], 1):
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"{format} step {step:3}  loss {losses[-1]:.3f}", file=sys.stderr)
    return [*losses, held_out_loss()]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, length=128)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-4)
    options = parser.parse_args(arguments)
    windows = common.windows(options, HELD_OUT + options.steps)

    formats = ("bf16", "int8_rowwise", "int8_tensorwise")
    curves = torch.tensor([train(options, windows, format) for format in formats])
    gaps = (curves - curves[0])[:, 1:-1].abs()
    steps = (f"Step {step + 1}" for step in range(options.steps))
    rows = dict(zip(["Held out, before", *steps, "Held out, after"], curves.T, strict=True))
    rows |= {"Mean gap to bf16": gaps.mean(1), "Largest gap": gaps.amax(1)}
    print(f"| Loss | {' | '.join(formats)} |\n|---|---:|---:|---:|")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in values)} |")


if __name__ == "__main__":
    main()
