"""The launches of the casts."""

import math

from samebits import spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_cpu.launch import Cpu, Launch, floats
from samebits_cpu.preamble import Source


def _launch(request: Request, counted: str, *sizes: int) -> list[Launch]:
    """An item is an element of the buffer `counted`."""
    left, right = [*map(request.buffers.get, spec.load().operations[request.op].operands), None][:2]
    arguments = [*floats(left), *floats(right), *floats(request.buffers["out"])]
    arguments += [*sizes, 0, 0][:2]
    items = math.prod(request.buffers[counted].shape)
    return [Launch(Source("casts.c"), request.op, arguments, items, 1)]


@plans("extend_to_u8", "extend_to_u16", "transpose_u4")
def by_attributes(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    names = spec.load().operations[request.op].attributes
    return _launch(request, "out", *(request.attributes[name] for name in names))


@plans("compact_to_u4")
def compact(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    return _launch(request, "out", request.buffers["codes"].nbytes)


@plans("fuse_scales_and_zeros")
def fuse(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    return _launch(request, "scales")


@plans("interleave_output_dims")
def interleave(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    return _launch(request, "a", request.buffers["a"].itemsize)


@plans("adjust_ue8m0_scale_for_half")
def adjust(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    constants = spec.load().constants(request.op)
    return _launch(request, "out", constants.bias_difference, constants.largest_exponent)


@plans("blockscale_to_groupscale")
def repeat(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    return _launch(request, "scales", request.attributes["block_size"])
