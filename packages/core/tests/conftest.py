"""Tiny generated models, for the tests of files."""

import functools
import importlib.util
import json

import numpy as np
import pytest
import safetensors.numpy

from samebits import cli

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "rms_norm_eps": 1e-5,
    "vocab_size": 8,
    "tie_word_embeddings": True,
}
# For sb.Model, whose heads have 32 elements at least.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "vocab_size": 259,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 0,
}
TOKENIZER = {
    "added_tokens": [{"id": 0, "content": "<end>", "special": True}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "model": {"type": "BPE", "vocab": {"a": 1, "b": 2, "ab": 3}, "merges": [["a", "b"]]},
}
SHAPES = {
    "model.embed_tokens.weight": (8, 64),
    "model.norm.weight": (64,),
    "model.layers.0.input_layernorm.weight": (64,),
    "model.layers.0.post_attention_layernorm.weight": (64,),
    "model.layers.0.self_attn.q_proj.weight": (64, 64),
    "model.layers.0.self_attn.k_proj.weight": (32, 64),
    "model.layers.0.self_attn.v_proj.weight": (32, 64),
    "model.layers.0.self_attn.o_proj.weight": (64, 64),
    "model.layers.0.mlp.gate_proj.weight": (256, 64),
    "model.layers.0.mlp.up_proj.weight": (256, 64),
    "model.layers.0.mlp.down_proj.weight": (64, 256),
}


@pytest.fixture(autouse=True)
def bitsandbytes_in_the_models_dtype(monkeypatch):
    """On a CPU that has bf16, its layers would repack their weights and multiply in that."""
    if importlib.util.find_spec("bitsandbytes"):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@pytest.fixture
def llama_weights():
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.1, shape).astype(np.float16) for name, shape in SHAPES.items()}


@pytest.fixture
def write_model(tmp_path):
    """Writes arrays as they are, with the safetensors package, and gives the folder."""

    def write(arrays, config=None, name="model"):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        dense = {key: np.array(array, order="C") for key, array in arrays.items()}
        safetensors.numpy.save_file(dense, folder / "model.safetensors", {"format": "pt"})
        if config is not None:
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.fixture
def llama(write_model, llama_weights):
    folder = write_model(llama_weights, CONFIG, "llama")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder


@pytest.fixture
def write_gguf(tmp_path):
    """Writes a file with the gguf package. A quantized tensor is its bytes and its type."""

    def write(tensors, prepare=None, name="model.gguf", **options):
        import gguf

        writer = gguf.GGUFWriter(tmp_path / name, "llama", **options)
        if prepare is not None:
            prepare(writer)
        for key, tensor in tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(key, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / name

    return write


@pytest.fixture
def run(capsys):
    """Runs a command that must succeed, and gives what it printed."""

    def succeed(*words):
        status, printed = cli.main([str(word) for word in words]), capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return succeed


@pytest.fixture
def refusal(capsys, tmp_path):
    """Runs a command that must fail and leave no trace, and gives its one message."""

    def fail(*words, status=2):
        before = sorted(tmp_path.rglob("*"))
        assert cli.main([*map(str, words), "--quiet"]) == status
        printed = capsys.readouterr()
        assert sorted(tmp_path.rglob("*")) == before
        assert printed.out == ""
        (message,) = printed.err.splitlines()
        return message

    return fail


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Saves a tiny model of transformers, once for each set of settings, and gives its folder."""

    @functools.cache
    def save(described):
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**TINY | json.loads(described))
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, values in model.named_parameters():
            values.data.normal_(float("norm" in name), 0.3 if values.ndim == 1 else 0.11)
        model.save_pretrained(folder := tmp_path_factory.mktemp("tiny"))
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        return folder

    return lambda family="llama", **more: save(json.dumps({"model_type": family, **more}))


def byte_tokenizer():
    import tokenizers

    steps = tokenizers.pre_tokenizers
    tokens = ["<end>", "<start>", *sorted(steps.ByteLevel.alphabet()), "ab"]
    model = tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(tokens[:2])
    tokenizer.pre_tokenizer = steps.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
