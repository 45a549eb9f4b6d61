"""The ways in which an operand can lie in memory (memory.strides)."""

from collections.abc import Callable
from typing import NamedTuple

from samebits.arrays import Shape
from samebits.arrays.striding import dense_strides


class View(NamedTuple):
    """Strides and an offset in elements, within a buffer that ends at the view's last element."""

    strides: Shape
    offset: int = 0

    def span(self, shape: Shape) -> int:
        if 0 in shape:
            return self.offset
        return self.offset + 1 + sum((n - 1) * s for n, s in zip(shape, self.strides, strict=True))


def _padded_rows(shape: Shape) -> View:
    return View(dense_strides((*shape[:-1], shape[-1] + 3))[: len(shape)])


def _every_second_row(shape: Shape) -> View:
    return View((*(2 * stride for stride in dense_strides(shape)[:-1]), 1))


VIEWS: dict[str, Callable[[Shape], View]] = {
    "dense": lambda shape: View(dense_strides(shape)),
    "offset": lambda shape: View(dense_strides(shape), offset=1),
    "transposed": lambda shape: View(dense_strides(shape[::-1])[::-1]),
    "every_second_row": _every_second_row,
    "every_second_column": lambda shape: View(tuple(2 * s for s in dense_strides(shape))),
    "padded_rows": _padded_rows,
    "expanded": lambda shape: View((0, *dense_strides(shape)[1:])),
}
STRIDED = tuple(name for name in VIEWS if name != "dense")
