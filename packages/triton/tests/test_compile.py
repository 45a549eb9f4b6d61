"""Compiles every kernel for NVIDIA and AMD, and reads the code for what the spec forbids."""

import collections
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import triton

import samebits as sb
from samebits import spec
from samebits.ops.call import Call
from samebits.ops.fused import fused_matmul
from samebits_conformance import execute, select
from samebits_conformance.cases import building
from samebits_conformance.source import Source
from samebits_triton import kernels, launch, nn_tuning, tuning
from samebits_triton.offline import CompilingBackend

FORMATS = spec.load().formats
SHARED_BYTES = {"sm_90": 99 * 1024, "gfx942": 64 * 1024}
# Without a rounding mode, ptxas may fuse a product and a sum.
FORBIDDEN_PTX = (
    r"\b(fma|mad)\.[\w.]*f(16|32)|\b(mul|add|sub)\.f32|\.approx|div\.full|\b(atom|red)\."
)
FORBIDDEN_LLVM = (
    r"fmuladd|llvm\.fma|\bf(mul|add|sub|div) (\w+ )*(contract|fast|afn|arcp)|atomicrmw|amdgcn\.rcp"
)
# a * 1.0 + c and a * b + -0 are one sum and one product. AMD writes them so to widen an f16.
ONE_STEP_AMD = r"v_fma_mix_f32 \S+ \S+ (1\.0,|\S+ neg\(0\))"
FUSED_AMD = rf"(?!{ONE_STEP_AMD})v_(pk_)?(fma|fmac|fmaak|fmamk|mad|mac)_(f32|mix)"
# On AMD, exact division is itself built from FMAs, that of 64-bit integers too.
DIVIDING = (
    *("quantize", "center", "prepare", "unprepare", "transpose", "rms_norm"),
    *("fold_activations", "stage_folded", "silu_mul", "log_softmax", "sample"),
    *("write_cache", "attend", "add_tiles"),
)
# fold.float_levels: the product is exact, and adding the rounder is the one step that rounds.
# The blocks of `floats` that are marked as exact give what the separate steps or div.rn would.
EXACT_PTX = r"fma\.rn\.f16x2 \w+, \w+, \S+ rounder;|\{ // exact\n[^}]*\}"


def searches_compile(target):
    """Before 3.9, Triton fails an assertion of its own on their gather, where a warp is 64 wide."""
    return target != "gfx942" or tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


def launch_everything(format, target):
    encoding, backend = building.default(format), CompilingBackend(target)
    x = torch.zeros((32, 512), dtype=torch.bfloat16)
    w = building.random_tensor(Source("compile"), encoding, (64, 512))
    if "sub_scale" in format.fields and not searches_compile(target):
        with pytest.raises(RuntimeError, match="PassManager"):
            sb.quantize(x, format.name, backend=backend)
    elif format.encoder:
        sb.quantize(x, format.name, backend=backend)
        sb.quantize(x.half().T.contiguous().T, format.name, backend=backend)
    sb.dequantize(w, "float16", backend=backend)
    if not format.matmul:
        return backend.compiled
    if "group" in format.fields:
        w = building.grouped(Source("compile"), encoding, w.shape, "shuffled")
    sb.unprepare(sb.prepare(w, backend=backend))
    if format.name == "nf4":
        nested = sb.quantize(x, format.name, nested=True, backend=backend)
        sb.dequantize(nested, backend=backend)
        sb.matmul(x, nested, backend=backend)
    if format.blocks.span == "flat":
        sb.matmul(x[:1, :45], building.ones(encoding, (3, 45)), backend=backend)
    if format.name in ("int4_group", "q6_k"):
        sb.matmul(x[:1], w, backend=backend)
    compiled = backend.compiled
    for tile in tuning.MATMUL_TILES:
        forced = CompilingBackend(target, tile)
        sb.matmul(x, w, x[0, :64], dtype="float16" if tile == "batch" else None, backend=forced)
        compiled += forced.compiled
    return compiled


def launch_folded(name, target):
    """One product of each format, and every path for int4_group."""
    encoding, backend = building.default(FORMATS[name]), CompilingBackend(target)
    x = torch.zeros((128, 512), dtype=torch.bfloat16)

    def folded(*shape):
        return sb.prepare(building.ones(encoding, shape), backend=backend, fold=True)

    w = folded(64, 512)
    sb.matmul(x[:16], w)
    if name == "nf4":
        sb.matmul(x[:1, :45], folded(1, 45))
    if name == "int4_group":
        call, token = Call(backend, {}), x[:1]
        fused_matmul("gated_matmul", call, w, x=token, up=token)
        fused_matmul("normed_matmul", call, w, x=token, change=token, weight=x[0], eps=0.0)
        x_folded = sb.fold_activations(x, backend=backend)
        for path in ("split", "expanded"):
            sb.matmul(x_folded, w, x[0, :64], backend=backend.forcing(path, "folded_matmul"))
        for tokens in (1, 128):
            experts = torch.zeros((tokens, 2), dtype=torch.int32)
            sb.grouped_matmul(x[:tokens], folded(2, 64, 512), experts)
    return backend.compiled


def attend(backend, queries, head_size, page_size):
    """One sequence, with 4 heads over 1."""
    cache = torch.zeros((1, 1, page_size, 3 * head_size + 8), dtype=torch.uint8)
    q, table = torch.zeros((queries, 4, head_size)).bfloat16(), torch.zeros((1, 64)).int()
    sb.nn.paged_attention(q, cache, table, table[0, :1], table[0, :1], backend=backend)
    return backend.compiled


def launch_what_has_no_example(backend):
    """The heads are the smallest, which compile soonest."""
    x = torch.zeros((64, 1, 32), dtype=torch.bfloat16)
    sb.nn.attention(x, x, x, backend=backend)
    attend(backend.forcing("decode", "paged_attention"), 1, 32, 16)
    sb.nn.log_softmax(x, backend=backend.forcing("split", "log_softmax"))


def check(kernel, target):
    assert kernel.metadata.shared <= SHARED_BYTES[target], kernel.name
    if target == "sm_90":
        code, int8_dot = kernel.asm["ptx"], r"mma[\w.]*\.s32\.s8\.s8"
        assert kernel.asm["cubin"]
        assert not re.search(FORBIDDEN_PTX, re.sub(EXACT_PTX, "", code)), kernel.name
    else:
        code, int8_dot = kernel.asm["amdgcn"], r"v_mfma_i32_\w+_i8|v_dot4\w*_i32_i8"
        assert kernel.asm["hsaco"]
        assert not re.search(FORBIDDEN_LLVM, kernel.asm["llir"]), kernel.name
        if not kernel.name.startswith(DIVIDING):
            assert not re.search(FUSED_AMD, code), kernel.name
    if kernel.name.startswith(("matmul", "attend")):
        assert re.search(int8_dot, code), f"{kernel.name} has no int8 dot instruction"


def launched_kernels():
    """The names that some launcher passes to `launch`."""
    sources = (path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    pattern = r"\b_?launch(?:\(|_over\(\s*launch,)\s*(\w+),"
    return {name for source in sources for name in re.findall(pattern, source)} - {"kernel"}


# Between them, these launch every kernel.
SOME = ("nf4", "int4_group", "q4_k", "int8_rowwise", "int8_tensorwise", "fp8_block")


@pytest.mark.parametrize(
    ("target", "formats"),
    [
        pytest.param("sm_90", SOME, id="sm_90-some"),
        pytest.param("sm_90", FORMATS, id="sm_90", marks=pytest.mark.slow),
        pytest.param("gfx942", FORMATS, id="gfx942", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_to_exact_arithmetic(target, formats):
    names = set()
    for format in formats:
        folded = launch_folded(format, target) if FORMATS[format].folds else []
        for kernel in (*launch_everything(FORMATS[format], target), *folded):
            check(kernel, target)
            names.add(kernel.name)
    backend = CompilingBackend(target)
    sb.quantize(torch.zeros((1, 16)), "nvfp4", backend=backend)
    for case in select(["nn:*:known:*", "cast:*:known:*", "cast:*:strides:*offset"]):
        execute.call(case.build(), backend, None, None, None)
    launch_what_has_no_example(backend)
    for kernel in backend.compiled:
        check(kernel, target)
        names.add(kernel.name)
    assert names == launched_kernels()


@pytest.mark.parametrize("target", ["sm_90", pytest.param("sm_120", marks=pytest.mark.slow)])
def test_folded_codes_reach_the_tensor_cores_in_their_registers(target):
    """Another layout would give the same bits, through shared memory and far more slowly."""
    products = [k for k in launch_folded("int4_group", target) if k.name == "matmul_packed"]
    assert len(products) == 4
    # Without wgmma, warps share the rows of the tile for 128 tokens.
    for kernel in products if target == "sm_90" else products[::2]:
        code = kernel.asm["ptx"]
        loop = code[: list(re.finditer(r"mma[\w.]*\.s32\.s8\.s8", code))[-1].start()]
        loop = loop[loop.rindex("cp.async.wait_group") :]
        assert not re.search(r"st\.shared|stmatrix|shfl", loop)


@pytest.mark.parametrize(
    ("queries", "page_size", "tile"),
    [
        pytest.param(4096, 128, nn_tuning.PREFILL_TILE, id="prefill", marks=pytest.mark.slow),
        pytest.param(1, 16, nn_tuning.DECODE_TILE, id="decode"),
    ],
)
def test_attention_reads_whole_vectors_and_fills_a_hopper_processor(queries, page_size, tile):
    kernel = attend(CompilingBackend("sm_90"), queries, 128, page_size)[0]
    assert not re.search(FORBIDDEN_PTX, re.sub(EXACT_PTX, "", kernel.asm["ptx"]))
    assert not re.search(r"ld\.global[\w.]*\.b(8|16)\b", kernel.asm["ptx"])
    # The driver keeps 1 KB of the 228 for each program.
    assert tile.resident * (kernel.metadata.shared + 1024) <= 228 * 1024


@pytest.mark.parametrize("queries", [1, pytest.param(4096, marks=pytest.mark.slow)])
def test_the_largest_heads_fit_a_consumer_card(queries):
    kernel = attend(CompilingBackend("sm_120"), queries, 256, 16)[0]
    assert kernel.metadata.shared <= SHARED_BYTES["sm_90"]


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_the_check_sees_fusion(target, monkeypatch):
    arguments = launch.compiler_arguments
    monkeypatch.setattr(
        launch, "compiler_arguments", lambda *a: arguments(*a) | {"enable_fp_fusion": True}
    )
    backend = CompilingBackend(target)
    sb.dequantize(building.ones(building.default(FORMATS["q4_k"]), (1, 256)), backend=backend)
    if target == "sm_90":
        assert re.search(FORBIDDEN_PTX, backend.compiled[0].asm["ptx"])
    else:
        assert re.search(FUSED_AMD, backend.compiled[0].asm["amdgcn"])


def fused_in_machine_code(target):
    """By kernel, for a sample that never divides, since exact division is built from FMAs."""
    compiled = []
    for tile, format in (("decode", "nf4"), ("prefill", "nf4"), ("batch", "q4_k")):
        encoding, backend = building.default(FORMATS[format]), CompilingBackend(target, tile)
        x, w = building.ones(encoding.activation, (32, 512)), building.ones(encoding, (64, 512))
        sb.matmul(x, w, torch.zeros(64), backend=backend)
        compiled += backend.compiled
    backend = CompilingBackend(target)
    sb.dequantize(sb.quantize(torch.zeros(64, 512), "nf4", nested=True), backend=backend)
    counts = collections.Counter()
    for kernel in (*compiled, *backend.compiled):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            code = subprocess.check_output(
                [triton.knobs.nvidia.nvdisasm.path, file.name], text=True
            )
        assert "EXIT" in code
        counts[kernel.name] += len(re.findall(r"\bFFMA", code))
    return {name: n for name, n in counts.items() if name.startswith(("matmul", "dequantize"))}


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 100, 120])
def test_the_machine_code_fuses_only_where_the_backend_refuses_to_run(capability):
    counts = fused_in_machine_code(f"sm_{capability}")
    assert len(counts) >= 2
    assert any(counts.values()) == launch.fuses_despite_the_option(capability // 10), counts


@pytest.mark.slow
def test_the_machine_code_would_show_fusion(monkeypatch):
    arguments = launch.compiler_arguments
    monkeypatch.setattr(
        launch, "compiler_arguments", lambda *a: arguments(*a) | {"enable_fp_fusion": True}
    )
    assert all(fused_in_machine_code("sm_100").values())


@pytest.mark.parametrize(
    ("instruction", "fused"),
    [
        ("v_fma_mix_f32 v1, -v2, 1.0, v3 op_sel_hi:[1,1,1]", False),
        ("v_fma_mix_f32 v1, v2, v3, neg(0) op_sel_hi:[1,0,0]", False),
        ("v_fma_mix_f32 v1, v2, v3, 0 op_sel_hi:[1,0,0]", True),
        ("v_fma_mix_f32 v1, v2, v3, v4 op_sel_hi:[1,0,0]", True),
        ("v_fma_mixlo_f16 v1, v2, v3, neg(0)", True),
        ("v_pk_fma_f32 v[0:1], v[2:3], v[4:5], v[6:7]", True),
    ],
)
def test_only_single_steps_pass_for_unfused(instruction, fused):
    assert bool(re.search(FUSED_AMD, instruction)) == fused
