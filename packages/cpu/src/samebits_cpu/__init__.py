"""The CPU backend of samebits. Use it as `backend="cpu"`."""

from samebits_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
