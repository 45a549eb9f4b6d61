"""The targets' arithmetic, and that the performance pages show the committed results."""

import json
import shutil

import pytest

import report
import targets
from results import PUBLISHED, Results

STALE = "is stale; run python benchmarks/report.py"
SHAPES = ((4096, 4096), (14336, 4096))


def write(folder, name, rows, date="2026-01-02"):
    (folder / f"{name}.json").write_text(json.dumps({"date": date, "rows": rows}))


def kernel(by, format, us, shape=SHAPES[0], work="matmul", **more):
    return {"work": work, "by": by, "format": format, "shape": shape, "m": 1, "us": us, **more}


def layers(by, work, rate, mib):
    return {"by": by, "work": work, "batch": 1, "tokens_per_s": rate, "peak_mib": mib}


def outcome(folder, work, m, against, wanted, *more):
    target = targets.Target(work, m, against, {"cuda": wanted}, *more)
    return targets.outcome(Results(folder), target, "cuda")


def test_the_pages_and_plots_show_the_committed_results():
    results = Results()
    for name in report.PAGES:
        page = (report.DOCS / name).read_text("utf-8")
        assert page == report.filled(page, results), f"{name} {STALE}"
    for name, plot in report.pictures(results).items():
        assert plot.digest in (report.DOCS / name).read_text("utf-8"), f"{name} {STALE}"


@pytest.mark.parametrize(
    ("shapes", "worst", "figure", "missed", "complete"),
    [(2, False, 2, [], True), (2, True, 0.8, ["int4_group"], True), (4, False, 2, [], False)],
)
def test_a_target_is_judged_over_its_shapes(tmp_path, shapes, worst, figure, missed, complete):
    rows = [kernel("Humming", "int4_group", 10, shape) for shape in SHAPES]
    rows += [kernel("cuda", "int4_group", *each) for each in zip((12.5, 2), SHAPES, strict=True)]
    write(tmp_path, "run", rows)
    found = outcome(tmp_path, "matmul", 1, "Humming", 1.15, ("int4_group",), shapes, worst)
    assert found == ({"int4_group": pytest.approx(figure)}, missed, complete)


def test_ggml_is_compared_through_its_ratio_to_cublas(tmp_path):
    rows = [kernel("cuda", "q4_k", 3), kernel("cuBLAS", "bf16", 6.8)]
    write(tmp_path, "run", [*rows, kernel("ggml", "q4_k", 7.8, cublas_us=13.6)])
    assert outcome(tmp_path, "matmul", 1, "ggml", 1).figures == {"q4_k": pytest.approx(1.3)}


def test_the_later_run_counts(tmp_path):
    old = [kernel("Humming", "int4_group", 8), kernel("cuda", "int4_group", 1)]
    write(tmp_path, "z", old, "2026-01-01")
    write(tmp_path, "a", [kernel("cuda", "int4_group", 4)])
    assert outcome(tmp_path, "matmul", 1, "Humming", 1).figures == {"int4_group": pytest.approx(2)}


def test_memory_misses_above_its_target_and_speed_below(tmp_path):
    rows = [layers("bitsandbytes", "qlora", 1000, 200), layers("cuda", "qlora", 1099, 204)]
    write(tmp_path, "decode", rows)
    assert outcome(tmp_path, "transformers", 4096, targets.MORE_MEMORY, 1) == ({"": 2}, [""], True)
    assert not outcome(tmp_path, "transformers", 4096, targets.MORE_MEMORY, 2).missed
    page = report.filled("<!-- report: missed targets -->\n<!-- end -->", Results(tmp_path))
    assert "| **1.09x** (1.10x) | not measured (1.10x) |" in page
    assert "0 are met and 2 are missed" in page


def test_the_pages_are_written_from_a_part_of_the_results(tmp_path):
    run = json.loads((PUBLISHED / "h200-folded.json").read_text())
    write(tmp_path, "folded", run["rows"][::3])
    shutil.copy(PUBLISHED / "h200-llama-cpp-model.json", tmp_path)
    write(tmp_path, "decode", [{"by": "cuda", "work": "decode", "batch": 1, "error": "it failed"}])
    report.main([str(tmp_path)])
    page = (tmp_path / "performance.md").read_text("utf-8")
    assert "| llama.cpp | not measured | not measured | not measured |" in page
    assert "These figures are from 2026-01-02." in page


def test_a_run_may_have_any_name(tmp_path):
    for name, published in (
        ("one", "h200-model"),
        ("two", "h200-decode"),
        ("3", "h200-first-call"),
    ):
        shutil.copy(PUBLISHED / f"{published}.json", tmp_path / f"{name}.json")
    for part in ("model memory", "layers' memory", "first call"):
        page = f"<!-- report: {part} -->\n<!-- end -->"
        assert report.filled(page, Results(tmp_path)) == report.filled(page, Results())


@pytest.mark.parametrize("option", [{"shape": "1B"}, {"prompt": 512}, {"train_tokens": 16}])
def test_a_model_of_another_size_is_not_shown_as_the_usual_one(tmp_path, option):
    run = {"date": "2026-01-02", "rows": [layers("cuda", "qlora", 1, 1)]}
    (tmp_path / "run.json").write_text(json.dumps(run | option))
    with pytest.raises(SystemExit, match=f'"{next(iter(option))}".* the pages describe only'):
        Results(tmp_path)


def test_a_run_needs_its_date(tmp_path):
    (tmp_path / "run.json").write_text('{"rows": []}')
    with pytest.raises(SystemExit, match=r'run\.json has no "date"'):
        Results(tmp_path)
