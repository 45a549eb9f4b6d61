"""The CUDA backend of samebits. Use it as `backend="cuda"`."""

from samebits_cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
