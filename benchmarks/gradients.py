"""`Outer` and `Rows` gradients, in a step and added to an array, against plain NumPy."""

import functools
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

import fastopt
from benchmarks.comparisons import Comparison, make_comparison, measure_comparisons
from benchmarks.report import format_speedup, format_table
from benchmarks.timing import BLAS_IDLE_SECONDS, Step, time_interleaved
from benchmarks.workloads import make_arrays

LR = 0.01


def make_lookup(row_count: int, width: int, index_count: int) -> tuple[Any, Any, Any]:
    """Return an embedding table, and the indices and values of a gradient for it."""
    row_shape = (width,) if width > 1 else ()
    embedding, values = make_arrays(
        [(row_count, *row_shape), (index_count, *row_shape)], np.float32, 0
    )
    return embedding, np.random.default_rng(0).integers(row_count, size=index_count), values


def add_rows(total: Any, indices: Any, values: Any) -> None:
    """Call `np.add.at` on flat arrays, where it is several times as fast as on matrices."""
    if total.ndim == 2:
        width = total.shape[1]
        indices = (indices[:, None] * width + np.arange(width)).ravel()
    np.add.at(total.reshape(-1), indices, values.reshape(-1))


def compare_dense_rows() -> Iterator[Comparison]:
    def make_fastopt(embedding: Any, indices: Any, values: Any) -> Step:
        opt = fastopt.Adam()
        return lambda: opt.step(embedding, fastopt.Rows(indices, values))

    def make_dense(embedding: Any, indices: Any, values: Any) -> Step:
        opt, gradient = fastopt.Adam(), np.empty_like(embedding)

        def step() -> None:
            gradient.fill(0)
            add_rows(gradient, indices, values)
            opt.step(embedding, gradient)

        return step

    peers = {"`np.add.at`, dense step": make_dense}
    for sizes in (60_001, 17, 64), (30_011, 100, 512), (13_001, 768, 256), (1_000_003, 1, 25_000):
        title = "Adam, {2:,} rows of {0:,} × {1}".format(*sizes)
        yield make_comparison(title, make_fastopt, peers, *make_lookup(*sizes))


def compare_lazy_rows() -> Iterator[Comparison]:
    def make_fastopt(embedding: Any, indices: Any, values: Any) -> Step:
        opt = fastopt.Adam(eps_mode="hat")
        return lambda: opt.step(embedding, fastopt.Rows(indices, values, lazy=True))

    def make_sparse_adam(embedding: Any, indices: Any, values: Any) -> Step:
        import torch

        tensor = torch.from_numpy(embedding)
        tensor.grad = torch.sparse_coo_tensor(
            indices[None], values, embedding.shape, check_invariants=False
        )
        return torch.optim.SparseAdam([tensor]).step

    peers = {"torch's `SparseAdam`": make_sparse_adam} if find_spec("torch") else {}
    for sizes in (100_000, 16, 32), (100_000, 64, 4096), (100_000, 256, 4096):
        title = "lazy Adam, {2:,} rows of {0:,} × {1}".format(*sizes)
        yield make_comparison(title, make_fastopt, peers, *make_lookup(*sizes))


def compare_sgd_rows() -> Iterator[Comparison]:
    def make_fastopt(embedding: Any, indices: Any, values: Any) -> Step:
        opt = fastopt.SGD(LR)
        return lambda: opt.step(embedding, fastopt.Rows(indices, values))

    def make_numpy(embedding: Any, indices: Any, values: Any) -> Step:
        return lambda: add_rows(embedding, indices, -LR * values)

    for sizes in (30_011, 100, 512), (200_003, 1, 9001):
        title = "SGD, {2:,} rows of {0:,} × {1}".format(*sizes)
        yield make_comparison(
            title, make_fastopt, {"`np.add.at`": make_numpy}, *make_lookup(*sizes)
        )


def compare_single_row() -> Iterator[Comparison]:
    def make_fastopt(optimizer_class: Any, embedding: Any, g: Any) -> Step:
        opt = optimizer_class(LR)
        return lambda: opt.step(embedding, fastopt.Rows(3, g))

    def make_numpy_sgd(embedding: Any, g: Any) -> Step:
        def step() -> None:
            embedding[3] -= LR * g

        return step

    def make_numpy_adagrad(embedding: Any, g: Any) -> Step:
        square_sum = np.zeros_like(embedding)

        def step() -> None:
            square_sum[3] += g * g
            embedding[3] -= LR * g / np.sqrt(square_sum[3] + 1e-20)

        return step

    for optimizer_class, make_numpy in (
        (fastopt.SGD, make_numpy_sgd),
        (fastopt.Adagrad, make_numpy_adagrad),
    ):
        operands = make_arrays([(1000, 50), (50,)], np.float32, 0)
        title = f"{optimizer_class.__name__}, one row of 50"
        yield make_comparison(
            title,
            functools.partial(make_fastopt, optimizer_class),
            {"hand-written NumPy": make_numpy},
            *operands,
        )


def compare_rows_addition() -> Iterator[Comparison]:
    def make_fastopt(total: Any, indices: Any, values: Any) -> Step:
        return lambda: total.__iadd__(fastopt.Rows(indices, values))

    def make_numpy(total: Any, indices: Any, values: Any) -> Step:
        return lambda: add_rows(total, indices, values)

    title, peers = "`array += Rows`, 512 rows of 30,011 × 100", {"`np.add.at`": make_numpy}
    yield make_comparison(title, make_fastopt, peers, *make_lookup(30_011, 100, 512))


def measure_rows() -> str:
    groups = compare_dense_rows, compare_lazy_rows, compare_sgd_rows, compare_single_row
    return measure_comparisons(
        comparison for group in (*groups, compare_rows_addition) for comparison in group()
    )


def compare_outer_addition() -> Iterator[Comparison]:
    def make_fastopt(total: Any, x: Any, dy: Any) -> Step:
        return lambda: total.__iadd__(fastopt.Outer(x, dy))

    def make_numpy(total: Any, x: Any, dy: Any) -> Step:
        return lambda: total.__iadd__(np.dot(x.T, dy))

    for m, n, batch_size in (64, 10, 32), (23, 4001, 8), (300, 301, 128), (1009, 1021, 16):
        operands = make_arrays([(m, n), (batch_size, m), (batch_size, n)], np.float32, 0)
        title = f"`array += Outer`, {m} × {n}, batch {batch_size}"
        yield make_comparison(title, make_fastopt, {"`np.dot`": make_numpy}, *operands)


def measure_outer_addition() -> str:
    return measure_comparisons(compare_outer_addition(), BLAS_IDLE_SECONDS)


def check_outer_step(w: Any, x: Any, dy: Any) -> None:
    actual = w.copy()
    fastopt.sgd_step(actual, fastopt.Outer(x, dy), lr=1)
    np.testing.assert_allclose(actual, w - np.dot(x.T, dy), atol=1e-5)


def measure_outer() -> str:
    """Tabulate the speedup of a step with `Outer(x, dy)` over a step with `x.T @ dy`."""

    def make_outer_step(w: Any, x: Any, dy: Any) -> Step:
        opt, w = fastopt.Adam(), w.copy()
        return lambda: opt.step(w, fastopt.Outer(x, dy))

    def make_matmul_step(w: Any, x: Any, dy: Any) -> Step:
        opt, w = fastopt.Adam(), w.copy()
        return lambda: opt.step(w, x.T @ dy)

    rows, batch_sizes = [], (1, 8, 32, 256)
    for m, n in (7, 5), (64, 10), (97, 131), (784, 100), (23, 4001), (1009, 1021):
        rows.append([f"{m} × {n}"])
        for batch_size in batch_sizes:
            operands = make_arrays([(m, n), (batch_size, m), (batch_size, n)], np.float32, 0)
            check_outer_step(*operands)
            setups = {
                "matmul": functools.partial(make_matmul_step, *operands),
                "Outer": functools.partial(make_outer_step, *operands),
            }
            idle_seconds = (
                BLAS_IDLE_SECONDS if m * n > 10_000 else 0
            )  # a small product uses one thread
            times = time_interleaved(
                f"{m} × {n}, batch {batch_size}", setups, idle_seconds=idle_seconds
            )
            rows[-1].append(format_speedup(times["matmul"], times["Outer"]))
    return format_table(["float32", *(f"batch {size}" for size in batch_sizes)], rows)
