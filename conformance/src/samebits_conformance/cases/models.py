"""Tiny models of each family, through sb.Model."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import samebits as sb
from samebits.arrays import HostArray
from samebits.backend import Backend
from samebits.files.checkpoint import describe
from samebits_conformance import compare
from samebits_conformance.case import Case, Program, Violation
from samebits_conformance.source import Source, cast

_HIDDEN, _INNER, _HEADS, _KEY_HEADS, _HEAD, _VOCABULARY, _RANK = 96, 160, 4, 2, 32, 200, 4
_CONFIG = {
    "hidden_size": _HIDDEN,
    "intermediate_size": _INNER,
    "vocab_size": _VOCABULARY,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KEY_HEADS,
    "head_dim": _HEAD,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
_LAYERS = {
    "self_attn.q_proj": (_HEADS * _HEAD, _HIDDEN),
    "self_attn.k_proj": (_KEY_HEADS * _HEAD, _HIDDEN),
    "self_attn.v_proj": (_KEY_HEADS * _HEAD, _HIDDEN),
    "self_attn.o_proj": (_HIDDEN, _HEADS * _HEAD),
    "mlp.gate_proj": (_INNER, _HIDDEN),
    "mlp.up_proj": (_INNER, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _INNER),
}
_OUTLIER, _ADAPTED = "model.layers.1.mlp.up_proj.weight", "model.layers.1.self_attn.v_proj"
# The first crosses a tile of keys as it generates, and the second a page.
_PROMPTS, _NEW_TOKENS = (127, 15), 3


class _Family(NamedTuple):
    config: Mapping[str, Any]
    options: Mapping[str, Any]
    """The arguments of Model.load."""


_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_FAMILIES = {
    "llama": _Family({"tie_word_embeddings": True, "rope_scaling": _LLAMA_3}, {}),
    "mistral": _Family(
        {"sliding_window": 40}, {"format": "q4_0", "fold": False, "dtype": "float16"}
    ),
    "qwen2": _Family({"rope_scaling": {"type": "yarn", "factor": 4.0}}, {"format": "int4_group"}),
    "qwen3": _Family({"tie_word_embeddings": True}, {"format": "nf4", "dtype": "float32"}),
}


def cases() -> Iterator[Case]:
    for name in _FAMILIES:
        yield Case(f"model:tiny:whole:family={name}", functools.partial(_program, family=name))


def _weights(source: Source, family: str) -> dict[str, HostArray]:
    matrices = {"model.embed_tokens": (_VOCABULARY, _HIDDEN)}
    norms, biases = {"model.norm": _HIDDEN}, dict[str, int]()
    if not _FAMILIES[family].config.get("tie_word_embeddings"):
        matrices["lm_head"] = _VOCABULARY, _HIDDEN
    for block in (f"model.layers.{index}." for index in range(2)):
        matrices |= {block + name: shape for name, shape in _LAYERS.items()}
        norms |= {f"{block}{name}_layernorm": _HIDDEN for name in ("input", "post_attention")}
        if family == "qwen3":
            norms |= {f"{block}self_attn.{name}_norm": _HEAD for name in "qk"}
        if family == "qwen2":
            biases |= {block + name: _LAYERS[name][0] for name in list(_LAYERS)[:3]}
    weights = {f"{name}.weight": source.floats(shape) / 4 for name, shape in matrices.items()}
    weights |= {f"{name}.weight": source.scales((n,), "float32") + 0.5 for name, n in norms.items()}
    weights |= {f"{name}.bias": source.floats((n,)) for name, n in biases.items()}
    if family == "llama":
        weights[_OUTLIER][5, 7] = 64
    return {name: cast(values, "bfloat16") for name, values in weights.items()}


def _program(source: Source, family: str) -> Program:
    weights, (config, options) = _weights(source, family), _FAMILIES[family]
    settings = {"model_type": family, **_CONFIG, **config}
    checkpoint, lora = sb.Checkpoint(describe(weights), "safetensors", settings), {}
    if family == "qwen3":
        shapes = {"A": (_RANK, _HIDDEN), "B": (_KEY_HEADS * _HEAD, _RANK)}
        lora = {
            f"base_model.model.{_ADAPTED}.lora_{n}.weight": source.floats(s)
            for n, s in shapes.items()
        }
        adapter = sb.Checkpoint(describe(lora), "safetensors", {"r": _RANK, "lora_alpha": 0.3})
        options = {**options, "adapter": adapter}
    prompts = [source.integers((length,), _VOCABULARY) for length in _PROMPTS]

    def run(backend: Backend) -> dict[str, HostArray]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* have outliers")
            model = sb.Model.load(
                checkpoint, backend=backend, page_size=16, chunk_size=160, **options
            )
        made = model.generate(prompts, _NEW_TOKENS, temperature=0.9, top_k=50, top_p=0.95, seed=7)
        results = {"tokens": np.array([each.tokens for each in made], np.int32)}
        results["logprobs"] = np.stack([each.logprobs for each in made])
        (scored,) = model.score([np.append(prompts[0], made[0].tokens)])
        if found := compare.difference({"out": scored[-_NEW_TOKENS:]}, {"out": made[0].logprobs}):
            raise Violation(f"scoring does not give the log-probabilities of generating: {found}")
        digest = np.frombuffer(bytes.fromhex(made[0].digest), np.uint8)
        return results | {"scored": scored, "digest": digest}

    return Program(weights | lora | {f"prompt {i}": ids for i, ids in enumerate(prompts)}, run)
