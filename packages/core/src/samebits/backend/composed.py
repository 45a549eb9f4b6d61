"""Operations that are several others in turn, for any backend that does not plan them itself."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from samebits import spec
from samebits.arrays import Extent
from samebits.backend.request import Request

_SMALLEST_PAGE = 16


class Steps:
    """The requests that make up a whole one."""

    def __init__(self, whole: Request) -> None:
        self._whole, self.known = whole, dict(whole.operands)
        self.requests: list[tuple[Request, Mapping[str, str]]] = []
        """Each step, with a map from its own buffer names to those of the whole operation."""

    def add(self, op: str, names: Mapping[str, str], **attributes: object) -> None:
        """`names` maps those of the step's buffers that have another name in the whole."""
        operation = spec.load().operations[op]
        read = {own: n for own in operation.operands if (n := names.get(own, own)) in self.known}
        operands = {own: self.known[name] for own, name in read.items()}
        request = Request.of(op, self._whole.place, operands, **attributes)
        written = {own: names.get(own, own) for own in operation.results}
        self.known |= {name: request.operands[own] for own, name in written.items()}
        if read.pop("w", None):
            read |= {name: name for name in ("tiles", "rows")}
        self.requests.append((request, read | written))

    @property
    def workspace(self) -> dict[str, Extent]:
        """The intermediate results that pass from one step to the next."""
        return {n: each for n, each in self.known.items() if n not in self._whole.operands}


def cache_extent(pages: int, page_size: int, heads: int, head_size: int) -> Extent:
    return Extent((pages, heads, page_size, 3 * head_size + 8), "uint8")


def _attention(request: Request, steps: Steps) -> None:
    sizes, given = request.sizes, request.attributes
    sequences, keys = sizes.get("B", 1), sizes["N"]
    tile = spec.load().constants(request.op).tile_keys
    # A sequence wastes up to two pages.
    page_size = tile if keys >= tile * sequences else _SMALLEST_PAGE
    pages = keys // page_size + 2 * sequences
    steps.known["cache"] = cache_extent(pages, page_size, sizes["G"], sizes["D"])
    counts = {"sequences": sequences, "queries": sizes["T"], "keys": keys, "page_size": page_size}
    steps.add("page_keys", {}, start=given["start"] % tile, **counts)
    steps.add("write_cache", {})
    paged = {"page_table": "first_pages", "q_lengths": "q_counts", "k_lengths": "k_counts"}
    options = {"scale": given["scale"], "window": given["window"], "consecutive": True}
    steps.add("paged_attention", paged | {"starts": "offsets"}, **options)


def _normed_matmul(request: Request, steps: Steps) -> None:
    steps.add("add", {"a": "x", "b": "change", "out": "sum"})
    steps.add("rms_norm", {"x": "sum", "out": "normed"}, eps=request.attributes["eps"])
    steps.add("folded_matmul", {"x": "normed"}, dtype=request.operands["x"].dtype)


def _gated_matmul(request: Request, steps: Steps) -> None:
    steps.add("silu_mul", {"gate": "x", "out": "gated"})
    steps.add("folded_matmul", {"x": "gated"}, dtype=request.operands["x"].dtype)


class Recipe(NamedTuple):
    parts: tuple[str, ...]
    fill: Callable[[Request, Steps], None]


RECIPES = {
    "attention": Recipe(("page_keys", "write_cache", "paged_attention"), _attention),
    "normed_matmul": Recipe(("add", "rms_norm", "folded_matmul"), _normed_matmul),
    "gated_matmul": Recipe(("silu_mul", "folded_matmul"), _gated_matmul),
}
