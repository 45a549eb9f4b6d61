"""The launch of matmul."""

from samebits import ShapeError, arrays, spec
from samebits.backend import Buffers, Task
from samebits.layout import ceil_div
from samebits_cuda import buffers, tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, planes, pointer, weight
from samebits_cuda.tuning import Gpu

_TILE_TOKENS = 8
_VECTOR_BYTES = 16
# The kernel counts columns in 32 bits.
_LONGEST_K = 2**31


def plan(task: Task, operands: Buffers, gpu: Gpu, path: str | None) -> Launch:
    assert task.activation is not None
    layout, encoding, (n, k) = task.layout, task.layout.encoding, task.layout.shape
    if k > _LONGEST_K:
        raise ShapeError(f"w has K = {k}; backend cuda allows at most {_LONGEST_K}")
    m, bias = task.activation.matrix[0], operands.get("bias")
    x = planes(task.activation.encoding, operands, "x.")
    arguments = [*x, *weight(encoding, operands), pointer(bias), pointer(operands["out"]), m, n, k]
    out, bias_type = cpp_type(task.dtype), cpp_type(None if bias is None else arrays.dtype(bias))
    if layout.blocks_cross_rows:
        kernel = Kernel.of("matmul_crossing", encoding, Out=out, Bias=bias_type)
        return Launch(
            kernel, ceil_div(m * n * spec.load().matmul.slices, tuning.THREADS), arguments
        )

    tile_count = ceil_div(n, buffers.TILE_ROWS)
    tensor_cores = gpu.capability >= tuning.FIRST_WITH_INT8_MMA and path != "dp4a"
    step_bytes = buffers.step_bytes(encoding)
    tile = tuning.matmul_tile(
        m, tile_count, step_bytes, gpu, tensor_cores, path, encoding.terms_per_block
    )
    kernel = Kernel.of(
        "matmul",
        encoding,
        Out=out,
        Bias=bias_type,
        TENSOR_CORES=tensor_cores,
        X_WHOLE=k % buffers.step_elems(encoding) == 0 and x[0] % _VECTOR_BYTES == 0,
        **{name.upper(): value for name, value in tile._asdict().items()},
    )
    blocks = ceil_div(tile_count, tile.row_tiles) * ceil_div(m, tile.token_tiles * _TILE_TOKENS)
    return Launch(kernel, blocks, arguments, dependent=True)
