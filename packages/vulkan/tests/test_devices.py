"""Choosing a device, refusing one, and every way in which one can be missing or fail."""

import re

import numpy as np
import pytest

import samebits as sb
from samebits import cli
from samebits.backend import Device, Extent, plans, registry
from samebits_vulkan import VulkanBackend, self_check, shaders, spirv, windows
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.native import adapters, api, devices

X = np.random.default_rng(0).standard_normal((2, 64)).astype(np.float32)


@pytest.mark.parametrize(
    ("setup", "environment", "sentence"),
    [
        ("sys.modules['vulkan'] = None", {}, "the package vulkan is not installed; run: pip"),
        (
            "import importlib; real = importlib.import_module\n"
            "def without_loader(name):\n"
            "    if name == 'vulkan': raise OSError('Cannot find Vulkan SDK version.')\n"
            "    return real(name)\n"
            "importlib.import_module = without_loader",
            {},
            "no Vulkan loader is installed; run: ",
        ),
        (
            "",
            dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], "/none.json"),
            "no Vulkan driver",
        ),
        (
            "",
            {adapters.DEVICE_VARIABLE: "Voodoo"},
            f"{adapters.DEVICE_VARIABLE} is 'Voodoo'; expected",
        ),
    ],
    ids=["binding", "loader", "driver", "chosen device"],
)
def test_what_is_missing_gives_one_clear_sentence(setup, environment, sentence, python):
    code = f"""
import sys, numpy as np, samebits as sb
{setup}
try:
    sb.quantize(np.ones(2, np.float32), "nf4", backend="vulkan")
except sb.BackendUnavailableError as error:
    print(error)
assert "torch" not in sys.modules
"""
    (line,) = python(code, **environment).splitlines()
    assert line.startswith(sentence)


@pytest.fixture
def machine(monkeypatch):
    """Gives the ids and names that a machine with these devices lists."""
    real = adapters.listed()[0]

    def listing(*found, wanted=""):
        made = [
            real._replace(device=Device("", n), kind=kind, lacks=lacks) for n, kind, lacks in found
        ]
        monkeypatch.setattr(adapters, "listed", lambda: made)
        monkeypatch.setenv(adapters.DEVICE_VARIABLE, wanted)
        return [(each.device.id, each.device.name) for each in adapters.preferred.__wrapped__()]

    return listing


def test_a_discrete_gpu_is_preferred_unless_the_user_picks_another(machine):
    found = [
        ("llvmpipe", 4, None),
        ("Iris Xe", 1, None),
        ("Old", 2, "Vulkan 1.1"),
        ("Radeon", 2, None),
    ]
    assert machine(*found) == [
        ("vulkan:0", "Radeon"),
        ("vulkan:1", "Iris Xe"),
        ("vulkan:2", "llvmpipe"),
    ]
    assert [name for _, name in machine(*found, wanted=" iris ")] == [
        "Iris Xe",
        "Radeon",
        "llvmpipe",
    ]
    with pytest.raises(sb.BackendUnavailableError, match=r"Old lacks Vulkan 1\.1"):
        machine(found[2])


def test_a_second_device_is_picked_by_index_and_not_mixed_with_the_first(python):
    printed = python("""
        import numpy as np, samebits as sb
        from samebits_vulkan.native import adapters
        twice = adapters.listed()[:1] * 2
        adapters.listed = lambda: twice
        x = np.ones((2, 32), np.float32)
        w = sb.prepare(sb.quantize(x, "q8_0"), backend="vulkan", device=1)
        y = sb.matmul(sb.to_device(x, device="vulkan:1"), w)
        print(y.place.device, (sb.to_host(y) == sb.matmul(x, sb.quantize(x, "q8_0"))).all())
        try:
            sb.matmul(sb.to_device(x, backend="vulkan"), w)
        except sb.DeviceError as error:
            print(error)
    """)
    assert printed.startswith("vulkan:1 True\noperands are on different devices")


@pytest.fixture
def fresh(monkeypatch):
    """The next call opens the device anew, as a new process would."""
    monkeypatch.setattr(devices, "_opened", {})
    backend = registry.get_backend("vulkan")
    monkeypatch.setitem(vars(backend), plans.KEPT, (frozenset(backend.planners), {}))


def test_running_out_of_memory_is_an_error_that_passes():
    with pytest.raises(sb.OutOfMemoryError, match="cannot allocate 1099511627776 bytes"):
        sb.QuantizedTensor.empty("int8_tensorwise", (2**40,), backend="vulkan")
    assert sb.dequantize(sb.quantize(X, "q8_0"), backend="vulkan").shape == X.shape


class Failing:
    """The driver's functions, one of which returns an error."""

    def __init__(self, lib, name, result):
        self.lib, self.name, self.result = lib, name, result

    def __getattr__(self, name):
        return (lambda *_: self.result) if name == self.name else getattr(self.lib, name)


@pytest.mark.parametrize(
    ("function", "result", "error", "lasts"),
    [
        ("vkQueueSubmit", "VK_ERROR_DEVICE_LOST", sb.DeviceLostError, True),
        ("vkWaitForFences", "VK_ERROR_DEVICE_LOST", sb.DeviceLostError, True),
        ("vkQueueSubmit", "VK_ERROR_OUT_OF_DEVICE_MEMORY", sb.OutOfMemoryError, True),
        ("vkCreateComputePipelines", "VK_ERROR_OUT_OF_HOST_MEMORY", sb.OutOfMemoryError, False),
        ("vkCreateComputePipelines", "VK_ERROR_UNKNOWN", sb.Error, False),
    ],
)
def test_a_failing_driver_raises(function, result, error, lasts, fresh, monkeypatch):
    x, vk = sb.to_device(X, backend="vulkan"), api.binding()
    with monkeypatch.context() as patch:
        patch.setattr(vk, "lib", Failing(vk.lib, function, getattr(vk, result)))
        with pytest.raises(error, match=function):
            sb.to_host(sb.quantize(x, "q8_0"))
    if lasts:
        with pytest.raises(sb.DeviceLostError, match="cannot be used any more"):
            sb.to_host(x)
        with sb.batch("vulkan"):  # It may be for another device.
            pass
    else:
        expected = sb.quantize(X, "q8_0").planes["blocks"]
        assert (sb.to_host(sb.quantize(x, "q8_0")).planes["blocks"] == expected).all()


def test_a_forked_child_gets_an_error_and_not_a_hang(python):
    printed = python("""
        import os, numpy as np, samebits as sb
        x = sb.to_device(np.ones(3), backend="vulkan")
        if os.fork() == 0:
            try:
                sb.to_host(x)
            except sb.DeviceLostError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(sb.to_host(x))
    """)
    assert "forked" in printed
    assert printed.endswith("[1. 1. 1.]\n")


@pytest.fixture
def miscompile(fresh, monkeypatch):
    """Makes some shaders add where they should do something else."""
    binary = shaders.Shader.binary

    def swap(names, right):
        def miscompiled(self):
            module = spirv.Module(binary(self))
            if self.name in names:
                module.instructions = [
                    i._replace(opcode=spirv.F_ADD) if i.opcode == right else i
                    for i in module.instructions
                ]
            return module.binary()

        monkeypatch.setattr(shaders.Shader, "binary", miscompiled)

    return swap


@pytest.mark.parametrize(
    ("shader", "right", "reason"),
    [
        ("self_check", spirv.F_MUL, "a product gave 0x"),
        ("self_check", spirv.F_SUB, "two sums in order gave 0x"),
        ("matmul_plain", spirv.F_SUB, "on the plain path, a matmul of 35 tokens differs"),
    ],
)
def test_a_device_with_other_arithmetic_is_refused(shader, right, reason, miscompile, capsys):
    miscompile([shader], right)
    for _ in range(2):
        with pytest.raises(sb.BackendUnavailableError, match=f"vulkan:0 is refused.*{reason}"):
            sb.quantize(X, "nf4", backend="vulkan")
    cli.doctor()
    assert "unusable: vulkan:0 is refused" in capsys.readouterr().out


@pytest.mark.parametrize(
    "faulty",
    [
        {"matmul_dp4a": "dp4a"},
        {"matmul_decode": "cooperative"},
        {"matmul_prefill": "cooperative-wide"},
        {
            "matmul_decode": "cooperative",
            "matmul_prefill": "cooperative-wide",
            "matmul_dp4a": "dp4a",
        },
    ],
    ids="+".join,
)
def test_a_faulty_path_is_dropped_and_the_device_is_kept(faulty, miscompile, capsys):
    if not VulkanBackend().variants().keys() >= set(faulty.values()):
        pytest.skip("the device lacks the path")
    miscompile(faulty, spirv.F_SUB)
    x = np.random.default_rng(0).standard_normal((40, 256), np.float32)
    w = sb.prepare(stored := sb.quantize(x, "q4_k"), backend="vulkan")
    for tokens in (1, 8, 40):
        y = sb.matmul(sb.to_device(x[:tokens], backend="vulkan"), w)
        assert sb.to_host(y).tobytes() == sb.matmul(x[:tokens], stored).tobytes()
    cli.doctor()
    notes = re.findall(r"note: the (\S+) matmul is not used", capsys.readouterr().out)
    assert sorted(notes) == sorted(faulty.values())


def folded_product(tokens, backend):
    x = np.random.default_rng(0).standard_normal((300, 256), np.float32)
    w = sb.prepare(sb.quantize(x[:40], "q4_k", backend="reference"), backend=backend, fold=True)
    return sb.to_host(sb.matmul(sb.to_device(x[:tokens], backend=backend), w)).tobytes()


@pytest.mark.parametrize(
    "faulty",
    [
        {"folded_dp4a": "dp4a"},
        {"folded_decode": "cooperative", "fold_weight": "cooperative-expanded"},
    ],
    ids="+".join,
)
def test_a_faulty_folded_path_is_dropped(faulty, miscompile, capsys):
    if not set(VulkanBackend().paths("folded_matmul")) >= set(faulty.values()):
        pytest.skip("the device lacks the path")
    miscompile(faulty, spirv.F_MUL)
    for tokens in (1, 8, 300):
        assert folded_product(tokens, "vulkan") == folded_product(tokens, "reference")
    cli.doctor()
    notes = re.findall(r"note: the folded (\S+) matmul is not used", capsys.readouterr().out)
    assert sorted(notes) == sorted(faulty.values())


def test_a_device_that_folds_wrongly_is_kept_for_the_rest(miscompile, capsys):
    miscompile(["fold_activations"], spirv.F_MUL)
    refusal = "the folded matmul on vulkan:0 is refused"
    with pytest.raises(sb.BackendUnavailableError, match=refusal):
        folded_product(1, "vulkan")
    w = sb.quantize(X, "nf4", backend="reference")
    assert sb.matmul(X, w, backend="vulkan").tobytes() == sb.matmul(X, w).tobytes()
    cli.doctor()
    assert f"note: {refusal}" in capsys.readouterr().out


def attention(queries, backend):
    x = np.random.default_rng(0).standard_normal((300, 8, 32), np.float32)
    return sb.nn.attention(x[:queries], x, x, backend=backend).tobytes()


@pytest.mark.parametrize(
    ("faulty", "dropped"),
    [
        (["attention_dp4a"], ["dp4a", "dp4a-decode"]),
        (["attention_matrices"], ["cooperative"]),
    ],
)
def test_a_faulty_path_of_attention_is_dropped(faulty, dropped, miscompile, capsys):
    if not set(VulkanBackend().paths("paged_attention")) >= set(dropped):
        pytest.skip("the device lacks the path")
    miscompile(faulty, spirv.F_MUL)
    for queries in (1, 300):
        assert attention(queries, "vulkan") == attention(queries, "reference")
    with pytest.raises(sb.UnsupportedError, match="has only"):
        attention(1, VulkanBackend().forcing(dropped[0], "paged_attention"))
    cli.doctor()
    notes = re.findall(r"note: the attention (\S+) path is not used", capsys.readouterr().out)
    assert sorted(notes) == dropped


def test_a_device_that_attends_wrongly_is_kept_for_the_rest(miscompile, capsys):
    miscompile(["attention_sum"], spirv.F_MUL)
    refusal = "attention on vulkan:0 is refused"
    with pytest.raises(sb.BackendUnavailableError, match=refusal):
        attention(1, "vulkan")
    assert sb.nn.add(X, X, backend="vulkan").tobytes() == (X + X).tobytes()
    cli.doctor()
    assert f"note: {refusal}" in capsys.readouterr().out


def test_a_lost_sign_of_zero_is_named(fresh, monkeypatch):
    operands, expected = self_check.float_cases()
    operands[:2] = np.where(operands[:2] == 0, 0, np.abs(operands[:2]))
    expected = {name: np.abs(each) for name, each in expected.items()}
    expected["a product"][1] = -0.0
    monkeypatch.setattr(self_check, "float_cases", lambda: (operands, expected))
    with pytest.raises(sb.BackendUnavailableError, match="sign of a zero, as MoltenVK does"):
        sb.quantize(X, "nf4", backend="vulkan")


def test_the_self_check_can_tell_a_fused_sum_from_an_unfused_one():
    (_, _, c, d, e), expected = self_check.float_cases()
    fused = (c.astype(np.float64) + d.astype(np.float64) * e).astype(np.float32)
    assert (fused != expected["a product and a sum, unfused,"]).sum() > 100


def test_division_roots_and_f16_rounding_over_their_whole_range():
    count, random = 1 << 20, np.random.default_rng(1)
    operands = np.zeros((5, count), np.float32)
    a, _, _, d, e = operands
    # Every f16 and the halfway point above it, a bit to either side.
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)
    nudges = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x1FFF, 0x400000, 0x400001], np.uint32)
    a[...] = np.tile((halves[:, None] + nudges).ravel(), 2).view(np.float32)
    for operand in (d, e):
        fractions = random.integers(0, 1 << 23, count) >> random.integers(0, 23, count)
        fractions = np.where(random.random(count) < 0.5, fractions, (1 << 23) - 1 - fractions)
        operand.view(np.uint32)[...] = random.integers(65, 190, count) << 23 | fractions

    given, backend = sb.to_device(operands, backend="vulkan"), VulkanBackend()
    names = list(self_check.float_cases()[1])
    out = backend.alloc(Extent((len(names), count), "float32"), given.place)
    bound = {"operands": windows.whole(given), "results": windows.whole(out)}
    launch = Launch(Kernel.of("self_check", None), count // 256, bound, {"count": count})
    devices.open_device("vulkan:0").launch([launch])
    results = dict(zip(names, sb.to_host(out), strict=True))
    assert results["a corrected division"].tobytes() == (d / e).tobytes()
    assert results["a corrected square root"].tobytes() == np.sqrt(d).tobytes()
    with np.errstate(all="ignore"):
        rounded, numbers = a.astype(np.float16).astype(np.float32), ~np.isnan(a)
    assert results["rounding to f16"][numbers].tobytes() == rounded[numbers].tobytes()


def test_a_path_that_the_device_lacks_is_refused(monkeypatch):
    with pytest.raises(sb.ArgumentError, match="matmul_path is 'fast'"):
        VulkanBackend("fast")
    sb.to_device(X, backend="vulkan")
    runtime = devices.open_device("vulkan:0")
    monkeypatch.setattr(runtime, "capabilities", runtime.capabilities._replace(matrices=None))
    with pytest.raises(sb.UnsupportedError, match="has only dp4a, plain"):
        sb.matmul(X, sb.quantize(X, "nf4"), backend=VulkanBackend("cooperative"))
