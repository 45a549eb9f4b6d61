"""Lets a kernel start while the one before it on the stream still runs, from Hopper on.

A decode matmul is three short kernels, and the gaps between them count.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc


@triton.jit
def wait_for_earlier(OVERLAP: tl.constexpr) -> None:
    """A kernel that takes OVERLAP must call this before its first load or store."""
    if OVERLAP:
        gdc.gdc_wait()
        # Any sooner, a kernel two further on would pile up on whichever processors have room.
        gdc.gdc_launch_dependents()


_PREFETCH = tl.constexpr("""{
.reg .pred first;
.reg .b32 thread;
mov.u32 thread, %tid.x;
setp.eq.u32 first, thread, 0;
@first cp.async.bulk.prefetch.L2.global [$1], $2;
mov.u32 $0, 0;
}""")


@triton.jit
def prefetch(pointer: tl.tensor, size: tl.tensor) -> None:
    """Asks for bytes to be in L2, which is safe before the wait. Both are multiples of 16."""
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [pointer.to(tl.int64), size], tl.int32, False, 1)
