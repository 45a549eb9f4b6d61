"""Converts a checkpoint to another layout, each tensor when it is read."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.backend import Backend
from samebits.errors import ArgumentError, FileError
from samebits.files import chunks, consistency, schemes, selection
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.folders.settings import without_config
from samebits.files.gguf import naming
from samebits.files.loaders import limits
from samebits.files.quantize import quantize_names, quantized, resolve, transposed
from samebits.files.schemes import GGUF, int4
from samebits.files.schemes.base import REQUANTIZE, Floats, Packing
from samebits.formats.encoding import Encoding
from samebits.ops.tensor import QuantizedTensor

_GGUF_DEFAULT = "q8_0"


def convert_checkpoint(
    checkpoint: Mapping[str, Any],
    layout: str,
    *,
    requantize: bool = False,
    format: str | None = None,
    backend: str | Backend | None = None,
    **params: Any,
) -> Checkpoint:
    """The checkpoint in another layout, each tensor converted when it is looked up or saved.

    No value changes unless `requantize` is set. Then what the layout cannot hold is decoded and
    quantized again, to `format` with its `params`, or else to the layout's usual format.
    """
    source, layout = schemes.as_checkpoint(checkpoint), schemes.find(layout)
    chunks.check_backend(backend)
    consistency.check_config(source)
    consistency.check_layout_change(source, layout)
    held, is_chosen = schemes.formats(layout), format is not None or bool(params)
    if layout == Floats.name:
        if is_chosen:
            raise ArgumentError(f"the layout {layout} holds floats, and takes no format")
        return naming.for_layout(_decoded(source, backend), layout)
    format, _ = resolve(format or (_GGUF_DEFAULT if layout == GGUF else held[0]), layout)
    held = (format,) if is_chosen else held

    packed = [name for name, entry in source._entries.items() if entry.is_quantized]
    if layout == GGUF and not is_chosen:
        held = (*held, *(entry.format for entry in source._entries.values() if entry.foreign))
    misfits = [name for name in packed if not _is_held(source._entries[name], held, params)]
    if not packed and (layout != GGUF or is_chosen):
        misfits = selection.select(source, format, layout)
    if not misfits:
        return _repacked(naming.for_layout(source, layout), requantize, backend)
    if not requantize:
        entry = source._entries[misfits[0]]
        found, wanted = entry.format, " or ".join(held)
        if found in held:
            found, wanted = str(entry.encoding), str(Encoding.of(format, params))
        raise FileError(entry.file, misfits[0], f"it is {found}, not {wanted}; {REQUANTIZE}")
    floats = naming.for_layout(_decoded(source, backend), layout)
    if GGUF in (layout, source.layout) or not all(
        selection.takes(floats, name, format) for name in packed
    ):
        packed = []
    names = packed
    if not names:
        chosen = selection.select(floats, format, layout)
        floats, names = limits.loadable(floats, chosen, format, layout)
    return quantize_names(floats, names, format, layout, backend, params)


def _is_held(entry: Entry, formats: Sequence[str], params: Mapping[str, Any]) -> bool:
    own = entry.encoding.params if entry.encoding else {}
    return entry.format in formats and all(
        own.get(key, False) == value for key, value in params.items()
    )


def _decoded_entry(entry: Entry, backend: str | Backend | None) -> Entry:
    return Entry(entry.shape, "float32", lambda: chunks.decode(entry.read(), backend), entry.file)


def _decoded(source: Checkpoint, backend: str | Backend | None) -> Checkpoint:
    entries = dict(source._entries)
    for name, entry in entries.items():
        if entry.is_quantized:
            entry = _decoded_entry(entry, backend)
            entries[name] = transposed(entry) if selection.is_transposed(source, name) else entry
    metadata = without_config(source.metadata)
    return source._derive(entries, GGUF if source.layout == GGUF else Floats.name, metadata)


def _repacked(source: Checkpoint, requantize: bool, backend: str | Backend | None) -> Checkpoint:
    """The format fits, but whether a tensor's values do shows only when it is read."""
    if source.layout == GGUF:
        return source
    packing = schemes.PACKINGS[source.layout](source)
    entries = dict(source._entries)
    for name, entry in packing.quantized.items():
        entries[name] = _checked(entry, packing, requantize, backend)
    return source._derive(entries, source.layout, source.metadata)


def _checked(
    entry: Entry, packing: Packing, requantize: bool, backend: str | Backend | None
) -> Entry:
    def read() -> QuantizedTensor:
        w = packing.nudged(entry.read()) if requantize else entry.read()
        if not requantize or packing.obstacle(w) is None:
            packing.check(w)
            return w
        params = dict(w.params)
        if isinstance(packing, int4.Int4) and packing.scale_dtype:
            params["scale_dtype"] = packing.scale_dtype
        floats = _decoded_entry(dataclasses.replace(entry, read=lambda: w), backend)
        return quantized(floats, Encoding.of(w.format, params), packing.name, backend).read()

    # The blocks of a requantized tensor no longer share their scales, so they cannot be merged.
    return dataclasses.replace(
        entry, read=read, group_size=None if requantize else entry.group_size
    )
