"""The reference behind the backend interface."""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits import spec
from samebits.arrays import HOST
from samebits.backend import Buffers, Device, Request, Workspace
from samebits.backend.collected import CollectedBackend, Run


class ReferenceBackend(CollectedBackend):
    name = "reference"
    _package = "samebits.reference"

    def probe(self) -> Sequence[Device]:
        return [Device(HOST, f"{platform.machine()} CPU", f"NumPy {np.__version__}")]

    def _bind(self, function: Callable[..., Any], request: Request, work: Workspace) -> Run | None:
        return None if request.quantizes_x else functools.partial(_run, function, request)


def _run(function: Callable[..., Any], request: Request, buffers: Buffers) -> None:
    """A function for plain arrays takes its operands and attributes by name, and changes what it
    mutates. The others take the request and the buffers. Each gives `out`, or its results by name.
    """
    operation = spec.load().operations[request.op]
    # Overflow and NaN are part of the spec, not accidents to warn of.
    with np.errstate(all="ignore"):
        if operation.namespace:
            given = {name: buffers.get(name) for name in operation.operands}
            results = function(**given, **request.attributes)
        else:
            results = function(request, buffers)
    if isinstance(results, np.ndarray | np.generic):
        results = {"out": results}
    for name, result in (results or {}).items():
        buffers[name][...] = result.reshape(buffers[name].shape)
