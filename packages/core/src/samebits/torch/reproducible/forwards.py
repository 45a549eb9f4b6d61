"""The forward passes that take the place of transformers' and peft's. They follow model.block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.formats.layout import power_of_two
from samebits.model.config import Config
from samebits.torch import product
from samebits.torch.reproducible import functions
from samebits.torch.reproducible.sequences import Attention, Rows


class Pass(NamedTuple):
    """What the blocks of one forward pass share."""

    attentions: list[Attention]
    windows: tuple[int | None, ...]
    rotary_table: Tensor


class Planner:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._tables: dict[tuple[int, torch.device], Tensor] = {}
        """No table is ever dropped, since a CUDA graph may still read it."""

    def __call__(
        self, x: Tensor, mask: Any, positions: Tensor | None, options: dict[str, Any]
    ) -> Pass:
        """`options` are the other arguments of the model's forward pass."""
        config, (rows, new), cache = self._config, x.shape[:2], _cache(options)
        if "Quantized" in type(cache).__name__:
            raise sb.UnsupportedError("reproducible=True takes no quantized cache")
        if options.get("is_causal") is False:
            raise sb.UnsupportedError("reproducible=True has only causal attention")
        if not rows * new:
            raise sb.ShapeError(f"the input has {rows} rows of {new} tokens; expected a token")
        past = 0 if cache is None else cache.get_seq_length()
        spans = [
            (new, 0) if cache is None else cache.get_mask_sizes(new, block)
            for block in range(len(config.windows))
        ]
        width = max(map(sum, spans))
        if mask is not None and (getattr(mask, "ndim", 0) != 2 or len(mask) != rows):
            raise sb.ArgumentError(
                "with reproducible=True, attention_mask must be [batch, tokens], and position_ids "
                "of 0 mark where packed sequences begin"
            )
        if mask is not None and isinstance(past, int) and mask.shape[1] < past + new:
            raise sb.ShapeError(
                f"attention_mask covers {mask.shape[1]} tokens; expected the {past} of the cache "
                f"and the {new} new ones"
            )
        found = Rows(x, mask, positions, past, width)
        if new > 1 and _count_marked(options) > found.count:
            raise sb.UnsupportedError(
                "with reproducible=True, cu_seq_lens_q and seq_idx do not mark packed sequences; "
                "pass position_ids that begin again at 0 for each"
            )
        by_span = {span: Attention.of(found, span[1], span[0]) for span in dict.fromkeys(spans)}
        return Pass([by_span[span] for span in spans], config.windows, self._table(width, x.device))

    def _table(self, width: int, device: torch.device) -> Tensor:
        """Only as long as it must be, since one for a whole long context takes seconds."""
        config, length = self._config, power_of_two(width)
        if (length, device) not in self._tables:
            table = sb.nn.rotary_table(length, config.head_size, config.theta, config.scaling)
            with torch.inference_mode(False):  # A later pass may have to save it for its gradient.
                self._tables[length, device] = torch.from_numpy(table).to(device)
        return self._tables[length, device]


def _count_marked(options: dict[str, Any]) -> int:
    """How many sequences the arguments that are meant for other libraries' kernels tell of."""
    if (ends := options.get("cu_seq_lens_q")) is not None:
        return int(ends.diff().count_nonzero())  # TRL pads them with empty sequences.
    if (indices := options.get("seq_idx")) is not None:
        return len(indices) + int(indices.diff().count_nonzero())
    return 0


def slot(module: Any) -> str:
    """Where a module has its own forward pass. A device_map's hook stays around that."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def body(
    model: Any,
    planner: Planner,
    swapped: Sequence[Any],
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if (input_ids is None) == (inputs_embeds is None):
        raise sb.ArgumentError("give either input_ids or inputs_embeds")
    x = model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    dtype, kwargs["samebits_pass"] = _begin(
        model, planner, swapped, x, attention_mask, position_ids, kwargs
    )
    # transformers builds no mask where it is given one of four dimensions.
    kwargs |= {"attention_mask": x.new_empty(0, 0, 0, 0), "position_ids": position_ids}
    with torch.autocast(x.device.type, enabled=False):
        return type(model).forward(model, inputs_embeds=x.to(dtype), **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(
    model: Any, planner: Planner, swapped: Sequence[Any], *arguments: Any
) -> tuple[torch.dtype, Pass]:
    """Checks that other libraries have left the model reproducible, and plans the pass."""
    for each in swapped:
        if getattr(vars(each).get(slot(each)), "func", None) not in (norm, attention, mlp):
            raise sb.UnsupportedError(
                f"something has replaced the forward pass of a {type(each).__name__} in a "
                "reproducible model; leave use_kernels and use_liger_kernel off"
            )
    if hasattr(model.embed_tokens, "lora_embedding_A"):
        raise sb.UnsupportedError("reproducible=True takes no LoRA adapter on the embeddings")
    plan = planner(*arguments)
    if len(model.layers) != len(plan.windows):
        raise sb.UnsupportedError(
            f"the reproducible model was loaded with {len(plan.windows)} blocks, and now has "
            f"{len(model.layers)}"
        )
    # Trainers turn autocast on and widen the float parameters. A sampler does neither, so the
    # dtype is that of the quantized layers alone.
    layer = next(each for each in model.modules() if isinstance(each, nn.Linear))
    return layer.weight.dtype, plan


def _cache(kwargs: dict[str, Any]) -> Any:
    """transformers has had two names for it."""
    cache = kwargs.get("cache")
    return kwargs.get("past_key_values") if cache is None else cache


def same_mask(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
    """For a static cache, `generate` would otherwise turn it into one of four dimensions."""
    return attention_mask


def nothing(*args: Any, **kwargs: Any) -> None:
    """In the place of transformers' cosines and sines."""


def attention(
    layer: Any, backend: str | None, hidden_states: Tensor, samebits_pass: Pass, **kwargs: Any
) -> tuple[Tensor, None]:
    if layer.training and layer.attention_dropout:
        raise sb.UnsupportedError("reproducible=True has no attention_dropout; set it to 0")
    attend = samebits_pass.attentions[layer.layer_idx]
    q, k, v = (
        each(hidden_states).unflatten(-1, (-1, layer.head_dim))
        for each in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if hasattr(layer, "q_norm"):
        q, k = layer.q_norm(q), layer.k_norm(k)
    where = attend.rows.positions.to(q.device), samebits_pass.rotary_table.to(q.device)
    q, k = (functions.rotary(each, *where, backend) for each in (q, k))
    if (cache := _cache(kwargs)) is not None:
        both = cache.update(k.transpose(1, 2), v.transpose(1, 2), layer.layer_idx)
        k, v = (each.transpose(1, 2) for each in both)
    y = attend(q, k, v, samebits_pass.windows[layer.layer_idx], backend)
    return layer.o_proj(y.flatten(2)), None


def norm(layer: Any, backend: str | None, x: Tensor) -> Tensor:
    return functions.rms_norm(x, layer.weight.to(x.dtype), layer.variance_epsilon, backend)


def mlp(layer: Any, backend: str | None, x: Tensor) -> Tensor:
    y: Tensor = layer.down_proj(functions.silu_mul(layer.gate_proj(x), layer.up_proj(x), backend))
    return y


class _Logits(torch.autograd.Function):
    """They are f32, but a gradient in f32 would decode the whole head to f32, and be slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Any) -> Tensor:
        ctx.weight, ctx.dtype, ctx.features = head._held, x.dtype, x.shape[-1]
        return product.multiply(x.float(), head._held, None, head.out_features, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight = ctx.weight.buffers, ctx.weight.kind, ctx.features
        return product.input_grad(grad.to(ctx.dtype), *weight), None


def head(layer: Any, x: Tensor) -> Tensor:
    return _Logits.apply(x, layer)  # type: ignore[no-untyped-call]


def float_head(layer: Any, backend: str | None, x: Tensor) -> Tensor:
    """A classifier's, which stays float so that it can train."""
    y = functions.linear(x.float(), layer.weight, backend)
    return y if layer.bias is None else y + layer.bias


def lora(layer: Any, backend: str | None, x: Tensor, **kwargs: Any) -> Tensor:
    """The spec's rule model.adapter."""
    if layer.merged:
        merged: Tensor = type(layer).forward(layer, x, **kwargs)
        return merged
    active = [] if layer.disable_adapters else [n for n in layer.active_adapters if n in layer.r]
    if kwargs.get("adapter_names") is not None or any(
        name in layer.lora_variant or layer.lora_B[name].bias is not None for name in active
    ):
        raise sb.UnsupportedError(
            "reproducible=True takes plain LoRA, without a variant such as DoRA, lora_bias or "
            "adapter_names"
        )
    y: Tensor = layer.base_layer(x)
    for name in active:
        a, b = layer.lora_A[name].weight, layer.lora_B[name].weight.float() * layer.scaling[name]
        low_rank = functions.linear(layer.lora_dropout[name](x), a, backend)
        y = y + functions.linear(low_rank, b, backend)
    return y
