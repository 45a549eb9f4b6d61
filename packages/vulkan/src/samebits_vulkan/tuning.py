"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samebits import spec
from samebits.backend import Encoding
from samebits_vulkan.buffers import CHUNK_ELEMS, TILE_ROWS
from samebits_vulkan.runtime import Capabilities, MatrixShape

# These three are compiled into the shaders.
THREADS = 256
QUANTIZE_RUN_ELEMS = 16
DEQUANTIZE_RUN_ELEMS = 8

TRANSPOSED_ROWS = 32
# Rows up to this size are measured and encoded by one workgroup.
FUSED_ROW_BYTES = 1 << 18
WHOLE_SPAN_RUNS = 4
DEQUANTIZE_RUNS = 4
CAST_CHUNKS = 4

MATMUL_PATHS = ("cooperative", "cooperative-wide", "dp4a", "plain")
"""The second is the first with the tile for many tokens, whatever their number."""

_TABLE_BYTES = 1024
_MOST_DOT_TOKENS = 4
_MOST_NARROW_TOKENS = 32


def transpose_side(device: Capabilities) -> int:
    """In squares of 8 x 8 nibbles."""
    return 32 if device.shared_bytes >= 32 * 32 * 33 else 16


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


class Team(NamedTuple):
    """The constants of glsl/matmul_cooperative.comp, which explains them."""

    by_slices: bool
    rows: int
    tokens: int
    own_rows: int
    own_tokens: int
    step_chunks: int
    depth: int
    table_copies: int


@functools.lru_cache(maxsize=4096)
def matmul_tile(
    m: int, n: int, encoding: Encoding, crossing: bool, device: Capabilities, path: str | None
) -> MatmulTile:
    by_matrices = m > _MOST_DOT_TOKENS if path is None else path.startswith("cooperative")
    if by_matrices and device.matrices is not None and not crossing:
        wide = path == "cooperative-wide" or m > _MOST_NARROW_TOKENS
        for team in _teams(encoding, wide, device.is_cpu, device.matrices):
            if _team_bytes(team, encoding, device.matrices) <= device.shared_bytes:
                return _cooperative(team, encoding, device.matrices)
    return _dots(m, encoding, crossing, device, device.dot_product and path != "plain")


def _term_elems(encoding: Encoding) -> int:
    return encoding.activation.block_elems or CHUNK_ELEMS


def _dots(
    m: int, encoding: Encoding, crossing: bool, device: Capabilities, dp4a: bool
) -> MatmulTile:
    tokens = 1 if m == 1 else 4
    # On a CPU, a longer step only takes longer to compile.
    step = max(CHUNK_ELEMS if device.is_cpu or crossing else 128, _term_elems(encoding))
    copies = (
        1
        if device.is_cpu or not encoding.format.decoder.table
        else min(16, device.shared_bytes // 2048)
    )
    constants = {
        "GROUP_THREADS": THREADS,
        "TOKENS": tokens,
        "STEP_TERMS": step // _term_elems(encoding),
        "CROSSING": crossing,
        "TABLE_COPIES": 1 << copies.bit_length() - 1,
    }
    rows = THREADS // spec.load().matmul.slices
    return MatmulTile("matmul_dp4a" if dp4a else "matmul_plain", rows, tokens, step, constants)


def _teams(encoding: Encoding, wide: bool, is_cpu: bool, shape: MatrixShape) -> Iterator[Team]:
    """The fastest first, and then those that take less shared memory."""
    if wide and not is_cpu:
        yield Team(False, 128, 64, 32, 32, 4, 1, 8)
    elif not is_cpu:
        yield Team(True, 32, 16, 32, 16, 2, 1, 8)
    if wide:
        yield Team(False, 4 * shape.rows, 2 * shape.tokens, shape.rows, shape.tokens, 1, 1, 1)
    else:
        yield Team(True, TILE_ROWS, shape.tokens, TILE_ROWS, shape.tokens, 1, 1, 1)


def _team_bytes(team: Team, encoding: Encoding, shape: MatrixShape) -> int:
    """The shared memory that the shader declares."""
    slices = spec.load().matmul.slices
    lines = (team.rows + team.tokens) * (slices if team.by_slices else 1)
    pitch = team.step_chunks * CHUNK_ELEMS // min(shape.elems, 16) + 1
    cells = max(16 * lines * pitch, 4 * slices * team.own_rows * shape.tokens)
    factors = 4 * lines * team.step_chunks * (2 if "minimum" in encoding.fields else 1)
    table = _TABLE_BYTES * team.table_copies if encoding.format.decoder.table else 16
    return cells + factors + table


def _cooperative(team: Team, encoding: Encoding, shape: MatrixShape) -> MatmulTile:
    step = team.step_chunks * CHUNK_ELEMS
    team = team._replace(depth=max(team.depth, _term_elems(encoding) // step))
    constants = {
        "GROUP_THREADS": spec.load().matmul.slices * shape.subgroup_size,
        "MMA_ROWS": shape.rows,
        "MMA_TOKENS": shape.tokens,
        "MMA_ELEMS": shape.elems,
        **{name.upper(): value for name, value in team._asdict().items()},
    }
    return MatmulTile("matmul_cooperative", team.rows, team.tokens, step * team.depth, constants)
