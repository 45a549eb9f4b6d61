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
