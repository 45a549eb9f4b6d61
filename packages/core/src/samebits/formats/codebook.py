"""How a kernel counts the thresholds below a value with one lookup.

The values are cut into cells that hold at most one threshold each. A value's cell is monotonic in
the value, so only the threshold of its own cell is in doubt.

The family codebook has CELLS equal cells over [-1, 1]: `rne(value * CELL_SCALE) + CELLS / 2`. The
thresholds of the family nearest crowd around zero, so there a cell is the top bits of a magnitude.
"""

import functools
from typing import NamedTuple

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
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


def midpoints(table: tuple[float, ...]) -> HostArray:
    """The thresholds between ascending levels. After an odd code one is an f32 lower, so that a tie
    goes to the even code."""
    levels = np.array(table, np.float32)
    found: HostArray = (levels[:-1] + levels[1:]) * np.float32(0.5)
    found[1::2] = np.nextafter(found[1::2], np.float32(-1))
    return found


class Ranks(NamedTuple):
    """For the bits b of a magnitude, clamped to the cells, the steps from the code of zero are

        (entries[(b >> shift) - first] + b) >> shift        in 32 bits.

    Each entry is biased so that adding b carries exactly when b is past the cell's threshold.
    """

    shift: int
    first: int
    entries: tuple[int, ...]


@functools.cache
def ranks(table: tuple[float, ...]) -> Ranks:
    """Negative values take as many steps down, as far as code 0."""
    thresholds, zero = midpoints(table), table.index(0.0)
    # The first magnitude of each step.
    up, down = thresholds[zero:].view(np.int32) + 1, (-thresholds[:zero][::-1]).view(np.int32)
    if len(down) > len(up) or (up[: len(down)] != down).any():
        raise UnsupportedError("the kernels' search needs thresholds that mirror around zero")
    shift = next(s for s in range(23, -1, -1) if len(set(up - 1 >> s)) == len(up))
    first, last = (int(up[0]) - 1 >> shift), int(np.float32(1).view(np.int32)) >> shift
    starts = np.arange(first, last + 1) << shift
    steps = np.searchsorted(up, starts, side="right")
    ahead = np.append(up, 2**31)[steps] - starts
    entries = (steps << shift) + np.maximum((1 << shift) - ahead, 0) - starts
    return Ranks(shift, first, tuple(entries.tolist()))
