"""add, silu_mul and rotary, whose results each depend on an element or two."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.backend.collected import plans
from samebits.reference import floats


@plans("add")
def add(a: HostArray, b: HostArray) -> HostArray:
    return floats.write(floats.read(a) + floats.read(b), a.dtype.name)


@plans("silu_mul")
def silu_mul(gate: HostArray, up: HostArray) -> HostArray:
    constants, g = spec.load().constants("silu_mul"), floats.read(gate)
    z, most = -g * np.float32(spec.load().arithmetic.log2_e), np.float32(constants.largest_power)
    s = np.where(z >= most, floats.ZERO, g / (floats.ONE + floats.exp2(np.clip(z, -most, most))))
    first, second = (floats.floored(f, constants.factor_floor) for f in (s, floats.read(up)))
    return floats.write(first * second, gate.dtype.name)


@plans("rotary")
def rotary(x: HostArray, positions: HostArray, table: HostArray, interleaved: bool) -> HostArray:
    floor, pairs, y = spec.load().constants("rotary").factor_floor, table.shape[1], floats.read(x)
    inside = (positions >= 0) & (positions < len(table))
    rows = np.zeros((*positions.shape, 1, pairs, 2), np.float32)
    rows[inside, 0] = floats.floored(table[positions[inside]], floor)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b = (floats.floored(y[..., each], floor) for each in (first, second))
    c, s = rows[..., 0], rows[..., 1]
    y[..., first], y[..., second] = a * c - b * s, b * c + a * s
    return floats.write(np.where(inside[..., None, None], y, floats.NAN), x.dtype.name)
