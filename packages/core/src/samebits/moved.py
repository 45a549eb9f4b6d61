"""Keeps the first release's names of modules. Backends import them, and pickles hold them."""

import importlib
import sys

_MOVED = {
    "dtypes": "arrays.dtypes",
    "strides": "arrays.striding",
    "registry": "backend.registry",
    "tensor": "ops.tensor",
    "cutting": "ops.cutting",
    "files.report": "files.inspect.report",
    **{
        name: f"formats.{name}"
        for name in (
            *("codebook", "constants", "encoding", "geometry", "groups"),
            *("layout", "planes", "slicing", "stacks"),
        )
    },
}


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        parent, _, name = f"samebits.{old}".rpartition(".")
        module = sys.modules[f"samebits.{old}"] = importlib.import_module(f"samebits.{new}")
        setattr(sys.modules[parent], name, module)
