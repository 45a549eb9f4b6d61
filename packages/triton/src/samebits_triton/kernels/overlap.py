"""Lets a kernel start while the one before it on the stream still runs, from Hopper on.

A decode matmul is three short kernels, and the gaps between them count.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc


@triton.jit
def wait_for_earlier(OVERLAP: tl.constexpr, START_NEXT: tl.constexpr = True) -> None:
    """A kernel that takes OVERLAP must call this before its first load or store.

    Without START_NEXT, the next kernel starts only as this one ends.
    """
    if OVERLAP:
        gdc.gdc_wait()
    if OVERLAP and START_NEXT:
        # Any sooner, a kernel two further on would pile up on whichever SMs have room.
        gdc.gdc_launch_dependents()
