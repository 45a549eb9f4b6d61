"""The column order that a weight's g_idx implies (matmul.groups)."""

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import ArgumentError


class Groups:
    def __init__(self, index: HostArray, block_elems: int) -> None:
        self.index = index.copy()
        self.columns = np.argsort(index, kind="stable").astype(np.int32)
        """`columns[j]` is the stored column that comes j-th in the product."""
        self.moves_columns = bool((self.columns != np.arange(index.size)).any())
        self._block_elems = block_elems
        self._equal = bool((index[self.columns] == np.arange(index.size) // block_elems).all())

    def check_equal(self) -> None:
        if not self._equal:
            sizes = np.bincount(self.index)
            group = int(np.argmax(sizes != self._block_elems))
            raise ArgumentError(
                f"g_idx gives group {group} {sizes[group]} columns; a matmul needs "
                f"{self._block_elems} in every group but a short last one"
            )
