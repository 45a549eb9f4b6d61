"""The host side: the cache, the choice of tiles, launching, and what a missing GPU says."""

import ctypes
import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import samebits as sb
from samebits import arrays, spec
from samebits.backend import Encoding, LateAddress, Layout, Place, Tiling
from samebits_conformance.cases import building
from samebits_cuda import compiler, folded_tuning, runtime, tuning
from samebits_cuda.kernel import Kernel, Launch
from samebits_cuda.offline import PlanningBackend
from samebits_cuda.tuning import Gpu

WEIGHTS = [e for f in spec.load().formats.values() if f.matmul for e in building.encodings(f)]
CARDS = [Gpu(61, 28, 49152), Gpu(75, 40, 65536), Gpu(86, 82, 101376), Gpu(90, 132, 232448)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE_DIR", str(tmp_path))
    return tmp_path / "cuda"


def test_the_key_follows_source_options_and_target(folder, monkeypatch):
    kernel = Kernel.of("invert_columns", None)
    assert compiler.cubin(kernel, 80) == compiler.cubin(kernel, 80) != compiler.cubin(kernel, 90)
    monkeypatch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, "-lineinfo"))
    compiler.cubin(kernel, 80)
    monkeypatch.setitem(compiler._files(), "memory.cuh", compiler._files()["memory.cuh"] + "\n")
    compiler.cubin(kernel, 80)
    assert len(list(folder.iterdir())) == 4


def test_a_compile_error_shows_the_log():
    with pytest.raises(sb.Error, match=r"(?s)transpose_u4.*sm_90a.*\"TILE\" is undefined"):
        compiler.compile_kernel(Kernel.of("transpose_u4", None), 90)


@pytest.mark.parametrize("gpu", CARDS, ids=lambda gpu: f"sm_{gpu.capability}")
def test_every_tile_fits_the_card_and_the_weight(gpu):
    for encoding in WEIGHTS:
        for m, tiles in ((1, 1), (9, 3), (16, 896), (4096, 896)):
            for path in (None, *tuning.matmul_paths(gpu)):
                if tuning.is_prefill(m, 16 * tiles, 256, gpu, path):
                    tile = tuning.prefill_tile(m, 16 * tiles, encoding, gpu, path)
                else:
                    tile = tuning.decode_tile(m, tiles, encoding, gpu, path)
                    assert tile.row_tiles <= tiles
                assert tile.shared_bytes <= gpu.shared_bytes
                assert tile.stages >= 2


@pytest.mark.parametrize("gpu", CARDS, ids=lambda gpu: f"sm_{gpu.capability}")
def test_every_folded_tile_fits_the_card_and_the_weight(gpu):
    encodings = [*WEIGHTS, Encoding.of("fp8_block", {})]
    sizes = {Tiling.of(Layout.of(encoding, (1, 256))).tile_bytes for encoding in encodings}
    shapes = (
        (1, 1, 1),
        (9, 3, 5),
        (16, 1792, 64),
        (64, 256, 112),
        (512, 256, 32),
        (4096, 896, 1024),
    )
    paths = (None, *folded_tuning.paths(gpu))
    for size, shape, experts, path in itertools.product(sizes, shapes, (None, 8, 4000), paths):
        tile = folded_tuning.choose(folded_tuning.Problem(*shape, size, experts), gpu, path)
        if isinstance(tile, folded_tuning.Decode):
            assert tile.row_tiles <= shape[1]
            assert tile.shared_bytes <= gpu.shared_bytes
        else:
            assert tile.constants["SHARED_BYTES"] <= gpu.shared_bytes
            assert tile.constants["STAGES"] >= 2


@pytest.mark.parametrize("gpu", CARDS[2:], ids=lambda gpu: f"sm_{gpu.capability}")
@pytest.mark.parametrize(("m", "expands"), [(255, False), (2048, True)])
def test_only_many_tokens_expand_the_weight_and_after_x_is_folded(gpu, m, expands):
    backend = PlanningBackend(gpu)
    w = sb.prepare(building.ones(Encoding.of("q4_k", {}), (4096, 256)), backend=backend, fold=True)
    sb.matmul(np.zeros((m, 256), np.float16), w)
    first, second = (launch.kernel for launch in backend.launches[:2])
    # expand_tiles writes the workspace without waiting, which only such a first kernel makes safe.
    assert (first.name, dict(first.constants)["EXPANDED"]) == ("fold_activations", expands)
    assert (second.name == "expand_tiles") == expands


def test_no_matmul_follows_the_kernel_that_wrote_its_weight():
    backend, x = PlanningBackend(CARDS[-1]), np.ones((1, 64), np.float32)
    sb.matmul(sb.quantize(x, "q8_act", block_size=64), sb.quantize(x, "nf4"), backend=backend)
    *_, before, last = backend.launches
    assert (last.kernel.name, last.dependent) == ("matmul_decode", True)
    assert (before.kernel.name, before.dependent) == ("fence", False)


def test_a_launch_goes_to_the_operands_device_and_the_callers_stream(monkeypatch):
    cuda, seen = mock.MagicMock(), []
    cuda.runtime.getDevice.return_value = 0
    cuda.driver.moduleGetFunction.return_value = 1

    def launch_kernel(config, function, parameters, extra):
        struct = ctypes.c_void_p.from_address(parameters).value
        arguments = list((ctypes.c_int64 * 3).from_address(struct))
        device = cuda.runtime.setDevice.call_args.args[0]
        seen.append((device, int(config.hStream), config.gridDimX, config.numAttrs, arguments))
        return (0,)

    monkeypatch.setattr(runtime._driver(), "cuLaunchKernelEx", launch_kernel)
    monkeypatch.setattr(runtime, "_cupy", lambda: SimpleNamespace(cuda=cuda))
    launcher, kernel = runtime.Runtime(), Kernel.of("invert_columns", None)
    launcher._gpus["cuda:1"] = CARDS[1]
    arguments = [2**47, -1, LateAddress("x", 32, skew=4)]
    launches = [Launch(kernel, blocks, arguments, dependent=True) for blocks in (5, 0, 6)]
    launch = launcher.bind(Place("cupy", "cuda:1"), launches)
    for stream in (77, 0):
        monkeypatch.setattr(arrays, "current_stream", lambda place, stream=stream: stream)
        operand = np.empty(64)
        seen.clear()
        launch({"x": operand})
        expected = [2**47, -1, arrays.address(operand) + 32]
        assert seen == [(1, stream, blocks, 0, expected) for blocks in (5, 6)]
    assert cuda.runtime.setDevice.call_args.args == (0,)
    assert cuda.driver.moduleLoadData.call_count == 1


def test_each_kind_of_call_is_planned_once_for_all_weights():
    backend, x = PlanningBackend(CARDS[-1]), np.ones((40, 64), np.float32)
    weights = [sb.prepare(sb.quantize(x, "nf4"), backend=backend) for _ in range(2)]
    kinds = [(x,), (x[:2],), (x.astype(np.float16),), (x, x[0, :40]), (x.reshape(2, 20, 64),)]
    with mock.patch.object(backend, "_bind", wraps=backend._bind) as bind:
        for w in weights * 2:
            for first, *rest in kinds:
                y = sb.matmul(first.copy(), w, *rest)
                assert (y.shape, y.dtype) == ((*first.shape[:-1], 40), first.dtype)
            sb.quantize(x[::2], "nf4", backend=backend)
    assert bind.call_count == len(kinds) + 1
    with pytest.raises(sb.ShapeError):
        sb.matmul(x[:, :32].copy(), w)


@pytest.mark.parametrize(
    ("setup", "sentence"),
    [
        ("sys.modules['cupy'] = None", "CuPy is not installed; run: pip install"),
        ("", "CuPy finds no NVIDIA GPU with a driver recent enough for cupy-cuda1"),
    ],
)
def test_without_cupy_or_a_gpu_there_is_one_clear_sentence(setup, sentence, python):
    code = f"""
import sys, numpy as np, samebits as sb
{setup}
try:
    sb.quantize(np.ones(2, np.float32), "nf4", backend="cuda")
except sb.BackendUnavailableError as error:
    print(error)
assert "torch" not in sys.modules
"""
    (line,) = python(code, CUDA_VISIBLE_DEVICES="").splitlines()
    assert line.startswith(sentence)
