"""A checkpoint's config, with its quantization settings from wherever they are kept."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.errors import FileError
from samebits.files import jsons
from samebits.files.folders.companions import CONFIG, SIDE_CONFIGS

CONFIG_KEY = "quantization_config"
# compressed-tensors first used the second key.
_KEYS = (CONFIG_KEY, "compression_config")
# Where transformers looks for the language model of a model that has several parts.
_TEXT_CONFIGS = ("decoder", "generator", "text_config")
_VERSIONS_KEY = "configuration_files"
_TRANSFORMERS_MAJOR = 5


def read(folder: Path, file: Path, notes: Mapping[str, str], whole: bool) -> dict[str, Any]:
    """A lone file that `save` wrote has its settings in its header, and they come first.

    Unless the file is the `whole` model, the config beside it gives only the settings.
    """
    own = jsons.parse(notes[CONFIG_KEY], file) if CONFIG_KEY in notes else None
    path = folder / CONFIG
    metadata = _config(path) if os.path.lexists(path) and (whole or own is None) else {}
    found = (_find(metadata) if own is None else own) or {}
    if not isinstance(found, dict):
        raise FileError(path, None, f"its {CONFIG_KEY} is {found!r:.60}; expected an object")
    for name, method in SIDE_CONFIGS.items():
        if own is None and os.path.lexists(folder / name):
            found = {"quant_method": method, **jsons.read(folder / name)} | found
    metadata = metadata if whole else {}
    metadata.pop(CONFIG_KEY, None)
    return metadata | ({CONFIG_KEY: found} if found else {})


def _config(path: Path) -> dict[str, Any]:
    """A config may leave its settings to a file for each version, such as config.4.0.0.json."""
    config = jsons.read(path)
    names = re.findall(r"\bconfig(?:\.[0-9]{1,9})+\.json", str(config.get(_VERSIONS_KEY)))
    versions = {tuple(map(int, name.split(".")[1:-1])): path.with_name(name) for name in names}
    usable = [v for v in versions if v[0] <= _TRANSFORMERS_MAJOR and os.path.lexists(versions[v])]
    if usable:
        config |= jsons.read(versions[max(usable)])
        del config[_VERSIONS_KEY]
    return config


def _find(config: Mapping[str, Any]) -> Any:
    parts = [config, *(config[k] for k in _TEXT_CONFIGS if isinstance(config.get(k), dict))]
    return next((part[key] for part in parts for key in _KEYS if _holds(part, key)), None)


def _holds(config: Mapping[str, Any], key: str) -> bool:
    value = config.get(key)
    return bool(value) if key == CONFIG_KEY else isinstance(value, dict) and "quant_method" in value


def without_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the float model."""
    return {
        key: without_config(value) if key in _TEXT_CONFIGS and isinstance(value, dict) else value
        for key, value in metadata.items()
        if key != CONFIG_KEY and not (key in _KEYS and _holds(metadata, key))
    }
