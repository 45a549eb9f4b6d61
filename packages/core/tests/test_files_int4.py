"""AWQ, GPTQ and compressed-tensors, against files packed here one nibble at a time."""

import codecs
import itertools
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import samebits as sb

LAYOUTS = ("awq", "gptq", "gptq_v2", "compressed-tensors")
N, K = 16, 512
pytestmark = pytest.mark.filterwarnings("ignore:vLLM will refuse")


def pack(values, order=range(8)):
    """Along the last axis, with `order[i]` of each eight values in nibble i."""
    words = sum(values[:, j::8].astype(np.uint32) << np.uint32(4 * i) for i, j in enumerate(order))
    return words.view(np.int32)


class Weight:
    def __init__(self, size=128, zeros=(1, 2, 7, 8, 9, 14, 15), shuffled=False, k=K):
        random, span = np.random.default_rng(0), k if size == -1 else size
        self.size, self.g_idx = size, (np.arange(k) // span).astype(np.int32)
        groups = self.g_idx[-1] + 1
        self.codes = random.integers(0, 16, (N, k))
        self.zeros = np.resize(zeros, (N, groups))
        self.scales = random.uniform(0.01, 1, (N, groups)).astype(np.float16)
        if shuffled:
            random.shuffle(self.g_idx)

    @property
    def values(self):
        levels = (self.codes - self.zeros[:, self.g_idx]).astype(np.float32)
        return levels * self.scales[:, self.g_idx].astype(np.float32)

    def arrays(self, layout):
        if layout == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            found = {"qweight": pack(self.codes.T, order), "qzeros": pack(self.zeros.T, order)}
            found["scales"] = self.scales.T
        elif layout == "compressed-tensors":
            found = {"weight_packed": pack(self.codes), "weight_scale": self.scales}
            found["weight_shape"] = np.array(self.codes.shape)
            if (self.zeros != 8).any():
                found["weight_zero_point"] = pack(self.zeros.T).T
        else:
            zeros = (self.zeros - (layout == "gptq")) % 16
            found = {"qweight": pack(self.codes).T, "qzeros": pack(zeros.T)}
            found |= {"scales": self.scales.T, "g_idx": self.g_idx}
        return {f"layer.{name}": array for name, array in found.items()}

    def config(self, layout):
        if layout == "compressed-tensors":
            weights = {"num_bits": 4, "symmetric": bool((self.zeros == 8).all())}
            weights |= {"strategy": "channel"} if self.size == -1 else {"group_size": self.size}
            config = {"quant_method": layout, "config_groups": {"g": {"weights": weights}}}
        else:
            config = {"quant_method": layout.removesuffix("_v2"), "bits": 4}
            config |= {"group_size": self.size, "checkpoint_format": layout}
        return {"quantization_config": config}


@pytest.fixture
def write(write_model):
    return lambda weight, layout: write_model(weight.arrays(layout), weight.config(layout))


def values(path):
    return sb.dequantize(sb.load(path)["layer.weight"], "float32")


def check_arrays(folder, expected):
    written = safetensors.numpy.load_file(folder / "model.safetensors")
    assert written.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(written[name], array, strict=True)


def test_awqs_nibble_order(tmp_path):
    codes = np.repeat(np.arange(8, dtype=np.uint8)[:, None] * 17, 16, axis=1)
    rest = {"scales": np.ones((8, 1), np.float16), "zeros": np.zeros((8, 1), np.uint8)}
    planes = {"codes": codes, **rest}
    w = sb.QuantizedTensor.from_planes("int4_group", (8, 32), planes, block_size=32)
    sb.save({"layer.weight": w}, path := tmp_path / "a.safetensors", layout="AWQ")
    assert (safetensors.numpy.load_file(path)["layer.qweight"] == 0x75316420).all()
    assert sb.load(path).layout == "awq"


@pytest.mark.parametrize("size", [32, 128, 256, -1])
@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(LAYOUTS, 2)))
def test_repacking_gives_the_other_layouts_own_arrays(write, tmp_path, source, target, size):
    weight, out = Weight(size), tmp_path / "out"
    sb.save(sb.convert_checkpoint(sb.load(write(weight, source)), target), out)
    check_arrays(out, weight.arrays(target))
    assert sb.load(out).layout == target
    np.testing.assert_array_equal(values(out), weight.values)


def test_a_symmetric_weight_needs_no_zero_points(write, run, tmp_path):
    weight, packed, back = Weight(zeros=[8]), tmp_path / "packed", tmp_path / "back"
    run("convert", write(weight, "awq"), "--to", "compressed-tensors", "-o", packed)
    check_arrays(packed, weight.arrays("compressed-tensors"))
    run("convert", packed, "--to", "gptq", "-o", back)
    check_arrays(back, weight.arrays("gptq"))
    assert sb.load(back).metadata["quantization_config"]["sym"] is True


@pytest.mark.parametrize("size", [64, 256])
def test_g_idx_survives_where_the_layout_has_one(write, run, tmp_path, size):
    weight, out = Weight(size, shuffled=True), tmp_path / "out"
    model = write(weight, "gptq")
    np.testing.assert_array_equal(values(model), weight.values)
    assert sb.prepare(sb.load(model)["layer.weight"]).shape == (N, K)
    run("convert", model, "--to", "gptq_v2", "-o", out)
    check_arrays(out, weight.arrays("gptq_v2"))
    assert sb.load(out).metadata["quantization_config"]["desc_act"] is True


@pytest.mark.parametrize("size", [128, -1])
def test_ragged_groups_are_split_until_they_fit(write, run, tmp_path, size):
    weight, out = Weight(size, k=576), tmp_path / "out"
    run("convert", write(weight, "gptq"), "--to", "awq", "-o", out)
    assert sb.load(out).metadata["quantization_config"]["group_size"] == min(size, 64)
    np.testing.assert_array_equal(values(out), weight.values)


def tiny_scales():
    weight = Weight()
    weight.scales = weight.scales.astype(ml_dtypes.bfloat16)
    weight.scales[0, 0] = 1.5 * 2.0**-25
    return weight


@pytest.mark.parametrize(
    ("weight", "source", "target", "cause"),
    [
        (Weight(zeros=[0, 8]), "awq", "gptq", "zero point of 0"),
        (Weight(256, shuffled=True), "gptq", "awq", "g_idx"),
        (Weight(shuffled=True), "gptq", "compressed-tensors", "g_idx"),
        (tiny_scales(), "compressed-tensors", "awq", "do not all fit float16"),
    ],
)
def test_what_a_layout_cannot_hold_needs_requantize(
    write, run, refusal, tmp_path, weight, source, target, cause
):
    model, out = write(weight, source), tmp_path / "out"
    message = refusal("convert", model, "--to", target, "-o", out)
    assert all(part in message for part in (str(model), "layer.weight", cause, "--requantize"))
    with pytest.raises(sb.FileError, match=cause):
        sb.save(sb.load(model), out, layout=target)
    run("convert", model, "--to", target, "-o", out, "--requantize")
    assert np.linalg.norm(values(out) - weight.values) < 0.15 * np.linalg.norm(weight.values)


@pytest.mark.parametrize("target", ["gptq_v2", "compressed-tensors"])
def test_the_other_layouts_hold_a_zero_point_of_0(write, run, tmp_path, target):
    weight, out = Weight(zeros=[0, 15]), tmp_path / "out"
    run("convert", write(weight, "awq"), "--to", target, "-o", out)
    check_arrays(out, weight.arrays(target))


def test_an_underflowed_gptq_zero_point_is_not_guessed(write, refusal):
    message = refusal("inspect", write(Weight(zeros=[0]), "gptq"))
    assert "layer.qzeros: it stores a zero point of 15" in message


def test_f32_scales_load_only_if_nothing_is_rounded(write, refusal):
    weight = Weight()
    weight.scales = weight.scales.astype(np.float32)
    np.testing.assert_array_equal(values(write(weight, "compressed-tensors")), weight.values)
    weight.scales[0, 0] = 0.1
    message = refusal("inspect", write(weight, "compressed-tensors"))
    assert "layer.weight_scale: these float32 scales do not fit" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_people_save_them(write, encoding):
    weight = Weight()
    config = {"quant_method": "AWQ", "version": "GEMM", "bits": 4, "group_size": 128}
    text = json.dumps({"quantization_config": config, "note": "é"}, indent=2, ensure_ascii=False)
    model = write(weight, "awq")
    (model / "config.json").write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    np.testing.assert_array_equal(values(model), weight.values)


@pytest.mark.parametrize(
    ("layout", "name", "config"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64}),
    ],
)
def test_the_quantizers_own_config_files(write_model, refusal, layout, name, config):
    model = write_model((weight := Weight(64)).arrays(layout), {})
    assert "has a quantization_config that explains it" in refusal("inspect", model)
    (model / name).write_text(json.dumps(config))
    np.testing.assert_array_equal(values(model), weight.values)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_missing_plane_is_named(write_model, refusal, layout):
    arrays, config = Weight().arrays(layout), Weight().config(layout)
    config["quantization_config"]["desc_act"] = True
    for name in arrays:
        model = write_model({key: array for key, array in arrays.items() if key != name}, config)
        assert f"model.safetensors: tensor {name}: this plane is missing" in refusal(
            "inspect", model
        )


@pytest.mark.parametrize(
    ("layout", "change", "cause"),
    [
        ("awq", {"group_size": 64}, "layer.qzeros: it is int32 of shape (4, 2); expected"),
        ("awq", {"version": "gemv"}, "layer.weight: its AWQ version is gemv"),
        ("gptq", {"bits": 8}, "layer.weight: the config gives it 8 bits"),
        ("gptq", {"group_size": 16}, "layer.weight: group_size is 16"),
        ("gptq", {"checkpoint_format": "marlin"}, "it is quantized by marlin"),
        ("compressed-tensors", {"format": "nvfp4"}, "layer.weight: its format is nvfp4"),
        ("compressed-tensors", {"transform_config": {"r": 1}}, "has transform_config"),
    ],
)
def test_a_config_that_does_not_fit(write_model, refusal, layout, change, cause):
    config = Weight().config(layout)
    config["quantization_config"] |= change
    assert cause in refusal("inspect", write_model(Weight().arrays(layout), config))


@pytest.mark.filterwarnings("error")
def test_vllm_takes_a_symmetric_gptq_config(llama, run, tmp_path):
    options = ("--format", "int4_group", "--layout", "gptq", "--symmetric")
    run("quantize", llama, *options, "-o", tmp_path / "out")
    found, name = sb.load(tmp_path / "out"), "model.layers.0.mlp.up_proj.weight"
    config = found.metadata["quantization_config"]
    assert [config[key] for key in ("bits", "group_size", "desc_act", "sym")] == [
        4,
        64,
        False,
        True,
    ]
    expected = sb.quantize(sb.load(llama)[name], "int4_group", block_size=64, symmetric=True)
    np.testing.assert_equal(dict(found[name].planes), dict(expected.planes))


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (Weight(), "zero points of 8"),
        (Weight(256, [8]), "of 256"),
        (Weight(128, [8], k=576), "short"),
    ],
)
def test_a_gptq_config_that_vllm_refuses_is_a_warning(write, tmp_path, weight, cause):
    with pytest.warns(UserWarning, match=f"vLLM will refuse .*{cause}"):
        sb.save(sb.load(write(weight, "gptq")), tmp_path / "out")


def test_what_a_gptq_config_says_of_single_layers(tmp_path):
    x = np.ones((8, 32), np.float32)
    w = sb.quantize(-x, "int4_group", block_size=32)
    tensors = {"h.0.fc.weight": w, "h.1.fc.weight": x, "lm_head.weight": w}
    with pytest.warns(UserWarning, match="fc is quantized in only some blocks"):
        sb.save(tensors, tmp_path / "out", layout="gptq_v2")
    assert sb.load(tmp_path / "out").metadata["quantization_config"]["lm_head"] is True
