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
from samebits.folding.tiling import COLUMNS, k_tiles
from samebits.formats.layout import ceil_div
from samebits.formats.slicing import Cut
from samebits.ops import cutting
from samebits.ops.fold import FoldedActivations
from samebits.torch import collectives, folding, ops, steps
from samebits.torch.collectives import Group
from samebits.torch.linear import Linear
from samebits.torch.operands import check_operands, device_of
from samebits.torch.shard import FoldedColumns


class ParallelLinear(nn.Module):
    """What the two layers share. `shard` is a `Linear` with this rank's part of the weight."""

    shard: Linear

    def __init__(
        self, w: sb.QuantizedTensor, bias: Tensor | None, group: Group, fold: bool
    ) -> None:
        super().__init__()
        check_operands(w, bias, exact=True, fold=fold)
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise sb.ArgumentError("this process is in no such group; call init_process_group")
        self.out_features, self.in_features = w.shape
        self._group, self._rank = group, dist.get_rank(group)
        self._ranks = dist.get_world_size(group)

    def _shares(self, count: int, unit: int = 1) -> list[range]:
        """As equal as whole units allow. The last unit may be short."""
        units = ceil_div(count, unit)
        edges = (min(rank * units // self._ranks * unit, count) for rank in range(self._ranks + 1))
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
        fold: bool = False,
    ) -> None:
        super().__init__(w, bias, group, fold)
        equal = self._shares(self.out_features, cutting.row_unit(w) if fold else 1)
        self._outputs = equal if outputs is None else self._agree(outputs)
        self.outputs, self.gather_output = self._outputs[self._rank], gather_output
        # Every rank checks every cut, so that none goes on while another raises.
        for share in self._outputs:
            cutting.check_row(w, share.start)
        if fold:
            folding.checked_row_amax(w)  # For its test of the whole matrix.
        own = None if bias is None else _parameter(bias, self.outputs)
        self.shard = Linear.from_quantized(
            cutting.take_rows(w, self.outputs),
            own,
            backend=backend,
            device=device_of(w, device),
            fold=fold,
            check_outliers=False,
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
    """A rank has the `inputs` of some whole slices of K or, with `fold`, of some whole blocks.
    With `input_is_parallel`, x has only those. Every rank returns all outputs.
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
        fold: bool = False,
    ) -> None:
        super().__init__(w, bias, group, fold)
        self.input_is_parallel, device = input_is_parallel, device_of(w, device)
        self.shard = (self._keep_blocks if fold else self._keep_slices)(w, backend, device)
        self.shard._share, self._widths_agree = f"-from-column-{self.inputs.start}", False
        self.bias = None if bias is None else _parameter(bias.to(device), range(len(bias)))

    def _keep_slices(
        self, w: sb.QuantizedTensor, backend: str | None, device: torch.device
    ) -> Linear:
        if self._ranks > (count := spec.load().matmul.slices):
            raise sb.ArgumentError(
                f"group has {self._ranks} ranks; K has only {count} slices, unless fold=True"
            )
        self._slices = self._shares(count)
        self._cut = Cut(self.in_features, self._slices[self._rank])
        self.inputs = self._cut.columns
        for slices in self._slices:
            cutting.check_column(w, Cut(self.in_features, slices).columns.start)
        own = cutting.take_columns(w, self.inputs)
        return Linear.from_quantized(own, backend=backend, device=device)

    def _keep_blocks(
        self, w: sb.QuantizedTensor, backend: str | None, device: torch.device
    ) -> Linear:
        k, w = self.in_features, sb.to_host(w)
        self._blocks = self._shares(k_tiles(k), cutting.folded_column_unit(w) // COLUMNS)
        blocks = self._blocks[self._rank]
        self.inputs = range(min(blocks.start * COLUMNS, k), min(blocks.stop * COLUMNS, k))
        own = cutting.take_columns(w, self.inputs, fold=True)
        return FoldedColumns.of(own, folding.checked_row_amax(w), backend, device)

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
        add = self._add_integers if isinstance(self.shard, FoldedColumns) else self._add_slices
        return add(ops.as_rows(x), bias).reshape(*x.shape[:-1], self.out_features)

    def _add_slices(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Each rank adds up the slices of some outputs, so that few sums have to travel."""
        sums = self.shard._held.slice_sums(x, self._cut)
        shares = self._shares(self.out_features)
        sums = collectives.exchange_slices(sums, self._slices, shares, self._group)
        own = shares[self._rank]
        bias = None if bias is None else bias[own.start : own.stop]
        y = steps.finish(steps.add_slices(sums), bias, x.dtype)
        return collectives.gathered(y, shares, self._group)

    def _add_integers(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The spec's rule folded_sums.value."""
        assert isinstance(self.shard, FoldedColumns)
        weight, own = self.shard._held, self._blocks[self._rank]
        dtype = dtypes.float_name(x.dtype, "the dtype of x")
        weight.check_device(x)
        blocks = steps.as_blocks(x, len(own))
        measures = collectives.gathered(steps.measure(blocks), self._blocks, self._group)
        planes = steps.fold_blocks(blocks, measures, own)
        if self.inputs:
            sums = weight.integer_sums(FoldedActivations(tuple(x.shape), dtype, planes))
        else:
            sums = x.new_zeros((len(x), self.out_features), dtype=torch.int32)
        sums = collectives.add_integers(sums, self._group)
        total = steps.scale_sums(sums, planes["steps"], self.shard.row_steps())
        return steps.finish(total, bias, x.dtype)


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


def _cover(shares: Sequence[Any], count: int) -> bool:
    if not all(isinstance(s, range) and s.step == 1 and s.start <= s.stop for s in shares):
        return False
    return [0, *(s.stop for s in shares)] == [*(s.start for s in shares), count]


def _parameter(bias: Tensor, share: range) -> nn.Parameter:
    trained = bias.requires_grad or not isinstance(bias, nn.Parameter)
    return nn.Parameter(bias.detach()[share.start : share.stop].clone(), trained)
