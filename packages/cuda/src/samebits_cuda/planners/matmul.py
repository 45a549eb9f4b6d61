"""The launches of matmul."""

from collections.abc import Mapping

from samebits import arrays, spec
from samebits.backend import Buffers, Cut, Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits.spec import FIELD_NAMES
from samebits_cuda import sizes, tuning
from samebits_cuda.kernel import Constant, Kernel, Launch, cpp_type, planes, pointer, weight
from samebits_cuda.planners import streaming
from samebits_cuda.tuning import DecodeTile, Gpu, PrefillTile


@plans("matmul", "slice_sums", paths=tuning.matmul_paths)
def plan(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    matmul, before = _Matmul(request, gpu), []
    if request.quantizes_x and not matmul.takes_floats:
        of_x, request = request.quantizing_x(work)
        before = streaming.quantize(of_x, work, gpu)
    return before + matmul.launches({**request.buffers, **work.take(matmul.workspace)})


class _Matmul:
    """One request on one GPU. `takes_floats` says whether its kernels quantize x."""

    def __init__(self, request: Request, gpu: Gpu) -> None:
        self._request, self._gpu, self._path = request, gpu, request.path
        self._encoding, (self._n, self._k) = request.layout.encoding, request.layout.shape
        self._activation = request.activation
        self._m = self._activation.matrix[0]
        by_blocks = request.activation.encoding.block_elems is not None
        self.takes_floats = (
            request.quantizes_x and by_blocks and not request.layout.blocks_cross_rows
        )
        self._x_bytes = 0
        """The shared memory for x, if the decode kernel quantizes it."""
        self._tile = None if request.layout.blocks_cross_rows else self._choose_tile()

    def _choose_tile(self) -> DecodeTile | PrefillTile | None:
        if tuning.is_prefill(self._m, self._n, self._k, self._gpu, self._path):
            return tuning.prefill_tile(self._m, self._n, self._encoding, self._gpu, self._path)
        sizing = self._m, ceil_div(self._n, sizes.TILE_ROWS), self._encoding, self._gpu, self._path
        if self.takes_floats and (elems := tuning.fused_elems(self._m, self._activation.row_codes)):
            x_bytes = sizes.x_bytes(self._encoding, elems)
            if tile := tuning.decode_tile(*sizing, x_bytes):
                self._x_bytes = x_bytes
                return tile
        return tuning.decode_tile(*sizing)

    @property
    def _tile_tokens(self) -> int:
        assert self._tile is not None
        return (
            self._tile.tokens
            if isinstance(self._tile, PrefillTile)
            else self._tile.token_tiles * sizes.TILE_TOKENS
        )

    @property
    def _padded_x(self) -> tuple[int, int]:
        """The tokens and columns of x's tiles or fragments."""
        tokens, columns = self._tile_tokens, sizes.X_TILE_ELEMS
        return ceil_div(self._m, tokens) * tokens, ceil_div(self._k, columns) * columns

    @property
    def workspace(self) -> Mapping[str, Extent]:
        if not isinstance(self._tile, PrefillTile) and (self._x_bytes or not self.takes_floats):
            return {}
        tokens, columns = self._padded_x
        found = {"laid_out": Extent((sizes.x_bytes(self._encoding, tokens * columns),), "uint8")}
        if isinstance(self._tile, PrefillTile) and self._tile.expanded:
            k_tiles, tiles, _ = sizes.tiles(self._request.layout)["code"].shape
            found["expanded"] = Extent(
                (k_tiles, tiles, sizes.TILE_ROWS * sizes.K_TILE_ELEMS), "int8"
            )
        return found

    def launches(self, buffers: Buffers) -> list[Launch]:
        """`buffers` has the floats `x` if this takes them, and otherwise x's planes."""
        if self.takes_floats:
            x = [pointer(buffers["x"] if name == "code" else None) for name in FIELD_NAMES]
        else:
            x = planes(self._activation.encoding, buffers, "x.")
        x_type = cpp_type(arrays.dtype(buffers["x"]) if self.takes_floats else None)
        if self._tile is None:
            blocks = ceil_div(self._m * self._n * spec.load().matmul.slices, tuning.THREADS)
            return [self._product("matmul_crossing", blocks, x, buffers)._replace(dependent=False)]
        if isinstance(self._tile, PrefillTile):
            return self._prefill(self._tile, x, x_type, buffers)
        return self._decode(self._tile, x, x_type, buffers)

    def _product(
        self, name: str, blocks: int, x: list[int], buffers: Buffers, **constants: Constant
    ) -> Launch:
        bias, out = buffers.get("bias"), buffers["out"]
        types = {
            "Out": cpp_type(out.dtype),
            "Bias": cpp_type(None if bias is None else arrays.dtype(bias)),
        }
        of_tile = {} if self._tile is None else self._tile._asdict()
        constants |= {key.upper(): value for key, value in of_tile.items()}
        constants["UNADDED"] = self._request.cut is not None
        cut = self._request.cut or Cut.whole(self._k)
        arguments = [
            *x,
            *weight(self._encoding, buffers),
            pointer(bias),
            pointer(out),
            self._m,
            self._n,
            self._k,
            *(cut.slices.start, len(cut.slices), cut.units),
        ]
        return Launch(
            Kernel.of(name, self._encoding, **types, **constants), blocks, arguments, dependent=True
        )

    def _lay_out(self, kernel: Kernel, arguments: list[int]) -> Launch:
        tokens, columns = self._padded_x
        return Launch(
            kernel,
            ceil_div(tokens * columns // sizes.X_RUN, tuning.THREADS),
            arguments,
            dependent=True,
        )

    def _decode(
        self, tile: DecodeTile, x: list[int], x_type: str, buffers: Buffers
    ) -> list[Launch]:
        before = []
        if "laid_out" in buffers:
            fragments = pointer(buffers["laid_out"])
            arguments = [x[0], fragments, self._m, self._k, self._padded_x[0]]
            before = [
                self._lay_out(Kernel.of("make_fragments", self._encoding, X=x_type), arguments)
            ]
            x, x_type = [fragments, *x[1:]], cpp_type(None)
        turn_elems = tile.turn_steps * sizes.step_elems(self._encoding)
        constants: dict[str, Constant] = {
            "X": x_type,
            "X_BYTES": self._x_bytes,
            "X_IN_FRAGMENTS": bool(before),
            "X_WHOLE": self._k % turn_elems == 0 and x[0] % arrays.ALIGNMENT == 0,
            "TENSOR_CORES": tuning.has_tensor_cores(self._gpu, self._path),
        }
        blocks = ceil_div(self._n, tile.row_tiles * sizes.TILE_ROWS) * ceil_div(
            self._m, self._tile_tokens
        )
        return [*before, self._product("matmul_decode", blocks, x, buffers, **constants)]

    def _prefill(
        self, tile: PrefillTile, x: list[int], x_type: str, buffers: Buffers
    ) -> list[Launch]:
        x_tiles = pointer(buffers["laid_out"])
        lay_out = Kernel.of("make_x_tiles", self._encoding, X=x_type, TOKENS=tile.tokens)
        jobs = ceil_div(self._m, tile.tokens) * ceil_div(self._n, tuning.PREFILL_ROWS)
        # A thread stores half a tile's rows at once.
        aligned = (
            pointer(buffers["out"]) % arrays.ALIGNMENT == self._n % (sizes.TILE_ROWS // 2) == 0
        )
        blocks = min(jobs, self._gpu.multiprocessors)
        launches = [self._lay_out(lay_out, [*x, x_tiles, self._m, self._k])]
        if tile.expanded:
            launches.append(self._expand(buffers))
            buffers = {**buffers, "tile.code": buffers["expanded"]}
        return [
            *launches,
            self._product("matmul_prefill", blocks, [x_tiles, *x[1:]], buffers, ALIGNED=aligned),
        ]

    def _expand(self, buffers: Buffers) -> Launch:
        k_tiles, tiles, _ = buffers["expanded"].shape
        arguments = [
            *weight(self._encoding, buffers),
            pointer(buffers["expanded"]),
            k_tiles,
            tiles,
        ]
        blocks = ceil_div(k_tiles * tiles * sizes.WARP, tuning.THREADS)
        return Launch(Kernel.of("expand_codes", self._encoding), blocks, arguments, dependent=True)
