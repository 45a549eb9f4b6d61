"""The exchanges between the ranks of a parallel layer, with their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

Group = dist.ProcessGroup | None


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=ctx.group)
        return total.to(grad.dtype), None


def replicated(x: Tensor, group: Group) -> Tensor:
    """An x that every rank has, and uses in its own way. Its gradient is the sum of theirs."""
    return _Replicated.apply(x, group)  # type: ignore[no-untyped-call]


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, shares: Sequence[range], group: Group) -> Tensor:
        ctx.share = shares[dist.get_rank(group)]
        # Collectives want equal sizes, and as bytes no backend can lack the dtype or alter a NaN.
        padded = pad(own, (0, max(map(len, shares)) - len(ctx.share))).contiguous()
        parts = padded.new_empty((len(shares), *padded.shape))
        if padded.numel():
            dist.all_gather(list(parts.view(torch.uint8)), padded.view(torch.uint8), group)
        return torch.cat([part[..., : len(s)] for part, s in zip(parts, shares, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[..., ctx.share.start : ctx.share.stop], None, None


def gathered(own: Tensor, shares: Sequence[range], group: Group) -> Tensor:
    """Each rank's share of the last dimension, side by side."""
    return _Gathered.apply(own, shares, group)  # type: ignore[no-untyped-call]


def add_integers(own: Tensor, group: Group) -> Tensor:
    """In place. Their sum is the same in whatever order the ranks add them."""
    if own.numel():
        dist.all_reduce(own, group=group)
    return own


def exchange_slices(
    sums: Tensor, slices: Sequence[range], features: Sequence[range], group: Group
) -> Tensor:
    """From this rank's slices of all features, [M, own, N], to all slices of its features."""
    width, own = max(map(len, features)), features[dist.get_rank(group)]
    by_slice = sums.transpose(0, 1)
    sent = torch.cat([pad(by_slice[..., f.start : f.stop], (0, width - len(f))) for f in features])
    received = sent.new_empty((slices[-1].stop, len(sums), width))
    if received.numel():
        sizes = [len(each) for each in slices], [len(by_slice)] * len(slices)
        dist.all_to_all_single(received, sent.contiguous(), *sizes, group)
    return received[..., : len(own)]
