"""The folded layers of several experts as one weight, for `samebits.grouped_matmul`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits import spec
from samebits.arrays import striding
from samebits.torch import folding, held, ops, product
from samebits.torch.linear import Linear


class Stack:
    """It takes over the layers' tiles, and gives each layer a view of its own."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        backend, like = layers[0]._backend, layers[0]._held
        owns = held.buffers_alike([layer._held for layer in layers])
        tiles = dict(zip(folding.BUFFERS, map(torch.stack, owns), strict=True))
        self._whole = held.hold_tiles(like, tiles, backend, like.device)
        whole: Any = self._whole.prepared
        for index, layer in enumerate(layers):
            views = {n: striding.entry(whole._buffers[n], 1, index) for n in folding.BUFFERS}
            layer._held = held.hold_tiles(layer._held, views, backend, like.device)
        self._entries = [layer._held for layer in layers]
        self._features = layers[0].out_features

    @staticmethod
    def can_hold(layers: Sequence[Any]) -> bool:
        """Whether they are folded, alike, and all take x's columns in its own order."""
        if not all(type(layer) is Linear and layer.folded for layer in layers):
            return False
        weights = [layer._held.prepared for layer in layers]
        kinds = {(w.layout, w.backend, w.device) for w in weights}
        elems = len(weights) * math.prod(weights[0].shape)
        return (
            len(kinds) == 1
            and elems < 2 ** spec.load().arithmetic.elems_limit_log2
            and not any(w._groups is not None and w._groups.moves_columns for w in weights)
        )

    def holds(self, layers: Sequence[Any]) -> bool:
        """False once one of them was wrapped in an adapter, replaced, moved or loaded."""
        pairs = zip(layers, self._entries, strict=True)
        return all(isinstance(layer, Linear) and layer._held is entry for layer, entry in pairs)

    def multiply(self, x: Tensor, experts: Tensor, layers: Sequence[Linear]) -> Tensor:
        bias = None if layers[0].bias is None else torch.stack([layer.bias for layer in layers])
        return product.multiply_grouped(ops.autocast(x), self._whole, experts, bias, self._features)
