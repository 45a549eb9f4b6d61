"""quantize with nested scales, as three requests (quantize.nested)."""

from samebits.arrays import Array, Extent, striding
from samebits.backend import Buffers, Request
from samebits.formats.layout import Layout
from samebits.ops.call import Call


def steps(call: Call, x: Extent, layout: Layout) -> list[Request]:
    """Quantize x, center its scales, and quantize those."""
    assert layout.nested is not None
    scales, format = Extent(layout.nested.shape, "float32"), layout.nested.encoding
    return [
        call.request("quantize", {"x": x}, format=layout.encoding.unnested),
        call.request("center", {"scales": scales}, format=format),
        call.request("quantize", {"x": scales}, format=format),
    ]


def quantize(
    call: Call, requests: list[Request], layout: Layout, x: Array, planes: Buffers
) -> None:
    plain, center, of_scales = requests
    stored = {name: planes[field.plane] for name, field in layout.encoding.fields.items()}

    def by_plane(step: Request, code: Array, scale: Array) -> Buffers:
        fields = step.layout.encoding.fields
        return {fields["code"].plane: code, fields["scale"].plane: scale}

    scales, centered = (call.alloc(center.operands[name]) for name in ("scales", "centered"))
    call.run(plain, {"x": x}, by_plane(plain, stored["code"], scales))
    call.run(center, {"scales": scales}, {"centered": centered, "offset": stored["nested_offset"]})
    call.run(
        of_scales,
        {"x": striding.reshape(centered, center.layout.matrix)},
        by_plane(of_scales, stored["scale"], stored["nested_scale"]),
    )
