"""The launches of the casts."""

import math

from samebits import arrays, spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_cuda import tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, pointer
from samebits_cuda.tuning import Gpu

_VECTOR_BYTES = 16
_WORD_NIBBLES = 8


@plans(
    "extend_to_u8",
    "extend_to_u16",
    "compact_to_u4",
    "fuse_scales_and_zeros",
    "interleave_output_dims",
    "adjust_ue8m0_scale_for_half",
    "blockscale_to_groupscale",
)
def map_items(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers = request.buffers
    first, second, *_ = *(array for name, array in buffers.items() if name != "out"), None
    out = buffers["out"]
    sizes = [0 if array is None else arrays.extent(array).nbytes for array in (first, second, out)]
    piece = _VECTOR_BYTES // 2 if request.op == "compact_to_u4" else _VECTOR_BYTES
    blocks = ceil_div(sizes[-1], piece * tuning.CAST_CHUNKS * tuning.THREADS)
    geometry = {"CHUNKS": tuning.CAST_CHUNKS, "PIECE_BYTES": piece}
    if request.op == "blockscale_to_groupscale":
        source, result = cpp_type(arrays.dtype(first)), cpp_type(arrays.dtype(out))
        kernel = Kernel.of("repeat_scales", None, X=source, Out=result, **geometry)
        counts = (request.attributes["block_size"], math.prod(out.shape))
        return [Launch(kernel, blocks, (pointer(first), pointer(out), *counts))]
    kernel = Kernel.of("cast", None, CAST=_struct(request), **geometry)
    return [Launch(kernel, blocks, (pointer(first), pointer(second), pointer(out), *sizes))]


def _struct(request: Request) -> str:
    """The type in kernels/cast.cu that does the work."""
    buffers = request.buffers
    if request.op == "interleave_output_dims":
        return f"Interleave<{8 * buffers['a'].itemsize}>"
    if request.op == "fuse_scales_and_zeros":
        zeros = arrays.dtype(buffers["zeros"]) if "zeros" in buffers else "float16"
        return f"FuseScalesAndZeros<{cpp_type(zeros)}>"
    if request.op == "adjust_ue8m0_scale_for_half":
        constants = spec.load().ue8m0
        return f"AdjustExponents<{constants.bias_difference}, {constants.largest_exponent}>"
    if request.op == "compact_to_u4":
        return "Resize<8, 4>"
    return f"Resize<{request.attributes.get('bits', 4)}, {8 * buffers['out'].itemsize}>"


@plans("transpose_u4")
def transpose(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers = request.buffers
    rows, columns, tile = (
        request.attributes["rows"],
        request.attributes["cols"],
        tuning.TRANSPOSE_TILE,
    )
    source, out = pointer(buffers["packed"]), pointer(buffers["out"])
    words = (rows | columns) % _WORD_NIBBLES == 0 and (source | out) % 4 == 0
    if words:
        blocks = ceil_div(rows, tile) * ceil_div(columns, tile)
    else:
        blocks = ceil_div(rows * columns, 2 * tuning.THREADS)
    kernel = Kernel.of("transpose_u4", None, WORDS=words, TILE=tile)
    return [Launch(kernel, blocks, (source, out, rows, columns))]
