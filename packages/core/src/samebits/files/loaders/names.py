"""A model's layers as a loader names them, which is not always as its file does."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

# transformers can load only linear layers quantized, and its quantizers leave heads and routers.
# T5 overflows in half precision unless its `wo` stays float, so transformers insists on that.
_NOT_LINEAR = re.compile(
    r"emb(ed|d|\b|_)|norm|relative_attention_bias|router|lm_head\.|DenseReluDense\.wo\."
    r"|(^|\.)(wte|wpe|shared|classifier|score|gate|shared_expert_gate)\.weight$"
    r"|^(output|proj_out|vocab_projector|output_projection|(cls\.predictions\.)?decoder)\.weight$"
)
# An adaptive norm holds a large linear layer, as in Flux's `norm1.linear`. The last `proj_out` is
# taken too, since diffusers would read it in a skip list as every block's `proj_out`.
_NOT_LINEAR_IN_DIFFUSERS = re.compile(
    r"emb(ed|d|\b|_)|relative_attention_bias|router|(norm[^.]*|(^|\.)gate)\.weight$"
)

# A head that is tied to the embeddings has no tensor to give its name away.
_HEADS = {
    "bert": "cls.predictions.decoder",
    "biogpt": "output_projection",
    "distilbert": "vocab_projector",
    "modernbert": "decoder",
    "moonshine": "proj_out",
    "whisper": "proj_out",
}
_OTHER_HEADS = {
    "blip-2 instructblip instructblipvideo": "language_model.lm_head",
    "canary cohere_asr_v2": "proj_out",
    "gpt_neox_japanese": "embed_out",
    "kosmos-2 kosmos-2.5": "text_model.lm_head",
    "modernbert-decoder": "decoder",
    "speecht5": "text_decoder_postnet.lm_head",
    "t5gemma t5gemma2": "lm_head.out_proj",
    "trocr": "output_projection",
}
_HEADS_BY_TENSOR = (
    (r"(.*predictions)\.bias", r"\1.decoder"),
    (r"(.*lm_head)\.dense\.weight", r"\1.decoder"),
    (r"(generator_lm_head|pred_layer\.proj|lm_loss)\.bias", r"\1"),
)

EXPERT = re.compile(r"(.*\.experts)\.\d+\.")
"""One expert's matrix, of which transformers makes a stack in the module `experts`."""

_Step = tuple[str, str]
_INTO_MODEL = (r"^(?!model\.|lm_head)", "model.")
_RENAMINGS: dict[str, Sequence[_Step]] = {
    "aria audioflamingo3 aya_vision fuyu gemma3 glmasr got_ocr2 granite_speech granite_speech_plus "
    "internvl llava llava_next llava_next_video llava_onevision mistral3 mllama musicflamingo "
    "paligemma pp_chart2table qwen2_audio vibevoice_asr video_llava vipllava voxtral "
    "voxtral_realtime": (
        (r"^language_model\.lm_head", "lm_head"),
        (r"^language_model\.model\.", "language_model."),
        _INTO_MODEL,
    ),
    "qwen2_vl qwen2_5_vl": ((r"^model\.layers\.", "language_model.layers."), _INTO_MODEL),
    "clip_text_model clip_vision_model siglip_text_model siglip_vision_model": (
        (r"^(text|vision)_model\.", ""),
    ),
    "nemotron_h": ((r"^backbone\.", "model."),),
    "phimoe": ((r"block_sparse_moe\.gate$", "mlp.router"),),
}
"""For each set of model types, what transformers replaces in a name while it loads, in order."""
_RENAMINGS_OF_PARTS: dict[str, Sequence[_Step]] = {
    "clip_vision_model siglip_vision_model siglip2_vision_model": (
        (r"_tower\.vision_model\.", "_tower."),
    ),
    "audio-spectrogram-transformer beit deit ijepa vit vit_mae vit_msn vivit": (
        (r"encoder\.layer(\.\d+\.attention\.)attention\.([qkv])\w+", r"layers\1\2_proj"),
        (r"encoder\.layer\.(\d+)\.attention\.output\.dense", r"layers.\1.attention.o_proj"),
        (r"encoder\.layer\.(\d+)\.intermediate\.dense", r"layers.\1.mlp.fc1"),
        (r"encoder\.layer\.(\d+)\.output\.dense", r"layers.\1.mlp.fc2"),
    ),
}
"""These hold inside a larger model too."""
_LINEAR_ALL_THE_SAME = (".router", "vision_embed_tokens")


def is_diffusers(config: Mapping[str, Any]) -> bool:
    """Whether this is the config of a diffusers component. transformers' names its classes too."""
    return "_class_name" in config and "architectures" not in config


def is_linear_weight(name: str, *, diffusers: bool = False) -> bool:
    others = _NOT_LINEAR_IN_DIFFUSERS if diffusers else _NOT_LINEAR
    return f".{name}".endswith(".weight") and not others.search(name)


def model_types(config: Mapping[str, Any]) -> set[str]:
    """The model's own, and those of its parts, such as a vision tower."""
    parts = (part for part in config.values() if isinstance(part, dict))
    own = {config["model_type"]} if isinstance(config.get("model_type"), str) else set()
    return own.union(*map(model_types, parts))


def usual_head(config: Mapping[str, Any]) -> str:
    return _HEADS.get(str(config.get("model_type")), "lm_head")


def other_heads(config: Mapping[str, Any], tensors: Collection[str]) -> Iterator[str]:
    """The tied heads that `usual_head` does not give."""
    heads = [h for types, h in _OTHER_HEADS.items() if config.get("model_type") in types.split()]
    for pattern, head in _HEADS_BY_TENSOR if "model_type" in config else ():
        heads += [match.expand(head) for name in tensors if (match := re.fullmatch(pattern, name))]
    return (head for head in heads if f"{head}.weight" not in tensors)


def renamed(config: Mapping[str, Any], layers: Collection[str]) -> Iterator[str]:
    """transformers' names for those of a file's linear layers that it renames."""
    steps = [
        *_steps(_RENAMINGS, {str(config.get("model_type"))}),
        *_steps(_RENAMINGS_OF_PARTS, model_types(config)),
    ]
    # CLIP's halves keep their prefix under a projection.
    if "WithProjection" in str(config.get("architectures")):
        return
    for layer in layers:
        name = layer
        for pattern, replacement in steps:
            name = re.sub(pattern, replacement, name)
        is_linear = is_linear_weight(f"{layer}.weight") or name.endswith(_LINEAR_ALL_THE_SAME)
        if name != layer and is_linear and not EXPERT.match(layer):
            yield name


def _steps(table: Mapping[str, Sequence[_Step]], types: set[str]) -> list[_Step]:
    return [step for key, steps in table.items() if types & {*key.split()} for step in steps]


def is_skipped(layer: str, listed: Collection[str]) -> bool:
    """As transformers reads a skip list: an entry may be a name's start or its end."""
    return any(f"{layer}.".startswith(f"{entry}.") or layer.endswith(entry) for entry in listed)
