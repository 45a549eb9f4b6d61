"""A tokenizer.json as a GGUF's keys."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import ArgumentError
from samebits.files import jsons
from samebits.files.faults import blame, need
from samebits.files.gguf.header import MOST_STRINGS

# llama.cpp knows each way to split text by a name. A wrong one loads cleanly and tokenizes
# differently, so only those are listed that were compared with the tokenizers package.
_SPLITTERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}
_USUAL = {"individual_digits": True, "use_regex": True, "add_prefix_space": False}


def metadata(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    if not os.path.lexists(folder / "tokenizer.json"):
        raise ArgumentError("it has no tokenizer.json")
    tokenizer = jsons.read(folder / "tokenizer.json")
    path = folder / "tokenizer_config.json"
    settings = jsons.read(path) if os.path.lexists(path) else {}
    splitter = _splitter(tokenizer)
    tokens, kinds = _tokens(tokenizer, config["vocab_size"])
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    keys: dict[str, Any] = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": tokens,
        "token_type": kinds,
        "merges": merges,
        "add_bos_token": bool(settings.get("add_bos_token")),
    }
    for ours, theirs in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        token, index = settings.get(f"{ours}_token"), config.get(f"{ours}_token_id")
        token = token["content"] if isinstance(token, dict) else token
        index = tokens.index(token) if token in tokens else index
        if isinstance(index, int):
            keys[f"{theirs}_token_id"] = index
    found = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = folder / "chat_template.jinja"
    template = settings.get("chat_template")
    if os.path.lexists(path):
        with blame(path):
            template = path.read_text("utf-8-sig")
    return found | ({"tokenizer.chat_template": template} if isinstance(template, str) else {})


def _splitter(tokenizer: dict[str, Any]) -> str:
    first = tokenizer.get("pre_tokenizer") or {}
    steps = first.get("pretokenizers", [first])
    name = _SPLITTERS.get(tuple(step.get("type") for step in steps))
    usual = all(step.get(key, value) == value for step in steps for key, value in _USUAL.items())
    after = tokenizer.get("post_processor") or {}
    adds_tokens = after.get("special_tokens") or after.get("processors") or after.get("cls")
    plain = tokenizer["model"].get("type", "BPE") == "BPE" and not tokenizer.get("normalizer")
    if name is None or not usual or not plain or adds_tokens:
        raise ArgumentError("its tokenizer is not a byte-level BPE like SmolLM's or GPT-2's")
    return name


def _tokens(tokenizer: dict[str, Any], count: int) -> tuple[list[str], Any]:
    if count > MOST_STRINGS:
        raise ArgumentError(f"its vocab_size is {count}; the limit is {MOST_STRINGS}")
    types = need("gguf").TokenType
    known = {index: (token, types.NORMAL) for token, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        kind = types.CONTROL if added.get("special") else types.USER_DEFINED
        known[added["id"]] = added["content"], kind
    if max(known) >= count:
        raise ArgumentError(f"its tokenizer has the id {max(known)}, but vocab_size is {count}")
    rows = [known.get(index, (f"[PAD{index}]", types.UNUSED)) for index in range(count)]
    return [token for token, _ in rows], np.array([kind for _, kind in rows], np.int32)
