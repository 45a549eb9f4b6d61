"""Operands of integers, which a caller may give as plain numbers."""

import numbers
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import HostArray
from samebits.errors import DTypeError


def as_array(value: Any, name: str, dtype: str = "int32") -> Any:
    """A number, list, tuple, range or NumPy array of integers becomes an array of `dtype`."""
    if not isinstance(value, numbers.Number | list | tuple | range | np.ndarray):
        return value
    try:
        given = np.asarray(value)
    except ValueError:
        given = np.asarray(None)
    if given.size and (given.dtype.kind not in "iu" or (given.astype(dtype) != given).any()):
        raise DTypeError(f"{name} is {given.dtype}; expected integers that fit an {dtype}")
    return given.astype(dtype, copy=False)


def on_host(value: Any, name: str) -> HostArray | None:
    """The values of an int32 operand, or None if reading them would wait for a device."""
    if value is None:
        return None
    array = arrays.adopt(value, name)
    readable = arrays.place(array).device == arrays.HOST and arrays.dtype(array) == "int32"
    return arrays.to_numpy(array).astype(np.int64) if readable else None
