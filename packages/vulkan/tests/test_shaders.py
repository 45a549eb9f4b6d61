"""The shipped SPIR-V: that it is current, exact, and asks for no more than its path may."""

import ast
import graphlib
import json
import os
import shutil
from pathlib import Path

import pytest

from samebits.formats import constants
from samebits_vulkan import build, shaders, spirv

needs_compiler = pytest.mark.skipif(
    build.COMPILER_VARIABLE not in os.environ, reason="needs the pinned glslang, as nox sets it up"
)
STALE = "the SPIR-V is stale; run: python3 run.py shaders"
SHADER_CAPABILITY = 1
WITHOUT_FLOATS = (
    *("gather", "transpose_u4", "repack_codes", "repack_field"),
    *("page_keys", "page_slots", "sort_choices"),
)


def test_the_binaries_were_built_from_this_glsl_and_this_spec():
    assert json.loads(shaders.MANIFEST.read_text())["source_digest"] == build.source_digest(), STALE


def test_a_change_to_the_spec_or_the_glsl_makes_them_stale(monkeypatch, tmp_path):
    current, shared = build.source_digest(), constants.shared()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "shared", lambda: shared | {"BLOCK_FLOOR": 2.0**-99})
        assert build.source_digest() != current
    monkeypatch.setattr(build, "GLSL", shutil.copytree(build.GLSL, tmp_path / "glsl"))
    assert build.source_digest() == current
    with (build.GLSL / "floats.glsl").open("a") as file:
        file.write("\n")
    assert build.source_digest() != current


@needs_compiler
def test_a_rebuild_gives_the_shipped_bytes():
    shipped = {path.name: path.read_bytes() for path in shaders.SPIRV.iterdir()}
    built = build.build()
    assert [name for name in built | shipped if built.get(name) != shipped.get(name)] == [], STALE


@pytest.mark.parametrize("name", shaders.all_shaders())
def test_no_float_step_may_be_fused(name):
    module = spirv.Module(shaders.all_shaders()[name].binary())
    steps = {operands[1] for opcode, operands in module.instructions if opcode in spirv.FLOAT_STEPS}
    assert steps <= module.decorated(spirv.NO_CONTRACTION).keys()
    assert bool(steps) == (name not in WITHOUT_FLOATS)


def test_only_the_accelerated_products_need_a_device_feature():
    needy = {
        name
        for name, shader in shaders.all_shaders().items()
        if set(spirv.Module(shader.binary()).operands_of(spirv.CAPABILITY))
        != {(SHADER_CAPABILITY,)}
    }
    assert needy == {"matmul_dp4a", "folded_dp4a", "attention_dp4a", *shaders.COOPERATIVE}


@needs_compiler
@pytest.mark.parametrize(
    "inexact", ["x / y", "fma(x, y, y)", "round(x)", "sqrt(x)", "float(packHalf2x16(vec2(x, y)))"]
)
def test_the_build_refuses_what_vulkan_leaves_open(inexact, tmp_path):
    source = (build.GLSL / "self_check.comp").read_text()
    changed = source.replace("report(a * b);", f"float x = a, y = b; report({inexact});")
    assert changed != source
    (tmp_path / "changed.comp").write_text(changed)
    with pytest.raises(build.BuildError, match="inexact instruction"):
        build.compile_shader(tmp_path / "changed.comp")


def test_the_host_code_has_no_import_circle():
    package = Path(build.__file__).parent
    paths = {
        ".".join(p.relative_to(package.parent).with_suffix("").parts): p
        for p in package.rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from {node.module, *(f"{node.module}.{each.name}" for each in node.names)}

    graph = {name: paths.keys() & imported(path) for name, path in paths.items()}
    assert "samebits_vulkan.kernel" in graph["samebits_vulkan.runtime"]
    graphlib.TopologicalSorter(graph).prepare()
