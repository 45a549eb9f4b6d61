"""LoRA on a folded layer, against peft's own forward pass of the same wrapper."""

import copy
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import samebits as sb
from samebits.torch import Linear

K, N = 128, 48


def adapted(backend=None, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(Linear(K, N, format="nf4", nested=True, fold=True, backend=backend))
    config = {"r": 4, "lora_alpha": 6, "target_modules": ["0"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**config | settings)).train()


def wrapper_of(model):
    return model.base_model.model[0]


def by_peft(wrapper):
    return lambda x: type(wrapper).forward(wrapper, x)


def results(forward, wrapper, x, autocast=False):
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        y = forward(x)
    leaves = [each for each in (x, *wrapper.parameters()) if each.requires_grad]
    grad = torch.randn(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, leaves, grad, materialize_grads=True)


def is_fused(wrapper, x):
    return "Adapted" in type(wrapper(x).grad_fn).__name__


@pytest.mark.parametrize("backend", [None, "triton"])
@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("shape", [(2, 3, K), (K,), (0, K)])
def test_it_has_pefts_results_and_gradients(backend, dropout, shape):
    wrapper = wrapper_of(adapted(backend, lora_dropout=dropout))
    for x in (torch.randn(shape), torch.randn(shape, requires_grad=True)):
        assert is_fused(wrapper, x)
        ours = results(wrapper, wrapper, x)
        torch.testing.assert_close(ours, results(by_peft(wrapper), wrapper, x))
        with torch.no_grad():
            torch.manual_seed(1)
            assert torch.equal(wrapper(x), ours[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_it_is_within_bf16s_rounding(dtype):
    wrapper, x = wrapper_of(adapted()), torch.randn(9, K, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu"):
        assert is_fused(wrapper, x)
    ours, theirs = (results(each, wrapper, x, True) for each in (wrapper, by_peft(wrapper)))
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype
        assert (a - b).norm() < 2**-7 * b.norm()


def two_adapters(model):
    model.add_adapter("other", model.peft_config["default"])
    model.base_model.set_adapter(["default", "other"])


OTHERWISE = {
    "two adapters": two_adapters,
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "a bias that trains": lambda model: wrapper_of(model).base_layer.bias.requires_grad_(),
    "a hook on the layer": lambda model: wrapper_of(model).base_layer.register_forward_hook(
        lambda *call: 2 * call[2]
    ),
    "a hook on the adapter": lambda model: wrapper_of(model).lora_A.default.register_forward_hook(
        lambda *call: 2 * call[2]
    ),
    "a scaling that trains": lambda model: wrapper_of(model).scaling.update(
        default=torch.tensor(2.0, requires_grad=True)
    ),
    "another dtype": lambda model: [
        each.double() for each in (wrapper_of(model).lora_A, wrapper_of(model).lora_B)
    ],
}


@pytest.mark.parametrize("change", OTHERWISE)
def test_the_rest_is_left_to_peft(change):
    OTHERWISE[change](model := adapted())
    wrapper, x = wrapper_of(model), torch.randn(3, K, requires_grad=True)
    assert not is_fused(wrapper, x)
    ours, theirs = (results(each, wrapper, x) for each in (wrapper, by_peft(wrapper)))
    assert all(map(torch.equal, ours, theirs))


def test_pefts_own_pass_does_not_widen_what_autocast_would_narrow_again():
    wrapper, seen = wrapper_of(adapted()), []
    wrapper.lora_A.default.register_forward_pre_hook(lambda _, given: seen.append(given[0].dtype))
    x = torch.randn(3, K, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        wrapper(x)
    wrapper(x)
    assert seen == [torch.bfloat16, torch.float32]


def test_an_adapters_bias_is_left_to_peft():
    assert not is_fused(wrapper_of(adapted(lora_bias=True)), torch.randn(3, K))


def test_a_second_derivative_is_refused():
    wrapper = wrapper_of(adapted())
    loss = wrapper(torch.randn(3, K)).sum()
    with pytest.raises(sb.UnsupportedError, match="no second derivative"):
        torch.autograd.grad(loss, wrapper.lora_A.default.weight, create_graph=True)


def test_it_can_be_traced_and_has_a_vectorized_jacobian():
    wrapper, x = wrapper_of(adapted()), torch.randn(K)
    torch.testing.assert_close(
        torch.jit.trace(wrapper, x, check_trace=False)(2 * x), wrapper(2 * x)
    )
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(wrapper, x, vectorize=True), jacobian(by_peft(wrapper), x))


def test_checkpointing_takes_the_same_way_inside_a_mode_and_outside():
    wrapper, x = wrapper_of(adapted()), torch.randn(3, K, requires_grad=True)

    def forward(x):
        with FlopCounterMode(display=False):
            return checkpoint(wrapper, x, use_reentrant=False)

    assert all(map(torch.equal, results(forward, wrapper, x), results(wrapper, wrapper, x)))


def test_a_copy_trains_its_own_adapter_and_compiles():
    torch.compiler.reset()
    model, x = adapted(), torch.randn(3, K, requires_grad=True)
    wrapper = wrapper_of(copy.deepcopy(model))
    with mock.patch.dict(wrapper_of(model).scaling, default=0):
        expected = results(by_peft(wrapper), wrapper, x)
        torch.testing.assert_close(results(wrapper, wrapper, x), expected)
    compiled = torch.compile(wrapper, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, wrapper, x), expected)
