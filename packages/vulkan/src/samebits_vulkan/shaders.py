"""The SPIR-V that the package ships, and what each binary takes. `build` writes both."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

SPIRV = Path(__file__).with_name("spirv")
MANIFEST = SPIRV / "manifest.json"
COOPERATIVE = (
    "matmul_decode",
    "matmul_prefill",
    "folded_decode",
    "folded_prefill",
    "attention_matrices",
)


class Shader(NamedTuple):
    name: str
    constants: tuple[str, ...]
    """The specialization constants that it reads, by id."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Their bindings follow those of the inputs."""
    arguments: tuple[str, ...]
    """The push constants that follow the windows' starts."""

    @property
    def slots(self) -> tuple[tuple[str, ...], ...]:
        """By binding, the buffers that it can take: one, or several that no format has together."""
        return _alternatives(self.inputs + self.outputs)

    def binary(self) -> bytes:
        return (SPIRV / f"{self.name}.spv").read_bytes()


@functools.cache
def _alternatives(names: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(name.split("_or_")) for name in names)


@functools.cache
def all_shaders() -> dict[str, Shader]:
    listed = json.loads(MANIFEST.read_text("utf-8"))["shaders"]
    return {
        name: Shader(name, **{key: tuple(names.split()) for key, names in entry.items()})
        for name, entry in listed.items()
    }
