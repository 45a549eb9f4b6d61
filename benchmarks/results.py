"""Reads a folder of results, in which each file is one run, and compares their rows."""

import datetime
import json
import statistics
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Shape = tuple[int, int]

PUBLISHED = Path(__file__).with_name("results")
BACKENDS = {"cuda": "CUDA", "triton": "Triton", "vulkan": "Vulkan"}
ON_MMA = "cuda on mma.sync"
"""The CUDA backend, forced to run as it does on cards other than Hopper."""
FOLDED_FORMATS = ("int4_group", "nf4", "nf4 nested", "mxfp4", "q4_k", "q6_k", "fp8_block")
OTHER_FORMATS = (
    *("q5_1", "q2_k", "q3_k", "iq4_nl", "iq4_xs", "nvfp4", "fp8_channel", "int8_channel"),
    "int4_group symmetric",
)
"""Folded too, but measured at fewer sizes."""
FOLDED_PEERS = {"Humming": "int4_group", "bitsandbytes": "nf4"}
LONG_PROMPT = 4096
"""The tokens of a whole model's prompt, and of a training step."""
SHORT_PROMPT, DECODED = 128, 128
"""The tokens of a sequence before it decodes, and those that it decodes."""

_KEYS = ("work", "by", "format", "shape", "m")
# The pages describe only whole models that ran with these options.
_OPTIONS = {"shape": "8B", "prompt": LONG_PROMPT, "train_tokens": LONG_PROMPT, "decoded": DECODED}
_CACHE_MIB = 98 / 1024  # For each token of that model.


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def name_of(by: str) -> str:
    first, space, rest = by.partition(" ")
    return BACKENDS.get(first, first) + space + rest


def step_name(work: str, m: int) -> str:
    """What a whole model does with so many tokens at once."""
    if m != LONG_PROMPT:
        return f"Decoding, batch {m}"
    return f"{'Prompt of' if work == 'generate' else 'QLoRA step on'} {m:,} tokens"


def _uniform(row: Row) -> Row:
    """Gives every row all of `_KEYS`, where `m` is the tokens at once, and a `speed`."""
    if "batch" not in row:  # Only a whole model has one.
        speed = 1 / row["us"] if "us" in row else None
        return {"m": None} | row | {"shape": tuple(row["shape"]), "speed": speed}
    decodes = row["work"] == "decode"
    row = row | {"format": "", "shape": (), "m": row["batch"] if decodes else LONG_PROMPT}
    if "tokens_per_second" not in row:  # decode.py spells it otherwise than model.py.
        return row | {"work": "transformers", "speed": row.get("tokens_per_s")}
    if "running_mib" in row:  # The prompt runs first, and the cache never shrinks.
        cache = _CACHE_MIB * max(LONG_PROMPT, (SHORT_PROMPT + DECODED) * row["batch"])
        row["working_mib"] = row["running_mib"] - row["loaded_mib"] - cache
    return row | {"work": "generate", "speed": row["tokens_per_second"]}


def _check_options(path: Path, run: Row) -> None:
    for key, usual in _OPTIONS.items():
        if run.get(key, usual) != usual:
            raise SystemExit(f'{path} has "{key}": {run[key]}, and the pages describe only {usual}')


class Results:
    """Where two runs have measured the same thing, the later one counts."""

    def __init__(self, folder: Path = PUBLISHED) -> None:
        paths = sorted(path for path in folder.glob("*.json") if not path.stem.endswith("cpu"))
        self.runs: dict[str, Row] = {p.stem: json.loads(p.read_text("utf-8")) for p in paths}
        if not self.runs:
            raise SystemExit(f"{folder} has no results")
        if undated := [name for name, run in self.runs.items() if "date" not in run]:
            raise SystemExit(f'{folder / undated[0]}.json has no "date"')
        self._rows: dict[tuple[Any, ...], Row] = {}
        for name, run in sorted(self.runs.items(), key=lambda each: each[1]["date"]):
            if any("batch" in row for row in run["rows"]):
                _check_options(folder / f"{name}.json", run)
            rows = [_uniform(row) for row in run["rows"] if "work" in row]
            copy = next((row["bytes"] / row["us"] for row in rows if row["work"] == "copy"), None)
            for row in rows:
                self._rows[tuple(row[key] for key in _KEYS)] = row | {"run": name, "copy": copy}

    def rows(self, work: str, **wanted: Any) -> list[Row]:
        found = (row for key, row in self._rows.items() if key[0] == work)
        return [row for row in found if wanted.items() <= row.items()]

    def distinct(self, work: str, key: str, **wanted: Any) -> list[Any]:
        return list(dict.fromkeys(row[key] for row in self.rows(work, **wanted)))

    def contenders(self, work: str) -> list[str]:
        """Ours first."""
        names = self.distinct(work, "by")
        return sorted(names, key=lambda by: (by.split()[0] not in BACKENDS, by.lower()))

    def beside(self, row: Row, **changes: Any) -> Row:
        """The row that differs from this one only so, or an empty one."""
        return self._rows.get(tuple(changes.get(key, row[key]) for key in _KEYS), {})

    def ratio(self, row: Row, peer: str) -> float | None:
        """How many times as fast as the peer the row is, if both were measured."""
        theirs = self._speed_of(peer, row)
        return row["speed"] / theirs if theirs and row["speed"] else None

    def mean_ratio(self, work: str, peer: str, **wanted: Any) -> float | None:
        """Over the shapes."""
        ratios = [r for row in self.rows(work, **wanted) if (r := self.ratio(row, peer))]
        return statistics.geometric_mean(ratios) if ratios else None

    def _speed_of(self, peer: str, row: Row) -> float | None:
        match peer:
            case "a copy":
                return row["copy"] and row["copy"] / row["bytes"]
            case "the faster peer":
                return max(self._speed_of(by, row) or 0 for by in ("cuDNN", "FlashAttention-2"))
            case "ggml":  # It ran on another day, so cuBLAS is the yardstick of both runs.
                then, now = self.beside(row, by=peer), self._speed_of("cuBLAS", row)
                return now * then["cublas_us"] / then["us"] if then and now else None
            case "q8_0":
                found = self.beside(row, format=peer)
            case "llama.cpp":
                api = "Vulkan" if row["by"] == "vulkan" else "CUDA"
                found = self.beside(row, by=f"llama.cpp on {api}")
            case _:
                found = self.beside(row, by=peer) or self.beside(row, by=peer, format="bf16")
        return found.get("speed")
