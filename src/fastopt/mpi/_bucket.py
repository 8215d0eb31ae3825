"""Packs arrays into flat buffers, so that they are sent in few messages."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from fastopt._types import Array

# Large enough to amortize network latency, and far below MPI's limit of 2**31 elements.
# It also keeps MPI's scratch memory small enough to be reused.
MESSAGE_BYTES = 2**23
ALIGNMENT = 64


class Bucket:
    """`views[i]` is a view shaped like `templates[i]` for i in `indices`, and otherwise None."""

    def __init__(self, templates: Sequence[Array]) -> None:
        self.templates = templates
        self.indices: list[int] = []
        self.views: list[Any] = [None] * len(templates)
        self.messages: list[Array] = []

    def count_bytes(self, indices: list[int]) -> int:
        return sum(_align(byte_count) for _, byte_count in self._group_by_dtype(indices))

    def allocate(self, indices: list[int], memory: Array | None = None) -> None:
        """Lay out the views in `memory`, of `count_bytes(indices)` bytes, or in new memory."""
        if memory is None:
            if indices == self.indices:
                return
            memory = np.empty(self.count_bytes(indices), np.uint8)
        self.indices, self.views, self.messages = indices, [None] * len(self.views), []
        for group, byte_count in self._group_by_dtype(indices):
            self._add_views(group, memory[:byte_count].view(self.templates[group[0]].dtype))
            memory = memory[_align(byte_count) :]

    def _group_by_dtype(self, indices: list[int]) -> Iterator[tuple[list[int], int]]:
        """Yield the indices of each dtype, and their total size in bytes."""
        for dtype in dict.fromkeys(self.templates[i].dtype for i in indices):
            group = [i for i in indices if self.templates[i].dtype == dtype]
            yield group, sum(self.templates[i].nbytes for i in group)

    def _add_views(self, indices: list[int], buffer: Array) -> None:
        start = 0
        for i in indices:
            end = start + self.templates[i].size
            self.views[i] = buffer[start:end].reshape(self.templates[i].shape)
            start = end
        reals = buffer.view(buffer.real.dtype)
        length = MESSAGE_BYTES // reals.itemsize
        self.messages += [reals[start : start + length] for start in range(0, reals.size, length)]

    def allreduce(self, comm: MPI.Intracomm) -> None:
        for message in self.messages:
            comm.Allreduce(MPI.IN_PLACE, message)

    def broadcast(self, comm: MPI.Intracomm, root: int) -> None:
        for message in self.messages:
            comm.Bcast(message, root)


def _align(byte_count: int) -> int:
    return byte_count + -byte_count % ALIGNMENT
