"""What `inspect_checkpoint` found, as data, text, JSON and HTML."""

import collections
import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samebits.errors import printable
from samebits.files.inspect import page

_SHOWN_DIGITS = 16
_WIDEST = 100
"""A longer name juts out of its column, instead of widening every line."""


@dataclass(frozen=True)
class Row:
    name: str
    format: str
    """A format's name, or a plain tensor's dtype."""
    params: Mapping[str, Any]
    shape: tuple[int, ...]
    nbytes: int
    bits_per_weight: float
    digest: str
    """SHA-256 of the planes in the spec's order, so the same in every layout."""
    error: float | None
    """The norm of the difference over the norm of the original; None without an original."""
    max_error: float | None


@dataclass(frozen=True)
class Report:
    path: str | None
    layout: str
    tensors: tuple[Row, ...]

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(sum(math.prod(row.shape) for row in self.tensors), 1)

    def to_text(self) -> str:
        table = self._table()
        widths = [min(max(map(len, column)), _WIDEST) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        return "\n".join([*lines, "", self._summary()])

    def to_json(self) -> str:
        # JSON has no infinity, which is the error of anything against a tensor of zeros.
        rows = [
            {key: "inf" if value == math.inf else value for key, value in row.items()}
            for row in map(dataclasses.asdict, self.tensors)
        ]
        totals = {"nbytes": self.nbytes, "bits_per_weight": self.bits_per_weight}
        found = {"path": self.path, "layout": self.layout, **totals, "tensors": rows}
        return json.dumps(found, indent=2).replace("\x7f", "\\u007f")

    def to_html(self) -> str:
        """One page that needs no script and no network."""
        sizes: collections.Counter[str] = collections.Counter()
        for row in self.tensors:
            sizes[row.format] += row.nbytes
        plots = {
            "Size by format": [
                page.Bar(name, name, size, f"{size:,} bytes") for name, size in sizes.most_common()
            ],
            "Relative error of each changed tensor, largest first": [
                page.Bar(printable(row.name), row.format, row.error, f"{row.error:.3%}")
                for row in sorted(self.tensors, key=lambda row: -(row.error or 0))
                if row.error and math.isfinite(row.error)
            ],
        }
        title = printable(self.path or "Checkpoint")
        return page.render(title, self._summary(), plots, self._table())

    def _summary(self) -> str:
        return (
            f"{self.layout}: {len(self.tensors)} tensors, {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight"
        )

    def _table(self) -> list[list[str]]:
        compared = any(row.error is not None for row in self.tensors)
        table = [
            ["tensor", "format", "shape", "bits", "digest"] + ["error", "max error"] * compared
        ]
        for row in self.tensors:
            block = f"/{row.params['block_size']}" if "block_size" in row.params else ""
            block += "/nested" if row.params.get("nested") else ""
            shape = "x".join(map(str, row.shape)) or "scalar"
            cells = [printable(row.name), row.format + block, shape, f"{row.bits_per_weight:.2f}"]
            errors = ["-", "-"]
            if row.error is not None:
                errors = [f"{row.error:.3%}", f"{row.max_error:.3g}"]
            table.append([*cells, row.digest[:_SHOWN_DIGITS]] + errors * compared)
        return table
