"""The `quantization_config` of transformers' `from_pretrained`. Importing this registers it."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import samebits as sb
from samebits.backend import registry
from samebits.files.gguf.mix import MIXES
from samebits.formats.encoding import Encoding
from samebits.torch import methods, reproducible
from samebits.torch.builder import folds
from samebits.torch.operands import check_arithmetic, check_encoding
from samebits.torch.replacing import Replacements

if TYPE_CHECKING:
    from samebits.torch.source import Source


@register_quantization_config(methods.QUANT_METHOD)
class SamebitsConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Has `from_pretrained` quantize a float checkpoint to `format`, one tensor at a time.

    `format` may also be a mix of llama.cpp's, such as "q4_k_m", and `params` are the format's.
    With `fold`, a weight that cannot be folded is left unfolded, with a warning. `reproducible`
    gives the model the weights and the logits of `samebits.Model`. With `exact=False` the layers
    use torch's matmul, and `fold` has no effect.
    """

    _source: "Source | None" = None
    """The checkpoint that `load_model` has opened."""

    def __init__(
        self,
        format: str | None,
        fold: bool = True,
        reproducible: bool = False,
        *,
        backend: str | None = None,
        exact: bool = True,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        **params: Any,
    ) -> None:
        params.pop("quant_method", None)  # `from_dict` passes it back.
        if format is None and (include or exclude or params):
            raise sb.ArgumentError(f"{[*params, 'include or exclude'][0]} needs a format")
        if backend is not None:
            registry.get_backend(backend)
        if fold is True and not exact:
            fold = False  # It is the default, so the caller need not have asked for it.
        check_arithmetic(exact, fold)
        if reproducible not in (False, True):
            raise sb.ArgumentError(f"reproducible is {reproducible!r}; expected True or False")
        if reproducible and (include or exclude):
            raise sb.ArgumentError(
                "reproducible=True quantizes every layer, so it takes no include or exclude"
            )
        if reproducible and not exact:
            raise sb.ArgumentError("reproducible=True needs an exact matmul, so not exact=False")
        if format is not None:
            encoding = Encoding.of(MIXES.get(str(format), format), params)
            check_encoding(encoding, exact, folds(encoding, exact, fold))
            # As JSON can hold them. None asks for the default.
            params = {key: encoding.params.get(key) for key in params if params[key] is not None}
        self.quant_method: Any = methods.QUANT_METHOD
        self.format, self.params = format, params
        self.fold, self.reproducible, self.backend, self.exact = fold, reproducible, backend, exact
        self.include, self.exclude = (
            [p] if isinstance(p, str) else [*p] for p in (include, exclude)
        )

    def to_dict(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key not in ("params", "_source")}
        return own | self.params

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamebitsConfig) and self.to_dict() == other.to_dict()


@register_quantizer(methods.QUANT_METHOD)
class SamebitsQuantizer(HfQuantizer):  # type: ignore[misc]
    """transformers loads the float model, and hands over the weights that are to be quantized."""

    quantization_config: SamebitsConfig
    is_trainable = is_qat_trainable = is_compileable = True  # What stays float can be trained.
    _replacements: Replacements | None = None

    def __init__(self, quantization_config: SamebitsConfig, **_: Any) -> None:
        # No file has a layout of this name, so even one whose config names it has floats.
        super().__init__(quantization_config, pre_quantized=False)
        config = quantization_config
        if config.format is None and not config.reproducible and config._source is None:
            raise sb.ArgumentError(
                "SamebitsConfig needs a format; samebits.torch.load_model opens a checkpoint that "
                "is quantized already"
            )

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """transformers calls it again once it has turned a word such as "auto" into a map."""
        self._device_map = device_map
        places = {str(each) for each in device_map.values()} if isinstance(device_map, dict) else ()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            name = next(n for n, each in device_map.items() if str(each) in ("disk", "cpu"))
            raise sb.DeviceError(
                f"device_map offloads {name or 'the model'} to {device_map[name]}, and a quantized "
                "model cannot be offloaded. Give it more GPU memory, take a smaller format, or run "
                'all of it with device_map="cpu"'
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        config = self.quantization_config
        if config._source is not None:
            config._source.has_model = True
        if getattr(model.config, "distributed_config", None) is not None:
            raise sb.UnsupportedError(
                "transformers cannot cut quantized layers among ranks; samebits.torch has "
                "ColumnParallelLinear and RowParallelLinear for that"
            )
        if config.reproducible:
            reproducible.check(model.config)
        self._replacements = Replacements(model, config, checkpoint_files or ())
        # A weight that was cast to the model's dtype first would be rounded twice.
        plan = model._get_dtype_plan(model.dtype)
        uncast = {f"^{re.escape(name)}$": None for name in self._replacements.wanted}
        model._get_dtype_plan = lambda _: uncast | plan

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._replacements is not None and param_name in self._replacements.wanted

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        sizes = {} if self._replacements is None else self._replacements.sizes
        return sizes.get(param_name, param.numel() * param.element_size()) / (param.numel() or 1)

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def _device(self, name: str) -> torch.device:
        return torch.device(get_device(self._device_map, name))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        config, replacements = self.quantization_config, self._replacements
        assert replacements is not None
        del self._replacements, model._get_dtype_plan
        replacements.swap()
        if config.reproducible:
            reproducible.swap(model, config.backend, config.fold)
        methods.update(model)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True


class _Quantize(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: SamebitsQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        replacements, device = self._quantizer._replacements, self._quantizer._device
        assert replacements is not None
        return {
            name: replacements.take(name, value[0] if isinstance(value, list) else value, device)
            for name, value in input_dict.items()
        }
