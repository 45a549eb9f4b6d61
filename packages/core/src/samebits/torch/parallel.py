"""Linear layers whose quantized weight is cut among the ranks of `torch.distributed`.

Every rank brings the whole weight and keeps a share. Any number of ranks gives `Linear`'s bits.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

import samebits as sb
from samebits import spec
from samebits.arrays import dtypes
from samebits.formats.slicing import Cut
from samebits.ops import cutting
from samebits.torch import collectives, ops
from samebits.torch.collectives import Group
from samebits.torch.linear import Linear, check_operands, device_of


class ParallelLinear(nn.Module):
    """What the two layers share. `shard` is a `Linear` with this rank's part of the weight."""

    shard: Linear

    def __init__(self, w: sb.QuantizedTensor, bias: Tensor | None, group: Group) -> None:
        super().__init__()
        check_operands(w, bias, exact=True)
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise sb.ArgumentError("this process is in no such group; call init_process_group")
        self.out_features, self.in_features = w.shape
        self._group, self._rank = group, dist.get_rank(group)
        self._ranks = dist.get_world_size(group)

    def _shares(self, count: int) -> list[range]:
        edges = (rank * count // self._ranks for rank in range(self._ranks + 1))
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy is in the same group."""
        memo[id(self._group)] = self._group
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new

    def _from_all(self, own: object) -> list[Any]:
        values: list[Any] = [None] * self._ranks
        dist.all_gather_object(values, own, self._group)
        return values

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, rank {self._rank} of {self._ranks}"


class ColumnParallelLinear(ParallelLinear):
    """A rank has some `outputs`, by default an equal share. Without `gather_output` it returns
    only those.
    """

    def __init__(
        self,
        w: sb.QuantizedTensor,
        bias: Tensor | None = None,
        *,
        group: Group = None,
        outputs: range | None = None,
        gather_output: bool = True,
        backend: str | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(w, bias, group)
        self._outputs = self._shares(self.out_features) if outputs is None else self._agree(outputs)
        self.outputs, self.gather_output = self._outputs[self._rank], gather_output
        # Every rank checks every cut, so that none goes on while another raises.
        for share in self._outputs:
            cutting.check_row(w, share.start)
        own = None if bias is None else _parameter(bias, self.outputs)
        self.shard = Linear.from_quantized(
            cutting.take_rows(w, self.outputs), own, backend=backend, device=device_of(w, device)
        )
        self.shard._share = f"-from-row-{self.outputs.start}"

    def _agree(self, outputs: range) -> list[range]:
        shares = self._from_all(outputs)
        if not _cover(shares, self.out_features):
            raise sb.ArgumentError(
                f"outputs is {shares} on the ranks; expected ranges that cover "
                f"{self.out_features} in order"
            )
        return shares

    def forward(self, input: Tensor) -> Tensor:
        y = self.shard(collectives.replicated(input, self._group))
        return collectives.gathered(y, self._outputs, self._group) if self.gather_output else y


class RowParallelLinear(ParallelLinear):
    """A rank has the `inputs` of some whole slices of K. With `input_is_parallel`, x has only
    those. Every rank returns all outputs.
    """

    def __init__(
        self,
        w: sb.QuantizedTensor,
        bias: Tensor | None = None,
        *,
        group: Group = None,
        input_is_parallel: bool = False,
        backend: str | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(w, bias, group)
        if self._ranks > (count := spec.load().matmul.slices):
            raise sb.ArgumentError(f"group has {self._ranks} ranks; K has only {count} slices")
        self._slices, self.input_is_parallel = self._shares(count), input_is_parallel
        self._cut = Cut(self.in_features, self._slices[self._rank])
        self.inputs = self._cut.columns
        for slices in self._slices:
            cutting.check_column(w, Cut(self.in_features, slices).columns.start)
        device = device_of(w, device)
        own = cutting.take_columns(w, self.inputs)
        self.shard = Linear.from_quantized(own, backend=backend, device=device)
        self.shard._share, self._widths_agree = f"-from-column-{self.inputs.start}", False
        self.bias = None if bias is None else _parameter(bias.to(device), range(len(bias)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        x = ops.autocast(input)
        if self.input_is_parallel and not self._widths_agree:
            self._compare_widths(x)
        width = len(self.inputs) if self.input_is_parallel else self.in_features
        if x.shape[-1:] != (width,):
            raise sb.ShapeError(f"x has shape {tuple(x.shape)}; expected it to end in {width}")
        if not self.input_is_parallel:
            x = collectives.replicated(x, self._group)[..., self.inputs.start : self.inputs.stop]
        return _RowProduct.apply(x, self.bias, self)  # type: ignore[no-untyped-call]

    def _compare_widths(self, x: Tensor) -> None:
        """Until it first passes. A rank whose width fits by chance would wait for the others."""
        given, wanted = zip(*self._from_all((sum(x.shape[-1:]), len(self.inputs))), strict=True)
        if given != wanted:
            raise sb.ShapeError(
                f"x has {given} columns on the ranks; expected {wanted}. Give the layer before "
                "this one's `inputs` as its `outputs`"
            )
        self._widths_agree = True

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Each rank adds up the slices of some outputs, so that few sums have to travel."""
        sums = self.shard._held.slice_sums(ops.as_rows(x), self._cut)
        shares = self._shares(self.out_features)
        sums = collectives.exchange_slices(sums, self._slices, shares, self._group)
        own = shares[self._rank]
        y = _add_up(sums, None if bias is None else bias[own.start : own.stop], x.dtype)
        y = collectives.gathered(y, shares, self._group)
        return y.reshape(*x.shape[:-1], self.out_features)


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: RowParallelLinear) -> Tensor:
        ctx.weight = layer.shard._held
        return layer._multiply(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_x, of_bias = ctx.needs_input_grad[:2]
        return (
            ctx.weight.input_grad(grad) if of_x else None,
            ops.as_rows(grad).sum(0) if of_bias else None,
            None,
        )


def _add_up(sums: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The last steps of matmul.order. Each is one IEEE operation on any device; a `sum` is not."""
    total = sums[0]
    for each in sums[1:]:
        total = total + each
    if bias is not None:
        total = _flush(total + _flush(bias.float()))
    y, nan = total.to(dtype), spec.load().arithmetic.nan(dtypes.name_of(dtype))
    bits = y.view(torch.int32 if dtype.itemsize == 4 else torch.int16)
    return bits.masked_fill(y.isnan(), nan).view(dtype)


def _flush(values: Tensor) -> Tensor:
    """arithmetic.subnormals. The product keeps the sign."""
    return torch.where(values.abs() < torch.finfo(values.dtype).tiny, values * 0, values)


def _cover(shares: Sequence[Any], count: int) -> bool:
    if not all(isinstance(s, range) and s.step == 1 and s.start <= s.stop for s in shares):
        return False
    return [0, *(s.stop for s in shares)] == [*(s.start for s in shares), count]


def _parameter(bias: Tensor, share: range) -> nn.Parameter:
    trained = bias.requires_grad or not isinstance(bias, nn.Parameter)
    return nn.Parameter(bias.detach()[share.start : share.stop].clone(), trained)
