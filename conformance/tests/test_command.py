"""The `samebits-conformance` command, as an outsider uses it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits import spec
from samebits.arrays import dtypes
from samebits.ops.folded import integer_sums
from samebits_conformance import cli, digests, rules
from samebits_conformance.cases import all_cases

ROOT = Path(__file__).parents[2]


def command(*arguments, path=(), root=ROOT):
    sources = [*path, *root.glob("packages/*/src"), ROOT / "conformance/src"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sources))}
    line = [sys.executable, "-m", "samebits_conformance", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=environment)


@pytest.fixture
def site(tmp_path):
    """A folder outside the repository, where a package has registered three backends."""
    shutil.copy(Path(__file__).with_name("outsider.py"), tmp_path)
    (tmp_path / "others.py").write_text(
        "import outsider\nclass Idle(outsider.Outsider):\n    supports = lambda *_: False\n"
    )
    info = tmp_path / "outsider-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outsider\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[samebits.backends]\noutsider = outsider:Outsider\nidle = others:Idle\ngone = gone:Gone\n"
    )
    return tmp_path


def test_an_outside_backend_passes_the_subset_that_it_supports(site):
    result = command("--backend", "outsider", "--report", site / "report.json", path=[site])
    assert result.returncode == 0, result.stdout
    report = json.loads((site / "report.json").read_text())
    assert report["by_operation_and_format"]["dequantize:q8_0"]["passed"] > 20
    assert "unsupported" not in report["by_operation_and_format"]["dequantize:q8_0"]
    assert "passed" not in report["by_operation_and_format"]["quantize:nf4"]
    assert "nf4.codes" in report["rules_not_checked"]
    assert (report["device"], report["emulated"]) == ("a stranger's CPU", False)
    assert report["spec_hash"] == spec.load().digest
    assert len(report["kernel_source_hash"]) == 64


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--backend", "outsider", "--complete", "quantize:nf4:ties*"], 1, "UNSUPPORTED"),
        (["--backend", "idle", "*:q8_0:*"], 1, "ran none of the selected cases"),
        (["--backend", "gone"], 2, "backend gone failed to load"),
        (["--backend", "absent"], 2, "backend is 'absent'"),
        (["--backend", "outsider:Outsider", "--gpu"], 2, "--gpu was given"),
        (["--backend", "reference", "--shard", "9/9", "cast:*u8:known:0"], 2, "holds no case"),
        (["--backend", "reference", "quantize:nf5:*"], 2, "no case matches"),
    ],
)
def test_what_could_not_run_is_never_a_pass(site, arguments, code, message):
    result = command(*arguments, path=[site])
    assert result.returncode == code
    assert message in result.stdout + result.stderr


@pytest.fixture
def checkout(tmp_path):
    for folder in ("spec", "packages/core/src", "packages/triton/src"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def test_a_typo_in_the_spec_fails_although_reference_and_kernels_agree(checkout):
    path = checkout / "spec/formats/nf4.yaml"
    path.write_text(path.read_text().replace("0x3e5067e0", "0x3e5067e1"))
    result = command("--backend", "reference", "quantize:nf4:ties:*", root=checkout)
    assert result.returncode == 1
    assert "the spec or the reference has moved" in result.stdout
    assert "rules: arithmetic.steps, nf4.codes" in result.stdout


def test_a_rule_without_a_case_fails_the_run(checkout):
    with (checkout / "spec/formats/nf4.yaml").open("a") as file:
        file.write('  nf4.novel: {text: Something new., cases: ["quantize:nf4:novel:*"]}\n')
    result = command("--backend", "reference", "quantize:nf4:ties:*", root=checkout)
    assert result.returncode == 1
    assert "rule nf4.novel has no case" in result.stdout


def test_a_new_format_of_a_known_family_is_one_file(checkout):
    """Symmetric 4-bit-range codes in blocks of 64, stored before a bf16 scale."""
    text = (checkout / "spec/formats/q8_0.yaml").read_text()
    for old, new in {
        "q8_0": "novel",
        "size: 32": "size: 64",
        "elements: 32, bytes: 34": "elements: 64, bytes: 66",
        "float16": "bfloat16",
        "byte: 0, count: 1": "byte: 64, count: 1",
        "byte: 2, count: 32": "byte: 0, count: 64",
        "limit: 127": "limit: 7",
    }.items():
        text = text.replace(old, new)
    (checkout / "spec/formats/novel.yaml").write_text(text)
    shutil.copytree(ROOT / "conformance/src", checkout / "suite")
    arguments = {"path": [checkout / "suite"], "root": checkout}
    chosen = ["*:novel:ties:*", "*:novel:codes:*", "*:novel:random:seed=0"]
    assert "no frozen digest" in command("--backend", "reference", *chosen, **arguments).stdout
    assert command("--freeze", **arguments).returncode == 0
    result = command("--backend", "triton", "--complete", *chosen, **arguments)
    assert result.returncode == 0, result.stdout
    assert "10 passed" in result.stdout


def test_shards_share_out_all_cases(capsys):
    for shard in ("1/3", "2/3", "3/3"):
        assert cli.main(["--list", "--shard", shard]) == 0
    assert sorted(capsys.readouterr().out.split()) == sorted(all_cases())


@pytest.mark.parametrize("percent", [0, 5])
def test_a_sample_checks_every_rule_and_subject_that_the_whole_suite_does(percent, capsys):
    assert cli.main(["--list", "--sample", str(percent)]) == 0
    sample = [all_cases()[name] for name in capsys.readouterr().out.split()]
    assert len(sample) < len(all_cases()) / 8

    def checked(cases):
        here = [case for case in cases if not case.needs_gpu]
        return {each for case in here for each in (case.subject, *rules.rules_of(case.name))}

    assert checked(sample) == checked(all_cases().values())


def test_an_update_gives_the_report_of_one_run(tmp_path):
    def run(*arguments):
        assert cli.main(["--backend", "reference", "--report", str(path), *arguments]) == 0
        return json.loads(path.read_text()) | {"date": None, "fingerprints": None}

    path = tmp_path / "report.json"
    whole = run("cast:compact_to_u4:*", "cast:transpose_u4:*")
    run("cast:compact_to_u4:*")
    assert run("cast:transpose_u4:*", "--update", str(path)) == whole
    path.write_text(json.dumps(whole | {"device": "another"}))
    assert (
        cli.main(
            [
                "--backend",
                "reference",
                "--report",
                str(path),
                "--update",
                str(path),
                "nn:add:known:*",
            ]
        )
        == 2
    )


def test_freezing_never_changes_a_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "FILE", tmp_path / "digests.txt")
    digests.FILE.write_text("1111 old\n")
    digests.frozen.cache_clear()
    try:
        assert digests.freeze({"old": "2222", "new": "3333"}) == 1
        assert digests.frozen() == {"new": "3333", "old": "1111"}
    finally:
        digests.frozen.cache_clear()


def test_every_rule_has_a_case_and_every_case_a_rule():
    assert rules.uncovered(spec.load(), all_cases()) == []
    assert [name for name in all_cases() if not rules.rules_of(name)] == []


@pytest.mark.parametrize("name", ["outsider:Planning", "outsider:Outsider"])
def test_a_backend_of_either_version_passes_what_it_supports(name, site):
    result = command("--backend", name, "--complete", "dequantize:q8_0:*", path=[site])
    assert result.returncode == 0, result.stdout


def test_an_export_holds_all_that_another_language_needs(tmp_path, capsys):
    folder = tmp_path / "vectors"
    assert cli.main(["--export", str(folder), "*:int4_group:*"]) == 0
    cases = json.loads((folder / "index.json").read_text())["cases"]
    products = {"matmul", "slice_sums", "folded_matmul", "folded_sums", "grouped_matmul"}
    products |= {"normed_matmul", "gated_matmul"}
    assert {case["op"] for case in cases} == {"quantize", "dequantize", *products}

    def read(entry):
        element = dtypes.numpy_dtype(entry["dtype"])
        return np.fromfile(folder / entry["file"], element).reshape(entry["shape"])

    for case in (case for case in cases if "w.codes" in case["inputs"] and "x" in case["inputs"]):
        given = {name: read(entry) for name, entry in case["inputs"].items()}
        planes = {name[2:]: array for name, array in given.items() if name.startswith("w.")}
        w = sb.QuantizedTensor.from_planes(case["format"], case["shape"], planes, **case["params"])
        expected = read(case["expected"]["out"])
        if case["op"] not in ("matmul", "slice_sums"):
            w = sb.prepare(w, fold=True, check_outliers=False)
        if case["op"] == "normed_matmul":
            total = sb.nn.add(given["x"], given["change"])
            given["x"] = sb.nn.rms_norm(total, given["weight"], **case["attributes"])
        elif case["op"] == "gated_matmul":
            given["x"] = sb.nn.silu_mul(given["x"], given["up"])
        if case["op"] == "folded_sums":
            y = integer_sums(given["x"], w)
        elif case["op"] == "grouped_matmul":
            y = sb.grouped_matmul(
                given["x"], w, given["experts"], given.get("bias"), dtype=expected.dtype
            )
        elif case["op"] == "slice_sums":
            slices = range(case["slices"][0], case["slices"][-1] + 1)
            y = sb.slice_sums(given["x"], w, k=case["k"], slices=slices)
        else:
            y = sb.matmul(given["x"], w, given.get("bias"), dtype=expected.dtype)
        assert y.tobytes() == expected.tobytes()

    assert cli.main(["--export", str(folder), "*:int4_group:*"]) == 2
    assert "not an empty folder" in capsys.readouterr().err


def test_an_export_says_what_it_left_out(tmp_path, capsys):
    families = "cancelling:shape=3x*", "round_trip:shape=32x*", "refused:*"
    patterns = [f"folded_matmul:q4_1:{each}" for each in families]
    assert cli.main(["--export", str(tmp_path), *patterns, "folded_matmul:nf4:stream:*"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"wrote 1 cases to {tmp_path}",
        "left out 6 of the 7 selected:",
        "  cases that need a GPU: 4",
        "  cases that test a round trip through prepare: 1",
        "  cases that test a refusal of bad input: 1",
    ]
