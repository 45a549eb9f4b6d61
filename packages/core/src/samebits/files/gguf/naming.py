"""A checkpoint's names and metadata, when it moves between GGUF and safetensors."""

from samebits.files.checkpoint import Checkpoint
from samebits.files.gguf import llama
from samebits.files.schemes import GGUF


def for_layout(source: Checkpoint, layout: str) -> Checkpoint:
    """A transformers model gets llama.cpp's names. Bare tensors, and a GGUF's, keep theirs."""
    if (layout == GGUF) == (source.layout == GGUF):
        return source._derive(source._entries, layout, source.metadata)
    if layout == GGUF and "model_type" in source.metadata:
        return llama.as_gguf(source)
    return source._derive(source._entries, layout, {})
