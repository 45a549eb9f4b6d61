"""Markdown from values."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from samebits.arrays import HostArray

_BYTES_PER_LINE = 16


def escape(text: str) -> str:
    """The spec's prose is plain text, in which * multiplies and |x| is a magnitude."""
    return re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", text).replace("<", "&lt;")


def join(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def section(title: str, *parts: str) -> str:
    """Nothing, if it has no content."""
    return join(f"## {title}", *parts) if any(parts) else ""


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Nothing, if it has no rows."""
    if not (rows := list(rows)):
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def fenced(text: str, language: str = "text") -> str:
    """The fence is longer than any inside the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def names(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def number(value: np.generic) -> str:
    """The shortest decimal that reads back as the same f32."""
    return str(value if isinstance(value, np.integer) else value.astype(np.float32))


def hex_dump(array: HostArray) -> str:
    data = array.tobytes()
    starts = range(0, len(data), _BYTES_PER_LINE)
    return "\n".join(f"{at:>4}:  {data[at : at + _BYTES_PER_LINE].hex(' ')}" for at in starts)
