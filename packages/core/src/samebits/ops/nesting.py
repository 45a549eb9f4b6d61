"""quantize with nested scales, as three tasks (quantize.nested)."""

import dataclasses

from samebits.arrays import Array, Extent, striding
from samebits.backend import Buffers, Task
from samebits.formats.layout import Layout
from samebits.ops.call import Call


def steps(task: Task) -> list[Task]:
    """Quantize x, center its scales, and quantize those."""
    layout, nested = task.layout, task.layout.nested
    assert nested is not None
    return [
        dataclasses.replace(task, layout=Layout.of(layout.encoding.unnested, layout.shape)),
        Task("center", nested, task.place),
        Task("quantize", nested, task.place, "float32"),
    ]


def quantize(call: Call, task: Task, x: Array, planes: Buffers) -> None:
    plain, center, of_scales = steps(task)
    stored = {name: planes[field.plane] for name, field in task.layout.encoding.fields.items()}

    def by_plane(step: Task, code: Array, scale: Array) -> Buffers:
        fields = step.layout.encoding.fields
        return {fields["code"].plane: code, fields["scale"].plane: scale}

    scales, centered = (call.alloc(Extent(center.layout.shape, "float32")) for _ in range(2))
    call.run(plain, {"x": x}, by_plane(plain, stored["code"], scales))
    call.run(center, {"scales": scales}, {"centered": centered, "offset": stored["nested_offset"]})
    call.run(
        of_scales,
        {"x": striding.reshape(centered, center.layout.matrix)},
        by_plane(of_scales, stored["scale"], stored["nested_scale"]),
    )
