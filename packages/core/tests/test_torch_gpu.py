"""samebits.torch with its tensors on a GPU. The reference, on the host, gives the expected bits."""

import copy
import gc
import json

import pytest
import torch
import transformers

import samebits as sb
from samebits.backend import registry
from samebits.torch import (
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    SamebitsConfig,
    SwitchBackLinear,
    held,
    joining,
    load_model,
    product,
    qlora,
    quantize_model,
    steps,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU, N, K = "cuda", 64, 256
# One of each way to be prepared. Conformance has the kernels of all.
WEIGHTS = [("nf4", {"nested": True}), ("int4_group", {}), ("int8_rowwise", {})]
each_weight = pytest.mark.parametrize(("format", "params"), WEIGHTS)
ops = torch.ops.samebits


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def available(name):
    if name is not None and not sb.backends()[name].available:
        pytest.skip(f"no {name}")
    return name


@pytest.fixture(params=["triton", "cuda"])
def backend(request):
    return available(request.param)


def same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and raw(a) == raw(b)


def raw(tensor):
    return sb.to_host(tensor.detach()).tobytes()


def saved(layer):
    return {name: raw(value) for name, value in layer.state_dict().items()}


def floats(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=GPU)


def linear(backend, format="nf4", **params):
    return Linear(K, N, True, GPU, torch.bfloat16, format=format, backend=backend, **params)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": K, "intermediate_size": K, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, device=GPU)[None]).logits


@each_weight
def test_the_operators_pass_opcheck_and_give_the_references_bits(backend, format, params):
    source, x, bias, text = floats(N, K), floats(3, K), floats(N), json.dumps(params)
    w, settings = sb.quantize(source.cpu(), format, **params), (format, text, backend)
    planes = ops.quantize(source, *settings)
    assert all(map(same, planes, w.planes.values()))
    decoding, multiplying = (planes, [N, K], x.dtype, *settings), (x, planes, N, bias, *settings)
    assert same(ops.dequantize(*decoding), sb.dequantize(w))
    assert same(ops.matmul(*multiplying), sb.matmul(x.cpu(), w, bias.cpu()))
    torch.library.opcheck(ops.quantize, (source, *settings))
    torch.library.opcheck(ops.dequantize, decoding)
    torch.library.opcheck(ops.matmul, multiplying)


@pytest.mark.parametrize("exact", [True, False])
def test_the_layers_operator_passes_opcheck(backend, exact):
    layer, x = linear(backend), floats(3, K).requires_grad_()
    arguments = (x, layer.bias, layer._held.buffers, layer._held.kind, N, exact)
    assert set(torch.library.opcheck(product.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [None, "cuda", "triton", "vulkan", "reference"])
def test_a_layer_moves_to_the_gpu_and_back(name):
    first = Linear(K, N, dtype=torch.bfloat16, format="nf4")
    w, x, grad = first.quantized_weight(), floats(3, K).requires_grad_(), floats(3, N)
    layer = Linear.from_quantized(w, copy.deepcopy(first.bias), backend=available(name))
    expected = first(x.cpu())
    assert same(layer(x.cpu()), expected)
    for each in (layer.to(GPU), copy.deepcopy(layer)):
        y = each(x)
        assert y.device == each.weight.device == x.device
        assert same(y, expected)
        assert same(torch.autograd.grad(y, x, grad)[0], grad @ sb.dequantize(w).to(GPU))
    with pytest.raises(sb.DeviceError):
        layer(x.cpu())
    assert saved(layer) == saved(layer.cpu()) == saved(first)
    assert same(layer(x.cpu()), expected)


def test_the_gpu_holds_one_copy_of_a_weight_and_lets_it_go(backend):
    w = sb.quantize(torch.randn(512, 512), "nf4")
    gc.collect()
    before = torch.cuda.memory_allocated()
    layer = Linear.from_quantized(w, backend=backend, device=GPU)
    assert w.nbytes <= torch.cuda.memory_allocated() - before <= 1.1 * w.nbytes
    del layer
    assert torch.cuda.memory_allocated() <= before


@each_weight
def test_a_cuda_graph_has_eagers_bits(backend, format, params):
    layer, trained = linear(backend, format, **params), SwitchBackLinear(K, N, backend=backend)
    source, x, settings = floats(N, K), floats(3, K), (format, json.dumps(params), backend)
    trained.to(GPU, x.dtype)

    @torch.no_grad()
    def run():
        planes = ops.quantize(source, *settings)
        decoded = ops.dequantize(planes, [N, K], x.dtype, *settings)
        return layer(x), trained(x), decoded, ops.matmul(x, planes, N, layer.bias, *settings)

    first, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    x.normal_()
    source.normal_()
    graph.replay()
    assert all(map(same, results, run()))
    assert not any(map(same, results, first))


@pytest.mark.parametrize("kind", [Linear, SwitchBackLinear])
def test_a_whole_compiled_graph_has_eagers_bits(backend, kind):
    layer = kind(K, N, True, GPU, torch.bfloat16, format="int8_rowwise", backend=backend)
    x, grad = floats(3, K).requires_grad_(), floats(3, N)
    ys = torch.compile(lambda x: layer(x), fullgraph=True)(x), layer(x)
    assert same(*ys)
    assert same(*(torch.autograd.grad(y, x, grad)[0] for y in ys))


@torch.no_grad()
def test_the_compilers_own_cuda_graphs_tell_like_layers_apart(backend):
    layers, counters = [linear(backend), linear(backend)], torch._dynamo.utils.counters
    compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, mode="reduce-overhead")
    counters.clear()
    for turn in range(6):  # Each is run, then captured, then replayed.
        if turn == 3:
            layers[0].load_state_dict(linear(backend).state_dict())
        for layer in layers:
            x = floats(3, K)
            torch.compiler.cudagraph_mark_step_begin()
            assert same(compiled(layer, x), layer(x))
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@pytest.mark.parametrize("format", ["int8_rowwise", "int8_tensorwise"])
def test_switchback_has_the_references_int8_products(backend, format):
    host = SwitchBackLinear(K, N, format=format)
    layer = SwitchBackLinear(K, N, device=GPU, format=format, backend=backend)
    layer.load_state_dict(host.state_dict())
    x, grad = floats(3, K).requires_grad_(), floats(3, N)
    y, expected = layer(x), host(x.cpu())
    assert same(y, expected)
    of_x, of_weight = torch.autograd.grad(y, (x, layer.weight), grad)
    assert same(of_x, torch.autograd.grad(expected, x, grad.cpu())[0])
    assert same(of_weight, (grad.T @ x).float())


@pytest.mark.parametrize("name", ["triton", "cuda", "vulkan"])
def test_a_model_has_the_references_logits_by_every_way_in(name, tmp_path):
    expected = logits(quantize_model(llama().to(GPU), "nf4", backend="reference"))
    model = quantize_model(llama().to(GPU), "nf4", backend=available(name))
    assert same(logits(model), expected)
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, backend=name, device=GPU)
    # Casting a model rounds its rotary frequencies, which no file holds.
    assert same(logits(loaded.bfloat16()), expected)


@pytest.mark.parametrize("fold", [False, True])
def test_generate_compiles_a_static_cache(backend, fold):
    model = quantize_model(llama().to(GPU), "nf4", backend=backend, fold=fold, nested=fold)
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "cache_implementation": "static"}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    # Any sequence but one would let a near tie send the two runs different ways.
    settings["suppress_tokens"] = [token for token in range(32) if token != 7]
    prompt = torch.arange(3, device=GPU)[None]
    counters = torch._dynamo.utils.counters
    counters.clear()
    eager, compiled = (
        torch.stack(model.generate(prompt, disable_compile=off, **settings).logits)
        for off in (True, False)
    )
    assert counters["stats"]["unique_graphs"] >= 1
    assert not counters["inductor"]["cudagraph_skips"]
    # The compiler rounds the norms and the activation otherwise, so this is not about bits.
    assert (compiled - eager).norm() < 0.05 * eager.norm()


def test_the_parallel_layers_run_over_nccl(backend, tmp_path):
    """With the one rank that one GPU allows."""
    w, x, bias = sb.quantize(floats(N, 9 * K), "nf4"), floats(3, 9 * K), floats(N)
    x[0, 0] = torch.nan
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for kind in (ColumnParallelLinear, RowParallelLinear):
            assert same(kind(w, bias, backend=backend)(x), sb.matmul(x, w, bias))
    finally:
        torch.distributed.destroy_process_group()


def folded_layer():
    """On the CPU. Most tests of folding share its kernels, since compiling them takes the time."""
    return Linear(K, N, dtype=torch.bfloat16, format="nf4", nested=True, fold=True)


@pytest.mark.parametrize("name", [None, "triton"])
def test_a_folded_layer_has_the_cpus_bits_in_a_cuda_graph_too(name):
    host, x, grad = folded_layer(), floats(3, K).requires_grad_(), floats(3, N)
    w, bias = host.quantized_weight(), host.bias.detach().clone()
    layer = Linear.from_quantized(w, bias, backend=name, fold=True).to(GPU)
    tiles = sb.prepare(w, fold=True, backend="reference")
    tiles._buffers = {key: held.as_tensor(each) for key, each in tiles._buffers.items()}
    plain = sb.QuantizedTensor.from_planes("nf4", (N, K), qlora.Planes(tiles)())
    rounded = sb.dequantize(plain, x.dtype, backend="reference").to(GPU)
    assert layer.backend == (name or registry.backend_for(str(x.device), "torch").name)
    y = layer(x)
    assert same(y, host(x.cpu()))
    assert same(torch.autograd.grad(y, x, grad)[0], grad @ rounded)

    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y, of_x = layer(x), layer._held.input_grad(grad)
        x.normal_()
        grad.normal_()
        graph.replay()
    assert same(y, host(x.cpu()))
    assert same(of_x, grad @ rounded)
    assert same(layer._floats(x.dtype), sb.dequantize(w))
    assert saved(copy.deepcopy(layer)) == saved(layer.cpu()) == saved(host)
    assert same(layer(x.cpu()), y)


def test_a_compiled_folded_layer_has_eagers_bits():
    layer, x, grad = folded_layer().to(GPU), floats(3, K).requires_grad_(), floats(3, N)
    layer.requires_grad_(False)
    ys = torch.compile(lambda x: layer(x), fullgraph=True)(x), layer(x)
    assert same(*ys)
    assert same(*(torch.autograd.grad(y, x, grad)[0] for y in ys))


@torch.no_grad()
def test_a_cuda_graph_holds_folded_experts_whatever_the_routing(tmp_path):
    sizes = {"hidden_size": K, "intermediate_size": K, "num_attention_heads": 8, "vocab_size": 32}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=3, **sizes)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    model = load_model(
        tmp_path, format="nf4", nested=True, include="experts", device=GPU, fold=True
    )
    experts, x, weights = model.model.layers[0].mlp.experts, floats(3, K), floats(3, 2)
    index, graph = torch.zeros(3, 2, dtype=torch.int64, device=GPU), torch.cuda.CUDAGraph()
    experts(x, index, weights)
    with torch.cuda.graph(graph):
        y = experts(x, index, weights)
    index.copy_(torch.tensor([[2, 1], [1, 2], [2, 1]]))
    graph.replay()
    with torch.enable_grad():  # They then run in turn.
        assert same(y, experts(x.clone().requires_grad_(), index, weights))


@pytest.mark.parametrize(("format", "params"), WEIGHTS[:2])
def test_every_path_takes_some_rows_of_a_joint_weight(format, params):
    """Each has an odd number of row tiles, and the last ends within one."""
    backend = registry.get_backend(available("cuda"))
    ws = [sb.quantize(floats(n, 640), format, **params) for n in (48, 272, 35)]
    layers = [Linear.from_quantized(w, backend="cuda", fold=True) for w in ws]
    joining.Joint(layers)
    for w, layer in zip(ws, layers, strict=True):
        assert not layer._held.buffers[0].is_contiguous()
        on_host = sb.prepare(sb.to_host(w), backend="reference", fold=True)
        for x in (floats(1, 640), floats(35, 640)):
            expected = sb.matmul(x.cpu(), on_host)
            for path in backend.paths("folded_matmul"):
                forced = backend.forcing(path, "folded_matmul")
                assert same(sb.matmul(x, layer._held.prepared, backend=forced), expected), path
        assert same(layer._floats(torch.bfloat16), sb.dequantize(w))


def test_joined_layers_have_the_bits_of_single_ones_in_a_cuda_graph_too():
    available("cuda")
    model = quantize_model(llama(), "nf4", fold=True, nested=True).to(GPU)
    apart = quantize_model(llama().to(GPU), "nf4", "triton", fold=True, nested=True)
    assert model.model.layers[1].self_attn.v_proj._held.joint.widths == [K] * 3
    assert saved(model) == saved(apart)
    for batch in (1, 16, 17):
        ids, graph = torch.randint(32, (batch, 1), device=GPU), torch.cuda.CUDAGraph()
        with torch.no_grad():
            model(ids)
            with torch.cuda.graph(graph):
                y = model(ids).logits
            ids.random_(32)
            graph.replay()
            assert same(y, apart(ids).logits)
    x = floats(3, K).requires_grad_()
    assert same(
        *(torch.autograd.grad(m.model.layers[0].mlp(x).sum(), x)[0] for m in (model, apart))
    )


def from_pretrained(path, device_map, **how):
    config = SamebitsConfig("nf4", nested=True, **how)
    kind = transformers.AutoModelForCausalLM
    return kind.from_pretrained(path, quantization_config=config, device_map=device_map)


@torch.no_grad()
def test_from_pretrained_puts_the_cpus_weights_where_device_map_says(tmp_path):
    llama().save_pretrained(tmp_path)
    host, x, results = from_pretrained(tmp_path, "cpu"), floats(3, K), []
    for device_map in ("auto", {"": 0}, {"model": 0, "lm_head": 0}):
        model = from_pretrained(tmp_path, device_map)
        assert all(each.is_cuda for each in (*model.parameters(), *model.buffers()))
        assert saved(model) == saved(host)
        layer, expected = (each.model.layers[1].mlp.up_proj for each in (model, host))
        assert (layer.folded, layer.weight.device.type) == (True, GPU)
        assert same(layer(x.to(layer.weight.device)), expected(x.cpu()))
        results.append(raw(logits(model)))
    loaded = load_model(tmp_path, format="nf4", nested=True, fold=True, device_map={"": 0})
    assert set(results[1:]) == {raw(logits(loaded))}
    with pytest.raises(sb.DeviceError, match="offloads lm_head"):
        from_pretrained(tmp_path, {"model": 0, "lm_head": "cpu"})


@torch.no_grad()
def test_a_cuda_graph_holds_the_router_and_the_experts_of_from_pretrained(tmp_path):
    sizes = {"hidden_size": K, "intermediate_size": K, "num_attention_heads": 8, "vocab_size": 32}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=3, **sizes)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    block = from_pretrained(tmp_path, {"": 0}, include="experts").model.layers[0].mlp
    x, graph = floats(1, 3, K), torch.cuda.CUDAGraph()
    first = block(x)
    with torch.cuda.graph(graph):
        y = block(x)
    x.normal_()
    graph.replay()
    assert not same(y, first)
    with torch.enable_grad():  # The experts then run in turn.
        assert same(y, block(x.clone().requires_grad_()))


def test_the_steps_of_a_folded_row_parallel_layer_have_the_references_bits(tmp_path):
    x = torch.randn(260, 700) * torch.rand(260, 700) ** 4 * 2.0 ** torch.arange(-135, 125)[:, None]
    x[130, 3], x[131, -1], x[132], x[133], x[134] = torch.nan, -torch.inf, 0, 1, 3.4e38
    blocks = steps.as_blocks(x.to(GPU), 6)
    planes = steps.fold_blocks(blocks, steps.measure(blocks), range(6))
    for name, plane in sb.fold_activations(x).planes.items():
        torch.testing.assert_close(planes[name].cpu(), plane, rtol=0, atol=0, equal_nan=True)

    host, x = folded_layer(), floats(3, K)
    x[0, 0] = torch.nan
    w, expected = host.quantized_weight(), host(x.cpu())
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for kind in (ColumnParallelLinear, RowParallelLinear):
            assert same(kind(w, host.bias, device=GPU, fold=True)(x), expected)
    finally:
        torch.distributed.destroy_process_group()
