"""Element types. samebits names them by strings, whichever library holds the array."""

from typing import Any

import ml_dtypes
import numpy as np

from samebits.errors import DTypeError

FLOATS = ("float32", "float16", "bfloat16")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64))
_BYTE_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
MOVABLE = (*FLOATS, "float64", *_BYTE_FLOATS, *_INTEGERS, "bool")
"""What can be copied between libraries and devices."""

_NAMES: dict[Any, str] = {}


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name) if name in ("bfloat16", *_BYTE_FLOATS) else name)


def name_of(dtype: Any) -> str:
    """The name of a NumPy or torch dtype. Cached, since NumPy takes microseconds to build one."""
    name = _NAMES.get(dtype)
    if name is None:
        name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
        _NAMES[dtype] = name
    return name


def float_name(dtype: Any, argument: str) -> str:
    """The name of a float dtype that a caller gave as a string, a NumPy dtype or a torch dtype."""
    return _checked_name(dtype, argument, FLOATS)


def movable_name(dtype: Any, argument: str) -> str:
    return _checked_name(dtype, argument, MOVABLE)


def _checked_name(dtype: Any, argument: str, allowed: tuple[str, ...]) -> str:
    try:
        name = name_of(np.dtype(dtype) if isinstance(dtype, type) else dtype)
    except TypeError:
        name = repr(dtype)
    if name not in allowed:
        raise DTypeError(f"{argument} is {name}; expected one of {', '.join(allowed)}")
    return name


def f32_bits(value: float) -> int:
    """The bits of an f32 as an int32, for a kernel whose arguments are integers."""
    return int(np.float32(value).view(np.int32))
