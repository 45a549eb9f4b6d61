"""Packs a text with a language model and a range coder, on any backend, to unpack on any other.

The decoder must see exactly the probabilities that the encoder saw. After one differing bit, the
rest of the text is noise. Here the encoder reads a window at once, and the decoder token by token.
"""

import argparse
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import constriction
import numpy as np

import samebits as sb

_HEADER = struct.Struct("<II")  # The number of tokens, and the text's CRC-32.
_WINDOW, _START = 1024, 0


def _distribution(logits: Any) -> Any:
    """NumPy's exp differs between CPUs, so this takes 2^z from steps that IEEE 754 defines."""
    z = np.maximum((logits - logits.max()) * np.float32(1.442695), -40)
    whole = np.floor(z)
    rest = z - whole
    weights = np.ldexp(1 + rest * (0.657 + 0.343 * rest), whole.astype(np.int32))
    return constriction.stream.model.Categorical(weights.astype(np.float64), perfect=False)


def pack(model: sb.Model, data: bytes) -> bytes:
    ids = model.tokenizer.encode(text := data.decode(), add_special_tokens=False).ids
    if model.tokenizer.decode(ids, skip_special_tokens=False) != text:
        raise ValueError("the model's tokenizer would change this text")
    coder, size = constriction.stream.queue.RangeEncoder(), min(_WINDOW, model.context)
    for window in (ids[first : first + size] for first in range(0, len(ids), size)):
        for token, logits in zip(window, model.logits([_START, *window[:-1]]), strict=True):
            coder.encode(token, _distribution(logits))
    return _HEADER.pack(len(ids), zlib.crc32(data)) + coder.get_compressed().astype("<u4").tobytes()


def unpack(model: sb.Model, packed: bytes) -> bytes:
    count, checksum = _HEADER.unpack_from(packed)
    words = np.frombuffer(packed, "<u4", offset=_HEADER.size).astype(np.uint32)
    coder, size = constriction.stream.queue.RangeDecoder(words), min(_WINDOW, model.context)
    ids: list[int] = []
    while len(ids) < count:
        sequence, token = model.sequence(), _START
        for _ in range(min(size, count - len(ids))):
            ids.append(token := int(coder.decode(_distribution(sequence.feed([token])[0]))))
    data = model.tokenizer.decode(ids, skip_special_tokens=False).encode()
    if zlib.crc32(data) != checksum:
        raise ValueError("it is damaged, or another model packed it")
    return data


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("action", choices=("pack", "unpack"))
    add("input", type=Path)
    add("output", type=Path, help="it must not exist")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--format", help="for a float model (default: q4_k_m)")
    add("--backend", help="by default, the fastest")
    options = parser.parse_args(arguments)
    try:
        if options.output.exists():
            raise ValueError(f"{options.output} exists")
        data, is_gguf = options.input.read_bytes(), options.model.endswith(".gguf")
        format = options.format or (None if is_gguf else "q4_k_m")
        model = sb.Model.load(options.model, format, options.backend)
        made = (pack if options.action == "pack" else unpack)(model, data)
        options.output.write_bytes(made)
    # The coder raises AssertionError for data that no encoder could have written.
    except (OSError, ValueError, AssertionError, struct.error, sb.Error) as error:
        raise SystemExit(f"Cannot {options.action} {options.input}: {error}") from None
    usual = len(zlib.compress(data if options.action == "pack" else made, 9))
    print(f"{len(data)} bytes to {len(made)} on {model.backend}; zlib packs the text in {usual}")


if __name__ == "__main__":
    main()
