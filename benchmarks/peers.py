"""The other side of each benchmark: a device copy, cuBLAS and bitsandbytes."""

import functools

import bitsandbytes
import torch
from bitsandbytes import functional

from timing import Call, copies_for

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
