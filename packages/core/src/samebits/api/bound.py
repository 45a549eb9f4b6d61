"""The short way through matmul, for a call that is like an earlier one on the same weight."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits import arrays, strides
from samebits.api import operands
from samebits.api.call import Call
from samebits.arrays import Array, Place
from samebits.backend import Backend, BoundMatmul, Task
from samebits.layout import Extent
from samebits.tensor import PreparedWeight

# Prompts come in any length, and a weight should not keep something for each.
_MOST_KEPT = 64


@dataclass(frozen=True, slots=True)
class Bound:
    backend: Backend
    place: Place
    out: Extent
    workspace: Extent | None
    matmul: BoundMatmul

    def __call__(self, x: Array, bias: Array | None) -> Array:
        alloc = self.backend.alloc
        out = alloc(self.out, self.place)
        self.matmul.run(x, bias, out, self.workspace and alloc(self.workspace, self.place))
        return out


def signature(x: Any, bias: Any, dtype: Any, backend: Any) -> Hashable | None:
    """Equal for calls that pass the same checks and take the same kernels. None if unusual."""
    of_x, of_bias = _of_array(x), bias is None or _of_array(bias)
    try:
        hash((dtype, backend))
    except TypeError:
        return None
    return (of_x, of_bias, dtype, backend) if of_x and of_bias else None


def _of_array(value: Any) -> tuple[Any, ...] | None:
    """All about an array but its content and address, if it is plain, dense and aligned.

    Every eager matmul asks, so this makes as few calls into the array's library as it can.
    """
    kind, torch = type(value), sys.modules.get("torch")
    if torch is not None and kind in (torch.Tensor, torch.nn.Parameter):
        plain = value.layout is torch.strided and not (value.is_nested or value.is_neg())
        if not (plain and torch._C._has_storage(value) and value.is_contiguous()):
            return None
        start, device = value.data_ptr(), value.device
    elif kind is np.ndarray and value.dtype.isnative:
        start, device = arrays.address(value), None
    elif kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        start, device = value.data.ptr, value.data.device_id
    elif isinstance(value, arrays.DeviceArray) and strides.is_dense(value):
        start, device = value.address, (value.place, value.backend)
    else:
        return None
    if start % arrays.ALIGNMENT or (hasattr(value, "flags") and not value.flags.c_contiguous):
        return None
    return kind, device, value.dtype, value.shape


def bind(
    call: Call, tasks: tuple[Task, Task], x: Array, w: PreparedWeight, bias: Array, out: Extent
) -> Bound | None:
    """For operands that have a signature, and have passed every check."""
    moves_columns = w._groups is not None and w._groups.moves_columns
    in_place = all(arrays.place(each) == call.place for each in (x, bias) if each is not None)
    if moves_columns or not in_place or len(w.shape) > 2 or 0 in (*x.shape, *w.shape):
        return None
    inputs = {**w._parts[0], **operands.present(x=strides.matrix_view(x), bias=bias)}
    matmul = call.backend.bind_matmul(*tasks, inputs)
    if matmul is None:
        return None
    workspace = Extent((matmul.workspace_bytes,), "uint8") if matmul.workspace_bytes else None
    return Bound(call.backend, call.place, out, workspace, matmul)


def keep(w: PreparedWeight, key: Hashable, bound: Bound) -> None:
    if len(w._bound) >= _MOST_KEPT:
        w._bound.clear()
    w._bound[key] = bound
