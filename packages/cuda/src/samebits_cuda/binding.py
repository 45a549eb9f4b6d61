"""Plans a matmul once, for operands that each later call brings."""

from dataclasses import dataclass

from samebits import arrays
from samebits.arrays import striding
from samebits.backend import Buffers, DeviceArray, Task
from samebits.formats.layout import ceil_div
from samebits_cuda import streaming
from samebits_cuda.kernel import LateAddress, Launch
from samebits_cuda.matmul import Matmul

_X, _BIAS, _OUT, _WORKSPACE = range(4)
"""The order of `BoundMatmul.run`."""
# A bulk copy is quickest from the start of a cache line.
_LINE_BYTES = 128


@DeviceArray.register
@dataclass(frozen=True)
class _Placeholder:
    """All that planning asks of an array."""

    shape: tuple[int, ...]
    dtype: str
    address: LateAddress

    @property
    def strides(self) -> tuple[int, ...]:
        return striding.dense_strides(self.shape)


def plan(quantize: Task, matmul: Matmul, inputs: Buffers) -> tuple[list[Launch], int]:
    """The launches, with late addresses, and the bytes of their workspace."""
    planes = {} if matmul.takes_floats else {f"x.{n}": e for n, e in quantize.layout.planes.items()}
    operands, size = dict(inputs), 0
    for name, extent in {**matmul.workspace, **planes}.items():
        operands[name] = _Placeholder(*extent, LateAddress(_WORKSPACE, size))
        size += ceil_div(extent.nbytes, _LINE_BYTES) * _LINE_BYTES
    for name, operand in (("x", _X), ("bias", _BIAS)):
        if name in inputs:
            operands[name] = _Placeholder(*arrays.extent(inputs[name]), LateAddress(operand, 0))
    operands["out"] = _Placeholder((), "", LateAddress(_OUT, 0))
    if not planes:
        return matmul.launches(operands), size
    own = {
        "x": operands.pop("x"),
        **{name: operands[f"x.{name}"] for name in quantize.layout.planes},
    }
    return [*streaming.quantize(quantize, own), *matmul.launches(operands)], size
