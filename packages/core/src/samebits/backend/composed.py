"""attention on floats, as three requests, for any backend that has no planner of its own for it."""

from collections.abc import Mapping

from samebits import spec
from samebits.arrays import Extent
from samebits.backend.request import Request

PARTS = {"attention": ("page_keys", "write_cache", "paged_attention")}
_SMALLEST_PAGE = 16

Step = tuple[Request, Mapping[str, str]]
"""A request, and for each of its buffers the name that it has in the whole."""


def cache_extent(pages: int, page_size: int, heads: int, head_size: int) -> Extent:
    return Extent((pages, heads, page_size, 3 * head_size + 8), "uint8")


def attention(request: Request) -> tuple[list[Step], dict[str, Extent]]:
    """The steps, and the workspace that joins them."""
    sizes, given, tile = (
        request.sizes,
        request.attributes,
        spec.load().constants(request.op).tile_keys,
    )
    sequences, keys = sizes.get("B", 1), sizes["N"]
    # A sequence wastes up to two pages.
    page_size = tile if keys >= tile * sequences else _SMALLEST_PAGE
    known = dict(request.operands)

    def step(op: str, names: Mapping[str, str], **attributes: object) -> Step:
        operation = spec.load().operations[op]
        whole = {own: names.get(own, own) for own in operation.operands}
        whole = {own: name for own, name in whole.items() if name in known}
        made = Request.of(
            op, request.place, {own: known[n] for own, n in whole.items()}, **attributes
        )
        known.update({name: made.operands[name] for name in operation.results})
        return made, whole | {name: name for name in operation.results}

    known["cache"] = cache_extent(
        keys // page_size + 2 * sequences, page_size, sizes["G"], sizes["D"]
    )
    counts = {"sequences": sequences, "queries": sizes["T"], "keys": keys, "page_size": page_size}
    paged = {"page_table": "first_pages", "q_lengths": "q_counts", "k_lengths": "k_counts"}
    steps = [
        step("page_keys", {}, start=given["start"] % tile, **counts),
        step("write_cache", {}),
        step(
            "paged_attention",
            paged | {"starts": "offsets"},
            scale=given["scale"],
            window=given["window"],
            consecutive=True,
        ),
    ]
    return steps, {name: each for name, each in known.items() if name not in request.operands}
