"""The launches of matmul."""

from collections.abc import Mapping

from samebits import ShapeError, arrays, spec
from samebits.backend import Buffers, Extent, Task
from samebits.layout import ceil_div
from samebits.spec import FIELD_NAMES
from samebits_cuda import sizes, tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, planes, pointer, weight
from samebits_cuda.tuning import Gpu, NarrowTile, WideTile

_TILE_TOKENS = 8
_PANEL_RUN = 16
# The kernels count columns in 32 bits.
_LONGEST_K = 2**31


class Matmul:
    """One task on one card. `path` forces one of `tuning.MATMUL_PATHS`."""

    def __init__(self, task: Task, gpu: Gpu, path: str | None) -> None:
        assert task.activation is not None
        self._task, self._activation, self._gpu, self._path = task, task.activation, gpu, path
        self._encoding, (self._n, self._k) = task.layout.encoding, task.layout.shape
        self._m, self._crossing = task.activation.matrix[0], task.layout.blocks_cross_rows
        if self._k > _LONGEST_K:
            raise ShapeError(f"w has K = {self._k}; backend cuda allows at most {_LONGEST_K}")
        self._wide: WideTile | None = None
        if not self._crossing and tuning.is_wide(self._m, self._k, gpu, path):
            self._wide = tuning.wide_tile(self._m, self._n, self._encoding, gpu, path)

    @property
    def takes_floats(self) -> bool:
        """Whether `launches` can quantize x too."""
        if self._crossing or self._activation.encoding.block_elems is None:
            return False
        return self._wide is not None or self._narrow(self._fused_bytes) is not None

    @property
    def workspace(self) -> Mapping[str, Extent]:
        if self._wide is None:
            return {}
        panels = ceil_div(self._m, self._wide.tokens), ceil_div(self._k, sizes.PANEL_ELEMS)
        return {
            "panels": Extent(
                (*panels, sizes.panel_bytes(self._encoding, self._wide.tokens)), "uint8"
            )
        }

    @property
    def _fused_bytes(self) -> int:
        """Rounded up, so that few sizes of x need kernels of their own."""
        elems = self._m * self._activation.row_codes
        return sizes.x_bytes(self._encoding, max(1 << (elems - 1).bit_length(), 1 << 13))

    def _narrow(self, x_bytes: int) -> NarrowTile | None:
        if x_bytes > sizes.x_bytes(self._encoding, tuning.MOST_FUSED_ELEMS):
            return None
        tiles = ceil_div(self._n, sizes.TILE_ROWS)
        return tuning.narrow_tile(self._m, tiles, self._encoding, self._gpu, self._path, x_bytes)

    def launches(self, operands: Buffers) -> list[Launch]:
        """`operands` has the planes of x, or else dense floats `x`."""
        floats, bias = operands.get("x"), operands.get("bias")
        if floats is None:
            x = planes(self._activation.encoding, operands, "x.")
        else:
            x = [pointer(floats if name == "code" else None) for name in FIELD_NAMES]
        rest = [*weight(self._encoding, operands), pointer(bias), pointer(operands["out"])]
        rest += [self._m, self._n, self._k]
        x_type, bias_type = (
            cpp_type(None if a is None else arrays.dtype(a)) for a in (floats, bias)
        )
        types = {"Out": cpp_type(self._task.dtype), "Bias": bias_type}
        if self._crossing:
            blocks = ceil_div(self._m * self._n * spec.load().matmul.slices, tuning.THREADS)
            return [Launch(Kernel.of("matmul_crossing", self._encoding, **types), blocks, x + rest)]
        if self._wide is not None:
            return self._wide_launches(
                self._wide, x, x_type, pointer(operands["panels"]), rest, types
            )

        x_bytes = 0 if floats is None else self._fused_bytes
        tile = self._narrow(x_bytes)
        assert tile is not None
        kernel = Kernel.of(
            "matmul_narrow",
            self._encoding,
            **types,
            X=x_type,
            X_BYTES=x_bytes,
            TENSOR_CORES=tuning.has_tensor_cores(self._gpu, self._path),
            X_WHOLE=self._k % sizes.step_elems(self._encoding) == 0
            and x[0] % arrays.ALIGNMENT == 0,
            **_constants(tile),
        )
        row_groups = ceil_div(self._n, tile.row_tiles * sizes.TILE_ROWS)
        blocks = row_groups * ceil_div(self._m, tile.token_tiles * _TILE_TOKENS)
        return [Launch(kernel, blocks, x + rest, dependent=True)]

    def _wide_launches(
        self,
        tile: WideTile,
        x: list[int],
        x_type: str,
        panels: int,
        rest: list[int],
        types: Mapping[str, str],
    ) -> list[Launch]:
        token_tiles, steps, _ = self.workspace["panels"].shape
        runs = token_tiles * steps * tile.tokens * sizes.PANEL_ELEMS // _PANEL_RUN
        lay_out = Kernel.of("make_panels", self._encoding, X=x_type, TOKENS=tile.tokens)
        multiply = Kernel.of(
            "matmul_wide", self._encoding, **types, **_constants(tile), BAND_TILES=tuning.BAND_TILES
        )
        jobs = token_tiles * ceil_div(self._n, 4 * tile.warpgroups * sizes.TILE_ROWS)
        return [
            Launch(lay_out, runs // tuning.THREADS, [*x, panels, self._m, self._k], dependent=True),
            Launch(
                multiply,
                min(jobs, self._gpu.multiprocessors),
                [panels, *x[1:], *rest],
                dependent=True,
            ),
        ]


def _constants(tile: NarrowTile | WideTile) -> dict[str, int]:
    return {name.upper(): value for name, value in tile._asdict().items()}
