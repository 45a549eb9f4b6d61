"""A quantized tensor with leading dimensions, as the matrices that it stacks."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from samebits import arrays
from samebits.arrays import Array, striding
from samebits.errors import ShapeError
from samebits.formats.layout import Layout

Part: TypeAlias = tuple[Layout, dict[str, Array]]


def granule(layout: Layout) -> int:
    """The elements after which every plane starts afresh, where blocks cross rows."""
    if layout.encoding.format.blocks.span != "flat":
        return 1
    return max(field.elems or 1 for field in layout.encoding.fields.values())


def is_separable(layout: Layout) -> bool:
    """Whether there are matrices, and no block lies in two of them."""
    return 0 not in layout.shape[:-2] and math.prod(layout.shape[-2:]) % granule(layout) == 0


def check_entries(layout: Layout) -> None:
    """Raises unless `entry` can take the tensor apart."""
    if len(layout.shape) < 3:
        raise ShapeError(f"shape is {layout.shape}; only a stack of matrices can be indexed")
    if math.prod(layout.shape[-2:]) % granule(layout):
        raise ShapeError(
            f"shape is {layout.shape}; the matrices share scales of {layout.encoding}, so they "
            f"cannot be taken apart unless each has a multiple of {granule(layout)} elements"
        )


def shared_planes(layout: Layout) -> list[str]:
    """The planes that all entries of a stack have in common."""
    one_block = layout.encoding.format.blocks.size == "tensor"
    return [
        name
        for name, plane in layout.encoding.planes.items()
        if plane.per in ("column", "tensor") or (plane.per == "block" and one_block)
    ]


def entry(layout: Layout, planes: Mapping[str, Array], index: int) -> Part:
    """Views of one entry of the first dimension."""
    part, views = Layout.of(layout.encoding, layout.shape[1:]), {}
    shared = shared_planes(layout)
    for name, plane in planes.items():
        if name in shared:
            views[name] = plane
        elif layout.encoding.format.blocks.span == "flat":
            (count,) = part.planes[name].shape
            views[name] = _slice(plane, index * count, (index + 1) * count)
        else:
            one = _slice(plane, index, index + 1)
            views[name] = arrays.view(one, tuple(one.shape[1:]), arrays.strides(one)[1:])
    return part, views


def _slice(array: Array, start: int, stop: int) -> Array:
    if not isinstance(array, arrays.DeviceArray):
        return array[start:stop]
    return array.view((stop - start, *array.shape[1:]), array.strides, start * array.strides[0])


def matrices(layout: Layout, planes: Mapping[str, Array]) -> Iterator[Part]:
    """Views of each matrix, in row-major order. A vector or a matrix yields itself."""
    if len(layout.shape) <= 2:
        yield layout, dict(planes)
    else:
        for index in range(layout.shape[0]):
            yield from matrices(*entry(layout, planes, index))


def weight_layout(layout: Layout) -> Layout:
    """The layout of each matrix that `weights` returns."""
    if len(layout.shape) == 2:
        return layout
    return Layout.of(layout.encoding, layout.shape[-2:] if is_separable(layout) else layout.matrix)


def weights(layout: Layout, dense: Mapping[str, Array]) -> list[dict[str, Array]]:
    """What a backend multiplies: each matrix or, if they share blocks, one of all their rows."""
    if is_separable(layout):
        return [planes for _, planes in matrices(layout, dense)]
    extents = weight_layout(layout).planes
    return [{name: striding.reshape(plane, extents[name].shape) for name, plane in dense.items()}]
