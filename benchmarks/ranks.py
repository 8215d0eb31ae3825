"""`DataParallel` on two local ranks, compared with a hand-written `Allreduce` and optimizer step.

Each rank runs this module. `python -m benchmarks ranks` starts them.
"""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import fastopt
from benchmarks.report import format_microseconds, format_speedup, format_table
from benchmarks.timing import ROUND_COUNT, Step, Times
from benchmarks.workloads import make_arrays
from fastopt.mpi import DataParallel
from fastopt.mpi._routes import choose_route, describe_gradient

Array = NDArray[np.float32]
WORLD = MPI.COMM_WORLD
SAMPLE_SECONDS = 0.02

# (width, batch size), and (array count, array size)
NETWORKS = [(32, 8), (100, 16), (256, 16), (1000, 16), (2000, 16), (1000, 256)]
MODELS = [(1, 10), (4, 250), (6, 2000), (100, 100), (400, 64), (300, 1000), (6, 500_000)]
MODELS += [(3, 4_000_000)]


class CountingComm(MPI.Intracomm):
    """Counts the bytes that a rank contributes to allgathers."""

    byte_count = 0

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        self.byte_count += recvbuf[1][self.rank]
        super().Allgatherv(sendbuf, recvbuf)

    def allgather(self, sendobj: Any) -> list[Any]:
        self.byte_count += len(MPI.pickle.dumps(sendobj))
        return super().allgather(sendobj)


def make_manual_step(
    params: list[Array], fill_buffer: Callable[[Array, list[Array]], object]
) -> Step:
    """Return a step with no checks, whose buffer and views are allocated once."""
    optimizer, flat = fastopt.Adam(), np.concatenate(params, axis=None)
    parts = np.split(flat, np.cumsum([w.size for w in params])[:-1])
    views = [part.reshape(w.shape) for part, w in zip(parts, params, strict=True)]

    def step() -> None:
        fill_buffer(flat, views)
        WORLD.Allreduce(MPI.IN_PLACE, flat)
        optimizer.step(params, views, grad_scale=1 / WORLD.size)

    return step


def time_steps(steps: list[Step]) -> list[Times]:
    """Time interleaved rounds, with the same number of calls on every rank."""

    def time_calls(step: Step, call_count: int) -> float:
        step()
        WORLD.Barrier()
        start = time.perf_counter()
        for _ in range(call_count):
            step()
        return float(WORLD.allreduce(time.perf_counter() - start, MPI.MAX)) / call_count

    call_count = max(3, int(SAMPLE_SECONDS / min(time_calls(step, 3) for step in steps)))
    rounds = [[time_calls(step, call_count) for step in steps] for _ in range(2 * ROUND_COUNT)]
    return list(np.transpose(rounds))


def measure_row(
    title: str,
    params: list[Array],
    grads: Callable[[], list[Any]],
    fill_buffer: Callable[[Array, list[Array]], object],
) -> list[str]:
    copies = [w.copy() for w in params]
    parallel = DataParallel(fastopt.Adam(), params)
    steps = [make_manual_step(copies, fill_buffer), lambda: parallel.step(params, grads())]
    for step in steps:
        step()
    for actual, expected in zip(params, copies, strict=True):
        assert np.isclose(actual, expected, rtol=0, atol=1e-5).mean() > 0.999  # except for g near 0

    manual_times, times = time_steps(steps)
    counter = CountingComm(WORLD)
    parallel.comm = counter
    steps[1]()
    summed_bytes = sum(message.nbytes for message in parallel._sync.bucket.messages)
    byte_counts = sum(w.nbytes for w in params), summed_bytes + counter.byte_count
    sent = [f"{byte_count / 1e3:,.1f}" for byte_count in byte_counts]
    return [
        title,
        *sent,
        format_microseconds(manual_times),
        format_microseconds(times),
        format_speedup(manual_times, times),
    ]


def measure_network(width: int, batch: int) -> list[str]:
    """Three layers with biases. The manual step writes each product into the buffer."""
    params = make_arrays([(width, width), (width,)] * 3, "float32", 0)
    factors = make_arrays([(batch, width)] * 6, "float32", 1 + WORLD.rank)
    layers = list(zip(factors[::2], factors[1::2], strict=True))

    def grads() -> list[Any]:
        return [g for x, dy in layers for g in (fastopt.Outer(x, dy), dy.sum(axis=0))]

    def fill_buffer(flat: Array, views: list[Array]) -> None:
        for (x, dy), matrix, bias in zip(layers, views[::2], views[1::2], strict=True):
            np.matmul(x.T, dy, out=matrix)
            dy.sum(axis=0, out=bias)

    return measure_row(f"`Outer`, 3 layers of {width:,}, batch {batch}", params, grads, fill_buffer)


def measure_arrays(count: int, size: int) -> list[str]:
    params, grads = (make_arrays([(size,)] * count, "float32", s) for s in (0, 1 + WORLD.rank))

    def fill_buffer(flat: Array, views: list[Array]) -> None:
        np.concatenate(grads, out=flat)

    return measure_row(f"{count} × {size:,} weights", params, lambda: grads, fill_buffer)


def measure_speed() -> str:
    rows = [
        *itertools.starmap(measure_network, NETWORKS),
        *itertools.starmap(measure_arrays, MODELS),
    ]
    header = ["Adam in float32", "kB sent by hand", "kB sent", "µs by hand", "µs", "speedup"]
    return format_table(header, rows)


def compute_break_even() -> str:
    """Nothing is timed: the table follows from the cost model of `choose_route`."""

    def find_max_rank_count(width: int, batch: int, link_gbps: float) -> str:
        factor, param = np.ones((batch, width), np.float32), np.empty((width, width), np.float32)
        metadata = describe_gradient(fastopt.Outer(factor, factor, copy=False))
        rank_count = 1
        while choose_route([metadata] * (rank_count + 1), param, "", link_gbps) == "gathered":
            rank_count += 1
        return str(rank_count)

    rows = [
        [f"{width:,} × {width:,}, batch {batch}", str(width // batch)]
        + [find_max_rank_count(width, batch, link_gbps) for link_gbps in (10, 100)]
        for width, batch in itertools.product((1000, 2000), (8, 16, 64))
    ]
    return format_table(
        ["Most ranks on which factors are cheaper", "in bytes", "at 10 Gb/s", "at 100 Gb/s"], rows
    )


if __name__ == "__main__":
    result = {"speed": measure_speed, "break-even": compute_break_even}[sys.argv[1]]()
    if WORLD.rank == 0:
        print(result, end="")
