"""Work that outgrows a binding or the grid, and the tiles that only a GPU would choose."""

import numpy as np
import pytest

import samebits as sb
from samebits.arrays import dtypes
from samebits.backend import Encoding
from samebits_conformance import compare, execute, select
from samebits_conformance.case import Problem
from samebits_conformance.cases import building
from samebits_conformance.guard import GuardedBackend
from samebits_conformance.runner import check_problem, run_case
from samebits_conformance.source import Source
from samebits_vulkan import VulkanBackend, folded_tuning
from samebits_vulkan.native import devices, queue

LONGEST_K = 2**20


class Pretending(VulkanBackend):
    def __init__(self, matmul_path=None, **capabilities):
        super().__init__(matmul_path)
        self.capabilities = capabilities

    def _bind(self, function, request, work):
        def pretending(request, work, device):
            return function(request, work, device._replace(**self.capabilities))

        return super()._bind(pretending, request, work)

    def paths(self, op):
        return ()


@pytest.fixture
def launches(monkeypatch):
    sb.to_device(np.zeros(1), backend="vulkan")  # The self-check's own come first.
    seen, dispatch = [], queue.Queue.dispatch

    def record(self, launch):
        largest = max(window.nbytes for window in launch.windows.values())
        seen.append((launch.kernel.shader.name, launch.groups, largest))
        dispatch(self, launch)

    monkeypatch.setattr(queue.Queue, "dispatch", record)
    return seen


def check(problem, backend):
    guarded = GuardedBackend(backend, 0xFF)
    assert check_problem(problem, execute.expected(problem), guarded) is None


def test_only_a_search_counts_as_more_work_than_streaming(monkeypatch):
    """Too high an estimate would end a batch's submission every few calls."""
    x, work = sb.to_device(np.zeros((16, 256), np.float32), backend="vulkan"), []
    monkeypatch.setattr(queue.Queue, "dispatch", lambda _, launch: work.append(launch.group_work))
    for format in ("q8_0", "q4_0", "q5_1", "q4_k"):
        sb.quantize(x, format)
    assert work[0] == work[1] == work[2] < work[3]


def floats(shape, dtype="float32"):
    return Source(f"limits {shape}").floats(shape, dtype)


def tensor(format, shape, **params):
    return building.random_tensor(Source("limits"), Encoding.of(format, params), shape)


def quantizing(format, shape, view="dense", dtype="float32", **params):
    encoding = Encoding.of(format, params)
    return Problem("quantize", x=floats(shape, dtype), encoding=encoding, view=view)


def casting(name, **arguments):
    return Problem.of(name, arguments)


def with_groups(w):
    index = np.random.default_rng(0).permutation(w.shape[1]).astype(np.int32) // 128
    return sb.QuantizedTensor.from_planes(w.format, w.shape, {**w.planes, "g_idx": index})


BYTES = np.random.default_rng(0).integers(0, 256, 40_003, np.uint8)
WEIGHTS = {
    "nf4": lambda: tensor("nf4", (150, 256)),
    "nf4 across rows": lambda: tensor("nf4", (201, 151)),
    # Parts start within an outer block.
    "nested": lambda: tensor("nf4", (150, 256), nested=True),
    "nested across rows": lambda: tensor("nf4", (201, 151), nested=True),
    "mxfp4": lambda: tensor("mxfp4", (150, 301)),
    "q4_k": lambda: tensor("q4_k", (150, 256)),
    "q6_k": lambda: tensor("q6_k", (150, 256)),
    "int4_group": lambda: tensor("int4_group", (150, 301)),
    "g_idx": lambda: with_groups(tensor("int4_group", (150, 256))),
    "q8_0": lambda: tensor("q8_0", (150, 128)),
    "int8_rowwise": lambda: tensor("int8_rowwise", (150, 131)),
    "int8_tensorwise": lambda: tensor("int8_tensorwise", (150, 131)),
}
SPLIT = {
    **{
        f"quantize {format} {view} {shape}": lambda a=(format, shape, view): quantizing(*a)
        for format in (
            "nf4",
            "mxfp4",
            "int4_group",
            "q8_0",
            "q8_act",
            "int8_rowwise",
            "int8_tensorwise",
        )
        for shape, view in [
            ((3, 9024), "dense"),
            ((130, 192), "transposed"),
            ((67, 288), "padded_rows"),
        ]
    },
    **{
        f"{op} {name}": lambda op=op, w=w: Problem(op, w=w(), dtype="float32")
        for name, w in WEIGHTS.items()
        for op in ("dequantize", "prepare")
    },
    **{
        f"matmul {name}": lambda w=w: Problem(
            "matmul", x=floats((70, w().shape[1])), w=w(), bias=floats((w().shape[0],))
        )
        for name, w in WEIGHTS.items()
    },
    **{
        f"quantize {format} {view}": lambda a=(format, shape, view): quantizing(*a)
        for format, shape, view in [
            ("q6_k", (3, 3072), "padded_rows"),
            ("q5_0", (3, 9024), "dense"),
            # Every part needs the scale of the whole tensor, and the rows' scales are split too.
            ("nvfp4", (2100, 16), "dense"),
        ]
    },
    "quantize dynamic8": lambda: quantizing("dynamic8", (3, 9024), block_size=256),
    "quantize nested": lambda: quantizing("nf4", (7, 10_001), block_size=32, nested=True),
    "dequantize dynamic8": lambda: Problem(
        "dequantize", w=tensor("dynamic8", (3, 9001), block_size=256)
    ),
    "dequantize row scales": lambda: Problem("dequantize", w=tensor("nvfp4", (150, 304))),
    "dequantize bands": lambda: Problem("dequantize", w=tensor("fp8_block", (3, 150, 131))),
    "dequantize long rows": lambda: Problem("dequantize", w=tensor("int4_group", (2, 9001))),
    "extend": lambda: casting("extend_to_u16", src=BYTES, count=80_005),
    "compact": lambda: casting("compact_to_u4", codes=BYTES),
    "transpose words": lambda: casting("transpose_u4", packed=BYTES[:40_000], rows=200, cols=400),
    "transpose odd": lambda: casting("transpose_u4", packed=BYTES[:30_251], rows=201, cols=301),
    "transpose long": lambda: casting("transpose_u4", packed=BYTES[:40_000], rows=8, cols=10_000),
    **{
        f"repeat {block}": lambda count=count, block=block: casting(
            "blockscale_to_groupscale", scales=floats((count,)), dtype="float16", block_size=block
        )
        for count, block in [(5000, 3), (3, 20_001)]
    },
}


@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.parametrize("limit", [{"binding_bytes": 8192}, {"groups": 1}], ids=str)
def test_lower_limits_change_no_bit(name, limit, launches):
    problem, backend = SPLIT[name](), Pretending(**limit)
    if "groups" in limit and problem.op in ("prepare", "matmul"):
        backend.capabilities = {"groups": 4}  # One tile of a weight takes that many.
    check(problem, backend)
    # The guards' own copies go by the device's true limits.
    own = [each for each in launches if each[0] != "gather"]
    assert len(own) > 1
    assert max(groups for _, groups, _ in own) <= backend.capabilities.get("groups", 65535)
    assert max(nbytes for _, _, nbytes in own) <= limit.get("binding_bytes", 2**30)


@pytest.mark.parametrize("view", ["dense", "transposed"])
@pytest.mark.parametrize("limit", [{"binding_bytes": 1 << 18}, {"groups": 1}], ids=str)
def test_blocks_of_several_rows_are_split_between_them(view, limit, launches):
    shape = (3, 260, 150) if view == "dense" else (390, 300)
    check(quantizing("fp8_block", shape, view), Pretending(**limit))
    own = [each for each in launches if each[0] == "quantize_2d"]
    assert len(own) > 1
    assert max(groups for _, groups, _ in own) <= limit.get("groups", 65535)
    assert max(nbytes for _, _, nbytes in own) <= limit.get("binding_bytes", 2**30)


def test_a_block_whose_rows_outgrow_a_binding_is_refused():
    with pytest.raises(sb.UnsupportedError, match="the device can bind"):
        sb.quantize(floats((128, 128)), "fp8_block", backend=Pretending(binding_bytes=8192))


def test_a_transposed_input_with_the_least_shared_memory():
    check(quantizing("nf4", (130, 192), "transposed"), Pretending(shared_bytes=16 << 10))


def test_a_tensor_larger_than_the_device_can_bind(launches):
    period = floats((7, 4096))
    times = devices.open_device("vulkan:0").capabilities.window_bytes // period.nbytes + 2
    problem = Problem("quantize", x=period, encoding=Encoding.of("nf4", {}), repeat=("x", times))
    check(problem, VulkanBackend())
    assert [name for name, _, _ in launches].count("quantize_blocks") == 2


def test_more_workgroups_than_vulkan_guarantees(launches):
    x = floats((66_000, 3))
    planes = [
        sb.quantize(x, "int8_rowwise", backend=name).planes for name in ("vulkan", "reference")
    ]
    assert compare.difference(*planes) is None
    assert [groups for _, groups, _ in launches] == [33_000, 33_000]


@pytest.mark.parametrize("k", [LONGEST_K, LONGEST_K - 1])
@pytest.mark.parametrize("path", ["plain", "cooperative", "cooperative-wide"])
def test_the_longest_row(k, path):
    if path not in VulkanBackend().variants():
        pytest.skip("the device has no cooperative matrices")
    # Every term is an exact small integer, so the sum needs no reference, which would take minutes.
    x = sb.QuantizedTensor.from_planes(
        "q8_act",
        (1, k),
        {
            "codes": np.ones((1, LONGEST_K), np.int8),
            **{name: np.ones((1, LONGEST_K // 32), np.float32) for name in ("scales", "sums")},
        },
    )
    codes = np.full((2, LONGEST_K // 2), 0x11, np.uint8)
    scales = np.ones((2, LONGEST_K // 32), np.float16)
    planes = {"codes": codes, "scales": scales, "zeros": np.zeros(scales.shape, np.uint8)}
    w = sb.QuantizedTensor.from_planes("int4_group", (2, k), planes, block_size=32)
    assert sb.matmul(x, w, backend=VulkanBackend(path)).tolist() == [[k, k]]


def test_a_longer_row_is_refused_before_any_launch(launches):
    w = sb.QuantizedTensor.empty("q8_0", (1, LONGEST_K + 32))
    with pytest.raises(sb.ShapeError, match="at most 1048576"):
        sb.matmul(np.zeros(w.shape, np.float32), w, backend="vulkan")
    assert not launches


@pytest.mark.parametrize(
    "pattern",
    [
        "quantize:*:values:*bfloat16*",
        "dequantize:q*:codes:*bfloat16*",
        "dequantize:*fp*:codes:*bfloat16*",
        "cast:*:known:*",
    ],
)
def test_the_streaming_shaders_as_a_gpu_specializes_them(pattern):
    cases = [
        case for case in select([pattern]) if "block_size" not in case.name or "=64" in case.name
    ]
    assert cases
    for case in cases:
        outcome = run_case(case, Pretending(is_cpu=False))
        assert outcome.status == "passed", outcome


@pytest.mark.parametrize("format", ["nf4", "int8_rowwise", "int8_tensorwise", "fp8_block"])
def test_aligned_patches_of_a_transposed_input(format):
    check(quantizing(format, (168, 192), "transposed", "bfloat16"), Pretending(is_cpu=False))


@pytest.mark.parametrize(
    ("format", "m"),
    [("nf4", 1), ("q4_k", 1), ("q8_0", 2), ("nf4", 9), ("nf4", 40), ("q6_k", 9), ("q6_k", 40)],
)
def test_the_matmul_tiles_of_a_gpu(format, m):
    x = floats((m, 2304)).astype(dtypes.numpy_dtype("bfloat16"))
    check(Problem("matmul", x=x, w=tensor(format, (70, 2304))), Pretending(is_cpu=False))


def folded(op, x, w, **how):
    return Problem(op, x=x, w=w, folded=True, prepared=True, **how)


def routed(routes, shape):
    """Some indices are out of range, on either side."""
    experts = np.random.default_rng(0).integers(-1, shape[0] + 1, routes, np.int32)
    x, w = floats((routes[0], shape[2])), tensor("int4_group", shape)
    return folded("grouped_matmul", x, w, bias=floats(shape[:2]), arguments={"experts": experts})


FOLDED = {
    **{
        f"{name} {n}": lambda m, name=name, n=n: folded(
            "folded_matmul", floats((m, 1024)), tensor(name, (n, 1024)), bias=floats((n,))
        )
        for name, n in [("nf4", 37), ("q6_k", 150)]
    },
    "sums": lambda m: folded("folded_sums", floats((m, 1024)), tensor("nf4", (37, 1024))),
    "many experts": lambda m: routed((9, 3), (11, 19, 200)),
    "large experts": lambda m: routed((9, 3), (3, 70, 400)),
}


@pytest.mark.parametrize("name", FOLDED)
@pytest.mark.parametrize("path", [None, "dp4a", "cooperative-expanded"])
@pytest.mark.parametrize("limit", [{"binding_bytes": 8192}, {"groups": 2}], ids=str)
def test_lower_limits_change_no_bit_of_a_folded_product(name, path, limit, launches):
    # On a GPU the expanded path has tiles of 128 tokens, and it takes three to exceed two groups.
    tokens = 2 * 128 + 5 if path == "cooperative-expanded" and "groups" in limit else 21
    problem, backend = FOLDED[name](tokens), Pretending(**limit)
    if path not in (None, *VulkanBackend().paths(problem.op)):
        pytest.skip("the device or the operation lacks the path")
    VulkanBackend().notes("vulkan:0")  # It runs the folded self-check.
    launches.clear()
    check(problem, backend.forcing(path, problem.op) if path else backend)
    own = [each for each in launches if each[0].startswith(("fold", "sort"))]
    assert sum(name.startswith("folded") for name, _, _ in own) > 1
    assert max(groups for _, groups, _ in own) <= limit.get("groups", 65535)
    assert max(nbytes for _, _, nbytes in own) <= limit.get("binding_bytes", 2**30)


def test_folded_codes_that_are_not_aligned():
    x, stored = floats((5, 256)), tensor("q4_0", (20, 256))
    given = sb.fold_activations(sb.to_device(x, backend="vulkan"))
    shifted = np.append(np.int8(0), sb.to_host(given.planes["codes"]))
    codes = sb.to_device(shifted, backend="vulkan")[1:].reshape((5, 256))
    given = type(given)(given.shape, given.dtype, {**given.planes, "codes": codes})
    got, wanted = (
        sb.to_host(sb.matmul(each, sb.prepare(stored, backend=b, fold=True, check_outliers=False)))
        for each, b in [(given, "vulkan"), (x, "reference")]
    )
    assert got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("format", "m", "n", "path"),
    [
        ("nf4", 1, 70, None),
        ("q4_k", 1, 8500, None),
        ("q6_k", 5, 70, "dp4a"),
        ("nf4", 9, 3300, None),
        ("int4_group", 40, 2200, None),
        ("q6_k", 140, 140, "cooperative-wide"),
        ("nf4", 140, 140, "cooperative-expanded"),
    ],
)
def test_the_folded_tiles_of_a_gpu(format, m, n, path):
    if path not in (None, *VulkanBackend().paths("folded_matmul")):
        pytest.skip("the device lacks the path")
    k, backend = 2304 if n < 1000 else 768, Pretending(is_cpu=False)
    problem = folded("folded_matmul", floats((m, k), "bfloat16"), tensor(format, (n, k)))
    check(problem, backend.forcing(path, problem.op) if path else backend)


@pytest.mark.parametrize("path", ["cooperative-wide", "cooperative-expanded"])
def test_folded_steps_of_half_a_block(path, monkeypatch, launches):
    if path not in VulkanBackend().paths("folded_matmul"):
        pytest.skip("the device lacks the path")
    # The largest tile in small, since lavapipe has too little shared memory for that.
    tile = folded_tuning.Prefill(32, 32, 16, 16, 64)
    monkeypatch.setattr(folded_tuning, "_prefill_tiles", lambda *_: [tile])
    problem = folded("folded_matmul", floats((70, 512)), tensor("q6_k", (70, 512)))
    check(problem, Pretending(is_cpu=False).forcing(path, problem.op))
    assert ("folded_prefill", 9) in [each[:2] for each in launches]


@pytest.mark.parametrize(("tokens", "sorts"), [(2, False), (90, True)])
def test_the_grouped_tiles_of_a_gpu(tokens, sorts, launches):
    check(routed((tokens, 4), (5, 100, 640)), Pretending(is_cpu=False))
    assert ("sort_choices" in [name for name, _, _ in launches]) == sorts


def test_sorting_more_choices_than_a_workgroup_loads_at_once():
    check(routed((1100, 2), (2, 3, 128)), VulkanBackend())


def ints(values):
    return np.array(values, np.int32)


def sampling(rows, size):
    keys = {"seeds": np.arange(rows, dtype=np.int64), "positions": ints(range(rows))}
    filters = {"temperature": 0.9, "top_k": 50, "top_p": 0.9}
    return casting("sample", logits=floats((rows, size)), **keys, **filters)


def turning(tokens, heads, positions):
    arguments = {"x": floats((tokens, heads, 40)), "table": floats((positions, 16, 2))}
    at = ints(np.linspace(-1, positions, tokens))
    return casting("rotary", **arguments, positions=at, interleaved=False)


OF_A_MODEL = {
    "add": lambda: casting("add", a=floats((3, 3001)), b=floats((3001, 3)).reshape(3, -1)),
    "silu_mul": lambda: casting("silu_mul", gate=floats((3, 3001)), up=-floats((3, 3001))),
    "rotary by tokens and positions": lambda: turning(90, 3, 150),
    "rotary by heads": lambda: turning(3, 70, 5),
    "linear": lambda: casting("linear", x=floats((30, 100)), weight=floats((70, 100))),
    "log_softmax": lambda: casting("log_softmax", x=floats((9, 301))),
    "sample": lambda: sampling(9, 301),
}


@pytest.mark.parametrize("name", OF_A_MODEL)
@pytest.mark.parametrize("limit", [{"binding_bytes": 8192}, {"groups": 1}], ids=str)
def test_lower_limits_change_no_bit_of_a_model(name, limit, launches):
    check(OF_A_MODEL[name](), Pretending(**limit))
    own = [each for each in launches if each[0] != "gather"]
    assert len(own) > 1
    assert max(groups for _, groups, _ in own) <= limit.get("groups", 65535)
    assert max(nbytes for _, _, nbytes in own) <= limit.get("binding_bytes", 2**30)


def attending(path, **capabilities):
    if path not in VulkanBackend().paths("paged_attention"):
        pytest.skip("the device lacks the path")
    VulkanBackend().notes("vulkan:0")  # It runs the self-check of attention.
    return Pretending(**capabilities).forcing(path, "paged_attention")


def attention(q_lengths, k_lengths, heads, kv_heads, d, dtype="float32"):
    """The last rows of q are in no sequence."""
    k, v = floats((2, sum(k_lengths), kv_heads, d), dtype)
    arguments = {"q": floats((sum(q_lengths) + 3, heads, d), dtype), "k": k, "v": v}
    lengths = {"q_lengths": ints(q_lengths), "k_lengths": ints(k_lengths), "starts": None}
    return casting("attention", **arguments, **lengths, scale=None, window=None, start=100)


@pytest.mark.parametrize("path", ["plain", "plain-decode", "cooperative"])
@pytest.mark.parametrize(
    "limit", [{"binding_bytes": 1 << 16}, {"groups": 3}, {"work": 1 << 24}], ids=str
)
def test_lower_limits_change_no_bit_of_attention(path, limit, launches):
    backend = attending(path, **limit)
    launches.clear()
    check(attention([40, 0, 1, 9], [50, 3, 35, 9], 12, 2, 32), backend)
    own = [each for each in launches if each[0] != "gather"]
    assert sum(name in ("attention_plain", "attention_matrices") for name, _, _ in own) > 1
    assert max(groups for _, groups, _ in own) <= limit.get("groups", 65535)
    assert max(nbytes for _, _, nbytes in own) <= limit.get("binding_bytes", 2**30)


def test_a_cache_that_outgrows_a_binding_is_refused():
    backend, cache = attending("plain", binding_bytes=8192), sb.nn.new_cache(6, 16, 1, 32)
    x = floats((1, 1, 32))
    with pytest.raises(sb.UnsupportedError, match=r"the cache .* has 9984 bytes"):
        sb.nn.write_cache(cache, x, x, [0], backend=backend)
    with pytest.raises(sb.UnsupportedError, match=r"the cache .* has 9984 bytes"):
        sb.nn.paged_attention(x, cache, [[0]], [1], [1], backend=backend)


@pytest.mark.parametrize(
    ("path", "shader", "tiles"),
    [("plain", "attention_plain", 1024), ("cooperative", "attention_matrices", 38)],
)
def test_the_most_keys_of_the_largest_head(path, shader, tiles, launches):
    # Each comes nearest to lavapipe's limit on loops. The table names two pages again and again.
    k, v = floats((2, 256, 1, 256))
    sb.nn.write_cache(cache := sb.nn.new_cache(2, 128, 1, 256), k, v, range(256))
    table = ints([[0] * tiles + [1]])
    lengths = {"q_lengths": ints([1]), "k_lengths": ints([128 * tiles]), "starts": ints([127])}
    arguments = {"q": floats((1, 1, 256)), "cache": cache, "page_table": table, **lengths}
    options = {"scale": None, "window": None, "consecutive": False}
    backend = attending(path)
    launches.clear()
    check(casting("paged_attention", **arguments, **options), backend)
    assert shader in [name for name, _, _ in launches]


@pytest.mark.parametrize(
    ("path", "queries", "d", "shared_bytes"),
    [
        ("dp4a-decode", 1, 128, 32 << 10),
        ("dp4a", 40, 80, 32 << 10),
        ("plain", 40, 256, 16 << 10),
        ("cooperative", 40, 128, 32 << 10),
    ],
)
def test_the_attention_blocks_of_a_gpu(path, queries, d, shared_bytes):
    backend = attending(path, is_cpu=False, shared_bytes=shared_bytes)
    check(attention([queries] * 2, [1200, 140], 2, 2, d, "bfloat16"), backend)


@pytest.mark.parametrize("op", ["add", "silu_mul", "rotary", "linear", "log_softmax", "sample"])
def test_the_operations_of_a_model_as_a_gpu_specializes_them(op):
    rows = floats((8, 1200), "bfloat16")
    problem = {
        "add": lambda: casting("add", a=rows, b=rows[::-1].copy()),
        "silu_mul": lambda: casting("silu_mul", gate=rows, up=rows[::-1].copy()),
        "rotary": lambda: turning(9, 3, 20),
        "linear": lambda: casting("linear", x=rows[:1], weight=rows),
        "log_softmax": lambda: casting("log_softmax", x=rows),
        "sample": lambda: sampling(3, 1200),
    }[op]()
    check(problem, Pretending(is_cpu=False))


def test_the_large_rotary_of_a_gpu_with_an_odd_number_of_heads():
    check(turning(18000, 3, 20), Pretending(is_cpu=False))


@pytest.mark.parametrize("op", ["log_softmax", "sample"])
def test_the_long_rows_of_a_gpu(op):
    problem = sampling(1, 20000) if op == "sample" else casting(op, x=floats((1, 20000)))
    check(problem, Pretending(is_cpu=False))


def test_aligned_rows_that_end_in_half_a_run():
    check(Problem("fold_activations", x=floats((3, 132))), Pretending(is_cpu=False))
