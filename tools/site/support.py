"""What has run where, from the committed reports."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from results import Results, Row
from samebits import spec
from samebits.backend.request import FOLDED_PRODUCTS, FUSED_PRODUCTS
from samebits_conformance import fingerprints
from samebits_conformance.cases import fused
from samebits_conformance.report import folder_digest
from tools.site import ROOT, markup

REPORTS = ROOT / "conformance/reports"
# These have no fingerprints, and their reports age with any change to their source.
ON_HOST = {
    "cpu": ROOT / "packages/cpu/src/samebits_cpu",
    "reference": ROOT / "packages/core/src/samebits/reference",
}
PACKAGES = {
    "cuda": "samebits_cuda",
    "triton": "samebits_triton",
    "vulkan": "samebits_vulkan",
    "kompute": "samebits_vulkan",
}
# The makers whose GPUs each backend is written for, by words that their devices' names have.
_MAKERS = {
    "NVIDIA": ("NVIDIA",),
    "AMD": ("AMD", "Radeon"),
    "Intel": ("Intel",),
    "Apple": ("Apple",),
    "Arm": ("Mali", "Immortalis"),
    "Qualcomm": ("Adreno",),
}
_TARGETS = {"cuda": ["NVIDIA"], "triton": ["NVIDIA", "AMD"], "vulkan": _MAKERS, "kompute": _MAKERS}
# The operation behind each work of the benchmarks that has another name.
_TIMED = {
    "folded": "folded_matmul",
    "formats": "folded_matmul",
    "grouped": "grouped_matmul",
    "host": "matmul",
    "memory": "matmul",
    "model": "nn",
}
_UNTESTED = "untested"
# The fingerprint of a subject that is only ever refused. A report may leave it out.
_NO_LAUNCHES = hashlib.sha256().hexdigest()[:12]


@dataclass(frozen=True)
class Report:
    path: Path
    content: Mapping[str, Any]

    @property
    def link(self) -> str:
        return f"[{self.path.stem}](../{self.path.relative_to(ROOT).as_posix()})"

    @property
    def ran(self) -> bool:
        """The others only say that kernels compiled."""
        return "counts" in self.content

    @property
    def device(self) -> str:
        return self.content["device"].partition(" (")[0]

    @property
    def on_gpu(self) -> bool:
        return self.ran and not self.content["emulated"] and self.content["backend"] in PACKAGES

    @functools.cached_property
    def aged(self) -> list[str]:
        """The subjects, such as `matmul:nf4`, that it has run and that have changed since."""
        content = self.content
        ran = content.get("by_operation_and_format", content.get("fingerprints", {}))
        if (folder := ON_HOST.get(content["backend"])) is None:
            return aged(content["backend"], content.get("fingerprints", {}), ran)
        return [] if content["kernel_source_hash"] == folder_digest(folder) else list(ran)

    @property
    def age(self) -> str:
        return _age(self.aged)


def read(folder: Path = REPORTS) -> list[Report]:
    """Those of GPUs first."""
    reports = [Report(p, json.loads(p.read_text("utf-8"))) for p in sorted(folder.rglob("*.json"))]
    for report in reports:
        if report.content.get("backend") not in (known := [*PACKAGES, *ON_HOST]):
            raise ValueError(f"{report.path} is not a report of one of {', '.join(known)}")
    return sorted(reports, key=lambda report: not report.on_gpu)


def aged(backend: str, then: Mapping[str, str], subjects: Iterable[str]) -> list[str]:
    now = fingerprints.by_package()[PACKAGES[backend]]
    return [s for s in subjects if then.get(s, _NO_LAUNCHES) != now.get(s)]


def _age(subjects: Sequence[str]) -> str:
    operations = dict.fromkeys(
        subject.removeprefix("nn:").partition(":")[0] for subject in subjects
    )
    return f"older than {', '.join(operations)}" if operations else "current"


def hardware(reports: Sequence[Report]) -> str:
    def cell(backend: str, maker: str) -> str:
        if maker not in _TARGETS[backend]:
            return "not a target"
        devices = {
            report.device + ("" if _passed(report.content) else " (**fails**)")
            for report in reports
            if report.on_gpu
            and report.content["backend"] == backend
            and any(word in report.device for word in _MAKERS[maker])
        }
        return ", ".join(sorted(devices)) or _UNTESTED

    rows = ([maker, *(cell(backend, maker) for backend in _TARGETS)] for maker in _MAKERS)
    return markup.table(["GPUs of", *_TARGETS], rows)


def _passed(content: Mapping[str, Any]) -> bool:
    return not content["counts"].get("failed") and not content["problems"]


def runs(reports: Sequence[Report]) -> str:
    rows = (
        [
            report.link,
            f"{report.device}<br><small>{markup.escape(report.content['driver'])}</small>",
            "yes" if report.content["emulated"] else "no",
            "<br>".join(
                [
                    f"{n:,} {kind}".replace(" ", "&nbsp;")
                    for kind, n in report.content["counts"].items()
                ]
                + [f"**{markup.escape(problem)}**" for problem in report.content["problems"]]
            ),
            f"{_stressed(report.age)}<br><small>{report.content['date']}</small>",
        ]
        for report in reports
        if report.ran
    )
    return markup.table(["Report", "Device", "Emulated", "Cases", "State"], rows)


def compilations(reports: Sequence[Report]) -> str:
    rows = (
        [r.link, r.content["target"], r.content["kernels"], _stressed(r.age)]
        for r in reports
        if not r.ran
    )
    return markup.table(["Report", "Target", "Kernels", "State"], rows)


def benchmark() -> str:
    def subject(row: Row) -> str:
        if row["work"] == "attention":
            return "nn:paged_attention" if row["format"].startswith("decode") else "nn:attention"
        operation = _TIMED.get(row["work"], row["work"].split()[0])
        return f"{operation}:{row['format'].split()[0]}"

    rows = []
    for name, run in Results().runs.items():
        for backend in run.get("drivers", ()):
            timed = dict.fromkeys(subject(r) for r in run["rows"] if r["by"].split()[0] == backend)
            then = run.get("fingerprints", {}).get(backend, {})
            rows.append([name, backend, _stressed(_age(aged(backend, then, timed)))])
    return markup.table(["Run", "Backend", "State"], rows)


def _stressed(state: str) -> str:
    return state if state == "current" else f"**{state}**"


def matrix(reports: Sequence[Report]) -> str:
    """The rows come from the spec, so what is newer than a report shows as untested in it."""
    loaded, reports = spec.load(), [report for report in reports if report.ran]
    weights = [name for name, format in loaded.formats.items() if format.matmul]
    subjects = {
        "quantize": [name for name, format in loaded.formats.items() if format.encoder],
        "dequantize": list(loaded.formats),
        "prepare": weights,
        "matmul": weights,
        "fold_activations": ["x"],
    }
    subjects |= {op: [n for n, f in loaded.formats.items() if f.folds] for op in FOLDED_PRODUCTS}
    subjects |= {op: [fused.FORMAT] for op in FUSED_PRODUCTS}
    for each in (each for each in loaded.operations.values() if each.namespace):
        subjects.setdefault(each.namespace, []).append(each.name)
    subjects["model"] = ["tiny"]
    header = ["", *map(_heading, reports)]
    parts = []
    for operation, names in subjects.items():
        folder = "formats" if operation in loaded.operations else "operations"
        rows = (
            [name if name == "x" or operation == "model" else f"[{name}]({folder}/{name}.md)"]
            + [cell(report, f"{operation}:{name}") for report in reports]
            for name in names
        )
        table = markup.table(header, rows)
        parts += [f"### {operation}", f'<div class="matrix" markdown>\n\n{table}\n\n</div>']
    return markup.join(*parts)


def _heading(report: Report) -> str:
    notes = [report.device, *["emulated"] * report.content["emulated"]]
    return f"{report.path.stem}<br><small>{'<br>'.join(notes)}</small>"


def cell(report: Report, key: str) -> str:
    counts = report.content["by_operation_and_format"].get(key, {})
    for status in ("failed", "unsupported"):
        if counts.get(status):
            return f"**{counts[status]} {status}**"
    if not counts.get("passed"):
        return _UNTESTED
    return f"{counts['passed']}/{sum(counts.values())}" + " **old**" * (key in report.aged)
