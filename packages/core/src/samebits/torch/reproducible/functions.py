"""The operations of `samebits.nn` on tensors, each with the gradient of its float formula."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.torch import held, ops, product, signatures


def kernel(name: str, backend: str | None, *tensors: Tensor, **attributes: Any) -> Tensor:
    """A backend that cannot reach the tensors' device gets them through the host."""
    device = tensors[0].device
    if not _reaches(backend, device):
        tensors = tuple(each.cpu() for each in tensors)
    if product.needs_operator(tensors[0]):
        result: Tensor = getattr(torch.ops.samebits, name)(*tensors, **attributes, backend=backend)
    else:
        result = signatures.RUNNERS[name](*tensors, **attributes, backend=backend)
    return result.to(device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reaches(backend: str | None, device: torch.device) -> bool:
    return held.runs_on(backend, device)


class _WithFormula(torch.autograd.Function):
    """Keeps only the operands, and works the formula out again for its gradient."""

    @staticmethod
    def forward(ctx: Any, exact: Any, formula: Any, *operands: Tensor) -> Any:
        ctx.formula = formula
        ctx.save_for_backward(*operands)
        return exact(*operands)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        needed = ctx.needs_input_grad[2:]
        pairs = zip(ctx.saved_tensors, needed, strict=True)
        operands = [each.detach().requires_grad_(varies) for each, varies in pairs]
        with torch.enable_grad():
            y = ctx.formula(*operands)
        grads = iter(torch.autograd.grad(y, [x for x in operands if x.requires_grad], grad))
        return None, None, *(next(grads) if varies else None for varies in needed)


def with_formula(
    exact: Callable[..., Tensor], formula: Callable[..., Tensor], *operands: Tensor
) -> Tensor:
    """The value of `exact`, with the gradient of `formula`."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        return _WithFormula.apply(exact, formula, *operands)  # type: ignore[no-untyped-call]
    return exact(*operands)


def log_softmax(x: Tensor, *, backend: str | None = None) -> Tensor:
    """`samebits.nn.log_softmax` with a gradient: the f32 log-probabilities of `sb.Model`."""
    exact = functools.partial(kernel, "log_softmax", backend)
    return with_formula(exact, lambda x: x.log_softmax(-1, dtype=torch.float32), x)


def rms_norm(x: Tensor, weight: Tensor, eps: float, backend: str | None) -> Tensor:
    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    return with_formula(functools.partial(kernel, "rms_norm", backend, eps=eps), formula, x, weight)


def silu_mul(gate: Tensor, up: Tensor, backend: str | None) -> Tensor:
    exact = functools.partial(kernel, "silu_mul", backend)
    return with_formula(exact, lambda gate, up: functional.silu(gate) * up, gate, up)


def rotary(x: Tensor, positions: Tensor, table: Tensor, backend: str | None) -> Tensor:
    def formula(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        (a, b), (cos, sin) = x.chunk(2, -1), table[positions, None].to(x.dtype).unbind(-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return with_formula(functools.partial(kernel, "rotary", backend), formula, x, positions, table)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backend: str | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return kernel("linear", backend, x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), (of_x, of_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            grad @ weight.to(grad.dtype) if of_x else None,
            (ops.as_rows(grad).T @ ops.as_rows(x)).to(weight.dtype) if of_weight else None,
            None,
        )


def linear(x: Tensor, weight: Tensor, backend: str | None) -> Tensor:
    return _Linear.apply(x, weight, backend)  # type: ignore[no-untyped-call]
