"""`reproducible=True`, against `sb.Model`. Each test runs on the GPU too, if there is one."""

import copy
import functools

import peft
import pytest
import torch
import transformers

import samebits as sb
import samebits.torch as sbt
from packages.core.tests.causal_models import random_model

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"head_dim": 64, "rope_parameters": YARN},
}
# The first reaches a second tile of keys, whose place depends on the padding being left out.
TEXTS = [
    torch.randint(1, 96, (n,), generator=torch.Generator().manual_seed(n)).tolist()
    for n in (131, 9, 30)
]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def saved(family):
        model = random_model(family, SIZES | FAMILIES[family])
        for name, value in model.named_parameters():
            if "norm" in name:
                value.data.normal_(1, 0.2)
        model.save_pretrained(path := tmp_path_factory.mktemp(family))
        return path

    return saved


def load(path, device, dtype="bfloat16", kind=transformers.AutoModelForCausalLM, **more):
    config = sbt.SamebitsConfig("nf4", reproducible=True)
    return kind.from_pretrained(
        path, quantization_config=config, dtype=getattr(torch, dtype), device_map=device, **more
    )


def sampler(path, format="nf4", **options):
    return sb.Model.load(path, format, backend="cpu", **options)


def padded(texts, side, device):
    rows = [torch.tensor(each) for each in texts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def packed(texts, device):
    ids, positions = (
        torch.tensor([[each for text in texts for each in of(text)]], device=device)
        for of in (list, lambda text: range(len(text)))
    )
    return {"input_ids": ids, "position_ids": positions}


def logits_of(oracle, texts):
    return torch.cat([torch.from_numpy(oracle.logits(each)) for each in texts])


def assert_same_bits(found, expected):
    assert found.dtype == torch.float32
    assert torch.equal(found.detach().cpu().view(torch.int32), expected.view(torch.int32))


def with_lora(model, **settings):
    torch.manual_seed(0)
    options = {"r": 3, "lora_alpha": 7, "target_modules": "all-linear"} | settings
    tuned = peft.get_peft_model(model, peft.LoraConfig(**options))
    for name, value in tuned.named_parameters():
        if "lora_B" in name:
            value.data.normal_(0, 0.05)
    return tuned


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*zip(FAMILIES, ("bfloat16", "float16", "float32", "bfloat16"), strict=True)],
)
@torch.no_grad()
def test_padding_and_packing_change_no_bit(folder, device, family, dtype):
    model = load(folder(family), device, dtype)
    expected = logits_of(sampler(folder(family), dtype=dtype), TEXTS)
    for side in ("left", "right"):
        inputs = padded(TEXTS, side, device)
        assert_same_bits(model(**inputs).logits[inputs["input_ids"] != 0], expected)
    for use_cache in (False, True):
        assert_same_bits(model(**packed(TEXTS, device), use_cache=use_cache).logits[0], expected)


@pytest.mark.parametrize("family", [slow("llama"), "qwen2"])
@pytest.mark.parametrize("cache", ["dynamic", "static", None])
def test_generate_gives_the_samplers_logits(folder, device, family, cache):
    prompts, oracle = [TEXTS[0][:126], *TEXTS[1:]], sampler(folder(family))
    options = {"cache_implementation": cache} if cache else {"use_cache": False}
    made = load(folder(family), device).generate(
        **padded(prompts, "left", device),
        max_new_tokens=5,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    for row, prompt in enumerate(prompts):
        text = prompt + made.sequences[row, -5:-1].tolist()
        assert_same_bits(torch.stack(made.logits, 1)[row], logits_of(oracle, [text])[-5:])


@torch.no_grad()
def test_a_cache_goes_on_after_right_padding_and_after_packing(folder, device):
    model, oracle = load(folder("qwen2"), device), sampler(folder("qwen2"))
    more, cache = [4, 5, 6], transformers.DynamicCache()
    model(**(first := padded(TEXTS, "right", device)), past_key_values=cache)
    second = padded([more] * 3, "left", device)
    mask = torch.cat([first["attention_mask"], second["attention_mask"]], 1)
    found = model(second["input_ids"], mask, past_key_values=cache).logits
    assert_same_bits(found, torch.stack([logits_of(oracle, [t + more])[-3:] for t in TEXTS]))

    model(**packed(TEXTS, device), past_key_values=(cache := transformers.DynamicCache()))
    positions = torch.arange(30, 33, device=device)[None]
    found = model(second["input_ids"][:1], position_ids=positions, past_key_values=cache).logits
    assert_same_bits(found[0], logits_of(oracle, [TEXTS[2] + more])[-3:])


@pytest.mark.parametrize("fold", [False, True])
@torch.no_grad()
def test_load_model_takes_a_quantized_folder_and_saves_it(folder, device, fold, tmp_path):
    sb.save(sb.quantize_checkpoint(sb.load(folder("mistral")), "nf4"), tmp_path / "a")
    expected = logits_of(sampler(tmp_path / "a", None, fold=fold), TEXTS[1:])
    options = {"device": device, "dtype": "bfloat16", "fold": fold, "reproducible": True}
    sbt.load_model(tmp_path / "a", **options).save_pretrained(tmp_path / "b")
    assert sb.load(tmp_path / "b").layout == "bitsandbytes"
    for name in "ab":
        model = sbt.load_model(tmp_path / name, **options)
        assert_same_bits(model(**packed(TEXTS[1:], device)).logits[0], expected)


@pytest.mark.parametrize(
    "settings", [slow({}), {"use_rslora": True, "rank_pattern": {"v_proj": 40}}]
)
def test_the_trainer_agrees_with_both_samplers(folder, device, settings, tmp_path):
    model = peft.prepare_model_for_kbit_training(load(folder("qwen3"), device))
    model = with_lora(model, **settings)
    model.save_pretrained(tmp_path)
    made = model.eval().generate(
        **padded(TEXTS[1:], "left", device),
        max_new_tokens=4,
        do_sample=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    new = made.sequences[:, -4:]
    sampled = sbt.log_softmax(torch.stack(made.logits, 1)).gather(2, new[..., None])[..., 0]
    texts = [prompt + row for prompt, row in zip(TEXTS[1:], new.tolist(), strict=True)]
    with torch.autocast(device, torch.float16):
        logits = model.train()(**padded(texts, "left", device)).logits[:, -5:-1]
    trained = sbt.log_softmax(logits).gather(2, new[..., None])[..., 0]
    scored = sampler(folder("qwen3"), adapter=tmp_path).score(texts)
    expected = torch.stack([torch.from_numpy(each[-4:]) for each in scored])
    assert_same_bits(sampled, expected)
    assert_same_bits(trained, expected)
    trained.sum().backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)
    with model.disable_adapter():
        plain = model(**packed(texts, device)).logits[0]
    assert_same_bits(plain, logits_of(sampler(folder("qwen3")), texts))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *(("qwen3", "plain"), ("qwen2", "left"), ("qwen2", "packed")),
        *(slow("qwen2", "plain"), slow("qwen3", "left"), slow("qwen3", "packed")),
    ],
)
def test_the_gradients_are_those_of_the_float_model(folder, device, family, layout):
    def gradients(model, batches):
        model = with_lora(model).train()
        for name, each in model.named_parameters():
            each.requires_grad_(each.requires_grad or "norm" in name or "embed" in name)
        for inputs in batches:
            ids = inputs["input_ids"]
            chosen = sbt.log_softmax(model(**inputs).logits).gather(2, ids[..., None] // 2)
            chosen[ids != 0].sum().backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    model, texts = load(folder(family), device, "float32"), TEXTS[1:]
    floats = random_model(family, SIZES | FAMILIES[family]).to(device)
    with pytest.warns(UserWarning, match="no longer reproducible"):
        floats.load_state_dict(copy.deepcopy(model).dequantize().state_dict())
    alone = [packed([each], device) for each in texts]
    batches = {"left": [padded(texts, "left", device)], "packed": [packed(texts, device)]}
    found, expected = gradients(model, batches.get(layout, alone)), gradients(floats, alone)
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert (found[name] - each).norm() < 0.15 * each.norm(), name


@pytest.mark.parametrize(("family", "format"), [("llama", "q4_0"), ("qwen2", "q8_0")])
@torch.no_grad()
def test_a_gguf_gives_the_samplers_logits(device, family, format, tmp_path):
    from packages.core.tests.test_torch_loading import write_gguf  # Only this test needs gguf.

    floats = random_model(family, SIZES | {"num_hidden_layers": 1, "tie_word_embeddings": True})
    path = write_gguf(tmp_path / "model.gguf", floats, format)
    model = sbt.load_model(path, device=device, dtype="bfloat16", fold=True, reproducible=True)
    expected = logits_of(sampler(path, None), TEXTS[1:])
    assert_same_bits(model(**packed(TEXTS[1:], device)).logits[0], expected)


@pytest.mark.parametrize("marks", ["return_flash_attn_kwargs", "return_seq_idx"])
@torch.no_grad()
def test_sequences_that_only_other_kernels_could_tell_apart_are_refused(folder, marks):
    collate = transformers.DataCollatorWithFlattening(**{marks: True})
    model, batch = load(folder("llama"), "cpu"), collate([{"input_ids": t} for t in TEXTS[1:]])
    if (ends := batch.get("cu_seq_lens_q")) is not None:
        batch["cu_seq_lens_q"] = ends[[0, 1, 2, 2]]  # As TRL pads them.
    assert_same_bits(model(**batch).logits[0], logits_of(sampler(folder("llama")), TEXTS[1:]))
    del batch["position_ids"]
    with pytest.raises(sb.UnsupportedError, match="pass position_ids"):
        model(**batch)


@torch.no_grad()
def test_transformers_loads_an_adapter_without_rounding_it(folder, device, tmp_path):
    with_lora(load(folder("llama"), device)).save_pretrained(tmp_path)
    (model := load(folder("llama"), device)).load_adapter(str(tmp_path))
    expected = logits_of(sampler(folder("llama"), adapter=tmp_path), TEXTS[1:])
    assert_same_bits(model(**packed(TEXTS[1:], device)).logits[0], expected)


def test_the_sampler_refuses_an_adapter_on_the_head(folder, tmp_path):
    model = with_lora(load(folder("mistral"), "cpu"), target_modules=["lm_head"])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(sb.FileError, match=r"lm_head\.lora_A.* in one of this model's blocks"):
        sampler(folder("mistral"), adapter=tmp_path)


def test_a_norm_trains_beside_an_adapter(folder):
    model = with_lora(load(folder("llama"), "cpu", "float32"), modules_to_save=["model.norm"])
    model(**packed(TEXTS[1:2], "cpu")).logits.sum().backward()
    assert model.get_base_model().model.norm.modules_to_save.default.weight.grad.any()


def test_a_tied_head_counts_once_and_its_rows_are_read_with_a_warning(folder):
    model = load(folder("llama"), "cpu", "float32")
    floats = random_model("llama", SIZES | FAMILIES["llama"])
    assert model.num_parameters() == floats.num_parameters()
    with pytest.warns(UserWarning, match="not reproducible"):
        rows = model.lm_head.weight[3:9]
    assert torch.equal(rows, sb.dequantize(model.lm_head.quantized_weight())[3:9])
    with pytest.raises(sb.UnsupportedError, match="is quantized"):
        model.lm_head.weight[3:9] = 0


def test_a_model_with_another_prefix_gets_the_format(tmp_path):
    kind = transformers.AutoModelForQuestionAnswering
    random_model("llama", SIZES, kind).save_pretrained(tmp_path)
    assert load(tmp_path, "cpu", kind=kind).base_model.layers[1].mlp.up_proj.format == "nf4"


def test_a_classifier_has_a_float_head_that_trains_and_ignores_the_batch(folder, device):
    kind = transformers.AutoModelForSequenceClassification
    model = load(folder("llama"), device, kind=kind, num_labels=3)
    together = model(**padded(TEXTS, "left", device)).logits
    assert_same_bits(together[1:2], model(**packed(TEXTS[1:2], device)).logits.detach().cpu())
    together.sum().backward()
    assert model.score.weight.grad.any()
    with pytest.raises(sb.UnsupportedError, match="and not loha"):
        peft.get_peft_model(model, peft.LoHaConfig(target_modules=["score"]))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma", {}, "its model_type is 'gemma'; Model runs llama, mistral, qwen2, qwen3"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ("llama", {"rope_parameters": YARN | {"rope_type": "dynamic"}}, "the type 'dynamic'"),
    ],
)
def test_another_model_is_refused_by_name(family, settings, cause, tmp_path):
    random_model(family, SIZES | settings).save_pretrained(tmp_path)
    with pytest.raises(sb.UnsupportedError, match=cause):
        load(tmp_path, "cpu")
    with pytest.raises(sb.UnsupportedError, match=cause):
        sbt.load_model(tmp_path, format="nf4", reproducible=True)


def test_what_would_not_be_reproducible_is_refused(folder):
    model, ids = load(folder("llama"), "cpu"), torch.tensor([TEXTS[1]])
    with pytest.raises(sb.ArgumentError, match=r"must be \[batch, tokens\]"):
        model(ids, torch.ones(1, 1, 9, 9))
    with pytest.raises(sb.ShapeError, match="covers 4 tokens"):
        model(ids, torch.ones(1, 4))
    with pytest.raises(sb.ShapeError, match="1 rows of 0 tokens"):
        model(ids[:, :0])
    with pytest.raises(sb.UnsupportedError, match="must count up by 1"):
        model(ids, position_ids=2 * torch.arange(9)[None])
    with pytest.raises(sb.UnsupportedError, match="and not loha"):
        peft.get_peft_model(model, peft.LoHaConfig(target_modules=["q_proj"]))
    with pytest.raises(sb.UnsupportedError, match="plain LoRA"):
        with_lora(load(folder("llama"), "cpu"), lora_bias=True)(input_ids=ids)
    with pytest.raises(sb.UnsupportedError, match="only causal"):
        model(ids, is_causal=False)
    with pytest.raises(sb.UnsupportedError, match="no quantized cache"):
        model(ids, past_key_values=object.__new__(transformers.QuantizedCache))
    with pytest.raises(sb.UnsupportedError, match="on the embeddings"):
        with_lora(load(folder("mistral"), "cpu"), target_modules=["embed_tokens"])(input_ids=ids)
    with pytest.raises(sb.UnsupportedError, match="2 blocks, and now has 3"):
        with_lora(load(folder("llama"), "cpu"), layer_replication=[(0, 2), (1, 2)])(input_ids=ids)
    del model.model.layers[1].mlp.forward
    with pytest.raises(sb.UnsupportedError, match="forward pass of a LlamaMLP"):
        model(ids)
