"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samebits import spec
from samebits.backend import Encoding, Layout
from samebits.formats.layout import ceil_div
from samebits_vulkan.buffers import CHUNK_ELEMS, TILE_ROWS
from samebits_vulkan.capabilities import Capabilities, MatrixShape

# These four are compiled into the shaders.
THREADS = 256
DEQUANTIZE_RUN_ELEMS = 8
CENTER_RUN_ELEMS = 4
REPACK_RUN_ELEMS = 8
TRANSPOSE_SIDE = math.isqrt(THREADS)

# A run of glsl/vectors.glsl.
RUN_ELEMS = 8
# What a thread of quantize takes. No block may be shorter than the short one.
SHORT_RUN_ELEMS, LONG_RUN_ELEMS = 16, 32
# The lines of a transposed x that a workgroup takes: 16, 32 or 64.
TRANSPOSED_ROWS = 64
# A patch of f32, the reductions and the longest lookup fit in this much shared memory.
_PATCH_SHARED_BYTES = 32 << 10
# Rows up to this size are measured and encoded by one workgroup.
FUSED_ROW_BYTES = 1 << 18
WHOLE_SPAN_RUNS = 4
DEQUANTIZE_RUNS = 4
CAST_CHUNKS = 4

MATMUL_PATHS = ("cooperative", "cooperative-wide", "dp4a", "plain")
"""The first is the shader for few tokens, and the second that for many."""
DOTS = MATMUL_PATHS[2:]
FUSED = "fused"
"""The form of those two that quantizes x itself."""

_MOST_TABLE_COPIES = 16
TABLE_BYTES = 1024
_MOST_DECODE_TOKENS = 32
_MOST_FUSED_TOKENS = 4
# A large workgroup fills one of these, so tiles are as large as still make most of one round.
MULTIPROCESSORS = 132
ENOUGH_GROUPS = 100
LARGE_SHAPE = (4096, 4096)
# Up to this K, a workgroup of dots has little x to quantize, and so can be small.
_SHORT_K = 4096


def most_threads(device: Capabilities) -> int:
    """In a workgroup. A CPU gains nothing from more than every device has."""
    shape = None if device.is_cpu else device.matrices
    return min(shape.most_subgroups * shape.subgroup_size, 1024) if shape else THREADS


def most_table_copies(device: Capabilities) -> int:
    """Copies of a table avoid bank conflicts in shared memory, which a CPU does not have."""
    return 1 if device.is_cpu else _MOST_TABLE_COPIES


def quantize_run_elems(encoding: Encoding, transposed: bool, itemsize: int) -> int:
    """RUN of the quantize shaders. A long one halves the work on a block's scale, per element."""
    if encoding.format.blocks.rows > 1 or "sum" in encoding.fields:
        # 2-D blocks fill the registers as it is, and few activations need every thread.
        return SHORT_RUN_ELEMS
    if (encoding.block_elems or LONG_RUN_ELEMS) < LONG_RUN_ELEMS:
        return SHORT_RUN_ELEMS
    if transposed:
        # A long patch of f32 would not fit _PATCH_SHARED_BYTES.
        return LONG_RUN_ELEMS if itemsize < 4 else SHORT_RUN_ELEMS
    return SHORT_RUN_ELEMS if encoding.block_elems is None else LONG_RUN_ELEMS


def patch_rows(encoding: Encoding, block_threads: int, device: Capabilities) -> int:
    """ROWS of glsl/runs.glsl, for a transposed x. With 1, it is read element by element."""
    if encoding.encodes_records or device.shared_bytes < _PATCH_SHARED_BYTES:
        return 1
    most = THREADS // block_threads
    # A block of several rows is as wide as its patches.
    return most if encoding.format.blocks.rows > 1 else min(TRANSPOSED_ROWS, most)


def matmul_paths(device: Capabilities) -> tuple[str, ...]:
    has = (device.matrices, device.matrices, device.dot_product, True)
    return tuple(
        path
        for path, present in zip(MATMUL_PATHS, has, strict=True)
        if present and path not in device.dropped
    )


class MatmulTile(NamedTuple):
    shader: str
    rows: int
    tokens: int
    step_elems: int
    """The columns of one iteration of the shader's loop."""
    constants: Mapping[str, int]


class MatrixTile(NamedTuple):
    """For a shader on cooperative matrices. Only the prefill one has a subgroup's own share."""

    rows: int
    tokens: int
    step_elems: int
    own_rows: int = 0
    own_tokens: int = 0


@functools.lru_cache(maxsize=4096)
def matmul_tile(m: int, layout: Layout, device: Capabilities, path: str | None) -> MatmulTile:
    """For an x that is quantized already."""
    encoding, n, shape = layout.encoding, layout.shape[0], device.matrices
    # With one token, a round of dots keeps too few of a whole row's bytes in flight.
    starved = encoding.activation.block_elems is None and _is_one_round(n) and not device.is_cpu
    by_matrices = m > 1 or starved if path is None else path.startswith("cooperative")
    is_prefill = m > _MOST_DECODE_TOKENS if path is None else path == "cooperative-wide"
    is_prefill = is_prefill and "cooperative-wide" not in device.dropped
    by_matrices = by_matrices and (is_prefill or "cooperative" not in device.dropped)
    if by_matrices and shape and not layout.blocks_cross_rows:
        if is_prefill:
            # A forced path takes the largest tile, which no small matmul would try otherwise.
            fast = _prefill_tiles(*((m, n) if path is None else LARGE_SHAPE), encoding)
            least = MatrixTile(4 * shape.rows, 2 * shape.tokens, CHUNK_ELEMS, *shape[:2])
        else:
            fast = _decode_tiles(m, n, encoding, shape)
            least = MatrixTile(TILE_ROWS, shape.tokens, CHUNK_ELEMS)
        for tile in (least,) if device.is_cpu else (*fast, least):
            if found := by_cooperative_matrices(tile, encoding, device):
                return found
    return by_dots(m, layout, device, path, fused=False)


@functools.lru_cache(maxsize=4096)
def fused_tile(m: int, layout: Layout, device: Capabilities, path: str | None) -> MatmulTile | None:
    """The tile of a shader that quantizes x itself, if that is quicker and there is room."""
    encoding, block = layout.encoding, layout.encoding.activation.block_elems
    if block is None or layout.blocks_cross_rows or m > _MOST_FUSED_TOKENS:
        return None
    if FUSED in device.dropped:
        return None
    if path is None:
        # Past two tokens and one round of workgroups, dots cost more than a dispatch does.
        by_matrices = bool(device.matrices) and m > 2 and not _is_one_round(layout.shape[0])
    else:
        by_matrices = path.startswith("cooperative")
    # glsl/activations.glsl sums the codes of one chunk.
    if by_matrices or ("minimum" in encoding.fields and block > CHUNK_ELEMS):
        return None
    tile = by_dots(m, layout, device, path, fused=True)
    return tile if tile.constants["TABLE_COPIES"] else None


def _is_one_round(n: int) -> bool:
    """Whether each workgroup of dots has a multiprocessor to itself."""
    return n <= MULTIPROCESSORS * THREADS // spec.load().matmul.slices


def _decode_tiles(m: int, n: int, encoding: Encoding, shape: MatrixShape) -> Iterator[MatrixTile]:
    tiles = ceil_div(n, TILE_ROWS) * ceil_div(m, shape.tokens)
    whole_terms = encoding.activation.block_elems is not None and encoding.terms_per_block == 1
    counts = (1, 2, 4, 7) if whole_terms else (1, 2, 4)
    count = next((each for each in counts if tiles <= each * MULTIPROCESSORS), counts[-1])
    # All tiles' codes are in registers twice: this step's and the next one's.
    for step in (128, 64) if count <= 2 else (64,):
        yield MatrixTile(count * TILE_ROWS, shape.tokens, step)


def _prefill_tiles(m: int, n: int, encoding: Encoding) -> Iterator[MatrixTile]:
    """The fastest first. Large tiles read L2 the least, and that is what they wait for."""
    if encoding.activation.block_elems is None:
        # One integer sum leaves the registers for a large share.
        if ceil_div(n, 128) * ceil_div(m, 128) > 2 * MULTIPROCESSORS and m > 64:
            yield MatrixTile(128, 128, 64, 64, 64)
        largest = MatrixTile(128, 128, 128, 64, 32)
    else:
        largest = MatrixTile(128 // encoding.terms_per_block, 128, 128, 32, 32)
    for tile in (largest, MatrixTile(128, 64, 128, 32, 32), MatrixTile(64, 64, 128, 32, 32)):
        groups = ceil_div(n, tile.rows) * ceil_div(m, tile.tokens)
        if groups >= ENOUGH_GROUPS and 2 * m > tile.tokens:
            yield tile
    yield MatrixTile(32, 64, 256, 16, 16)
    yield MatrixTile(32, 64, 128, 16, 16)


def _step(least_elems: int, encoding: Encoding) -> tuple[int, int]:
    """The columns and the terms of a step."""
    term = encoding.activation.block_elems or CHUNK_ELEMS
    return max(least_elems, term), max(least_elems // term, 1)


def _table_copies(encoding: Encoding, device: Capabilities, used_bytes: int) -> int:
    """As many as fit beside `used_bytes` of shared memory, or 0 if the shader does not fit."""
    # The levels of nested scales, or the one word that is declared in their place.
    room = device.shared_bytes - used_bytes - (TABLE_BYTES if encoding.nested else 4)
    if not encoding.format.decoder.table:
        return int(room >= 16)
    most = most_table_copies(device)
    return 1 << min(room // TABLE_BYTES, most).bit_length() >> 1 if room > 0 else 0


def by_dots(
    m: int, layout: Layout, device: Capabilities, path: str | None, fused: bool
) -> MatmulTile:
    encoding, k, crossing = layout.encoding, layout.shape[1], layout.blocks_cross_rows
    tokens, threads = _MOST_FUSED_TOKENS if m > 2 or (m > 1 and device.is_cpu) else m, THREADS
    if device.is_cpu or crossing:  # On a CPU, a longer step only takes longer to compile.
        step = CHUNK_ELEMS
    elif not fused:
        step = 128 if encoding.integer_table else 64
    else:
        # A thread's step is all that it has in flight.
        step = 256 if k > _SHORT_K and encoding.largest_code < 16 else 128
        threads //= 2 if k <= _SHORT_K and m == 1 and not encoding.integer_table else 1
    step, terms = _step(step, encoding)
    # Similar sizes share a pipeline.
    granule = 512 if device.is_cpu else 64
    x_elems = tokens * ceil_div(k, step) * step if fused else 0
    chunks = ceil_div(x_elems, granule * CHUNK_ELEMS) * granule or 1
    # A chunk has its codes, and at most two words of factors and amaxes.
    used_bytes = 4 * threads * tokens + chunks * (CHUNK_ELEMS + 8) + 16
    constants = {
        "GROUP_THREADS": threads,
        "X_CHUNKS": chunks,
        "TOKENS": tokens,
        "STEP_TERMS": terms,
        "CROSSING": crossing,
        "TABLE_COPIES": _table_copies(encoding, device, used_bytes),
    }
    shader = "matmul_dp4a" if "dp4a" in matmul_paths(device) and path != "plain" else "matmul_plain"
    return MatmulTile(shader, threads // spec.load().matmul.slices, tokens, step, constants)


def by_cooperative_matrices(
    tile: MatrixTile, encoding: Encoding, device: Capabilities
) -> MatmulTile | None:
    """None if the tile takes more subgroups or shared memory than a workgroup can have."""
    shape, slices = device.matrices, spec.load().matmul.slices
    assert shape is not None
    step, terms = _step(tile.step_elems, encoding)
    if tile.own_rows:
        lines = factor_lines = tile.rows + tile.tokens
        subgroups = tile.rows // tile.own_rows * (tile.tokens // tile.own_tokens)
        sums = subgroups * tile.own_rows * shape.tokens
    else:
        subgroups = slices
        lines, factor_lines = slices * TILE_ROWS, slices * (TILE_ROWS + tile.tokens)
        sums = slices * TILE_ROWS * tile.tokens
    # With two terms to a chunk, x is staged with half a chunk of zeros between them.
    parts = encoding.terms_per_block
    staged = step + step // 2 * (parts - 1)
    cell_bytes = max(16 * lines * (staged // min(shape.elems, 16) + 1), 4 * sums)
    factor_bytes = 4 * factor_lines * terms * parts * (2 if "minimum" in encoding.fields else 1)
    copies = _table_copies(encoding, device, cell_bytes + factor_bytes)
    constants = {
        **shape.constants,
        **{name.upper(): value for name, value in tile._asdict().items()},
        "GROUP_THREADS": subgroups * shape.subgroup_size,
        "STEP_TERMS": terms,
        "TABLE_COPIES": copies,
    }
    shader = "matmul_prefill" if tile.own_rows else "matmul_decode"
    return (
        MatmulTile(shader, tile.rows, tile.tokens, step, constants)
        if copies and subgroups <= shape.most_subgroups
        else None
    )
