"""The format that `samebits.Model` would give each layer of a float model of transformers."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import samebits as sb
from samebits.arrays import dtypes
from samebits.backend import registry
from samebits.files.checkpoint import Entry
from samebits.files.schemes.base import Floats
from samebits.formats.encoding import Encoding
from samebits.model import config as configs
from samebits.model import tensors
from samebits.torch import models, ties

if TYPE_CHECKING:
    from samebits.torch.quantizer import SamebitsConfig


def as_in_model(model: Any, config: "SamebitsConfig", files: Sequence[str]) -> dict[str, Encoding]:
    """The table of embeddings and the head are among them only if the model is reproducible."""
    try:
        own = configs.of_transformers(model.config.to_dict())
    except sb.ArgumentError as error:
        raise sb.ArgumentError(
            f"{config.format} is a mix for the models that Model runs: {error}"
        ) from None

    def renamed(name: str) -> str:
        """A model for answering questions has a prefix of its own."""
        return tensors.renamed(name.removeprefix(f"{model.base_model_prefix}."))

    stored = {renamed(name): dtype for name, dtype in _stored_dtypes(config, files).items()}
    usual = dtypes.name_of(model.dtype)
    entries = {
        name: Entry(shape, stored.get(name, usual), tuple)
        for name, shape in tensors.shapes(own).items()
        if name in stored or not (own.tied and name == tensors.HEAD)
    }
    layout = Floats.name if config._source is None else config._source.checkpoint.layout
    described, backend = sb.Checkpoint(entries, layout, {}), registry.get_backend("reference")
    entries = tensors.quantized(described, own, config.format, config.params, backend)
    tied = {name for group in ties.groups(model) for name in group}
    layers = models.select(model, config.include, config.exclude, tied)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    layers |= {n: each for n, each in model.named_modules() if config.reproducible and each in ends}
    found = {name: entries.get(renamed(f"{name}.weight")) for name in layers}
    return {name: entry.encoding for name, entry in found.items() if entry and entry.encoding}


def _stored_dtypes(config: "SamebitsConfig", files: Sequence[str]) -> dict[str, str]:
    """Nothing is known of a state dict before it is read."""
    from transformers.modeling_utils import load_state_dict

    if config._source is not None:
        return {name: entry.dtype for name, entry in config._source.checkpoint._entries.items()}
    headers = (load_state_dict(file, map_location="meta").items() for file in files)
    return {name: dtypes.name_of(each.dtype) for name, each in itertools.chain(*headers)}
