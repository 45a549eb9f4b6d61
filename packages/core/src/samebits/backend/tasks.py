"""How version 1 of the interface describes work, and the same work as a `Request`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from samebits import arrays
from samebits.arrays import Array, Extent, Place
from samebits.backend.plans import Buffers
from samebits.backend.request import Request
from samebits.formats.layout import Layout
from samebits.formats.slicing import Cut

_Op = Literal["quantize", "center", "dequantize", "prepare", "unprepare", "matmul", "slice_sums"]
# Each cast, with the parameters that a Cast has beyond the operation's attributes.
_CASTS: dict[str, dict[str, int]] = {
    "extend_to_u8": {"from_bits": 4, "to_bits": 8},
    "extend_to_u16": {"to_bits": 16},
    "compact_to_u4": {"from_bits": 8, "to_bits": 4},
    "transpose_u4": {},
    "fuse_scales_and_zeros": {},
    "interleave_output_dims": {},
    "adjust_ue8m0_scale_for_half": {},
    "blockscale_to_groupscale": {},
}
_PARAMS = {"bits": "from_bits", "rows": "rows", "cols": "cols", "block_size": "block_size"}
OPERATIONS = (*get_args(_Op), *_CASTS)
"""The operations that version 1 knows."""


@dataclass(frozen=True)
class Task:
    """One operation, and where it runs. Its buffers are a request's, and a matmul's x is planes."""

    op: _Op
    layout: Layout
    """The layout of the weight, or of the tensor to be quantized. For center, it is the layout that
    the scales are going to have."""
    place: Place
    dtype: str | None = None
    """The dtype of `x` in quantize, and otherwise of `out`."""
    activation: Layout | None = None
    """The layout of the quantized x, in matmul and slice_sums."""
    cut: Cut | None = None
    """For slice_sums, the slices of K that the operands hold."""

    @property
    def multiplies(self) -> bool:
        return self.activation is not None


@dataclass(frozen=True)
class Cast:
    """One function of `samebits.cast`. Its inputs are its array arguments, in order, all dense."""

    name: str
    place: Place
    params: Mapping[str, int]
    """from_bits and to_bits to extend or compact; rows and cols; block_size."""


class BoundMatmul(NamedTuple):
    """A matmul on floats whose every choice has been made. See `Version1.bind_matmul`."""

    workspace_bytes: int
    run: Callable[[Array, Array | None, Array, Array | None], None]
    """Takes x, the bias, out and the workspace, which is None if it has no bytes."""


def from_request(request: Request) -> Task | Cast:
    op: Any = request.op
    if op in _CASTS:
        given = {_PARAMS[name]: v for name, v in request.attributes.items() if name in _PARAMS}
        return Cast(op, request.place, given | _CASTS[op])
    floats = request.operands.get("x" if op == "quantize" else "out")
    dtype = floats.dtype if isinstance(floats, Extent) else None
    activation = request.activation if op in ("matmul", "slice_sums") else None
    return Task(op, request.layout, request.place, dtype, activation, request.cut)


def to_request(work: Task | Cast, inputs: Buffers, outputs: Buffers) -> Request:
    """`Request.of` ignores the attributes that the operation lacks."""
    operands: dict[str, Any]
    if isinstance(work, Cast):
        operands, out = {name: arrays.extent(each) for name, each in inputs.items()}, outputs["out"]
        given = {name: work.params.get(param) for name, param in _PARAMS.items()}
        count = math.prod(out.shape)
        return Request.of(work.name, work.place, operands, **given, count=count, dtype=out.dtype)
    if work.op in ("quantize", "center"):
        name = "x" if work.op == "quantize" else "scales"
        operands = {name: Extent(work.layout.shape, work.dtype or "float32")}
    else:
        operands = {"w": work.layout} | ({"x": work.activation} if work.activation else {})
    if "bias" in inputs:
        operands["bias"] = arrays.extent(inputs["bias"])
    cut = work.cut._asdict() if work.cut else {}
    return Request.of(
        work.op, work.place, operands, format=work.layout.encoding, dtype=work.dtype, **cut
    )
