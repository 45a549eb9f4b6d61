"""Narrow tiles. The conformance suite holds each backend's kernels to them."""

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.backend import Encoding, Layout, Tiling
from samebits.folding import narrowing, tiles
from samebits.ops import fold
from samebits.ops.call import Call
from samebits.reference.folded import folded_codes
from samebits.torch import Linear
from samebits.torch.stacking import Stack

LAYOUT = Layout.of(Encoding.of("nf4", {"nested": True}), (16, 128))


def w8(buffers):
    tiling = Tiling.of(LAYOUT, buffers["tiles"])
    return folded_codes(tiling, buffers["tiles"], buffers["rows"][:, :1])


def test_tiles_are_narrow_exactly_if_that_changes_no_level():
    wide, narrow = Tiling.of(LAYOUT), []
    codes = np.tile(np.arange(16, dtype=np.uint8), (16, 8))
    for r in range(-300, 300):
        buffers = {
            name: np.full(e.shape, 3, e.dtype) for name, e in wide.extents((16, 128)).items()
        }
        factors = np.full((16, 2), 100, np.int16)
        factors[11, 1] = r
        tiles.pack(wide, {"code": codes, "factor": factors}, buffers["tiles"])
        found = narrowing.narrowed(LAYOUT, buffers)
        assert np.array_equal(w8(found), w8(buffers)), r
        narrow += [r] * (found["tiles"].shape[-1] < wide.tile_bytes)
    assert narrow == list(range(-1, 258))


def weight(seed, is_wide=False):
    floats = np.random.default_rng(seed).standard_normal((32, 256), np.float32)
    floats[5] = 0
    w = sb.quantize(floats, "nf4", nested=True)
    if is_wide:
        w.planes[w.layout.encoding.fields["nested_offset"].plane][...] = 0  # Half turn negative.
    assert is_narrow(sb.prepare(w, fold=True)) != is_wide
    return w


def is_narrow(w):
    return Tiling.of(w.layout, w._buffers["tiles"]).narrow


def test_narrow_tiles_take_the_stored_size_and_give_every_byte_back():
    w = weight(0)
    folded = sb.prepare(w, fold=True)
    assert folded._buffers["tiles"].nbytes == 32 * 256 // 2 + 32 * 256 // 64
    back = sb.unprepare(folded).planes
    assert {n: p.tobytes() for n, p in back.items()} == {
        n: p.tobytes() for n, p in w.planes.items()
    }


@pytest.mark.parametrize("are_wide", [(False, False), (False, True), (True, False)])
def test_narrow_and_wide_weights_join_and_stack(are_wide):
    ws, x = [weight(*each) for each in enumerate(are_wide)], torch.randn(3, 256)
    expected = torch.cat([sb.matmul(x, sb.prepare(w, fold=True)) for w in ws], 1)

    call = Call(None, {})
    joined = fold.join(call, ws[0], 64, [fold.fold_on_host(call, w, check=True) for w in ws])
    assert is_narrow(joined) != any(are_wide)
    assert torch.equal(sb.matmul(x, joined), expected)

    layers = [Linear.from_quantized(w, fold=True) for w in ws]
    both = torch.tensor([[0, 1]] * 3, dtype=torch.int32)
    assert torch.equal(Stack(layers).multiply(x, both, layers).flatten(1), expected)
    assert torch.equal(torch.cat([layer(x) for layer in layers], 1), expected)
    assert np.array_equal(sb.dequantize(layers[0].quantized_weight()), sb.dequantize(ws[0]))
