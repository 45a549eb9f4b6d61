"""Compiles glsl/ to spirv/: `python3 run.py shaders`. It needs glslang and spirv-opt."""

import concurrent.futures
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from samebits import Error
from samebits_vulkan import shaders, specialization, spirv
from samebits_vulkan.spirv import Instruction, Module

COMPILER_VARIABLE = "SAMEBITS_GLSLANG_DIR"
"""Names the folder of glslang and spirv-opt, if that is not on PATH."""
GLSL = Path(__file__).with_name("glsl")
# Of GLSL.std.450: abs, min and max of floats, the same, clamp and findMSB of integers. Vulkan lets
# drivers differ on the rest, such as fma, round and packHalf2x16.
_EXACT_FUNCTIONS = {4, 37, 38, 39, 40, 41, 42, 44, 45, 75}


class BuildError(Error):
    """A shader does not compile, or uses arithmetic that differs between devices."""


def source_digest() -> str:
    """Of all that the binaries are made from: the GLSL, the spec's part in it, and this file."""
    hasher = hashlib.sha256(specialization.header().encode())
    for path in (*sorted(GLSL.iterdir()), Path(__file__)):
        hasher.update(path.name.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return hasher.hexdigest()


def _run(*command: str | Path) -> str:
    folder = os.environ.get(COMPILER_VARIABLE, "")
    try:
        done = subprocess.run(
            [Path(folder, command[0]), *command[1:]], capture_output=True, text=True
        )
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is not on PATH; conda-forge's glslang has it") from None
    if done.returncode:
        raise BuildError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _names(module: Module) -> dict[int, str]:
    return {operands[0]: spirv.text_of(operands[1:]) for operands in module.operands_of(spirv.NAME)}


def _make_exact(module: Module, shader: str) -> None:
    """arithmetic.steps: forbids fusing any float step, and refuses what Vulkan leaves open."""
    names, function, steps = _names(module), "", []
    for opcode, operands in module.instructions:
        if opcode == spirv.FUNCTION:
            function = names[operands[1]].partition("(")[0]
        if opcode in spirv.FLOAT_STEPS:
            steps.append(Instruction(spirv.DECORATE, (operands[1], spirv.NO_CONTRACTION)))
        if (
            opcode in (spirv.F_CONVERT, spirv.DOT)
            or (opcode == spirv.F_DIV and function != "guess_reciprocal")
            or (
                opcode == spirv.EXT_INST
                and operands[3] not in _EXACT_FUNCTIONS
                and function not in ("guess_root", "guess_inverse_root")
            )
        ):
            raise BuildError(f"{function} in {shader} has an inexact instruction, opcode {opcode}")
    module.insert(spirv.DECORATE, steps)


def _interface(module: Module) -> dict[str, list[str]]:
    """The names of the buffers and push constants that memory.glsl declared."""
    names, slots = _names(module), module.decorated(spirv.BINDING)
    pointees = {pointer: to for pointer, _, to in module.operands_of(spirv.TYPE_POINTER)}
    variables = (operands[:2] for operands in module.operands_of(spirv.VARIABLE))
    blocks = {slots[id]: pointees[pointer] for pointer, id in variables if id in slots}
    members = module.operands_of(spirv.MEMBER_DECORATE)
    read_only = {owner for owner, _, decoration, *_ in members if decoration == spirv.NON_WRITABLE}
    found: dict[str, list[str]] = {"inputs": [], "outputs": []}
    for _, block in sorted(blocks.items()):
        name = names[block].rpartition("_")[0].lower()
        found["inputs" if block in read_only else "outputs"].append(name)
    arguments = (o[2:] for o in module.operands_of(spirv.MEMBER_NAME) if names[o[0]] == "Arguments")
    return found | {"arguments": [spirv.text_of(text) for text in arguments][1:]}


def _number_constants(module: Module, names: dict[int, str]) -> list[str]:
    """Gives those that are left the ids 0, 1, 2 and so on, which is all that Kompute can set."""
    used = sorted({number for (number,) in module.decorated(spirv.SPEC_ID).values()})
    for index, (opcode, operands) in enumerate(module.instructions):
        if opcode == spirv.DECORATE and operands[1] == spirv.SPEC_ID:
            renumbered = (*operands[:2], used.index(operands[2]))
            module.instructions[index] = Instruction(opcode, renumbered)
    return [names[number] for number in used]


def compile_shader(source: Path) -> tuple[bytes, dict[str, str]]:
    """The binary, and its entry in the manifest."""
    # Kompute asks for Vulkan 1.1, so all stay there that can.
    target = "vulkan1.3" if source.stem in shaders.COOPERATIVE else "vulkan1.1"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec.glsl").write_text(specialization.header(), "utf-8")
        file, includes = (
            Path(folder, "shader.spv"),
            "#extension GL_GOOGLE_include_directive : enable",
        )
        options = (f"-I{folder}", f"-I{GLSL}", f"-P{includes}", "--target-env", target)
        _run("glslang", "--quiet", *options, "-o", file, source)
        module = Module(file.read_bytes())
        _make_exact(module, source.name)
        interface, names = _interface(module), _names(module)
        constants = {
            n: names[id] for id, (n,) in module.decorated(spirv.SPEC_ID).items() if id in names
        }
        file.write_bytes(module.binary())
        # Inlining here leaves each driver far less to do at the first call.
        passes = ("--strip-debug", "-O", "--compact-ids")
        _run("spirv-opt", f"--target-env={target}", *passes, "-o", file, file)
        module = Module(file.read_bytes())
    entry = {"constants": _number_constants(module, constants), **interface}
    return module.binary(), {key: " ".join(listed) for key, listed in entry.items()}


def build() -> dict[str, bytes]:
    """The files of spirv/, by name."""
    sources = sorted(GLSL.glob("*.comp"))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        built = dict(
            zip((path.stem for path in sources), pool.map(compile_shader, sources), strict=True)
        )
    manifest = {
        "made_by": "python3 run.py shaders",
        "source_digest": source_digest(),
        "shaders": {name: entry for name, (_, entry) in built.items()},
    }
    files = {f"{name}.spv": binary for name, (binary, _) in built.items()}
    return files | {shaders.MANIFEST.name: (json.dumps(manifest, indent=1) + "\n").encode()}


def main() -> None:
    try:
        files = build()
    except BuildError as error:
        sys.exit(str(error))
    for path in shaders.SPIRV.iterdir():
        path.unlink()
    for name, content in files.items():
        (shaders.SPIRV / name).write_bytes(content)


if __name__ == "__main__":
    main()
