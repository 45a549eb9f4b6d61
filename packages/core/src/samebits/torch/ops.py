"""The operations as `torch.ops.samebits`.

An operator's schema has no room for a QuantizedTensor, so one goes as its planes in the spec's
order, with its format and with its parameters as a JSON object.
"""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

import samebits as sb
from samebits import spec
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.formats.planes import check_plane
from samebits.torch import signatures

for _operation in spec.load().operations.values():
    if _operation.namespace:
        signatures.register(_operation)


def _encoding(format: str, params: str) -> Encoding:
    try:
        parsed = json.loads(params)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise sb.ArgumentError(f"params is {params!r}; expected a JSON object")
    return Encoding.of(format, parsed)


def _weight(
    planes: Sequence[Tensor], shape: Sequence[int], format: str, params: str
) -> sb.QuantizedTensor:
    encoding = _encoding(format, params)
    if len(planes) != len(encoding.planes):
        names = ", ".join(encoding.planes)
        raise sb.ArgumentError(f"planes has {len(planes)} tensors; {encoding} has {names}")
    named = dict(zip(encoding.planes, planes, strict=True))
    if not (planes[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return sb.QuantizedTensor.from_planes(format, shape, named, **encoding.params)
    # from_planes reads zero points to check them, which would end the capture.
    layout = Layout.of(encoding, tuple(shape))
    checked = {name: check_plane(layout, name, plane) for name, plane in named.items()}
    return sb.QuantizedTensor(layout, "float32", checked)


@torch.library.custom_op("samebits::quantize", mutates_args=())
def quantize(
    x: Tensor, format: str, params: str = "{}", backend: str | None = None
) -> list[Tensor]:
    w = sb.quantize(x, format, backend=backend, **_encoding(format, params).params)
    return list(w.planes.values())


@quantize.register_fake
def _(x: Tensor, format: str, params: str = "{}", backend: str | None = None) -> list[Tensor]:
    # A layout is worked out from numbers, so each shape of x is compiled for itself.
    layout = Layout.of(_encoding(format, params), tuple(map(int, x.shape)))
    return [
        x.new_empty(extent.shape, dtype=getattr(torch, extent.dtype))
        for extent in layout.planes.values()
    ]


@torch.library.custom_op("samebits::dequantize", mutates_args=())
def dequantize(
    planes: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    format: str,
    params: str = "{}",
    backend: str | None = None,
) -> Tensor:
    return sb.dequantize(_weight(planes, shape, format, params), dtype, backend=backend)


@dequantize.register_fake
def _(planes: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, *_: object) -> Tensor:
    return planes[0].new_empty(shape, dtype=dtype)


@torch.library.custom_op("samebits::matmul", mutates_args=())
def matmul(
    x: Tensor,
    planes: Sequence[Tensor],
    features: int,
    bias: Tensor | None,
    format: str,
    params: str = "{}",
    backend: str | None = None,
) -> Tensor:
    """The weight is `features` rows, each as long as x's."""
    w = _weight(planes, (features, *x.shape[-1:]), format, params)
    return sb.matmul(x, w, bias, backend=backend)


@matmul.register_fake
def _(x: Tensor, planes: Sequence[Tensor], features: int, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], features))


def as_rows(x: Tensor) -> Tensor:
    """Unlike a reshape with -1, it also takes a last dimension of 0."""
    return x[None].flatten(0, -2)


def autocast(x: Tensor) -> Tensor:
    """x in the dtype that torch's own linear layer would compute in."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
