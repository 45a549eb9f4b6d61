"""Judges the tensors of a checkpoint that the model has no place for."""

import re
from typing import Any

from torch import nn

import samebits as sb
from samebits.files.consistency import changes_nothing
from samebits.torch import caller
from samebits.torch.renaming import Entries

# Older checkpoints store these, and the model now computes them.
_COMPUTED = (
    r"(inv_freq|position_ids|token_type_ids|(cos|sin)_cached|causal_mask|masked_bias)$",
    r"(relative_position_index|relative_coords_table|num_batches_tracked)$",
    r"(^|\.)(attn|attention)\.bias$",
)


def check(model: Any, unused: Entries, new_head: bool) -> None:
    """Refuses one that would change the result, and warns of others, such as a second head.

    If the model was given a new head, the old one is left without a word.
    """
    body = {"blk", model.base_model_prefix, *model.base_model._modules}
    unused = {n: each for n, each in unused.items() if not new_head or n.split(".")[0] in body}
    known = re.compile("|".join([*(model._keys_to_ignore_on_load_unexpected or ()), *_COMPUTED]))
    modules, names = dict(model.named_modules(remove_duplicate=False)), []
    buffers = dict(model.named_buffers(remove_duplicate=False))
    # Some families store blocks after the last, which only draft tokens for speculative decoding.
    count = getattr(model.config, "num_nextn_predict_layers", None) or 0
    drafts = tuple(f"model.layers.{model.config.num_hidden_layers + i}." for i in range(count))
    for name, entry in unused.items():
        if known.search(str(entry.former_name)) or known.search(name) or name in buffers:
            continue
        applies = _is_in_a_layer(model, modules, name) and not name.startswith(drafts)
        if applies and not changes_nothing(name, entry):
            cause = "the model that its config describes would not apply it, and so would be wrong"
            raise sb.FileError(entry.file, entry.former_name, cause)
        names.append(entry.former_name)
    if names:
        message = f"the model has no use for {len(names)} tensors, such as {names[0]}"
        caller.warn(message)


def _is_in_a_layer(model: Any, modules: dict[str, nn.Module], name: str) -> bool:
    """Whether it belongs to the repeated blocks, or to a layer that the model runs."""
    if name.startswith(("blk.", "token_embd.", "output.", "output_norm.")):
        return True  # As a GGUF names them.
    # A checkpoint may have the base model's prefix where the model lacks it, or the reverse.
    prefix = f"{model.base_model_prefix}."
    for parts in (each.split(".") for each in (name, prefix + name, name.removeprefix(prefix))):
        owners = [modules.get(".".join(parts[:end])) for end in range(1, len(parts))]
        if any(isinstance(m, nn.ModuleList) or (m is not None and not m._modules) for m in owners):
            return True
        # A norm that the config has switched off, unlike a pooler, changes every result.
        if len(parts) > 2 and owners[-2] is not None and "norm" in parts[-2]:
            return True
    return False
