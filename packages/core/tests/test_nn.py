"""sb.nn's arguments, and the operators that torch gets from signatures."""

import numpy as np
import pytest
import torch

import samebits as sb
import samebits.torch

X, WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4), np.ones(4, np.float16)
ops = torch.ops.samebits


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, WEIGHT[:3], 0), sb.ShapeError, r"weight has shape \(3,\); expected \(4,\)"),
        ((X[0, 0], WEIGHT, 0), sb.ShapeError, "expected it to end in K"),
        ((X.astype(np.int32), WEIGHT, 0), sb.DTypeError, "x is int32"),
        ((X, None, 0), sb.DTypeError, "weight is a NoneType"),
        *(
            ((X, WEIGHT, eps), sb.ArgumentError, "from 0 to 1")
            for eps in (-1, 2, np.nan, "0", None, X)
        ),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        sb.nn.rms_norm(*arguments)


@pytest.mark.parametrize("eps", [np.float16(0.5), np.array(0.5), torch.tensor(0.5)])
def test_eps_is_any_scalar_and_out_may_be_x(eps):
    x = X.copy()
    assert sb.nn.rms_norm(x, WEIGHT, eps, out=x) is x
    assert x.tobytes() == sb.nn.rms_norm(X, WEIGHT, 0.5).tobytes()


Q, K = np.ones((3, 4, 32), np.float32), np.ones((5, 2, 32), np.float32)
CACHE, TABLE = sb.nn.new_cache(2, 16, 2, 32), sb.nn.rotary_table(8, 32)
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.nn.add(X, X[0]), "b has shape"),
        (lambda: sb.nn.silu_mul(X, X.astype(np.float16)), "up is float16"),
        (lambda: sb.nn.rotary(Q, [0, 1, 8], TABLE), "holds 8"),
        (lambda: sb.nn.rotary(Q, [0, 1, 2.5], TABLE), "expected integers"),
        (lambda: sb.nn.rotary(Q, [0, 1, 2**32], TABLE), "fit an int32"),
        (lambda: sb.nn.rotary(Q[..., :30], range(3), TABLE), "16 pairs"),
        (lambda: sb.nn.rotary(Q, range(3), TABLE, "no"), "True or False"),
        (lambda: sb.nn.rotary_table(8, 31), "even"),
        (lambda: sb.nn.rotary_table(8, 32, 0), "theta"),
        (lambda: sb.nn.rotary_table(8, 32, scaling={"rope_type": "dynamic"}), "dynamic"),
        (lambda: sb.nn.rotary_table(8, 32, scaling={"type": "llama3", "factor": 2}), "needs"),
        (lambda: sb.nn.rotary_table(8, 32, scaling=YARN | {"beta": 1}), "would ignore"),
        (lambda: sb.nn.sample(X, 0, 0, temperature=-1), "temperature"),
        (lambda: sb.nn.sample(X, 0, 0, top_k=0), "at least 1, or None"),
        (lambda: sb.nn.sample(X, [1, 2], 0), "seeds has shape"),
        (lambda: sb.nn.sample(X[:, :0], 0, 0), "empty"),
        (lambda: sb.nn.attention(K, K[:3], K[:3]), "5 queries and 3 keys"),
        (lambda: sb.nn.attention(Q, K, K[:4]), "v has shape"),
        (lambda: sb.nn.attention(Q, K, K, q_lengths=[1, 2]), "k_lengths adds up to 3"),
        (lambda: sb.nn.attention(Q, K, K, q_lengths=[4, -1], k_lengths=[4, 1]), "below 0"),
        (lambda: sb.nn.attention(Q, K, K, q_lengths=[3], k_lengths=[4, 1]), "k_lengths has shape"),
        (lambda: sb.nn.attention(Q, K, K, window=0), "window"),
        (lambda: sb.nn.attention(Q, K, K, start=-1), "start"),
        (lambda: sb.nn.attention(Q, K, K, start=[0, 0]), "no lengths"),
        (lambda: sb.nn.new_cache(2, 24, 2, 32), "multiple of 16"),
        (lambda: sb.nn.new_cache(2, 16, 2, 20), "steps of 16"),
        (lambda: sb.nn.write_cache(CACHE, K, K, [0, 1, 2, 3, 32]), "holds 32"),
        (lambda: sb.nn.write_cache(CACHE, K, K, [0, 1, 1, -1, -1]), "1 more than once"),
        (lambda: sb.nn.paged_attention(Q, CACHE, [[0]], [4], [4]), "adds up to 4"),
        (lambda: sb.nn.paged_attention(Q, CACHE, [[0]], [3], [131073]), "at most 131072"),
        (lambda: sb.nn.paged_attention(Q, CACHE[..., :99], [[0]], [3], [3]), "new_cache"),
    ],
)
def test_bad_calls_of_the_other_operations_are_named(call, message):
    with pytest.raises(sb.ArgumentError, match=message):
        call()


def test_a_cache_of_tensors_is_written_in_place_under_compile():
    def step(cache, q, k, slots, table, lengths):
        ops.write_cache(cache, k, k, slots)
        return ops.paged_attention(q, cache, table, lengths, lengths, window=4)

    q, k, cache = torch.randn(5, 4, 32), torch.randn(5, 2, 32), torch.zeros(CACHE.shape).byte()
    numbers = (torch.tensor(each, dtype=torch.int32) for each in (range(16, 21), [[1]], [5]))
    y = torch.compile(step, backend="aot_eager", fullgraph=True)(cache, q, k, *numbers)
    assert torch.equal(y, sb.nn.attention(q, k, k, window=4))
    assert torch.equal(y, ops.attention(q, k, k, window=4))
    assert cache[1].any() and not cache[0].any()


def test_operators_compile_once_for_all_sizes():
    def both(x, packed):
        return ops.rms_norm(x, x[0], 1e-6), ops.extend_to_u16(packed, 2 * packed.numel())

    graphs = []
    compiled = torch.compile(
        both, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for size in (5, 7, 9):
        x, packed = torch.randn(3, size), torch.arange(size + 1, dtype=torch.uint8)
        normed, codes = compiled(x, packed)
        assert torch.equal(normed, sb.nn.rms_norm(x, x[0], 1e-6))
        assert codes.tolist() == sb.cast.extend_to_u16(packed, 2 * len(packed)).tolist()
    assert len(graphs) == 1


def test_operators_pass_opcheck_and_have_their_functions_defaults():
    x = torch.randn(3, 4, dtype=torch.float16)
    torch.library.opcheck(ops.rms_norm, (x, x[0].clone(), 1e-6))
    torch.library.opcheck(ops.fuse_scales_and_zeros, (x,))
    torch.library.opcheck(ops.blockscale_to_groupscale, (x, torch.bfloat16, 3))


def test_a_weight_that_was_never_loaded_is_refused():
    with pytest.raises(sb.DeviceError, match="meta"):
        ops.rms_norm(torch.ones(3, 4), torch.ones(4, device="meta"), 1e-6)


def test_a_result_that_no_memory_could_hold_is_refused():
    with pytest.raises(sb.ShapeError, match="too large"):
        sb.cast.blockscale_to_groupscale(X, "float16", 2**70)
