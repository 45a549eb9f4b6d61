"""The table of rotary positions (rotary.table).

A machine's pow, sin and cos may differ from another's in the last bit, so none is used.
"""

import decimal
import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import ArgumentError
from samebits.formats.layout import check_shape
from samebits.reference import floats

_TURN = Decimal("6.2831853071795864769252867665590057683943387987502")
_CONTEXT = "original_max_position_embeddings"
# By kind of scaling: the keys that it needs, and the others with their defaults.
_KEYS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "default": ((), {}),
    "linear": (("factor",), {}),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _CONTEXT), {}),
    "yarn": (
        ("factor", _CONTEXT),
        {"beta_fast": 32, "beta_slow": 1, "truncate": True}
        | dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim")),
    ),
}
_COSINE, _SINE = (
    [(-1) ** i / math.factorial(2 * i + odd) for i in range(8, -1, -1)] for odd in (0, 1)
)


def rotary_table(
    positions: int, size: int, theta: float = 10000.0, scaling: Mapping[str, Any] | None = None
) -> HostArray:
    """The cosines and sines that turn `size` elements of a head, as f32 [positions, size / 2, 2].

    `scaling` is a config's `rope_scaling`, of the type `default`, `linear`, `llama3` or `yarn`.
    """
    positions, size = check_shape((positions, size))
    if size % 2:
        raise ArgumentError(f"size is {size}; expected an even number")
    with decimal.localcontext(decimal.Context(prec=50)):
        base, (kind, settings) = _number("theta", theta, above=1), _settings(scaling or {})
        plain = [(base.ln() * -2 * i / size).exp() for i in range(size // 2)]
        shares, gain = _SCALINGS[kind](plain, base, settings)
        factor = settings.get("factor", 1)
        scaled = (
            f * (1 - share) + f / factor * share for f, share in zip(plain, shares, strict=True)
        )
        steps = np.array([round(f * 2**64 / _TURN) % 2**64 for f in scaled], np.uint64)
        unit = float(_TURN / 2**64)

    phase = np.arange(positions, dtype=np.uint64)[:, None] * steps
    quarters = (phase + 2**61) >> 62
    a = (phase - (quarters << 62)).view(np.int64).astype(np.float64) * unit
    cosine, sine = floats.polynomial(_COSINE, a * a), a * floats.polynomial(_SINE, a * a)
    turned = cosine, -sine, -cosine, sine
    both = [np.choose((quarters.astype(np.int8) - back) % 4, turned) for back in (0, 1)]
    return (np.stack(both, axis=-1) * float(gain)).astype(np.float32)


def _number(name: str, value: Any, above: int = 0) -> Decimal:
    if not isinstance(value, numbers.Real) or not above < float(value) < math.inf:
        raise ArgumentError(f"{name} is {value!r}; expected a number above {above}")
    return Decimal(float(value))


def _settings(scaling: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(scaling, Mapping):
        raise ArgumentError(f"scaling is {scaling!r}; expected a mapping, as a config has")
    given = {name: value for name, value in scaling.items() if value is not None}
    old_name = given.pop("type", "default")
    if not isinstance(kind := given.pop("rope_type", old_name), str) or kind not in _KEYS:
        raise ArgumentError(f"scaling has the type {kind!r}; expected one of {', '.join(_KEYS)}")
    needed, defaults = _KEYS[kind]
    for name in given.keys() - {*needed, *defaults}:
        raise ArgumentError(f"scaling has {name!r}, which the type {kind} would ignore")
    for name in {*needed} - given.keys():
        raise ArgumentError(f"scaling of the type {kind} needs {name}")
    return kind, {
        name: value if name == "truncate" or value is None else _number(name, value)
        for name, value in (defaults | given).items()
    }


_Shares = tuple[list[Any], Any]
"""How much of each frequency is divided by the factor, and what multiplies the table."""


def _uniform(frequencies: list[Decimal], theta: Decimal, settings: dict[str, Any]) -> _Shares:
    return [1] * len(frequencies), 1


def _llama3(frequencies: list[Decimal], theta: Decimal, settings: dict[str, Any]) -> _Shares:
    """By how often a pair turns in the original context."""
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    turns = (settings[_CONTEXT] * f / _TURN for f in frequencies)
    return [1 if n <= low else 0 if n >= high else (high - n) / (high - low) for n in turns], 1


def _yarn(frequencies: list[Decimal], theta: Decimal, settings: dict[str, Any]) -> _Shares:
    """A ramp between the pairs that turn `beta_fast` and `beta_slow` times in that context."""
    pairs, factor = len(frequencies), settings["factor"]
    low, high = (
        pairs * (settings[_CONTEXT] / (settings[name] * _TURN)).ln() / theta.ln()
        for name in ("beta_fast", "beta_slow")
    )
    if settings["truncate"]:
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(2 * pairs - 1))
    shares = [min(max((i - low) / (high - low or Decimal("0.001")), 0), 1) for i in range(pairs)]

    def gain(weight: Any) -> Any:
        return 1 + weight * factor.ln() / 10 if factor > 1 else 1

    weights = settings["mscale"], settings["mscale_all_dim"]
    usual = gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1)
    return shares, settings["attention_factor"] or usual


_SCALINGS = {"default": _uniform, "linear": _uniform, "llama3": _llama3, "yarn": _yarn}
