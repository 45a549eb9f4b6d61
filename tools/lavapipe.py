"""Fetches Mesa's software Vulkan driver into a folder. It needs no root, and installs nothing.

Debian's is old and has no cooperative matrices; conda-forge's has them, and flushes subnormals.
Each comes with its own loader and validation layers, and with what Kompute needs to build.
"""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools import debian

_DEBIAN_PACKAGES = (
    *("libvulkan1", "mesa-vulkan-drivers", "vulkan-validationlayers"),
    *("libvulkan-dev", "libfmt-dev", "libfmt9"),
)
# The compiler's versions are exact, since the tests compare its output with the shipped SPIR-V.
_CONDA_PACKAGES = (
    *("libvulkan-loader", "mesa-lavapipe=26.2", "vulkan-validation-layers"),
    *("libvulkan-headers", "fmt", "glslang=16.6.0", "spirv-tools=2026.4"),
)

MESSAGE = re.compile(r"Validation (Error|Warning|Performance)|VUID-|SYNC-HAZARD")
CANARY = """
from samebits_vulkan.native import api, devices
vk = api.binding()
vk.vkCreateFence(devices.open_device("vulkan:0").device, vk.VkFenceCreateInfo(flags=1 << 30), None)
"""
"""A harmless fault, on which working layers print a MESSAGE."""


class Driver(NamedTuple):
    prefix: Path
    """The folder with share/ and include/."""
    libraries: Path

    def environment(self) -> dict[str, str]:
        """The variables under which this is the only driver."""
        manifest, inherited = str(self.prefix / "lavapipe.json"), os.environ.get("LD_LIBRARY_PATH")
        compiler = self.prefix / "bin" / "glslang"
        return {
            "VK_DRIVER_FILES": manifest,
            "VK_ICD_FILENAMES": manifest,
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(self.libraries), inherited])),
            "MESA_SHADER_CACHE_DIR": str(self.prefix / "shader-cache"),
            **({"SAMEBITS_GLSLANG_DIR": str(compiler.parent)} if compiler.exists() else {}),
        }

    def validating(self) -> dict[str, str]:
        return self.environment() | {
            "VK_LAYER_PATH": str(self.prefix / "share/vulkan/explicit_layer.d"),
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
            "VK_LAYER_SETTINGS_PATH": str(self.prefix / "vk_layer_settings.txt"),
            # The suite has a process on each core already, and more threads only contend.
            "LP_NUM_THREADS": "0",
        }


def _fetched(driver: Driver, fetch: Callable[[], None], synchronization: str) -> Driver:
    """`synchronization` is the setting with which this version of the layers looks for races."""
    manifest = driver.prefix / "lavapipe.json"
    if not manifest.exists():
        fetch()
        settings = (
            synchronization,
            "report_flags = error,warn,perf",
            "check_shaders_caching = false",
        )
        lines = "".join(f"khronos_validation.{setting}\n" for setting in settings)
        (driver.prefix / "vk_layer_settings.txt").write_text(lines)
        # The packaged manifest names the place where the library would have been installed.
        (packaged,) = driver.prefix.glob("share/vulkan/icd.d/lvp_icd*.json")
        content = json.loads(packaged.read_text())
        content["ICD"]["library_path"] = str(driver.libraries / "libvulkan_lvp.so")
        manifest.write_text(json.dumps(content))
    return driver


def from_debian(folder: Path) -> Driver | None:
    """None without apt-get."""
    if not shutil.which("apt-get"):
        return None
    root = folder / "debian"
    fetch = functools.partial(debian.unpack, root, _DEBIAN_PACKAGES)
    races = "enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
    return _fetched(Driver(root / "usr", debian.libraries(root)), fetch, races)


def from_conda(folder: Path) -> Driver | None:
    """None without a conda client."""
    client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if client is None:
        return None
    prefix = folder / "conda-forge"

    def fetch() -> None:
        shutil.rmtree(prefix, ignore_errors=True)
        channels = ("--override-channels", "--channel", "conda-forge")
        debian.run(client, "create", "--yes", "--prefix", prefix, *channels, *_CONDA_PACKAGES)

    return _fetched(Driver(prefix, prefix / "lib"), fetch, "validate_sync = true")


_SOURCES = {"debian": from_debian, "conda-forge": from_conda}


def _try(name: str, folder: Path) -> Driver | None:
    try:
        return _SOURCES[name](folder)
    except subprocess.CalledProcessError as error:
        print(f"Could not fetch lavapipe from {name}:\n{error.output[-2000:]}", file=sys.stderr)
        return None


def fetch_all(folder: Path) -> dict[str, Driver]:
    """The drivers that can be fetched, the oldest first."""
    return {name: driver for name in _SOURCES if (driver := _try(name, folder))}


def fetch_any(folder: Path) -> Driver | None:
    return next(filter(None, (_try(name, folder) for name in _SOURCES)), None)
