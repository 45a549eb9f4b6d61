"""The operators and layers of samebits.torch."""

import copy
import gc
import io
import json
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import samebits as sb
from samebits import spec
from samebits.torch import Linear, SwitchBackLinear, held, product

WEIGHTS = [(name, {}) for name, format in spec.load().formats.items() if format.matmul]
WEIGHTS += [("nf4", {"nested": True})]
ops = torch.ops.samebits


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and raw(a) == raw(b)


def raw(tensor):
    return sb.to_host(tensor.detach()).tobytes()


def saved(layer):
    return {name: raw(value) for name, value in layer.state_dict().items()}


@pytest.mark.parametrize(("format", "params"), WEIGHTS)
def test_the_operators_pass_opcheck_and_give_the_functions_bits(format, params):
    floats, x, bias, text = (
        torch.randn(8, 256),
        torch.randn(2, 3, 256),
        torch.randn(8),
        json.dumps(params),
    )
    w, planes = sb.quantize(floats, format, **params), ops.quantize(floats, format, text)
    assert all(map(same, planes, w.planes.values()))
    decoding = (planes, [8, 256], torch.bfloat16, format, text)
    assert same(ops.dequantize(*decoding), sb.dequantize(w, "bfloat16"))
    assert same(ops.matmul(x, planes, 8, bias, format, text), sb.matmul(x, w, bias))
    torch.library.opcheck(ops.quantize, (floats, format, text))
    torch.library.opcheck(ops.dequantize, decoding)
    torch.library.opcheck(ops.matmul, (x, planes, 8, bias, format, text))


# On the CPU, Triton's weights pass through a graph as tensors, and the reference's as tickets.
@pytest.mark.parametrize(("backend", "exact"), [(None, True), (None, False), ("triton", True)])
def test_the_layers_operator_passes_opcheck(backend, exact):
    layer, x = Linear(64, 8, format="nf4", backend=backend), torch.randn(3, 64, requires_grad=True)
    arguments = (x, layer.bias, layer._held.buffers, layer._held.kind, 8, exact)
    assert set(torch.library.opcheck(product.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", [None, "triton"])
def test_like_blocks_share_one_compilation(backend):
    graphs, x = [], torch.randn(3, 64)

    def compiler(graph, inputs):
        graphs.append(graph)
        return graph

    for _ in range(3):
        block = nn.Sequential(Linear(64, 8, format="nf4", backend=backend), nn.ReLU())
        assert same(torch.compile(block, backend=compiler, fullgraph=True)(x), block(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", [None, "triton"])
def test_a_weight_lives_as_long_as_its_layer_or_a_backward_pass(backend):
    layer, x = Linear(64, 8, format="nf4", backend=backend), torch.randn(3, 64, requires_grad=True)
    floats, y = sb.dequantize(layer.quantized_weight()), layer(x)
    buffer = weakref.ref(next(iter(layer._held.prepared._parts[0].values())))
    del layer
    assert same(torch.autograd.grad(y.sum(), x)[0], torch.ones(3, 8) @ floats)
    del y
    gc.collect()
    assert buffer() is None


def test_the_operator_is_skipped_unless_something_has_to_see_it():
    layer, x = Linear(64, 8, False, format="nf4"), torch.randn(3, 64)
    with mock.patch.object(product, "linear", wraps=product.linear) as operator:
        y = layer(x)
        assert same(layer(x.clone().requires_grad_()), y)
        assert not operator.called
        with torch.device("cpu"):  # A mode.
            assert same(layer(x), y)
        assert operator.called
    other = torch.randn(3, 64)
    assert same(make_fx(layer)(other)(x), y)


def test_vmap_over_inputs_and_biases():
    layer, x, biases = Linear(64, 8, format="nf4"), torch.randn(3, 64), torch.randn(2, 8)
    w = layer.quantized_weight()
    assert same(torch.vmap(layer, in_dims=1)(x.T), layer(x))
    ys = torch.vmap(lambda bias: torch.func.functional_call(layer, {"bias": bias}, x))(biases)
    assert same(ys, torch.stack([sb.matmul(x, w, bias) for bias in biases]))


@pytest.mark.parametrize(("format", "params"), WEIGHTS)
def test_a_layer_multiplies_and_its_gradient_goes_through_the_decoded_weight(format, params):
    source, x = nn.Linear(256, 8), torch.randn(2, 3, 256, requires_grad=True)
    w, grad = sb.quantize(source.weight, format, **params), torch.randn(2, 3, 8)
    layer = Linear.from_linear(source, format, **params)
    y = layer(x)
    assert same(y, sb.matmul(x, w, source.bias))
    del layer
    gc.collect()
    y.backward(grad)
    assert same(x.grad, grad @ sb.dequantize(w))
    assert same(source.bias.grad, grad.flatten(0, 1).sum(0))


def test_inexact_is_torchs_matmul_and_keeps_no_float_weight():
    layer, x = Linear(64, 8, format="nf4", exact=False), torch.randn(3, 64, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        y = layer(x)
    assert same(y, nn.functional.linear(x, sb.dequantize(layer.quantized_weight()), layer.bias))
    assert kept == []


@pytest.mark.parametrize(("format", "params"), WEIGHTS)
def test_state_survives_loading_copying_pickling_and_casts(format, params):
    layer, other = (Linear(256, 8, False, format=format, **params) for _ in range(2))
    x, file = torch.randn(3, 256), io.BytesIO()
    assert not same(other(x), layer(x))
    other.load_state_dict(layer.state_dict(), strict=True)
    torch.save(layer, file)
    file.seek(0)
    copies = [other, copy.deepcopy(layer).half().bfloat16(), torch.load(file, weights_only=False)]
    for each in copies:
        assert saved(each) == saved(layer)
        assert same(each(x), layer(x))
    assert copies[1].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("backend", ["triton", "cuda", "vulkan"])
def test_every_backend_saves_the_same_planes_and_gives_the_same_bits(backend):
    if not sb.backends()[backend].available:
        pytest.skip(f"no {backend}")
    layer, other = (Linear(128, 8, format="nf4", backend=name) for name in (None, backend))
    other.load_state_dict(layer.state_dict())
    assert (other.backend, saved(other)) == (backend, saved(layer))
    x = torch.randn(3, 128, requires_grad=True)
    assert same(other(x), layer(x))
    assert same(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (other, layer)))


def test_a_state_with_g_idx_loads():
    w = sb.quantize(torch.randn(8, 64), "int4_group", block_size=32)
    planes = {**w.planes, "g_idx": torch.arange(64, dtype=torch.int32) % 2}
    w = sb.QuantizedTensor.from_planes(w.format, w.shape, planes, **w.params)
    layer, x = Linear(64, 8, False, format="int4_group", block_size=32), torch.randn(3, 64)
    layer.load_state_dict(Linear.from_quantized(w).state_dict())
    assert same(layer(x), sb.matmul(x, w))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Linear(128, 8, False, format="fp4"),
        lambda: Linear(128, 8, False, format="nf4", block_size=128),
        lambda: Linear(128, 8, False, format="nf4", nested=True),
        lambda: Linear(64, 16, False, format="int8_rowwise"),
        lambda: nn.Linear(128, 8, False),
    ],
)
def test_another_layers_state_is_refused_and_changes_nothing(build):
    layer = Linear(128, 8, False, format="nf4")
    before = saved(layer)
    with pytest.raises(RuntimeError, match="weight"):
        layer.load_state_dict(build().state_dict())
    assert saved(layer) == before


def test_the_weight_describes_itself_and_refuses_arithmetic():
    layer = Linear(64, 8, dtype=torch.float16, format="nf4")
    assert (layer.weight.shape, layer.weight.dtype) == ((8, 64), torch.float16)
    with pytest.raises(sb.UnsupportedError, match="quantized_weight"):
        layer.weight.data += 1
    with pytest.raises(sb.UnsupportedError, match="setting"):
        layer.weight.data = torch.ones(8, 64)
    with pytest.raises(sb.DeviceError, match="meta"):
        layer.to("meta")


@pytest.mark.parametrize("exact", [True, False])
def test_autocast_sets_the_dtype(exact):
    layer, x = Linear(64, 8, format="nf4", exact=exact), torch.randn(3, 64, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert same(y, layer(x.bfloat16()))
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


@pytest.mark.parametrize(
    "build", [lambda: Linear(64, 8, format="nf4"), lambda: SwitchBackLinear(64, 8)]
)
def test_a_whole_graph_with_checkpointing_has_eagers_bits(build):
    layer, grad = build(), torch.randn(8)

    def run(x):
        return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)

    compiled = torch.compile(run, fullgraph=True)
    for m in (3, 5):
        x = torch.randn(m, 64, requires_grad=True)
        ys = compiled(x), run(x)
        assert same(*ys)
        assert same(*(torch.autograd.grad(y, x, grad.expand(m, 8))[0] for y in ys))
        layer.load_state_dict(build().state_dict())


@pytest.mark.parametrize("format", ["int8_rowwise", "int8_tensorwise"])
def test_switchback_has_two_int8_products_and_one_float(format):
    layer = SwitchBackLinear(64, 24, dtype=torch.bfloat16, format=format)
    x, grad = torch.randn(2, 5, 64).bfloat16().requires_grad_(), torch.randn(2, 5, 24).bfloat16()
    y = layer(x)
    y.backward(grad)
    assert same(y, sb.matmul(x, sb.quantize(layer.weight, format), layer.bias))
    assert same(x.grad, sb.matmul(grad, sb.quantize(layer.weight.T, format)))
    assert same(layer.weight.grad, grad.flatten(0, 1).T @ x.flatten(0, 1))
    assert same(layer.bias.grad, grad.flatten(0, 1).sum(0))


def test_switchback_from_a_float_layer_trains_its_parameters():
    source = nn.Linear(64, 24)
    layer = SwitchBackLinear.from_linear(source, "int8_rowwise")
    assert list(map(id, layer.parameters())) == list(map(id, source.parameters()))
    assert layer.format == "int8_rowwise"


def test_a_format_without_a_matmul_stays_packed_if_inexact():
    source, x = nn.Linear(256, 8), torch.randn(3, 256)
    layer = copy.deepcopy(Linear.from_linear(source, "fp8_block", exact=False))
    w = sb.quantize(source.weight, "fp8_block")
    assert layer._held.prepared.nbytes == w.nbytes
    assert same(layer(x), nn.functional.linear(x, sb.dequantize(w), source.bias))


def test_switchback_keeps_f32_master_weights_under_autocast():
    layer, x = SwitchBackLinear(64, 24), torch.randn(5, 64)
    with torch.autocast("cpu", torch.bfloat16):
        layer(x).sum().backward()
    assert same(layer.weight.grad, (torch.ones(24, 5).bfloat16() @ x.bfloat16()).float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(64, 8, format="dynamic8"), "dynamic8"),
        (lambda: Linear(64, 8, format="nf4")(torch.ones(2, 63)), "shape"),
        (lambda: Linear(64, 8, device="meta", format="nf4"), "meta"),
        (lambda: Linear.from_quantized(sb.quantize(torch.ones(2, 8, 64), "nf4")), "matrix"),
        (
            lambda: Linear.from_quantized(sb.quantize(torch.ones(8, 64), "nf4"), torch.ones(7)),
            "bias",
        ),
        (lambda: SwitchBackLinear(64, 8, format="nf4"), "int8_rowwise"),
        (lambda: SwitchBackLinear.from_linear(Linear(64, 8, format="nf4")), "float weight"),
        (lambda: Linear(64, 8, format="fp8_block"), "exact=False"),
        (lambda: ops.quantize(torch.ones(64), "nf4", "block_size=64"), "JSON"),
        (lambda: ops.dequantize([torch.ones(1)], [64], torch.float32, "nf4"), "absmax"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sb.Error, match=message):
        call()


def test_the_state_of_a_transposed_weight_is_refused():
    with pytest.raises(RuntimeError, match=r"Missing.*weight\.nf4\.128x64\.codes"):
        Linear(64, 128, False, format="nf4").load_state_dict(
            Linear(128, 64, False, format="nf4").state_dict()
        )


def test_a_graphs_numbers_do_not_depend_on_the_order_of_building():
    def kind(format, k=128):
        return Linear(k, 8, format=format, backend="triton")._held.kind

    kinds = [kind("nf4"), kind("fp4"), kind("nf4", 64)]
    with mock.patch.dict(held._templates, clear=True):
        assert [kind("nf4", 64), kind("fp4"), kind("nf4")] == kinds[::-1]
    assert len(set(kinds)) == 3
    Linear(128, 8, format="nf4", backend="reference")
    with pytest.raises(sb.ArgumentError, match="another process"):
        held.find([torch.tensor([1])], 0)


def test_a_tangent_is_refused_and_not_dropped():
    x, layer = torch.ones(1, 64), Linear(64, 8, format="nf4")
    with pytest.raises(sb.UnsupportedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))


def test_the_result_of_an_inexact_layer_can_change_in_place():
    layer, x = Linear(64, 8, format="nf4", exact=False), torch.randn(2, 3, 64, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).relu().sum(), x)
    assert torch.equal(*torch.autograd.grad(layer(x).relu_().sum(), x), expected)
