"""Compiles every kernel as users do, and reads the PTX for what the spec forbids.

Nothing here runs a kernel. SAMEBITS_COMPILE_REPORT names a folder for reports that say so.
"""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits import caching, spec
from samebits_conformance import execute, fingerprints, select
from samebits_conformance.cases import building
from samebits_cuda import CudaBackend, compiler
from samebits_cuda.offline import PlanningBackend
from samebits_cuda.tuning import Gpu

CAPABILITIES = (75, 80, 90)
# Without a rounding mode, ptxas may fuse a product and a sum. The fma on pairs of f16 is that of
# fold.float_levels, whose product is exact, and the integer atomic is that which sorts pairs.
FORBIDDEN = (
    r"\b(fma|mad)\.[\w.]*f(16|32)\b|\b(mul|add|sub)\.f32"
    r"|\.approx|\.ftz|div\.full|\b(atom|red)\.(?!shared\.add\.u32)"
)
# Lines of ptx.cuh that give the bits of the spec's separate steps.
VOUCHED = r".*// (exact|division)\n"


def kernels_for(capability):
    """Each kernel for each format, and each cast in each of its forms."""
    backend = PlanningBackend(Gpu(capability, 2, 65536))
    for format in spec.load().formats.values():
        encoding = building.default(format)
        x, w = np.zeros((16, 256), np.float16), building.ones(encoding, (32, 256))
        sb.dequantize(w, "bfloat16", backend=backend)
        if format.encoder:
            sb.quantize(x, format.name, backend=backend)
        if format.matmul:
            prepared = sb.prepare(w, backend=backend)
            sb.matmul(building.ones(encoding.activation, x.shape), prepared, x[0, :32])
        if format.name in ("int4_group", "int8_rowwise", "nf4", "q4_k", "q6_k"):
            for m in (1, 16, 2048):
                sb.matmul(np.zeros((m, 256), np.float16), prepared)
        if format.name in ("int4_group", "nf4", "q6_k", "q2_k", "fp8_block"):
            w = building.ones(encoding, (2, 32, 2048 if format.name == "nf4" else 256))
            stack, x = (
                sb.prepare(w, backend=backend, fold=True),
                np.zeros((40, w.shape[2]), x.dtype),
            )
            sb.matmul(x[:1], stack[0])
            if format.name == "nf4":
                sb.matmul(x, stack[0], backend=backend.forcing("mma-split", "folded_matmul"))
                sb.matmul(x, stack[0], backend=backend.forcing("mma", "folded_matmul"))
                sb.matmul(np.zeros((2048, 2048), x.dtype), stack[0])
                sb.grouped_matmul(x, stack, np.zeros((40, 2), np.int32))
    for case in select(["*:known:*", *ONCE]):
        problem = case.build()
        x = problem.x.T.copy().T if problem.view == "transposed" else problem.x
        execute.call(problem, backend, x, problem.w, problem.bias)
    q = np.zeros((40, 4, 64), np.float16)
    for path in backend.paths("paged_attention"):
        if path != "dp4a":
            sb.nn.attention(q, q, q, backend=backend.forcing(path, "paged_attention"))
    return list(dict.fromkeys(launch.kernel for launch in backend.launches))


ONCE = [
    "prepare:q4_k:tail:shape=1x256",
    "prepare:int4_group:groups:block_size=128;scale_dtype=float16;*shuffled",
    "matmul:nf4:hazard:nan_in_next_row",
    "quantize:nf4:mean:*blocks=4097*",
    "*:nf4:scales:*nested=True;offset=0",
    "nn:linear:tail:K=72;*",
    "nn:paged_attention:heads:*1x256",
    "quantize:nf4:strides:*shape=67x128*transposed",
]


def cached_ptx(kernel, capability):
    def build():
        cubin, ptx = compiler.compile_kernel(kernel, capability)
        assert cubin.startswith(b"\x7fELF")
        return ptx.encode()

    return caching.stored("ptx", compiler.cache_key(kernel, capability), build).decode()


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles_to_exact_arithmetic(capability):
    kernels = kernels_for(capability)
    names = {path.stem for path in compiler.KERNELS.glob("*.cu")}
    hoppers = set() if capability == 90 else {"matmul_prefill", "make_x_tiles", "expand_codes"}
    hoppers |= set() if capability == 90 else {"folded_wgmma", "expanded_wgmma", "attention_wgmma"}
    amperes = set() if capability >= 80 else {"folded_mma", "add_splits", "sort_pairs"}
    amperes |= amperes and {"expand_tiles", "expanded_mma"}
    assert {kernel.name for kernel in kernels} == names - hoppers - amperes
    for kernel in kernels:
        ptx = cached_ptx(kernel, capability)
        assert f".target {compiler.architecture(capability)}" in ptx
        assert not re.search(FORBIDDEN, re.sub(VOUCHED, "", ptx)), kernel
        if kernel.name in ("matmul_decode", "folded_decode", "folded_mma", "expanded_mma"):
            assert ("mma.sync" if capability >= 80 else "dp4a") in ptx, kernel
        if kernel.name == "matmul_prefill" or kernel.name.endswith("wgmma"):
            assert "wgmma.mma_async" in ptx, kernel

    if folder := os.environ.get("SAMEBITS_COMPILE_REPORT"):
        target, version = compiler.architecture(capability), compiler.version()
        summary = {
            "backend": "cuda",
            "status": "compiled, not run",
            "target": target,
            "nvrtc": version,
            "options": compiler.OPTIONS,
            "kernels": len(kernels),
            "spec_hash": spec.load().digest,
            "fingerprints": fingerprints.of(CudaBackend()),
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"cuda-nvrtc{version}-{target}.json").write_text(json.dumps(summary, indent=1))


@pytest.mark.parametrize("option", ["--fmad=true", "--ftz=true", "--prec-div=false"])
def test_the_check_sees_each_option_that_would_change_bits(option, monkeypatch):
    name = option.partition("=")[0]
    options = [option if each.startswith(name) else each for each in compiler.OPTIONS]
    monkeypatch.setattr(compiler, "OPTIONS", options)
    backend = PlanningBackend(Gpu(90, 2, 65536))
    sb.quantize(np.zeros(64, np.float32), "nf4", backend=backend)
    assert re.search(FORBIDDEN, compiler.compile_kernel(backend.launches[0].kernel, 90).ptx)


def test_dp4a_can_be_forced_on_a_card_with_tensor_cores():
    backend = PlanningBackend(Gpu(90, 2, 65536), "dp4a")
    x = np.zeros((1, 64), np.float32)
    sb.matmul(x, sb.quantize(x, "nf4"), backend=backend)
    ptx = compiler.compile_kernel(backend.launches[-1].kernel, 90).ptx
    assert "dp4a" in ptx
    assert "mma.sync" not in ptx
    assert "dp4a" in backend.variants()
