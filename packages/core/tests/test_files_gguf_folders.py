"""Folders of each family, with each kind of tokenizer, as GGUFs."""

import io
import json
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

import samebits as sb
from samebits.files.gguf import tokenizer as gguf_tokenizer

TEXT = "It's 12345 o'clock.\n\n  The CamelCase café sells 7 teas, ☕ and more teas!"
TRAINED = {"original_max_position_embeddings": 8192}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def converted(folder):
    path = folder.parent / "out.gguf"
    sb.save(sb.convert_checkpoint(sb.load(folder), "gguf"), path, overwrite=True)
    return sb.load(path)


def ids(folder):
    return gguf_tokenizer.build(converted(folder).metadata).encode(TEXT).ids


@pytest.fixture
def folder(tiny, tmp_path):
    """A Llama with room for any of these tokenizers, and none yet."""
    copy = shutil.copytree(tiny(vocab_size=320), tmp_path / "model")
    (copy / "tokenizer.json").unlink()
    return copy


@pytest.mark.parametrize(
    ("family", "settings", "architecture"),
    [
        ("llama", {"rope_parameters": LLAMA_3 | TRAINED | {"rope_theta": 5e5}}, "llama"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "llama"),
        ("mistral", {"sliding_window": None}, "llama"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | TRAINED}, "qwen2"),
        ("qwen3", {"tie_word_embeddings": True}, "qwen3"),
    ],
)
def test_the_gguf_is_the_same_model(tiny, tmp_path, family, settings, architecture):
    source = tiny(family, **settings)
    sb.save(sb.quantize_checkpoint(sb.load(source), "q8_0"), path := tmp_path / "out.gguf")
    assert sb.load(path).metadata["general.architecture"] == architecture
    ours, expected = (sb.Model.load(each).logits(range(200)) for each in (path, source))
    # A Llama's rows are in another order, which the sums of attention do not see.
    np.testing.assert_array_equal(ours, expected)


CARD = "---\nlicense: mit\ntags: [café, 7]\n---\n# A model\n"


def general(folder):
    found = converted(folder).metadata.items()
    return {key.removeprefix("general."): value for key, value in found if "general." in key}


@pytest.mark.parametrize("place", ["Tiny-Chat-v0.1", "models--us--Tiny-Chat-v0.1/snapshots/0f3a"])
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_gguf_describes_its_model(tiny, tmp_path, place, encoding, end):
    copy = shutil.copytree(tiny(), tmp_path / place)
    (copy / "README.md").write_text(CARD, encoding, newline=end)
    (copy / "generation_config.json").write_text('{"temperature": 1, "top_k": 20}', encoding)
    keys = general(copy)
    assert (keys["type"], keys["name"], keys["version"]) == ("model", "Tiny Chat v0.1", "v0.1")
    assert (keys["license"], keys["tags"], keys["size_label"]) == ("mit", ["café", "7"], "181K")
    # llama.cpp refuses a number of another type.
    sampling = [keys["sampling.temp"], keys["sampling.top_k"]]
    assert [(each, each.dtype.name) for each in sampling] == [(1, "float32"), (20, "int32")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("README.md", CARD.encode("latin-1"), "can't decode"),
        ("README.md", b"---\ntags: [a\n---\n", "while parsing"),
        ("generation_config.json", b'{"top_k": "all"}', "invalid literal"),
        ("generation_config.json", b"{", "malformed"),
    ],
)
def test_a_damaged_description_is_left_out_with_a_warning(tiny, tmp_path, name, content, cause):
    copy = shutil.copytree(tiny(), tmp_path / "model")
    expected = general(copy)
    (copy / name).write_bytes(content)
    with pytest.warns(UserWarning, match=f"nothing of .*{name}.*{cause}"):
        assert general(copy) == expected


def test_a_window_is_lost_with_a_warning(tiny):
    with pytest.warns(UserWarning, match="differ from the folder's after 6 tokens"):
        sb.convert_checkpoint(sb.load(tiny("mistral", sliding_window=6)), "gguf")


@pytest.mark.parametrize(
    ("rope", "cause"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, "scaled by dynamic"),
        ({"rope_type": "yarn", "factor": 2.0, "mscale": 2.0}, "the setting mscale"),
    ],
)
def test_rotary_positions_that_a_gguf_would_change_are_refused(tiny, rope, cause):
    with pytest.raises(sb.FileError, match=cause):
        sb.convert_checkpoint(sb.load(tiny(rope_parameters=rope)), "gguf")


def byte_level(pattern):
    steps, made = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    before = [steps.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    last = steps.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    made.pre_tokenizer = steps.Sequence([*before, last])
    options = {"special_tokens": ["</s>", "<s>"], "initial_alphabet": last.alphabet()}
    made.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=300, **options))
    return made


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "qwen2", "tekken"])
def test_a_byte_level_tokenizer(folder, name, starts):
    inner, marks = byte_level(gguf_tokenizer.SPLITTERS[name]), {"bos_token": "<s>"}
    saved = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, add_bos_token=starts, chat_template="é {{ x }}", **marks
    )
    saved.save_pretrained(folder)
    for path in (folder / "tokenizer_config.json", folder / "chat_template.jinja"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert ids(folder) == saved(TEXT).input_ids
    keys = sb.load(folder.parent / "out.gguf").metadata
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.chat_template"]) == (name, "é {{ x }}")
    unstated = name == "qwen2" and not starts
    assert keys.get("tokenizer.ggml.add_bos_token") == (None if unstated else starts)


def test_a_tokenizer_that_a_gguf_would_change_is_refused(folder):
    byte_level(r"\w+").save(str(folder / "tokenizer.json"))
    with pytest.raises(sb.FileError, match="splits text unlike"):
        converted(folder)
    made, marks = byte_level(None), [("<s>", 1), ("</s>", 0)]
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> </s> $A", None, marks)
    made.save(str(folder / "tokenizer.json"))
    with pytest.raises(sb.FileError, match="adds other tokens"):
        converted(folder)


def write_pieces(folder):
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT.replace("☕", "").replace("\n", " ")] * 9),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=316,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return [1, *sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(TEXT)]


def test_a_sentencepiece_model_with_added_tokens(folder):
    expected = write_pieces(folder)
    added = {"316": {"content": "<|go|>"}, "317": {"content": "word"}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    assert ids(folder) == expected
    keys, types = sb.load(folder.parent / "out.gguf").metadata, gguf.TokenType
    assert keys["tokenizer.ggml.tokens"][316:319] == ["<|go|>", "word", "[PAD318]"]
    kinds = keys["tokenizer.ggml.token_type"][[0, 1, 3, 316, 317, 318]].tolist()
    names = ["UNKNOWN", "CONTROL", "BYTE", "CONTROL", "USER_DEFINED", "UNUSED"]
    assert kinds == [types[name] for name in names]
    (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(sb.FileError, match=r"tokenizer\.model is malformed"):
        converted(folder)


def test_a_sentencepiece_that_was_saved_only_as_json(folder):
    expected = write_pieces(folder)
    inner = gguf_tokenizer.build(converted(folder).metadata)
    marks = {"bos_token": "<s>", "add_bos_token": True}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **marks).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    assert ids(folder) == expected


def test_llama_3s_original_context_defaults_to_the_models_own(tiny):
    def divisors(rope):
        source = sb.load(tiny(max_position_embeddings=64))
        source.metadata["rope_parameters"] = rope
        return sb.convert_checkpoint(source, "gguf")["rope_freqs.weight"].tolist()

    assert divisors(LLAMA_3) == divisors(LLAMA_3 | {"original_max_position_embeddings": 64})
    assert divisors(LLAMA_3) != divisors(LLAMA_3 | TRAINED)
