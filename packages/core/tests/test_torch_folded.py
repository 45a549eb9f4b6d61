"""fold=True on the layers and the loaders. test_torch_parallel.py has the parallel layers."""

import copy
import gc
import pickle
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import samebits as sb
from packages.core.tests.causal_models import TOKENS, random_model
from samebits import spec
from samebits.folding import weight as host_folding
from samebits.ops.fold import FoldedWeight
from samebits.torch import (
    Linear,
    eager,
    held,
    load_model,
    product,
    quantize_model,
    steps,
    unfolding,
)
from samebits.torch.experts import Experts

WEIGHTS = [(name, {}) for name, format in spec.load().formats.items() if format.folds]
WEIGHTS += [("nf4", {"nested": True}), ("nf4", {"block_size": 256})]
SOME = [("nf4", {"nested": True}), ("q4_k", {}), ("fp8_block", {})]
MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 32}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def raw(tensor):
    return tensor.dtype, tensor.shape, sb.to_host(tensor.detach()).tobytes()


def saved(layer):
    return {name: raw(value) for name, value in layer.state_dict().items()}


def folded(x, w, bias=None):
    return raw(sb.matmul(x, sb.prepare(w, fold=True), bias))


def weight(format, n, k, **params):
    """A format without an encoder gets random codes of both signs, with no outliers."""
    if spec.load().formats[format].encoder:
        return sb.quantize(torch.randn(n, k), format, **params)
    dtype = getattr(torch, spec.load().formats[format].planes["codes"].dtype)
    codes = (torch.randint(32, 64, (n, k)) - 128 * torch.randint(2, (n, k))).to(dtype)
    planes = {"codes": codes, "scales": torch.rand(n) + 1}
    return sb.QuantizedTensor.from_planes(format, (n, k), planes)


def with_outlier(floats):
    floats.data[1, 2] = 1000 * floats.abs().max()
    return floats


def counting_folds():
    return mock.patch.object(host_folding, "fold", wraps=host_folding.fold)


def generated(family="llama", **more):
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    return random_model(family, sizes | more)


@torch.no_grad()
def logits(model):
    return raw(model(TOKENS).logits)


def unfolded(model):
    layers = (each for each in model.named_modules() if isinstance(each[1], Linear))
    return {name.split(".")[-1]: layer.format for name, layer in layers if not layer.folded}


@pytest.mark.parametrize(("format", "params"), SOME)
def test_a_layer_has_the_folded_bits_and_the_stored_weights_gradient(format, params):
    source, x, grad = (
        nn.Linear(256, 8),
        torch.randn(2, 3, 256).requires_grad_(),
        torch.randn(2, 3, 8),
    )
    w = sb.quantize(source.weight, format, **params)
    y = Linear.from_linear(source, format, fold=True, **params)(x)
    assert raw(y) == folded(x, w, source.bias)
    gc.collect()
    y.backward(grad)
    assert raw(x.grad) == raw(grad @ sb.dequantize(w))
    assert raw(source.bias.grad) == raw(grad.flatten(0, 1).sum(0))


@pytest.mark.parametrize(("format", "params"), SOME)
def test_the_state_is_an_unfolded_layers_and_copies_stay_folded(format, params):
    plain, x = Linear(256, 8, format=format, exact=False, **params), torch.randn(3, 256)
    layer = Linear(256, 8, format=format, fold=True, **params)
    layer.load_state_dict(plain.state_dict())
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert saved(each) == saved(plain)
        assert raw(each(x)) == folded(x, plain.quantized_weight(), plain.bias)


@pytest.mark.parametrize("backend", ["triton", "cuda", "vulkan"])
def test_tiles_move_to_any_backend_without_being_folded_again(backend):
    if not sb.backends()[backend].available:
        pytest.skip(f"no {backend}")
    layer, x = Linear(128, 8, False, format="nf4", nested=True, fold=True), torch.randn(3, 128)
    expected, state = raw(layer(x)), saved(layer)
    with counting_folds() as fold:
        layer._held = held.moved(layer._held, backend, torch.device("cpu"))
    assert (fold.called, layer.backend, saved(layer)) == (False, backend, state)
    assert raw(layer(x)) == expected


def unfolds_as_stored(w):
    p = sb.prepare(w, fold=True)
    p._buffers = {name: held.as_tensor(each) for name, each in p._buffers.items()}
    kept = {name: held.as_tensor(each) for name, each in p._kept.items()}
    return raw(sb.dequantize(unfolding.unfold(p, kept))) == raw(sb.dequantize(w))


@pytest.mark.parametrize(("format", "params"), WEIGHTS)
def test_torch_unfolds_tiles_to_the_stored_weight(format, params):
    blocks = spec.load().formats[format].blocks
    for n, k in [(21, 512), (0, 256), (3, 0), *[(5, 173)] * (blocks.tail != "refused")]:
        assert unfolds_as_stored(weight(format, n, k, **params)), (n, k)


def test_a_remembered_plan_takes_new_values_and_gives_the_same_bits():
    for seed in (0, 1):
        x = torch.randn(3, 128, generator=torch.Generator().manual_seed(seed))
        w = sb.quantize(x, "nf4", nested=True, backend="reference")
        layer = Linear.from_quantized(w, backend="triton", fold=True)
        assert torch.equal(layer._floats(torch.float32), sb.dequantize(w, backend="reference"))
        for eps in (0.5, 1.0):
            found = torch.ops.samebits.rms_norm(x, x[0], eps, "triton")
            assert torch.equal(found, sb.nn.rms_norm(x, x[0], eps, backend="reference"))
    assert {key[0] for key, plan in eager._known.items() if plan} >= {"dequantize", "rms_norm"}


def test_torch_unfolds_columns_to_their_stored_order():
    planes = {**sb.quantize(torch.randn(5, 256), "int4_group").planes}
    planes["g_idx"] = torch.randperm(256).int() // 128
    assert unfolds_as_stored(sb.QuantizedTensor.from_planes("int4_group", (5, 256), planes))


def gradients_from_buffers(layer, grad):
    """Neither needs the host, and the second has only copies of the layer's buffers."""
    own = layer._held
    with mock.patch.object(FoldedWeight, "_unfold", side_effect=AssertionError):
        return [
            product.linear_input_grad(grad, buffers, own.kind, layer.in_features)
            for buffers in (own.buffers, [each.clone() for each in own.buffers])
        ]


@pytest.mark.parametrize(
    ("k", "params"),
    [(128, {}), (192, {}), (512, {"block_size": 256}), (160, {}), (160, {"nested": True})],
)
def test_a_gradient_needs_neither_the_host_nor_the_layer(k, params):
    """Triton's tiles are tensors, on the CPU too. In rows of 160, blocks cross the rows' ends."""
    layer = Linear(k, 37, format="nf4", backend="triton", fold=True, **params)
    floats, grad = sb.dequantize(layer.quantized_weight()), torch.randn(3, 37)
    assert {raw(each) for each in gradients_from_buffers(layer, grad)} == {raw(grad @ floats)}


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize(("k", "block_size"), [(96, 32), (192, 64), (384, 128), (512, 256)])
def test_nested_scales_stay_on_the_host_and_a_gradient_has_the_folded_ones(format, k, block_size):
    floats = torch.randn(21, k) * torch.rand(21, 1)
    w = sb.quantize(floats, format, nested=True, block_size=block_size)
    layer = Linear.from_quantized(w, backend="triton", fold=True)
    assert [each.dtype for each in layer._held.buffers] == [torch.uint8, torch.float32]

    # Each block has the table's largest level, and fold.codes makes the row's largest 127 * 256.
    blocks = sb.dequantize(w).view(21, -1, block_size).double()
    scales = blocks.abs().amax(2, keepdim=True)
    step = scales.amax(1, keepdim=True) * spec.load().formats[format].table_scale / (127 * 256)
    r = (scales / step).round().clamp(max=255 if format == "nf4" else 2**15)  # Narrow tiles.
    expected = (blocks / scales * r * step).view(21, k)
    for found in gradients_from_buffers(layer, torch.eye(21)):
        torch.testing.assert_close(found, expected.float(), rtol=2**-21, atol=0)


@pytest.mark.parametrize("backend", [None, "triton"])
def test_like_layers_share_a_compilation_that_unfolded_ones_do_not(backend):
    x, layers = torch.randn(3, 64).requires_grad_(), []
    compiled = torch.compile(lambda layer, x: layer(x), backend="aot_eager", fullgraph=True)
    counters = torch._dynamo.utils.counters
    counters.clear()
    for fold in (True, True, False):
        layers.append(layer := Linear(64, 8, format="nf4", backend=backend, fold=fold))
        ys = compiled(layer, x), layer(x)
        assert len({(raw(y), raw(torch.autograd.grad(y.sum(), x)[0])) for y in ys}) == 1
    # The reference's weights are named by tickets, whatever they are.
    assert counters["stats"]["unique_graphs"] == (2 if backend else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
def test_torchs_steps_fold_x_as_the_reference_does(dtype):
    k = 5 * 128 + 17
    x = torch.randn(260, k) * torch.rand(260, k) ** 4 * 2.0 ** torch.arange(-135, 125)[:, None]
    x[::7, 128:256] *= 2.0**-90
    x[130, 3], x[131, -1], x[132], x[133], x[134] = torch.nan, -torch.inf, 0, 1, 3.4e38
    x = x.to(dtype)
    blocks = steps.as_blocks(x, 6)
    planes = steps.fold_blocks(blocks, steps.measure(blocks), range(6))
    for name, plane in sb.fold_activations(x).planes.items():
        torch.testing.assert_close(planes[name], plane, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(64, 8, format="nf4", fold=True, exact=False), "only one"),
        (lambda: quantize_model(generated(), "nf4", fold=True, exact=False), "only one"),
        (lambda: load_model("nowhere", fold=True, exact=False), "only one"),
        (lambda: Linear(64, 8, format="nf4", fold="yes"), "True or False"),
        (lambda: Linear(64, 8, format="dynamic8", fold=True), "cannot be folded"),
        (lambda: quantize_model(generated(), "dynamic8", fold=True), "cannot be folded"),
        (lambda: Linear(2**17 + 64, 1, format="nf4", fold=True), "131072"),
        (lambda: Linear(64, 8, format="fp8_block"), "fold=True"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sb.Error, match=message):
        call()


def test_a_layer_refuses_outliers_when_it_is_built_or_loaded():
    w, x = sb.quantize(with_outlier(torch.randn(8, 256)), "nf4"), torch.randn(3, 256)
    with pytest.raises(sb.OutlierError):
        Linear.from_quantized(w, fold=True)
    unchecked = Linear.from_quantized(w, fold=True, check_outliers=False)
    expected = sb.matmul(x, sb.prepare(w, fold=True, check_outliers=False))
    assert raw(copy.deepcopy(unchecked)(x)) == raw(expected)
    layer = Linear(256, 8, False, format="nf4", fold=True)
    before = saved(layer)
    with pytest.raises(RuntimeError, match="cannot be folded"):
        layer.load_state_dict(unchecked.state_dict())
    assert saved(layer) == before


@pytest.mark.parametrize(("format", "left"), [("nf4", "nf4"), ("fp8_block", "q8_0")])
def test_loaders_leave_outliers_unfolded_and_save_the_stored_bytes(format, left, tmp_path):
    source = generated(tie_word_embeddings=True)
    for layer in (source.model.layers[0].mlp.up_proj, source.model.layers[0].self_attn.o_proj):
        with_outlier(layer.weight)
    source.save_pretrained(tmp_path / "floats")
    load_model(tmp_path / "floats", format=format, exact=False).save_pretrained(tmp_path / "plain")
    results = set()
    for build in (
        lambda: quantize_model(source, format, fold=True),
        lambda: load_model(tmp_path / "floats", format=format, fold=True),
        lambda: load_model(tmp_path / "plain", fold=True),
    ):
        warns = pytest.warns(UserWarning, match="o_proj.*outliers.*up_proj")
        with warns as caught, counting_folds() as fold:
            model = build()
        assert (len(caught), caught[0].filename, fold.call_count) == (1, __file__, 7)
        assert unfolded(model) == {"o_proj": left, "up_proj": left}
        assert model.lm_head.weight is model.model.embed_tokens.weight
        results.add(logits(model))
        copy.deepcopy(model).save_pretrained(tmp_path / "again")
        files = (tmp_path / name / "model.safetensors" for name in ("plain", "again"))
        assert len({file.read_bytes() for file in files}) == 1
    assert len(results) == 1


@pytest.mark.parametrize("format", ["nf4", "fp8_block"])
@pytest.mark.filterwarnings("ignore:these layers")
def test_the_state_decides_what_is_folded(format):
    plain, spiked = (nn.Sequential(nn.Linear(256, 64)) for _ in range(2))
    with_outlier(spiked[0].weight)
    models = [quantize_model(each, format, fold=True) for each in (plain, spiked)]
    x, states = torch.randn(3, 256), [copy.deepcopy(each.state_dict()) for each in models]
    expected = [(raw(each(x)), saved(each), each[0].folded) for each in models]
    with pytest.warns(UserWarning, match="0.weight was left unfolded"):
        models[0].load_state_dict(states[1])
    models[1].load_state_dict(states[0])
    for each, wanted in zip(models, expected[::-1], strict=True):
        assert (raw(each(x)), saved(each), each[0].folded) == wanted
        assert saved(copy.deepcopy(each)) == wanted[1]


def test_folded_experts_skip_the_index_of_no_expert_and_have_no_forward_derivative(tmp_path):
    generated("mixtral", **MIXTURE).save_pretrained(tmp_path)
    experts = load_model(tmp_path, format="nf4", fold=True).model.layers[0].mlp.experts
    x, weights = torch.randn(1, 128), torch.tensor([[1.0, 0.0]])
    expected = experts(x, torch.tensor([[0, 1]]), weights)
    for each in (x, x.clone().requires_grad_()):
        assert torch.equal(experts(each, torch.tensor([[0, 3]]), weights), expected)
    with pytest.raises(sb.UnsupportedError, match="forward-mode"):
        torch.func.jvp(lambda x: experts(x, torch.tensor([[0, 1]]), weights), (x,), (x,))


def test_rows_that_are_too_long_stay_unfolded():
    model = nn.ModuleDict({"short": nn.Linear(64, 2), "long": nn.Linear(2**17 + 64, 2)})
    with pytest.warns(UserWarning, match="long .*at most 131072"):
        assert unfolded(quantize_model(model, "nf4", fold=True)) == {"long": "nf4"}


def test_a_gguf_has_its_tied_head_folded(llama, tmp_path):
    source = sb.convert_checkpoint(sb.load(llama), "gguf")
    tensors = {name: source[name] for name in source if name != "output.weight"}
    tensors = {n: sb.quantize(v, "q8_0") if v.ndim == 2 else v for n, v in tensors.items()}
    sb.save(tensors, tmp_path / "model.gguf", metadata=source.metadata)
    model = load_model(tmp_path / "model.gguf", fold=True)
    x = torch.randn(2, model.lm_head.in_features)
    assert unfolded(model) == {}
    assert raw(model.lm_head(x)) == folded(x, tensors["token_embd.weight"])


def test_lora_trains_over_folded_layers():
    model = peft.prepare_model_for_kbit_training(quantize_model(generated(), "nf4", fold=True))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(4):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]


def experts_of(family, format, folder, **options):
    generated(family, **MIXTURE).save_pretrained(folder)
    model = load_model(folder, format=format, include="experts", fold=True, **options)
    return next(each for each in model.modules() if isinstance(each, Experts))


def routed():
    return torch.randn(4, 128), torch.tensor([[0, 2], [2, 0], [2, 2], [0, 2]]), torch.rand(4, 2)


@pytest.mark.parametrize(
    ("family", "format", "calls"), [("mixtral", "nf4", 3), ("gpt_oss", "mxfp4", 2)]
)
def test_experts_run_at_once_unless_they_need_a_gradient(family, format, calls, tmp_path):
    with counting_folds() as fold:
        experts = experts_of(family, format, tmp_path)
    assert fold.call_count == 3 * calls
    x, *routing = routed()
    expected = experts(x.requires_grad_(), *routing)
    inexact = load_model(tmp_path, format=format, include="experts", exact=False)
    oracle = inexact.model.layers[0].mlp.experts(x, *routing)
    got, wanted = (torch.autograd.grad(y.sum(), x)[0] for y in (expected, oracle))
    assert (got - wanted).norm() < 0.1 * wanted.norm()

    loaded = copy.deepcopy(experts)
    loaded.load_state_dict(experts.state_dict())
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for each in (experts, pickle.loads(pickle.dumps(experts)), loaded, compiled):
        with torch.no_grad(), mock.patch.object(sb, "grouped_matmul", wraps=sb.grouped_matmul) as m:
            assert (raw(each(x, *routing)), m.call_count) == (raw(expected), calls)


@torch.no_grad()
def test_experts_share_their_stacks_memory_and_notice_a_changed_layer(tmp_path):
    experts, arguments = experts_of("mixtral", "nf4", tmp_path, backend="triton"), routed()
    own, stack = experts.get_submodule("2.w2"), experts._stacks["w2"]._whole
    assert own._held.buffers[0].data_ptr() == stack.buffers[0][2].data_ptr()
    # A compiler may hand an operator copies of its inputs.
    x, index, copies = arguments[0], arguments[1].int(), [each.clone() for each in stack.buffers]
    y = product.grouped(x, index, None, copies, stack.kind, 128)
    assert raw(y[2, 0]) == folded(x[2], own.quantized_weight())
    before = experts(*arguments)
    own.load_state_dict(experts.get_submodule("1.w2").state_dict())
    after = experts(*arguments)
    assert raw(before) != raw(after) == raw(experts.cpu()(*arguments))
