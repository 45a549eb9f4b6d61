"""Programs written against a release keep working, and what they stored keeps opening."""

import collections
import importlib
import inspect
import json
import operator
import pickle

import numpy as np
import pytest

import samebits as sb
from samebits_conformance import all_cases, digests
from tools import promises

RELEASES = sorted(promises.FOLDER.iterdir())
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def breaks(then, now):
    """Why a call that fits the first signature could mean something else under the second."""
    old, new = (inspect.signature(eval(f"lambda {s[1:-1]}: 0")).parameters for s in (then, now))
    found = [f"{n} is gone" for n in old if n not in new]
    for index, (name, each) in enumerate(new.items()):
        if (before := old.get(name)) is None:
            variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            found += [f"{name} is required"] * (each.default is each.empty and not variadic)
        elif before.default is not before.empty and before.default != each.default:
            found.append(f"{name} has another default")
        elif before.kind != each.KEYWORD_ONLY and before.kind != each.kind:
            found.append(f"{name} is passed otherwise")
        elif before.kind == each.POSITIONAL_OR_KEYWORD and list(old).index(name) != index:
            found.append(f"{name} has moved")
    return found


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        ("(x, y=1, z=2, *, out=None, fold=False, **params)", False),
        ("(x, y=1, out=None)", False),
        ("(x, y=1)", True),
        ("(x, y=2, *, out=None)", True),
        ("(x, z=2, y=1, *, out=None)", True),
        ("(x, *, y=1, out=None)", True),
        ("(x, y=1, *, out=None, fold)", True),
    ],
)
def test_a_break_is_seen(now, broken):
    assert bool(breaks("(x, y=1, *, out=None)", now)) == broken


@every_release
def test_every_public_name_is_there_and_binds(release):
    for path, then in json.loads((release / "names.json").read_text()).items():
        module, name = path.split(":")
        value = operator.attrgetter(name)(importlib.import_module(module))
        assert then is None or not breaks(then, promises.parameters(value)), path


@every_release
def test_every_flag_is_there(release):
    now = promises.flags()
    for command, flags in json.loads((release / "flags.json").read_text()).items():
        assert set(flags) <= set(now[command]), command


@every_release
def test_every_frozen_digest_is_there_with_a_case(release):
    now = (digest for name, digest in digests.frozen().items() if name in all_cases())
    then = (release / "digests.txt").read_text().split()
    assert then
    assert not collections.Counter(then) - collections.Counter(now)


@every_release
def test_what_it_stored_opens(release):
    w = sb.quantize(np.arange(512, dtype=np.float32).reshape(2, 256), "nf4", nested=True)
    pickled = pickle.loads((release / "tensor.pickle").read_bytes())
    for each in (pickled, sb.load(release / "checkpoint.safetensors")["w"]):
        assert sb.dequantize(each).tobytes() == sb.dequantize(w).tobytes()
