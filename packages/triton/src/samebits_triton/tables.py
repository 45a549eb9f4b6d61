"""The tables that are too large to be constants of a kernel. Each goes to a device once."""

import numpy as np
import torch

from samebits.backend import Encoding
from samebits.caching import unique
from samebits.formats import codebook

MOST_CONSTANT_LEVELS = 16


@unique
def levels(encoding: Encoding, device: str) -> torch.Tensor | None:
    """The table of the nested scales or, if it is large, the format's own."""
    table = (encoding.nested or encoding).format.decoder.table
    if len(table) <= MOST_CONSTANT_LEVELS:
        return None
    return torch.from_numpy(np.array(table, np.float32)).to(device)


@unique
def ranks(encoding: Encoding, device: str) -> torch.Tensor | None:
    """The entries of `samebits.formats.codebook.ranks`, for the family nearest."""
    if getattr(encoding.format.encoder, "family", None) != "nearest":
        return None
    entries = codebook.ranks(encoding.format.decoder.table).entries
    return torch.from_numpy(np.array(entries, np.int32)).to(device)
