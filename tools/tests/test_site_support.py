"""The tables of what has run where."""

import json

import pytest

from samebits import spec
from samebits.reference import ReferenceBackend
from samebits_conformance import all_cases, fingerprints
from samebits_conformance.report import source_digest
from samebits_cuda import CudaBackend
from samebits_triton import TritonBackend
from samebits_vulkan import KomputeBackend, VulkanBackend
from tools.site import support

NOW = fingerprints.of(VulkanBackend())


@pytest.fixture
def report(tmp_path):
    """Reads back one report of Vulkan, which is current but for what is changed."""

    def make(**changes):
        content = {
            "backend": "vulkan",
            "date": "2026-01-01",
            "spec_hash": spec.load().digest,
            "kernel_source_hash": source_digest(VulkanBackend()),
            "fingerprints": NOW,
            "device": "AMD Radeon RX 7600 (RADV)",
            "driver": "Mesa",
            "emulated": False,
            "counts": {"passed": 5, "not run": 2},
            "problems": [],
            "by_operation_and_format": {"quantize:nf4": {"passed": 5, "not run": 2}},
        }
        (tmp_path / "run.json").write_text(json.dumps(content | changes))
        return support.read(tmp_path)

    return make


def row(table, first):
    """The other cells of the first row whose first cell starts so."""
    line = next(line for line in table.splitlines() if line.startswith(f"| {first}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.parametrize("kind", [TritonBackend, CudaBackend, VulkanBackend, KomputeBackend])
def test_the_site_has_the_fingerprints_that_a_report_does(kind):
    own = fingerprints.of(object.__new__(kind))
    assert own == fingerprints.by_package()[support.PACKAGES[kind.name]]
    assert own.keys() == {case.subject for case in all_cases().values()}


@pytest.mark.parametrize(
    ("changes", "age"),
    [
        ({}, "current"),
        ({"kernel_source_hash": "0", "spec_hash": "0"}, "current"),
        ({"fingerprints": NOW | {"matmul:nf4": "0"}}, "current"),
        ({"fingerprints": NOW | {"quantize:nf4": "0"}}, "older than quantize"),
        ({"backend": "cuda"}, "older than quantize"),
        ({"backend": "reference"}, "older than quantize"),
        (
            {"backend": "reference", "kernel_source_hash": source_digest(ReferenceBackend())},
            "current",
        ),
    ],
)
def test_a_report_says_what_it_is_older_than(report, changes, age):
    reports = report(**changes)
    assert reports[0].age == age
    assert support.matrix(reports).count("**old**") == (age != "current")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "AMD Radeon RX 7600"),
        ({"emulated": True}, "untested"),
        ({"device": "NVIDIA T4"}, "untested"),
        ({"counts": {"passed": 5, "failed": 1}}, "AMD Radeon RX 7600 (**fails**)"),
        ({"problems": ["it ran nothing"]}, "AMD Radeon RX 7600 (**fails**)"),
    ],
)
def test_hardware_is_untested_unless_a_real_device_ran(report, changes, expected):
    cells = row(support.hardware(report(**changes)), "AMD")
    assert cells == ["not a target", "untested", expected, "untested"]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"passed": 5, "not run": 2}, "5/7"),
        ({"passed": 5, "failed": 1}, "**1 failed**"),
        ({"passed": 1, "unsupported": 4}, "**4 unsupported**"),
        ({"not run": 2}, "untested"),
    ],
)
def test_a_cell_hides_no_failure(report, counts, expected):
    table = support.matrix(report(by_operation_and_format={"quantize:nf4": counts}))
    assert row(table, "[nf4]") == [expected]
    assert row(table, "[fp4]") == ["untested"]


def test_a_report_of_an_unknown_backend_is_refused(report):
    with pytest.raises(ValueError, match=r"run\.json is not a report"):
        report(backend="metal")
