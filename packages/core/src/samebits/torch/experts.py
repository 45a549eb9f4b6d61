"""transformers' stacks of experts as a linear layer for each matrix, which can be quantized."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.formats import stacks
from samebits.formats.layout import Layout
from samebits.torch.stacking import Stack


def projections(module: Any) -> tuple[str, ...]:
    """The names of its two stacks, if it is a module of experts that does nothing unusual."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    state = {*names, *(f"{name}_bias" for name in names if module.has_bias)}
    usual = module.state_dict().keys() == state and not vars(module).get("has_post_expert_norm")
    return names if usual else ()


def shape(fused: Any, stack: str) -> tuple[int, int, int]:
    """The numbers of experts, outputs and inputs."""
    weight = getattr(fused, stack)
    count, rows, columns = (weight.mT if fused.is_transposed else weight).shape
    return count, rows, columns


class Experts(nn.Module):
    """Its layers are `INDEX.LEAF`, on the meta device at first.

    `leaves` has, for each stack, the layers whose results make up its own, in order. A stack that
    is whole in its file has none listed, and gets one of its own name.

    If all the layers are folded, a call that needs no gradient runs all experts at once.
    """

    def __init__(self, fused: Any, leaves: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        self._leaves = {stack: names or [stack] for stack, names in leaves.items()}
        self._whole = [stack for stack, names in leaves.items() if not names]
        self._is_transposed = fused.is_transposed
        vars(self)["_empty"] = fused  # Its parameters are on the meta device, and not ours.
        for stack, names in self._leaves.items():
            self.num_experts, rows, columns = shape(fused, stack)
            dtype = getattr(fused, stack).dtype
            for index in map(str, range(self.num_experts)):
                expert: Any = self._modules.setdefault(index, nn.ModuleDict())
                for name in names:
                    sizes = columns, rows // len(names)
                    expert[name] = nn.Linear(*sizes, fused.has_bias, "meta", dtype)
        # As a bound method, the default gate could not be pickled.
        gate = functools.partial(type(fused)._apply_gate, fused)
        self._activate = gate if fused.has_gate else fused.act_fn
        self._stacks: dict[str, Stack] = {}
        self.register_load_state_dict_post_hook(Experts._stack)  # type: ignore[no-untyped-call]

    def names(self, stack: str) -> list[str]:
        """The layers that make up one of the fused module's stacks."""
        leaves = self._leaves.get(stack, ())
        return [f"{index}.{leaf}" for index in range(self.num_experts) for leaf in leaves]

    def matrices(self, stack: str, value: Tensor) -> list[Tensor]:
        """Views of a stack of weights or biases, in the order of `names`."""
        rows = value.mT if self._is_transposed and value.ndim == 3 else value
        return [part for expert in rows for part in expert.chunk(len(self._leaves[stack]))]

    def take_biases(self) -> None:
        """From the fused module, which is then emptied again."""
        fused = vars(self)["_empty"]
        for stack in self._leaves if fused.has_bias else ():
            biases = self.matrices(stack, getattr(fused, f"{stack}_bias").detach())
            for name, bias in zip(self.names(stack), biases, strict=True):
                self.get_submodule(name).bias = nn.Parameter(bias.clone())
        fused.to("meta")

    def _layers(self) -> dict[str, list[Any]]:
        """For each leaf, every expert's."""
        experts: list[Any] = [self._modules[str(index)] for index in range(self.num_experts)]
        names = [name for names in self._leaves.values() for name in names]
        return {name: [expert._modules[name] for expert in experts] for name in names}

    def _is_stacked(self, layers: Mapping[str, Sequence[Any]]) -> bool:
        return bool(self._stacks) and all(self._stacks[name].holds(layers[name]) for name in layers)

    def _stack(self, *_: object) -> None:
        """After anything that gives the layers new weights."""
        if not self._is_stacked(layers := self._layers()):
            self._stacks = {}
            if all(map(Stack.can_hold, layers.values())):
                self._stacks = {name: Stack(each) for name, each in layers.items()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._stack()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stacks": {}}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_stacks": {}, **state})  # type: ignore[no-untyped-call]
        self._stack()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        layers = self._layers() if self._stacks else {}
        if self._is_stacked(layers) and not self._needs_grad(hidden_states):
            results = self._at_once(hidden_states, top_k_index.int(), layers)
            # transformers marks a choice that another rank serves with the number of experts.
            results = results.masked_fill((top_k_index == self.num_experts)[..., None], 0)
        else:
            results = self._in_turn(hidden_states, top_k_index)
        return (results * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _needs_grad(self, x: Tensor) -> bool:
        return torch.is_grad_enabled() and (
            x.requires_grad or any(bias.requires_grad for bias in self.parameters())
        )

    def _at_once(self, x: Tensor, experts: Tensor, layers: Mapping[str, Sequence[Any]]) -> Tensor:
        ups, (down,) = self._leaves.values()
        parts = [self._stacks[name].multiply(x, experts, layers[name]) for name in ups]
        inner = self._activate(torch.cat(parts, -1).flatten(0, 1)).unflatten(0, experts.shape)
        return self._stacks[down].multiply(inner, experts, layers[down]).to(x.dtype)

    def _in_turn(self, hidden_states: Tensor, top_k_index: Tensor) -> Tensor:
        ups, (down,) = self._leaves.values()
        results = hidden_states.new_zeros(*top_k_index.shape, hidden_states.shape[-1])
        for index in top_k_index[top_k_index != self.num_experts].unique().tolist():  # type: ignore[no-untyped-call]
            expert: Any = self._modules[str(index)]
            tokens, ranks = torch.where(top_k_index == index)
            x = hidden_states[tokens]
            inner = self._activate(torch.cat([expert[name](x) for name in ups], -1))
            results[tokens, ranks] = expert[down](inner).to(results.dtype)
        return results

    def fused(self) -> nn.Module:
        """transformers' own module again, once all the layers are floats."""
        module, layers = copy.copy(vars(self)["_empty"]), self._layers()
        module._parameters = dict(module._parameters)
        for stack, names in self._leaves.items():
            for leaf, suffix in (("weight", ""), ("bias", "_bias")):
                parts = [[getattr(layer, leaf) for layer in layers[name]] for name in names]
                if (first := parts[0][0]) is not None:
                    whole = torch.cat([torch.stack(each) for each in parts], 1).detach()
                    whole = whole.mT if self._is_transposed and leaf == "weight" else whole
                    value = nn.Parameter(whole.contiguous(), first.requires_grad)
                    setattr(module, stack + suffix, value)
        result: nn.Module = module.train(self.training)
        return result

    def restack(self, tensors: dict[str, Any], prefix: str) -> None:
        """Among a model's tensors, joins again those that came from one stack."""
        for stack in self._leaves:
            # Biases are floats, and a stack of those fits every layout.
            for leaf, suffix in [("bias", "_bias")] + [("weight", "")] * (stack in self._whole):
                names = [f"{prefix}.{index}.{stack}.{leaf}" for index in range(self.num_experts)]
                if names[0] in tensors:
                    whole = _stacked(f"{prefix}.{stack}", [tensors.pop(name) for name in names])
                    transposed = (
                        self._is_transposed and leaf == "weight" and isinstance(whole, Tensor)
                    )
                    tensors[f"{prefix}.{stack}{suffix}"] = whole.mT if transposed else whole


def _stacked(stack: str, parts: Sequence[Any]) -> Any:
    first = parts[0]
    if len({type(part) for part in parts}) > 1:
        raise sb.UnsupportedError(f"{stack} is one tensor in a file, and is only partly quantized")
    if isinstance(first, Tensor):
        return torch.stack(list(parts))
    layout = Layout.of(first.layout.encoding, (len(parts), *first.shape))
    planes = {
        name: first.planes[name]
        if name in stacks.shared_planes(layout)
        else torch.stack([part.planes[name] for part in parts]).reshape(extent.shape)
        for name, extent in layout.planes.items()
    }
    return sb.QuantizedTensor(layout, first.dtype, planes, first._groups)
