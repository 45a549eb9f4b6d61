"""A GGUF's keys as a tokenizer of the tokenizers package."""

from collections.abc import Mapping
from typing import Any

from samebits.errors import ArgumentError
from samebits.files.faults import need

_SPACE = "\u2581"
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_QWEN_2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
# A file only names the way in which its text is split. None is GPT-2's.
SPLITTERS = {
    **dict.fromkeys(("gpt-2", "smollm")),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA_3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN_2),
    "tekken": _TEKKEN,
}


def build(metadata: Mapping[str, Any]) -> Any:
    library = need("tokenizers")
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if (kind := keys.get("model")) not in ("gpt2", "llama"):
        raise ArgumentError(f"its tokenizer is {kind!r}; expected 'gpt2' or 'llama'")
    tokens = list(keys["tokens"])
    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    kinds = list(zip(tokens, keys.get("token_type", ()), strict=False))
    tokenizer, starts = (_byte_level if kind == "gpt2" else _sentencepiece)(library, keys, ids)
    tokenizer.add_tokens(
        [
            library.AddedToken(token, normalized=False, special=bool(own != _USER_DEFINED))
            for token, own in kinds
            if own in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    first = ["bos"] * bool(keys.get("add_bos_token", starts))
    last = ["eos"] * bool(keys.get("add_eos_token"))
    tokenizer.post_processor = library.processors.TemplateProcessing(
        [*first, "$A", *last],
        special_tokens=[(n, int(keys[f"{n}_token_id"])) for n in first + last],
    )
    return tokenizer


def _byte_level(library: Any, keys: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether a text starts with a token if the file does not say."""
    if (name := keys.get("pre")) not in SPLITTERS:
        raise ArgumentError(
            f"its text is split by {name!r}; expected one of {', '.join(SPLITTERS)}"
        )
    steps, pattern = library.pre_tokenizers, SPLITTERS[name]
    takes_whole_words = pattern in (_LLAMA_3, _TEKKEN)
    merges = [tuple(each.split(" ")) for each in keys["merges"]]
    tokenizer = library.Tokenizer(library.models.BPE(ids, merges, ignore_merges=takes_whole_words))
    before = [steps.Split(library.Regex(pattern), "isolated")] if pattern else []
    before += [steps.Digits(individual_digits=True)] * (name == "smollm")
    to_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    tokenizer.pre_tokenizer = steps.Sequence([*before, to_bytes])
    tokenizer.decoder = library.decoders.ByteLevel()
    if pattern == _QWEN_2:
        tokenizer.normalizer = library.normalizers.NFC()
    return tokenizer, takes_whole_words


def _sentencepiece(library: Any, keys: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """SentencePiece joins the neighbours whose union scores highest, so that ranks the merges."""
    scores, prefixed = keys["scores"], bool(keys.get("add_space_prefix", True))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = keys["tokens"][int(keys.get("unknown_token_id", 0))]
    model = library.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, before, after = library.Tokenizer(model), library.normalizers, library.decoders
    tokenizer.normalizer = before.Sequence(
        [before.Prepend(_SPACE)] * prefixed + [before.Replace(" ", _SPACE)]
    )
    tokenizer.decoder = after.Sequence(
        [after.Replace(_SPACE, " "), after.ByteFallback(), after.Fuse()]
        + [after.Strip(" ", 1, 0)] * prefixed
    )
    return tokenizer, True
