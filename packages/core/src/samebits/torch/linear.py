"""A linear layer whose weight is quantized and frozen."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.torch import fallback, held, ops, placeholder, product
from samebits.torch.folding import Fold
from samebits.torch.operands import check_encoding, check_operands, device_of, quantize_weight


class Linear(nn.Linear):
    """`nn.Linear` on `samebits.matmul`. It keeps only the weight that the backend has prepared.

    With `exact=False` it decodes the weight at each call and uses torch's matmul. With
    `fold=True` it has the folded matmul, and a weight with outliers raises `OutlierError`.
    """

    _share = ""
    """Which part of a larger weight this is, for the keys of its state."""
    _fold: Fold | None = None
    _original: sb.QuantizedTensor | None = None
    """What is saved, if a loader had to give the layer another format."""
    _unfolded_because: str | None = None
    _was_transposed = False
    """Whether it took the place of GPT-2's `Conv1D`."""
    _tied_to: str | None = None
    """The name of the checkpoint's tensor, if a loader gave another layer a copy of it too."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        format: str,
        backend: str | None = None,
        exact: bool = True,
        fold: bool = False,
        **params: Any,
    ) -> None:
        start = nn.Linear(in_features, out_features, bias, device, dtype)
        w = quantize_weight(start.weight, format, backend, params)
        check_encoding(w.layout.encoding, exact, fold)
        self._begin(w, start.bias, backend, start.weight.device, exact, Fold() if fold else None)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        format: str,
        *,
        backend: str | None = None,
        exact: bool = True,
        fold: bool = False,
        **params: Any,
    ) -> Self:
        """Quantizes a layer's weight, and shares its bias."""
        w, device = quantize_weight(linear.weight, format, backend, params), linear.weight.device
        layer = cls.from_quantized(
            w, linear.bias, backend=backend, device=device, exact=exact, fold=fold
        )
        return layer.train(linear.training)

    @classmethod
    def from_quantized(
        cls,
        w: sb.QuantizedTensor,
        bias: Tensor | None = None,
        *,
        backend: str | None = None,
        device: Any = None,
        exact: bool = True,
        fold: bool = False,
        check_outliers: bool = True,
    ) -> Self:
        """`device` defaults to that of w's planes if they are torch's, or else to the CPU."""
        check_operands(w, bias, exact, fold)
        how = Fold(check_outliers) if fold else None
        return cls._of(w, bias, backend, device_of(w, device), exact, how)

    @classmethod
    def _of(cls, *arguments: Any) -> Self:
        """A layer from the arguments of `_begin`, without the random weight of `__init__`."""
        layer = cls.__new__(cls)
        layer._begin(*arguments)
        return layer

    def _begin(
        self,
        w: sb.QuantizedTensor,
        bias: Tensor | None,
        backend: str | None,
        device: torch.device,
        exact: bool,
        fold: Fold | None,
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = w.shape
        self.exact, self._backend, self._fold = exact, backend, fold
        self._dtype: torch.dtype = getattr(torch, w.dtype)
        self._hold(w, device)
        device = self._held.device
        if bias is not None and not (isinstance(bias, nn.Parameter) and bias.device == device):
            bias = nn.Parameter(bias.detach().to(device))
        self.register_parameter("bias", bias)

    def _hold(self, w: sb.QuantizedTensor, device: torch.device) -> None:
        if self._fold and self._fold.if_possible:
            choice = fallback.choose(w, self._backend, device)
            self._held, self._unfolded_because, self._original = choice
        else:
            self._held = held.hold(w, self._fold, self._backend, device)

    def _stored(self) -> sb.QuantizedTensor:
        if self._original is None:
            return self.quantized_weight()
        return held.with_tensors(self._original, self._held.device)

    def _floats(self, dtype: torch.dtype) -> Tensor:
        if self._original is None:
            return self._held.floats(dtype)
        return held.as_tensor(sb.dequantize(self._original, dtype)).to(self._held.device)

    @property
    def format(self) -> str:
        return self._held.prepared.format

    @property
    def backend(self) -> str:
        return self._held.prepared.backend

    @property
    def folded(self) -> bool:
        return self._held.prepared.folded

    @property
    def weight(self) -> Tensor:
        return placeholder.of(self, self._held.prepared.shape, self._dtype, self._held.device)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        placeholder.check_own(self, value)

    def quantized_weight(self) -> sb.QuantizedTensor:
        """A copy of the weight in its format's own planes, on the layer's device."""
        return self._held.stored()

    def forward(self, input: Tensor) -> Tensor:
        own = self._held
        y: Tensor | None = own.joint and own.joint.result(own.index, input)
        if y is None:
            y = product.multiply(ops.autocast(input), own, self.bias, self.out_features, self.exact)
        return y

    def extra_repr(self) -> str:
        encoding = self._held.prepared.layout.encoding
        settings = f"backend={self.backend}, exact={self.exact}" + ", fold=True" * self.folded
        return f"{super().extra_repr()}, {encoding}, {settings}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`fn` would cast the scales too, so it only shows where the weight is to go."""
        probe = fn(torch.empty(0, dtype=self._dtype, device=self._held.device))
        if probe.device != self._held.device:
            self._held = held.moved(self._held, self._backend, probe.device)
        self._dtype = probe.dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _key(self, prefix: str, plane: str) -> str:
        """Planes alone tell neither nf4 from fp4, nor a flat weight from its transpose."""
        shape = f"{self.out_features}x{self.in_features}{self._share}"
        return f"{prefix}weight.{(self._original or self).format}.{shape}.{plane}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        _refuse_transformers_saving()
        for name, plane in self._stored().planes.items():
            destination[self._key(prefix, name)] = plane
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:
        *_, missing_keys, _, errors = more
        old, others = self._original or self._held.prepared, dict(state_dict)
        encoding = old.layout.encoding
        names = [n for n, p in encoding.format.planes.items() if p.optional or n in encoding.planes]
        planes = {n: others.pop(key) for n in names if (key := self._key(prefix, n)) in others}
        if not planes:
            missing_keys.extend(self._key(prefix, name) for name in encoding.planes)
        else:
            try:
                w = sb.QuantizedTensor.from_planes(
                    old.format, old.shape, planes, dtype=old.dtype, **old.params
                )
                self._hold(w, self._held.device)
                if cause := self._unfolded_because:
                    warnings.warn(f"{prefix}weight was left unfolded ({cause})", stacklevel=2)
            except sb.Error as error:
                errors.append(f"{prefix}weight: {error}")
        super()._load_from_state_dict(others, prefix, *more)

    def __getstate__(self) -> dict[str, Any]:
        w = self._stored()
        stored = (w.format, w.shape, dict(w.planes), {"dtype": w.dtype, **w.params})
        return {**super().__getstate__(), "_held": stored}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        format, shape, planes, params = state["_held"]
        w = sb.QuantizedTensor.from_planes(format, shape, planes, **params)
        self._hold(w, next(iter(planes.values())).device)


def _refuse_transformers_saving() -> None:
    """transformers would write the planes under names that no loader knows, and later load such
    layers with random weights. A layer has no link to its model, so only its caller can tell.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") in (__package__, "torch.nn.modules"):
        frame = frame.f_back
    caller = frame and (frame.f_globals.get("__name__"), frame.f_code.co_name)
    if caller == ("transformers.modeling_utils", "save_pretrained"):
        raise sb.UnsupportedError(
            "transformers cannot save quantized layers; use samebits.torch.save_model"
        )
