"""A GGUF's tensors under the names of a model of transformers."""

import dataclasses
from typing import Any

import torch

import samebits as sb
from samebits.files.checkpoint import Entry
from samebits.files.faults import need
from samebits.files.gguf.config import DIVISORS
from samebits.torch.embedding import take_rows
from samebits.torch.held import as_tensor
from samebits.torch.renaming import Entries, described


def for_model(model: Any, checkpoint: sb.Checkpoint) -> Entries:
    gguf, settings, stored = need("gguf"), model.config, described(checkpoint)
    family = gguf.MODEL_ARCH[settings.model_type.upper()]
    names = gguf.get_tensor_name_map(family, settings.num_hidden_layers)
    prefix = "model." * (model.base_model is model)
    own = {names.get_name(prefix + name, (".weight", ".bias")): name for name in model.state_dict()}
    entries = {own.get(name, name): entry for name, entry in stored.items() if name != DIVISORS}
    for name, entry in entries.items():
        if settings.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            entries[name] = _in_halves(entry, settings.head_dim)
    return entries


def _in_halves(entry: Entry, head_size: int) -> Entry:
    """llama.cpp rotates a Llama's neighbouring rows together, and transformers a head's halves."""

    def read() -> Any:
        rows = torch.arange(entry.shape[0]).view(-1, head_size // 2, 2).mT.flatten()
        value = entry.read()
        return as_tensor(value)[rows] if entry.encoding is None else take_rows(value, rows)

    return dataclasses.replace(entry, read=read)
