"""The layouts by name, and which of them a mapping or a safetensors checkpoint has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.errors import ArgumentError, FileError
from samebits.files import jsons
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

GGUF = gguf_reader.LAYOUT
# A format's default layout is the first that holds it.
PACKINGS: Mapping[str, type[Packing]] = {
    packing.name: packing
    for packing in (Floats, Bitsandbytes, CompressedTensors, Awq, Gptq, GptqV2, GptOss, Fp8)
}
NAMES = (*PACKINGS, GGUF)

_INT4_MARKS = ("qweight", "qzeros", "weight_packed")
_NARROW = ("int8", "int16", "int32", "uint", "float8")


def find(layout: str) -> str:
    for name in NAMES:
        if jsons.word(name) == jsons.word(layout):
            return name
    raise ArgumentError(f"layout is {layout!r}; expected one of {', '.join(NAMES)}")


def formats(layout: str) -> tuple[str, ...]:
    return gguf_reader.formats() if layout == GGUF else PACKINGS[layout].formats


def holding(format: str) -> str | None:
    return next((layout for layout in NAMES if format in formats(layout)), None)


def as_checkpoint(tensors: Mapping[str, Any]) -> Checkpoint:
    """Any mapping, in the default layout of its first quantized tensor."""
    if isinstance(tensors, Checkpoint):
        return tensors
    entries = describe(tensors)
    homes = (holding(entry.format) for entry in entries.values() if entry.encoding)
    return Checkpoint(entries, next(homes, None) or Floats.name, {})


def detect(arrays: Arrays, config: Config, path: Path) -> type[Packing]:
    method = jsons.word(config.get("quant_method") or "")
    if Bitsandbytes.shows_in(arrays):
        return Bitsandbytes
    if method == gpt_oss.FORMAT:
        return GptOss
    if method == "gptq":
        method = jsons.word(config.get("checkpoint_format") or config.get("format") or method)
        method = "marlin" if config.get("is_marlin_format") else method
    for packing in PACKINGS.values():
        if method == jsons.word(packing.name) or (not method and packing.shows_in(arrays)):
            return packing
    packed = next((name for name, a in arrays.items() if a.extent.dtype.startswith(_NARROW)), None)
    # ModelOpt's file of settings often stays beside weights that were decoded.
    if method and (packed or method != "modelopt"):
        known = ", ".join(name for name in PACKINGS if name != Floats.name)
        raise FileError(path, packed, f"it is quantized by {method}; samebits reads {known}")
    for array in arrays.prefixes(*_INT4_MARKS).values():
        # The arrays of GPTQ's two versions look alike, and a guess would shift every weight.
        raise array.fault(f"no config.json beside the file has a {CONFIG_KEY} that explains it")
    return Floats
