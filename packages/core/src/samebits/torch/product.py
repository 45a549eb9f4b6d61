"""The product with a held weight: its operators, its gradient, and the short way round them."""

from typing import Any

import torch
from torch import Tensor

from samebits.errors import UnsupportedError
from samebits.torch import held, ops
from samebits.torch.held import Held


def multiply(x: Tensor, weight: Held, bias: Tensor | None, features: int, exact: bool) -> Tensor:
    """An operator's dispatch takes longer than a decode kernel, so it is only used when needed."""
    if needs_operator(x, bias):
        return linear(x, bias, weight.buffers, weight.kind, features, exact)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Linear.apply(x, bias, weight, exact)  # type: ignore[no-untyped-call]
    return weight.linear(x, bias, exact)


def multiply_grouped(
    x: Tensor, stack: Held, experts: Tensor, bias: Tensor | None, features: int
) -> Tensor:
    """`samebits.grouped_matmul`, for a call that needs no gradient."""
    if needs_operator(x, bias):
        return grouped(x, experts, bias, stack.buffers, stack.kind, features)
    return stack.grouped(x, experts, bias)


def needs_operator(x: Tensor, bias: Tensor | None = None) -> bool:
    if torch.compiler.is_compiling():
        return True
    if torch.autograd.forward_ad._current_level >= 0:
        raise UnsupportedError("a quantized layer has no forward-mode derivative")
    return _is_observed(x, bias)


def _is_observed(x: Tensor, bias: Tensor | None) -> bool:
    """Whether a tracer, a mode or a subclass has to see the call."""
    return bool(
        type(x) is not Tensor
        or torch.overrides.has_torch_function_variadic(x, bias)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        # A frame that the compiler gave up on runs eagerly, but its callees would still be traced.
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )


@torch.library.custom_op("samebits::_linear", mutates_args=())
def linear(
    x: Tensor, bias: Tensor | None, buffers: list[Tensor], kind: int, features: int, exact: bool
) -> Tensor:
    return held.find(buffers, kind).linear(x, bias, exact)


@linear.register_fake
def _(x: Tensor, bias: Any, buffers: Any, kind: int, features: int, exact: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], features))


@linear.register_vmap
def _(info: Any, dims: Any, x: Tensor, bias: Any, *more: Any) -> tuple[Tensor, int]:
    if dims[1] is None:
        return linear(x.movedim(dims[0], 0), bias, *more), 0
    xs = [x] * info.batch_size if dims[0] is None else x.unbind(dims[0])
    pairs = zip(xs, bias.unbind(dims[1]), strict=True)
    return torch.stack([linear(*pair, *more) for pair in pairs]), 0


@torch.library.custom_op("samebits::_linear_input_grad", mutates_args=())
def linear_input_grad(grad: Tensor, buffers: list[Tensor], kind: int, features: int) -> Tensor:
    """One operator, so that no compiler keeps the decoded weight from the forward pass on."""
    return held.find(buffers, kind).input_grad(grad)


@linear_input_grad.register_fake
def _(grad: Tensor, buffers: Any, kind: int, features: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], features))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The buffers are not saved for backward, since an offloading hook would copy them.
    x, bias, ctx.buffers, ctx.kind, *_ = inputs
    ctx.features, ctx.bias_dtype = x.shape[-1], None if bias is None else bias.dtype


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    of_x, of_bias = ctx.needs_input_grad[:2]
    return (
        input_grad(grad, ctx.buffers, ctx.kind, ctx.features) if of_x else None,
        ops.as_rows(grad).sum(0).to(ctx.bias_dtype) if of_bias else None,
        [None] * len(ctx.buffers),
        *(None,) * 3,
    )


linear.register_autograd(_backward, setup_context=_remember)


def input_grad(grad: Tensor, buffers: list[Tensor], kind: int, features: int) -> Tensor:
    if needs_operator(grad) or torch.is_grad_enabled():
        return linear_input_grad(grad, buffers, kind, features)
    return held.find(buffers, kind).input_grad(grad)


class _Linear(torch.autograd.Function):
    """`linear` without the dispatch, for which the GPU would wait even in a step of training."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Held, exact: bool) -> Tensor:
        y = weight.linear(x, bias, exact)
        _remember(ctx, (x, bias, weight.buffers, weight.kind), y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_backward(ctx, grad)[:2], None, None


@torch.library.custom_op("samebits::_grouped", mutates_args=())
def grouped(
    x: Tensor, experts: Tensor, bias: Tensor | None, buffers: list[Tensor], kind: int, features: int
) -> Tensor:
    return held.find(buffers, kind).grouped(x, experts, bias)


@grouped.register_fake
def _(x: Tensor, experts: Tensor, bias: Any, buffers: Any, kind: int, features: int) -> Tensor:
    return x.new_empty((*experts.shape, features))
