"""The sizes of the models that the benchmarks generate, by the keys of a transformers config."""

_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
_SIZES = {
    "8B": (32, 4096, 14336, 32, 8, 128256),
    "1B": (16, 2048, 8192, 32, 8, 128256),
    "tiny": (2, 256, 512, 4, 2, 512),
}
LLAMAS = {name: dict(zip(_KEYS, sizes, strict=True)) for name, sizes in _SIZES.items()}
