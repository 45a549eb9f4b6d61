"""Quantizes a float checkpoint, each tensor when it is read."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from samebits import spec
from samebits.backend import Backend
from samebits.errors import ArgumentError, FileError
from samebits.files import chunks, consistency, jsons, schemes, selection
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.folders.settings import without_config
from samebits.files.gguf import mix, naming
from samebits.files.loaders import limits
from samebits.files.schemes import GGUF, int4
from samebits.files.schemes.gptq import Gptq, lift_zero_points
from samebits.formats.encoding import Encoding
from samebits.ops.tensor import QuantizedTensor


def quantize_checkpoint(
    checkpoint: Mapping[str, Any],
    format: str,
    *,
    layout: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    backend: str | Backend | None = None,
    **params: Any,
) -> Checkpoint:
    """A float checkpoint with its weight matrices quantized, each when it is looked up or saved.

    `format` may also be a mix of llama.cpp's, such as "q4_k_m". `include` and `exclude` are shell
    patterns that narrow the choice of tensors. Without `include`, layers that transformers could
    not load stay float. `params` are the format's, such as `block_size`.
    """
    source = schemes.as_checkpoint(checkpoint)
    if layout is None and source.layout == GGUF and jsons.word(format) in schemes.formats(GGUF):
        layout = GGUF
    format, layout = resolve(format, layout)
    for name, entry in source._entries.items():
        if entry.is_quantized:
            cause = f"it is {entry.format} already; convert --requantize quantizes it again"
            raise FileError(entry.file, name, cause)
    consistency.check_config(source)
    source = naming.for_layout(source, layout)
    names = selection.select(source, format, layout, include, exclude)
    if not include:
        source, names = limits.loadable(source, names, format, layout)
    return quantize_names(source, names, format, layout, backend, params)


def resolve(format: str, layout: str | None) -> tuple[str, str]:
    """Checks a caller's format and layout, and finds the default layout."""
    format, layout = jsons.word(format), None if layout is None else schemes.find(layout)
    homes: dict[str, str] = {}
    for home in schemes.NAMES if layout is None else [layout]:
        names = [name for name in schemes.formats(home) if spec.load().formats[name].encoder]
        for name in names + [*mix.MIXES] * ("q4_k" in names):
            homes.setdefault(name, home)
    if format not in homes:
        holder = "checkpoints" if layout is None else f"the layout {layout}"
        raise ArgumentError(
            f"format is {format!r}; for {holder}, samebits encodes {', '.join(homes) or 'none'}"
        )
    return format, layout or schemes.holding(format) or homes[format]


def quantize_names(
    source: Checkpoint,
    names: Sequence[str],
    format: str,
    layout: str,
    backend: str | Backend | None,
    params: Mapping[str, Any],
) -> Checkpoint:
    chunks.check_backend(backend)
    entries, metadata = dict(source._entries), source.metadata
    for name in names:
        if selection.is_transposed(source, name):
            entries[name] = transposed(entries[name])
    encodings = choose(source._derive(entries, layout, metadata), names, format, params)
    metadata = mix.stamp(metadata, format) if layout == GGUF else metadata
    for name, entry in entries.items():
        if name in encodings:
            entries[name] = quantized(entry, encodings[name], layout, backend)
        elif entry.is_float:
            entries[name] = _without_nan(entry)
    return source._derive(entries, layout, without_config(metadata))


def choose(
    target: Checkpoint, names: Sequence[str], format: str, params: Mapping[str, Any]
) -> dict[str, Encoding]:
    """The encoding of each named tensor that the format can hold in the checkpoint's layout."""
    if target.layout == GGUF:
        encodings = mix.choose(target, names, format, params)
    else:
        chosen = [target._entries[name] for name in names]
        defaults = _int4_defaults(chosen, target.layout) if format == int4.FORMAT else {}
        if format == int4.FORMAT and limits.needs_symmetry(target, names):
            defaults["symmetric"] = True
        encoding = Encoding.of(format, {**defaults, **params})
        unit = encoding.block_elems if encoding.format.blocks.tail == "refused" else None
        fitting = (name for name in names if target._entries[name].shape[-1] % (unit or 1) == 0)
        encodings = dict.fromkeys(fitting, encoding)
    if not encodings:
        raise FileError(target._path, None, f"no tensor is left that {format} could hold")
    return encodings


def _int4_defaults(entries: Sequence[Entry], layout: str) -> dict[str, Any]:
    """Whole groups, and scales that a loader's cast to the model's dtype will not round."""
    in_bfloat16 = all(entry.dtype == "bfloat16" for entry in entries)
    return {
        "block_size": int4.fitting_block(entry.shape[-1] for entry in entries),
        "scale_dtype": "bfloat16" if in_bfloat16 and layout == "compressed-tensors" else None,
    }


def transposed(entry: Entry) -> Entry:
    """Transposes each matrix of a tensor. A vector is left as it is."""
    if len(entry.shape) < 2:
        return entry
    *leading, rows, columns = entry.shape
    shape = (*leading, columns, rows)
    return dataclasses.replace(entry, shape=shape, read=lambda: entry.read().swapaxes(-1, -2))


def quantized(
    entry: Entry, encoding: Encoding, layout: str, backend: str | Backend | None
) -> Entry:
    def read() -> QuantizedTensor:
        w = chunks.encode(entry.read(), encoding, backend)
        if layout == Gptq.name:
            return lift_zero_points(w)
        return w if layout == GGUF else schemes.PACKINGS[layout].nudged(w)

    return Entry(entry.shape, entry.dtype, read, entry.file, encoding)


def _without_nan(entry: Entry) -> Entry:
    return dataclasses.replace(entry, read=lambda: chunks.check_no_nan(entry.read()))
