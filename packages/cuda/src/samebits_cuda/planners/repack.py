"""The launches of prepare and unprepare."""

import math

from samebits.backend import Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_cuda import sizes, tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, pointer, tiles
from samebits_cuda.preamble import field_type
from samebits_cuda.tuning import Gpu


def _over(kernel: Kernel, count: int, *arguments: int) -> Launch:
    """One thread per item."""
    return Launch(kernel, ceil_div(count, tuning.THREADS), arguments)


@plans("prepare")
def prepare(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers = request.buffers
    layout, encoding, (n, k) = request.layout, request.layout.encoding, request.layout.shape
    launches = []
    for name, extent in sizes.tiles(layout).items():
        field, count = encoding.fields[name], math.prod(extent.shape)
        (kept,) = work.keep({f"tile.{name}": extent}).values()
        plane, tile = pointer(buffers[field.plane]), pointer(kept)
        if name == "code":
            codes = count // sizes.k_tile_bytes(encoding) * sizes.TILE_ROWS * sizes.K_TILE_ELEMS
            counts = (n, k, layout.row_codes, layout.lines * layout.line_values(name))
            kernel, columns = Kernel.of("prepare_codes", encoding), pointer(buffers.get("columns"))
            launches.append(_over(kernel, codes // sizes.OCTET, plane, columns, tile, *counts))
        else:
            tiled, row_values = sizes.has_tiled_fields(layout), ceil_div(k, field.elems or 1)
            kernel = Kernel.of(
                "prepare_field", encoding, Moved=field_type(name), TILED_FIELDS=tiled
            )
            launches.append(_over(kernel, count, plane, tile, n, row_values, count))
    return [*launches, Launch(Kernel.of("fence", None), 1, [0])]


@plans("unprepare")
def unprepare(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers = request.buffers
    layout, encoding, (n, k) = request.layout, request.layout.encoding, request.layout.shape
    positions, launches = 0, []
    if "group" in encoding.fields:
        (positions,) = map(pointer, work.take({"positions": Extent((k,), "int32")}).values())
        columns = pointer(buffers["columns"])
        launches.append(_over(Kernel.of("invert_columns", None), k, columns, positions, k))
    for plane, extent in layout.planes.items():
        names = [name for name in sizes.tiles(layout) if encoding.fields[name].plane == plane]
        if names:
            stored, tiled = cpp_type(extent.dtype), sizes.has_tiled_fields(layout)
            kernel = Kernel.of("unprepare", encoding, Stored=stored, TILED_FIELDS=tiled)
            count = math.prod(extent.shape)
            pointers = (*tiles(buffers, names), positions, pointer(buffers[plane]))
            launches.append(_over(kernel, count, *pointers, count, n, k, layout.row_codes))
    return launches
