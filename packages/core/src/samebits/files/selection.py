"""Which tensors of a model are quantized. Only names and shapes are there to go by."""

import fnmatch
import re
import warnings
from collections.abc import Sequence

from samebits.errors import FileError
from samebits.files.checkpoint import Checkpoint

# transformers can load only linear layers quantized, and its quantizers leave heads and routers.
# T5 overflows in half precision unless its `wo` stays float, so transformers insists on that.
_NOT_LINEAR = re.compile(
    r"emb(ed|d|\b|_)|norm|relative_attention_bias|router|lm_head\.|DenseReluDense\.wo\."
    r"|(^|\.)(wte|wpe|shared|classifier|score|gate|shared_expert_gate)\.weight$"
    r"|^(output|proj_out|vocab_projector|output_projection|(cls\.predictions\.)?decoder)\.weight$"
)
# What llama.cpp computes with in float only, or finds too small to be worth it.
_GGML_FLOATS = re.compile(
    r"_norm\.weight|ffn_gate_inp|altup|laurel|per_layer_model_proj|position_embd|token_types"
    r"|ssm_conv1d|shortconv\.conv|attn_rel_b|\.rel_pos|\.patch_(embd|merger)|sam\.(pos_|neck|net_)"
    r"|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\.weight"
)
_CONV1D_MODELS = ("gpt2", "openai-gpt")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_fc|c_proj)\.weight$")


def is_transposed(checkpoint: Checkpoint, name: str) -> bool:
    """GPT-2 stores float weights as inputs by outputs, and quantized ones like every model."""
    return checkpoint.metadata.get("model_type") in _CONV1D_MODELS and bool(_CONV1D.search(name))


def select(
    checkpoint: Checkpoint, for_ggml: bool, include: Sequence[str], exclude: Sequence[str]
) -> list[str]:
    include, exclude = ([p] if isinstance(p, str) else p for p in (include, exclude))
    skipped, ranks = (_GGML_FLOATS, (2, 3, 4)) if for_ggml else (_NOT_LINEAR, (2,))
    names = [
        name
        for name, entry in checkpoint._entries.items()
        if entry.is_float and len(entry.shape) in ranks and entry.elems
        if f".{name}".endswith(".weight") and not skipped.search(name)
    ]

    def matches(name: str, patterns: Sequence[str]) -> bool:
        former = checkpoint._entries[name].former_name
        return _matches(name, patterns) or (former is not None and _matches(former, patterns))

    for pattern in include:
        if not any(matches(name, [pattern]) for name in names):
            cause = f"include pattern {pattern!r} matches no tensor that can be quantized"
            raise FileError(checkpoint._path, None, cause)
    for pattern in exclude:
        if not any(matches(name, [pattern]) for name in checkpoint):
            warnings.warn(f"exclude pattern {pattern!r} matches no tensor", stacklevel=3)
    return [n for n in names if matches(n, include or ["*"]) and not matches(n, exclude)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A shell pattern matches the whole name, or any run of its dotted parts."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)
