"""The launch that sorts grouped_matmul's entries into tiles of `width` that share an expert."""

from typing import cast

from samebits_vulkan import tuning
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch


def tiles(entries: int, width: int, experts: int) -> int:
    """Enough tiles for any routing. The indices out of range count as one more expert."""
    return entries // width + experts + 1


def order_words(entries: int, width: int, experts: int) -> int:
    """The size of the buffer ORDER of glsl/sort_choices.comp."""
    return entries + 3 * tiles(entries, width, experts)


def group_work(entries: int) -> int:
    """A workgroup reads every entry twice, and a read costs about as much as 8 multiply-adds."""
    return 16 * entries


def with_sort(product: Launch, width: int, device: Capabilities) -> tuple[Launch, Launch]:
    """The sort, and then `product`, whose window of `experts` goes to the sort."""
    kernel = Kernel.of(
        "sort_choices", None, TOKENS=width, GROUP_THREADS=tuning.most_threads(device)
    )
    rest = dict(product.windows)
    bound = {"experts": rest.pop("experts"), "order": rest["order"]}
    entries, experts = (cast(int, product.arguments[name]) for name in ("m", "own_experts"))
    sort = Launch(kernel, experts + 1, bound, product.arguments, group_work(entries))
    return sort, product._replace(windows=rest)
