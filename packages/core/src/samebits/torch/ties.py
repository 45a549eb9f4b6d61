"""The weights that a model of transformers has under several names."""

from collections.abc import Sequence
from typing import Any


def groups(model: Any) -> list[list[str]]:
    """For each such weight, all of its names. The first is the one that the others are tied to."""
    found: dict[str, list[str]] = {}
    for name, source in model.all_tied_weights_keys.items():
        found.setdefault(source, [source]).append(name)
    return list(found.values())


def untie(model: Any, names: Sequence[str]) -> None:
    model.config.tie_word_embeddings = False
    for name in names:
        model.all_tied_weights_keys.pop(name, None)
