"""peft's LoRA on a folded layer, as one node of autograd.

A step of QLoRA is thousands of small launches, and the GPU waits for the host. So the adapter's
product is added straight into the layer's result, and its gradient into the input's. Whatever this
does not cover is left to peft.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from samebits.errors import UnsupportedError
from samebits.torch import held, ops, product
from samebits.torch.linear import Linear


def adapt(wrapper: nn.Module) -> None:
    """A reproducible model has given the wrapper another forward pass already."""
    vars(wrapper).setdefault("forward", functools.partial(_forward, wrapper))
    vars(wrapper)["_cast_input_dtype"] = functools.partial(_cast_input, wrapper)


def _cast_input(wrapper: Any, x: Tensor, dtype: torch.dtype) -> Any:
    """For peft's own forward pass. Autocast would only cast it back, and the two casts take a
    seventh of a training step.
    """
    kind = x.device.type
    if torch.is_autocast_enabled(kind) and x.dtype == torch.get_autocast_dtype(kind):
        return x
    return type(wrapper)._cast_input_dtype(wrapper, x, dtype)


def _forward(wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    y: Tensor
    # No mode has a say, since checkpointing must take the same way twice, and may be outside one.
    is_traced = (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
    if is_traced or args or kwargs or not (name := _plain_adapter(wrapper, x)):
        y = type(wrapper).forward(wrapper, x, *args, **kwargs)
        return y
    layer, own = wrapper.base_layer, ops.autocast(x)
    a, b, scaling = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name]
    dropped = wrapper.lora_dropout[name](own)
    if torch.is_grad_enabled():
        operands = own, None if dropped is own else dropped, a, b, scaling, layer
        y = _Adapted.apply(*operands)  # type: ignore[no-untyped-call]
    else:
        _add_adapter(y := layer(x), dropped, a, b, scaling)
    return y


def _plain_adapter(wrapper: Any, x: Tensor) -> str | None:
    """The name of the one that is active, unless something has to see the modules being called."""
    names = [name for name in wrapper.active_adapters if name in wrapper.r]
    if len(names) != 1 or wrapper.merged or wrapper.disable_adapters:
        return None
    (name,), layer = names, wrapper.base_layer
    a, b = wrapper.lora_A[name], wrapper.lora_B[name]
    is_plain = (
        (type(layer), type(a), type(b)) == (Linear, nn.Linear, nn.Linear)
        and not any(map(_is_hooked, (layer, a, b)))
        and (type(x), type(a.weight), type(b.weight)) == (Tensor, nn.Parameter, nn.Parameter)
        and name not in wrapper.lora_variant
        and b.bias is None
        and not isinstance(wrapper.scaling[name], Tensor)
        and (layer.bias is None or not layer.bias.requires_grad)
        # peft would otherwise compute in the adapter's own dtype.
        and (a.weight.dtype == x.dtype or torch.is_autocast_enabled(x.device.type))
    )
    return name if is_plain else None


def _is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return any(hooks) or bool(module._backward_pre_hooks) or "forward" in vars(module)


def _add_adapter(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scaling: float) -> tuple[Tensor, ...]:
    """Adds to y in place, and returns what a backward pass needs."""
    x, a, b = ops.as_rows(x), a.to(y.dtype), b.to(y.dtype)
    low_rank = x @ a.T
    y.view(len(x), len(b)).addmm_(low_rank, b.T, alpha=scaling)
    return x, a, b, low_rank


class _Adapted(torch.autograd.Function):
    """`dropped` is x after dropout, or None if there is none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, *more: Any) -> Tensor:
        a, b, ctx.scaling, layer = more
        ctx.weight, ctx.shape, ctx.has_dropout = layer._held, x.shape, dropped is not None
        y = product.multiply(x, ctx.weight, layer.bias, len(b), True)
        ctx.save_for_backward(
            *_add_adapter(y, x if dropped is None else dropped, a, b, ctx.scaling)
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError("a folded layer with LoRA has no second derivative")
        x, a, b, low_rank = ctx.saved_tensors
        grad, of_x, of_dropped = grad.reshape(len(x), len(b)), None, None
        with held.without_autocast(grad):
            # With a beta of 0, addmm scales a product, and its first operand gives only a shape.
            of_low_rank = torch.addmm(low_rank, grad, b, beta=0, alpha=ctx.scaling)
            of_b = torch.addmm(b, grad.T, low_rank, beta=0, alpha=ctx.scaling)
            if ctx.needs_input_grad[0]:
                of_x = product.input_grad(grad, ctx.weight.buffers, ctx.weight.kind, x.shape[1])
                if ctx.has_dropout:
                    of_dropped = (of_low_rank @ a).view(ctx.shape)
                else:
                    of_x.addmm_(of_low_rank, a)
                of_x = of_x.view(ctx.shape)
            return of_x, of_dropped, of_low_rank.T @ x, of_b, None, None
