"""What a checkpoint says of its model. A setting that would not be followed is refused."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from samebits import spec
from samebits.errors import ArgumentError
from samebits.files import consistency
from samebits.files.checkpoint import Checkpoint
from samebits.files.gguf import config as gguf_config
from samebits.files.schemes import GGUF
from samebits.nn.tables import rotary_table

_QKV, _MLP = ("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up", "ffn_down")
_WINDOWS = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
# The keys that each family has of its own, with transformers' defaults.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "layer_types": None, **_WINDOWS},
    "qwen3": {"max_position_embeddings": 32768, "layer_types": None, **_WINDOWS}
    | {"attention_bias": False, "head_dim": 128},
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
_SHARED: dict[str, Any] = {
    **dict.fromkeys((*_SIZES, "model_type", "num_hidden_layers", "num_key_value_heads")),
    **dict.fromkeys(("head_dim", "rope_scaling", "rope_parameters")),
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
# Settings that are followed only with these values.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "pruned_heads": ({},),
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window", "use_mrope"), (False,)),
    **dict.fromkeys(("rope_interleaved", "add_cross_attention", "is_encoder_decoder"), (False,)),
}
# These describe training, files, labels and other libraries' generating, and change no logit.
_HARMLESS = re.compile(
    r"_.*|architectures|(torch_)?dtype|.*_version|transformers[._].*|unsloth_.*|is_llama_config"
    r"|quantization_config|.*_token_id|.*_dropout|initializer_range|pretraining_tp|use_cache"
    r"|gradient_checkpointing|output_.*|return_dict.*|torchscript|use_bfloat16|tf_legacy_loss"
    r"|attn_implementation|chunk_size_feed_forward|id2label|label2id|is_decoder|tie_encoder_decoder"
    r"|(max|min)_(sequence_)?length|do_sample|early_stopping|num_beam.*|num_return_sequences"
    r"|temperature|top_[kp]|typical_p|.*_penalty|.*no_repeat_ngram_size|remove_invalid_values"
)


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    windows: tuple[int | None, ...]
    """One for each block."""
    eps: float
    theta: float
    scaling: Mapping[str, Any]
    interleaved: bool
    """Whether the rows of Q and K are in the order of a Llama's GGUF."""
    biased: tuple[str, ...]
    """The layers of a block that have a bias."""
    tied: bool
    context: int
    """The most positions that the model was made for, and that attention takes."""

    @property
    def norms_heads(self) -> bool:
        return self.family == "qwen3"


def read(checkpoint: Checkpoint, ignored: Collection[str]) -> Config:
    is_gguf = checkpoint.layout == GGUF
    given = gguf_config.of(checkpoint) if is_gguf else checkpoint.metadata
    defaults, family = _defaults(given), given["model_type"]
    unread = gguf_config.unread_keys(checkpoint) if is_gguf else _unread(given, defaults)
    for key in (key for key in unread if key not in ignored):
        raise ArgumentError(
            f"its config has {key} = {checkpoint.metadata[key]!r:.60}, which a {family} would not "
            "follow here; if that changes nothing, name the key in ignore_keys, or --ignore-key"
        )
    consistency.check_config(checkpoint)
    return _checked(defaults | dict(given), checkpoint if is_gguf else None)


def of_transformers(given: Mapping[str, Any]) -> Config:
    """For a model that transformers has built, which has ignored the keys that it does not know."""
    defaults = _defaults(given)
    for key in (key for key in _unread(given, defaults) if key in _NEUTRAL):
        raise ArgumentError(f"its config has {key} = {given[key]!r:.60}")
    return _checked(defaults | dict(given), None)


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(family := given.get("model_type"), str) or family not in _FAMILIES:
        found = f"its model_type is {family!r}" if family else "it has no config with a model_type"
        raise ArgumentError(f"{found}; Model runs {', '.join(_FAMILIES)}")
    return _SHARED | _FAMILIES[family]


def _checked(keys: Mapping[str, Any], gguf: Checkpoint | None) -> Config:
    try:
        config = _config(keys, gguf)
        rotary_table(1, config.head_size, config.theta, config.scaling)
    except ArgumentError:
        raise
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise ArgumentError(f"its config makes no model: {error!r}") from error
    return config


def _unread(given: Mapping[str, Any], known: Collection[str]) -> list[str]:
    return [
        key
        for key, value in given.items()
        if not (key in known or _HARMLESS.fullmatch(key) or value in (None, *_NEUTRAL.get(key, ())))
    ]


def _count(keys: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if keys[key] is None else keys[key]
    if type(value) is not int or value < 1:
        raise ArgumentError(f"its config's {key} is {value!r:.40}; expected a positive integer")
    return value


def _config(keys: Mapping[str, Any], gguf: Checkpoint | None) -> Config:
    family = keys["model_type"]
    vocabulary, hidden, inner, heads = (_count(keys, key) for key in _SIZES)
    key_heads = _count(keys, "num_key_value_heads", heads)
    head_size = _count(keys, "head_dim", hidden // heads)
    if head_size not in range(32, 257, 16) or heads % key_heads:
        raise ArgumentError(
            f"it has {heads} heads over {key_heads}, of {head_size} elements; attention takes "
            "whole groups of heads, of 32 to 256 elements in steps of 16"
        )
    if not 0 <= (eps := float(keys["rms_norm_eps"])) <= 1:
        raise ArgumentError(f"its config's rms_norm_eps is {eps}; expected 0 to 1")
    context = _count(keys, "max_position_embeddings")
    scaling = consistency.rope_parameters(keys)
    theta = scaling.pop("rope_theta")
    if scaling["rope_type"] == "yarn":
        reach = scaling["original_max_position_embeddings"] * scaling.get("factor", 1)
        context = max(context, int(reach))
    own = {key: keys[key] for key in _FAMILIES[family]}
    biased = (*_QKV, "attn_output") if own.get("attention_bias") else _QKV * (family == "qwen2")
    biased += _MLP * bool(own.get("mlp_bias"))
    if gguf is not None:
        biased = tuple(n for n in (*_QKV, "attn_output", *_MLP) if f"blk.0.{n}.bias" in gguf)
    return Config(
        family=family,
        vocabulary=vocabulary,
        hidden=hidden,
        inner=inner,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        windows=_windows(own, _count(keys, "num_hidden_layers")),
        eps=eps,
        theta=theta,
        scaling=scaling,
        interleaved=gguf is not None and family == "llama",
        biased=biased,
        tied=bool(keys["tie_word_embeddings"]),
        context=min(context, spec.load().constants("attention").max_keys),
    )


def _windows(own: Mapping[str, Any], blocks: int) -> tuple[int | None, ...]:
    slides = own.get("use_sliding_window", True) and own.get("sliding_window") is not None
    window = _count(own, "sliding_window") if slides else None
    if (kinds := own.get("layer_types")) is None:
        return tuple(
            window if i >= own.get("max_window_layers", 0) else None for i in range(blocks)
        )
    by_kind = {"full_attention": None, "sliding_attention": window}
    if len(kinds) != blocks or set(kinds) - by_kind.keys():
        raise ArgumentError(f"its layer_types must give each block one of {', '.join(by_kind)}")
    return tuple(by_kind[kind] for kind in kinds)
