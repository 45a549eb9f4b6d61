"""Every tile of the folded and the grouped matmul that an H200 chooses by itself.

Conformance forces a few tiles on small shapes. Only larger shapes reach the others.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import samebits as sb
from samebits.backend import Encoding, Layout, Tiling
from samebits.folding.tiling import ROWS, k_tiles
from samebits.formats.layout import ceil_div
from samebits_cuda import CudaBackend, folded_tuning
from samebits_cuda.tuning import Gpu

H200 = Gpu(90, 132, 232448)
FORMAT = "int4_group"
SAMPLED_TOKENS, SAMPLED_ROWS = 32, 256


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    experts: int | None = None
    """If the matmul is grouped. Each token then chooses one."""


# Every N and K ends within a tile, and so does every M.
SHAPES = [
    # folded_decode
    *(Shape(m, n, 336) for m in (1, 3, 9) for n in (136, 2120, 4232, 6344, 12680, 25352)),
    *(Shape(3, n, 336, experts=5) for n in (136, 712, 2120)),
    # folded_wgmma, by its tokens and rows: first over all of K, and then with K split
    *(Shape(17, 136, 336), Shape(17, 136, 2128)),  # 32 x 128
    *(Shape(255, 2056, 336), Shape(511, 136, 4176)),  # 64 x 128
    *(Shape(129, 8456, 336), Shape(33, 6344, 4176)),  # 64 x 256
    *(Shape(193, 4232, 336), Shape(1279, 136, 8272)),  # 128 x 128
    *(Shape(193, 8456, 336), Shape(1535, 136, 8272)),  # 128 x 192
    *(Shape(129, 12680, 336), Shape(193, 4232, 4176)),  # 256 x 128
    *(Shape(m, 264, 336, experts=5) for m in (45, 301, 701)),  # 32 x 128, 64 x 128 and 128 x 192
    # expanded_wgmma, with 64, 128, 224 and 256 rows
    *(Shape(257, 136, 336), Shape(2049, 520, 336), Shape(2049, 1032, 336), Shape(1279, 3208, 336)),
]


def chosen_tile(shape):
    """Its kernel, tokens and tiles of rows, and what sets it apart from others of that size."""
    tile_bytes = Tiling.of(Layout.of(Encoding.of(FORMAT, {}), (shape.n, shape.k))).tile_bytes
    sizes = shape.m, ceil_div(shape.n, ROWS), k_tiles(shape.k), tile_bytes
    problem = folded_tuning.Problem(*sizes, shape.experts, floats=True)
    tile = folded_tuning.choose(problem, H200, None)
    if isinstance(tile, folded_tuning.Decode):
        form = "grouped" if shape.experts else "folds x" if tile.runs else "plain"
        return "folded_decode", tile.tokens, tile.row_tiles, form
    form = "grouped" if shape.experts else "split" if tile.splits(problem) > 1 else "plain"
    return tile.kernel, tile.tokens, tile.constants["ROW_TILES"], form


def test_the_shapes_reach_every_tile():
    decodes = itertools.product(
        folded_tuning._DECODE_ROW_TILES, [(8, "folds x"), (8, "plain"), (16, "plain")]
    )
    packed = itertools.product(folded_tuning._STEP_US, ["plain", "split"])
    assert set(map(chosen_tile, SHAPES)) == {
        *(("folded_decode", tokens, rows, form) for rows, (tokens, form) in decodes),
        *(("folded_decode", 8, rows, "grouped") for rows in (1, 2, 4)),
        *(("folded_wgmma", tokens, 4 * warpgroups, form) for (tokens, warpgroups), form in packed),
        *(("folded_wgmma", *size, "grouped") for size in [(32, 8), (64, 8), (128, 12)]),
        *(("expanded_wgmma", 128, rows, "plain") for rows in folded_tuning._EXPANDED_STEP_US),
    }


@pytest.fixture(scope="module")
def gpu_backend():
    try:
        CudaBackend().probe()
    except sb.BackendUnavailableError as error:
        pytest.skip(error.reason)
    return "cuda"


def product(backend, x, weight, bias, experts):
    x, weight, bias, experts = (
        sb.to_device(np.ascontiguousarray(each), backend=backend)
        for each in (x, weight, bias, experts)
    )
    w = sb.prepare(sb.quantize(weight, FORMAT, backend=backend), backend=backend, fold=True)
    if weight.ndim == 2:
        return sb.to_host(sb.matmul(x, w, bias, backend=backend))
    return sb.to_host(sb.grouped_matmul(x, w, experts, bias, backend=backend))[:, 0]


def sample(rng, size, count):
    return np.unique([0, size - 1, *rng.integers(size, size=count)])


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, filter(None, shape))))
def test_a_tile_gives_the_bits_of_the_reference(gpu_backend, shape):
    rng, stack = np.random.default_rng(0), (shape.experts,) if shape.experts else ()
    x = rng.standard_normal((shape.m, shape.k), np.float32).astype(np.float16)
    weight = rng.standard_normal((*stack, shape.n, shape.k), np.float32)
    bias = rng.standard_normal((*stack, shape.n), np.float32).astype(np.float16)
    experts = rng.integers(shape.experts or 1, size=(shape.m, 1), dtype=np.int32)
    y = product(gpu_backend, x, weight, bias, experts)

    # A result depends only on its own token and row.
    tokens, rows = sample(rng, shape.m, SAMPLED_TOKENS), sample(rng, shape.n, SAMPLED_ROWS)
    parts = x[tokens], weight[..., rows, :], bias[..., rows], experts[tokens]
    expected = product("reference", *parts)
    np.testing.assert_array_equal(y[np.ix_(tokens, rows)].view(np.uint16), expected.view(np.uint16))
