"""add and silu_mul, whose results each depend on one element of two operands."""

import math

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_triton import nn_tuning, strides
from samebits_triton.kernels import elementary, floats, overlap
from samebits_triton.launch import Launch

_CONSTANTS = spec.load().constants("silu_mul")
LARGEST_POWER = tl.constexpr(float(_CONSTANTS.largest_power))
FACTOR_FLOOR = tl.constexpr(_CONSTANTS.factor_floor)
FILL = tl.constexpr(spec.load().common_fill("add", "silu_mul"))


@triton.jit
def added(a: tl.tensor, b: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The sum, with subnormals flushed before and after it."""
    if PTX:
        CODE: tl.constexpr = "add.rn.ftz.f32 $0, $1, $2;"
        return tl.inline_asm_elementwise(CODE, "=f,f,f", [a, b], tl.float32, True, 1)
    else:
        return floats.flush(floats.flush(a) + floats.flush(b))


@triton.jit
def add(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    ELEMS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    index = tl.program_id(0).to(tl.int64) * ELEMS + tl.arange(0, ELEMS)
    inside = index < count
    a = floats.upcast(tl.load(a_ptr + index, inside, FILL))
    b = floats.upcast(tl.load(b_ptr + index, inside, FILL))
    y = floats.downcast(added(a, b, PTX), out_ptr.dtype.element_ty, PTX)
    tl.store(out_ptr + index, y, inside)


@plans("add")
def plan_add(request: Request, work: Workspace, launch: Launch) -> None:
    a, b, out = (request.buffers[name] for name in ("a", "b", "out"))
    count = math.prod(out.shape)
    tile = nn_tuning.row_tile(nn_tuning.POINTWISE_TILE, 1, count, launch.interpreted)
    elems = tile.rows * tile.elems
    launch(add, ceil_div(count, elems), a, b, out, count, ELEMS=elems, num_warps=tile.warps)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """silu_mul.value."""
    z = gate * -elementary.LOG2_E
    s = floats.divide_moderate(gate, 1.0 + elementary.exp2(tl.maximum(z, -LARGEST_POWER)), PTX)
    s = tl.minimum(s, tl.abs(gate))  # Only the NaN of an infinite gate changes.
    s = tl.where((z >= LARGEST_POWER) | (tl.abs(s) < FACTOR_FLOOR), 0.0, s)
    return s * elementary.floored(up, FACTOR_FLOOR)


@triton.jit(do_not_specialize=["m"])
def silu_mul(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    program, row_tiles = tl.program_id(0), tl.cdiv(k, ELEMS)
    row = (program // row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (program % row_tiles).to(tl.int64) * ELEMS + tl.arange(0, ELEMS)[None, :]
    inside = (row < m) & (column < k)
    gate = floats.upcast(tl.load(gate_ptr + row * gate_stride + column, inside, FILL))
    up = floats.upcast(tl.load(up_ptr + row * up_stride + column, inside, FILL))

    y = gated(gate, up, PTX)
    tl.store(out_ptr + row * k + column, floats.downcast(y, out_ptr.dtype.element_ty, PTX), inside)


@plans("silu_mul")
def plan_silu_mul(request: Request, work: Workspace, launch: Launch) -> None:
    gate, up, out = (request.buffers[name] for name in ("gate", "up", "out"))
    m, k = striding.as_matrix(out.shape)
    tile = nn_tuning.row_tile(nn_tuning.POINTWISE_TILE, m, k, launch.interpreted)
    launch(
        silu_mul,
        ceil_div(m, tile.rows) * ceil_div(k, tile.elems),
        *(gate, up, out, m, k, *strides.of_rows(gate), *strides.of_rows(up)),
        ROWS=tile.rows,
        ELEMS=tile.elems,
        num_warps=tile.warps,
    )
