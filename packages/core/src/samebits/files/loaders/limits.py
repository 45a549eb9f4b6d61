"""The layers that transformers cannot load or run quantized, though they are named like others."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from samebits.files.checkpoint import Checkpoint
from samebits.files.loaders.names import EXPERT, is_diffusers, is_linear_weight, model_types

_BNB, _COMPRESSED, _AWQ, _FP8 = "bitsandbytes", "compressed-tensors", "awq", "fp8"
_PACKED = "packed"
"""compressed-tensors, with a layer's `weight` replaced by `weight_packed`."""
_RICH_SCALES = "rich scales"
"""compressed-tensors, with zero points, a second level of scales, or blocks of rows."""
_ATTENTION = "in_proj_weight"
"""torch's MultiheadAttention has this matrix, and never calls the `out_proj` beside it."""


class _Limit(NamedTuple):
    storage: tuple[str, ...]
    types: str
    """The model types that it holds for, or "" for all."""
    pattern: str
    reason: str


_READS = "reads the weight without calling the layer"
_INITIALIZES = "looks for the float weight while it sets the model up"
_STACKS = "stacks the experts while it loads"
_NOT_LINEAR = "has another class of layer there than the one that it swaps"
_KEEPS = "insists on floats there"
_LIMITS = (
    _Limit((_BNB, _RICH_SCALES), "", EXPERT.pattern, _STACKS),
    _Limit((_BNB,), "falcon", "", _NOT_LINEAR),
    _Limit((_COMPRESSED, _AWQ, _FP8), "gpt2 openai-gpt", r"\.(c_\w+|q_attn)\.", _NOT_LINEAR),
    _Limit((_BNB, _PACKED, _AWQ), "ctrl", r"(^|\.)w\.", _NOT_LINEAR),
    _Limit((_BNB, _PACKED, _AWQ), "ibert", r"encoder\.layer\.", _NOT_LINEAR),
    _Limit((_BNB, _AWQ), "mamba", r"\.dt_proj\.", _READS),
    _Limit((_BNB,), "blip-2", r"^qformer\.", _KEEPS),
    _Limit((_BNB,), "deepseek_v32 glm_moe_dsa", r"indexer\.weights_proj\.", _KEEPS),
    _Limit(
        (_PACKED,),
        "blt cvt dinov2 dinov2_with_registers falcon hiera ijepa kosmos-2 longt5 modernbert "
        "modernbert-decoder mt5 pix2struct pop2piano pvt pvt_v2 recurrent_gemma rwkv siglip "
        "siglip2 switch_transformers t5 udop umt5 xlstm",
        "",
        _INITIALIZES,
    ),
    _Limit(
        (_PACKED,),
        "siglip_vision_model siglip2_vision_model",
        r"vision_(tower|model)\.|^(encoder|head)\.",
        _INITIALIZES,
    ),
    _Limit((_PACKED,), "falcon_mamba mamba mamba2", r"\.(dt|out)_proj\.", _INITIALIZES),
    _Limit((_PACKED,), "gpt_bigcode", r"\.c_proj\.", _INITIALIZES),
    _Limit((_PACKED,), "nanochat", r"\.o_proj\.", _INITIALIZES),
    _Limit((_PACKED,), "speecht5 wav2vec2", r"feature_projection\.", _INITIALIZES),
)
"""Found with transformers 5.27. Other runtimes load the layouts that are not named here."""
_RESHAPED = (
    "axk2 deepseek_v4 dots3_note ergo ernie4_5_vl_moe gte hrm_text inkling2 inkling2_loop "
    "jina_embeddings_v3 kimi_k25 lara_mini llava_onevision1_5 molmo2 molmo3 nemo_speechlm "
    "nemotron_h_omni neomme nomic_bert param2moe pi0 pi05 qianfan_ocr sarvam_moe shieldgemma2 "
    "step3p7 ultravbert unlimited_ocr voxtral_realtime"
)
"""transformers splits or renames layers of these types in ways that samebits does not follow."""
_RENAMED = (
    "bailing_hybrid cohere_asr cohere_asr_v2 cosmos3_edge cosmos3_omni dinov2 "
    "dinov2_with_registers dory exaone glm5_next hy_v3 hy_v4 hy_v4_vl hyperclovax_vision_v2 "
    "inkling2_loop_text inkling2_text inkling_mm_model kimi_linear kyutai_speech_to_text laguna "
    "lfm3_vl minicpm5_moe minimax_m3_vl mistral_large4 ovis2_5 paddleocr_vl qwen2_5_omni_thinker "
    "qwen3_omni_moe_thinker segformer swin t5gemma2 ultrabert"
)
"""The same, but it matters only if one of their linear layers stays float."""


def _storage(layout: str, format: str, symmetric: bool) -> set[str]:
    if layout != _COMPRESSED:
        return {layout}
    traits = {
        _PACKED: not format.startswith("fp8"),
        _RICH_SCALES: format in ("nvfp4", "fp8_block") or not symmetric,
    }
    return {layout, *(trait for trait, holds in traits.items() if holds)}


def _obstacles(
    checkpoint: Checkpoint, names: Iterable[str], storage: Collection[str]
) -> dict[str, str]:
    """For each of these tensors that transformers cannot use when it is so stored, the reason."""
    types = model_types(checkpoint.metadata)
    limits = [
        limit
        for limit in _LIMITS
        if any(each in storage for each in limit.storage)
        and types.intersection(limit.types.split() or types)
    ]
    checks_attention = bool(types) and any(each in storage for each in (_BNB, _PACKED, _AWQ))
    found = {}
    for name in names:
        reasons = [limit.reason for limit in limits if re.search(limit.pattern, name)]
        if checks_attention and name.removesuffix("out_proj.weight") + _ATTENTION in checkpoint:
            reasons.append(_READS)
        if reasons:
            found[name] = reasons[0]
    return found


def _experts(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    """The experts' matrices that transformers stacks while it loads."""
    return [name for name in names if EXPERT.match(name) and "model_type" in checkpoint.metadata]


def _has_own_code(checkpoint: Checkpoint) -> bool:
    """Such a model may have other layers than transformers' class of its type."""
    return "auto_map" in checkpoint.metadata


def needs_symmetry(checkpoint: Checkpoint, names: Iterable[str]) -> bool:
    """Whether transformers can load these as int4 in the checkpoint's layout only if symmetric."""
    is_bound = checkpoint.layout == _COMPRESSED and not _has_own_code(checkpoint)
    return is_bound and bool(_experts(checkpoint, names))


def loadable(
    checkpoint: Checkpoint, names: list[str], format: str, layout: str
) -> tuple[Checkpoint, list[str]]:
    """Leaves out the tensors that transformers can use only as floats, unless that leaves none."""
    storage = _storage(layout, format, symmetric=True)
    found = _obstacles(checkpoint, names, storage)
    if _PACKED in storage:
        # Beside packed layers, transformers cannot load experts as floats either.
        found = {name: why for name, why in found.items() if why != _STACKS}
    if len(found) in (0, len(names)) or _has_own_code(checkpoint):
        return checkpoint, names
    entries = dict(checkpoint._entries)
    share = sum(entries[name].elems for name in found) / sum(entries[name].elems for name in names)
    name, reason = next(iter(found.items()))
    warnings.warn(
        f"{share:.0%} of the linear layers' weights, such as {name}, stay float in the layout "
        f"{layout}, since transformers {reason}; quantize --include '*' (include='*') takes them "
        "too, for samebits' own loaders",
        stacklevel=3,
    )
    # transformers compiles each entry of this skip list again for every module of the model.
    for name in found if layout == _BNB else ():
        if expert := EXPERT.match(name):
            entries[name] = dataclasses.replace(entries[name], skipped_as=expert[1])
    left = [name for name in names if name not in found]
    return checkpoint._derive(entries, checkpoint.layout, checkpoint.metadata), left


def warn_if_unloadable(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    """`config` has the quantization settings that were written for the checkpoint."""
    if config and (fault := next(_faults(checkpoint, config), None)):
        own_code = " or the model's own code" * _has_own_code(checkpoint)
        warnings.warn(f"{fault}; open this checkpoint with samebits.torch{own_code}", stacklevel=3)


def _faults(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Iterator[str]:
    layout, entries = checkpoint.layout, checkpoint._entries
    if is_diffusers(checkpoint.metadata) and layout not in (_BNB, "modelopt"):
        yield f"diffusers cannot load the layout {layout}"
    groups = config.get("config_groups", {}).values()
    symmetric = all(group["weights"]["symmetric"] for group in groups)
    floats = [
        n for n, e in entries.items() if e.is_float and len(e.shape) == 2 and is_linear_weight(n)
    ]
    for format in dict.fromkeys(entry.format for entry in entries.values() if entry.encoding):
        storage = _storage(layout, format, symmetric)
        names = (name for name, entry in entries.items() if entry.format == format)
        kind = f"{format}{' with zero points' * (not symmetric)} in the layout {layout}"
        for name, reason in _obstacles(checkpoint, names, storage).items():
            yield f"transformers cannot use {name} as {kind}, since it {reason}"
        for name in _experts(checkpoint, floats) if _PACKED in storage else ():
            yield f"transformers cannot load {name} as floats beside {kind}"
    family = checkpoint.metadata.get("model_type")
    unfollowed = _RESHAPED.split() + _RENAMED.split() * any(not EXPERT.match(n) for n in floats)
    if layout in (_BNB, _COMPRESSED, _AWQ) and family in unfollowed:
        yield f"transformers renames or splits the layers of {family}, and may not load them"
