"""Measures each tensor of a checkpoint, and its error against an original."""

import hashlib
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits.arrays import HostArray
from samebits.backend import Backend
from samebits.errors import ArgumentError, FileError
from samebits.files import chunks, schemes, selection
from samebits.files.checkpoint import Checkpoint, Progress, Tensor
from samebits.files.faults import blame
from samebits.files.gguf import naming
from samebits.files.inspect.report import Report, Row
from samebits.files.stored import raw_bytes
from samebits.ops.tensor import QuantizedTensor


def inspect_checkpoint(
    checkpoint: Mapping[str, Any],
    against: Mapping[str, Any] | None = None,
    *,
    backend: str | Backend | None = None,
    progress: Progress | None = None,
) -> Report:
    """Each tensor's format, size and digest, and its error against the tensor of the same name."""
    chunks.check_backend(backend)
    source = schemes.as_checkpoint(checkpoint)
    original = None if against is None else schemes.as_checkpoint(against)
    if original is not None and not original.keys() & source.keys():
        original = naming.for_layout(original, source.layout)
        if not original.keys() & source.keys():
            cause = f"none of its tensors has a namesake in {source._path or 'the checkpoint'}"
            raise FileError(original._path, None, cause)
    if original is not None and (absent := [name for name in original if name not in source]):
        warnings.warn(
            f"the checkpoint lacks {len(absent)} of the original's tensors, such as {absent[0]}",
            stacklevel=2,
        )
    rows = []
    for name in source._names(progress):
        with blame(source._entries[name].file, name):
            rows.append(_row(source, original, name, backend))
    return Report(None if source._path is None else str(source._path), source.layout, tuple(rows))


def _row(
    source: Checkpoint, original: Checkpoint | None, name: str, backend: str | Backend | None
) -> Row:
    entry, expected = source._entries[name], None
    if original is not None and name in original:
        with blame(original._entries[name].file, name):
            expected = _expected(source, original, name, backend)
    tensor, digest = source._stored(name), hashlib.sha256()
    for plane in tensor.planes.values() if isinstance(tensor, QuantizedTensor) else [tensor]:
        digest.update(raw_bytes(plane))
    if expected is not None and entry.foreign is not None:
        tensor = source[name]
    error, largest = (None, None) if expected is None else _errors(tensor, expected, backend)
    # The bytes do not say which rule chose their scales.
    params = entry.encoding.params if entry.encoding else {}
    params = {key: value for key, value in params.items() if key != "scale_rule"}
    return Row(
        name=name,
        format=entry.format,
        params=params,
        shape=entry.shape,
        nbytes=entry.nbytes,
        bits_per_weight=8 * entry.nbytes / entry.elems if entry.elems else 0.0,
        digest=digest.hexdigest(),
        error=error,
        max_error=largest,
    )


def _expected(
    source: Checkpoint, original: Checkpoint, name: str, backend: str | Backend | None
) -> HostArray:
    """The original's values, flat and in the order of the source's."""
    entry = source._entries[name]
    expected = chunks.check_no_nan(chunks.decode(original[name], backend))
    one_is_float = (entry.encoding is None) != (original._entries[name].encoding is None)
    # A lone file has no config to say what model it is from.
    is_transposed = any(selection.is_transposed(side, name) for side in (source, original))
    if one_is_float and is_transposed and expected.ndim > 1:
        expected = expected.swapaxes(-1, -2)
    if expected.shape != entry.shape:
        raise ArgumentError(f"it has shape {expected.shape}; expected {entry.shape}")
    return expected.reshape(-1)


def _errors(
    tensor: Tensor, expected: HostArray, backend: str | Backend | None
) -> tuple[float, float]:
    """The norm of the difference over that of the original, and the largest difference."""
    noise = signal = largest = 0.0
    for chunk, values in chunks.values(tensor, backend):
        got, wanted = values.astype(np.float64), expected[chunk].astype(np.float64)
        if not (finite := np.isfinite(got) & np.isfinite(wanted)).all():
            # Masks are saved with infinities, which are no error where both sides have them.
            if (bad := ~np.isfinite(got) & (got != wanted)).any():
                raise chunks.bad_value(bad, got, chunk, tensor.shape)
            if (got != wanted)[~finite].any():
                return math.inf, math.inf
            got, wanted = got[finite], wanted[finite]
        difference = np.abs(got - wanted)
        noise += float(np.square(difference).sum())
        signal += float(np.square(wanted).sum())
        largest = max(largest, float(difference.max(initial=0)))
    return math.sqrt(noise / signal) if signal else math.inf if noise else 0.0, largest
