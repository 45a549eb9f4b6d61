"""The layers that take the place of a model's own, made while transformers loads its weights.

They wait aside until the loading is over, since transformers initializes, ties and places the
layers that it knows. Those keep an empty weight until then.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from accelerate import hooks
from torch import Tensor, nn

import samebits as sb
from samebits.files import schemes
from samebits.files.gguf.mix import MIXES
from samebits.files.schemes.gpt_oss import GptOss
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.model.tensors import USUAL_FORMAT
from samebits.torch import experts, mixes, models, renaming, reproducible, ties
from samebits.torch.builder import Builder
from samebits.torch.decoding import QUANTIZED, is_transposed, linear_of
from samebits.torch.embedding import Embedding
from samebits.torch.operands import quantize_weight

if TYPE_CHECKING:
    from samebits.torch.quantizer import SamebitsConfig

_Devices = Callable[[str], torch.device]
"""Gives the device of a parameter, by its name."""


class Replacements:
    """`model` is on the meta device, and `files` are those that transformers is about to read."""

    def __init__(self, model: Any, config: "SamebitsConfig", files: Sequence[str]) -> None:
        self._model, self._config, self._source = model, config, config._source
        self._builder = Builder(config.backend, config.exact, config.fold)
        self._groups = ties.groups(model)  # Before `match` unties any.
        self._tied = {name: group for group in self._groups for name in group}
        self._meta_tensors: dict[str, Tensor] = model.state_dict()
        self._dtype_plan = model._get_dtype_plan(model.dtype)
        self._made: dict[str, nn.Module] = {}
        self._error: Exception | None = None
        self._packed = {} if self._source is None else self._source.match(model)
        leaves = self._usual_leaves() if self._source is None else self._source.leaves
        self._experts = {
            prefix: experts.Experts(model.get_submodule(prefix), leaves[prefix])
            for prefix in leaves
        }
        for prefix, module in self._experts.items():
            model.set_submodule(prefix, module)
        self._old = dict(model.named_modules(remove_duplicate=False))
        self._encodings = self._choose(files)
        for prefix, module in list(self._experts.items()):
            model.set_submodule(prefix, vars(module)["_empty"])
            layers = (name for stack in module._leaves for name in self._layers(prefix, stack))
            if self._source is None and self._encodings.keys().isdisjoint(layers):
                del self._experts[prefix]
        self.sizes = {
            name: self._size(name) for name in self._meta_tensors if self._is_replaced(name)
        }
        """The bytes that each parameter will take, of those that are replaced."""
        self.wanted = {alias for name in self.sizes for alias in self._aliases(name)}
        """The parameters that `take` must be given."""

    def _usual_leaves(self) -> dict[str, dict[str, list[str]]]:
        """For each module of experts, as `Experts` takes them."""
        _, converters = renaming.rules(self._model)
        # Most layouts have no room for a stack, so its matrices get names of their own.
        is_whole = schemes.holding(str(self._config.format)) in (None, schemes.GGUF, GptOss.name)
        return {
            prefix: {
                stack: renaming.usual_leaves(converters, prefix, stack) or [stack] * (not is_whole)
                for stack in stacks
            }
            for prefix, module in self._model.named_modules()
            if (stacks := experts.projections(module))
        }

    def _choose(self, files: Sequence[str]) -> dict[str, Encoding]:
        """For each layer whose floats are to be quantized."""
        model, config = self._model, self._config
        format, patterns = config.format, (config.include, config.exclude)
        if self._source is not None and self._source.is_quantized:
            left = reproducible.float_layers(model) if config.reproducible else ()
            usual = Encoding.of(USUAL_FORMAT, {})
            return {name: usual for name in left if f"{name}.weight" not in self._packed}
        if config.reproducible or format in MIXES:
            return mixes.as_in_model(model, config, files)
        if format is None:
            return {}
        arithmetic = config.exact, config.fold
        chosen, params = models.choose(
            model, format, config.params, *arithmetic, *patterns, tied=self._tied
        )
        return dict.fromkeys(chosen, Encoding.of(format, params))

    def _layers(self, prefix: str, leaf: str) -> list[str]:
        """Those whose weights make up a parameter of the float model."""
        if prefix in self._experts:
            return [f"{prefix}.{name}" for name in self._experts[prefix].names(leaf)]
        return [prefix] if leaf == "weight" else []

    def _aliases(self, name: str) -> list[str]:
        """All the names of a parameter. A checkpoint may have a tied one under any of them."""
        return [name] if name in self._packed else self._tied.get(name, [name])

    def _is_replaced(self, name: str) -> bool:
        prefix, _, leaf = name.rpartition(".")
        is_chosen = prefix in self._encodings or prefix in self._experts
        return name in self._packed or (is_chosen and bool(self._layers(prefix, leaf)))

    def _size(self, name: str) -> int:
        if name in self._packed:
            return sum(entry.nbytes for entry in self._packed[name])
        (prefix, _, leaf), total = name.rpartition("."), 0
        for layer in self._layers(prefix, leaf):
            rows = models.outputs_by_inputs(self._old[layer], self._old[layer].weight)
            encoding = self._encodings.get(layer)
            total += (rows if encoding is None else Layout.of(encoding, tuple(rows.shape))).nbytes
        return total

    def _dtype(self, name: str) -> torch.dtype:
        """Some models keep a few modules in float32."""
        plan = self._dtype_plan.items()
        found = (to for key, to in plan if re.search(key.replace("*", ".*"), name))
        return next(found, self._meta_tensors[name].dtype)

    def take(self, name: str, value: Tensor, devices: _Devices) -> Tensor:
        """Makes the layers of a parameter, and returns what the float model is to hold."""
        meta, dtype, aliases = self._meta_tensors[name], self._dtype(name), self._aliases(name)
        if name not in self._packed and value.shape != meta.shape:
            self.wanted.discard(name)  # transformers refuses it, or starts it afresh if told to.
        if name not in self.wanted:
            return value.to(dtype)
        # transformers would bury an error in a report, so it is raised when the loading is over.
        if self._error is None:
            try:
                self._make(name, value, devices)
            except Exception as error:
                self._error = error
        if not all(alias in self.sizes for alias in aliases):
            return value.to(dtype)
        return torch.empty((*meta.shape[:-1], 0), dtype=dtype, device=devices(name))

    def _make(self, name: str, value: Tensor, devices: _Devices) -> None:
        config = self._config

        @functools.lru_cache(1)  # Tied layers have one weight.
        def quantized(floats: Tensor, encoding: Encoding) -> sb.QuantizedTensor:
            params = dict(encoding.params)
            return quantize_weight(floats, encoding.format.name, config.backend, params)

        for alias in (each for each in self._aliases(name) if each in self.sizes):
            prefix, _, leaf = alias.rpartition(".")
            if alias != name and prefix in self._made:
                continue
            parts: Iterable[Any]
            if self._source is not None and name in self._packed:
                parts = self._source.matrices(name)
            elif prefix in self._experts:
                parts = self._experts[prefix].matrices(leaf, value.to(devices(alias)))
            else:
                parts = [models.outputs_by_inputs(self._old[prefix], value.to(devices(alias)))]
            with contextlib.nullcontext() if self._source is None else self._source.blame(name):
                for layer, w in zip(self._layers(prefix, leaf), parts, strict=True):
                    if layer in self._encodings:
                        models.check_weight(layer, w)
                        w = quantized(w, self._encodings[layer])
                    self._made[layer] = self._layer(layer, w, self._dtype(alias), devices(alias))

    def _layer(self, name: str, w: Any, dtype: torch.dtype, device: torch.device) -> nn.Module:
        """It gets its bias later."""
        old = self._old[name]
        if isinstance(w, Tensor):
            own = w.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
            return linear_of(nn.Parameter(own.detach()), None)
        if isinstance(old, nn.Embedding):
            return Embedding(w, dtype, old.padding_idx).to(device)
        layer = self._builder.linear(name, w, None, device).to(dtype)
        layer._was_transposed = is_transposed(old)
        return layer

    def swap(self) -> None:
        """Once transformers has loaded the rest. A layer that the checkpoint lacks stays float."""
        if self._error is not None:
            raise self._error
        model = self._model
        for name in sorted(self.wanted & self.sizes.keys()):
            (prefix, _, leaf), value = name.rpartition("."), model.get_parameter(name)
            # transformers asks only about the first of the weights that it cuts from one tensor.
            is_loaded = getattr(value, "_is_hf_initialized", False) and name not in self._tied
            if self._layers(prefix, leaf)[0] not in self._made and (is_loaded or leaf != "weight"):
                self._make(name, value, lambda each: model.get_parameter(each).device)
        for prefix, module in self._experts.items():
            _replace(model, prefix, module)
            module.take_biases()
        for name, layer in self._made.items():
            if not isinstance(layer, Embedding):
                layer.register_parameter("bias", model.get_submodule(name).bias)
            _replace(model, name, layer)
        for module in self._experts.values():
            module._stack()
        self._untie()
        self._check_shapes()
        self._builder.warn(self._old)

    def _untie(self) -> None:
        """Layers cannot share a quantized weight, so each has a copy."""
        for names in self._groups:
            layers = [self._made.get(name.removesuffix(".weight")) for name in names]
            if any(layers):
                ties.untie(self._model, names)
            for name, layer in zip(names, layers, strict=True):
                is_copy = self._source is None or name in self._source.shared
                if is_copy and isinstance(layer, QUANTIZED):
                    layer._tied_to = names[0]

    def _check_shapes(self) -> None:
        """Under a quantizer, older versions of transformers take a tensor of any shape."""
        for name, value in self._model.named_parameters():
            if value.shape != (shape := self._meta_tensors.get(name, value).shape):
                raise sb.ShapeError(
                    f"the checkpoint's {name} has shape {tuple(value.shape)}, and the config needs "
                    f"{tuple(shape)}"
                )


def _replace(model: nn.Module, name: str, new: nn.Module) -> None:
    """On several devices, a module has a hook that moves its inputs."""
    old = model.get_submodule(name)
    if (hook := vars(old).get("_hf_hook")) is not None:
        hooks.remove_hook_from_module(old)
        hooks.add_hook_to_module(new, hook)
    model.set_submodule(name, new.train(old.training))
