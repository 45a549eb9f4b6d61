"""The parallel layers, in real processes over gloo on loopback."""

import copy
import datetime
import itertools
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

import samebits as sb
from samebits.torch import ColumnParallelLinear, Linear, RowParallelLinear

WORLD, N = 8, 21
DTYPES = (torch.float32, torch.bfloat16, torch.half)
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


def folded_bits(group):
    cases = [*WEIGHTS, ("fp8_block", {}, 300), ("int8_rowwise", {}, 700), ("q8_0", {}, 0)]
    cases += [("int8_tensorwise", {}, 257), ("nf4", {"block_size": 512}, 1024)]
    cases += [("nvfp4", {}, 400)]
    for (format, params, k), dtype in zip(cases, itertools.cycle(DTYPES)):
        n = 150 if format == "fp8_block" else N
        # Each row's A and each token's top lie on one rank, and some rows are special.
        source = torch.randn(n, k) * torch.linspace(1, 4, k)
        x, bias = torch.randn(2, 3, k) * torch.linspace(30, 1, k), torch.randn(n)
        source[2], x[0, 0, -1:], x[0, 1], bias[0], bias[1] = 0, torch.nan, 0, -1e-40, torch.inf
        w, x = sb.quantize(source, format, **params), x.to(dtype)
        whole = sb.prepare(w, fold=True)
        for kind in (RowParallelLinear, ColumnParallelLinear):
            layer = kind(w, bias, group=group, fold=True)
            for given in (x, x[1, 0], x[:0]):
                assert raw(layer(given)) == raw(sb.matmul(given, whole, bias)), (kind, format)


def a_folded_mlp_without_a_gather(group):
    up, down = weight("fp8_block", 5 * 128, 64), weight("nf4", N, 5 * 128)
    x, grad = torch.randn(3, 64).requires_grad_(), torch.randn(3, N)
    whole = [Linear.from_quantized(w, fold=True) for w in (up, down)]
    options = {"group": group, "fold": True}
    second = RowParallelLinear(down, input_is_parallel=True, **options)
    first = ColumnParallelLinear(up, outputs=second.inputs, gather_output=False, **options)
    expected, y = whole[1](whole[0](x).relu()), second(first(x).relu())
    assert raw(y) == raw(expected)
    grads = (torch.autograd.grad(each, x, grad) for each in (y, expected))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-3)

    other = RowParallelLinear(weight("nf4", N, 5 * 128), **options)
    other.load_state_dict(second.state_dict())
    inner = torch.randn(2, 5 * 128)
    assert raw(copy.deepcopy(other)(inner)) == raw(whole[1](inner))
    planes = {key: each for key, each in other.state_dict().items() if "row_amax" not in key}
    with pytest.raises(RuntimeError, match=r"Missing.*row_amax"):
        other.load_state_dict(planes)


def only_the_whole_matrix_decides_whether_it_folds(group):
    spiked, faint, x = torch.randn(8, 1024), torch.randn(8, 1024), torch.randn(2, 1024)
    spiked[0, 0] = 1e4
    # Alone, the first row or the first block would have outliers.
    faint[0, 32:] *= 1e-3
    faint[1:, :128] *= 1e-3
    spiked, faint = sb.quantize(spiked, "q8_0"), sb.quantize(faint, "q8_0")
    for kind in (RowParallelLinear, ColumnParallelLinear):
        with pytest.raises(sb.OutlierError):
            kind(spiked, group=group, fold=True)
        with pytest.raises(sb.ShapeError, match="at most 131072"):
            kind(weight("q8_0", 1, 2**17 + 32), group=group, fold=True)
        expected = sb.matmul(x, sb.prepare(faint, fold=True))
        assert raw(kind(faint, group=group, fold=True)(x)) == raw(expected)
    crossing = weight("nf4", 70, 50)
    expected = sb.matmul(x[:, :50], sb.prepare(crossing, fold=True))
    assert raw(ColumnParallelLinear(crossing, group=group, fold=True)(x[:, :50])) == raw(expected)
    with pytest.raises(sb.UnsupportedError, match="cross rows"):
        RowParallelLinear(crossing, group=group, fold=True)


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
    checks = (
        folded_bits,
        a_folded_mlp_without_a_gather,
        only_the_whole_matrix_decides_whether_it_folds,
    )
    for size in (1, 2, 3, 5, 6):
        group = dist.new_group(list(range(WORLD - size, WORLD)))
        for check in checks if rank >= WORLD - size else ():
            torch.manual_seed(size)
            check(group)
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
