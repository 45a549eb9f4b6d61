"""How to build `kp`, which has no wheels, without its cloning anything from GitHub."""

import subprocess
from pathlib import Path

from tools.lavapipe import Driver

BUILD_PACKAGES = ("numpy<2", "pybind11==2.13.6", "setuptools", "wheel", "cmake<4")

_OFF = ("USE_BUILT_IN_VULKAN_HEADER", "USE_BUILT_IN_FMT", "USE_BUILT_IN_PYBIND11", "INSTALL")
_ON = ("DISABLE_VULKAN_VERSION_CHECK", "DISABLE_VK_DEBUG_LAYERS")


def build_environment(python: Path, driver: Driver) -> dict[str, str]:
    """For `pip install --no-build-isolation kp`. The machine needs a C++ compiler and make."""
    pybind11 = subprocess.check_output([python, "-m", "pybind11", "--cmakedir"], text=True).strip()
    cached = {
        # Its setup.py fails to pass this on.
        "PYTHON_EXECUTABLE": python,
        # Unoptimized, it builds in a third of the time, and its code is not where the time goes.
        "CMAKE_CXX_FLAGS_RELEASE": "-O0",
        "CMAKE_INTERPROCEDURAL_OPTIMIZATION": "OFF",
    }
    toolchain = python.parents[1] / "kompute.cmake"
    lines = (f'set({name} "{value}" CACHE STRING "")\n' for name, value in cached.items())
    toolchain.write_text("".join(lines))
    return {
        **{f"KOMPUTE_OPT_{option}": "OFF" for option in _OFF},
        **{f"KOMPUTE_OPT_{option}": "ON" for option in _ON},
        "CMAKE_PREFIX_PATH": f"{pybind11}:{driver.prefix}",
        "CMAKE_TOOLCHAIN_FILE": str(toolchain),
        "CXXFLAGS": "-DFMT_HEADER_ONLY",
        "LDFLAGS": "-Wl,--as-needed",
    }
