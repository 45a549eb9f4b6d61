"""Reading a table at an index that differs from element to element."""

import triton
import triton.language as tl

SMALL_ENTRIES = tl.constexpr(32)
"""Of a small table, which a kernel builds from constants: one for each thread of a warp."""


@triton.jit
def small_entries(PTX: tl.constexpr) -> tl.tensor:
    """The index of each entry that a thread has to work out. With PTX, that is only its own."""
    if PTX:
        return tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
    else:
        return tl.arange(0, SMALL_ENTRIES)


@triton.jit
def small(table: tl.tensor, index: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`table[index % SMALL_ENTRIES]`, for 32-bit entries made from `small_entries`."""
    if PTX:
        # Not pure, since the threads of a warp must get here together.
        CODE: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        own = table.to(tl.int32, bitcast=True)
        bits = tl.inline_asm_elementwise(CODE, "=r,r,r", [own, index], tl.int32, False, 1)
        return bits.to(table.dtype, bitcast=True)
    else:
        flat = tl.reshape(index & (SMALL_ENTRIES - 1), (index.numel,))
        return tl.reshape(tl.gather(table, flat, 0), index.shape)


@triton.jit
def large(table: tl.tensor, index: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`table[index]`, for int32 in memory. For a load, Triton would move `index` among threads."""
    if PTX:
        CODE: tl.constexpr = "ld.global.nc.b32 $0, [$1];"
        address = (table + index).to(tl.int64)
        return tl.inline_asm_elementwise(CODE, "=r,l", [address], tl.int32, True, 1)
    else:
        return tl.load(table + index)
