"""A layer's prepared weight, and the operators that multiply by it.

Its buffers are private to a backend, and on Vulkan are no tensors. So a graph names it by a number.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import samebits as sb
from samebits import arrays, registry

_by_handle: "weakref.WeakValueDictionary[int, Held]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class Held:
    """It never changes, so a compiled graph cannot meet other buffers under the same handle."""

    def __init__(self, w: sb.QuantizedTensor, backend: str | None, device: torch.device) -> None:
        if device.type == "meta":
            raise sb.DeviceError("device is meta; a quantized layer always has its values")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device, self._direct = device, runs_on(backend, device)
        where = device if self._direct else torch.device("cpu")
        self.prepared = sb.prepare(with_tensors(w, where), backend=backend)
        self.handle = next(_handles)
        _by_handle[self.handle] = self

    def stored(self) -> sb.QuantizedTensor:
        return with_tensors(sb.unprepare(self.prepared), self.device)

    def matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._direct:
            return sb.matmul(x, self.prepared, bias)
        return sb.matmul(x.cpu(), self.prepared, bias if bias is None else bias.cpu()).to(x.device)

    def floats(self, dtype: torch.dtype) -> Tensor:
        return as_tensor(sb.dequantize(self.prepared, dtype)).to(self.device)


def runs_on(backend: str | None, device: torch.device) -> bool:
    """Whether the backend takes tensors of this device. Every backend takes the host's."""
    if backend is None or device.type == "cpu":
        return True
    return any(str(device) == found.id for found in registry.devices(registry.get_backend(backend)))


def as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    return arrays.from_numpy(arrays.to_numpy(array), "torch")


def with_tensors(w: sb.QuantizedTensor, device: torch.device) -> sb.QuantizedTensor:
    planes = {name: as_tensor(plane).to(device) for name, plane in w.planes.items()}
    return sb.QuantizedTensor(w.layout, w.dtype, planes, w._groups)


def _find(handle: int, operand: Tensor) -> Held:
    held = _by_handle.get(handle)
    if held is None:
        raise sb.ArgumentError("the layer of this graph has since been moved, loaded or deleted")
    if operand.device != held.device:
        raise sb.DeviceError(f"x is on {operand.device}, and the layer on {held.device}")
    return held


def _without_autocast(function: Callable[..., Tensor], first: Tensor, *more: Any) -> Tensor:
    """An operator's dtype must be that of its fake."""
    with torch.autocast(first.device.type, enabled=False):
        return function(first, *more)


@torch.library.custom_op("samebits::linear", mutates_args=())
def linear(x: Tensor, bias: Tensor | None, handle: int, features: int, exact: bool) -> Tensor:
    held = _find(handle, x)
    if exact:
        return held.matmul(x, bias)
    bias = bias if bias is None else bias.to(x.dtype)
    return _without_autocast(torch.nn.functional.linear, x, held.floats(x.dtype), bias)


@linear.register_fake
def _(x: Tensor, bias: Tensor | None, handle: int, features: int, exact: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], features))


@torch.library.custom_op("samebits::linear_input_grad", mutates_args=())
def linear_input_grad(grad: Tensor, handle: int, features: int) -> Tensor:
    """One operator, so that no compiler keeps the decoded weight from the forward pass on."""
    return _without_autocast(torch.matmul, grad, _find(handle, grad).floats(grad.dtype))


@linear_input_grad.register_fake
def _(grad: Tensor, handle: int, features: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], features))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, ctx.handle, *_ = inputs
    ctx.features, ctx.bias_dtype = x.shape[-1], None if bias is None else bias.dtype
    ctx.held = _by_handle.get(ctx.handle)  # The backward pass may outlive the layer.


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_x, of_bias = ctx.needs_input_grad[:2]
    return (
        linear_input_grad(grad, ctx.handle, ctx.features) if of_x else None,
        grad.reshape(-1, grad.shape[-1]).sum(0).to(ctx.bias_dtype) if of_bias else None,
        *(None,) * 3,
    )


linear.register_autograd(_backward, setup_context=_remember)
