"""The targets' arithmetic, and that the performance page shows the committed results."""

import json
from pathlib import Path

import pytest

import report
import targets
from results import PUBLISHED, Results

ROOT = Path(__file__).parents[2]


def outcome(tmp_path, *times):
    """Of the one target that these (by, format, shape, m, us) are figures for."""
    keys = ("by", "format", "shape", "m", "us")
    rows = [{"work": "matmul", **dict(zip(keys, each, strict=True))} for each in times]
    (tmp_path / "results.json").write_text(json.dumps({"device": "H200", "rows": rows}))
    (found,) = targets.outcomes(Results(tmp_path / "results.json"))
    return found.reached, found.met


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ((10, 2.5), ("2.00x (1.00 to 4.00)", True)),
        ((12.5, 2), ("2.00x (0.80 to 5.00)", False)),
        ((9, 9), ("1.11x (1.11 to 1.11)", False)),
    ],
)
def test_a_target_needs_its_mean_and_its_floor(tmp_path, ours, expected):
    shapes = ((4096, 4096), (14336, 4096))
    times = [("cuda", "int4_group", shape, 1, us) for shape, us in zip(shapes, ours, strict=True)]
    times += [("Humming", "int4_group", shape, 1, 10) for shape in shapes]
    assert outcome(tmp_path, *times) == expected


def test_ggml_is_compared_through_its_ratio_to_cublas(tmp_path):
    # cuBLAS takes half its recorded 13.6, so ggml would take half of 7.8.
    times = ("cuda", "q4_k", (4096, 4096), 1, 3), ("cuBLAS", "bf16", (4096, 4096), 1, 6.8)
    assert outcome(tmp_path, *times) == ("1.30x (1.30 to 1.30)", True)


def test_the_page_has_the_tables_of_the_committed_results():
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    expected = report.tables(Results(*PUBLISHED))
    assert page.partition(report.MARKER)[2] == f"\n\n{expected}"
