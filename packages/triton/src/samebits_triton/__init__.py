"""The Triton backend of samebits. Use it as `backend="triton"`."""

from samebits_triton.backend import TritonBackend

__all__ = ["TritonBackend"]
