"""PyTorch operators and layers. They need core's extra `torch`."""

from typing import TYPE_CHECKING, Any

from torch.nn.modules.module import register_module_module_registration_hook as _register

from samebits.torch import adapters
from samebits.torch.linear import Linear
from samebits.torch.loading import load_model
from samebits.torch.models import quantize_model
from samebits.torch.parallel import ColumnParallelLinear, RowParallelLinear
from samebits.torch.reproducible.functions import log_softmax
from samebits.torch.saving import save_model
from samebits.torch.switchback import SwitchBackLinear

if TYPE_CHECKING:
    from samebits.torch.quantizer import SamebitsConfig as SamebitsConfig

__all__ = [
    "ColumnParallelLinear",
    "Linear",
    "RowParallelLinear",
    "SwitchBackLinear",
    "load_model",
    "log_softmax",
    "quantize_model",
    "save_model",
]
_LAZY = ("SamebitsConfig",)
"""Public too. They need transformers, which takes seconds to import and may be absent."""

_register(adapters.on_new_child)  # type: ignore[arg-type]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from samebits.torch import quantizer

    return getattr(quantizer, name)
