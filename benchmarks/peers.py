"""The other side of each benchmark. A peer that is not installed is left out."""

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from timing import Call, Multiplier, Timing, copies_for

NF4 = {"blocksize": 64, "quant_type": "nf4"}
GROUP = 128
# A 4-bit weight's own error is about a tenth.
_LARGEST_ERROR = 0.2
# torch._int_mm takes no fewer.
_LEAST_INT_MM_TOKENS = 32
_DISTRIBUTIONS = {"humming": "humming-kernels"}

_Layer = Callable[[torch.Tensor], torch.Tensor]


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def versions() -> dict[str, str]:
    modules = filter(is_installed, dict.fromkeys(peer.module for peer in MATMULS))
    return {name: importlib.metadata.version(_DISTRIBUTIONS.get(name, name)) for name in modules}


def _functional() -> Any:
    return importlib.import_module("bitsandbytes.functional")


def _clones(floats: torch.Tensor) -> list[torch.Tensor]:
    return [floats.clone() for _ in range(copies_for(floats.nbytes))]


def copy(floats: torch.Tensor) -> list[Call]:
    return [clone.clone for clone in _clones(floats)]


def rms_norm(floats: torch.Tensor) -> list[Call]:
    arguments = floats.shape[1:], floats[0].clone(), 1e-6
    return [functools.partial(torch.rms_norm, each, *arguments) for each in _clones(floats)]


def nf4_quantize(floats: torch.Tensor) -> list[Call]:
    return [functools.partial(_functional().quantize_4bit, each, **NF4) for each in _clones(floats)]


def nf4_dequantize(floats: torch.Tensor) -> list[Call]:
    copies = (
        _functional().quantize_4bit(floats, **NF4) for _ in range(copies_for(floats.nbytes // 4))
    )
    return [functools.partial(_functional().dequantize_4bit, *each) for each in copies]


def _cublas(floats: torch.Tensor) -> _Layer:
    return functools.partial(torch.nn.functional.linear, weight=floats.clone())


def _bitsandbytes_nf4(floats: torch.Tensor) -> _Layer:
    codes, state = _functional().quantize_4bit(floats, **NF4)
    multiply = importlib.import_module("bitsandbytes").matmul_4bit
    return lambda x: multiply(x, codes, quant_state=state)


def _bitsandbytes_int8(floats: torch.Tensor) -> _Layer:
    codes, absmax, _ = _functional().int8_vectorwise_quant(floats.half())

    def layer(x: torch.Tensor) -> torch.Tensor:
        x_codes, x_absmax, _ = _functional().int8_vectorwise_quant(x)
        return torch.ops.bitsandbytes.int8_scaled_mm(
            x_codes, codes, x_absmax, absmax, dtype=x.dtype
        )

    return layer


def _humming(floats: torch.Tensor) -> _Layer:
    config = {"dtype": "int4", "group_size": GROUP}
    kind = importlib.import_module("humming.layer").HummingLayer
    with torch.device(floats.device):
        layer = kind(*floats.shape, weight_config=config, torch_dtype=floats.dtype)
    layer.load_from_unquantized(floats)
    layer.transform()
    return layer


def _int4_groups(floats: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes around 8, and a scale per group."""
    groups = floats.float().reshape(len(floats), -1, GROUP)
    scales = groups.abs().amax(-1, keepdim=True) / 7.5
    codes = (groups / scales + 8).round().clamp(0, 15).to(torch.uint8)
    return codes.reshape(floats.shape), scales[..., 0].to(floats.dtype)


def _gemlite(floats: torch.Tensor) -> _Layer:
    """With its tuning for the H100, the same processor. It tunes itself on shapes not in that."""
    gemlite = importlib.import_module("gemlite")
    gemlite.load_config(str(Path(gemlite.__path__[0], "configs", "h100.json")))
    codes, scales = _int4_groups(floats)
    scales = scales.reshape(-1, 1)
    helper = gemlite.helper.A16W4_HQQ_INT(device=str(floats.device), dtype=floats.dtype)
    return helper.from_weights(codes, scales, torch.full_like(scales, 8))


def _torch_int4(floats: torch.Tensor) -> _Layer:
    codes, scales = _int4_groups(floats)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    factors = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, factors)


def _torch_int8(floats: torch.Tensor) -> _Layer:
    def quantized(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = values.abs().amax(-1, keepdim=True) / 127
        return (values / scales).round().clamp(-127, 127).to(torch.int8), scales

    codes, scales = quantized(floats)

    def layer(x: torch.Tensor) -> torch.Tensor:
        x_codes, x_scales = quantized(x)
        if len(x) < _LEAST_INT_MM_TOKENS:
            x_codes = torch.nn.functional.pad(x_codes, (0, 0, 0, _LEAST_INT_MM_TOKENS - len(x)))
        return torch._int_mm(x_codes, codes.T)[: len(x)] * x_scales * scales.T

    return layer


class Peer(NamedTuple):
    name: str
    format: str
    module: str
    bits: int
    layer: Callable[[torch.Tensor], _Layer]
    x_dtype: torch.dtype = torch.bfloat16

    def matmul(self, floats: torch.Tensor) -> Multiplier:
        """Its result must be near the float product, or it was called wrongly."""
        layers = [self.layer(floats) for _ in range(copies_for(floats.numel() * self.bits // 8))]

        def calls(x: torch.Tensor) -> list[Call]:
            exact, x = (x @ floats.T).float(), x.to(self.x_dtype)
            error = (layers[0](x) - exact).norm() / exact.norm()
            if not error < _LARGEST_ERROR:
                raise SystemExit(
                    f"{self.name} {self.format} is off by {error:.2f}, so it is not timed"
                )
            return [functools.partial(layer, x) for layer in layers]

        return calls


MATMULS = (
    Peer("cuBLAS", "bf16", "torch", 16, _cublas),
    Peer("Humming", "int4_group", "humming", 4, _humming),
    # Its tuning is for f16.
    Peer("GemLite", "int4_group", "gemlite", 4, lambda w: _gemlite(w.half()), torch.float16),
    Peer("torch", "int4_group", "torch", 4, _torch_int4),
    Peer("torch", "int8_rowwise", "torch", 8, _torch_int8),
    Peer("bitsandbytes", "nf4", "bitsandbytes", 4, _bitsandbytes_nf4),
    Peer("bitsandbytes", "int8_rowwise", "bitsandbytes", 8, _bitsandbytes_int8, torch.float16),
)


def q4_k_quantize_on_cpu(floats: torch.Tensor) -> Timing:
    """ggml's reference quantizer, once, on one thread. SAMEBITS_LIBGGML is libggml-base's path."""
    function = ctypes.CDLL(os.environ["SAMEBITS_LIBGGML"]).quantize_row_q4_K_ref
    x = floats.float().cpu()
    blocks = torch.zeros(x.numel(), dtype=torch.uint8)
    start = time.perf_counter()
    function(*(ctypes.c_void_p(each.data_ptr()) for each in (x, blocks)), ctypes.c_int64(x.numel()))
    return Timing(*[1e6 * (time.perf_counter() - start)] * 3)
