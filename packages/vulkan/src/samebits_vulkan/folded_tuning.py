"""Launch geometry of the folded matmul, for an H200. Nothing here can change a bit of a result."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samebits.folding.tiling import COLUMNS, ROWS, Tiling, k_tiles
from samebits.formats.layout import ceil_div
from samebits_vulkan import tuning
from samebits_vulkan.capabilities import Capabilities, MatrixShape
from samebits_vulkan.tuning import ENOUGH_GROUPS, LARGE_SHAPE, MULTIPROCESSORS, TABLE_BYTES

EXPANDED = "cooperative-expanded"
"""The wide path, on an int8 copy of the weight."""
TILE_THREADS = 32
"""The threads that take one tile, a pair of runs each."""

_MOST_DOT_TOKENS = 2


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    experts: int | None = None
    """Only grouped_matmul has them. Its M counts the entries of its routing."""

    @property
    def tokens(self) -> int:
        """The tokens that a matrix has on average."""
        return self.m // (self.experts or 1)

    def groups(self, rows: int, tokens: int) -> int:
        return ceil_div(self.n, rows) * ceil_div(self.m, tokens)


_LARGE = Sizes(*LARGE_SHAPE, k=4096)


class Tile(NamedTuple):
    shader: str
    constants: Mapping[str, int]
    expands: bool = False


class Dots(NamedTuple):
    """The constants of glsl/folded_dots.glsl."""

    rows: int
    tokens: int
    step_tiles: int
    threads: int = tuning.THREADS
    prefetches: bool = True


class Decode(NamedTuple):
    """The constants of glsl/folded_decode.comp."""

    rows: int
    tokens: int
    k_slices: int
    copies_table: bool = True
    """Without copies of a table in shared memory, more workgroups fit a multiprocessor."""


class Prefill(NamedTuple):
    """The constants of glsl/folded_prefill.comp."""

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


def grouped_paths(device: Capabilities) -> tuple[str, ...]:
    """All but the expanded one, since a copy of every expert would be too large."""
    return tuple(path for path in paths(device) if path != EXPANDED)


def activation_constants(
    m: int, k: int, device: Capabilities, streamed: bool, normed: bool
) -> dict[str, int]:
    """For glsl/fold_activations.comp. Few tokens wait for one thread, so their runs are short."""
    elems, most = k_tiles(k) * COLUMNS, tuning.most_threads(device)
    shortest = 32 if m > MULTIPROCESSORS else 8 if normed else 16
    fitting = (each for each in (8, 16) if each >= shortest and elems <= each * most)
    run = 16 if device.is_cpu else next(fitting, 32)
    # Similar sizes share a pipeline.
    threads = min(ceil_div(elems, 128 * run) * 128, most)
    resident = elems <= threads * run and not streamed
    return {"RUNS": run // tuning.RUN_ELEMS, "GROUP_THREADS": threads, "RESIDENT": resident}


def product_tile(sizes: Sizes, tiling: Tiling, device: Capabilities, path: str | None) -> Tile:
    usable, shape = paths(device), device.matrices
    copy_bytes = k_tiles(sizes.k) * COLUMNS * ceil_div(sizes.n, ROWS) * ROWS
    may_expand = sizes.experts is None and copy_bytes <= device.window_bytes
    for each in (path, "cooperative-wide") if path else _preferred_paths(sizes, tiling):
        if each in tuning.DOTS or shape is None:
            break
        if each not in usable or (each == EXPANDED and not may_expand):
            continue
        tiles: tuple[Decode | Prefill, ...]
        if each == "cooperative":
            tiles = (*_decode_tiles(sizes, tiling, shape), Decode(ROWS, shape.tokens, 4))
        else:
            # A forced path takes a large tile, which no small product would try otherwise.
            fast = _prefill_tiles(_LARGE if path else sizes)
            tiles = (*fast, Prefill(4 * shape.rows, 2 * shape.tokens, shape.rows, shape.tokens))
        for tile in tiles[-1:] if device.is_cpu else tiles:
            if found := _by_matrices(tile, None if each == EXPANDED else tiling, device):
                return found
    return by_dots(sizes, tiling, device, path)


def _preferred_paths(sizes: Sizes, tiling: Tiling) -> Iterator[str]:
    if sizes.tokens <= (_MOST_DOT_TOKENS if sizes.experts is None else 1):
        return
    # The more that folding costs, the sooner it is worth the memory to do so only once.
    if sizes.m >= (512 if tiling.table or tiling.float_levels else 4096):
        yield EXPANDED
    # Only the decode shader splits K, which a product of few tiles needs to fill a GPU.
    if sizes.tokens > (16 if sizes.experts else 32) and sizes.groups(64, 64) > MULTIPROCESSORS:
        yield "cooperative-wide"
    yield from ("cooperative", "cooperative-wide")


def _dot_tile(sizes: Sizes, device: Capabilities) -> Dots:
    if sizes.m == 1 and tuning.most_threads(device) >= 2 * tuning.THREADS:
        return Dots(ROWS, 1, 1, 2 * tuning.THREADS, prefetches=False)
    tokens = 1 if sizes.tokens <= 1 else 2 if sizes.tokens == 2 else 4
    tiles = sizes.groups(ROWS, tokens)
    # A multiprocessor holds two workgroups, and tiles are as tall as make one round of those.
    count = next((each for each in (1, 2, 4) if tiles <= 2 * each * MULTIPROCESSORS), 8)
    count = 1 if sizes.m == 1 else count
    return Dots(count * ROWS, tokens, 2 if tokens == 1 else 1)


def _decode_tiles(sizes: Sizes, tiling: Tiling, shape: MatrixShape) -> Iterator[Decode]:
    """The fastest first. The slices are as many as keep every workgroup resident at once."""
    tokens = shape.tokens * (2 if sizes.tokens > shape.tokens else 1)
    tiles = sizes.groups(ROWS, tokens)
    count = 2 if tiles >= 2 * ENOUGH_GROUPS else 1
    # Few tokens and narrow codes take so few registers that twice the subgroups are resident.
    few_registers = tokens == shape.tokens and tiling.code_bits < 6 and not tiling.table
    subgroups, groups = MULTIPROCESSORS * (16 if few_registers else 8), ceil_div(tiles, count)
    for slices in (16, 8) if count == 1 or k_tiles(sizes.k) >= 64 else (8,):
        if groups * slices <= subgroups and slices <= k_tiles(sizes.k):
            yield Decode(count * ROWS, tokens, slices)
    is_crowded = tokens == shape.tokens and groups > 3 * MULTIPROCESSORS
    yield Decode(count * ROWS, tokens, 4, copies_table=not (is_crowded and tiling.table))


def _prefill_tiles(sizes: Sizes) -> Iterator[Prefill]:
    """The fastest first. A multiprocessor holds two workgroups, which hide each other's waits."""
    # Half of the experts have more tokens than the average.
    if sizes.tokens > (48 if sizes.experts else 64):
        if sizes.groups(128, 128) > MULTIPROCESSORS:
            yield Prefill(128, 128, 64, 64, 64)
        # Tokens are cheaper than rows, which must be folded.
        yield Prefill(64, 128, 32, 64)
    elif sizes.groups(128, 64) > MULTIPROCESSORS:
        yield Prefill(128, 64, 64, 32)
    yield Prefill(64, 64, 32, 32)


def table_copies(tiling: Tiling | None, device: Capabilities, used_bytes: int) -> int:
    """TABLE_COPIES of glsl/folding.glsl, beside `used_bytes` of other shared memory."""
    if tiling is None or not (tiling.table or tiling.float_levels):
        return 0
    most = tuning.most_table_copies(device)
    if used_bytes + most * TABLE_BYTES <= device.shared_bytes:
        return most
    # Fewer copies wait as much as one, and only a table of 16 levels can do without.
    return int(tiling.float_levels)


def _constants(
    tile: Dots | Decode | Prefill, tiling: Tiling | None, device: Capabilities, own_bytes: int
) -> tuple[dict[str, int], int]:
    """The tile's constants, and the bytes of shared memory that its shader takes in all."""
    # glsl/folded_product.glsl has three words for each row, and one for each token.
    used_bytes = own_bytes + 12 * tile.rows + 4 * max(tile.tokens, 4)
    copies_table = not isinstance(tile, Decode) or tile.copies_table
    copies = table_copies(tiling, device, used_bytes) if copies_table else 0
    named = {name.upper(): value for name, value in tile._asdict().items()}
    return named | {"TABLE_COPIES": copies}, used_bytes + max(copies * TABLE_BYTES, 64)


def by_dots(sizes: Sizes, tiling: Tiling, device: Capabilities, path: str | None) -> Tile:
    # On a CPU all sizes share a pipeline, but for a routing that is not worth sorting.
    tile = Dots(ROWS, 1 if sizes.experts and sizes.tokens <= 1 else 2, 1, 2 * TILE_THREADS)
    tile = tile if device.is_cpu else _dot_tile(sizes, device)
    constants, _ = _constants(tile, tiling, device, 4 * tile.rows * tile.tokens)
    slices = tile.threads // TILE_THREADS * ROWS // tile.rows
    constants |= {"GROUP_THREADS": tile.threads, "K_SLICES": slices}
    fastest = next(each for each in paths(device) if each in tuning.DOTS)
    return Tile("folded_plain" if path == "plain" else f"folded_{fastest}", constants)


def _by_matrices(
    tile: Decode | Prefill, tiling: Tiling | None, device: Capabilities
) -> Tile | None:
    """None if the tile does not fit a workgroup. Without a tiling, the weight is expanded."""
    shape = device.matrices
    assert shape is not None
    cell_elems, sum_cells = min(shape.elems, 16), shape.tokens * (tile.rows // 4 + 1)
    if isinstance(tile, Decode):
        shader, subgroups = "folded_decode", tile.k_slices
        cells = subgroups * max(ROWS * (COLUMNS // cell_elems + 1), sum_cells)
        words = subgroups * tile.tokens
    else:
        across = tile.tokens // tile.own_tokens
        shader, subgroups = "folded_prefill", tile.rows // tile.own_rows * across
        staged = (tile.rows + tile.tokens) * (tile.step_elems // cell_elems + 1)
        cells = max(staged, across * sum_cells)
        words = tile.tokens
    threads = subgroups * shape.subgroup_size
    constants, used_bytes = _constants(tile, tiling, device, 16 * cells + 4 * words)
    if (
        used_bytes > device.shared_bytes
        or subgroups > shape.most_subgroups
        or threads < tile.tokens
    ):
        return None
    constants |= shape.constants | {"GROUP_THREADS": threads}
    return Tile(shader, constants, expands=tiling is None)
