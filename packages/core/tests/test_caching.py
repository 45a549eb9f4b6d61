"""What is made once, in a process and on disk."""

import concurrent.futures
import os
from unittest import mock

import pytest

from samebits import caching


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE_DIR", str(tmp_path))
    return tmp_path / "cuda"


def test_an_entry_is_built_once():
    build = mock.Mock(return_value=b"cubin")
    assert [caching.stored("cuda", "key", build), caching.stored("cuda", "key", build)] == [
        b"cubin"
    ] * 2
    assert build.call_count == 1
    assert caching.stored("cuda", "other", lambda: b"other") == b"other"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    caching.stored("cuda", "key", lambda: b"cubin")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert caching.stored("cuda", "key", lambda: b"again") == b"again"
    assert caching.stored("cuda", "key", lambda: b"never") == b"again"


def test_a_failed_write_leaves_nothing_and_loses_nothing(folder, monkeypatch):
    monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError("No space left on device")))
    assert caching.stored("cuda", "key", lambda: b"cubin") == b"cubin"
    assert not list(folder.iterdir())


def test_processes_share_a_cache(folder, python):
    code = """
from samebits import caching
for i in range(150):
    assert caching.stored("cuda", str(i), lambda: bytes([i]) * 100_000) == bytes([i]) * 100_000
"""
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(python, [code] * 3)) == [""] * 3
    assert sorted({path.suffix for path in folder.iterdir()}) == [".bin"]
    assert len(list(folder.iterdir())) == 150


def test_first_use_from_threads_makes_one_of_each_thing(python):
    printed = python("""
        import sys, threading, numpy as np, samebits as sb
        from concurrent.futures import ThreadPoolExecutor
        from samebits import registry, spec

        sys.setswitchinterval(1e-6)
        together, x = threading.Barrier(8), np.ones((2, 8, 64), np.float32)

        def count(make):
            with ThreadPoolExecutor(8) as pool:
                made = list(pool.map(lambda _: (together.wait(), make())[1], range(8)))
            print(len(set(map(id, made))), end=" ")

        count(spec.load)
        count(lambda: registry.get_backend("vulkan"))
        for size in (32, 64, 128):
            count(lambda: sb.quantize(x, "q8_act", block_size=size).layout.encoding)
        stack = sb.prepare(sb.quantize(x, "nf4"))
        count(lambda: stack[1])
    """)
    assert printed.split() == ["1"] * 6
