"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samebits import spec
from samebits.backend import Encoding
from samebits.layout import ceil_div
from samebits_vulkan.buffers import CHUNK_ELEMS, TILE_ROWS
from samebits_vulkan.runtime import Capabilities, MatrixShape

# These four are compiled into the shaders.
THREADS = 256
DEQUANTIZE_RUN_ELEMS = 8
CENTER_RUN_ELEMS = 4
REPACK_RUN_ELEMS = 8
TRANSPOSE_SIDE = math.isqrt(THREADS)

# What a thread of quantize takes. No block may be shorter than the long one.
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

MOST_TABLE_COPIES = 16
_TABLE_BYTES = 1024
_MOST_NARROW_TOKENS = 32
# A narrow workgroup fills a multiprocessor, so its tiles are as few as make one round of these.
_NARROW_GROUPS = 132


def quantize_run_elems(encoding: Encoding, transposed: bool, itemsize: int) -> int:
    """RUN of the quantize shaders. A long one halves the work on a block's scale, per element."""
    if encoding.format.blocks.rows > 1 or "sum" in encoding.fields:
        # Bands fill the registers as it is, and few activations need all the threads they can get.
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
    return tuple(path for path, present in zip(MATMUL_PATHS, has, strict=True) if present)


class MatmulTile(NamedTuple):
    shader: str
    rows: int
    tokens: int
    step_elems: int
    """The columns of one turn of the shader's loop."""
    constants: Mapping[str, int]


class MatrixTile(NamedTuple):
    """For a shader on cooperative matrices. Only the wide one has a subgroup's own share."""

    rows: int
    tokens: int
    step_elems: int
    own_rows: int = 0
    own_tokens: int = 0


@functools.lru_cache(maxsize=4096)
def matmul_tile(
    m: int, n: int, encoding: Encoding, crossing: bool, device: Capabilities, path: str | None
) -> MatmulTile:
    by_matrices = m > 1 if path is None else path.startswith("cooperative")
    if by_matrices and device.matrices and not crossing:
        wide = m > _MOST_NARROW_TOKENS if path is None else path == "cooperative-wide"
        for tile in _matrix_tiles(m, n, encoding, wide, device.is_cpu, device.matrices):
            if found := by_cooperative_matrices(tile, encoding, device):
                return found
    # On a CPU, a longer step only takes longer to compile.
    step = CHUNK_ELEMS if device.is_cpu or crossing else 128 if encoding.integer_table else 64
    shader = "matmul_dp4a" if device.dot_product and path != "plain" else "matmul_plain"
    return by_dots(shader, 1 if m == 1 else 4, step, encoding, crossing, device)


def _matrix_tiles(
    m: int, n: int, encoding: Encoding, wide: bool, is_cpu: bool, shape: MatrixShape
) -> Iterator[MatrixTile]:
    """The fastest first, and then one that takes the least shared memory."""
    # Terms of one chunk need the most registers for their factors, and 8-bit codes for themselves.
    short_terms, nibbles = (
        encoding.activation.block_elems == CHUNK_ELEMS,
        encoding.largest_code < 16,
    )
    if wide:
        if not is_cpu and m > 64 and not short_terms:
            yield MatrixTile(64, 128, 128, 32, 32)
        if not is_cpu:
            yield MatrixTile(64, 64, 128, 16, 32)
        yield MatrixTile(4 * shape.rows, 2 * shape.tokens, CHUNK_ELEMS, shape.rows, shape.tokens)
    else:
        if not is_cpu:
            tiles = ceil_div(n, TILE_ROWS) * ceil_div(m, shape.tokens)
            counts = (1, 2, 4, 7) if nibbles else (1, 2, 4)
            count = next((each for each in counts if tiles <= each * _NARROW_GROUPS), counts[-1])
            yield MatrixTile(
                count * TILE_ROWS, shape.tokens, 128 if nibbles and not short_terms else 64
            )
        yield MatrixTile(TILE_ROWS, shape.tokens, CHUNK_ELEMS)


def _step(least_elems: int, encoding: Encoding) -> tuple[int, int]:
    """The columns and the terms of a step."""
    term = encoding.activation.block_elems or CHUNK_ELEMS
    return max(least_elems, term), max(least_elems // term, 1)


def _table_copies(encoding: Encoding, device: Capabilities, used_bytes: int) -> int:
    """As many as fit beside `used_bytes` of shared memory, or 0 if the shader does not fit."""
    # The levels of nested scales, or the one word that is declared in their place.
    room = device.shared_bytes - used_bytes - (_TABLE_BYTES if encoding.nested else 4)
    if not encoding.format.decoder.table:
        return int(room >= 16)
    most = 1 if device.is_cpu else MOST_TABLE_COPIES
    return 1 << min(room // _TABLE_BYTES, most).bit_length() >> 1 if room > 0 else 0


def by_dots(
    shader: str, tokens: int, step: int, encoding: Encoding, crossing: bool, device: Capabilities
) -> MatmulTile:
    step, terms = _step(step, encoding)
    constants = {
        "GROUP_THREADS": THREADS,
        "TOKENS": tokens,
        "STEP_TERMS": terms,
        "CROSSING": crossing,
        "TABLE_COPIES": _table_copies(encoding, device, 4 * THREADS * tokens),
    }
    return MatmulTile(shader, THREADS // spec.load().matmul.slices, tokens, step, constants)


def by_cooperative_matrices(
    tile: MatrixTile, encoding: Encoding, device: Capabilities
) -> MatmulTile | None:
    """None if the shared memory that the shader declares for this tile is too much."""
    shape, slices = device.matrices, spec.load().matmul.slices
    assert shape is not None
    step, terms = _step(tile.step_elems, encoding)
    if tile.own_rows:
        lines = factor_lines = tile.rows + tile.tokens
        sums = slices * tile.own_rows * shape.tokens
    else:
        lines, factor_lines = slices * TILE_ROWS, slices * (TILE_ROWS + tile.tokens)
        sums = slices * TILE_ROWS * tile.tokens
    # With two terms to a chunk, x is staged with half a chunk of zeros between them.
    parts = encoding.terms_per_block
    staged = step + step // 2 * (parts - 1)
    cell_bytes = max(16 * lines * (staged // min(shape.elems, 16) + 1), 4 * sums)
    factor_bytes = 4 * factor_lines * terms * parts * (2 if "minimum" in encoding.fields else 1)
    copies = _table_copies(encoding, device, cell_bytes + factor_bytes)
    constants = {
        "MMA_ROWS": shape.rows,
        "MMA_TOKENS": shape.tokens,
        "MMA_ELEMS": shape.elems,
        **{name.upper(): value for name, value in tile._asdict().items()},
        "GROUP_THREADS": slices * shape.subgroup_size,
        "STEP_TERMS": terms,
        "TABLE_COPIES": copies,
    }
    shader = "matmul_wide" if tile.own_rows else "matmul_narrow"
    return MatmulTile(shader, tile.rows, tile.tokens, step, constants) if copies else None
