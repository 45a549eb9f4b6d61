"""The systems and the instruction sets that kernels are compiled for."""

import platform
import struct
from typing import NamedTuple

from samebits import BackendUnavailableError

PORTABLE = "portable"


class Isa(NamedTuple):
    architecture: str | None
    cpu: str
    """As Zig's -mcpu takes it."""
    lanes: int
    """The 32-bit lanes of a vector."""
    extends: str | None = None
    """The instruction set whose libraries serve for each source that does not name this one."""


ISAS = {
    PORTABLE: Isa(None, "baseline", 4),
    "avx2": Isa("x86_64", "x86_64_v3", 8),
    "avx512": Isa("x86_64", "x86_64_v4+avx512vnni", 16),
    "amx": Isa("x86_64", "x86_64_v4+avx512vnni+avx512vbmi+amx_int8", 16, "avx512"),
    "neon": Isa("aarch64", "baseline+dotprod", 4),
}
"""Those of one architecture go from the slowest to the fastest."""

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_SYSTEMS = {"Linux": "linux", "Darwin": "macos", "Windows": "windows"}


class Target(NamedTuple):
    architecture: str
    system: str
    isa: str = PORTABLE
    options: tuple[str, ...] = ()
    """More options for the compiler, such as a sanitizer's."""

    @staticmethod
    def host(isa: str = PORTABLE) -> "Target":
        machine, system, bits = platform.machine(), platform.system(), 8 * struct.calcsize("P")
        if machine.lower() not in _ARCHITECTURES or system not in _SYSTEMS or bits != 64:
            raise BackendUnavailableError(
                f"this is a {bits}-bit Python for {system} on {machine}; the CPU backend needs a "
                "64-bit one for Linux, macOS or Windows, on x86-64 or ARM"
            )
        return Target(_ARCHITECTURES[machine.lower()], _SYSTEMS[system], isa)

    @property
    def suffix(self) -> str:
        """The suffix of a shared library."""
        return {"linux": ".so", "macos": ".dylib", "windows": ".dll"}[self.system]
