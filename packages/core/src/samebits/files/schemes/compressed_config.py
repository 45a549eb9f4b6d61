"""compressed-tensors' config: how it describes the weights of each format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from samebits.errors import ArgumentError
from samebits.files import jsons
from samebits.files.checkpoint import PER_ROW
from samebits.files.schemes import int4, scaled
from samebits.files.schemes.base import Config

_PACKED, _FLOAT, _MIXED = "pack-quantized", "float-quantized", "mixed-precision"
_NVFP4_PACKED = "nvfp4-pack-quantized"
_READ = (_PACKED, _NVFP4_PACKED, _FLOAT, "int-quantized", "naive-quantized", _MIXED)
_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    int4.FORMAT: (_PACKED, {"num_bits": 4, "type": "int"}),
    scaled.NVFP4: (
        _NVFP4_PACKED,
        {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    ),
    scaled.FP8_CHANNEL: (_FLOAT, {"num_bits": 8, "type": "float", "strategy": "channel"}),
    scaled.FP8_BLOCK: (
        _FLOAT,
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
    ),
    scaled.INT8_CHANNEL: (_PACKED, {"num_bits": 8, "type": "int", "strategy": "channel"}),
}
"""For each format: the library's name for the arrays that are written, and for their values."""
FORMATS = tuple(_KINDS)


class Scheme(NamedTuple):
    """What one of the config's groups of layers has."""

    format: str
    group_size: int = PER_ROW
    symmetric: bool = True


def schemes(config: Config) -> list[Scheme]:
    if jsons.word(format := config.get("format", _PACKED)) not in map(jsons.word, _READ):
        raise ArgumentError(f"its format is {format}; samebits reads only {', '.join(_READ)}")
    groups = config.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        raise ArgumentError("the config has no config_groups")
    found = []
    for group in groups.values():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            raise ArgumentError("a group of the config does not describe its weights")
        # A model without its rotations computes something else.
        if group.get("transform_config") or config.get("transform_config"):
            raise ArgumentError(
                "the config has transform_config; samebits reads only plain weights"
            )
        found.append(_scheme(weights))
    return found


def _scheme(weights: Config) -> Scheme:
    size, symmetric = weights.get("group_size"), bool(weights.get("symmetric", True))
    kind, bits = jsons.word(weights.get("type", "int")), weights.get("num_bits")
    strategy = jsons.word(weights.get("strategy") or ("group" if size else "tensor"))
    if (kind, bits) == ("int", 4) and strategy in ("group", "channel"):
        size = PER_ROW if strategy == "channel" else int4.check_group_size(size)
        return Scheme(int4.FORMAT, size, symmetric)
    stated = {**weights, "type": kind, "strategy": "channel" if strategy == "tensor" else strategy}
    for format, (_, wanted) in _KINDS.items():
        if (
            symmetric
            and format != int4.FORMAT
            and all(stated.get(k) == v for k, v in wanted.items())
        ):
            return Scheme(format)
    found = f"{'' if symmetric else 'asymmetric '}{kind} of {bits!r:.20} bits by {strategy}"
    if extent := weights.get("block_structure") or size:
        found += f" of {extent!r:.40}"
    raise ArgumentError(f"the config has {found}, which is none of {', '.join(FORMATS)}")


def is_plain_int4(config: Config) -> bool:
    """Whether `describe` can say all that this config, which `schemes` has taken, says."""
    parts = [config, *config["config_groups"].values()]
    keys = ("input_activations", "output_activations", "kv_cache_scheme")
    only_int4 = all(scheme.format == int4.FORMAT for scheme in schemes(config))
    return only_int4 and not any(part.get(key) for part in parts for key in keys)


def describe(layers: Mapping[Scheme, list[str]], floats: list[str]) -> Config:
    """The config of a model whose weights alone are quantized."""
    groups, is_mixed = {}, len(layers) > 1
    for index, (scheme, names) in enumerate(layers.items()):
        format, weights = _KINDS[scheme.format]
        weights = weights | {"symmetric": scheme.symmetric}
        if scheme.format == int4.FORMAT:
            size = None if scheme.group_size == PER_ROW else scheme.group_size
            weights |= {"strategy": "group" if size else "channel", "group_size": size}
        own = {"targets": names, "format": format} if is_mixed else {"targets": ["Linear"]}
        groups[f"group_{index}"] = own | {"weights": weights}
    return {
        "format": _MIXED if is_mixed else format,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": floats,
    }
