"""A folder's tokenizer as a GGUF's keys."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import ArgumentError
from samebits.files import jsons
from samebits.files.faults import blame, need
from samebits.files.gguf.header import MOST_STRINGS
from samebits.files.gguf.tokenizer import SPLITTERS

# llama.cpp knows each way to split text by a name. A wrong one loads cleanly and tokenizes
# differently, so only those are listed that were compared with the tokenizers package.
_BY_STEPS = {"Digits ByteLevel": "smollm", "ByteLevel": "gpt-2"}
_BY_PATTERN = {pattern: name for name, pattern in reversed(SPLITTERS.items()) if pattern}
_USUAL = {"individual_digits": True, "add_prefix_space": False, "behavior": "Isolated"}
# Tokenizers often leave these unmarked, and llama.cpp's converter takes them for control tokens.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<(pad|mask|unused.*)>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ADDED_SCORE, _UNUSED_SCORE = -1000.0, -10000.0

Json = dict[str, Any]
Rows = dict[int, tuple[str, float, int]]
"""By id: a token, its score and its type."""


def metadata(folder: Path, config: Json) -> Json:
    tokenizer, settings = (
        jsons.read(path) if os.path.lexists(path := folder / name) else {}
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    listed = settings.get("added_tokens_decoder", {}).items()
    added = {int(index): each for index, each in listed}
    in_json = {each["id"]: each for each in tokenizer.get("added_tokens", ())}
    if tokenizer.get("model", {}).get("type", "BPE") != "BPE":
        raise ArgumentError(f"its tokenizer is a {tokenizer['model']['type']}; expected a BPE")
    keys: Json
    is_bytes = bool(tokenizer) and not tokenizer["model"].get("byte_fallback")
    if not is_bytes and os.path.lexists(folder / "tokenizer.model"):
        keys, rows = {"model": "llama", "pre": "default"}, _pieces(folder)
        added = {index: each for index, each in in_json.items() if index not in rows} | added
    elif not tokenizer:
        raise ArgumentError("it has no tokenizer.json and no tokenizer.model")
    else:
        name = _splitter(tokenizer) if is_bytes else "default"
        keys, rows = {"model": "gpt2" if is_bytes else "llama", "pre": name}, _ranked(tokenizer)
        added = in_json
    keys |= _columns(rows | _added(added), config["vocab_size"], keys["model"] == "llama")
    if keys["model"] == "gpt2":
        keys["merges"] = [" ".join(pair) for pair in _merges(tokenizer)]
        if keys["pre"] != "qwen2":  # For some of the others, llama.cpp adds one unless told not to.
            keys["add_bos_token"] = False
    elif (prefixed := _adds_space(tokenizer, settings)) is not None:
        keys["add_space_prefix"] = prefixed
    found = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    found |= _special(folder, tokenizer, settings, config, keys["tokens"])
    _check_added(tokenizer.get("post_processor") or {}, found)
    return found


def _pieces(folder: Path) -> Rows:
    need("sentencepiece")
    try:
        listed = list(need("gguf").SentencePieceVocab(folder).all_tokens())
    except (OSError, RuntimeError) as error:
        raise ArgumentError(f"its tokenizer.model is malformed: {error}") from error
    return {index: (text.decode(), *rest) for index, (text, *rest) in enumerate(listed)}


def _merges(tokenizer: Json) -> list[list[str]]:
    return [m.split(" ") if isinstance(m, str) else m for m in tokenizer["model"]["merges"]]


def _ranked(tokenizer: Json) -> Rows:
    """SentencePiece makes the token of the highest score first, so scores follow the merges."""
    types, model = need("gguf").TokenType, tokenizer["model"]
    ranks = {"".join(pair): -float(i) for i, pair in reversed(list(enumerate(_merges(tokenizer))))}

    def kind(token: str) -> int:
        is_byte = model.get("byte_fallback") and _BYTE.fullmatch(token)
        return types.BYTE if is_byte else types.NORMAL

    return {i: (token, ranks.get(token, -1e9), kind(token)) for token, i in model["vocab"].items()}


def _added(added: Mapping[int, Json]) -> Rows:
    types = need("gguf").TokenType

    def kind(token: Json) -> int:
        is_control = token.get("special") or _LOOKS_SPECIAL.fullmatch(token["content"])
        return types.CONTROL if is_control else types.USER_DEFINED

    return {index: (each["content"], _ADDED_SCORE, kind(each)) for index, each in added.items()}


def _columns(rows: Rows, count: int, scored: bool) -> Json:
    if count > MOST_STRINGS:
        raise ArgumentError(f"its vocab_size is {count}; the limit is {MOST_STRINGS}")
    if max(rows) >= count:
        raise ArgumentError(f"its tokenizer has the id {max(rows)}, but vocab_size is {count}")
    unused = _UNUSED_SCORE, need("gguf").TokenType.UNUSED
    every = (rows.get(index, (f"[PAD{index}]", *unused)) for index in range(count))
    tokens, scores, kinds = zip(*every, strict=True)
    return {
        "tokens": list(tokens),
        **({"scores": np.array(scores, np.float32)} if scored else {}),
        "token_type": np.array(kinds, np.int32),
    }


def _steps(described: Json | None, key: str) -> list[Json]:
    return described.get(key, [described]) if described else []


def _splitter(tokenizer: Json) -> str:
    steps = _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    name = _BY_STEPS.get(kinds := " ".join(str(step.get("type")) for step in steps))
    if by_pattern := kinds == "Split ByteLevel":
        name = _BY_PATTERN.get(steps[0]["pattern"].get("Regex"))
    usual = _USUAL | {"use_regex": not by_pattern, "invert": False}
    is_usual = all(step.get(key, value) == value for step in steps for key, value in usual.items())
    # llama.cpp leaves out Qwen's NFC too.
    changes = [step["type"] for step in _steps(tokenizer.get("normalizer"), "normalizers")]
    if name is None or not is_usual or changes not in ([], ["NFC"] * (name == "qwen2")):
        raise ArgumentError(
            "its tokenizer splits text unlike those of GPT-2, SmolLM, Llama 3, Qwen2 and Tekken"
        )
    return name


def _adds_space(tokenizer: Json, settings: Json) -> bool | None:
    """None where it is llama.cpp's default, and the folder does not say."""
    if (stated := settings.get("add_prefix_space")) is not None:
        return bool(stated)
    steps = _steps(tokenizer.get("normalizer"), "normalizers")
    steps += _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    adds = any(
        step["type"] in ("Prepend", "Metaspace") and step.get("prepend_scheme") != "never"
        for step in steps
    )
    return None if adds or not tokenizer else False


def _special(
    folder: Path, tokenizer: Json, settings: Json, config: Json, tokens: list[str]
) -> Json:
    """The special tokens and the chat templates, as the gguf package finds them."""
    gguf, ids = need("gguf"), {}
    for name in ("bos", "eos", "unk", "pad"):
        token = settings.get(f"{name}_token")
        if (token := token["content"] if isinstance(token, dict) else token) in tokens:
            ids[f"{name}_token_id"] = tokens.index(token)
    if os.path.lexists(path := folder / "chat_template.jinja"):
        with blame(path):
            settings = settings | {"chat_template": path.read_text("utf-8-sig")}
    files = {"tokenizer.json": tokenizer | {"model": {}}, "tokenizer_config.json": settings}
    with jsons.temporary_folder(files | {"config.json": config | ids}) as clean:
        found = gguf.SpecialVocab(clean, n_vocab=len(tokens))
    found.add_to_gguf(writer := gguf.GGUFWriter(None, ""), quiet=True)
    return {key: each.value for key, each in writer.kv_data[0].items() if "tokenizer." in key}


def _check_added(processor: Json, keys: Json) -> None:
    """A GGUF can say only whether a text gets its first token, and whether its last."""
    stated = sum(bool(keys.get(f"tokenizer.ggml.add_{name}_token")) for name in ("bos", "eos"))
    for step in _steps(processor, "processors"):
        if step.get("cls") or len(step.get("single", ())) > 1 + stated:
            raise ArgumentError("its tokenizer adds other tokens to a text than BOS and EOS")
