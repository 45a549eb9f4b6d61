"""Seeded property tests: any shape, strides and bit patterns give the reference's bytes.

Each access is also checked against the extents of the kernel's buffers. That finds a stray load
whose value is thrown away, which sentinels cannot show.
"""

import contextlib
import dataclasses

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from triton.runtime import interpreter

import samebits as sb
from samebits import spec
from samebits.arrays import dtypes, striding
from samebits.backend import LateAddress
from samebits_conformance import execute, runner, select, views
from samebits_conformance.case import Problem
from samebits_conformance.cases import building
from samebits_conformance.guard import GuardedBackend
from samebits_conformance.source import Source
from samebits_triton import TritonBackend, nn_tuning, replay, tables
from samebits_triton.interpreter import Interpreter

FORMATS = spec.load().formats.values()
seeded = hypothesis.settings(
    derandomize=True,
    max_examples=30,
    phases=[hypothesis.Phase.generate],
    deadline=None,
    database=None,
)


@contextlib.contextmanager
def bounds_checked(request, buffers):
    results = request.layout.planes if request.op in ("quantize", "unprepare") else request.operands
    operation = spec.load().operations[request.op]
    written = {*results} - {*operation.operands} | buffers.keys() - request.buffers.keys()
    written |= {*operation.mutates}
    if request.op == "prepare":
        written = {name for name in buffers if name.startswith("tile.")}
    writable = [striding.address_range(buffers[name]) for name in written & buffers.keys()]
    inputs, own = buffers.values(), ()
    if not operation.namespace and request.op != "page_keys":
        own = (table(request.layout.encoding, "cpu") for table in (tables.levels, tables.ranks))
    readable = writable + [striding.address_range(a) for a in (*inputs, *own) if a is not None]
    builder = type(interpreter.interpreter_builder)

    def checked(name, ranges, mask_position):
        original = getattr(builder, name)

        def access(self, pointers, *rest, **options):
            mask = rest[mask_position].data.astype(bool)
            first = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
            end = first + pointers.get_element_ty().primitive_bitwidth // 8
            inside = np.any([(first >= low) & (end <= high) for low, high in ranges], axis=0)
            assert inside.all(), f"{name} of {request.op} leaves its buffers"
            return original(self, pointers, *rest, **options)

        return access

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_masked_load", checked("create_masked_load", readable, 0))
        patch.setattr(builder, "create_masked_store", checked("create_masked_store", writable, 1))
        yield


class BoundsChecked(TritonBackend):
    def _bind(self, function, request, work):
        if request.quantizes_x:  # The parts of one workspace would hide a step into the next.
            return None
        if (run := super()._bind(function, request, work)) is None:
            return None

        def checked(buffers):
            with bounds_checked(request, buffers):
                run(buffers)

        return checked


def conforms(problem, tile=None, backend=None):
    guarded = GuardedBackend(backend or BoundsChecked(tile), 0xFF)
    assert runner.check_problem(problem, execute.expected(problem), guarded) is None


def encodings(formats):
    return st.sampled_from(list(formats)).flatmap(lambda f: st.sampled_from(building.encodings(f)))


@st.composite
def float_operands(draw, encoding, most_rows):
    """Ordinary values with a patch of arbitrary bits, and a way to lie in memory."""
    shape = draw(st.integers(1, most_rows)), building.width(encoding, draw(st.integers(1, 300)))
    dtype, view = draw(st.sampled_from(dtypes.FLOATS)), draw(st.sampled_from(list(views.VIEWS)))
    x = Source(str(draw(st.integers(0, 99)))).floats(shape, dtype)
    patch = draw(npst.arrays(f"u{x.itemsize}", st.integers(0, min(shape[1], 70))))
    x[0, : patch.size] = patch.view(x.dtype)
    return (np.repeat(x[:1], len(x), axis=0) if view == "expanded" else x), view


@seeded
@hypothesis.given(st.data(), encodings(f for f in FORMATS if f.encoder))
def test_quantize_and_back(data, encoding):
    x, view = data.draw(float_operands(encoding, 20))
    conforms(Problem("quantize", x=x, encoding=encoding, view=view))
    w = sb.quantize(x, encoding.format.name, **encoding.params)
    conforms(Problem("dequantize", w=w, view=view))


@seeded
@hypothesis.given(
    st.data(),
    encodings(f for f in FORMATS if f.matmul),
    st.integers(1, 140),
    st.sampled_from(list(TritonBackend().variants())),
    st.sampled_from(dtypes.FLOATS),
)
def test_prepare_and_matmul(data, encoding, n, tile, dtype):
    x, view = data.draw(float_operands(encoding, 18))
    source = Source(f"{n}")
    w = building.random_tensor(source, encoding, (n, x.shape[1]))
    conforms(Problem("prepare", w=w))
    conforms(Problem("matmul", x=x, w=w, bias=source.floats((n,)), dtype=dtype, view=view), tile)


@pytest.mark.parametrize(
    "case", select(["*:groups:block_size=32;*=float16;*"]), ids=lambda c: c.name
)
def test_g_idx_stays_in_bounds(case):
    conforms(case.build())


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter shows each access")
def test_the_bounds_check_sees_a_stray_load():
    class ShortInput(BoundsChecked):
        def run(self, task, inputs, outputs):
            super().run(task, {**inputs, "absmax": inputs["absmax"][:-1]}, outputs)

    w = sb.quantize(np.ones(128, np.float32), "nf4")
    with pytest.raises(AssertionError, match="create_masked_load of dequantize leaves"):
        sb.dequantize(w, backend=ShortInput())


@pytest.mark.parametrize("format", ["q4_k", "q6_k"])
def test_the_sums_of_a_gpu_are_in_order_too(format, monkeypatch):
    """The interpreter's searches otherwise take a shortcut that a GPU cannot."""
    call = Interpreter.__call__

    def without_shortcut(self, *arguments, **constants):
        assert constants["SCANS_IN_ORDER"]
        call(self, *arguments, **constants | {"SCANS_IN_ORDER": False})

    if not sb.backends()["triton"].devices[0].emulated:
        pytest.skip("conformance runs these sums on the GPU")
    monkeypatch.setattr(Interpreter, "__call__", without_shortcut)
    x = Source("in order").floats((16, 256))
    ours, expected = (sb.quantize(x, format, backend=name) for name in ("triton", "reference"))
    assert ours.planes["blocks"].tobytes() == expected.planes["blocks"].tobytes()


@pytest.mark.parametrize("format", ["int4_group", "int8_rowwise"])
def test_a_planned_matmul_takes_each_calls_own_operands(format):
    source = Source("bound")
    w = sb.quantize(source.floats((5, 256)), format)
    prepared = sb.prepare(w, backend="triton")
    calls = [(source.floats((3, 256)), source.floats((5,))) for _ in range(2)]
    placed = [[sb.to_device(each, backend="triton") for each in call] for call in calls]
    results = [sb.matmul(x, prepared, bias) for x, bias in placed]
    assert len(prepared._shortcuts) == 1
    for (x, bias), result in zip(calls, results, strict=True):
        assert sb.to_host(result).tobytes() == sb.matmul(x, w, bias, backend="reference").tobytes()


@pytest.mark.parametrize("case", select(["nn:*:tail:*"])[::7], ids=lambda case: case.name)
def test_the_operations_of_a_model_stay_in_bounds(case):
    conforms(case.build())


BAD_NUMBERS = ["nn:*attention:extremes:lengths=*", "nn:paged_attention:extremes:pages=*"]


@pytest.mark.parametrize("path", TritonBackend().paths("paged_attention"))
@pytest.mark.parametrize("case", select(BAD_NUMBERS), ids=lambda case: case.name)
def test_bad_lengths_and_pages_stay_in_bounds(case, path):
    conforms(case.build(), backend=BoundsChecked().forcing(path, "paged_attention"))


@pytest.mark.parametrize(
    "case",
    select(
        [
            *("nn:*:tail:K=1025;*", "nn:log_softmax:tail:V=50257;*", "nn:sample:tail:V=4096;*"),
            *("nn:rotary:tail:H=33;*", "nn:write_cache:pages:*page=48*"),
            *("nn:paged_attention:pages:*=48", "nn:paged_attention:tail:*x256"),
            *("nn:attention:window:*window=129*", "nn:paged_attention:long:*4200"),
        ]
    ),
    ids=lambda case: case.name,
)
def test_the_tiles_of_a_gpu_give_the_same_bits(case, monkeypatch):
    """The interpreter otherwise gets larger ones."""
    monkeypatch.setattr(Interpreter, "interpreted", False)
    if ":long:" not in case.name:  # One case is enough for a kernel that is so slow to interpret.
        monkeypatch.setattr(nn_tuning, "ADDED_TILE", (64, 32, 4))
    conforms(case.build())


def test_the_parts_of_a_fused_result_are_read_in_place():
    class NeverDeclines(TritonBackend):
        def _bind(self, function, request, work):
            run = super()._bind(function, request, work)
            assert run is not None
            return run

    floats = Source("fused").floats((5, 8, 32))
    placed = sb.to_device(floats, backend="triton")
    results = []
    for x, backend in ((floats, "reference"), (placed, NeverDeclines())):
        gated = sb.nn.silu_mul(x[..., :16], x[..., 16:], backend=backend)
        attended = sb.nn.attention(x[:, :4], x[:, 4:6], x[:, 6:], backend=backend)
        results.append([sb.to_host(each).tobytes() for each in (gated, attended)])
    assert results[0] == results[1]


def test_slots_are_filled_inside_tuples_too():
    first, second, names = LateAddress("x", 0, 0), LateAddress("workspace", 128, 0), {}
    fill = replay._filler((first, (None, second, 7), (1, 2), None), names)
    assert list(names) == ["x", "workspace"]
    assert fill((16, 32)) == (16, (None, 160, 7), (1, 2), None)
    assert fill((48, 64)) == (48, (None, 192, 7), (1, 2), None)


@pytest.mark.parametrize(
    ("format", "params", "shape"),
    [
        ("int4_group", {}, (128, 2048)),
        ("int4_group", {"block_size": 32}, (5, 2401)),
        ("nf4", {"nested": True}, (3, 2368)),
        ("q4_k", {}, (64, 2304)),
        ("q6_k", {}, (3, 768)),
    ],
)
def test_one_token_has_its_slices_side_by_side_in_the_tile(format, params, shape):
    """The sums of a row with the other slices of x, which are dropped, overflow here."""
    source = Source("folded")
    x, floats = source.floats((1, shape[1])), source.floats(shape)
    w = sb.quantize(floats, format, **params)
    conforms(Problem("matmul", x=x, w=w, bias=source.floats(shape[:1])))
    x[:, :256] *= 2.0**112
    floats[:, :256] *= 2.0**-8
    floats[:, 256:] *= 2.0**12
    conforms(Problem("matmul", x=x, w=sb.quantize(floats, format, **params)))


ONE_TOKEN = [
    *(f"folded_matmul:{f.name}:edges:*" for f in FORMATS if f.folds),
    "folded_matmul:nf4:shape:block_size=64;shape=3x19x*",
    "folded_sums:int4_group:shape:*",
]


@pytest.mark.parametrize("case", select(ONE_TOKEN), ids=lambda case: case.name)
def test_one_token_alone_has_its_own_folded_kernel(case):
    problem = case.build()
    x = problem.x[:1]
    if problem.op == "folded_sums":
        x = sb.fold_activations(x, backend="reference")
    conforms(dataclasses.replace(problem, x=x), backend=TritonBackend())


def test_silu_divides_exactly_at_every_magnitude():
    """A GPU takes the short form of division here."""
    source = Source("gates")
    low = source.integers((1 << 16,), 1 << 16).astype(np.uint32)
    gate = (np.arange(1 << 16, dtype=np.uint32) << 16 | low).view(np.float32)
    ours, expected = (
        sb.nn.silu_mul(gate, np.ones_like(gate), backend=name) for name in ("triton", "reference")
    )
    assert sb.to_host(ours).tobytes() == expected.tobytes()


@pytest.mark.parametrize("tile", TritonBackend().variants())
def test_whole_tiles_of_features_stay_in_bounds(tile):
    source = Source("regular")
    w = sb.quantize(source.floats((128, 256)), "q4_k")
    conforms(Problem("matmul", x=source.floats((3, 256)), w=w), tile)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16"])
def test_a_reciprocal_rounds_16_bit_quotients_as_division_does(dtype, scale_dtype):
    """For every mantissa of the largest value, the values at and beside each tie."""
    kind = dtypes.numpy_dtype(dtype)
    top = np.linspace(8, 16, 1024, endpoint=False).astype(kind)[:, None]
    scale = (top.astype(np.float32) / 15).astype(dtypes.numpy_dtype(scale_dtype))
    ties = (scale.astype(np.float32) * (np.arange(15) + 0.5)).astype(kind).view(np.int16)
    x = np.hstack([top, *((ties + step).view(kind) for step in (-1, 0, 1))])
    encoding = sb.quantize(
        x[:1], "int4_group", block_size=64, scale_dtype=scale_dtype
    ).layout.encoding
    conforms(Problem("quantize", x=x, encoding=encoding))


def test_a_planned_matmul_still_refuses_a_bad_dtype():
    x = Source("bound").floats((3, 256))
    prepared = sb.prepare(sb.quantize(x, "nf4"), backend="triton")
    with pytest.raises(sb.Error, match="dtype"):
        sb.matmul(sb.to_device(x, backend="triton"), prepared, dtype=([],))
