"""The other side of each benchmark: a device copy, cuBLAS, bitsandbytes and ggml."""

import ctypes
import functools
import os
import time

import bitsandbytes
import torch
from bitsandbytes import functional

from timing import Call, Timing, copies_for

NF4 = {"blocksize": 64, "quant_type": "nf4"}
VERSIONS = {"torch": torch.__version__, "bitsandbytes": bitsandbytes.__version__}


def _clones(floats: torch.Tensor) -> list[torch.Tensor]:
    return [floats.clone() for _ in range(copies_for(floats.nbytes))]


def _nf4_copies(floats: torch.Tensor) -> list[tuple[torch.Tensor, object]]:
    return [functional.quantize_4bit(floats, **NF4) for _ in range(copies_for(floats.nbytes // 4))]


def copy(floats: torch.Tensor) -> list[Call]:
    return [clone.clone for clone in _clones(floats)]


def cublas(x: torch.Tensor, floats: torch.Tensor) -> list[Call]:
    return [functools.partial(torch.nn.functional.linear, x, clone) for clone in _clones(floats)]


def nf4_quantize(floats: torch.Tensor) -> list[Call]:
    return [functools.partial(functional.quantize_4bit, clone, **NF4) for clone in _clones(floats)]


def nf4_dequantize(floats: torch.Tensor) -> list[Call]:
    return [functools.partial(functional.dequantize_4bit, *each) for each in _nf4_copies(floats)]


def nf4_matmul(x: torch.Tensor, floats: torch.Tensor) -> list[Call]:
    return [
        functools.partial(bitsandbytes.matmul_4bit, x, codes, quant_state=state)
        for codes, state in _nf4_copies(floats)
    ]


def q4_k_quantize_on_cpu(floats: torch.Tensor) -> Timing:
    """ggml's reference quantizer, once, on one thread. SAMEBITS_LIBGGML is libggml-base's path."""
    function = ctypes.CDLL(os.environ["SAMEBITS_LIBGGML"]).quantize_row_q4_K_ref
    x = floats.float().cpu()
    blocks = torch.zeros(x.numel(), dtype=torch.uint8)
    start = time.perf_counter()
    function(*(ctypes.c_void_p(each.data_ptr()) for each in (x, blocks)), ctypes.c_int64(x.numel()))
    return Timing(*[1e6 * (time.perf_counter() - start)] * 3)
