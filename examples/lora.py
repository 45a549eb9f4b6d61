"""QLoRA with peft over NF4 weights. Only the line that loads the model is samebits'."""

from collections.abc import Sequence
from typing import Any

import common
import peft
import torch

from samebits.torch import load_model

HELD_OUT = 8


@torch.no_grad()
def held_out_loss(model: Any, windows: torch.Tensor) -> float:
    return sum(model.eval()(tokens, labels=tokens).loss.item() for tokens in windows) / len(windows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, length=128)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--output", help="a folder for the adapter")
    options = parser.parse_args(arguments)
    windows = common.windows(options, HELD_OUT + options.steps)
    torch.manual_seed(0)

    model = load_model(options.model, format="nf4", backend=options.backend, device=options.device)
    model = peft.prepare_model_for_kbit_training(model)  # type: ignore[no-untyped-call]
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.rate)

    before = held_out_loss(model, windows[:HELD_OUT])
    for step, tokens in enumerate(windows[HELD_OUT:], 1):
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    after = held_out_loss(model, windows[:HELD_OUT])
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after.")
    if options.output:
        model.save_pretrained(options.output)
    if not after < before:
        raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
