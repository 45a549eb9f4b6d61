from tools import quick


def test_every_pattern_has_tests():
    for checks in quick._BY_FILE.values():
        assert all(any(quick.ROOT.glob(pattern)) for pattern in checks.tests), checks


def test_a_change_gets_the_checks_of_its_own_part():
    assert quick.checks([]) == ((), ())
    assert quick.checks(["tools/tests/test_quick.py"]) == (("tools/tests/test_quick.py",), ())
    assert quick.checks(["packages/core/tests/test_gone.py"]) == ((), ())
    assert quick.checks(["packages/vulkan/src/samebits_vulkan/heap.py"]).suites == ("vulkan",)
    assert quick.checks(["spec/formats/nf4.yaml"]).suites == ("triton", "vulkan", "reference")
    files = quick.checks(["packages/core/src/samebits/files/save.py"])
    assert "packages/core/tests/test_files_gguf.py" in files.tests
    assert not files.suites
