"""The launches of prepare and unprepare."""

import math

from samebits.backend import Buffers, Task
from samebits.formats.layout import ceil_div
from samebits_cuda import sizes, tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, pointer, tiles
from samebits_cuda.preamble import field_type


def _over(kernel: Kernel, count: int, *arguments: int) -> Launch:
    """One thread per item."""
    return Launch(kernel, ceil_div(count, tuning.THREADS), arguments)


def prepare(task: Task, operands: Buffers) -> list[Launch]:
    layout, encoding, (n, k) = task.layout, task.layout.encoding, task.layout.shape
    launches = []
    for name, extent in sizes.tiles(layout).items():
        field, count = encoding.fields[name], math.prod(extent.shape)
        plane, tile = pointer(operands[field.plane]), pointer(operands[f"tile.{name}"])
        if name == "code":
            codes = count // sizes.slab_bytes(encoding) * sizes.TILE_ROWS * sizes.SLAB_ELEMS
            counts = (n, k, layout.row_codes, layout.lines * layout.line_values(name))
            kernel, columns = Kernel.of("prepare_codes", encoding), pointer(operands.get("columns"))
            launches.append(_over(kernel, codes // sizes.OCTET, plane, columns, tile, *counts))
        else:
            tiled, row_values = sizes.has_tiled_fields(layout), ceil_div(k, field.elems or 1)
            kernel = Kernel.of(
                "prepare_field", encoding, Moved=field_type(name), TILED_FIELDS=tiled
            )
            launches.append(_over(kernel, count, plane, tile, n, row_values, count))
    return [*launches, Launch(Kernel.of("fence", None), 1, [0])]


def unprepare(task: Task, operands: Buffers) -> list[Launch]:
    layout, encoding, (n, k) = task.layout, task.layout.encoding, task.layout.shape
    positions, launches = pointer(operands.get("positions")), []
    if "positions" in operands:
        columns = pointer(operands["columns"])
        launches.append(_over(Kernel.of("invert_columns", None), k, columns, positions, k))
    for plane, extent in layout.planes.items():
        names = [name for name in sizes.tiles(layout) if encoding.fields[name].plane == plane]
        if names:
            stored, tiled = cpp_type(extent.dtype), sizes.has_tiled_fields(layout)
            kernel = Kernel.of("unprepare", encoding, Stored=stored, TILED_FIELDS=tiled)
            count = math.prod(extent.shape)
            pointers = (*tiles(operands, names), positions, pointer(operands[plane]))
            launches.append(_over(kernel, count, *pointers, count, n, k, layout.row_codes))
    return launches
