"""Questions about how an array lies in memory."""

import math

from samebits import arrays
from samebits.arrays import Array, dtypes


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a tensor: its last dimension is the columns."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(array: Array) -> bool:
    expected = 1
    for size, stride in zip(array.shape[::-1], arrays.strides(array)[::-1], strict=True):
        if size != 1 and stride != expected:
            return 0 in array.shape
        expected *= size
    return True


def reshape(dense: Array, shape: tuple[int, ...]) -> Array:
    if tuple(dense.shape) == shape:
        return dense
    return arrays.view(dense, shape, dense_strides(shape))


def entry(dense: Array, dimensions: int, index: int) -> Array:
    """`dense[i, j, ...]` for the leading `dimensions`, which `index` counts in row-major order."""
    shape = tuple(dense.shape[dimensions:])
    if not dimensions:
        return dense
    return arrays.view(dense, shape, dense_strides(shape), index * math.prod(shape))


def matrix_view(array: Array) -> Array | None:
    """The array as rows by columns, or None if no one stride leads from each row to the next."""
    shape = tuple(array.shape)
    if len(shape) == 2:
        return array
    if is_dense(array):
        return reshape(array, as_matrix(shape))
    *row_strides, column_stride = arrays.strides(array)
    row_stride, rows = 0, 1
    for size, stride in zip(shape[-2::-1], row_strides[::-1], strict=True):
        if rows == 1:
            row_stride = stride
        elif size != 1 and stride != row_stride * rows:
            return None
        rows *= size
    return arrays.view(array, as_matrix(shape), (row_stride, column_stride))


def token_stride(array: Array, dimensions: int) -> int | None:
    """The stride between tokens, each of which is the last `dimensions`, or 0 for a single token.

    It is None if that stride varies, or if a token's own elements have gaps.
    """
    shape, steps = tuple(array.shape), arrays.strides(array)
    if not is_dense(arrays.view(array, shape[-dimensions:], steps[-dimensions:])):
        return None
    tokens = matrix_view(arrays.view(array, (*shape[:-dimensions], 1), (*steps[:-dimensions], 1)))
    return None if tokens is None else arrays.strides(tokens)[0] * (tokens.shape[0] > 1)


def overlaps_itself(array: Array) -> bool:
    """Whether two elements may share an address, as in an expanded array."""
    if 0 in array.shape:
        return False
    reach = 0
    for stride, size in sorted(zip(map(abs, arrays.strides(array)), array.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def may_overlap(first: Array, second: Array) -> bool:
    """Whether the address ranges of two arrays on one device meet."""
    (start, end), (other_start, other_end) = address_range(first), address_range(second)
    return max(start, other_start) < min(end, other_end)


def address_range(array: Array) -> tuple[int, int]:
    start = arrays.address(array)
    if 0 in array.shape:
        return start, start
    itemsize = dtypes.numpy_dtype(arrays.dtype(array)).itemsize
    reaches = [(n - 1) * s for n, s in zip(array.shape, arrays.strides(array), strict=True)]
    low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return start + low * itemsize, start + (high + 1) * itemsize
