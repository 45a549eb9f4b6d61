"""A trainable linear layer that does two of its three products in int8 (Wortsman et al., 2023)."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from samebits.errors import ArgumentError
from samebits.torch import ops

_DEFAULT = "int8_tensorwise"
_FORMATS = ("int8_rowwise", _DEFAULT)


def _product(x: Tensor, w: Tensor, bias: Tensor | None, format: str, backend: str | None) -> Tensor:
    planes = ops.quantize(w.detach(), format, "{}", backend)
    return ops.matmul(x, planes, len(w), bias, format, "{}", backend)


class _SwitchBack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, format: str, backend: str | None
    ) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.format, ctx.backend = format, backend
        return _product(x, w, bias, format, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, w), (of_x, of_w, of_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        rows = ops.as_rows(grad)
        return (
            _product(grad, w.T, None, ctx.format, ctx.backend) if of_x else None,
            # This sum runs over all tokens, and int8's error grows with its length.
            rows.T @ ops.as_rows(x) if of_w else None,
            rows.sum(0) if of_bias else None,
            None,
            None,
        )


class SwitchBackLinear(nn.Linear):
    """`nn.Linear` with int8 for the result and the input's gradient. The weight stays float."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = _DEFAULT,
        backend: str | None = None,
    ) -> None:
        if format not in _FORMATS:
            raise ArgumentError(f"format is {format!r}; expected one of {', '.join(_FORMATS)}")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.format, self._backend = format, backend

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, format: str = _DEFAULT, *, backend: str | None = None
    ) -> Self:
        """Shares a float layer's weight and bias, so an optimizer that has them keeps working."""
        if not isinstance(getattr(linear, "weight", None), nn.Parameter):
            raise ArgumentError(f"linear is {linear}; expected a layer with a float weight")
        sizes = linear.in_features, linear.out_features
        layer = cls(*sizes, False, "meta", format=format, backend=backend)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        x = ops.autocast(input)
        return _SwitchBack.apply(x, self.weight, self.bias, self.format, self._backend)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format}"
