"""The launches of the operations on each token alone."""

import math

from samebits.arrays import striding
from samebits.arrays.striding import token_stride
from samebits.backend import Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits.backend.scalars import Sampling
from samebits.formats.layout import ceil_div
from samebits_cpu.launch import Cpu, Launch, floats, pointer
from samebits_cpu.preamble import SIZES, Source
from samebits_cpu.targets import ISAS

_POINTWISE, _LOGITS = Source("pointwise.c"), Source("logits.c")


@plans("add", "silu_mul")
def pointwise(request: Request, work: Workspace, cpu: Cpu) -> list[Launch] | None:
    names = ("a", "b", "out") if request.op == "add" else ("gate", "up", "out")
    left, right, out = (request.buffers[name] for name in names)
    left_stride, right_stride = token_stride(left, 1), token_stride(right, 1)
    if left_stride is None or right_stride is None:
        return None
    rows, columns = striding.as_matrix(out.shape)
    arguments = [*floats(left), *floats(right), *floats(out), columns, left_stride, right_stride]
    return [Launch(_POINTWISE, request.op, arguments, rows, columns * 0.5)]


@plans("rotary")
def rotary(request: Request, work: Workspace, cpu: Cpu) -> list[Launch] | None:
    x, out, table, positions = (request.buffers[n] for n in ("x", "out", "table", "positions"))
    heads, size, rows, pairs = (request.sizes[name] for name in "HDPR")
    if (stride := token_stride(x, 2)) is None:
        return None
    arguments = [*floats(x), *floats(out), *floats(table), pointer(positions), heads, size, stride]
    arguments += [rows, pairs, request.attributes["interleaved"]]
    return [Launch(_POINTWISE, "rotary", arguments, math.prod(positions.shape), heads * size * 0.4)]


@plans("rms_norm")
def rms_norm(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    x, weight, out = (request.buffers[name] for name in ("x", "weight", "out"))
    columns, eps = request.sizes["K"], request.attributes["eps"]
    arguments = [*floats(x), *floats(weight), *floats(out), columns, eps]
    return [Launch(Source("rms_norm.c"), "rms_norm", arguments, request.tokens, columns * 0.6)]


@plans("linear")
def linear(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    x, weight, out = (request.buffers[name] for name in ("x", "weight", "out"))
    (rows, columns), group = weight.shape, SIZES["LINEAR_ROWS"]
    arguments = [*floats(x), *floats(weight), *floats(out), rows, columns]
    items = request.tokens * ceil_div(rows, group)
    return [Launch(Source("linear.c"), "linear", arguments, items, group * (columns * 0.2 + 5))]


@plans("log_softmax")
def log_softmax(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    x, out, size = request.buffers["x"], request.buffers["out"], request.sizes["V"]
    return [Launch(_LOGITS, "log_softmax", [*floats(x), *floats(out), size], request.tokens, size)]


@plans("sample")
def sample(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    logits, *others = (request.buffers[name] for name in ("logits", "seeds", "positions", "out"))
    (rows, size), lanes = striding.as_matrix(logits.shape), ISAS[cpu.isa].lanes
    how, items = Sampling.of(size, **request.attributes), min(rows, cpu.threads)
    pitch = 0 if how.is_greedy else ceil_div(size, lanes) * lanes
    others += work.take({"scratch": Extent((items, 2, pitch), "int32")}).values()
    arguments = [*floats(logits), *map(pointer, others), rows, size, items, pitch, *how]
    return [Launch(_LOGITS, "sample", arguments, items, size * rows / max(items, 1))]
