"""How a kernel counts the thresholds below a value with one comparison.

[-1, 1] is cut into CELLS cells that hold at most one threshold each. A value's cell is
`rne(value * CELL_SCALE) + CELLS / 2`, which is monotonic in the value, so only the threshold of its
own cell is in doubt.
"""

from typing import NamedTuple

import numpy as np

from samebits import spec
from samebits.errors import UnsupportedError

CELLS = 32
CELL_SCALE = float(CELLS // 2 - 1)


class Cell(NamedTuple):
    threshold: float
    below: int
    """The code of a value at or below the threshold."""
    above: int


def cells(encoder: spec.CodebookEncoder) -> tuple[Cell, ...]:
    """A cell without a threshold has the same code on both sides of 0."""
    scaled = np.array(encoder.thresholds, np.float32) * np.float32(CELL_SCALE)
    homes = (np.rint(scaled).astype(int) + CELLS // 2).tolist()
    if len(set(homes)) < len(homes):
        raise UnsupportedError("two thresholds are too close for the kernels' search")
    order = encoder.order or range(len(homes) + 1)
    found = []
    for cell in range(CELLS):
        count, own = sum(home < cell for home in homes), cell in homes
        found.append(
            Cell(encoder.thresholds[count] if own else 0.0, order[count], order[count + own])
        )
    return tuple(found)
