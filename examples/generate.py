"""Generates text with NF4 weights through each backend, and compares the logits bit for bit."""

import argparse
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

import samebits as sb
from samebits.torch import Linear, load_model


def quick_backends() -> list[str]:
    """Triton's interpreter takes minutes for a token, so it runs only when it is named."""
    return [
        name
        for name, status in sb.backends().items()
        if status.available and not (name == "triton" and status.devices[0].emulated)
    ]


def use_backend(model: Any, backend: str) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear):
            w = layer.quantized_weight()
            model.set_submodule(name, Linear.from_quantized(w, layer.bias, backend=backend))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="float or not")
    add("--backends", nargs="+", help="by default, all that are available and not interpreted")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="of the rest")
    add("--tokens", type=int, default=8)
    add("--layers", type=int, help="keep only so many blocks, for a slow backend")
    add("--prompt", default="The capital of France is")
    options = parser.parse_args(arguments)

    is_float = sb.load(options.model).layout == "safetensors"
    model = load_model(options.model, format="nf4" if is_float else None, device=options.device)
    model.model.layers = model.model.layers[: options.layers]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(options.device)

    digests = []
    for backend in options.backends or quick_backends():
        use_backend(model, backend)
        result = model.generate(
            prompt.input_ids,
            attention_mask=prompt.attention_mask,
            max_new_tokens=options.tokens,
            do_sample=False,
            disable_compile=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logits = torch.stack(result.logits)
        if not logits.isfinite().all():
            raise SystemExit(f"The logits of {backend} are not finite.")
        digests.append(hashlib.sha256(sb.to_host(logits).tobytes()).hexdigest())
        text = tokenizer.decode(result.sequences[0])
        print(f"{backend:10} {digests[-1][:16]}  {text!r}", flush=True)
    if len(set(digests)) > 1:
        raise SystemExit("The logits differ.")
    print("The logits are the same bits." if digests[1:] else "Only one backend ran.")


if __name__ == "__main__":
    try:
        main()
    except sb.Error as error:
        raise SystemExit(error) from None
