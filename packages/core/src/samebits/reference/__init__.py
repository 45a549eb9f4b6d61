"""The spec in NumPy: the backend that every other one is compared with."""

from samebits.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
