"""A checkpoint's static scales for activations and the KV cache, which samebits does not use."""

import re
import warnings
from collections.abc import Iterable

from samebits.files.checkpoint import Checkpoint

_NAME = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)$")


def scales(names: Iterable[str]) -> list[str]:
    return [name for name in names if _NAME.search(name)]


def without_scales(source: Checkpoint) -> Checkpoint:
    """Drops them, with a warning, for a loader or a layout that has no place for them."""
    if not (unused := scales(source)):
        return source
    warnings.warn(
        f"the checkpoint's {len(unused)} activation scales, such as {unused[0]}, are not used; "
        "x is quantized with scales of its own",
        stacklevel=4,
    )
    dropped = set(unused)
    entries = {name: entry for name, entry in source._entries.items() if name not in dropped}
    return source._derive(entries, source.layout, source.metadata)
