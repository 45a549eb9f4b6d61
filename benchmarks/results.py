"""The rows that bench.py wrote, and the ceilings that they are held against."""

import json
from pathlib import Path
from typing import Any

BACKENDS = {"triton": "Triton", "cuda": "CUDA", "vulkan": "Vulkan"}
ON_MMA = "cuda on mma.sync"
"""The CUDA backend, forced to run as it does on cards other than Hopper."""
FOLDED_FORMATS = ("int4_group", "nf4", "nf4 nested", "mxfp4", "q4_k", "q6_k", "fp8_block")
OTHER_FORMATS = (
    *("q8_0", "q5_1", "q2_k", "q3_k", "iq4_nl", "iq4_xs", "nvfp4", "fp8_channel", "int8_channel"),
)
"""Folded too, but measured on one shape."""
Row = dict[str, Any]
Shape = tuple[int, int]

DENSE_INT8_TOPS = {"H100": 1979, "H200": 1979}
"""By NVIDIA's datasheets, for the SXM cards."""

_FOLDER = Path(__file__).with_name("results")
PUBLISHED = tuple(_FOLDER / f"h200{part}.json" for part in ("", "-folded", "-operations"))
"""Those of docs/performance.md."""


class Results:
    def __init__(self, *paths: Path) -> None:
        """Of one card. Each file is one run, and the first gives the header."""
        runs = [json.loads(path.read_text("utf-8")) for path in paths]
        self._rows: list[Row] = []
        for run in runs:
            rows = run.pop("rows")
            rate = next((r["bytes"] / r["us"] for r in rows if r["work"] == "copy"), float("nan"))
            self._rows += [row | {"shape": tuple(row["shape"]), "copy": rate} for row in rows]
        self.header: dict[str, Any] = runs[0]

    def rows(self, work: str, **wanted: Any) -> list[Row]:
        wanted["work"] = work
        return [row for row in self._rows if all(row.get(k) == v for k, v in wanted.items())]

    def distinct(self, work: str, *keys: str, **wanted: Any) -> list[Any]:
        """In the order of the run. With several keys, tuples of them."""
        found = (tuple(row[key] for key in keys) for row in self.rows(work, **wanted))
        return [each if len(keys) > 1 else each[0] for each in dict.fromkeys(found)]

    def matmul_us(
        self, by: str, format: str, shape: Shape, m: int, work: str = "matmul"
    ) -> float | None:
        rows = self.rows(work, by=by, format=format, shape=shape, m=m)
        return rows[0]["us"] if rows else None

    @property
    def copy_bytes_per_us(self) -> float | None:
        return next((row["bytes"] / row["us"] for row in self.rows("copy")), None)

    def share_of_copy(self, row: Row) -> float:
        """Of its own run's."""
        return row["bytes"] / row["us"] / row["copy"]

    @property
    def int8_tops(self) -> int | None:
        return next(
            (tops for card, tops in DENSE_INT8_TOPS.items() if card in self.header["device"]), None
        )
