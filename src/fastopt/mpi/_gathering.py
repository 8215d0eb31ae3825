"""Allgather of objects that contain arrays, through a reusable buffer."""

import pickle
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from mpi4py import MPI

MAX_BYTES = 2**31 - 1


class Gatherer:
    """As `comm.allgather`, but with out-of-band pickling, which avoids copies of large arrays."""

    def __init__(self) -> None:
        self.buffer = np.empty(0, np.uint8)

    def allgather(self, comm: MPI.Intracomm, local: Any) -> list[Any]:
        """The result may be a view of the buffer, which is valid until the next call."""
        arrays: list[pickle.PickleBuffer] = []
        header = pickle.dumps(local, protocol=5, buffer_callback=arrays.append)
        contents = [array.raw() for array in arrays]
        headers, sizes = zip(*comm.allgather((header, list(map(len, contents)))), strict=True)

        totals = list(map(sum, sizes))
        if sum(totals) > MAX_BYTES:
            raise ValueError(
                f"the ranks' factors and rows total {sum(totals):,} bytes, which is more than "
                "one MPI message holds; pass smaller batches, or arrays in place of Outer and Rows"
            )
        if sum(totals) > len(self.buffer):
            self.buffer = np.empty(sum(totals), np.uint8)
        rank_buffers = _split(self.buffer.data, totals)
        segments = [
            _split(rank_buffer, lengths)
            for rank_buffer, lengths in zip(rank_buffers, sizes, strict=True)
        ]
        for segment, content in zip(segments[comm.rank], contents, strict=True):
            segment[:] = content
        comm.Allgatherv(MPI.IN_PLACE, [self.buffer, totals])
        return [
            pickle.loads(header, buffers=buffers)
            for header, buffers in zip(headers, segments, strict=True)
        ]


def _split(memory: memoryview, lengths: list[int]) -> list[memoryview]:
    return [memory[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
