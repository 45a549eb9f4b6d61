"""PyTorch operators and layers. They need core's extra `torch`."""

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
