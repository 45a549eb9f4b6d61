"""A model's tokenizer, chat template and end tokens. Ids need none of them to work."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from samebits.errors import ArgumentError, Error, FileError
from samebits.files import jsons
from samebits.files.checkpoint import Checkpoint
from samebits.files.faults import blame, need
from samebits.files.gguf import tokenizer as gguf_tokenizer
from samebits.files.schemes import GGUF

_SPECIAL_TOKENS = ("bos", "eos", "unk", "pad")


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._metadata, self._is_gguf = checkpoint.metadata, checkpoint.layout == GGUF
        self._path, self._folder = checkpoint._path, checkpoint._folder

    def _json(self, name: str) -> dict[str, Any]:
        present = self._folder is not None and os.path.lexists(self._folder / name)
        return jsons.read(self._folder / name) if present and self._folder else {}

    @functools.cached_property
    def _built(self) -> Any:
        """The tokenizer, or why there is none."""
        try:
            if self._is_gguf:
                return gguf_tokenizer.build(self._metadata)
            if not (described := self._json("tokenizer.json")):
                raise ArgumentError("it has no tokenizer.json")
            # A file that was saved after training may still cut and pad every text.
            whole = described | {"truncation": None, "padding": None}
            return need("tokenizers").Tokenizer.from_str(json.dumps(whole))
        except ArgumentError as error:
            return FileError(self._path, None, f"{error}, so it takes only ids")
        except Error as error:
            return error
        except Exception as error:  # The package raises nothing more particular.
            return FileError(self._path, None, f"its tokenizer is malformed: {error!r}")

    @property
    def tokenizer(self) -> Any:
        if isinstance(self._built, Error):
            raise self._built
        return self._built

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise ArgumentError(f"the text is not Unicode: {error}") from None
        return self.tokenizer.encode(text, add_special_tokens=special).ids

    def after(self, prompt: Sequence[int], tokens: Sequence[int]) -> str | None:
        """The text that tokens add to a prompt, or None without a tokenizer."""
        if isinstance(self._built, Error):
            return None
        # Some tokenizers drop the first space of a text, which these tokens are not the start of.
        before = self._built.decode(last := list(prompt[-1:]))
        whole = self._built.decode([*last, *tokens])
        return whole[len(before) :] if whole.startswith(before) else self._built.decode(tokens)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        if self._is_gguf:
            keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
            found = [self._metadata.get(key) for key in keys]
        else:
            found = [
                c.get("eos_token_id")
                for c in (self._metadata, self._json("generation_config.json"))
            ]
        listed = (each for one in found for each in (one if isinstance(one, list) else [one]))
        try:
            return frozenset(int(each) for each in listed if each is not None)
        except (TypeError, ValueError):
            raise FileError(self._path, None, f"its end tokens are {found}; expected ids") from None

    def chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """A template gets no clock, so that the same messages always give the same text."""
        template, marks = self._template()
        if not isinstance(template, str):
            raise FileError(self._path, None, "it has no chat template")
        jinja = need("jinja2")
        environment = need("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        given = (
            {"add_generation_prompt": True, "tools": None, "documents": None} | marks | variables
        )
        try:
            render = environment.from_string(template, {"raise_exception": _refuse}).render
            return render(messages=messages, **given)
        except (jinja.TemplateError, TypeError) as error:
            raise ArgumentError(f"the chat template failed: {error}") from error

    def _template(self) -> tuple[Any, dict[str, Any]]:
        """With the special tokens that it may name."""
        if self._is_gguf:
            ids = {
                name: self._metadata.get(f"tokenizer.ggml.{name}_token_id")
                for name in _SPECIAL_TOKENS
            }
            name_of = self.tokenizer.id_to_token
            marks = {f"{name}_token": name_of(int(i)) for name, i in ids.items() if i is not None}
            return self._metadata.get("tokenizer.chat_template"), marks
        settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        given = {f"{name}_token": settings.get(f"{name}_token") for name in _SPECIAL_TOKENS}
        marks = {n: t.get("content") if isinstance(t, dict) else t for n, t in given.items() if t}
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = next(
                (t.get("template") for t in template if t.get("name") == "default"), None
            )
        if self._folder and os.path.lexists(path := self._folder / "chat_template.jinja"):
            template = read(path)
        return template, marks


def read(path: Any) -> str:
    """UTF-8, with any line endings read as a line feed."""
    with blame(path):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise ArgumentError(f"it is not UTF-8 text: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"the chat template refuses these messages: {message}")
