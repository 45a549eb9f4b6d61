"""Element types. samebits names them by strings, whichever library holds the array."""

from typing import Any

import ml_dtypes
import numpy as np

from samebits.errors import DTypeError

FLOATS = ("float32", "float16", "bfloat16")

_NAMES: dict[Any, str] = {}


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def name_of(dtype: Any) -> str:
    """The name of a NumPy or torch dtype. Cached, since NumPy takes microseconds to build one."""
    name = _NAMES.get(dtype)
    if name is None:
        name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
        _NAMES[dtype] = name
    return name


def float_name(dtype: Any, argument: str) -> str:
    """The name of a float dtype that a caller gave as a string, a NumPy dtype or a torch dtype."""
    try:
        name = name_of(np.dtype(dtype) if isinstance(dtype, type) else dtype)
    except TypeError:
        name = repr(dtype)
    if name not in FLOATS:
        raise DTypeError(f"{argument} is {name}; expected one of {', '.join(FLOATS)}")
    return name
