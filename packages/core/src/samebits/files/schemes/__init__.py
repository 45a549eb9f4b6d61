"""The layouts by name, and which of them a mapping or a safetensors checkpoint has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.errors import ArgumentError, FileError
from samebits.files import activations, jsons
from samebits.files.checkpoint import Checkpoint, describe
from samebits.files.folders.settings import CONFIG_KEY
from samebits.files.gguf import reader as gguf_reader
from samebits.files.schemes import gpt_oss
from samebits.files.schemes.awq import Awq
from samebits.files.schemes.base import Arrays, Config, Floats, Packing
from samebits.files.schemes.bitsandbytes import Bitsandbytes
from samebits.files.schemes.compressed_tensors import CompressedTensors
from samebits.files.schemes.fp8 import Fp8
from samebits.files.schemes.gpt_oss import GptOss
from samebits.files.schemes.gptq import Gptq, GptqV2
from samebits.files.schemes.modelopt import ModelOpt

GGUF = gguf_reader.LAYOUT
PACKINGS: Mapping[str, type[Packing]] = {
    packing.name: packing
    for packing in (
        Floats,
        Bitsandbytes,
        CompressedTensors,
        Awq,
        Gptq,
        GptqV2,
        GptOss,
        Fp8,
        ModelOpt,
    )
}
NAMES = (*PACKINGS, GGUF)

_INT4_MARKS = ("qweight", "qzeros", "weight_packed")
_CODE_DTYPES = ("int8", "int16", "int32", "uint", "float8")


def find(layout: str) -> str:
    for name in NAMES:
        if jsons.word(name) == jsons.word(layout):
            return name
    raise ArgumentError(f"layout is {layout!r}; expected one of {', '.join(NAMES)}")


def formats(layout: str) -> tuple[str, ...]:
    return gguf_reader.formats() if layout == GGUF else PACKINGS[layout].formats


def holding(*wanted: str) -> str | None:
    """The default layout of these formats: one whose usual format is among them, if it can be.

    If no layout holds them all, it is that of the first.
    """
    homes = [layout for layout in NAMES if set(wanted) <= set(formats(layout))]
    if not homes:
        return holding(wanted[0]) if len(wanted) > 1 else None
    return next((home for home in homes if set(formats(home)[:1]) & set(wanted)), homes[0])


def as_checkpoint(tensors: Mapping[str, Any]) -> Checkpoint:
    """Any mapping, in the default layout of its quantized tensors."""
    if isinstance(tensors, Checkpoint):
        return tensors
    entries = describe(tensors)
    wanted = dict.fromkeys(entry.format for entry in entries.values() if entry.encoding)
    return Checkpoint(entries, holding(*wanted) or Floats.name, {})


def for_loader(source: Checkpoint) -> Checkpoint:
    """Drops the activation scales. In other layouts, a tensor so named may be part of the model."""
    is_calibrated = source.layout in (CompressedTensors.name, ModelOpt.name)
    return activations.without_scales(source) if is_calibrated else source


def detect(arrays: Arrays, config: Config, path: Path) -> type[Packing]:
    method = jsons.word(config.get("quant_method") or "")
    if Bitsandbytes.shows_in(arrays):
        return Bitsandbytes
    if method == gpt_oss.FORMAT:
        return GptOss
    if method == "gptq":
        method = jsons.word(config.get("checkpoint_format") or config.get("format") or method)
        method = "marlin" if config.get("is_marlin_format") else method
    # vLLM's FP8 by tensor has ModelOpt's arrays.
    if method.startswith(ModelOpt.name) or (method == Fp8.name and arrays.prefixes("weight_scale")):
        return ModelOpt
    for packing in PACKINGS.values():
        if method == jsons.word(packing.name) or (not method and packing.shows_in(arrays)):
            return packing
    if method:
        packed = next(
            (n for n, a in arrays.items() if a.extent.dtype.startswith(_CODE_DTYPES)), None
        )
        known = ", ".join(name for name in PACKINGS if name != Floats.name)
        raise FileError(path, packed, f"it is quantized by {method}; samebits reads {known}")
    for array in arrays.prefixes(*_INT4_MARKS).values():
        # The arrays of GPTQ's two versions look alike, and a guess would shift every weight.
        raise array.fault(f"no config.json beside the file has a {CONFIG_KEY} that explains it")
    return Floats
