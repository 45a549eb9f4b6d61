"""Launch geometry of the folded matmul, for an H200. Nothing here can change a bit of a result."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samebits.folding.tiling import COLUMNS, ROWS, Tiling, k_tiles
from samebits.formats.layout import ceil_div
from samebits_vulkan import tuning
from samebits_vulkan.capabilities import Capabilities, MatrixShape

EXPANDED = "cooperative-expanded"
"""The wide path, on an int8 copy of the weight."""
EXPAND_TURNS = 2
TILE_THREADS = 32
"""So many threads take one tile, a pair of runs each."""

_MULTIPROCESSORS = 132
_ENOUGH_GROUPS = 100
_MOST_DOT_TOKENS = 2
_MOST_DECODE_TOKENS = 64
_LARGE_SHAPE = (4096, 4096)
_TABLE_BYTES = 1024


class Tile(NamedTuple):
    shader: str
    constants: Mapping[str, int]
    expands: bool = False


class Dots(NamedTuple):
    rows: int
    tokens: int
    step_tiles: int
    threads: int = tuning.THREADS
    prefetches: bool = True


class Decode(NamedTuple):
    rows: int
    tokens: int
    k_slices: int


class Prefill(NamedTuple):
    rows: int
    tokens: int
    own_rows: int
    own_tokens: int
    step_elems: int = COLUMNS


def paths(device: Capabilities) -> tuple[str, ...]:
    """The plain one comes last."""
    found = tuning.matmul_paths(device)
    found = (EXPANDED, *found) if "cooperative-wide" in found else found
    return tuple(path for path in found if f"folded {path}" not in device.dropped)


def dot_paths(device: Capabilities) -> tuple[str, ...]:
    return tuple(path for path in paths(device) if path in tuning.DOTS)


def activation_constants(
    m: int, k: int, device: Capabilities, streamed: bool, normed: bool
) -> dict[str, int]:
    """Of glsl/fold_activations.comp. Few tokens wait for one thread's work, so runs are short."""
    elems, most = k_tiles(k) * COLUMNS, tuning.most_threads(device)
    shortest = 32 if m > _MULTIPROCESSORS else 8 if normed else 16
    fitting = (each for each in (8, 16) if each >= shortest and elems <= each * most)
    run = 16 if device.is_cpu else next(fitting, 32)
    # Similar sizes share a pipeline.
    threads = min(ceil_div(elems, 128 * run) * 128, most)
    resident = elems <= threads * run and not streamed
    return {"RUNS": run // tuning.RUN_ELEMS, "GROUP_THREADS": threads, "RESIDENT": resident}


def product_tile(
    m: int, n: int, k: int, tiling: Tiling, device: Capabilities, path: str | None
) -> Tile:
    usable, shape = paths(device), device.matrices
    fits = k_tiles(k) * COLUMNS * ceil_div(n, ROWS) * ROWS <= device.window_bytes
    for each in (path, "cooperative-wide") if path else _preferred_paths(m, n, tiling):
        if each in tuning.DOTS or shape is None:
            break
        if each not in usable or (each == EXPANDED and not fits):
            continue
        tiles: tuple[Decode | Prefill, ...]
        if each == "cooperative":
            tiles = (*_decode_tiles(m, n, k, tiling, shape), Decode(ROWS, shape.tokens, 4))
        else:
            # A forced path takes a large tile, which no small product would try otherwise.
            fast = _prefill_tiles(*(_LARGE_SHAPE if path else (m, n)), each == EXPANDED)
            tiles = (*fast, Prefill(4 * shape.rows, 2 * shape.tokens, shape.rows, shape.tokens))
        for tile in tiles[-1:] if device.is_cpu else tiles:
            if found := _by_matrices(tile, None if each == EXPANDED else tiling, device):
                return found
    return by_dots(m, n, tiling, device, path)


def _preferred_paths(m: int, n: int, tiling: Tiling) -> Iterator[str]:
    if m <= _MOST_DOT_TOKENS:
        return
    # The more that folding costs, the sooner it pays to do so only once.
    if m >= (1024 if tiling.float_levels else 4096):
        yield EXPANDED
    # Only the decode shader splits K, which a product of few tiles needs to fill a GPU.
    if m > _MOST_DECODE_TOKENS and ceil_div(n, 128) * ceil_div(m, 128) >= _ENOUGH_GROUPS:
        yield "cooperative-wide"
    yield from ("cooperative", "cooperative-wide")


def _dot_tile(m: int, n: int, grouped: bool, device: Capabilities) -> Dots:
    if m == 1 and tuning.most_threads(device) >= 2 * tuning.THREADS:
        return Dots(ROWS, 1, 1, 2 * tuning.THREADS, prefetches=False)
    tokens = 1 if grouped or m <= 1 else 2 if m == 2 else 4
    tiles = ceil_div(n, ROWS) * ceil_div(m, tokens)
    # A multiprocessor holds two workgroups, and tiles are as tall as make one round of those.
    count = next((each for each in (1, 2, 4) if tiles <= 2 * each * _MULTIPROCESSORS), 8)
    count = 1 if m == 1 else count
    return Dots(count * ROWS, tokens, 2 if tokens == 1 else 1)


def _decode_tiles(m: int, n: int, k: int, tiling: Tiling, shape: MatrixShape) -> Iterator[Decode]:
    """The fastest first. The slices are as many as keep every workgroup resident at once."""
    tokens = shape.tokens * (2 if m > shape.tokens else 1)
    tiles = ceil_div(n, ROWS) * ceil_div(m, tokens)
    count = 2 if tiles >= 2 * _ENOUGH_GROUPS else 1
    subgroups = _MULTIPROCESSORS * (16 if tokens == shape.tokens and tiling.code_bits < 6 else 8)
    for slices in (16, 8) if count == 1 else (8,):
        if ceil_div(tiles, count) * slices <= subgroups and slices <= k_tiles(k):
            yield Decode(count * ROWS, tokens, slices)
    yield Decode(count * ROWS, tokens, 4)


def _prefill_tiles(m: int, n: int, expanded: bool) -> Iterator[Prefill]:
    """The fastest first. Large tiles read L2 the least."""
    if ceil_div(n, 128) * ceil_div(m, 128) > 2 * _MULTIPROCESSORS:
        yield Prefill(128, 128, 64, 64, 64)
    for tile in (Prefill(128, 128, 64, 32), Prefill(128, 64, 32, 32)):
        if ceil_div(n, tile.rows) * ceil_div(m, tile.tokens) >= _ENOUGH_GROUPS:
            yield tile
    yield Prefill(64, 64, 32, 32)


def table_copies(tiling: Tiling | None, device: Capabilities, used_bytes: int) -> int:
    """As many as fit beside `used_bytes` of shared memory, or 0 if the shader does not fit."""
    room = device.shared_bytes - used_bytes
    if tiling is None or not (tiling.table or tiling.float_levels):
        return int(room >= 16)
    most = 1 if device.is_cpu else tuning.MOST_TABLE_COPIES
    return 1 << min(room // _TABLE_BYTES, most).bit_length() >> 1 if room > 0 else 0


def _constants(
    tile: Dots | Decode | Prefill, tiling: Tiling | None, device: Capabilities, own_bytes: int
) -> dict[str, int]:
    # glsl/folded_product.glsl has three words for each row, and one for each token.
    used_bytes = own_bytes + 12 * tile.rows + 4 * max(tile.tokens, 4)
    named = {name.upper(): value for name, value in tile._asdict().items()}
    return named | {"TABLE_COPIES": table_copies(tiling, device, used_bytes)}


def by_dots(
    m: int,
    n: int,
    tiling: Tiling,
    device: Capabilities,
    path: str | None,
    grouped: bool = False,
) -> Tile:
    # On a CPU, all sizes share a pipeline.
    tile = Dots(ROWS, 1 if grouped else 2, 1, 2 * TILE_THREADS)
    tile = tile if device.is_cpu else _dot_tile(m, n, grouped, device)
    constants = _constants(tile, tiling, device, 4 * tile.rows * tile.tokens)
    slices = tile.threads // TILE_THREADS * ROWS // tile.rows
    constants |= {"GROUP_THREADS": tile.threads, "K_SLICES": slices}
    return Tile("folded_plain" if path == "plain" else f"folded_{dot_paths(device)[0]}", constants)


def _by_matrices(
    tile: Decode | Prefill, tiling: Tiling | None, device: Capabilities
) -> Tile | None:
    """None if the tile does not fit a workgroup. Without a tiling, the weight is expanded."""
    shape = device.matrices
    assert shape is not None
    cell_elems = min(shape.elems, 16)
    if isinstance(tile, Decode):
        shader, subgroups = "folded_decode", tile.k_slices
        cells = subgroups * ROWS * (COLUMNS // cell_elems + 1)
        words = (subgroups + tile.rows) * tile.tokens
    else:
        across = tile.tokens // tile.own_tokens
        shader, subgroups = "folded_prefill", tile.rows // tile.own_rows * across
        staged = (tile.rows + tile.tokens) * (tile.step_elems // cell_elems + 1)
        cells = max(staged, across * shape.tokens * (tile.rows // 4 + 1))
        words = tile.tokens
    threads = subgroups * shape.subgroup_size
    constants = _constants(tile, tiling, device, 16 * cells + 4 * words)
    if not constants["TABLE_COPIES"] or subgroups > shape.most_subgroups or threads < tile.tokens:
        return None
    sizes = {"MMA_ROWS": shape.rows, "MMA_TOKENS": shape.tokens, "MMA_ELEMS": shape.elems}
    return Tile(shader, constants | sizes | {"GROUP_THREADS": threads}, expands=tiling is None)
