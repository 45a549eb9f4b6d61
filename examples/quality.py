"""Perplexity, and KL divergence from the float model, of every format and of bitsandbytes."""

import copy
import functools
import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import common
import torch
from torch import Tensor, nn

import samebits as sb
from samebits import spec
from samebits.torch import Linear, load_model, quantize_model


def score(model: Any, windows: Tensor, truths: list[Tensor]) -> tuple[float, float]:
    """Perplexity, and the mean KL divergence in nats."""
    losses, divergences = [], []
    for tokens, truth in zip(windows, truths, strict=True):
        guess = predict(model, tokens)
        losses.append(nn.functional.nll_loss(guess, tokens[0, 1:]))
        divergences.append((truth.exp() * (truth - guess)).sum(-1).mean())
    return float(torch.stack(losses).mean().exp()), float(torch.stack(divergences).mean())


def predict(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens).logits[0, :-1].float().log_softmax(-1)


def runner(path: Path, dtype: str, backend: str | None) -> Any:
    """An sb.Model that is called as a model of transformers is."""
    model = sb.Model.load(path, backend=backend, dtype=dtype)
    return lambda ids: SimpleNamespace(
        logits=torch.tensor(model.logits(ids[0]))[None].to(ids.device)
    )


def with_bitsandbytes(model: Any, names: list[str], kind: str) -> Any:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for name in names:
        old = model.get_submodule(name)
        shape = old.in_features, old.out_features, old.bias is not None
        if kind.startswith("int8"):
            threshold = 6.0 if "outliers" in kind else 0.0
            new = Linear8bitLt(*shape, has_fp16_weights=False, threshold=threshold)
        else:
            new = Linear4bit(*shape, quant_type=kind, compress_statistics=False)
        new.load_state_dict(old.state_dict())
        model.set_submodule(name, new.to(old.weight.device))
    return model.eval()  # In training, its int8 layer on a CPU multiplies in floats.


def swapped(model: Any) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, Linear)]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, length=256)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--include", nargs="+", default=(), help="quantize only these layers")
    parser.add_argument("--only", nargs="+", help="rows whose names have one of these words")
    parser.add_argument("--checkpoints", nargs="+", default=(), help="quantized ones, to add")
    parser.add_argument("--fold", nargs="+", help="only what folding adds to these formats' KL")
    parser.add_argument("--runner", nargs="+", help="only sb.Model, in these formats")
    options = parser.parse_args(arguments)
    load = functools.partial(load_model, device=options.device, dtype=torch.float32)
    floats, windows = load(options.model), common.windows(options, options.windows)
    truths = [predict(floats, tokens) for tokens in windows]

    def ours(format: str, **more: Any) -> Any:
        settings = {"backend": options.backend, "include": options.include, **more}
        return quantize_model(copy.deepcopy(floats), format, **settings)

    def theirs(kind: str) -> Any:
        return with_bitsandbytes(copy.deepcopy(floats), swapped(ours("int8_rowwise")), kind)

    if options.runner:
        in_bf16 = score(copy.deepcopy(floats).bfloat16(), windows, truths)[1]
        print("| Weights | KL, `exact=False` | `sb.Model` in f32 | Added | In bf16 |")
        print(f"|---|---:|---:|---:|---:|\n| floats | | | | {in_bf16:.4f} |", flush=True)
        for name in options.runner:
            with tempfile.TemporaryDirectory() as folder:
                made = sb.quantize_checkpoint(sb.load(options.model), name)
                sb.save(
                    made, path := Path(folder, "model.gguf" if made.layout == "gguf" else "model")
                )
                inexact = score(load(path, exact=False), windows, truths)[1]
                f32, bf16 = (
                    score(runner(path, dtype, options.backend), windows, truths)[1]
                    for dtype in ("float32", "bfloat16")
                )
            print(f"| {name} | {inexact:.4f} | {f32:.4f} | {f32 - inexact:.4f} | {bf16:.4f} |")
        return
    if options.fold:
        print("| Weights | KL, `exact=False` | KL, `fold=True` | Added |\n|---|---:|---:|---:|")
        for name in options.fold:
            inexact = score(ours(name, exact=False), windows, truths)[1]
            folded = score(ours(name, fold=True), windows, truths)[1]
            print(f"| {name} | {inexact:.4f} | {folded:.4f} | {folded - inexact:.4f} |", flush=True)
        return

    rows: dict[str, Callable[[], Any]] = {"float32": lambda: floats}
    for name, format in spec.load().formats.items():
        if format.matmul and format.encoder:
            rows[name] = functools.partial(ours, name)
    rows["nf4, nested"] = functools.partial(ours, "nf4", nested=True)
    rows["nf4, exact=False"] = functools.partial(ours, "nf4", exact=False)
    if importlib.util.find_spec("bitsandbytes"):
        for kind in ("nf4", "fp4", "int8", "int8, outliers in floats"):
            rows[f"bitsandbytes {kind}"] = functools.partial(theirs, kind)
    for each in options.checkpoints:
        rows[each] = functools.partial(load, each, backend=options.backend)

    print("| Weights | Perplexity | KL |\n|---|---:|---:|")
    for name, build in rows.items():
        if options.only and not any(word in name for word in options.only):
            continue
        try:
            perplexity, divergence = score(build(), windows, truths)
            print(f"| {name} | {perplexity:.2f} | {divergence:.4f} |", flush=True)
        except sb.ShapeError as error:
            print(f"| {name} | {error} | |", flush=True)


if __name__ == "__main__":
    main()
