"""Runs the kernels on CPU tensors, in Triton's interpreter.

The public switch, TRITON_INTERPRET, works only if it is set before anything imports Triton, and
then holds for every kernel of the process. This drives the same interpreter for one launch.
"""

import dataclasses
import functools
import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language import core  # noqa: F401  (_patch_lang patches the modules that it sees here)
from triton.runtime import interpreter

# The interpreter patches triton.language while it runs, and keeps the program's id in a global.
_one_at_a_time = threading.Lock()
_block_types: dict[tuple[Any, ...], Any] = {}
_numpy_dtypes: dict[str, Any] = {}
_find_numpy_dtype = interpreter._get_np_dtype


class Interpreter:
    interpreted = True

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        constants |= {"PTX": 0, "OVERLAP": False}
        constants = {name: value for name, value in constants.items() if name in kernel.arg_names}
        function, builder = _rewritten(kernel.fn), interpreter.interpreter_builder
        with _one_at_a_time, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
            patches = interpreter._patch_lang(_call_device_function)
            try:
                # Triton 3.6 reads a loop bound in a way that NumPy 2.4 refuses.
                patches.set_attr(tl.tensor, "__index__", lambda bound: bound.handle.data.item())
                patches.set_attr(triton.JITFunction, "__call__", _call_device_function)
                patches.set_attr(builder, "create_splat", _splat)
                # Every step builds these anew.
                patches.set_attr(builder, "get_block_ty", _block_type)
                patches.set_attr(interpreter, "_get_np_dtype", _numpy_dtype)
                # Only debug mode reads the overflow checks, which take a quarter of the time.
                options = dataclasses.replace(builder.options, sanitize_overflow=False)
                patches.set_attr(builder, "options", options)
                operands = [interpreter._implicit_cvt(arg) for arg in args]
                builder.set_grid_dim(programs, 1, 1)
                for program in range(programs):
                    builder.set_grid_idx(program, 0, 0)
                    function(*operands, **constants)
            finally:
                patches.restore()


def _block_type(scalar: Any, shape: Any) -> Any:
    key = (scalar.name, *map(operator.index, shape))
    if key not in _block_types:
        _block_types[key] = tl.block_type(scalar, shape)
    return _block_types[key]


def _numpy_dtype(kind: Any) -> Any:
    name = kind.scalar.name
    if name not in _numpy_dtypes:
        _numpy_dtypes[name] = _find_numpy_dtype(kind)
    return _numpy_dtypes[name]


def _splat(block_type: Any, scalar: Any) -> Any:
    """Triton's own turns a comparison of integers into integers, which 3.9 refuses as a mask."""
    return interpreter.TensorHandle(np.full(block_type.shape, scalar.data), scalar.dtype.scalar)


def _call_device_function(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(self.fn)(*args, **kwargs)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()
