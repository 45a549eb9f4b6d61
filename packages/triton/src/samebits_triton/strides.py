"""Which strides the kernels of a model's operations read in place."""

from samebits.backend import Slot


class DeclinedError(Exception):
    """A planner cannot read an operand as it lies, or cannot fuse. Core then finds another way."""


def of_rows(operand: Slot, inner: int = 1) -> tuple[int, ...]:
    """The one stride of the leading dimensions, then those of the `inner` ones but the last.

    A dimension of one element gets the stride 0, which never keeps a load from being vectorized.
    """
    dimensions = list(zip(operand.shape, operand.strides, strict=True))
    if 0 in operand.shape:
        return (0,) * inner
    *middle, last = (stride if size > 1 else None for size, stride in dimensions[-inner:])
    if last not in (1, None):
        raise DeclinedError
    row_stride, rows = 0, 1
    for size, stride in reversed(dimensions[:-inner]):
        if size > 1 and rows == 1:
            row_stride = stride
        elif size > 1 and stride != row_stride * rows:
            raise DeclinedError
        rows *= size
    return row_stride, *(stride or 0 for stride in middle)
