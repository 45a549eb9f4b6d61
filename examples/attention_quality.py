"""KL divergence from f32 attention, of samebits' attention and of bf16's, in a float model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import common
import torch
from quality import predict, score
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

import samebits as sb

_Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def in_floats(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    q, k, v = (each.to(dtype)[None].transpose(1, 2) for each in (q, k, v))
    y = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return y[0].transpose(0, 1).float()


def as_layer(attend: _Attend, bias: float) -> Callable[..., tuple[Tensor, None]]:
    """One vector, of this largest magnitude, is added to every key. It changes no softmax."""

    def layer(
        module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any
    ) -> Any:
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        vector = torch.randn(k.shape[1:], generator=torch.Generator().manual_seed(0)).to(k)
        return attend(q, k + vector * (bias / vector.abs().max()), v, scaling)[None], None

    return layer


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, length=512)
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--key-bias", type=float, nargs="+", default=(0, 400))
    options = parser.parse_args(arguments)
    windows = common.windows(options, options.windows)
    AttentionInterface.register(
        "measured", as_layer(functools.partial(in_floats, torch.float32), 0)
    )
    model: Any = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, attn_implementation="measured"
    )
    truths = [predict(model.to(options.device), tokens) for tokens in windows]

    ways = (
        functools.partial(in_floats, torch.bfloat16),
        functools.partial(sb.nn.attention, backend=options.backend),
    )
    print("| Key bias | KL, bf16 | KL, samebits |\n|---:|---:|---:|")
    for bias in options.key_bias:
        found = []
        for attend in ways:
            AttentionInterface.register("measured", as_layer(attend, bias))
            found.append(score(model, windows, truths)[1])
        print(f"| {bias:g} | {found[0]:.2g} | {found[1]:.2g} |", flush=True)


if __name__ == "__main__":
    main()
