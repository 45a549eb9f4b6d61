"""spec/operations/rms_norm.yaml."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.backend.collected import plans
from samebits.reference import floats


@plans("rms_norm")
def rms_norm(x: HostArray, weight: HostArray, eps: float) -> HostArray:
    constants, values = spec.load().constants("rms_norm"), floats.read(x)
    amax = np.abs(values).max(axis=-1, keepdims=True)
    _, exponent = np.frexp(np.maximum(amax, np.float32(constants.amax_floor)))
    s = np.ldexp(np.float32(constants.scaled_amax), 1 - exponent)
    t = values * s
    squares = np.square(np.rint(t).astype(np.int64)).sum(axis=-1, keepdims=True)
    d = squares.astype(np.float32) / np.float32(x.shape[-1]) + (np.float32(eps) * s) * s
    r = np.where(d == 0, floats.ZERO, floats.ONE / np.sqrt(d))
    r = np.where(np.isfinite(amax), r, floats.NAN)
    first, second = (
        floats.floored(f, constants.factor_floor) for f in (t * r, floats.read(weight))
    )
    return floats.write(first * second, x.dtype.name)
