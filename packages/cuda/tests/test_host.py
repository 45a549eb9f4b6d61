"""The host side: the cache, the choice of tiles, launching, and what a missing GPU says."""

import concurrent.futures
import ctypes
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import samebits as sb
from samebits import arrays, spec
from samebits.backend import Place
from samebits_conformance.cases import building
from samebits_cuda import buffers, cache, compiler, runtime, tuning
from samebits_cuda.kernel import Kernel, Launch
from samebits_cuda.offline import PlanningBackend
from samebits_cuda.tuning import Gpu

WEIGHTS = [e for f in spec.load().formats.values() if f.matmul for e in building.encodings(f)]
CARDS = [Gpu(61, 28, 49152), Gpu(75, 40, 65536), Gpu(86, 82, 101376), Gpu(90, 132, 232448)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE_DIR", str(tmp_path))
    return tmp_path / "cuda"


def test_an_entry_is_built_once():
    build = mock.Mock(return_value=b"cubin")
    assert [cache.get("key", build), cache.get("key", build)] == [b"cubin"] * 2
    assert build.call_count == 1
    assert cache.get("other", lambda: b"other") == b"other"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.get("key", lambda: b"cubin")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("key", lambda: b"again") == b"again"
    assert cache.get("key", lambda: b"never") == b"again"


def test_a_failed_write_leaves_nothing_and_loses_nothing(folder, monkeypatch):
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError("No space left on device")))
    assert cache.get("key", lambda: b"cubin") == b"cubin"
    assert not list(folder.iterdir())


def test_processes_share_a_cache(folder, python):
    code = """
from samebits_cuda import cache
for i in range(150):
    assert cache.get(str(i), lambda: bytes([i]) * 100_000) == bytes([i]) * 100_000
"""
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(python, [code] * 3)) == [""] * 3
    assert sorted({path.suffix for path in folder.iterdir()}) == [".bin"]
    assert len(list(folder.iterdir())) == 150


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
            for path in (None, *tuning.MATMUL_PATHS):
                tile = tuning.matmul_tile(m, tiles, buffers.step_bytes(encoding), gpu, True, path)
                assert tile.shared_bytes <= gpu.shared_bytes
                assert tile.row_tiles <= tiles
                assert tile.stages >= 2


def test_no_matmul_follows_the_kernel_that_wrote_its_weight():
    backend, x = PlanningBackend(CARDS[-1]), np.ones((1, 64), np.float32)
    sb.matmul(sb.quantize(x, "q8_act", block_size=64), sb.quantize(x, "nf4"), backend=backend)
    *_, before, last = backend.launches
    assert (last.kernel.name, last.dependent) == ("matmul", True)
    assert (before.kernel.name, before.dependent) == ("fence", False)


def test_a_launch_goes_to_the_operands_device_and_the_callers_stream(monkeypatch):
    cuda, seen = mock.MagicMock(), []
    cuda.runtime.getDevice.return_value = 0

    def launch_kernel(function, blocks, *rest):
        *_, stream, parameters, _ = rest
        struct = ctypes.c_void_p.from_address(parameters).value
        device = cuda.runtime.setDevice.call_args.args[0]
        seen.append((device, stream, blocks, list((ctypes.c_int64 * 3).from_address(struct))))

    cuda.driver.launchKernel = launch_kernel
    monkeypatch.setattr(runtime, "_cupy", lambda: SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(arrays, "current_stream", lambda place: 77)
    launcher, kernel = runtime.Runtime(), Kernel.of("invert_columns", None)
    launcher._gpus["cuda:1"] = CARDS[1]
    launches = [Launch(kernel, blocks, [2**47, -1, 3], dependent=True) for blocks in (5, 0, 6)]
    launcher.launch(Place("cupy", "cuda:1"), launches)
    assert seen == [(1, 77, blocks, [2**47, -1, 3]) for blocks in (5, 6)]
    assert cuda.runtime.setDevice.call_args.args == (0,)
    assert cuda.driver.moduleLoadData.call_count == 1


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
