"""transformers' stacks of experts as a linear layer for each matrix, which can be quantized."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.formats import stacks
from samebits.formats.layout import Layout


def projections(module: Any) -> tuple[str, ...]:
    """The names of its two stacks, if it is a module of experts that does nothing unusual."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    state = {*names, *(f"{name}_bias" for name in names if module.has_bias)}
    usual = module.state_dict().keys() == state and not vars(module).get("has_post_expert_norm")
    return names if usual else ()


class Experts(nn.Module):
    """Its layers are `INDEX.LEAF`, on the meta device at first.

    `leaves` has, for each stack, the layers whose results make up its own, in order. A stack that
    is whole in its file has none listed, and gets one of its own name.
    """

    def __init__(self, fused: Any, leaves: Mapping[str, Sequence[str]]) -> None:
        super().__init__()
        self._leaves = {stack: names or [stack] for stack, names in leaves.items()}
        self._whole = [stack for stack, names in leaves.items() if not names]
        self._is_transposed = fused.is_transposed
        for stack, names in self._leaves.items():
            weight = getattr(fused, stack)
            self.num_experts, rows, columns = (weight.mT if fused.is_transposed else weight).shape
            for index in map(str, range(self.num_experts)):
                expert: Any = self._modules.setdefault(index, nn.ModuleDict())
                for name in names:
                    sizes = columns, rows // len(names)
                    expert[name] = nn.Linear(*sizes, fused.has_bias, "meta", weight.dtype)
        # As a bound method, the default gate could not be pickled.
        gate = functools.partial(type(fused)._apply_gate, fused)
        self._activate = gate if fused.has_gate else fused.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ups, (down,) = self._leaves.values()
        results = hidden_states.new_zeros(*top_k_index.shape, hidden_states.shape[-1])
        for index in top_k_index.unique().tolist():  # type: ignore[no-untyped-call]
            expert: Any = self._modules[str(index)]
            tokens, ranks = torch.where(top_k_index == index)
            x = hidden_states[tokens]
            inner = self._activate(torch.cat([expert[name](x) for name in ups], -1))
            results[tokens, ranks] = expert[down](inner).to(results.dtype)
        return (results * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def restack(self, tensors: dict[str, Any], prefix: str) -> None:
        """Among a model's tensors, joins again those that came from one stack."""
        for stack in self._whole:
            for leaf, suffix in (("weight", ""), ("bias", "_bias")):
                names = [f"{prefix}.{index}.{stack}.{leaf}" for index in range(self.num_experts)]
                if names[0] in tensors:
                    whole = _stacked(f"{prefix}.{stack}", [tensors.pop(name) for name in names])
                    turned = self._is_transposed and leaf == "weight" and isinstance(whole, Tensor)
                    tensors[f"{prefix}.{stack}{suffix}"] = whole.mT if turned else whole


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
