"""The reference behind the backend interface."""

import platform
from collections.abc import Sequence

import numpy as np

from samebits.arrays import HOST
from samebits.backend import Backend, Buffers, Cast, Device, Task
from samebits.reference import casts, center, decode, encode, fields, product


class ReferenceBackend(Backend):
    name = "reference"
    api_version = 1

    def probe(self) -> Sequence[Device]:
        return [Device(HOST, f"{platform.machine()} CPU", f"NumPy {np.__version__}")]

    def supports(self, task: Task) -> bool:
        return task.op in ("quantize", "center", "dequantize", "matmul", "slice_sums")

    def supports_cast(self, cast: Cast) -> bool:
        return True

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        out = outputs["out"]
        with np.errstate(all="ignore"):
            out[...] = casts.run(cast, inputs, out).reshape(out.shape)

    def run(self, task: Task, inputs: Buffers, outputs: Buffers) -> None:
        # Overflow and NaN are part of the spec, not accidents to warn of.
        with np.errstate(all="ignore"):
            if task.op == "quantize":
                results = fields.pack(task.layout, encode.encode(task.layout, inputs["x"]))
            elif task.op == "center":
                results = center.center(task.layout, inputs["scales"])
            elif task.op == "dequantize":
                results = {"out": decode.decode(task, inputs)}
            elif task.op == "slice_sums":
                results = {"out": product.slice_sums(task, inputs)}
            else:
                results = {"out": product.matmul(task, inputs)}
        for name, result in results.items():
            outputs[name][...] = result.reshape(outputs[name].shape)
