"""log_softmax and sample."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.backend.collected import plans
from samebits.backend.scalars import Sampling
from samebits.reference import floats

_WORD = 2**32


@plans("log_softmax")
def log_softmax(x: HostArray) -> HostArray:
    constants, values = spec.load().constants("log_softmax"), floats.read(x)
    top, unit = values.max(axis=-1, keepdims=True), np.float32(constants.unit)
    d = values - top
    z = np.fmax(d * np.float32(spec.load().arithmetic.log2_e), np.float32(constants.least_power))
    total = np.rint(floats.exp2(z) * unit).astype(np.int64).sum(axis=-1, keepdims=True)
    y = floats.floored(d - floats.log(total.astype(np.float32) / unit), 2.0**-126)
    return floats.write(np.where(np.isfinite(top), y, floats.NAN), "float32")


@plans("sample")
def sample(
    logits: HostArray,
    seeds: HostArray,
    positions: HostArray,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
) -> HostArray:
    rows = floats.read(logits).reshape(-1, logits.shape[-1])
    how = Sampling.of(rows.shape[1], temperature, top_k, top_p)
    draws = philox(seeds.ravel(), positions.ravel()).tolist()
    return np.array([_draw(row, u, how) for row, u in zip(rows, draws, strict=True)], np.int32)


def _draw(logits: HostArray, u: int, how: Sampling) -> int:
    constants, top = spec.load().constants("sample"), logits.max()
    if not np.isfinite(top):
        return -1
    if how.is_greedy:
        return int(logits.argmax())
    z = np.maximum((logits - top) * np.float32(how.factor), np.float32(constants.least_power))
    weights = np.rint(floats.exp2(z) * np.float32(constants.unit)).astype(np.int64)
    ranked = np.argsort(-logits, kind="stable")[: how.top_k]
    running = weights[ranked].cumsum()
    needed = int(running[-1]) * how.share >> constants.share_bits
    kept = np.sort(ranked[: np.searchsorted(running, needed) + 1])
    running = weights[kept].cumsum()
    return int(kept[np.searchsorted(running, u * int(running[-1]) >> 64, side="right")])


def philox(seeds: HostArray, positions: HostArray) -> HostArray:
    """The u of sample.draw."""
    constants, zero = spec.load().constants("sample"), np.zeros(len(seeds), np.uint64)
    high_key, low_key = np.divmod(seeds.astype(np.uint64), np.uint64(_WORD))
    a, b, c, d = positions.astype(np.uint32).astype(np.uint64), zero, zero, zero
    for _ in range(constants.philox_rounds):
        first, second = a * constants.philox_factor_0, c * constants.philox_factor_1
        a, b, c, d = (
            second >> 32 ^ b ^ low_key,
            second % _WORD,
            first >> 32 ^ d ^ high_key,
            first % _WORD,
        )
        low_key = (low_key + constants.philox_step_0) % _WORD
        high_key = (high_key + constants.philox_step_1) % _WORD
    return b << 32 | a
