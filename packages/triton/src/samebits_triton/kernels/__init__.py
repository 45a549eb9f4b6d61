"""The kernels, one operation per module, each followed by its launcher."""

from samebits import spec
from samebits.backend import Buffers, Task
from samebits_triton import tuning
from samebits_triton.kernels import (
    center,
    dequantize,
    matmul_blocks,
    matmul_folded,
    matmul_rows,
    prepare,
    quantize_bands,
    quantize_blocks,
    quantize_records,
    quantize_rows,
    unprepare,
)
from samebits_triton.launch import Launch


def run(launch: Launch, task: Task, operands: Buffers, forced_tile: str | None) -> None:
    by_blocks = task.layout.encoding.block_elems is not None
    if task.multiplies:
        tile = tuning.matmul_tile(task, forced_tile)
        matmul = matmul_folded if tile.folded else matmul_blocks if by_blocks else matmul_rows
        matmul.run(launch, task, operands, tile)
    elif task.op == "quantize" and isinstance(
        task.layout.encoding.format.encoder, spec.SearchEncoder
    ):
        quantize_records.run(launch, task, operands)
    elif task.op == "quantize" and task.layout.encoding.format.blocks.rows > 1:
        quantize_bands.run(launch, task, operands)
    elif task.op == "quantize":
        (quantize_blocks if by_blocks else quantize_rows).run(launch, task, operands)
    else:
        others = {
            "center": center,
            "dequantize": dequantize,
            "prepare": prepare,
            "unprepare": unprepare,
        }
        others[task.op].run(launch, task, operands)
