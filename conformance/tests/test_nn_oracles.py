"""Holds the reference's operations of a transformer to float64, and to transformers' own tables."""

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import samebits as sb
from samebits.reference import floats, logits
from samebits_conformance.cases.rotary_tables import SCALINGS

F = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, F)


def test_exp2_and_log_are_within_two_ulps():
    z, s = np.linspace(-64, 64, 10**6, dtype=F), np.geomspace(1, 2**20, 10**6).astype(F)
    np.testing.assert_allclose(floats.exp2(z), 2.0 ** z.astype(float), rtol=2.4e-7)
    np.testing.assert_allclose(floats.log(s), np.log(s.astype(float)), rtol=2.4e-7)


def test_add_silu_mul_and_linear():
    a, b, w = 8 * normal(50, 700), normal(50, 700, seed=1), normal(9, 700)
    wide = a.astype(float)
    assert np.array_equal(sb.nn.add(a, b), (wide + b).astype(F))
    np.testing.assert_allclose(sb.nn.silu_mul(a, b), wide / (1 + np.exp(-wide)) * b, 3e-6, 1e-14)
    np.testing.assert_allclose(sb.nn.linear(a, w), wide @ w.T, atol=2e-4)


@pytest.mark.parametrize(("size", "spread"), [(7, 1), (50257, 4), (262144, 0.01), (262144, 30)])
def test_log_softmax(size, spread):
    x = spread * normal(3, size)
    expected = torch.from_numpy(x).double().log_softmax(-1).numpy()
    np.testing.assert_allclose(sb.nn.log_softmax(x), expected, rtol=2e-7, atol=5e-7)


def test_the_rotary_table_is_float64s_at_the_longest_context():
    angles = np.arange(131072)[:, None] * 500000.0 ** (-np.arange(16) / 16)
    expected = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    np.testing.assert_allclose(sb.nn.rotary_table(131072, 32, 500000), expected, atol=3.1e-8)


@pytest.mark.parametrize(
    "scaling",
    [{"rope_type": kind, **each} for kind, each in SCALINGS.items() if each]
    + [
        {"rope_type": "yarn", **SCALINGS["yarn"], **more}
        for more in (
            {"truncate": False, "beta_fast": 16, "beta_slow": 2},
            {"attention_factor": 0.9},
            {"mscale": 0.707, "mscale_all_dim": 1.0},
        )
    ],
)
def test_scaled_tables_are_those_of_transformers(scaling):
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=2048, rope_parameters={**scaling, "rope_theta": 1e4}
    )
    frequencies, gain = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, "cpu")
    angles = np.arange(100)[:, None] * frequencies.double().numpy()
    expected = gain * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    np.testing.assert_allclose(sb.nn.rotary_table(100, 64, 1e4, scaling), expected, atol=2e-5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_is_a_complex_product(interleaved):
    x, positions, table = normal(5, 3, 40), [0, 7, 7, 99, 3], sb.nn.rotary_table(100, 32)
    real, imaginary = (np.s_[0:32:2], np.s_[1:32:2]) if interleaved else (np.s_[:16], np.s_[16:32])
    turns = (table[..., 0] + 1j * table[..., 1].astype(float))[positions, None]
    turned, expected = (x[..., real] + 1j * x[..., imaginary]) * turns, x.astype(float)
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    np.testing.assert_allclose(sb.nn.rotary(x, positions, table, interleaved), expected, atol=5e-7)


def attention64(q, k, v, window=None):
    q, k, v = (torch.from_numpy(each).double().transpose(0, 1) for each in (q, k, v))
    back = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
    mask = (back >= 0) & (back < (window or k.shape[1]))
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return y.transpose(0, 1).numpy()


@pytest.mark.parametrize(
    ("queries", "keys", "size", "window", "bias"),
    [
        (300, 300, 64, None, 0),
        (9, 5000, 128, None, 0),
        (200, 400, 80, 150, 0),
        (50, 300, 64, None, 100),
    ],
)
def test_attention(queries, keys, size, window, bias):
    q, k, v = 2 * normal(queries, 6, size), normal(keys, 2, size), normal(keys, 2, size, seed=1)
    k += F(bias) * np.sign(normal(2, size))
    expected = attention64(q, k, v, window)
    error = sb.nn.attention(q, k, v, window=window) - expected
    assert np.linalg.norm(error) < 0.008 * np.linalg.norm(expected)


def test_a_query_is_the_same_alone_in_a_chunk_in_a_batch_and_after_dropped_keys():
    q, k, v = normal(400, 4, 32), normal(400, 2, 32), normal(400, 2, 32, seed=1)
    whole = sb.nn.attention(q, k, v, window=150)
    for first, end in ((399, 400), (127, 129), (160, 390)):
        start = max(first - 149, 0)
        part = q[first:end], k[start:end], v[start:end]
        assert np.array_equal(sb.nn.attention(*part, window=150, start=start), whole[first:end])
        joined = (
            np.concatenate([each[:7], own]) for each, own in zip((q, k, v), part, strict=True)
        )
        lengths = {"q_lengths": [7, end - first], "k_lengths": [7, end - start]}
        y = sb.nn.attention(*joined, window=150, start=[0, start], **lengths)
        assert np.array_equal(y, np.concatenate([whole[:7], whole[first:end]]))


def test_philox_gives_its_authors_known_answer():
    assert logits.philox(np.zeros(1, np.int64), np.zeros(1, np.int32)) == 0xE169C58D_6627E8D5


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.8},
        {"temperature": 2, "top_k": 9, "top_p": 0.7},
    ],
)
def test_samples_follow_the_distribution_that_transformers_filters_give(options, varied):
    row, count = 1.5 * normal(24), 6000
    scores = torch.from_numpy(row).double()[None] / options.get("temperature", 1)
    for name, warper in (("top_k", "TopKLogitsWarper"), ("top_p", "TopPLogitsWarper")):
        if name in options:
            scores = getattr(transformers, warper)(options[name])(None, scores)
    expected = count * scores.softmax(-1)[0].numpy()
    keys = {"seeds": 5, "positions": 5, varied: np.arange(count)}
    found = np.bincount(sb.nn.sample(np.tile(row, (count, 1)), **keys, **options), minlength=24)
    kept = expected > 0
    assert not found[~kept].any()
    chi_square, freedom = ((found - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_square < freedom + 4 * np.sqrt(2 * freedom)


def test_the_tail_of_a_large_vocabulary_gets_its_share():
    row = np.zeros(262144, F)
    row[77] = np.log(262143)
    draws = [int(sb.nn.sample(row, seed, 0)) for seed in range(100)]
    others = [each for each in draws if each != 77]
    assert 35 < len(others) < 65
    assert min(others) < 50000 and max(others) > 210000
