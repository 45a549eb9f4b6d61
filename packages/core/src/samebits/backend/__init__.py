"""The public interface of a backend. docs/backends.md is its guide.

Core checks every call against its operation's signature, asks the backend for a plan, and gets
every buffer from `Backend.alloc`. A plan only runs kernels, on buffers that are on its device.
"""

from samebits.arrays import Array, DeviceArray, Extent, Place
from samebits.backend.interface import API_VERSION, Backend, Device
from samebits.backend.plans import Buffers, Plan, Planner
from samebits.backend.request import Request
from samebits.backend.slots import LateAddress, Slot, Workspace
from samebits.backend.tasks import BoundMatmul, Cast, Task
from samebits.folding.tiling import Tiling
from samebits.formats.encoding import Encoding, Field
from samebits.formats.layout import Layout
from samebits.formats.slicing import Cut

__all__ = [
    "API_VERSION",
    "Array",
    "Backend",
    "BoundMatmul",
    "Buffers",
    "Cast",
    "Cut",
    "Device",
    "DeviceArray",
    "Encoding",
    "Extent",
    "Field",
    "LateAddress",
    "Layout",
    "Place",
    "Plan",
    "Planner",
    "Request",
    "Slot",
    "Task",
    "Tiling",
    "Workspace",
]
