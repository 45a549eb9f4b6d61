"""spec/operations/linear.yaml."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray, striding
from samebits.backend.collected import plans
from samebits.reference import floats


@plans("linear")
def linear(x: HostArray, weight: HostArray) -> HostArray:
    constants = spec.load().constants("linear")
    rows, w = (floats.floored(floats.read(each), constants.factor_floor) for each in (x, weight))
    rows = rows.reshape(striding.as_matrix(x.shape))
    sums = np.zeros((len(rows), len(w), constants.lanes), np.float32)
    for first in range(0, w.shape[1], constants.lanes):
        columns = slice(first, first + constants.lanes)
        products = rows[:, None, columns] * w[:, columns]
        sums[..., : products.shape[2]] += products
    while (half := sums.shape[2] // 2) > 0:
        sums = sums[..., :half] + sums[..., half:]
    return floats.write(sums, x.dtype.name)
