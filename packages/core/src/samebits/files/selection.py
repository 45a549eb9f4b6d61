"""Which tensors of a model are quantized. Only names and shapes are there to go by."""

import fnmatch
import re
import warnings
from collections.abc import Collection, Mapping, Sequence

from samebits.errors import ArgumentError, FileError
from samebits.files.checkpoint import Checkpoint
from samebits.files.faults import blame
from samebits.files.loaders.names import is_diffusers, is_linear_weight
from samebits.files.schemes import GGUF
from samebits.files.schemes.base import is_stack
from samebits.files.schemes.gpt_oss import GptOss

# What llama.cpp computes with in float only, or finds too small to be worth it.
_GGML_FLOATS = re.compile(
    r"_norm\.weight|ffn_gate_inp|altup|laurel|per_layer_model_proj|position_embd|token_types"
    r"|ssm_conv1d|shortconv\.conv|attn_rel_b|\.rel_pos|\.patch_(embd|merger)|sam\.(pos_|neck|net_)"
    r"|time_mix_(first|[wvag][012]|decay_w[12]|lerp_fused)\.weight"
)
_CONV1D_MODELS = ("gpt2", "openai-gpt")
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_fc|c_proj)\.weight$")
_GPT_OSS_EXPERTS = re.compile(r"experts\.(gate_up|down)_proj$")
_STACK_FORMATS = ("nf4", "fp4", "mxfp4", "fp8_block")


def is_transposed(checkpoint: Checkpoint, name: str) -> bool:
    """Whether the float weight is inputs by outputs. A quantized one is always the reverse."""
    family = checkpoint.metadata.get("model_type")
    if _GPT_OSS_EXPERTS.search(name):
        # Its biases give gpt-oss away in a file without a config.
        return family == "gpt_oss" or f"{name}_bias" in checkpoint
    return family in _CONV1D_MODELS and bool(_CONV1D.search(name))


def takes(checkpoint: Checkpoint, name: str, format: str) -> bool:
    """Whether a loader of safetensors can use a tensor of this kind in this format."""
    shape, family = checkpoint._entries[name].shape, checkpoint.metadata.get("model_type")
    if not is_stack(name, shape):
        return len(shape) == 2 and (format != "mxfp4" or family is None)
    if family is None:
        return format in _STACK_FORMATS
    # transformers loads no other quantized stack. Decoding FP8, it even ignores a stack's scales.
    return (format, family) == ("mxfp4", "gpt_oss")


def _is_candidate(checkpoint: Checkpoint, name: str, format: str, layout: str) -> bool:
    entry, is_weight = checkpoint._entries[name], f".{name}".endswith(".weight")
    if not entry.is_float or not entry.elems:
        return False
    if layout == GGUF:
        return is_weight and len(entry.shape) > 1 and not _GGML_FLOATS.search(name)
    diffusers = is_diffusers(checkpoint.metadata)
    is_linear = is_stack(name, entry.shape) or is_linear_weight(name, diffusers=diffusers)
    return is_linear and takes(checkpoint, name, format)


def select(
    checkpoint: Checkpoint,
    format: str,
    layout: str,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> list[str]:
    names = [name for name in checkpoint if _is_candidate(checkpoint, name, format, layout)]
    if not names and layout == GptOss.name:
        cause = f"it has no experts of gpt-oss; for other weights in {format}, write a GGUF"
        raise FileError(checkpoint._path, None, cause)
    for name, entry in checkpoint._entries.items():
        if entry.is_float and is_stack(name, entry.shape) and name not in names:
            message = f"stacked experts, such as {name}, stay float in the layout {layout}"
            warnings.warn(message, stacklevel=3)
            break
    former = {name: entry.former_name for name, entry in checkpoint._entries.items()}
    with blame(checkpoint._path):
        return narrow(names, checkpoint, include, exclude, former)


def narrow(
    candidates: Collection[str],
    every: Collection[str],
    include: Sequence[str],
    exclude: Sequence[str],
    aliases: Mapping[str, str | None] | None = None,
) -> list[str]:
    """The candidates that a caller's patterns leave. `every` has all of the model's names."""
    include, exclude = ([p] if isinstance(p, str) else p for p in (include, exclude))

    def matches(name: str, patterns: Sequence[str]) -> bool:
        alias = aliases[name] if aliases else None
        return matches_any(name, patterns) or bool(alias and matches_any(alias, patterns))

    for pattern in include:
        if not any(matches(name, [pattern]) for name in candidates):
            raise ArgumentError(
                f"include pattern {pattern!r} matches no tensor that can be quantized"
            )
    for pattern in exclude:
        if not any(matches(name, [pattern]) for name in every):
            warnings.warn(f"exclude pattern {pattern!r} matches no tensor", stacklevel=4)
    return [n for n in candidates if matches(n, include or ["*"]) and not matches(n, exclude)]


def matches_any(name: str, patterns: Sequence[str]) -> bool:
    """A shell pattern matches the whole name, or any run of its dotted parts."""
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)
