"""Finds the sequences in transformers' rows of padded, packed and cached tokens.

The kernels take sequences that lie end to end. Nothing here reads a value on the host in a step of
one token, so that a CUDA graph can hold that step.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import samebits as sb
from samebits.torch.reproducible import functions


class Rows:
    """One forward pass. A column is a place in a row, counted from its first cached token."""

    def __init__(
        self, x: Tensor, mask: Tensor | None, given: Tensor | None, past: Tensor | int, width: int
    ) -> None:
        """`given` has the caller's positions. No key is in a column from `width` on."""
        (rows, new), self.device = x.shape[:2], x.device
        if mask is not None and new > 1 and mask.all():
            mask = None
        columns = torch.arange(width, device=x.device)
        self.new = columns[:new] + past
        self.real = (columns <= self.new[-1]).expand(rows, -1)
        if mask is not None:
            self.real = self.real & functional.pad(mask.to(self.real), (0, width - mask.shape[1]))
        self.is_padded = mask is not None
        self.offsets = self.real.cumsum(1) - 1
        """For each token, how many come before it in its row, without the padding."""
        self.queries, offsets = self.real[:, self.new], self.offsets[:, self.new]
        positions = (offsets if given is None else offsets.minimum(given.to(x.device))).clamp(min=0)
        self.positions, self.origins = positions.int(), offsets - positions

        # Each row has a sequence that goes on from the cache, which may be empty.
        begins, self.count = (columns[:new] == 0).expand(rows, -1), rows
        if given is not None and new > 1:
            given = given.to(x.device)
            jumps = (given.diff() != 1) & (given[:, 1:] != 0)
            if (jumps & self.queries[:, 1:] & self.queries[:, :-1]).any():
                raise sb.UnsupportedError(
                    "with reproducible=True, position_ids must count up by 1, or begin again at 0"
                )
            begins = begins | self.queries & (positions == 0) & (offsets > 0)
            self.count = int(begins.sum())
        self._sequences = begins.flatten().cumsum(0) - 1

    def totals(self, of_tokens: Tensor, of_rows: Tensor | int = 0) -> Tensor:
        """The sums for each sequence. What a row has goes to its first sequence."""
        terms = of_tokens.to(torch.int32, copy=True)
        terms[:, 0] += of_rows
        return terms.new_zeros(self.count).index_add_(0, self._sequences, terms.flatten())


class Attention(NamedTuple):
    """For the blocks whose caches hold the same columns."""

    rows: Rows
    columns: slice
    lengths: tuple[Tensor, Tensor, Tensor]
    """Of each sequence: its queries, its keys, and the keys that a sliding cache has dropped."""
    queries: tuple[Tensor, Tensor] | None
    """The order that puts the padding last, and its inverse."""
    keys: tuple[Tensor, Tensor] | None
    """That order for the keys, as rows and columns."""

    @classmethod
    def of(cls, rows: Rows, first: int, count: int) -> "Attention":
        columns, width = slice(first, first + count), rows.real.shape[1]
        origin = rows.origins.masked_fill(~rows.queries, width).amin(1, keepdim=True)
        used = rows.real & (rows.offsets >= origin)
        cached = used[:, columns].sum(1) - rows.queries.sum(1)
        dropped = rows.totals(torch.zeros_like(rows.queries), used[:, :first].sum(1))
        lengths = rows.totals(rows.queries), rows.totals(rows.queries, cached), dropped
        queries = keys = None
        if rows.is_padded:
            queries = (order := _padding_last(rows.queries)), order.argsort()
        if rows.is_padded or count > len(rows.new):
            keys = (order := _padding_last(used[:, columns])) // count, order % count
        return cls(rows, columns, lengths, queries, keys)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, backend: str | None
    ) -> Tensor:
        """Each is [rows, tokens, heads, head size]. Padding gives zeros."""

        def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            flat = q.flatten(0, 1)
            flat = flat if self.queries is None else flat[self.queries[0]]
            k, v = (each.flatten(0, 1) if self.keys is None else each[self.keys] for each in (k, v))
            lengths = (each.to(q.device) for each in self.lengths)
            y = functions.kernel("attention", backend, flat, k, v, *lengths, window=window)
            return (y if self.queries is None else y[self.queries[1]]).view(q.shape)

        def formula(*qkv: Tensor) -> Tensor:
            q, k, v = (each.transpose(1, 2) for each in qkv)
            rows, attend = self.rows, functional.scaled_dot_product_attention
            if self.keys is None and rows.count == len(q) and (window or 2**31) >= k.shape[2]:
                return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
            # With a mask, only the slowest of torch's kernels takes grouped heads.
            k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
            y = attend(q, k, v, self._visible(window)[:, None].to(q.device)).transpose(1, 2)
            return y * rows.queries[..., None, None].to(y.device)

        return functions.with_formula(exact, formula, q, k, v)

    def _visible(self, window: int | None) -> Tensor:
        """As [rows, queries, keys]. Padding sees every key, since seeing none would give NaN."""
        rows = self.rows
        own, offsets = rows.offsets[:, rows.new, None], rows.offsets[:, None, self.columns]
        first = rows.origins[..., None]
        first = first if window is None else first.maximum(own - window + 1)
        seen = rows.real[:, None, self.columns] & (first <= offsets) & (offsets <= own)
        return seen | ~rows.queries[..., None]


def _padding_last(real: Tensor) -> Tensor:
    return (~real).flatten().argsort(stable=True)
