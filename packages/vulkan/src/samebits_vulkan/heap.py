"""Hands out parts of large blocks, since a device may allow only 4,096 allocations, and slow ones.

A runtime's commands run in order, so a part can be used again as soon as it is dropped.
"""

import bisect
import collections
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from samebits import OutOfMemoryError
from samebits.formats.layout import ceil_div
from samebits_vulkan.capabilities import BINDING_ALIGNMENT

BLOCK_BYTES = 64 << 20
# Larger requests get a block to themselves, so that no small array keeps a large block alive.
_LARGEST_PART = BLOCK_BYTES // 4
# Blocks that hold no array are kept up to this share of the device, or this many bytes.
_IDLE_SHARE, _LEAST_IDLE_BYTES = 32, 256 << 20
# Far enough apart that no two blocks seem to overlap.
_addresses = itertools.count(1 << 48, 1 << 48)


class Block:
    def __init__(self, buffer: Any, nbytes: int, shared: bool = False) -> None:
        self.buffer = buffer
        """The runtime's own object."""
        self.nbytes = nbytes
        self.shared = shared
        self.address = next(_addresses)
        self.gaps = [(0, nbytes)]
        self.idle_since = 0

    @property
    def idle(self) -> bool:
        return self.gaps == [(0, self.nbytes)]

    def take(self, nbytes: int) -> int | None:
        for index, (start, stop) in enumerate(self.gaps):
            if stop - start >= nbytes:
                self.gaps[index : index + 1] = [(start + nbytes, stop)] * (stop - start > nbytes)
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        first = last = bisect.bisect(self.gaps, (start, stop))
        if last < len(self.gaps) and self.gaps[last][0] == stop:
            stop, last = self.gaps[last][1], last + 1
        if first > 0 and self.gaps[first - 1][1] == start:
            start, first = self.gaps[first - 1][0], first - 1
        self.gaps[first:last] = [(start, stop)]


class Memory:
    """A part of a block. Its heap takes it back once the last array that views it is gone."""

    def __init__(self, block: Block, offset: int, nbytes: int) -> None:
        self.block = block
        self.offset = offset
        self.nbytes = nbytes


class Heap:
    """`create` and `destroy` make and end a block's buffer. They are called with `lock` held."""

    def __init__(
        self,
        create: Callable[[int], Any],
        destroy: Callable[[Any], None],
        lock: threading.Lock,
        device_bytes: int,
    ) -> None:
        self.most_idle_bytes = max(device_bytes // _IDLE_SHARE, _LEAST_IDLE_BYTES)
        self._create, self._destroy, self._lock = create, destroy, lock
        self._blocks: list[Block] = []
        self._clock = itertools.count()
        self._lent: dict[weakref.ref[Memory], tuple[Block, int, int]] = {}
        self._released: collections.deque[weakref.ref[Memory]] = collections.deque()

    @property
    def reserved_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def allocate(self, nbytes: int) -> Memory:
        nbytes = max(ceil_div(nbytes, BINDING_ALIGNMENT), 1) * BINDING_ALIGNMENT
        shared = nbytes <= _LARGEST_PART
        with self._lock:
            self.collect()
            for block in self._blocks:
                suits = (
                    block.shared if shared else not block.shared and block.nbytes <= 1.25 * nbytes
                )
                if suits and (offset := block.take(nbytes)) is not None:
                    return self._lend(block, offset, nbytes)
            block = self._new_block(BLOCK_BYTES if shared else nbytes, shared)
            block.take(nbytes)
            return self._lend(block, 0, nbytes)

    def adopt(self, buffer: Any, nbytes: int) -> Memory:
        """Somebody else's buffer, which `destroy` hears of once nothing views it."""
        return self._lend(Block(buffer, nbytes), 0, nbytes)

    def drop_idle(self) -> None:
        with self._lock:
            self.collect()
            self._trim(0)

    def _new_block(self, nbytes: int, shared: bool) -> Block:
        try:
            buffer = self._create(nbytes)
        except OutOfMemoryError:
            self._trim(0)
            buffer = self._create(nbytes)
        self._blocks.append(Block(buffer, nbytes, shared))
        return self._blocks[-1]

    def _lend(self, block: Block, offset: int, nbytes: int) -> Memory:
        # Python would swallow a Ctrl-C that landed in a `__del__`, so dropping runs no Python code.
        memory = Memory(block, offset, nbytes)
        self._lent[weakref.ref(memory, self._released.append)] = block, offset, offset + nbytes
        return memory

    def collect(self) -> None:
        """Takes back what has been dropped. The lock must be held."""
        while self._released:
            block, start, stop = self._lent.pop(self._released.popleft())
            if block not in self._blocks:
                self._destroy(block.buffer)
                continue
            block.give_back(start, stop)
            if block.idle:
                block.idle_since = next(self._clock)
                self._trim(self.most_idle_bytes)

    def _trim(self, most_idle_bytes: int) -> None:
        """Keeps the idle blocks that were used last, as far as they fit."""
        idle = (block for block in self._blocks if block.idle)
        for block in sorted(idle, key=lambda each: -each.idle_since):
            if block.nbytes <= most_idle_bytes:
                most_idle_bytes -= block.nbytes
            else:
                self._blocks.remove(block)
                self._destroy(block.buffer)
