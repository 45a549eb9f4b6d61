"""A Flux.1 transformer in one file, as most GGUFs have it, under the names of diffusers."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

import samebits as sb
from samebits.files.checkpoint import Entry
from samebits.formats.layout import Layout
from samebits.ops import cutting
from samebits.torch.renaming import Entries

# A file with this prefix may hold the text encoders and the autoencoder too.
_PREFIX = "model.diffusion_model."
_ENDS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    **{
        f"{old}_in.{layer}_layer": f"time_text_embed.{new}_embedder.linear_{number}"
        for old, new in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for layer, number in (("in", 1), ("out", 2))
    },
}
# Several names stand for a fused layer, whose rows are cut apart.
_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "linear2": "proj_out",
}
_BLOCKS = {
    None: ("", _ENDS),
    "double": ("transformer_blocks.{}.", _DOUBLE),
    "single": ("single_transformer_blocks.{}.", _SINGLE),
}
_NAME = re.compile(r"(?:(double|single)_blocks\.([0-9]+)\.)?(.*)\.(weight|scale|bias)")
_MARKS = ("double_blocks.0.img_mod.lin.weight", "transformer_blocks.0.norm1_context.linear.weight")


def shows_in(checkpoint: sb.Checkpoint) -> bool:
    return any(prefix + name in checkpoint for prefix in ("", _PREFIX) for name in _MARKS)


def renamed(stored: Entries) -> Entries:
    """A tensor that Flux does not have keeps its name."""
    own = {n.removeprefix(_PREFIX): each for n, each in stored.items() if n.startswith(_PREFIX)}
    entries = Entries()
    for name, entry in (own or stored).items():
        kind, index, layer, leaf = m.groups() if (m := _NAME.fullmatch(name)) else [None] * 4
        prefix, table = _BLOCKS[kind]
        if layer not in table or not entry.shape:
            entries[name] = entry
            continue
        targets, rows = table[layer].split(), entry.shape[0]
        # A single block's MLP is four times as wide as each of Q, K and V.
        width = rows // {4: 7}.get(len(targets), len(targets))
        cuts = [*(width * i for i in range(len(targets))), rows]
        for target, (start, stop) in zip(targets, itertools.pairwise(cuts), strict=True):
            runs = [range(start, stop)]
            if target == "norm_out.linear":  # diffusers has its scale before its shift.
                runs = [range(rows // 2, rows), range(rows // 2)]
            new = f"{prefix.format(index)}{target}.{'bias' if leaf == 'bias' else 'weight'}"
            entries[new] = entry if runs == [range(rows)] else _rows(entry, runs)
    return entries


def config(entries: Entries, path: Any) -> dict[str, Any]:
    """What the shapes say. How a head's width is shared among the rotary axes is not among it."""

    def shape(layer: str, rank: int = 2) -> tuple[int, ...]:
        if (entry := entries.get(f"{layer}.weight")) is None or len(entry.shape) != rank:
            raise sb.FileError(path, f"{layer}.weight", "a Flux.1 transformer needs it")
        return entry.shape

    def count(blocks: str) -> int:
        return len({name.split(".")[1] for name in entries if name.startswith(f"{blocks}.")})

    width, channels = shape("x_embedder")
    (head,) = shape("transformer_blocks.0.attn.norm_q", 1)
    return {
        "_class_name": "FluxTransformer2DModel",
        "in_channels": channels,
        "out_channels": shape("proj_out")[0],
        "num_layers": count("transformer_blocks"),
        "num_single_layers": count("single_transformer_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // (head or 1),
        "joint_attention_dim": shape("context_embedder")[1],
        "pooled_projection_dim": shape("time_text_embed.text_embedder.linear_1")[1],
        "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in entries,
    }


def _rows(entry: Entry, runs: Sequence[range]) -> Entry:
    def read() -> Any:
        whole = entry.read()
        if not isinstance(whole, sb.QuantizedTensor):
            return np.concatenate([whole[run.start : run.stop] for run in runs])
        parts = [cutting.take_rows(whole, run) for run in runs]
        return parts[0] if len(parts) == 1 else _joined(parts)

    return dataclasses.replace(entry, shape=(sum(map(len, runs)), *entry.shape[1:]), read=read)


def _joined(parts: Sequence[sb.QuantizedTensor]) -> sb.QuantizedTensor:
    """Runs of one matrix's rows."""
    if len({part.layout.encoding for part in parts}) > 1:
        parts = [cutting._unnested(part) for part in parts]
    first, rows = parts[0], sum(part.shape[0] for part in parts)
    layout = Layout.of(first.layout.encoding, (rows, first.shape[1]))
    planes = {
        name: first.planes[name]
        if plane.per in ("tensor", "column")
        else np.concatenate([part.planes[name] for part in parts])
        for name, plane in layout.encoding.planes.items()
    }
    return sb.QuantizedTensor(layout, first.dtype, planes, first._groups)
