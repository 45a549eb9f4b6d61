"""Backends as a stranger would write them, in each version of the interface: Q8_0 decoding."""

import numpy as np

from samebits.backend import Backend, Device, Plan


class Outsider(Backend):
    name = "outsider"
    api_version = 1

    def probe(self):
        return [Device("cpu", "a stranger's CPU")]

    def supports(self, task):
        return task.op == "dequantize" and task.layout.encoding.format.name == "q8_0"

    def run(self, task, inputs, outputs):
        blocks, out = inputs["blocks"].reshape(-1, 34), outputs["out"]
        scale = blocks[:, :2].copy().view(np.float16).astype(np.float32)
        with np.errstate(all="ignore"):
            values = np.where(np.isfinite(scale), blocks[:, 2:].view(np.int8) * scale, np.nan)
            out[...] = values.reshape(out.shape).astype(out.dtype)


def plan_dequantize(request):
    if request.layout.encoding.format.name != "q8_0":
        return None
    return Plan(lambda buffers: Outsider().run(None, buffers, buffers))


class Planning(Backend):
    name = "planning"
    api_version = 2

    def __init__(self):
        self.planners = {"dequantize": plan_dequantize}

    def probe(self):
        return [Device("cpu", "a stranger's CPU")]
