"""Writes a Llama of one small block into the folder named, with only what the extra `files` has."""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

_WORDS = ("The", "capital", "of", "France", "is", *(f"word{n}" for n in range(59)))
_SIZE = len(_WORDS)
_MATRICES = (
    "model.embed_tokens",
    *(f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"),
    *(f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_NORMS = ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm")
_CONFIG = {
    "model_type": "llama",
    "hidden_size": _SIZE,
    "intermediate_size": _SIZE,
    "vocab_size": _SIZE,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((_SIZE, _SIZE), np.float32) / 4 for name in _MATRICES}
    weights |= {name: np.ones(_SIZE, np.float32) for name in _NORMS}
    folder.mkdir()
    named = {f"{name}.weight": values for name, values in weights.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(_WORDS)})
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
