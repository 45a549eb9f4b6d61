"""PyTorch operators and layers. They need core's extra `torch`."""

from torch.nn.modules.module import register_module_module_registration_hook as _register

from samebits.torch import adapters
from samebits.torch.linear import Linear
from samebits.torch.loading import load_model
from samebits.torch.models import quantize_model
from samebits.torch.parallel import ColumnParallelLinear, RowParallelLinear
from samebits.torch.saving import save_model
from samebits.torch.switchback import SwitchBackLinear

__all__ = [
    "ColumnParallelLinear",
    "Linear",
    "RowParallelLinear",
    "SwitchBackLinear",
    "load_model",
    "quantize_model",
    "save_model",
]

_register(adapters.on_new_child)  # type: ignore[arg-type]
