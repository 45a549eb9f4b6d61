"""load_model. It opens a checkpoint in any layout, and has transformers load the model."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch

import samebits as sb
from samebits import spec
from samebits.arrays import dtypes
from samebits.files import jsons, schemes
from samebits.files.faults import need
from samebits.files.folders.companions import GENERATION_CONFIG
from samebits.files.folders.settings import without_config
from samebits.files.gguf import config as gguf_config
from samebits.files.gguf import foreign
from samebits.torch import diffusion, methods
from samebits.torch.operands import check_arithmetic
from samebits.torch.saving import ORIGIN
from samebits.torch.source import Source

_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "token")
# transformers would look at these only if it read the files itself.
_REFUSED = ("variant", "gguf_file", "proxies", "state_dict", "quantization_config")


def load_model(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    backend: str | None = None,
    device: Any = "cpu",
    dtype: torch.dtype | str | None = None,
    exact: bool = True,
    fold: bool = False,
    reproducible: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    revision: str | None = None,
    auto_class: Any = None,
    **params: Any,
) -> Any:
    """A model of transformers or diffusers, its quantized weights still packed.

    `format` quantizes a float checkpoint. `dtype` is that of the tensors that stay float, and
    defaults to the config's. `revision` is a branch, a tag or a commit on the Hub. With `fold`, a
    weight that cannot be folded is left unfolded, with a warning. A format that has no unfolded
    matmul is folded without it too. `reproducible` gives the logits of `samebits.Model`.

    `auto_class`, such as `transformers.AutoModelForTokenClassification`, gives the model another
    head. `params` are the format's parameters, and any of them that no format has goes to
    `from_pretrained`, as `device_map`, `num_labels` and `attn_implementation` do.
    """
    from samebits.torch.quantizer import SamebitsConfig

    of_formats = {name for each in spec.load().formats.values() for name in each.params}
    options = {name: params.pop(name) for name in list(params) if name not in of_formats}
    patterns: Any = {"include": include, "exclude": exclude}
    check_arithmetic(exact, fold)
    how = SamebitsConfig(
        format, fold, reproducible, backend=backend, exact=exact, **patterns, **params
    )
    _check_options(options, device, auto_class)
    older = options.pop("torch_dtype", None)
    dtype = older if dtype is None else dtype
    dtype = None if dtype in (None, "auto") else getattr(torch, dtypes.float_name(dtype, "dtype"))
    checkpoint, device = _opened(path, revision, options), torch.device(device)
    for name, entry in checkpoint._entries.items():
        if entry.is_quantized and format is not None:
            raise sb.FileError(path, name, "it is quantized already, so give no format")
    checkpoint = foreign.converted(schemes.for_loader(checkpoint), backend)
    if diffusion.shows_in(checkpoint):
        options |= {} if auto_class is None else {"auto_class": auto_class}
        loaded = diffusion.load(path, checkpoint, how, device, dtype or torch.float32, options)
    else:
        loaded = _from_pretrained(path, checkpoint, how, device, dtype, auto_class, options)
    setattr(loaded[0] if isinstance(loaded, tuple) else loaded, ORIGIN, checkpoint.layout)
    return loaded


def _opened(path: Any, revision: str | None, options: dict[str, Any]) -> sb.Checkpoint:
    """It takes the options that say where the files are. `samebits.load` has none of them."""
    subfolder = options.pop("subfolder", None) or ""
    hub = {name: value for name in _OF_THE_HUB if (value := options.pop(name, None)) is not None}
    if os.path.exists(path) or not (subfolder or hub):
        return sb.load(Path(path, subfolder) if subfolder else path, revision=revision)
    parts = os.fspath(path).split("/")
    inner = PurePosixPath(subfolder, *parts[2:])
    files = [inner] if parts[2:] else [inner / "*.safetensors", inner / "*.json"]
    patterns = {"allow_patterns": [*map(str, files)], "ignore_patterns": str(inner / "*/*")}
    download = need("huggingface_hub").snapshot_download
    try:
        folder = download("/".join(parts[:2]), revision=revision, **patterns, **hub)
    except Exception as error:  # The Hub's client has many ways to say no.
        cause = f"there is no such file or folder, and the Hub did not give it: {error!s:.400}"
        raise sb.FileError(path, None, cause) from error
    return sb.load(Path(folder, inner))


def _from_pretrained(
    path: str | os.PathLike[str],
    checkpoint: sb.Checkpoint,
    how: Any,
    device: torch.device,
    dtype: Any,
    auto_class: Any,
    options: dict[str, Any],
) -> Any:
    import transformers

    settings = without_config(checkpoint.metadata)
    if checkpoint.layout == schemes.GGUF:
        settings = gguf_config.of(checkpoint)
        if settings["model_type"] == "qwen2":
            del settings["attention_bias"]  # It always has those biases, and no such setting.
    if "model_type" not in settings:
        raise sb.FileError(path, None, "it has no config.json that names a model_type")
    if auto_class is None and "num_labels" in options and not _classifies(settings):
        auto_class = transformers.AutoModelForSequenceClassification
    source = how._source = Source(path, checkpoint, how.format, options, auto_class is not None)
    given = ", ".join(options) or (auto_class and auto_class.__name__)
    try:
        config = copy.deepcopy(options.pop("config", None))
        config = config or transformers.AutoConfig.for_model(**settings)
        device_map = options.pop("device_map", None)
        for name in [name for name in options if hasattr(config, name)]:
            setattr(config, name, options.pop(name))
        kind, config = _model_class(transformers, config, auto_class)
        loaded = kind.from_pretrained(
            None,
            config=config,
            state_dict=source.state_dict,
            quantization_config=how,
            device_map=device if device_map is None else device_map,
            dtype=dtype or config.dtype or torch.get_default_dtype(),
            **{"use_kernels": False} | options,
        )
    except Exception as error:  # transformers' checks of a config raise many kinds.
        if source.has_model or isinstance(error, sb.Error):
            raise
        if given:
            message = f"transformers makes no model of {path} with {given}: {str(error)[:300]}"
            raise sb.ArgumentError(message) from error
        cause = f"transformers has no model for its config: {str(error)[:120]}"
        raise sb.FileError(path, None, cause) from error
    model = loaded[0] if options.get("output_loading_info") else loaded
    methods.forget_quantizer(model)  # transformers would refuse to cast the model.
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    if options.get("generation_config") is None:
        _read_generation_config(transformers, model, checkpoint)
    return loaded


def _check_options(options: dict[str, Any], device: Any, auto_class: Any) -> None:
    for name in (name for name in _REFUSED if options.get(name) is not None):
        raise sb.ArgumentError(
            f"load_model takes no {name}; its path names the files, and its format quantizes them"
        )
    if options.get("device_map") is not None and device != "cpu":
        raise sb.ArgumentError("give either device or device_map, and not both")
    if auto_class is not None and not hasattr(auto_class, "from_pretrained"):
        raise sb.ArgumentError(
            f"auto_class is {auto_class!r}; expected a class, such as transformers.AutoModel"
        )


def _classifies(settings: dict[str, Any]) -> bool:
    return "Classification" in str(settings.get("architectures"))


def _model_class(transformers: Any, config: Any, auto_class: Any) -> tuple[Any, Any]:
    """By default the one that the config names, or else a causal one. It may take only a part of
    the config, which is returned with it.
    """
    kind: Any = auto_class or getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if is_model and (auto_class or isinstance(config, kind.config_class)):
        return kind, config
    # An Auto class cannot load without a path, so it only shows which class it stands for.
    with torch.device("meta"):
        auto_class = auto_class or transformers.AutoModelForCausalLM
        model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)
    return type(model), config if type(model.config) is type(config) else config.get_text_config()


def _read_generation_config(transformers: Any, model: Any, checkpoint: sb.Checkpoint) -> None:
    """transformers' own reader would let a damaged file pass for an absent one."""
    file = checkpoint._folder and checkpoint._folder / GENERATION_CONFIG
    if file and os.path.lexists(file) and model.can_generate():
        model.generation_config = own = transformers.GenerationConfig.from_dict(jsons.read(file))
        own._original_object_hash = hash(own)  # Unchanged, it may be saved with any oddity it has.
