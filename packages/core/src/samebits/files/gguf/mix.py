"""The type of each tensor of a GGUF, as llama.cpp's quantizer chooses it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits.files.checkpoint import Checkpoint
from samebits.files.faults import need
from samebits.formats.encoding import Encoding

MIXES = {"q3_k_m": "q3_k", "q4_k_s": "q4_k", "q4_k_m": "q4_k", "q5_k_m": "q5_k"}
"""Each mix, with the format of most of its tensors."""
# What each format gives way to, for rows that are not whole K-quant blocks.
_FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
# These fall back to q8_0 where llama.cpp takes q5_1, since their released bytes must not change.
_WITHOUT_Q5_1 = ("q5_k", "q4_k_m")
# How many of the first attn_v tensors get q5_k. The other mixes spread q6_k over the layers.
_FIRST_VALUES = {"q3_k_m": 2, "q4_k_s": 4}
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
_LAYER = re.compile(r"blk\.(\d+)\.")
_LLAMAS = ("llama", "llama-embed")
# How llama.cpp knows a 70B model. A Llama whose heads share no values is the 65B.
_70B_LAYERS = {**dict.fromkeys((*_LLAMAS, "qwen2", "deci", "olmo"), 80), "jais2": 68}


def choose(
    checkpoint: Checkpoint, names: Sequence[str], format: str, params: Mapping[str, Any]
) -> dict[str, Encoding]:
    """A tensor whose rows fit no type is left out, and so stays float."""
    wanted = _mixed(checkpoint, names, format) if format in MIXES else dict.fromkeys(names, format)
    fallbacks = _FALLBACKS | ({"q5_k": "q8_0"} if format in _WITHOUT_Q5_1 else {})
    chosen = {}
    for name, first in wanted.items():
        for kind in (first, fallbacks.get(first, first)):
            encoding = Encoding.of(kind, params)
            if checkpoint._entries[name].shape[-1] % (encoding.block_elems or 1) == 0:
                chosen[name] = encoding
                break
    return chosen


def stamp(metadata: Mapping[str, Any], format: str) -> dict[str, Any]:
    """The metadata with the two keys that say how a file was quantized."""
    gguf, name = need("gguf"), f"MOSTLY_{format.upper()}"
    kinds = gguf.LlamaFileType.__members__
    # A format without a code of its own takes that of the nearest mix.
    code = next(kinds[name + mix] for mix in ("", "_S", "_MOE") if name + mix in kinds)
    return {
        **metadata,
        "general.quantization_version": np.uint32(gguf.GGML_QUANT_VERSION),
        "general.file_type": np.uint32(code),
    }


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and the last eighth of the layers, and every third between them."""
    eighth = count // 8
    return not eighth <= index < 7 * count // 8 or (index - eighth) % 3 == 2


def _layer(name: str) -> int:
    return int(match[1]) if (match := _LAYER.match(name)) else -1


def _mixed(checkpoint: Checkpoint, names: Sequence[str], mix: str) -> dict[str, str]:
    usual = MIXES[mix]
    family = str(checkpoint.metadata.get("general.architecture"))

    def number(key: str) -> int:
        value = checkpoint.metadata.get(f"{family}.{key}")
        return int(value) if isinstance(value, int | np.integer) else 0

    layers = number("block_count") or 1 + max(map(_layer, checkpoint), default=0)
    values = sorted(filter(_VALUES.search, checkpoint), key=lambda name: (_layer(name), name))
    position = {name: index for index, name in enumerate(values)}
    head = "output.weight" if "output.weight" in checkpoint else "token_embd.weight"
    eight_experts, falcon = number("expert_count") == 8, family == "falcon"
    shares_values = 0 < number("attention.head_count_kv") < number("attention.head_count")
    is_70b = layers == _70B_LAYERS.get(family) and (family not in _LLAMAS or shares_values)

    raised = "q4_k" if usual == "q3_k" else usual

    def of_values(index: int) -> str:
        if mix in _FIRST_VALUES:
            return "q5_k" if is_70b or index < _FIRST_VALUES[mix] else raised
        return "q6_k" if _gets_more_bits(index, len(values)) else "q5_k" if is_70b else usual

    def of_down(layer: int) -> str:
        is_first, gets_more = layer < layers // 16, _gets_more_bits(layer, layers)
        if mix == "q3_k_m":
            return "q5_k" if is_first else raised if gets_more or not falcon else usual
        if mix == "q4_k_s":
            return "q5_k" if not falcon and layer < layers // 8 else usual
        if not gets_more:
            return usual
        return "q5_k" if falcon and usual == "q4_k" and not is_first else "q6_k"

    def kind(name: str) -> str:
        if name == head:
            return "q8_0" if falcon else "q6_k"
        if eight_experts and (name in position or "attn_k.weight" in name):
            return "q8_0"
        if name in position:
            return of_values(position[name])
        if "ffn_down" in name:
            return of_down(_layer(name))
        if not falcon and "attn_output.weight" in name:
            return "q5_k" if eight_experts else raised
        return usual

    return {name: kind(name) for name in names}
