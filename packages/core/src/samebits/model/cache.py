"""The pages of keys and values that a model's sequences share."""

import os
import weakref
from collections.abc import Callable

from samebits import arrays
from samebits.arrays import Array, striding
from samebits.backend import composed
from samebits.errors import OutOfMemoryError
from samebits.formats.layout import ceil_div
from samebits.model.config import Config
from samebits.ops.call import Call

# Growing copies the cache and ends every recorded step, so it takes more than it needs.
_MOST_SPARE_BYTES = 128 << 20


class SequencePages:
    """One sequence's part of the cache. Its pages are free again once it is dropped."""

    def __init__(self, cache: "Cache") -> None:
        self.pages: list[int] = []
        self.length = 0
        self.clear = weakref.finalize(self, cache.free.extend, self.pages)
        """Frees the pages now. The sequence cannot be fed again."""


class Cache:
    """It grows to the most that was ever in use at once."""

    def __init__(self, config: Config, call: Call, page_size: int, most_bytes: int | None) -> None:
        self._call, self.page_size = call, page_size
        self._page = composed.cache_extent(1, page_size, config.key_heads, config.head_size)
        self._page_bytes = self._page.nbytes * len(config.windows)
        self._most_bytes = most_bytes or _host_bytes(call)
        self._pages = 0
        self.blocks: list[Array] = [None] * len(config.windows)
        self.free: list[int] = []

    def reserve(
        self, wanted: list[tuple[SequencePages, int]], before_moving: Callable[[], None]
    ) -> None:
        """Gives each sequence room for its count of new tokens, so `blocks` may get new arrays."""
        lacking = [
            sequence
            for sequence, count in wanted
            if sequence.length + count > len(sequence.pages) * self.page_size
            for _ in range(ceil_div(sequence.length + count, self.page_size) - len(sequence.pages))
        ]
        if len(lacking) > len(self.free):
            before_moving()
            self._grow(self._pages + len(lacking) - len(self.free))
        for sequence in lacking:
            sequence.pages.append(self.free.pop())

    def _grow(self, needed: int) -> None:
        pages = needed + min(needed, _MOST_SPARE_BYTES // self._page_bytes)
        pages = min(pages, (self._most_bytes or 2**62) // self._page_bytes)
        cause = (
            f"the cache needs {needed * self._page_bytes:,} bytes for "
            f"{needed * self.page_size:,} tokens"
        )
        advice = "use shorter sequences, or a lower max_batch"
        if pages < needed:
            raise OutOfMemoryError(f"{cause}, and may take {self._most_bytes:,}; {advice}")
        extent = self._page._replace(shape=(pages, *self._page.shape[1:]))
        for index, old in enumerate(self.blocks):
            try:
                new = self._call.alloc(extent)
            except (MemoryError, RuntimeError) as error:  # torch raises the second.
                raise OutOfMemoryError(f"{cause}, which the device lacks; {advice}") from error
            if self._pages:
                used = (self._pages, *extent.shape[1:])
                steps = striding.dense_strides(used)
                arrays.copy(arrays.view(old, used, steps), arrays.view(new, used, steps))
            self.blocks[index] = new
        self.free[:0] = reversed(range(self._pages, pages))
        self._pages = pages
        del old
        arrays.trim(new)  # No later cache would fit in the old one's arrays.


def _host_bytes(call: Call) -> int | None:
    """A system may promise more memory than it has, and end the process when that is touched."""
    if call.place.device != arrays.HOST or not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
