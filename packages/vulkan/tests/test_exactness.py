"""The shaders' shortcuts around a rounding or a division, on more values than conformance has."""

import numpy as np
import pytest

import samebits as sb
from samebits import arrays
from samebits.arrays import dtypes
from samebits.backend import Encoding, Extent, Layout, Task
from samebits.formats.codebook import midpoints
from samebits.reference.backend import ReferenceBackend
from samebits_conformance import compare
from samebits_vulkan import VulkanBackend, tuning


def assert_quantizes_like_the_reference(x, format, **params):
    planes = [
        sb.quantize(x, format, backend=name, **params).planes for name in ("vulkan", "reference")
    ]
    assert compare.difference(*planes) is None


def test_quotients_beside_every_halfway_point_of_fp8():
    encoding, random = Encoding.of("fp8_block", {}), np.random.default_rng(0)
    minifloat, count = encoding.format.decoder.minifloat, 2000
    amax = np.ldexp(random.uniform(1, 2, count), random.integers(-99, 127, count)).astype("f4")
    halfway = amax[:, None] / np.float32(minifloat.largest) * midpoints(minifloat.magnitudes)
    # Each matrix of the stack is one block, with a row for each distance in ulps.
    near = halfway.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)[:, None]
    tops = np.broadcast_to(amax[:, None, None], (*near.shape[:2], 1))
    assert_quantizes_like_the_reference(np.concatenate([near.view("f4"), tops], -1), "fp8_block")


@pytest.mark.parametrize(
    ("scale_dtype", "exponents"), [("float16", (-24, 15)), ("bfloat16", (-103, 124))]
)
def test_quotients_beside_every_halfway_point_of_a_range(scale_dtype, exponents):
    random, count = np.random.default_rng(0), 20000
    scales = np.ldexp(random.uniform(1, 2, count), random.integers(*exponents, count))
    scales = scales.astype(dtypes.numpy_dtype(scale_dtype)).astype("f4")[:, None]
    steps = np.arange(16, dtype="f4") - random.integers(0, 16, (count, 1)).astype("f4")
    halfway = (steps[:, 1:] - np.float32(0.5)) * scales
    # Each row is one block, whose ends give it that scale.
    near = [(halfway.view(np.int32) + ulps).view("f4") for ulps in range(-2, 3)]
    x = np.concatenate([*near, steps * scales], axis=1)
    assert_quantizes_like_the_reference(x, "int4_group", scale_dtype=scale_dtype)


def test_every_f16_scale_times_a_code_rounds_to_bf16():
    scales = np.arange(1 << 16, dtype="<u2").view(np.uint8).reshape(-1, 2)
    codes = np.random.default_rng(0).integers(0, 256, (len(scales), 32), np.uint8)
    planes = {"blocks": np.concatenate([scales, codes], axis=1)}
    w = sb.QuantizedTensor.from_planes("q8_0", codes.shape, planes)
    got, wanted = (sb.dequantize(w, dtype="bfloat16", backend=b) for b in ("vulkan", "reference"))
    assert got.tobytes() == wanted.tobytes()


def test_a_mean_of_three_levels_of_workgroups():
    encoding = Encoding.of("nf4", {"block_size": 32, "nested": True})
    count = (tuning.THREADS * tuning.CENTER_RUN_ELEMS) ** 2 + 777
    scales = np.random.default_rng(0).lognormal(0, 3, count).astype(np.float32)
    scales[[5, count // 2]] = np.nan
    layout, results = Layout.of(encoding.nested, (count,)), []
    for backend in (VulkanBackend(), ReferenceBackend()):
        given = sb.to_device(scales, backend=backend)
        task = Task("center", layout, arrays.place(given))
        extents = {"centered": Extent((count,), "float32"), "offset": Extent((1,), "float32")}
        extents |= backend.private_buffers(task)
        outputs = {name: backend.alloc(extent, task.place) for name, extent in extents.items()}
        backend.run(task, {"scales": given}, outputs)
        results.append([sb.to_host(outputs[name]) for name in ("offset", "centered")])
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_every_bf16_gate_of_silu_mul():
    bf16 = dtypes.numpy_dtype("bfloat16")
    gate = np.tile(np.arange(1 << 16, dtype=np.uint16), (16, 1)).view(bf16)
    up = np.random.default_rng(0).standard_normal(gate.shape, np.float32).astype(bf16)
    got, wanted = (sb.nn.silu_mul(gate, up, backend=b) for b in ("vulkan", "reference"))
    assert got.tobytes() == wanted.tobytes()
