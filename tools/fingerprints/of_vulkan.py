"""A Vulkan launch as text. SPIR-V has no comments, and no code that is not reached."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from samebits.backend import Extent, Request, Slot, Workspace
from samebits_vulkan import lookups
from samebits_vulkan.capabilities import Capabilities, MatrixShape
from samebits_vulkan.kernel import Kernel

PACKAGE = "samebits_vulkan.planners"
DEVICE = Capabilities(2**32 - 1, 49152, False, True, MatrixShape(16, 16, 32, 32, 32))


def launches(function: Callable[..., Any], request: Request, work: Workspace) -> list[str] | None:
    if content := lookups.of(request):
        lookup = Slot.dense("lookup", Extent((len(content),), "uint8"))
        request = request.with_buffers({"lookup": lookup})
    if (planned := function(request, work, DEVICE)) is None:
        return None
    texts = (repr((_code(e.kernel), e.groups, e.bound(), e.push_words([]))) for e in planned)
    return [content.hex(), *texts]


@functools.cache
def _code(kernel: Kernel) -> str:
    return hashlib.sha256(kernel.shader.binary() + repr(kernel.constants).encode()).hexdigest()
