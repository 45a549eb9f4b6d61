"""One matmul for a block's Q, K and V, and one for its gate and up, when transformers decodes.

With few tokens, a launch costs as much as streaming a small weight. A row's result depends on no
other row, so joining changes no bit. The layers stay as they are, for peft and for checkpoints. The
first multiplies for them all, but only within a call of their owner, whose code is known to give
them one input and to take results whose rows are not adjacent.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samebits.folding.tiling import ROWS
from samebits.ops.fold import can_join
from samebits.torch import held, ops, product
from samebits.torch.folding import BUFFERS
from samebits.torch.linear import Linear

FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma2", "Gemma3")
_SIBLINGS = {
    **{f"{family}Attention": ("q_proj", "k_proj", "v_proj") for family in FAMILIES},
    **{f"{family}MLP": ("gate_proj", "up_proj") for family in FAMILIES},
}
_MOST_TOKENS = 16
_HOOKS = "_joining_hooks"


class _Call:
    """One call of the owner."""

    def __init__(self, biases: list[Any]) -> None:
        self.biases = biases
        self.results: tuple[Tensor | None, dict[int, Tensor]] = None, {}
        """An input, and what each layer has yet to collect. It is one value, for threads' sake."""


class Joint:
    """It takes over the layers' tiles, and gives each layer a view. It lives as long as those."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        backend, like = layers[0]._backend, layers[0]._held
        self.widths = [layer.out_features for layer in layers]
        self.call: _Call | None = None
        tiles, rows = held.buffers_alike([layer._held for layer in layers])
        buffers = {"tiles": torch.cat(tiles, 1), "rows": torch.cat(rows)}
        self._whole = held.hold_tiles(like, buffers, backend, like.device, sum(self.widths))
        whole, start = self._whole.prepared._parts[0], 0
        for index, (layer, own) in enumerate(zip(layers, rows, strict=True)):
            stop = start + len(own)
            views = {
                "tiles": whole["tiles"][:, start // ROWS : stop // ROWS],
                "rows": whole["rows"][start:stop],
            }
            layer._held = held.hold_tiles(layer._held, views, backend, like.device)
            layer._held.joint, layer._held.index, start = self, index, stop

    def result(self, index: int, x: Tensor) -> Tensor | None:
        """That of one of the layers, or None if the layer has to multiply for itself."""
        if (call := self.call) is None:
            return None
        # Autograd would add a joint gradient's terms in another order, and let no view change.
        if index == 0 and not torch.is_grad_enabled() and x.numel() <= _MOST_TOKENS * x.shape[-1]:
            bias = None if call.biases[0] is None else torch.cat(call.biases)
            y = product.multiply(ops.autocast(x), self._whole, bias, sum(self.widths), True)
            call.results = x, dict(enumerate(torch.split(y, self.widths, -1)))
        multiplied, results = call.results
        return results.pop(index, None) if multiplied is x else None


def update(model: nn.Module) -> None:
    """Joins the layers that can be joined and are not, and unhooks owners that have none."""
    has_joined = False
    for owner in model.modules():
        kind = type(owner)
        if kind.__name__ not in _SIBLINGS or not kind.__module__.startswith("transformers."):
            continue
        if _joint(layers := _layers(owner)) is None:
            has_joined |= _join_anew(layers)
        if _joint(layers) is None:
            for hook in vars(owner).pop(_HOOKS, ()):
                hook.remove()
        elif _HOOKS not in vars(owner):
            vars(owner)[_HOOKS] = (
                owner.register_forward_pre_hook(_enter),
                owner.register_forward_hook(_leave, always_call=True),
            )
    if has_joined:
        torch.cuda.empty_cache()  # The layers' own tiles are half of the model.


def _join_anew(layers: Sequence[Any]) -> bool:
    """Whether any can be joined. One that is left over lets go of its former joint's memory."""
    joinable = _joinable(layers)
    count = len(Joint(joinable).widths) if len(joinable) > 1 else 0
    for layer in layers[count:]:
        if isinstance(layer, Linear) and (own := layer._held).joint is not None:
            copies = {n: held.as_tensor(own.prepared._parts[0][n]).clone() for n in BUFFERS}
            layer._held = held.hold_tiles(own, copies, layer._backend, own.device)
    return count > 0


def _children(owner: nn.Module) -> list[Any]:
    return [owner._modules.get(name) for name in _SIBLINGS[type(owner).__name__]]


def _layers(owner: nn.Module) -> list[Any]:
    """Without peft's wrappers."""
    return [getattr(child, "base_layer", child) for child in _children(owner)]


def _joinable(layers: Sequence[Any]) -> list[Linear]:
    """The first so many. In a mix of formats, V often has another than Q and K."""

    def fits(layer: Any) -> bool:
        if type(layer) is not Linear or not layer.folded:
            return False
        first, own = layers[0]._held.prepared, layer._held.prepared
        kinds = {(w.backend, w.device, w.shape[1]) for w in (own, first)}
        return own._backend._strided_tiles and len(kinds) == 1 and can_join(own, first)

    return list(itertools.takewhile(fits, layers))


def _joint(layers: Sequence[Any]) -> Joint | None:
    """None once one of its layers was replaced, moved or loaded."""
    joint: Joint | None = layers[0]._held.joint if isinstance(layers[0], Linear) else None
    for index in range(0 if joint is None else len(joint.widths)):
        own = layers[index]._held if isinstance(layers[index], Linear) else None
        if own is None or own.joint is not joint or own.index != index:
            return None
    return joint


def _enter(owner: nn.Module, _: Any) -> None:
    if torch.is_grad_enabled() or (joint := _joint(layers := _layers(owner))) is None:
        return
    biases = [layer.bias for layer in layers[: len(joint.widths)]]
    # A hook might change the input in place between two of the layers.
    is_hooked = any(e._forward_pre_hooks or e._forward_hooks for e in (*_children(owner), *layers))
    # An offloaded bias is on the meta device until its own layer is called.
    places = {None if each is None else each.device for each in biases}
    if not is_hooked and places in ({None}, {layers[0]._held.device}):
        joint.call = _Call(biases)


def _leave(owner: nn.Module, *_: Any) -> None:
    if (joint := _joint(_layers(owner))) is not None:
        joint.call = None
