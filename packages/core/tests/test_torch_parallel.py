"""The parallel layers, in real processes over gloo on loopback."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

import samebits as sb
from samebits.torch import ColumnParallelLinear, Linear, RowParallelLinear

WORLD, N = 8, 21
# Unequal slices, a ragged end, and fewer units than ranks.
WEIGHTS = [
    ("nf4", {"nested": True}, 19 * 256 + 64),
    ("int4_group", {}, 11 * 256 + 45),
    ("q4_k", {}, 9 * 256),
    ("q6_k", {}, 3 * 256),
    ("mxfp4", {}, 576),
]


def raw(tensor):
    return tensor.dtype, tensor.shape, sb.to_host(tensor.detach()).tobytes()


def weight(format, n, k, **params):
    return sb.quantize(torch.randn(n, k), format, **params)


def same_bits(group):
    dtypes = [torch.float32] * 3 + [torch.bfloat16, torch.half]
    for (format, params, k), dtype in zip(WEIGHTS, dtypes, strict=True):
        w, x, bias = weight(format, N, k, **params), torch.randn(2, 3, k).to(dtype), torch.randn(N)
        x[0, 0, -1], x[0, 1], bias[0], bias[1] = torch.nan, 0, -1e-40, torch.inf
        for addend in (None, bias):
            for given in (x, x[1, 0], x[:0]):
                expected = raw(sb.matmul(given, w, addend))
                for kind in (RowParallelLinear, ColumnParallelLinear):
                    assert raw(kind(w, addend, group=group)(given)) == expected, (kind, format)


def rows_of_any_weight(group):
    order = torch.randperm(256).int() // 128
    planes = {**weight("int4_group", N, 256).planes, "g_idx": order}
    reordered, x = (
        sb.QuantizedTensor.from_planes("int4_group", (N, 256), planes),
        torch.randn(2, 256),
    )
    for w in (reordered, weight("int8_rowwise", N, 256), weight("int8_tensorwise", N, 256)):
        assert raw(ColumnParallelLinear(w, group=group)(x)) == raw(sb.matmul(x, w))
        with pytest.raises(sb.UnsupportedError, match="cannot be cut along K"):
            RowParallelLinear(w, group=group)


def an_mlp_without_a_gather(group):
    up, down = weight("nf4", 5 * 256, 64), weight("q8_0", N, 5 * 256)
    biases, x, grad = (torch.randn(5 * 256), torch.randn(N)), torch.randn(3, 64), torch.randn(3, N)
    whole = [Linear.from_quantized(w, b) for w, b in zip((up, down), biases, strict=True)]
    second = RowParallelLinear(down, biases[1], group=group, input_is_parallel=True)
    first = ColumnParallelLinear(
        up, biases[0], group=group, outputs=second.inputs, gather_output=False
    )
    x.requires_grad_()
    expected, y = whole[1](whole[0](x).relu()), second(first(x).relu())
    assert raw(y) == raw(expected)
    wanted = torch.autograd.grad(expected, (x, whole[0].bias, whole[1].bias), grad)
    got = torch.autograd.grad(y, (x, first.shard.bias, second.bias), grad)
    own = wanted[1][first.outputs.start : first.outputs.stop]
    torch.testing.assert_close(got, (wanted[0], own, wanted[2]), rtol=1e-4, atol=1e-3)


def gradients_of_whole_inputs(group):
    w, x, grad = weight("nf4", N, 2304), torch.randn(3, 2304).requires_grad_(), torch.randn(3, N)
    for kind in (RowParallelLinear, ColumnParallelLinear):
        (got,) = torch.autograd.grad(kind(w, group=group)(x), x, grad)
        torch.testing.assert_close(got, grad @ sb.dequantize(w))


def refusals_reach_every_rank(group):
    w = weight("nf4", 8, 4096, block_size=4096)
    if dist.get_world_size(group) > 1:
        with pytest.raises(sb.UnsupportedError, match="inside a block"):
            RowParallelLinear(w, group=group)
        with pytest.raises(sb.UnsupportedError, match="inside a block"):
            ColumnParallelLinear(weight("nf4", 9, 50), group=group)
        # Equal shares of 6 units fit the slices of some ranks and not of others.
        row = RowParallelLinear(weight("q8_0", 3, 1536), group=group, input_is_parallel=True)
        if dist.get_world_size(group) > 2:
            with pytest.raises(sb.ShapeError, match="as its `outputs`"):
                row(torch.ones(1, 1536 // dist.get_world_size(group)))
    with pytest.raises(sb.ArgumentError, match="cover 8"):
        ColumnParallelLinear(w, group=group, outputs=range(7))
    with pytest.raises(sb.ShapeError, match="end in 256"):
        RowParallelLinear(weight("q8_0", 3, 256), group=group)(torch.ones(1, 512))


def a_shard_is_a_share_and_has_a_state(group):
    first, second = (weight("q8_0", N, 6144) for _ in range(2))
    layer, other, x = (
        *(RowParallelLinear(w, group=group) for w in (first, second)),
        torch.randn(2, 6144),
    )
    assert layer.shard.quantized_weight().nbytes * WORLD == first.nbytes
    other.load_state_dict(layer.state_dict())
    assert raw(copy.deepcopy(other)(x)) == raw(sb.matmul(x, first))
    for kind in (RowParallelLinear, ColumnParallelLinear):
        layer = kind(weight("q8_0", WORLD, 2048), group=group)
        states = [layer.state_dict()]
        dist.broadcast_object_list(states)
        assert bool(layer.load_state_dict(states[0], strict=False).missing_keys) == (
            dist.get_rank() > 0
        )


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, WORLD, rank)
    checks = (same_bits, rows_of_any_weight, an_mlp_without_a_gather, gradients_of_whole_inputs)
    # The last ranks, so that a rank's number in its group is not that in the world.
    for size in (1, 2, 3, 4, 8):
        group = dist.new_group(list(range(WORLD - size, WORLD)))
        for check in (*checks, refusals_reach_every_rank) if rank >= WORLD - size else ():
            torch.manual_seed(size)
            check(group)
    a_shard_is_a_share_and_has_a_state(group)
    dist.barrier()
    dist.destroy_process_group()
    (folder / f"done-{rank}").touch()


def test_any_number_of_ranks_gives_the_bits_of_one_layer(tmp_path, monkeypatch):
    # The ranks are forked from one fresh process, so that only that one imports torch.
    monkeypatch.syspath_prepend(os.path.dirname(__file__))
    torch.multiprocessing.set_forkserver_preload(["samebits.torch", "pytest"])
    torch.multiprocessing.start_processes(rank_main, (tmp_path,), WORLD, start_method="forkserver")
    assert len(list(tmp_path.glob("done-*"))) == WORLD


def test_a_layer_needs_a_process_group():
    with pytest.raises(sb.ArgumentError, match="init_process_group"):
        RowParallelLinear(weight("nf4", 4, 64))
