"""The scalars that every backend derives from the attributes of sample and of attention."""

from typing import NamedTuple

import numpy as np

from samebits import spec


class Sampling(NamedTuple):
    factor: float
    """The c of sample.weights, or 0 at temperature 0."""
    top_k: int
    """At most the vocabulary."""
    share: int
    """The P of sample.filters."""

    @staticmethod
    def of(size: int, temperature: float, top_k: int | None, top_p: float | None) -> "Sampling":
        constants, log2_e = spec.load().constants("sample"), spec.load().arithmetic.log2_e
        greedy = temperature < constants.least_temperature
        factor = 0.0 if greedy else float(np.float32(log2_e) / np.float32(temperature))
        share = round((1 if top_p is None else top_p) * 2**constants.share_bits)
        return Sampling(factor, min(top_k or size, size), share)

    @property
    def is_greedy(self) -> bool:
        return self.factor == 0


def score_factor(scale: float | None, head_size: int) -> float:
    """The scale * log2_e of attention.score."""
    given = np.float32(1) / np.sqrt(np.float32(head_size)) if scale is None else np.float32(scale)
    return float(given * np.float32(spec.load().arithmetic.log2_e))


def window_keys(window: int | None) -> int:
    """A number of keys that fits an int32, and hides none if there is no window."""
    most: int = spec.load().constants("paged_attention").max_keys
    return min(window or most, most)
