"""The suite must catch each of these faults, and for the right reason."""

import numpy as np
import pytest

from samebits import arrays
from samebits.backend import Extent
from samebits.formats.slicing import Cut
from samebits.reference import ReferenceBackend, floats, product
from samebits_conformance import run_case, select


def beyond(array, offset):
    """The element at `offset` from a dense array's first, wherever that is."""
    return arrays.view(array, (1,), (1,), offset)


class UnmaskedScaleStore(ReferenceBackend):
    """Stores scales eight at a time, which sizes that are powers of two never show."""

    def run(self, task, inputs, outputs):
        super().run(task, inputs, outputs)
        size = outputs["absmax"].size if task.op == "quantize" else 0
        for index in range(size, -(-size // 8) * 8):
            beyond(outputs["absmax"], index)[...] = 0


class StoresOnePoisonByte(ReferenceBackend):
    def run(self, task, inputs, outputs):
        super().run(task, inputs, outputs)
        beyond(outputs["codes"], outputs["codes"].size)[...] = 0xFF


class UnmaskedLoadThatSkipsNaN(ReferenceBackend):
    def run(self, task, inputs, outputs):
        super().run(task, inputs, outputs)
        if inputs["x"].size % task.layout.block_elems:
            past = beyond(inputs["x"], inputs["x"].size).astype(np.float32)
            outputs["absmax"][-1:] = np.fmax(outputs["absmax"][-1:], past)


class SwappedNibbles(ReferenceBackend):
    def run(self, task, inputs, outputs):
        super().run(task, inputs, outputs)
        outputs["codes"][...] = outputs["codes"] << 4 | outputs["codes"] >> 4


class IgnoresStrides(ReferenceBackend):
    def run(self, task, inputs, outputs):
        x = inputs["x"]
        super().run(task, {"x": arrays.view(x, x.shape, (x.shape[1], 1))}, outputs)


class AddsIntoTheOutput(ReferenceBackend):
    def run(self, task, inputs, outputs):
        before = outputs["out"].copy()
        super().run(task, inputs, outputs)
        with np.errstate(all="ignore"):
            outputs["out"] += before


class ChangesItsInput(ReferenceBackend):
    def run(self, task, inputs, outputs):
        super().run(task, inputs, outputs)
        inputs["x"][...] = 0


class OverrunsItsWorkspace(ReferenceBackend):
    def private_buffers(self, task):
        return {"scratch": Extent((5,), "float32")} if task.op == "matmul" else {}

    def run(self, task, inputs, outputs):
        super().run(task, inputs, outputs)
        if task.op == "matmul":
            beyond(outputs["scratch"], 5)[...] = 0


class OverrunsItsPreparedWeight(ReferenceBackend):
    def supports(self, task):
        return True

    def private_buffers(self, task):
        return task.layout.planes if task.op == "prepare" else {}

    def run(self, task, inputs, outputs):
        for name, plane in outputs.items():
            plane[...] = inputs[name]
        if task.op == "prepare":
            beyond(outputs["codes"], outputs["codes"].size)[...] = 0


class BiasOncePerSplit(ReferenceBackend):
    def run(self, task, inputs, outputs):
        if "bias" in inputs:
            inputs = {**inputs, "bias": inputs["bias"] * inputs["bias"].dtype.type(4)}
        super().run(task, inputs, outputs)


class BiasOncePerSplitInOneVariant(ReferenceBackend):
    def variants(self):
        return {"split": BiasOncePerSplit()}


class DamagesItsWeight(ReferenceBackend):
    def run(self, task, inputs, outputs):
        super().run(task, inputs, outputs)
        if task.op == "matmul":
            inputs["blocks"][...] = 0


class DropsTheTailOfACast(ReferenceBackend):
    def run_cast(self, cast, inputs, outputs):
        whole = outputs["out"].size // 8 * 8
        super().run_cast(cast, inputs, {"out": outputs["out"][:whole]})


def patched(module, name, replacement):
    class Patched(ReferenceBackend):
        def run(self, task, inputs, outputs):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(module, name, replacement)
                super().run(task, inputs, outputs)

    return Patched


def fused_slice_sum(terms, start, stop):
    total = np.zeros(terms.shape, np.float32)
    for dot, factor, correction in terms.between(start, stop):
        total = (total + (dot.astype(np.float64) * factor - correction)).astype(np.float32)
    return total


def summed_in_f32(layout, weight, x):
    qw, qx = (side["code"].reshape(-1, layout.shape[1]).astype(np.float32) for side in (weight, x))
    acc = sum(qx[:, k : k + 64] @ qw[:, k : k + 64].T for k in range(0, layout.shape[1], 64))
    return weight["scale"].T * (x["scale"] * (acc * np.float32(layout.encoding.product_factor)))


FloatAccumulator = patched(product, "_whole_row", summed_in_f32)
FusedMultiplyAdd = patched(product, "slice_sum", fused_slice_sum)
OneSlice = patched(Cut, "edges", property(lambda cut: [0, cut.k]))
NoFactorFloor = patched(floats, "read_factor", lambda factor: factor)
KeepsSubnormals = patched(floats, "flush", lambda values: values.copy())


@pytest.mark.parametrize(
    ("broken", "pattern", "symptom"),
    [
        (UnmaskedScaleStore, "quantize:nf4:tail:*", "sentinels after absmax of quantize"),
        (StoresOnePoisonByte, "quantize:nf4:values:*", "sentinels after codes of quantize"),
        (UnmaskedLoadThatSkipsNaN, "quantize:nf4:hazard:short_last_block", "absmax differs in 1"),
        (SwappedNibbles, "quantize:fp4:values:*", "codes differs"),
        (IgnoresStrides, "quantize:q8_0:strides:*transposed", "blocks differs"),
        (AddsIntoTheOutput, "dequantize:q4_k:codes:*", "out differs"),
        (ChangesItsInput, "quantize:q8_act:values:*", "the input x were overwritten"),
        (OverrunsItsWorkspace, "matmul:q8_0:shape:*", "sentinels after scratch of matmul"),
        (OverrunsItsPreparedWeight, "prepare:nf4:tail:*", "sentinels after codes of prepare"),
        (BiasOncePerSplit, "matmul:int8_rowwise:hazard:bias_once", "(260.0), expected"),
        (BiasOncePerSplitInOneVariant, "matmul:nf4:hazard:bias_once", "(variant split)"),
        *(
            (broken, f"matmul:{format}:{family}:*", "out differs")
            for format in ("nf4", "fp4", "int4_group", "q8_0", "q4_k")
            for broken, family in ((FusedMultiplyAdd, "shape"), (OneSlice, "slices"))
        ),
        (FloatAccumulator, "matmul:int8_*:large_sums:*", "out differs"),
        (DamagesItsWeight, "matmul:q8_0:widths:*", "the input blocks were overwritten"),
        (DropsTheTailOfACast, "cast:extend_to_u8:tail:*", "out differs"),
        (NoFactorFloor, "matmul:nf4:extremes:*", "out differs"),
        (NoFactorFloor, "matmul:int8_tensorwise:extremes:*", "out differs"),
        (KeepsSubnormals, "matmul:q8_0:hazard:subnormal_bias", "out differs"),
        (KeepsSubnormals, "quantize:fp4:hazard:tiny_negative", "codes differs"),
    ],
)
def test_the_fault_is_caught(broken, pattern, symptom):
    cases = select([pattern])
    assert {run_case(case, ReferenceBackend()).status for case in cases} == {"passed"}
    outcomes = [run_case(case, broken()) for case in cases]
    failures = [outcome.detail for outcome in outcomes if outcome.status == "failed"]
    assert failures
    assert all(symptom in detail for detail in failures)
